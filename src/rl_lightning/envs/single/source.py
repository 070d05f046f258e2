"""A single Gymnasium environment, of which there can be copies."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.wrappers import FrameStackObservation, OrderEnforcing, PassiveEnvChecker, TimeLimit

from rl_lightning.envs.batch import EnvBatch
from rl_lightning.envs.compiled.interface import CompiledEnv
from rl_lightning.envs.config import EnvConfig
from rl_lightning.envs.episode_metrics import read_report
from rl_lightning.envs.make import EnvMaker, layers, wrapped
from rl_lightning.envs.single.adapter import EnvAdapter, LocalEnvs, checked_reset, checked_step
from rl_lightning.envs.single.state import why_inexact
from rl_lightning.envs.source import (
    GOAL_METHODS,
    EnvInfo,
    EpisodeResult,
    Player,
    Source,
    describe_spaces,
    trial_values,
)
from rl_lightning.envs.workers import with_workers
from rl_lightning.spaces.fields import MASK, Field, stack
from rl_lightning.spaces.layout import Layout, find_mask, refuse_late_mask
from rl_lightning.spaces.values import as_numbers


class SingleSource(Source):
    @staticmethod
    def accepts(made: Any) -> bool:
        return isinstance(made, gymnasium.Env)

    def wrap(self, made: Any) -> gymnasium.Env:
        return wrapped(made, self.config.wrappers, gymnasium.Wrapper)

    def describe(self, copy: Any) -> EnvInfo:
        return describe_env(copy, self.config)

    def open(self, info: EnvInfo, layout: Layout, rank: int = 0, policy: Any = None) -> EnvBatch:
        config, count = self.config, self.config.num_envs
        if info.compiled is not None:
            from rl_lightning.envs.compiled.compiled_envs import CompiledEnvs

            return CompiledEnvs(info.compiled, info.fields[0], count, info.max_episode_steps)
        make = functools.partial(LocalEnvs, self.maker(), layout, info_metrics=config.info_metrics)
        return with_workers(make, layout, range(rank * count, (rank + 1) * count), config.workers)

    def arena(self, layout: Layout, copies: int, render_mode: str | None = None) -> "SingleArena":
        make = self.maker(render_mode=render_mode) if render_mode else self.maker()
        return SingleArena(make, layout, 1 if render_mode else copies, self.config.info_metrics)

    def copies(self, info: EnvInfo) -> int:
        return 0 if info.compiled else self.config.num_envs

    def describe_path(self, info: EnvInfo) -> str:
        return "compiled" if info.compiled else super().describe_path(info)


class SingleArena:
    """Each episode has a copy to itself, so that it depends on its seed alone."""

    def __init__(
        self, make: EnvMaker, layout: Layout, copies: int, info_metrics: Sequence[str]
    ) -> None:
        self._make, self._layout, self._copies = make, layout, copies
        self._info_metrics = info_metrics
        self._envs: list[EnvAdapter] = []

    def play(
        self,
        player: Player,
        seeds: Sequence[int],
        cap: int,
        on_frame: Callable[[Any], None] | None,
    ) -> Iterator[EpisodeResult]:
        while len(self._envs) < min(len(seeds), self._copies):
            name = f"evaluation env {len(self._envs)}"
            self._envs.append(EnvAdapter(self._make(), self._layout, name))
        for first in range(0, len(seeds), self._copies):
            yield from self._play_together(
                player, seeds[first : first + self._copies], cap, on_frame
            )

    def _play_together(
        self,
        player: Player,
        seeds: Sequence[int],
        cap: int,
        on_frame: Callable[[Any], None] | None,
    ) -> list[EpisodeResult]:
        player.begin(seeds)
        envs, episodes = self._envs, [EpisodeResult() for _ in seeds]
        observations = [env.reset(seed) for env, seed in zip(envs, seeds, strict=False)]
        running = list(range(len(seeds)))
        for _ in range(cap):
            if on_frame is not None:
                on_frame(envs[0].env.render())
            actions = player.act(stack([observations[row] for row in running]), running)
            for row, action in zip(running, actions, strict=True):
                observations[row], rewards, terminated, truncated = envs[row].step(action)
                episodes[row].total += sum(rewards)
                episodes[row].length += 1
                episodes[row].ended = terminated or truncated
            if not (running := [row for row in running if not episodes[row].ended]):
                break
        for env, episode in zip(envs, episodes, strict=False):
            episode.report = read_report(env.info, self._info_metrics)
        return episodes

    def close(self) -> None:
        while self._envs:
            self._envs.pop().env.close()


def describe_env(env: gymnasium.Env, config: EnvConfig) -> EnvInfo:
    """One Gymnasium environment. Resets it and takes one step."""
    spaces = env.observation_space, env.action_space
    describe_spaces(*spaces, config)  # refuses spaces before the environment runs
    about = describe_spaces(*spaces, config, find_mask(env, *checked_reset(env, 0)))
    actions, masks = about.actions, None
    if about.mask_source is not None:
        masks = EnvAdapter(env, about.layout((), actions), config.name).reset(0)[MASK][None]
    _, reward, _, _, info = checked_step(env, actions.unpack(trial_values(actions, masks)[0]))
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
    )


def time_limit(env: gymnasium.Env) -> int | None:
    limits = [layer._max_episode_steps for layer in layers(env) if isinstance(layer, TimeLimit)]
    return min(limits, default=None)


def _frame_stack(env: gymnasium.Env) -> int:
    is_stack = isinstance(env, FrameStackObservation) and env.padding_type == "reset"
    return env.stack_size if is_stack else 1  # type: ignore[attr-defined]


def find_compiled(
    env: gymnasium.Env,
    config: EnvConfig,
    fields: tuple[Field, ...],
    mask_source: str | None,
    reward: Any,
) -> tuple[CompiledEnv | None, str | None]:
    """The compiled version, or None and the reason."""
    *wrappers, inner = layers(env)
    if config.compiled is False:
        return None, "env.compiled is false"
    if config.workers:
        return None, "env.workers is set"
    for setting in ("info_metrics", "schedules", "lessons"):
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
