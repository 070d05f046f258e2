"""Everything that `check` finds out about an environment."""

import dataclasses
import math
import re
import warnings
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import gymnasium
import numpy as np
from gymnasium.utils.env_checker import check_env

from rl_lightning.core.components import import_object
from rl_lightning.core.errors import InputError
from rl_lightning.diagnosis.random_play import (
    RandomPlay,
    first_batch_divergence,
    first_divergence,
    play_batch,
    play_single,
)
from rl_lightning.envs.attributes import for_training
from rl_lightning.envs.compiled.parity import check_compiled
from rl_lightning.envs.config import EnvConfig
from rl_lightning.envs.curriculum import check_settable
from rl_lightning.envs.episode_metrics import by_name
from rl_lightning.envs.multi_agent.tuples import HINT, count_agents
from rl_lightning.envs.single.adapter import checked_reset
from rl_lightning.envs.source import SEED_LIMIT, EnvInfo, Source
from rl_lightning.experience.source_choice import check_second_copy, describe_copy, first_copy
from rl_lightning.gate import Gate
from rl_lightning.spaces.actions import Actions
from rl_lightning.spaces.layout import ORIGINAL, Original

USUAL_STEPS, USUAL_SECONDS = 2_000, 15
_SEEDING_STEPS, _SEEDING_STEPS_OF_A_BATCH = 500, 100
# Gymnasium's advice on things that training here handles.
_HARMLESS = re.compile(
    "value is -?infinity|symmetric and normalized space|different from the unwrapped version"
    "|reward returned by `step\\(\\)` must be a float"
)
ALGORITHMS = ("PPO", "A2C", "DQN", "SAC", "TD3", "QRDQN", "PQN", "TQC")
_NEARLY_BLACK = 0.05
_STOPS = "Training would stop there."


@dataclass(kw_only=True)
class Trials:
    """What `check` saw when it played an environment."""

    env: EnvConfig
    info: EnvInfo
    observation_space: str
    action_space: str
    is_plain: bool
    """Whether it is one `gymnasium.Env`, and neither a batch nor a game."""
    play: RandomPlay = dataclasses.field(default_factory=RandomPlay)
    diverges_at: int | None = None
    """The first step at which two copies with the same seed differ."""
    problems: list[str] = dataclasses.field(default_factory=list)
    """What would stop or spoil training."""
    warnings: list[str] = dataclasses.field(default_factory=list)


