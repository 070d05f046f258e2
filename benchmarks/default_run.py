"""Seconds of a whole process that trains `ppo.yaml` on the lunar lander, against Stable-Baselines3.

Both make the same updates on one core. Ours also logs and saves, and unless it is told not to,
plays almost as many steps again to evaluate and to give a verdict.
"""

import argparse
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

from benchmarks import harness

ENV, STEPS = "LunarLander-v3", 100_000
TITLES = {
    "ours": harness.TITLES["ours"],
    "unwatched": "The same with `evaluation.every: null`",
    "sb3": harness.TITLES["sb3"],
}
PEER = f"""
import sys
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

seed, steps = map(int, sys.argv[1:])
envs = VecNormalize(make_vec_env("{ENV}", 8, seed, env_kwargs={{"render_mode": None}}))
PPO("MlpPolicy", envs, lambda left: 1e-3 * left, 128, 256, 10, seed=seed, device="cpu").learn(steps)
"""


def seconds(name: str, seed: int, steps: int, folder: Path) -> float:
    words = ["-c", PEER, str(seed), str(steps)]
    if name != "sb3":
        words = ["-m", "rl_lightning", "fit", "--config=ppo.yaml", f"--model.env.id={ENV}"]
        words += [f"--seed_everything={seed}", f"--model.total_steps={steps}"]
        words += ["--model.evaluation.every=null"] * (name == "unwatched")
    began = time.perf_counter()
    subprocess.run([sys.executable, *words], cwd=folder, check=True, capture_output=True)
    return time.perf_counter() - began


def compare(rounds: int, folder: Path) -> None:
    times: dict[str, list[float]] = {name: [] for name in TITLES}
    for name in times:  # a first launch fills the caches, and makes the store
        seconds(name, 0, 1_024, folder)
    for seed in range(rounds):
        for name, own in times.items():
            own.append(seconds(name, seed, STEPS, folder))
    rows = [
        [
            TITLES[name],
            ", ".join(f"{x:.1f}" for x in own),
            f"{median(times['sb3']) / median(own):.2f}",
        ]
        for name, own in times.items()
    ]
    harness.print_table(["Library", "Seconds by seed", "× SB3"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=harness.positive, default=3, help="one seed each")
    rounds = parser.parse_args().rounds
    harness.pin_to_one_core()
    with harness.scratch_folder() as folder:
        compare(rounds, folder)


if __name__ == "__main__":
    main()
