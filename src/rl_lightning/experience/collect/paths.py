"""Choosing the quickest way to act in a batch of environments."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from rl_lightning.envs.batch import EnvBatch
from rl_lightning.envs.compiled.compiled_envs import CompiledEnvs
from rl_lightning.envs.config import EnvConfig
from rl_lightning.envs.source import EnvInfo
from rl_lightning.experience.collect.actors import CompiledActor, TorchActor, why_not_compiled
from rl_lightning.experience.collect.fused import FusedRollout
from rl_lightning.experience.collect.rollout import Rollout
from rl_lightning.experience.collect.stepwise import stepwise_rollout
from rl_lightning.networks.policy import Policy
from rl_lightning.spaces.fields import Arrays

Actor = TorchActor | CompiledActor
Roll = Callable[[Arrays, np.ndarray, np.ndarray], Rollout]


def why_not_fused(policy: Policy[Any], info: EnvInfo) -> str | None:
    actions = policy.actions
    is_plain = not actions.simplex and all(p.sizes or not p.is_integer for p in actions.parts)
    return (
        info.not_compiled_because
        or why_not_compiled(policy)
        or (None if is_plain else "the actions are on a simplex or rounded")
    )


def _acts_in_torch(policy: Policy[Any], info: EnvInfo) -> bool:
    return info.device is not None or why_not_compiled(policy) is not None


def describe_path(policy: Policy[Any], config: EnvConfig, info: EnvInfo) -> str:
    reason = why_not_fused(policy, info)
    if reason is None:
        return "fused collector: compiled environment and policy in one kernel"
    assert info.source is not None
    envs = info.source.describe_path(info)
    actor = "torch" if _acts_in_torch(policy, info) else "compiled"
    return f"stepwise collector: {envs} environment, {actor} policy ({reason})"


def make_actor(policy: Policy[Any], info: EnvInfo) -> Actor:
    return (TorchActor if _acts_in_torch(policy, info) else CompiledActor)(policy, info.rows)


def make_roll(policy: Policy[Any], info: EnvInfo, envs: EnvBatch, actor: Actor) -> Roll:
    stepwise = functools.partial(stepwise_rollout, envs, actor, policy.actions)
    if why_not_fused(policy, info) is not None or not isinstance(actor, CompiledActor):
        return stepwise
    assert isinstance(envs, CompiledEnvs)
    fused = FusedRollout(envs, actor, policy.actions)
    # A hook or a parametrisation may appear in the middle of a fit.
    return lambda *arguments: (fused if actor.runs_in_kernel else stepwise)(*arguments)
