"""Batches of environments that reset within the step that ends an episode.

Gymnasium's vector environments reset a step later by default, which stores a false transition.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from rl_lightning.envs.adapter import EnvAdapter, Layout
from rl_lightning.envs.make import EnvMaker
from rl_lightning.envs.observations import Arrays, stack


class Step(NamedTuple):
    observations: Arrays
    """[envs, ...], of the new episode where one ended."""
    rewards: np.ndarray
    """[envs, columns]"""
    terminated: np.ndarray
    truncated: np.ndarray
    final_observations: list[Arrays]
    """The last observation of each episode that ended, in env order."""


class VectorEnv(Protocol):
    def reset(self, seeds: Sequence[int]) -> Arrays: ...
    def step(self, values: np.ndarray) -> Step: ...
    def snapshot(self) -> list[Any]: ...
    def restore(self, snapshots: list[Any]) -> None: ...
    def close(self) -> None: ...


class LocalEnvs:
    """Environments stepped one after another in this process."""

    def __init__(self, make: EnvMaker, layout: Layout, indices: Sequence[int]) -> None:
        self._envs = [EnvAdapter(make(), layout, f"env {index}") for index in indices]

    def reset(self, seeds: Sequence[int]) -> Arrays:
        return stack([env.reset(seed) for env, seed in zip(self._envs, seeds, strict=True)])

    def step(self, values: np.ndarray) -> Step:
        rows, finals = [], []
        for index, env in enumerate(self._envs):
            try:
                observation, rewards, terminated, truncated = env.step(values[index])
                if terminated or truncated:
                    finals.append(observation)
                    observation = env.reset()
            except Exception as error:
                error.add_note(f"raised in {env.name}")
                raise
            rows.append((observation, rewards, terminated, truncated))
        observations, *rest = zip(*rows, strict=True)
        rewards_of_all, terminations, truncations = map(np.array, rest)
        return Step(stack(observations), rewards_of_all, terminations, truncations, finals)

    def snapshot(self) -> list[Any]:
        return [env.snapshot() for env in self._envs]

    def restore(self, snapshots: list[Any]) -> None:
        for env, snapshot in zip(self._envs, snapshots, strict=True):
            env.restore(snapshot)

    def close(self) -> None:
        while self._envs:
            self._envs.pop().env.close()
