"""What a run with random actions saw."""

import contextlib
import dataclasses
import itertools
import time
import warnings
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from tqdm import tqdm

from rl_lightning.core.errors import RunError
from rl_lightning.envs.batch import EnvBatch, Step
from rl_lightning.envs.config import EnvConfig
from rl_lightning.envs.episode_metrics import Report, read_report
from rl_lightning.envs.make import EnvMaker
from rl_lightning.envs.single.adapter import checked_reset, checked_step
from rl_lightning.envs.source import SEED_LIMIT, EnvInfo, Source
from rl_lightning.spaces.fields import MASK, Arrays
from rl_lightning.spaces.layout import raw_mask, refuse_late_mask
from rl_lightning.spaces.nesting import pick
from rl_lightning.spaces.values import UnfitValue, as_numbers, is_finite

_USUAL_EPISODE = 300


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
class Fault:
    """Something that would stop training, as it was first seen."""

    what: str
    step: int
    count: int = 1


@dataclass
class RandomPlay:
    scales: dict[str, Scale] = dataclasses.field(default_factory=dict)
    """By observation key."""
    reward: Scale = dataclasses.field(default_factory=Scale)
    returns: list[float] = dataclasses.field(default_factory=list)
    lengths: list[int] = dataclasses.field(default_factory=list)
    truncations: int = 0
    outside_space: int = 0
    """Observations that the observation space does not contain."""
    steps: int = 0
    seconds: float = 0.0
    """Time spent inside the environment."""
    reports: list[Report] = dataclasses.field(default_factory=list)
    faults: dict[str, Fault] = dataclasses.field(default_factory=dict)
    """By observation key, the values other than NaN and infinity that its space cannot hold."""
    stopped_by: str | None = None
    """The fault that the run could not get past."""


class _Step(NamedTuple):
    observation: Any
    info: dict[str, Any]
    arrays: Arrays
    """Copies of those of the observation's fields that hold numbers."""
    faults: dict[str, str]
    rewards: np.ndarray
    """Empty after a reset."""
    terminated: bool
    truncated: bool
    seconds: float


def _read(about: EnvInfo, observation: Any) -> tuple[Arrays, dict[str, str]]:
    arrays, faults = {}, {}
    for field in about.fields:
        try:
            arrays[field.key] = field.read(observation)
        except UnfitValue as error:
            with contextlib.suppress(UnfitValue, LookupError, TypeError):
                arrays[field.key] = as_numbers(pick(observation, field.path), field.key).copy()
            if field.key not in arrays or is_finite(arrays[field.key]):
                faults[field.key] = error.what
    return arrays, faults


def random_steps(env: gymnasium.Env, about: EnvInfo, seed: int) -> Iterator[_Step]:
    """Resets and steps without end."""
    generator, actions = np.random.default_rng(seed), about.actions
    for reset_seed in itertools.chain([seed], itertools.repeat(None)):
        start = time.perf_counter()
        observation, info = checked_reset(env, reset_seed)
        rewards, terminated, truncated, mask = np.zeros(0), False, False, None
        while True:
            seconds = time.perf_counter() - start
            read = _read(about, observation)
            yield _Step(observation, info, *read, rewards, terminated, truncated, seconds)
            if about.mask_source is not None and not terminated:
                mask = actions.read_mask(raw_mask(env, about.mask_source, observation, info))
                if not actions.has_legal_action(mask):
                    raise UnfitValue("an action mask with no legal action")
            if terminated or truncated:
                break
            action = actions.unpack(actions.random_values(generator, mask)[0])
            start = time.perf_counter()
            observation, reward, terminated, truncated, info = checked_step(env, action)
            rewards = as_numbers(reward, "the reward").astype(np.float64).ravel()
            if rewards.size != about.reward_size:
                raise UnfitValue(f"{rewards.size} rewards instead of {about.reward_size}")


def play_single(
    env: gymnasium.Env, about: EnvInfo, config: EnvConfig, steps: int, seed: int
) -> RandomPlay:
    play = RandomPlay(scales={each.key: Scale() for each in about.fields})
    episode: list[float] = []
    refuses_masks = config.action_masks and about.actions.sizes and about.mask_source is None
    with tqdm(
        desc="Random steps", total=steps, unit="step", delay=2, leave=False, disable=None
    ) as progress:
        try:
            for step in random_steps(env, about, seed):
                _note(play, step)
                play.outside_space += not step.faults and not _is_in(env, step.observation)
                if step.rewards.size:
                    episode.append(step.rewards.sum())
                    progress.update()
                if refuses_masks:
                    refuse_late_mask(step.info)
                if step.terminated or step.truncated:
                    play.returns.append(sum(episode))
                    play.lengths.append(len(episode))
                    play.truncations += not step.terminated
                    play.reports.append(read_report(step.info, config.info_metrics))
                    episode = []
                if play.steps == steps:
                    break
        except (UnfitValue, RunError) as error:
            play.stopped_by = f"After {play.steps:,} steps, {error}"
    return play


