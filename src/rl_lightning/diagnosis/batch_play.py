"""Random legal actions in the batch that training would open, which stops at the first fault."""

import itertools
import time
from collections.abc import Iterator
from contextlib import closing

import numpy as np
from tqdm import tqdm

from rl_lightning.core.errors import RunError
from rl_lightning.diagnosis.random_play import RandomPlay, Scale
from rl_lightning.envs.info import EnvInfo
from rl_lightning.envs.observations import MASK
from rl_lightning.envs.sources.base import SEED_LIMIT, Source
from rl_lightning.envs.vector import EnvBatch, Step

_USUAL_EPISODE = 300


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
