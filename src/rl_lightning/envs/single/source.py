"""A single Gymnasium environment, of which there can be copies."""

import dataclasses
import functools
from typing import Any

import gymnasium
import numpy as np
from gymnasium.wrappers import (
    FrameStackObservation,
    OrderEnforcing,
    PassiveEnvChecker,
    RecordEpisodeStatistics,
    TimeLimit,
)

from rl_lightning.actors import LearningActor
from rl_lightning.envs.compiled.interface import CompiledEnv
from rl_lightning.envs.config import EnvConfig
from rl_lightning.envs.env_batch import EnvBatch
from rl_lightning.envs.make import layers
from rl_lightning.envs.single.adapter import (
    EnvAdapter,
    LocalEnvs,
    SingleEpisodes,
    checked_reset,
    checked_step,
    open_adapters,
)
from rl_lightning.envs.single.pacing import RealTime
from rl_lightning.envs.single.state import why_inexact
from rl_lightning.envs.source import (
    GOAL_METHODS,
    ActorLoader,
    EnvInfo,
    Source,
    describe_spaces,
    step_at_rest,
)
from rl_lightning.envs.workers import with_workers
from rl_lightning.gate import Gate
from rl_lightning.spaces.fields import CONTROLLER, MASK, Field, stack
from rl_lightning.spaces.layout import ORIGINAL, Layout, Original, find_mask, refuse_late_mask
from rl_lightning.spaces.values import as_numbers


class SingleSource(Source[gymnasium.Env]):
    """The source for one Gymnasium env and its copies."""

    @staticmethod
    def accepts(made: object) -> bool:
        return isinstance(made, gymnasium.Env)

    def adopt(self, made: Any) -> gymnasium.Env:
        period = self.config.step_seconds
        return made if period is None else RealTime(made, period)

    def describe(self, copy: gymnasium.Env, load_actor: ActorLoader) -> EnvInfo:
        return describe_env(copy, self.config)

    def open(
        self, info: EnvInfo, layout: Layout, rank: int = 0, learner: LearningActor | None = None
    ) -> EnvBatch:
        config, count = self.config, self.config.num_envs
        if info.compiled is not None:
            from rl_lightning.envs.compiled.compiled_envs import CompiledEnvs

            return CompiledEnvs(info.compiled, info.fields[0], count, info.max_episode_steps)
        make = functools.partial(LocalEnvs, self.maker(), layout, info_metrics=config.reported_keys)
        return with_workers(make, layout, range(rank * count, (rank + 1) * count), config.workers)

    def open_episodes(
        self, layout: Layout, episodes: int, copies: int, render_mode: str | None = None
    ) -> SingleEpisodes:
        make, size = self.maker(render_mode), min(episodes, copies)
        envs = open_adapters(make, layout, [f"evaluation env {index}" for index in range(size)])
        return SingleEpisodes(envs, self.config.reported_keys, render_mode)

    def plain_env(self, copy: gymnasium.Env) -> gymnasium.Env:
        return copy

    def copies(self, info: EnvInfo) -> int:
        return 0 if info.compiled else self.config.num_envs

    def describe_path(self, info: EnvInfo) -> str:
        return "compiled" if info.compiled else super().describe_path(info)


