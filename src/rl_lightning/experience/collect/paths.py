"""The quickest way to act in a batch. At best, a whole rollout is one kernel."""

import functools
from collections.abc import Callable
from typing import cast

import numba
import numpy as np
import torch
from numba import types
from numpy import ndarray

from rl_lightning.actors import Noise
from rl_lightning.core.errors import diverged
from rl_lightning.core.jit import address_of, kernel, with_signature
from rl_lightning.envs.compiled.compiled_envs import CompiledEnvs, EnvStates, StepArrays
from rl_lightning.envs.env_batch import EnvBatch
from rl_lightning.envs.source import EnvInfo
from rl_lightning.experience.collect.rollout import Rollout, stepwise_rollout
from rl_lightning.fast.acting import CompiledActor, HostActor, why_not_compiled
from rl_lightning.fast.kernels import PackedPolicy, act
from rl_lightning.gate import Gate
from rl_lightning.networks.policy import Policy, PolicyActor
from rl_lightning.spaces.actions import Actions
from rl_lightning.spaces.fields import Arrays
from rl_lightning.spaces.values import Array, is_finite

Roll = Callable[[Arrays, Array, Noise], Rollout]
"""Collects from the latest observations, the actor's state and the noise of each step."""


@kernel
def _rollout(
    act: Callable[..., None],
    step_all: Callable[..., None],
    reset: Callable[..., None],
    step: Callable[..., tuple[float, bool]],
    observe: Callable[..., None],
    rng: np.random.Generator,
    batch: EnvStates,
    out: StepArrays,
    policy: PackedPolicy,
    transform: ndarray,
    noise: ndarray,
    at_random: ndarray,
    actions: ndarray,
) -> None:
    steps, envs, width = actions.shape
    no_masks, values = np.empty((envs, 0), np.bool_), np.empty((envs, width))
    for t in range(steps):
        act(policy, out.observations[t], no_masks, noise[t], at_random[t], actions[t])
        for env in range(envs):
            for i in range(width):
                value = actions[t, env, i] * transform[0, i] + transform[1, i]
                values[env, i] = min(max(value, transform[2, i]), transform[3, i])
        step_all(reset, step, observe, rng, batch, values, out, t)


def _came_first(actions: ndarray, observations: ndarray) -> bool:
    """Whether the first actions that are not finite were chosen on finite observations."""
    step = np.isfinite(actions).all((1, 2)).argmin()
    return is_finite(observations[: step + 1])


class FusedRollout:
    """Collects a whole rollout in one numba kernel, which runs both policy and env."""

    def __init__(self, envs: CompiledEnvs, actor: CompiledActor, gate: Gate) -> None:
        self._gate = gate
        self._envs, self._actor, self._layout = envs, actor, actor.actions
        policy, rows, flags = numba.typeof(actor.packed), types.float32[:, ::1], types.boolean
        acting = types.none(policy, rows, flags[:, ::1], rows, flags[::1], rows)
        stepping = types.none(*envs.step_types)
        self._functions = address_of(act, acting), address_of(envs.step_all, stepping)
        *env_types, _, outcomes, _ = envs.step_types
        argument_types = (
            types.FunctionType(acting),
            types.FunctionType(stepping),
            *env_types,
            outcomes,
            policy,
            types.float64[:, ::1],
            types.float32[:, :, ::1],
            flags[:, ::1],
            types.float32[:, :, ::1],
        )
        # Working out the arguments' types at each call takes longer than a few steps do.
        self._kernel = with_signature(_rollout, *argument_types).get_overload(argument_types)
        no_rows = envs.blank_arrays(1).finals[0, :0]
        self._no_finals = self._as_tensors(no_rows), torch.zeros(0, dtype=torch.int64)

    def __call__(self, first: Arrays, state: ndarray, drawn: Noise) -> Rollout:
        if not self._actor.runs_in_kernel:  # a hook may appear in the middle of a fit
            return stepwise_rollout(self._envs, self._actor, self._gate, first, state, drawn)
        noise, at_random = drawn
        at_random = np.zeros(noise.shape[:2], bool) if at_random is None else at_random
        envs, out = self._envs, self._envs.blank_arrays(len(noise))
        out.observations[0] = first[envs.field.key].reshape(at_random.shape[1], -1)
        actions = np.empty((*at_random.shape, self._layout.width), np.float32)
        noise, at_random = np.ascontiguousarray(noise, np.float32), np.ascontiguousarray(at_random)
        self._kernel(
            *self._functions,
            *envs.functions,
            envs.rng,
            envs.batch,
            out,
            self._actor.packed,
            self._layout.transform,
            noise,
            at_random,
            actions,
        )
        if not is_finite(actions) and _came_first(actions, out.observations):
            raise diverged()
        envs.check_finite(out)
        ended = out.terminated | out.truncated
        finals, rows = self._no_finals
        if ended.any():
            finals = self._as_tensors(out.finals[ended])
            rows = torch.from_numpy(np.flatnonzero(ended))
        return Rollout(
            observations=self._as_tensors(out.observations),
            actions=torch.from_numpy(actions),
            rewards=torch.from_numpy(out.rewards.astype(np.float32)[..., None]),
            terminated=torch.from_numpy(out.terminated),
            truncated=torch.from_numpy(out.truncated),
            ended=torch.from_numpy(ended),
            final_observations=finals,
            final_rows=rows,
        )

    def _as_tensors(self, rows: ndarray) -> dict[str, torch.Tensor]:
        return {key: torch.from_numpy(each) for key, each in self._envs.as_arrays(rows).items()}


def _has_plain_actions(actions: Actions) -> bool:
    return not actions.simplex and all(part.sizes or not part.is_integer for part in actions.parts)


def why_not_fused(policy: Policy, info: EnvInfo) -> str | None:
    """Return why a rollout cannot be one kernel, or None if it can."""
    if reason := info.not_compiled_because or why_not_compiled(policy):
        return reason
    return None if _has_plain_actions(policy.actions) else "the actions are on a simplex or rounded"


def _acts_in_torch(policy: Policy, info: EnvInfo) -> bool:
    return info.device is not None or why_not_compiled(policy) is not None


def describe_path(policy: Policy, info: EnvInfo) -> str:
    """Say in words how rollouts are collected, and why."""
    reason = why_not_fused(policy, info)
    if reason is None:
        return "fused collector: compiled environment and policy in one kernel"
    assert info.source is not None
    envs = info.source.describe_path(info)
    actor = "torch" if _acts_in_torch(policy, info) else "compiled"
    return f"stepwise collector: {envs} environment, {actor} policy ({reason})"


def make_actor(policy: Policy, info: EnvInfo) -> PolicyActor:
    """Return the quickest actor that can run this policy in these envs."""
    if info.stays_on_device and info.device != "cpu":
        return PolicyActor(policy)
    return (HostActor if _acts_in_torch(policy, info) else CompiledActor)(policy)


def make_roll(envs: EnvBatch, actor: PolicyActor, gate: Gate) -> Roll:
    """Return the quickest function that collects a rollout with this actor."""
    is_compiled = isinstance(envs, CompiledEnvs) and isinstance(actor, CompiledActor)
    if is_compiled and _has_plain_actions(actor.actions):
        return FusedRollout(cast(CompiledEnvs, envs), cast(CompiledActor, actor), gate)
    return functools.partial(stepwise_rollout, envs, actor, gate)
