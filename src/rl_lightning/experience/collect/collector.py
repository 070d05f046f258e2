"""One rank's environments, and the quickest way to act in them."""

import dataclasses
import functools
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from rl_lightning.envs.adapter import Layout
from rl_lightning.envs.compiled.batch import CompiledEnvs
from rl_lightning.envs.config import EnvConfig
from rl_lightning.envs.info import EnvInfo
from rl_lightning.envs.make import env_maker
from rl_lightning.envs.observations import Arrays
from rl_lightning.envs.subprocess import SubprocessEnvs
from rl_lightning.envs.vector import LocalEnvs, VectorEnv
from rl_lightning.experience.collect.actors import CompiledActor, TorchActor, why_not_compiled
from rl_lightning.experience.collect.episodes import EpisodeLog
from rl_lightning.experience.collect.fused import FusedRollout
from rl_lightning.experience.collect.rollout import Rollout
from rl_lightning.experience.collect.stepwise import stepwise_rollout
from rl_lightning.networks.distributions import to_noise
from rl_lightning.networks.policy import Policy


def why_not_fused(policy: Policy[Any], info: EnvInfo) -> str | None:
    actions = policy.actions
    is_plain = not actions.simplex and all(p.sizes or not p.is_integer for p in actions.parts)
    return (
        info.not_compiled_because
        or why_not_compiled(policy)
        or (None if is_plain else "the actions are on a simplex or rounded")
    )


def describe_path(policy: Policy[Any], config: EnvConfig, info: EnvInfo) -> str:
    reason = why_not_fused(policy, info)
    if reason is None:
        return "fused collector: compiled environment and policy in one kernel"
    envs = "compiled" if info.compiled else "subprocess" if config.workers else "Python"
    actor = "torch" if why_not_compiled(policy) else "compiled"
    return f"stepwise collector: {envs} environment, {actor} policy ({reason})"


class Collector:
    def __init__(
        self,
        policy: Policy[Any],
        config: EnvConfig,
        info: EnvInfo,
        layout: Layout,
        seed: int,
        rank: int = 0,
        world_size: int = 1,
    ) -> None:
        self.num_envs, self.layout = config.num_envs, layout
        self.stride = config.num_envs * world_size
        """Env steps, over all ranks, that one step here stands for."""
        self.env_steps = 0
        self.seconds = 0.0
        self.episodes = EpisodeLog(config.num_envs)
        self.rng = np.random.default_rng([seed, rank])
        self._reward_clip, self._info = config.reward_clip, info
        actor = TorchActor if why_not_compiled(policy) else CompiledActor
        self._actor = actor(policy, config.num_envs)
        self._envs = _make_envs(config, info, layout, first_index=rank * config.num_envs)
        self._roll: Callable[[Arrays, np.ndarray, np.ndarray], Rollout]
        if why_not_fused(policy, info) is None:
            assert isinstance(self._envs, CompiledEnvs)
            assert isinstance(self._actor, CompiledActor)
            self._roll = FusedRollout(self._envs, self._actor, layout.actions)
        else:
            self._roll = functools.partial(
                stepwise_rollout, self._envs, self._actor, layout.actions
            )
        self._start_episodes()

    def _start_episodes(self) -> None:
        self._observations = self._envs.reset(self.rng.integers(2**31, size=self.num_envs).tolist())

    def collect(self, steps: int, random_share: np.ndarray | None = None) -> Rollout:
        """Step with the current weights. `random_share` is each step's chance to explore."""
        began, shape, actions = time.perf_counter(), (steps, self.num_envs), self.layout.actions
        uniform = self.rng.random((*shape, actions.noise_size), np.float32)
        noise = to_noise(torch.from_numpy(uniform), actions).numpy()
        at_random = np.zeros(shape, bool)
        if random_share is not None:
            at_random = self.rng.random(shape) < random_share[:, None]
        self._actor.refresh()
        rollout = self._roll(self._observations, noise, at_random)

        self._observations = {key: array[-1].copy() for key, array in rollout.observations.items()}
        self.env_steps += steps * self.stride
        self.episodes.add(rollout.rewards[..., : self.layout.reward_size].sum(2), rollout.ended)
        if (limit := self._reward_clip) is not None:
            rollout = dataclasses.replace(rollout, rewards=rollout.rewards.clip(-limit, limit))
        self.seconds += time.perf_counter() - began
        return rollout

    def snapshot(self) -> dict[str, Any]:
        state: dict[str, Any] = {"rng": self.rng.bit_generator.state, "episodes": None}
        if self._info.inexact_because is None:
            state["episodes"] = {
                "compiled": self._info.compiled is not None,
                "envs": self._envs.snapshot(),
                "observations": self._observations,
                "memory": self._actor.memory.copy(),
                "totals": self.episodes.running.copy(),
            }
        return state

    def restore(self, state: dict[str, Any]) -> str | None:
        """Returns the reason if the episodes could not carry on, and were started afresh."""
        self.rng.bit_generator.state, episodes = state["rng"], state["episodes"]
        if episodes is None or episodes["compiled"] != (self._info.compiled is not None):
            self._start_episodes()
            return self._info.inexact_because or "the checkpoint is from another kind of collector"
        self._envs.restore(episodes["envs"])
        self._observations = episodes["observations"]
        self._actor.memory[:], self.episodes.running[:] = episodes["memory"], episodes["totals"]
        return None

    def close(self) -> None:
        self._envs.close()


def _make_envs(config: EnvConfig, info: EnvInfo, layout: Layout, first_index: int) -> VectorEnv:
    if info.compiled is not None:
        return CompiledEnvs(info.compiled, info.fields[0], config.num_envs, info.max_episode_steps)
    indices = range(first_index, first_index + config.num_envs)
    if config.workers:
        return SubprocessEnvs(env_maker(config), layout, indices, config.workers)
    return LocalEnvs(env_maker(config), layout, indices)
