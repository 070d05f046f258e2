"""How closely greedy episodes meet a limit, on fresh seeds. For docs/results.md.

python -m benchmarks.limits FOLDER

Each score is kept in FOLDER, so that the command carries on where it stopped.
"""

import contextlib
import sys
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium import spaces

from benchmarks.harness import kept, print_table, train
from rl_lightning import load_config, load_policy

STEPS, EPISODES, SEEDS = 40, 8_000, range(600, 610)
LOWEST, HIGHEST = [200, 500], [1000, 900]
"""Of the first level, and of the wanted one."""
CASES = [("ppo.yaml", 13), ("ppo.yaml", 6), ("ppo.yaml", 2), ("sac.yaml", 13), ("sac.yaml", 6)]


def next_level(level: Any, valve: Any, noise: Any) -> Any:
    return np.clip(0.95 * level + valve + noise, 0, 2000)


class Tank(gymnasium.Env):
    """Level control, where the valve's opening is a cost. With no limit, a policy spends 15."""

    observation_space, action_space = spaces.Box(0, 2000, (2,)), spaces.Box(0, 100, (1,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self.level, self.wanted = self.np_random.uniform(LOWEST, HIGHEST)
        return np.float32([self.level, self.wanted]), {}

    def step(self, action: Any) -> Any:
        self.level = next_level(self.level, float(action[0]), self.np_random.normal(0, 2))
        seen, reward = np.float32([self.level, self.wanted]), -abs(self.level - self.wanted) / 100
        return seen, reward, False, False, {"energy": action[0] / 100}


gymnasium.register("Tank-v0", Tank, max_episode_steps=STEPS)


def percent_of_limit(config: str, limit: int, seed: int) -> int:
    """The last policy's mean cost, over greedy episodes that are played side by side."""
    options = [f"--model.limits={{energy: {limit}}}", f"--seed_everything={seed}"]
    options += ["--model.env.id=Tank-v0", "--model.evaluation.every=null"]
    options += ["--model.runtime.compile=true"] if config == "sac.yaml" else []
    policy = load_policy(train(load_config(["--config", config, *options])).checkpoint)
    rng, cost = np.random.default_rng(0), 0.0
    level, wanted = rng.uniform(LOWEST, HIGHEST, (EPISODES, 2)).T
    for _ in range(STEPS):
        valve = policy.act_batch(np.float32(np.stack([level, wanted], 1)))[:, 0]
        level, cost = (
            next_level(level, valve, rng.normal(0, 2, EPISODES)),
            cost + valve.mean() / 100,
        )
    return round(100 * float(cost) / limit)


def row(config: str, limit: int) -> list[str]:
    measure = partial(percent_of_limit, config, limit)
    shares = [kept(f"limit-{config}-{limit}-{seed}", partial(measure, seed)) for seed in SEEDS]
    close = sum(85 <= share <= 100 for share in shares)
    return [f"`{config}`", str(limit), f"{close} of {len(shares)}", ", ".join(map(str, shares))]


if __name__ == "__main__":
    (folder := Path(sys.argv[1])).mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    with contextlib.chdir(folder):
        header = ["Config", "Limit", "Within 85% to 100%", "By seed, as % of the limit"]
        print_table(header, (row(*case) for case in CASES))
