"""Random legal actions in an environment, and what they showed."""

import contextlib
import dataclasses
import math
import sys
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import gymnasium
import numpy as np
from tqdm import tqdm

from rl_lightning.actors import RandomActor
from rl_lightning.core.errors import RunError
from rl_lightning.envs.config import EnvConfig
from rl_lightning.envs.env_batch import EnvBatch
from rl_lightning.envs.episode_metrics import Report
from rl_lightning.envs.make import EnvMaker
from rl_lightning.envs.single.adapter import LocalEnvs
from rl_lightning.envs.source import SEED_LIMIT, EnvInfo, Source
from rl_lightning.evaluation.playing import Move, Observer, play
from rl_lightning.spaces.fields import Arrays, Field, given_fields, select
from rl_lightning.spaces.layout import ORIGINAL, Layout
from rl_lightning.spaces.nesting import pick
from rl_lightning.spaces.values import UnfitValue, as_numbers, is_finite

_USUAL_EPISODE = 300
_SECONDS_BETWEEN_LINES = 5


class _OutOfTime(Exception):
    pass


class _Progress(Observer[EnvBatch]):
    """Shows a bar, or in a log a line now and then. It ends the play after `seconds`."""

    def __init__(self, what: str, steps: int, seconds: float = math.inf) -> None:
        self._what, self._steps, self._seconds, self.done = what, steps, seconds, 0
        self._began = self._said = time.monotonic()
        self._bar = tqdm(desc=what, total=steps, unit="step", delay=2, leave=False, disable=None)

    def on_move(self, envs: EnvBatch, move: Move) -> None:
        self._bar.update()
        self.done, now = self.done + 1, time.monotonic()
        if self._bar.disable and now - self._said > _SECONDS_BETWEEN_LINES:
            print(f"{self._what}: {self.done:,} of {self._steps:,}", file=sys.stderr, flush=True)
            self._said = now
        if now - self._began > self._seconds and self.done < self._steps:
            raise _OutOfTime

    def close(self) -> None:
        self._bar.close()


class Scale:
    """The range and standard deviation of a stream of arrays, over all their entries."""

    def __init__(self) -> None:
        self.count = 0
        self.low = np.inf
        self.high = -np.inf
        self.non_finite = 0
        self.first_non_finite_step: int | None = None
        self._sum = self._squares = 0.0

    def add(self, array: np.ndarray, step: int) -> None:
        """Add an array, and count it if it is not finite."""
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
        """The mean of the finite entries."""
        return self._sum / self.count

    @property
    def std(self) -> float:
        """The standard deviation of the finite entries."""
        return max(self._squares / self.count - self.mean**2, 0.0) ** 0.5


@dataclass
class Fault:
    """Something that would stop training, as it was first seen."""

    what: str
    step: int
    count: int = 1


@dataclass
class RandomPlay:
    """What random actions showed: the scales, the returns and any faults."""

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
    moves_in_time: int | None = None
    """If time ran out, after how many calls of the environment."""


class _Statistics(Observer[EnvBatch]):
    """Sees each observation that was acted on, and each episode's last."""

    def __init__(self, info: EnvInfo) -> None:
        self.seen = RandomPlay(
            scales={field.key: Scale() for field in info.layout(info.fields, info.actions).fields}
        )
        self._info = info

    def on_start(self, envs: EnvBatch, seeds: Sequence[int], observations: Arrays) -> None:
        self._returns = np.zeros(len(seeds))
        self._lengths = np.zeros(len(seeds), int)

    def on_move(self, envs: EnvBatch, move: Move) -> None:
        seen, step = self.seen, move.step
        valid = np.ones(len(step.rewards), bool) if step.valid is None else step.valid
        self.see(select(move.observations, valid))
        seen.seconds += move.seconds
        seen.steps += int(valid.sum())
        seen.reward.add(step.rewards[valid], seen.steps)
        self._returns += step.rewards.sum(1)
        self._lengths += valid
        if step.final_observations is not None:
            self.see(step.final_observations)
            ended = step.terminated | step.truncated
            seen.returns += self._returns[ended].tolist()
            seen.lengths += self._lengths[ended].tolist()
            seen.truncations += int((ended & ~step.terminated).sum())
            self._returns[ended], self._lengths[ended] = 0, 0

    def on_end(self, envs: EnvBatch) -> None:
        self.seen.reports = envs.take_reports()

    def see(self, observations: Arrays) -> None:
        for key, scale in self.seen.scales.items():
            scale.add(observations[key], self.seen.steps)


def _play_at_random(
    envs: EnvBatch,
    info: EnvInfo,
    seeds: Sequence[int],
    steps: int,
    seconds: float,
    statistics: _Statistics,
) -> RandomPlay:
    with closing(_Progress("Random steps", steps, seconds)) as progress:
        try:
            rng = np.random.default_rng([seeds[0], 1])
            play(envs, RandomActor(info.actions), seeds, steps, [statistics, progress], rng)
        except _OutOfTime:
            statistics.on_end(envs)
            statistics.seen.moves_in_time = progress.done
        except RunError as error:
            statistics.seen.stopped_by = str(error)
    return statistics.seen


class _Digests(Observer[EnvBatch]):
    """A hash of each step, of these rows."""

    def __init__(self, rows: slice, fields: Sequence[Field]) -> None:
        self.hashes: list[int] = []
        self._rows, self._fields = rows, fields

    def on_move(self, envs: EnvBatch, move: Move) -> None:
        arrays, step = select(move.observations, self._rows), move.step
        if ORIGINAL in arrays:
            arrays, _ = _read_leniently(self._fields, arrays[ORIGINAL][0].observation)
        outcomes = (each[self._rows] for each in (step.rewards, step.terminated, step.truncated))
        self.hashes.append(hash(tuple(each.tobytes() for each in (*arrays.values(), *outcomes))))