def run_trials(
    env: EnvConfig, steps: int, seed: int, choose_from: str | None, seconds: float
) -> Trials:
    """Play an env at random, and test its seeding. What the env raises is raised."""
    with first_copy(for_training(env)) as (source, copy):
        info = describe_copy(source, copy).choosing_from(choose_from)
        source.spare_copies(info, world_size=1)
        check_settable(source, copy)
        observations, actions = map(str, source.spaces_of(copy))
        plain = source.plain_env(copy)
        trials = Trials(
            env=env,
            info=info,
            observation_space=observations,
            action_space=actions,
            is_plain=plain is not None,
        )
        if plain is not None and count_agents(*source.spaces_of(copy)) == info.reward_size > 1:
            trials.warnings.append(
                f"It is read as one agent with {info.reward_size} rewards; {HINT}."
            )
        if plain is not None:
            trials.play = play_single(plain, info, env, steps, seed, seconds)
        if env.max_open is None and not trials.play.stopped_by:
            try:
                check_second_copy(source, copy)
            except InputError as error:
                trials.problems.append(f"Training would not start: {error}.")
                source = type(source)(replace(source.config, max_open=1, num_envs=1, workers=0))
                info = describe_copy(source, copy).choosing_from(choose_from)
    if not trials.is_plain:
        trials.play = play_batch(source, info, steps, seed, seconds)
    if trials.play.stopped_by:
        return trials
    if moves := trials.play.moves_in_time:  # two copies then take half as long again
        steps = max(moves // 4, 1)
    if trials.is_plain:
        _try_single(trials, source, info, steps, seed)
    else:
        rounds = min(steps, _SEEDING_STEPS_OF_A_BATCH)
        trials.diverges_at = first_batch_divergence(source, info, rounds, seed)
    return trials


def _try_single(trials: Trials, source: Source, info: EnvInfo, steps: int, seed: int) -> None:
    if trials.env.step_seconds is not None:  # a plant repeats no episode, and no checker stops it
        return
    trials.diverges_at = first_divergence(source, info, min(steps, _SEEDING_STEPS), seed)
    with closing(source.maker()()) as instance:
        complaints = _gymnasium_complaints(_Gated(instance, info.actions))
        trials.warnings += [f"Gymnasium's checker: {text}" for text in complaints]
        try:
            if info.compiled is not None:
                check_compiled(
                    _Gated(instance, info.actions), info.compiled, steps=steps, seed=seed
                )
        except InputError as error:
            trials.problems.append(str(error))
        try:
            checked_reset(instance, SEED_LIMIT - 1)
        except Exception as error:
            trials.problems.append(
                f"reset(seed={SEED_LIMIT - 1}) raised {error!r:.100}. Training draws seeds up to "
                "that one; have the simulator's seed drawn from self.np_random."
            )


class _Gated(gymnasium.Wrapper):
    """Holds a checker, which draws from the declared space, to the bounds and the gate."""

    def __init__(self, env: gymnasium.Env, actions: Actions) -> None:
        super().__init__(env)
        self._actions = actions
        if isinstance(env.action_space, gymnasium.spaces.Box):
            low, high = actions.parts[0].cast(actions.transform[2:])
            self.action_space = gymnasium.spaces.Box(low, high, dtype=low.dtype.type)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        self._gate = Gate(self._actions, 1)
        self._latest: tuple[Any, ...] = self.env.reset(seed=seed, options=options)
        return self._latest

    def step(self, action: object) -> Any:
        shown = self._gate.show({ORIGINAL: np.array([Original(self._latest[0], {})])})
        values = self._gate.send(self._actions.pack(action, clip=True)[None], shown, corrects=False)
        self._latest = self.env.step(self._actions.unpack(values[0]))
        return self._latest


def _gymnasium_complaints(env: gymnasium.Env) -> list[str]:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            check_env(env, skip_render_check=True, skip_close_check=True)
        except (Exception, SystemExit) as error:  # its random actions ignore masks
            warnings.warn(f"{type(error).__name__}: {error}", stacklevel=1)
    messages = (re.sub(r"\x1b\[\d+m|WARN: ", "", str(warning.message)) for warning in caught)
    return [" ".join(m.split()) for m in dict.fromkeys(messages) if not _HARMLESS.search(m)]


@dataclass(kw_only=True)
class Diagnosis(Trials):
    """The trials of an environment, and which algorithms can train on it."""

    unfit: dict[str, str | None]
    """For each algorithm, why it cannot train here, or None."""


def _problems(trials: Trials) -> Iterator[str]:
    play = trials.play
    for name, scale in [*play.scales.items(), ("the reward", play.reward)]:
        if scale.non_finite:
            yield (
                f"NaN or infinity in {name} at {scale.non_finite:,} steps, "
                f"first at step {scale.first_non_finite_step}. {_STOPS}"
            )
    for fault in play.faults.values():
        yield (
            f"The environment returned {fault.what}, at step {fault.step:,} "
            f"({fault.count:,} such steps in all). {_STOPS}"
        )
    if play.stopped_by:
        yield f"{play.stopped_by[0].upper()}{play.stopped_by[1:]}. {_STOPS}"
    if not trials.info.fields:
        yield "No algorithm can read any part of the observation; wrap the environment."


def _observation_warnings(trials: Trials) -> Iterator[str]:
    play, info = trials.play, trials.info
    if play.outside_space:
        yield f"{play.outside_space:,} observations had a value, shape or dtype outside the space."
    for key, space in info.unsupported.items():
        yield f"{key} is a {space} space; leave it out with model.network.observation_keys."
    yield from info.image_hints(trials.env.read_as)
    for field in (each for each in info.fields if each.key in play.scales):
        scale = play.scales[field.key]
        is_dark = 0 < max(-scale.low, scale.high) < _NEARLY_BLACK * field.brightest
        if field.kind == "image" and is_dark and field.key not in play.faults:
            yield (
                f"{field.key} is read as an image and divided by {field.brightest:g}, but it only "
                f"reached {scale.high:.3g}. Correct the space's bounds, or set model.env.read_as."
            )


def _play_warnings(trials: Trials) -> Iterator[str]:
    play, info = trials.play, trials.info
    if trials.diverges_at is not None:
        yield (
            "The same seed gives different runs. Call super().reset(seed=seed) in reset(), "
            "and draw every random number from self.np_random."
        )
    if not play.lengths and info.max_episode_steps is None:
        yield f"No episode ended in {play.steps:,} steps. Set max_episode_steps, or use --steps."
    if play.reward.low == play.reward.high == 0:
        yield "Every reward was 0. Exploration finds nothing to learn from, so it may be slow."
    for key in trials.env.info_metrics:
        if play.lengths and key not in by_name(play.reports):
            yield f"No episode ended with {key} in its info, though env.info_metrics names it."


def diagnose(
    env: EnvConfig, *, steps: int | None = None, seed: int = 0, choose_from: str | None = None
) -> Diagnosis:
    """Take `steps` random steps, among other trials. What the environment raises is raised.

    By default it takes as many of `USUAL_STEPS` as fit into `USUAL_SECONDS`.
    """
    seconds = math.inf if steps else USUAL_SECONDS
    trials = run_trials(env, steps or USUAL_STEPS, seed, choose_from, seconds)
    trials.problems[:0] = _problems(trials)
    of_play = () if trials.play.stopped_by else _play_warnings(trials)
    trials.warnings[:0] = [*of_play, *_observation_warnings(trials)]
    algorithms = {name: import_object(f"rl_lightning.{name}") for name in ALGORITHMS}
    unfit = {name: algorithm.why_not(trials.info) for name, algorithm in algorithms.items()}
    return Diagnosis(**vars(trials), unfit=unfit)
