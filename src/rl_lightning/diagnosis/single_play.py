"""Random legal actions in one Gymnasium environment. Unlike training, it gets past wrong values."""

import contextlib
import itertools
import time
import warnings
from collections.abc import Generator, Iterator
from contextlib import closing
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from tqdm import tqdm

from rl_lightning.core.errors import RunError
from rl_lightning.diagnosis.random_play import Fault, RandomPlay, Scale
from rl_lightning.envs.adapter import checked_reset, checked_step
from rl_lightning.envs.config import EnvConfig
from rl_lightning.envs.episode_metrics import read_report
from rl_lightning.envs.info import EnvInfo
from rl_lightning.envs.make import EnvMaker
from rl_lightning.envs.masks import raw_mask, refuse_late_mask
from rl_lightning.envs.observations import Arrays
from rl_lightning.envs.spaces import pick
from rl_lightning.envs.values import UnfitValue, as_numbers, is_finite


class Step(NamedTuple):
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


def random_steps(env: gymnasium.Env, about: EnvInfo, seed: int) -> Iterator[Step]:
    """Resets and steps without end."""
    generator, actions = np.random.default_rng(seed), about.actions
    for reset_seed in itertools.chain([seed], itertools.repeat(None)):
        start = time.perf_counter()
        observation, info = checked_reset(env, reset_seed)
        rewards, terminated, truncated, mask = np.zeros(0), False, False, None
        while True:
            seconds = time.perf_counter() - start
            read = _read(about, observation)
            yield Step(observation, info, *read, rewards, terminated, truncated, seconds)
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


def _note(play: RandomPlay, step: Step) -> None:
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