def _note(play: RandomPlay, step: _Step) -> None:
    play.seconds += step.seconds
    if step.rewards.size:
        play.steps += 1
        play.reward.add(step.rewards, play.steps)
    for key, array in step.arrays.items():
        play.scales[key].add(array, play.steps)
    for key, what in step.faults.items():
        play.faults.setdefault(key, Fault(what, play.steps, 0)).count += 1


def _is_in(env: gymnasium.Env, observation: Any) -> bool:
    with warnings.catch_warnings(action="ignore"):  # of casting a list to an array
        return observation in env.observation_space


def first_divergence(
    make: EnvMaker, about: EnvInfo, steps: int, seed: int, one_at_a_time: bool
) -> int | None:
    """Where two copies with one seed and the same actions first differ, counting resets."""

    def contents() -> Generator[list[Any], None, None]:
        with closing(make()) as env:
            for step in itertools.islice(random_steps(env, about, seed), steps):
                arrays = [array.tobytes() for array in (*step.arrays.values(), step.rewards)]
                yield [hash(tuple(arrays)), step.terminated, step.truncated]

    # In turns if possible, so that drawing from a global generator shows, even if reset() seeds it.
    with closing(contents()) as one, closing(contents()) as other:
        pairs = zip(list(one) if one_at_a_time else one, other, strict=True)
        return next((index for index, (ours, theirs) in enumerate(pairs) if ours != theirs), None)


def _open(source: Source, about: EnvInfo) -> EnvBatch:
    return source.open(about, about.layout(about.fields, about.actions))


def _random_steps(envs: EnvBatch, about: EnvInfo, seed: int) -> Iterator[tuple[Step, float]]:
    generator = np.random.default_rng(seed)
    observations = envs.reset(generator.integers(SEED_LIMIT, size=about.rows).tolist())
    while True:
        masks = None if about.mask_source is None else observations[MASK]
        values, start = (
            about.actions.random_values(generator, masks, about.rows),
            time.perf_counter(),
        )
        step = envs.step(values)
        yield step, time.perf_counter() - start
        observations = step.observations


def play_batch(source: Source, about: EnvInfo, steps: int, seed: int) -> RandomPlay:
    """A large batch takes more than `steps` in all, or no episode would have time to end."""
    rounds = max(steps // about.rows, min(steps, (about.max_episode_steps or _USUAL_EPISODE) + 1))
    play = RandomPlay(scales={each.key: Scale() for each in about.fields})
    returns, lengths = np.zeros(about.rows), np.zeros(about.rows, int)
    with closing(_open(source, about)) as envs:
        stream = itertools.islice(_random_steps(envs, about, seed), rounds)
        try:
            for step, seconds in tqdm(
                stream, "Random steps", rounds, leave=False, delay=2, disable=None
            ):
                valid = np.ones(about.rows, bool) if step.valid is None else step.valid
                play.seconds += seconds
                play.steps += int(valid.sum())
                play.reward.add(step.rewards[valid], play.steps)
                for key, scale in play.scales.items():
                    scale.add(step.observations[key][valid], play.steps)
                returns += step.rewards.sum(1)
                lengths += valid
                ended = step.terminated | step.truncated
                play.returns += returns[ended].tolist()
                play.lengths += lengths[ended].tolist()
                play.truncations += int((ended & ~step.terminated).sum())
                returns[ended], lengths[ended] = 0, 0
            play.reports = envs.take_reports()
        except RunError as error:
            play.stopped_by = str(error)
    return play


def first_batch_divergence(source: Source, about: EnvInfo, steps: int, seed: int) -> int | None:
    """Where two batches, one opened after the other, first differ on the same seeds and actions."""

    def contents() -> list[int]:
        with closing(_open(source, about)) as envs:
            stream = itertools.islice(_random_steps(envs, about, seed), steps)
            parts = ((*s.observations.values(), s.rewards, s.terminated) for s, _ in stream)
            return [hash(tuple(array.tobytes() for array in arrays)) for arrays in parts]

    pairs = enumerate(zip(contents(), contents(), strict=True), 1)
    return next((index for index, (ours, theirs) in pairs if ours != theirs), None)
