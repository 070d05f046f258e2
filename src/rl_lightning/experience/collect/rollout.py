"""A rollout, and the two ways to collect one: a step at a time, or whole in one numba kernel."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import cast

import numba
import numpy as np
import torch
from numba import types
from numpy import ndarray
from numpy.typing import DTypeLike
from torch import Tensor

from rl_lightning.actors import Actor, Noise
from rl_lightning.core.errors import diverged
from rl_lightning.core.jit import address_of, kernel, with_signature
from rl_lightning.core.trees import map_leaves
from rl_lightning.envs.compiled.compiled_envs import CompiledEnvs, EnvStates, StepArrays
from rl_lightning.envs.env_batch import EnvBatch, Step
from rl_lightning.envs.source import EnvInfo
from rl_lightning.fast.acting import CompiledActor, HostActor, why_not_compiled
from rl_lightning.fast.kernels import PackedPolicy, act
from rl_lightning.functional.by_device import rows_that_are_set, rows_that_may_be_set
from rl_lightning.gate import Gate, without_originals
from rl_lightning.networks.normalization import Tensors
from rl_lightning.networks.policy import Policy, PolicyActor
from rl_lightning.spaces.actions import Actions
from rl_lightning.spaces.fields import Arrays
from rl_lightning.spaces.teams import TEAM, Place
from rl_lightning.spaces.values import Array, is_finite


@dataclass
class Rollout:
    """Collected steps, as tensors of [steps, envs, ...] on the simulator's device.

    A *row* is `step × envs + env`.
    """

    observations: Tensors
    """One step longer than the rest. After an episode's end comes the next one's first."""
    actions: Tensor
    """Raw actions, before clipping and rescaling."""
    rewards: Tensor
    """The last axis has the environment's reward, then any entries of `info`."""
    terminated: Tensor
    truncated: Tensor
    ended: Tensor
    final_observations: Tensors
    """For each of `final_rows`, the observation that it led to before any reset."""
    final_rows: Tensor
    """Those that ended an episode, or from a simulator on a device, all rows."""
    valid: Tensor | None = None
    """False for a row that is no transition; None where the source has no such rows.

    They lie only between episodes, with no end flag and no reward. The observation of the first
    valid row after them is the episode's first.
    """
    valid_count: int = 0
    """Of the rows in `valid`."""
    lacks_final: Tensor | None = None
    """True at a time limit whose final observation is not known. The one acted on stands in."""
    memories: Tensor | None = None
    """From a policy with memory: its state before each step."""
    durations: Tensor | None = None
    """With `env.duration`: the length of each step."""
    restarted: bool = False
    """Whether the episodes of the rollout before were abandoned, and these are new ones."""

    def valid_rows(self) -> Tensor | None:
        """Return the indices of the rows that are transitions, or None if all are."""
        if self.valid is None:
            return None
        return rows_that_are_set(self.valid.flatten(), self.valid_count)

    def discounts(self, gamma: Tensor) -> Tensor:
        """Return γ to each step's length, [steps, envs, streams], or `gamma` if all are equal."""
        return gamma if self.durations is None else gamma ** self.durations[..., None]

    def to(self, device: torch.device) -> "Rollout":
        """Return the rollout on another device."""
        if self.rewards.device == device:
            return self
        moved = map_leaves(lambda x: x.to(device) if isinstance(x, Tensor) else x, vars(self))
        return Rollout(**moved)


def rollout_of_team(rollout: Rollout, index: int, place: Place) -> Rollout:
    """Return a rollout in one team's own spaces, with the other teams' rows invalid."""
    is_own = rollout.observations[TEAM][:-1] == index
    valid = is_own if rollout.valid is None else is_own & rollout.valid
    is_own_final = valid.flatten()[rollout.final_rows]
    finals = {key: rows[is_own_final] for key, rows in rollout.final_observations.items()}
    return replace(
        rollout,
        observations=place.observations(rollout.observations),
        actions=rollout.actions[..., place.columns],
        rewards=rollout.rewards * valid[..., None],
        terminated=rollout.terminated & valid,
        truncated=rollout.truncated & valid,
        ended=rollout.ended & valid,
        final_observations=place.observations(finals),
        final_rows=rollout.final_rows[is_own_final],
        valid=valid,
        valid_count=int(valid.sum()),
    )


