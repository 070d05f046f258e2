"""The trials that `check` puts an environment through. No two of them overlap."""

import re
import warnings
from contextlib import closing
from dataclasses import dataclass, field, replace

import gymnasium
from gymnasium.utils.env_checker import check_env

from rl_lightning.core.errors import InputError
from rl_lightning.diagnosis.batch_play import first_batch_divergence, play_batch
from rl_lightning.diagnosis.random_play import RandomPlay
from rl_lightning.diagnosis.single_play import first_divergence, play_single
from rl_lightning.envs.adapter import checked_reset
from rl_lightning.envs.compiled.parity import check_compiled
from rl_lightning.envs.config import EnvConfig
from rl_lightning.envs.info import EnvInfo
from rl_lightning.envs.sources.base import SEED_LIMIT, Source
from rl_lightning.envs.sources.choice import check_second_copy, first_copy
from rl_lightning.envs.sources.single import SingleSource

_SEEDING_STEPS, _SEEDING_STEPS_OF_A_BATCH = 500, 100
# Gymnasium's advice on things that training here handles.
_HARMLESS = re.compile(
    "value is -?infinity|symmetric and normalized space|different from the unwrapped version"
    "|reward returned by `step\\(\\)` must be a float"
)


@dataclass(kw_only=True)
class Trials:
    env: EnvConfig
    info: EnvInfo
    observation_space: str
    action_space: str
    play: RandomPlay = field(default_factory=RandomPlay)
    diverges_at: int | None = None
    """The first step at which two copies with the same seed differ."""
    problems: list[str] = field(default_factory=list)
    """What would stop or spoil training."""
    warnings: list[str] = field(default_factory=list)


def run_trials(env: EnvConfig, steps: int, seed: int) -> Trials:
    """What the environment raises is raised."""
    with first_copy(env) as (source, copy):
        info = replace(source.describe(copy), source=source)
        source.spare_copies(info, world_size=1)
        observations, actions = map(str, _spaces(source, copy))
        trials = Trials(env=env, info=info, observation_space=observations, action_space=actions)
        if isinstance(source, SingleSource):
            trials.play = play_single(copy, info, env, steps, seed)
        if env.max_open is None and not trials.play.stopped_by:
            try:
                check_second_copy(source, copy)
            except InputError as error:
                trials.problems.append(f"Training would not start: {error}.")
                source = type(source)(replace(env, max_open=1, num_envs=1, workers=0))
                info = replace(source.describe(copy), source=source)
    if not isinstance(source, SingleSource):
        trials.play = play_batch(source, info, steps, seed)
    if trials.play.stopped_by:
        return trials
    if isinstance(source, SingleSource):
        _try_single(trials, source, steps, seed)
    else:
        rounds = min(steps, _SEEDING_STEPS_OF_A_BATCH)
        trials.diverges_at = first_batch_divergence(source, info, rounds, seed)
    return trials


def _spaces(source: Source, copy: gymnasium.Env) -> tuple[object, object]:
    spaces = copy.observation_space, copy.action_space
    if seating := getattr(source, "seating", None):  # they are functions of the agent
        return spaces[0](seating.learners[0]), spaces[1](seating.learners[0])  # type: ignore[operator]
    return spaces


def _try_single(trials: Trials, source: Source, steps: int, seed: int) -> None:
    make, info, is_alone = source.maker(), trials.info, source.config.max_open == 1
    trials.diverges_at = first_divergence(make, info, min(steps, _SEEDING_STEPS), seed, is_alone)
    with closing(make()) as instance:
        complaints = _gymnasium_complaints(instance)
        trials.warnings += [f"Gymnasium's checker: {text}" for text in complaints]
        try:
            if info.compiled is not None:
                check_compiled(instance, info.compiled, steps=steps, seed=seed)
        except InputError as error:
            trials.problems.append(str(error))
        try:
            checked_reset(instance, SEED_LIMIT - 1)
        except Exception as error:
            trials.problems.append(
                f"reset(seed={SEED_LIMIT - 1}) raised {error!r:.100}. Training draws seeds up to "
                "that one; have the simulator's seed drawn from self.np_random."
            )


def _gymnasium_complaints(env: gymnasium.Env) -> list[str]:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            check_env(env, skip_render_check=True, skip_close_check=True)
        except (Exception, SystemExit) as error:  # its random actions ignore masks
            warnings.warn(f"{type(error).__name__}: {error}", stacklevel=1)
    messages = (re.sub(r"\x1b\[\d+m|WARN: ", "", str(warning.message)) for warning in caught)
    return [" ".join(m.split()) for m in dict.fromkeys(messages) if not _HARMLESS.search(m)]