def describe_env(env: gymnasium.Env, config: EnvConfig) -> EnvInfo:
    """Inspect one Gymnasium env, by resetting it and taking one step."""
    spaces = env.observation_space, env.action_space
    describe_spaces(*spaces, config)  # refuses spaces before the environment runs
    first = Original(*checked_reset(env, 0))
    about = describe_spaces(*spaces, config, find_mask(env, first.observation, first.info))
    actions, masks = about.actions, None
    if about.mask_source is not None:
        masks = EnvAdapter(env, about.layout((), actions), config.name).reset(0)[MASK][None]
    gate = Gate(actions, 1)

    def step(values: np.ndarray) -> tuple[Any, ...]:
        if actions.controller is not None:  # its action takes the place of rest
            shown = gate.show(stack([{ORIGINAL: first}]))  # type: ignore[dict-item]
            values = gate.send(shown[CONTROLLER], shown, corrects=False)
        return checked_step(env, actions.unpack(values[0]))

    about, (_, reward, _, _, info) = step_at_rest(about, masks, 1, step)
    if config.action_masks and actions.sizes and masks is None:
        refuse_late_mask(info)
    rewards = as_numbers(reward, "the reward")

    compiled, reason = find_compiled(env, config, about.fields, about.mask_source, rewards)
    return dataclasses.replace(
        about,
        reward_size=rewards.size,
        info_keys=tuple(info),
        max_episode_steps=time_limit(env),
        frame_stack=_frame_stack(env),
        goal_methods=tuple(filter(env.has_wrapper_attr, GOAL_METHODS)),
        compiled=compiled,
        not_compiled_because=reason,
        inexact_because=None if compiled else why_inexact(env),
        controller_state=gate.state_dict(),
    )


def time_limit(env: gymnasium.Env) -> int | None:
    """Return the shortest `TimeLimit` among an env's wrappers, or None."""
    limits = [layer._max_episode_steps for layer in layers(env) if isinstance(layer, TimeLimit)]
    return min(limits, default=None)


_PASSING_WRAPPERS = (
    TimeLimit,
    OrderEnforcing,
    PassiveEnvChecker,
    RecordEpisodeStatistics,
    RealTime,
)


def _frame_stack(env: gymnasium.Env) -> int:
    """Return how many frames are stacked, if no wrapper changes the stack afterwards."""
    env = next(layer for layer in layers(env) if type(layer) not in _PASSING_WRAPPERS)
    is_stack = isinstance(env, FrameStackObservation) and env.padding_type == "reset"
    return env.stack_size if is_stack else 1


def find_compiled(
    env: gymnasium.Env,
    config: EnvConfig,
    fields: tuple[Field, ...],
    mask_source: str | None,
    reward: Any,
) -> tuple[CompiledEnv | None, str | None]:
    """Return the env's numba version, or None and the reason."""
    *wrappers, inner = layers(env)
    if config.compiled is False:
        return None, "env.compiled is false"
    if config.workers:
        return None, "env.workers is set"
    if config.controller is not None:
        return None, "the controller needs the Python version"
    for setting in (
        "info_metrics",
        "schedules",
        "lessons",
        "randomize",
        "training_wrappers",
        "max_action_change",
        "step_seconds",
        "duration",
    ):
        if getattr(config, setting):
            return None, f"env.{setting} needs the Python version"
    if callable(own := getattr(inner, "compiled", None)):
        compiled = own()
    else:
        compiled = _classic_control(inner, config)
        if compiled and (kwargs := sorted(set(config.kwargs) - {"max_episode_steps"})):
            return None, f"the compiled version does not take {', '.join(kwargs)}"
    if compiled is None:
        return None, f"{config.name} has no compiled version"
    for wrapper in wrappers:
        if type(wrapper) not in (TimeLimit, OrderEnforcing, PassiveEnvChecker):
            return None, f"the compiled version cannot apply {type(wrapper).__name__}"
    if [field.kind for field in fields] != ["vector"] or mask_source or np.size(reward) != 1:
        return None, "compiled environments have one Box observation, one reward and no masks"
    return compiled, None


def _classic_control(env: gymnasium.Env, config: EnvConfig) -> CompiledEnv | None:
    # A factory may have changed the physics, and an id may have been registered anew.
    if config.id is None or env.spec is None or env.spec.kwargs.keys() - config.kwargs.keys():
        return None
    if not type(env).__module__.startswith("gymnasium.envs.classic_control"):
        return None
    from rl_lightning.envs.compiled.classic_control import CLASSIC_CONTROL

    return CLASSIC_CONTROL.get(env.spec.id)