def stepwise_rollout(
    envs: EnvBatch, actor: Actor, gate: Gate, first: Arrays, state: Array, noise: Noise
) -> Rollout:
    """Act and step, once for each row of `noise`. `state` is updated in place.

    A host env's steps are arrays until they are stacked. On a device, this waits only at its end.
    """
    actions, is_on_host = actor.actions, isinstance(state, np.ndarray)
    is_gated = not gate.is_open or envs.is_real_time
    observations = first
    states = [state + 0]
    chosen = []
    steps = []
    explores = [None] * len(noise.draws) if noise.explores is None else noise.explores
    with envs.handing_back(gate):
        for step_noise in map(Noise, noise.draws, explores):
            raw, values, memory = gate.act(actor, observations, states[-1], step_noise)
            if is_on_host and actions.continuous_size and not is_finite(raw):
                raise diverged()  # before it can reach equipment
            step = envs.step(values)
            step = _through(gate, step) if is_gated else step
            if actor.memory_size:
                memory = memory * ~_starts_anew(step)[:, None]
                states[-1:] = [states[-1], memory] if actor.keeps_states else [memory]
            observations = step.observations
            chosen.append(raw)
            steps.append(step)
    valid_count = envs.settle()
    state[:] = states[-1]
    rollout = _stacked(first, chosen, steps)
    if rollout.valid is not None:
        rollout.valid_count = int(rollout.valid.sum()) if valid_count is None else valid_count
    if actor.memory_size and actor.keeps_states:
        rollout.memories = _stack(states[:-1])
    return rollout


def _starts_anew(step: Step) -> Array:
    ended = step.terminated | step.truncated
    return ended if step.valid is None else ended | ~step.valid


def _through(gate: Gate, step: Step) -> Step:
    """Return a step as the policy sees it, to which the gate is part of the environment."""
    if (finals := step.final_observations) is not None:
        ended = step.terminated | step.truncated
        rows = ended if isinstance(ended, np.ndarray) else slice(None)
        finals = without_originals(gate.show(finals, rows))
    gate.start_episodes(_starts_anew(step))
    observations = without_originals(gate.show(step.observations))
    return step._replace(observations=observations, final_observations=finals)


def _stack(rows: Sequence[Array], dtype: DTypeLike | None = None) -> Tensor:
    if isinstance(rows[0], np.ndarray):
        return torch.from_numpy(np.array(rows, dtype))
    return torch.stack(list(rows))


def _stacked(first: Arrays, chosen: Sequence[Array], steps: Sequence[Step]) -> Rollout:
    seen, rewards, terminated, truncated, finals, valid, lacks_finals = zip(*steps, strict=True)
    observations = {key: _stack([each[key] for each in (first, *seen)]) for key in first}
    flags = _stack(terminated), _stack(truncated)
    ended = flags[0] | flags[1]
    rows = rows_that_may_be_set(ended.view(-1))
    rollout = Rollout(
        observations,
        _stack(chosen),
        _stack(rewards, np.float32),
        *flags,
        ended,
        {key: _final_rows(key, finals, observations[key], ended, rows) for key in first},
        rows,
    )
    if any(each is not None for each in valid):
        every_row = terminated[0] | True
        rollout.valid = _stack([every_row if each is None else each for each in valid])
    if any(lacks_finals):
        no_row = terminated[0] & False
        lacking = [x if lacks else no_row for x, lacks in zip(truncated, lacks_finals, strict=True)]
        rollout.lacks_final = _stack(lacking) & ~rollout.terminated
    return rollout


def _final_rows(
    key: str, finals: Sequence[Arrays | None], observations: Tensor, ended: Tensor, rows: Tensor
) -> Tensor:
    given = [each[key] for each in finals if each is not None]
    if not given:
        return observations.new_empty((0, *observations.shape[2:]))
    if isinstance(given[0], np.ndarray):
        return torch.from_numpy(np.concatenate(given))
    # A row that has not ended may hold anything, and so may one that nothing bootstraps from.
    of_all = torch.stack(given)
    of_all = of_all.nan_to_num(0, 0, 0) if of_all.is_floating_point() else of_all
    of_all = of_all.where(ended.view(*ended.shape, *[1] * (of_all.ndim - 2)), observations[1:])
    return of_all.flatten(0, 1) if len(rows) == ended.numel() else of_all.flatten(0, 1)[rows]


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
    no_masks = np.empty((envs, 0), np.bool_)
    values = np.empty((envs, width))
    for t in range(steps):
        act(policy, out.observations[t], no_masks, noise[t], at_random[t], actions[t])
        for env in range(envs):
            for i in range(width):
                value = actions[t, env, i] * transform[0, i] + transform[1, i]
                values[env, i] = min(max(value, transform[2, i]), transform[3, i])
        step_all(reset, step, observe, rng, batch, values, out, t)


def _came_first(actions: ndarray, observations: ndarray) -> bool:
    """Return whether the first actions that are not finite were chosen on finite observations."""
    step = np.isfinite(actions).all((1, 2)).argmin()
    return is_finite(observations[: step + 1])


class FusedRollout:
    """Collects a whole rollout in one numba kernel, which runs both policy and env."""

    def __init__(self, envs: CompiledEnvs, actor: CompiledActor, gate: Gate) -> None:
        self._gate = gate
        self._envs, self._actor, self._layout = envs, actor, actor.actions
        policy = numba.typeof(actor.packed)
        rows = types.float32[:, ::1]
        flags = types.boolean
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
        noise = np.ascontiguousarray(noise, np.float32)
        at_random = np.ascontiguousarray(at_random)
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
