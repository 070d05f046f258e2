"""A short run with random legal actions, and what it saw."""

import itertools
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from tqdm import tqdm

from rl_lightning.core.errors import RunError
from rl_lightning.envs.adapter import checked_reset, checked_step
from rl_lightning.envs.info import EnvInfo
from rl_lightning.envs.make import EnvMaker
from rl_lightning.envs.masks import raw_mask
from rl_lightning.envs.observations import Arrays
from rl_lightning.envs.spaces import pick


class Step(NamedTuple):
    observation: Any
    arrays: Arrays
    """Copies of the observation's fields."""
    rewards: np.ndarray
    """Empty after a reset."""
    terminated: bool
    truncated: bool
    seconds: float


class Scale:
    """The range and spread of a stream of arrays, over all their entries."""

    def __init__(self) -> None:
        self.count, self.low, self.high = 0, np.inf, -np.inf
        self.non_finite = 0
        self.first_non_finite_step: int | None = None
        self._sum = self._squares = 0.0

    def add(self, array: np.ndarray, step: int) -> None:
        values = array[np.isfinite(array)].astype(np.float64)
        if values.size < array.size:
            self.first_non_finite_step = self.first_non_finite_step if self.non_finite else step
            self.non_finite += 1
        if values.size:
            self.count += values.size
            self.low, self.high = min(self.low, values.min()), max(self.high, values.max())
            self._sum += values.sum()
            self._squares += values @ values

    @property
    def mean(self) -> float:
        return self._sum / self.count

    @property
    def std(self) -> float:
        return max(self._squares / self.count - self.mean**2, 0.0) ** 0.5


@dataclass
class RandomPlay:
    scales: dict[str, Scale] = field(default_factory=dict)
    """By observation key."""
    reward: Scale = field(default_factory=Scale)
    returns: list[float] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)
    truncations: int = 0
    outside_space: int = 0
    """Observations that the observation space does not contain."""
    steps: int = 0
    seconds: float = 0.0
    """Time spent inside the environment."""


def _read_mask(env: gymnasium.Env, about: EnvInfo, observation: Any, info: Any) -> np.ndarray:
    if about.mask_source is None:
        return np.ones(about.actions.mask_size, bool)
    return about.actions.read_mask(raw_mask(env, about.mask_source, observation, info))


def _random_action(about: EnvInfo, mask: np.ndarray, generator: np.random.Generator) -> Any:
    actions = about.actions
    raw = generator.uniform(-1, 1, actions.width)
    if actions.sizes:
        if not actions.has_legal_action(mask):
            raise RunError("an action mask left no legal action")
        draws = np.split(mask * (1 + generator.random(mask.size)), np.cumsum(actions.sizes)[:-1])
        raw[: len(draws)] = [draw.argmax() for draw in draws]
    return actions.unpack(actions.values(raw[None])[0])


def random_steps(env: gymnasium.Env, about: EnvInfo, seed: int) -> Iterator[Step]:
    """Resets and steps without end. Unlike training, it carries on past values that are wrong."""
    generator = np.random.default_rng(seed)
    reset_seed: int | None = seed
    while True:
        start = time.perf_counter()
        observation, info = checked_reset(env, reset_seed)
        reset_seed, rewards, terminated, truncated = None, np.zeros(0), False, False
        while True:
            seconds = time.perf_counter() - start
            arrays = {
                each.key: np.array(pick(observation, each.path), each.dtype)
                for each in about.fields
            }
            yield Step(observation, arrays, rewards, terminated, truncated, seconds)
            if terminated or truncated:
                break
            action = _random_action(about, _read_mask(env, about, observation, info), generator)
            start = time.perf_counter()
            observation, reward, terminated, truncated, info = checked_step(env, action)
            rewards = np.array(reward, np.float64).ravel()


def play_randomly(env: gymnasium.Env, about: EnvInfo, steps: int, seed: int) -> RandomPlay:
    play = RandomPlay(scales={each.key: Scale() for each in about.fields})
    episode: list[float] = []
    with tqdm(desc="Random steps", total=steps, unit="step", delay=2, leave=False) as progress:
        for step in random_steps(env, about, seed):
            play.seconds += step.seconds
            if step.rewards.size:
                play.steps += 1
                play.reward.add(step.rewards, play.steps)
                episode.append(step.rewards.sum())
                progress.update()
            for key, array in step.arrays.items():
                play.scales[key].add(array, play.steps)
            play.outside_space += step.observation not in env.observation_space
            if step.terminated or step.truncated:
                play.returns.append(sum(episode))
                play.lengths.append(len(episode))
                play.truncations += not step.terminated
                episode = []
            if play.steps == steps:
                break
    return play


def first_divergence(make: EnvMaker, about: EnvInfo, steps: int, seed: int) -> int | None:
    """Where two copies with one seed and the same actions first differ, counting resets."""
    with closing(make()) as one, closing(make()) as other:
        # In turns, so that drawing from a global generator shows, even if reset() seeds it.
        pairs = zip(random_steps(one, about, seed), random_steps(other, about, seed), strict=True)
        for index, (ours, theirs) in enumerate(itertools.islice(pairs, steps)):
            if _content(ours) != _content(theirs):
                return index
    return None


def _content(step: Step) -> list[Any]:
    arrays = [array.tobytes() for array in (*step.arrays.values(), step.rewards)]
    return [*arrays, step.terminated, step.truncated]
