"""Choosing the quickest way to act in a batch of environments."""

import functools
from collections.abc import Callable
from typing import Any, cast

import numpy as np

from rl_lightning.actors import Noise
from rl_lightning.envs.batch import EnvBatch
from rl_lightning.envs.compiled.compiled_envs import CompiledEnvs
from rl_lightning.envs.source import EnvInfo
from rl_lightning.experience.collect.fused import FusedRollout
from rl_lightning.experience.collect.rollout import Rollout, stepwise_rollout
from rl_lightning.fast.actors import CompiledActor, HostActor, why_not_compiled
from rl_lightning.networks.policy import Policy, PolicyActor
from rl_lightning.spaces.actions import Actions
from rl_lightning.spaces.fields import Arrays

Roll = Callable[[Arrays, np.ndarray, Noise], Rollout]
"""Collects from the latest observations, the actor's state and the noise of each step."""


def _has_plain_actions(actions: Actions) -> bool:
    return not actions.simplex and all(part.sizes or not part.is_integer for part in actions.parts)


def why_not_fused(policy: Policy[Any], info: EnvInfo) -> str | None:
    return (
        info.not_compiled_because
        or why_not_compiled(policy)
        or (
            None
            if _has_plain_actions(policy.actions)
            else "the actions are on a simplex or rounded"
        )
    )


def _acts_in_torch(policy: Policy[Any], info: EnvInfo) -> bool:
    return info.device is not None or why_not_compiled(policy) is not None


def describe_path(policy: Policy[Any], info: EnvInfo) -> str:
    reason = why_not_fused(policy, info)
    if reason is None:
        return "fused collector: compiled environment and policy in one kernel"
    assert info.source is not None
    envs = info.source.describe_path(info)
    actor = "torch" if _acts_in_torch(policy, info) else "compiled"
    return f"stepwise collector: {envs} environment, {actor} policy ({reason})"


def make_actor(policy: Policy[Any], info: EnvInfo) -> PolicyActor:
    return (HostActor if _acts_in_torch(policy, info) else CompiledActor)(policy)


def make_roll(envs: EnvBatch, actor: PolicyActor) -> Roll:
    is_compiled = isinstance(envs, CompiledEnvs) and isinstance(actor, CompiledActor)
    if is_compiled and _has_plain_actions(actor.actions):
        return FusedRollout(cast(CompiledEnvs, envs), cast(CompiledActor, actor))
    return functools.partial(stepwise_rollout, envs, actor)
