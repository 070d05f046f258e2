"""Seconds and memory of a whole process that trains `ppo.yaml` on the lunar lander.

The peer is Stable-Baselines3, which makes the same updates. Ours also logs and saves, and unless
it is told not to, evaluates and gives a verdict.
"""

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Iterator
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


def measure(name: str, seed: int, steps: int, folder: Path) -> tuple[float, float]:
    """Return the seconds and the peak megabytes of one run."""
    words = ["-c", PEER, str(seed), str(steps)]
    if name != "sb3":
        words = ["-m", "rl_lightning", "fit", "--config=ppo.yaml", f"--model.env.id={ENV}"]
        words += [f"--seed_everything={seed}", f"--model.total_steps={steps}"]
        words += ["--model.evaluation.every=null"] if name == "unwatched" else []
    began = time.perf_counter()
    process = subprocess.Popen([sys.executable, *words], cwd=folder, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{TITLES[name]} failed")
    return time.perf_counter() - began, usage.ru_maxrss / 1024


def compare(rounds: int, folder: Path) -> Iterator[list[str]]:
    for name in TITLES:  # a first launch fills the caches, and makes the store
        measure(name, 0, 1_024, folder)
    runs = [{name: measure(name, seed, STEPS, folder) for name in TITLES} for seed in range(rounds)]
    peer = median(each["sb3"][0] for each in runs)
    for name, title in TITLES.items():
        times, megabytes = zip(*(each[name] for each in runs), strict=True)
        yield [
            title,
            str(len(os.sched_getaffinity(0))),
            ", ".join(f"{x:.1f}" for x in times),
            f"{peer / median(times):.2f}",
            f"{max(megabytes):.0f}",
        ]


def rows(rounds: int, folder: Path) -> Iterator[list[str]]:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    yield from compare(rounds, folder)
    harness.pin_to_one_core()
    yield from compare(rounds, folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=harness.positive, default=3, help="one seed each")
    rounds = parser.parse_args().rounds
    with harness.scratch_folder() as folder:
        header = ["Library", "Cores", "Seconds by seed", "× SB3", "Peak MB"]
        harness.print_table(header, rows(rounds, folder))


if __name__ == "__main__":
    main()