def _first_difference(one: _Digests, other: _Digests) -> int | None:
    pairs = enumerate(zip(one.hashes, other.hashes, strict=True), 1)
    return next((step for step, (ours, theirs) in pairs if ours != theirs), None)


# The batch that training would open, which stops at the first fault


def _open_batch(source: Source, info: EnvInfo, seed: int) -> tuple[EnvBatch, list[int]]:
    seeds = np.random.default_rng(seed).integers(SEED_LIMIT, size=info.rows).tolist()
    return source.open(info, info.layout(info.fields, info.actions)), seeds


def play_batch(source: Source, info: EnvInfo, steps: int, seed: int, seconds: float) -> RandomPlay:
    """Play a batch at random. A large one takes more than `steps`, so that episodes can end."""
    rounds = max(steps // info.rows, min(steps, (info.max_episode_steps or _USUAL_EPISODE) + 1))
    envs, seeds = _open_batch(source, info, seed)
    with closing(envs):
        return _play_at_random(envs, info, seeds, rounds, seconds, _Statistics(info))


def first_batch_divergence(source: Source, info: EnvInfo, steps: int, seed: int) -> int | None:
    """Return the step at which two batches with the same seeds and actions first differ."""
    pair = [_Digests(slice(None), info.fields) for _ in range(2)]
    for digests in pair:
        envs, seeds = _open_batch(source, info, seed)
        with closing(envs), closing(_Progress("Seeding", steps)) as progress:
            rng = np.random.default_rng(seed)
            play(envs, RandomActor(info.actions), seeds, steps, [digests, progress], rng)
    return _first_difference(*pair)


# A plain environment, where play gets past wrong values in order to count them


class _LenientLayout(Layout):
    def read_rewards(self, reward: object, info: Mapping[str, Any]) -> list[float]:
        rewards = as_numbers(reward, "the reward").astype(np.float64).ravel()
        super().read_rewards(np.zeros_like(rewards), info)  # which checks their number
        return rewards.tolist()


def _lenient_envs(make: EnvMaker, info: EnvInfo, config: EnvConfig, count: int) -> LocalEnvs:
    """Open envs that read only any entities to choose among, so no other wrong value stops them."""
    layout = _LenientLayout(
        info.layout_for(RandomActor(info.actions)).fields,
        info.actions,
        info.mask_source,
        info.reward_size,
        refuses_masks=config.action_masks and bool(info.actions.sizes),
        keeps_original=True,
    )
    return LocalEnvs(make, layout, range(count), config.reported_keys)


def _read_leniently(fields: Sequence[Field], observation: object) -> tuple[Arrays, dict[str, str]]:
    """Return the fields that hold numbers, and by key what is wrong other than NaN and infinity."""
    arrays, faults = {}, {}
    for field in given_fields(fields):
        try:
            arrays[field.key] = field.read(observation)
        except UnfitValue as error:
            with contextlib.suppress(UnfitValue, LookupError, TypeError):
                arrays[field.key] = as_numbers(pick(observation, field.path), field.key)
            if field.key not in arrays or is_finite(arrays[field.key]):
                faults[field.key] = error.what
    return arrays, faults


class _LenientStatistics(_Statistics):
    def __init__(self, info: EnvInfo, space: gymnasium.Space[Any]) -> None:
        super().__init__(info)
        self._space = space

    def see(self, observations: Arrays) -> None:
        seen, observation = self.seen, observations[ORIGINAL][0].observation
        arrays, faults = _read_leniently(self._info.fields, observation)
        for key, array in arrays.items():
            seen.scales[key].add(array, seen.steps)
        for key, what in faults.items():
            seen.faults.setdefault(key, Fault(what, seen.steps, 0)).count += 1
        with warnings.catch_warnings(action="ignore"):  # of casting a list to an array
            seen.outside_space += not faults and observation not in self._space


class _Timed(gymnasium.Wrapper):
    """A quick environment takes less time than copying and checking what it returns."""

    seconds = 0.0

    def _timed(self, method: Callable[..., Any], *args: object, **kwargs: object) -> Any:
        began, result = time.perf_counter(), method(*args, **kwargs)
        self.seconds += time.perf_counter() - began
        return result

    def reset(self, **kwargs: object) -> Any:
        return self._timed(self.env.reset, **kwargs)

    def step(self, action: object) -> Any:
        return self._timed(self.env.step, action)


def play_single(
    env: gymnasium.Env, info: EnvInfo, config: EnvConfig, steps: int, seed: int, seconds: float
) -> RandomPlay:
    """Play one env at random, and count the values that do not fit in place of stopping."""
    timed = _Timed(env)
    statistics = _LenientStatistics(info, env.observation_space)
    envs = _lenient_envs(lambda: timed, info, config, 1)
    seen = _play_at_random(envs, info, [seed], steps, seconds, statistics)
    return replace(seen, seconds=timed.seconds)


def first_divergence(source: Source, info: EnvInfo, steps: int, seed: int) -> int | None:
    """Return the step at which two copies with the same seed and actions first differ."""
    # In turns if possible, so that drawing from a global generator shows, even if reset() seeds it.
    at_once = 1 if source.config.max_open == 1 else 2
    pair = list[_Digests]()
    while len(pair) < 2:
        digests = [_Digests(slice(row, row + 1), info.fields) for row in range(at_once)]
        with (
            closing(_lenient_envs(source.maker(), info, source.config, at_once)) as envs,
            closing(_Progress("Seeding", steps)) as progress,
        ):
            play(envs, RandomActor(info.actions), [seed] * at_once, steps, [*digests, progress])
        pair += digests
    return _first_difference(*pair)
