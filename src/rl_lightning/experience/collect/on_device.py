"""A rollout in a tensor simulator. The host waits for the device only once, at its end."""

import contextlib
import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from rl_lightning.actors import Noise
from rl_lightning.envs.batched.batched_envs import ALL_ROWS, Advance, ArrayReader, BatchedEnvs
from rl_lightning.envs.env_batch import Step
from rl_lightning.experience.collect.rollout import Rollout, Trajectory, act_and_step, diverged
from rl_lightning.networks.distributions import to_noise
from rl_lightning.networks.normalization import Tensors
from rl_lightning.networks.policy import Policy, PolicyActor, to_tensor, to_tensors
from rl_lightning.spaces.actions import Actions
from rl_lightning.spaces.fields import MASK, Field
from rl_lightning.spaces.nesting import pick
from rl_lightning.spaces.values import UnfitValue, read_reward_batch


class TensorReader(ArrayReader):
    """Copies on a device, not yet checked. What is no tensor of the right size goes by the host."""

    library = torch

    def __init__(self, size: int, actions: Actions, device: torch.device) -> None:
        super().__init__(size, actions)
        self._device = device
        self._filled = functools.cache(lambda value: torch.full((size,), value, device=device))

    def own(self, array: Any) -> Tensor:
        return to_tensor(array, self._device)

    def rows_of(self, flags: Tensor) -> slice:
        return ALL_ROWS

    def _fits(self, value: Any, *shape: int) -> bool:
        is_batch = isinstance(value, Tensor) and value.shape[:1] == (self.size,)
        return is_batch and value.numel() == self.size * math.prod(shape)

    def _copy(self, value: Any, dtype: torch.dtype, *shape: int) -> Tensor:
        if not isinstance(value, Tensor):
            value = torch.from_numpy(np.array(value))
        copied = torch.empty(value.shape, dtype=dtype, device=self._device).copy_(value)
        return copied if value.shape[1:] == shape else copied.view(self.size, *shape)

    def flags(self, flags: Any) -> Tensor:
        return self._copy(flags if self._fits(flags) else super().flags(flags), torch.bool)

    def rewards(self, rewards: Any) -> Tensor:
        is_batch = isinstance(rewards, Tensor) and rewards.shape[:1] == (self.size,)
        return self._copy(rewards if is_batch else super().rewards(rewards), torch.float32, -1)

    def field(self, field: Field, observations: Any, rows: Any = ALL_ROWS) -> Tensor:
        value, dtype = None, getattr(torch, field.dtype)
        with contextlib.suppress(LookupError, TypeError):
            value = pick(observations, field.path)
        has_shape = isinstance(value, Tensor) and value.shape[1:] == field.shape
        if not (has_shape and self._fits(value, *field.shape) and _holds(dtype, value)):
            value = super().field(field, observations)
        return self._copy(value, dtype, *field.shape)

    def masks(self, masks: Any) -> Tensor:
        size = self.actions.mask_size
        return self._copy(
            masks if self._fits(masks, size) else super().masks(masks), torch.bool, size
        )

    def check_legal(self, masks: Tensor) -> Tensor:
        return masks

    def numbers(self, value: Any, key: str, missing: float) -> Tensor:
        if value is None:
            return self._filled(missing)
        if isinstance(value, Tensor) and not value.ndim:
            value = value.expand(self.size)
        value = value if self._fits(value) else super().numbers(value, key, missing)
        return self._copy(value, torch.float32)


def _holds(dtype: torch.dtype, value: Any) -> bool:
    """Whether a copy in this type needs no check."""
    return dtype in (torch.float32, value.dtype) or (
        dtype == torch.int64 and not value.is_floating_point()
    )


@torch.no_grad()
def device_rollout(
    envs: BatchedEnvs, policy: Policy[Any], first: Mapping[str, Any], state: np.ndarray, steps: int
) -> Rollout:
    """Observations and actions stay tensors. `state` is updated in place."""
    simulator, actions, device = envs.simulator, policy.actions, policy.device
    read, advances = TensorReader(simulator.size, actions, device), list[Advance]()
    envs.observations = start = to_tensors(first, device)
    shape = steps, simulator.size, actions.noise_size
    if actions.mask_size:
        noise = to_noise(torch.rand(shape, device=device), actions)
    else:
        noise = torch.randn(shape, device=device)
    # Broadcasting over a short last axis is several times slower.
    transform = policy.transform[:, None].repeat(1, simulator.size, 1).unbind()

    def step_with(raw: Tensor) -> Step:
        parts = policy.env_actions(raw, transform)
        by_path = {part.path: parts[part.key].to(simulator.device) for part in actions.parts}
        advances.append(envs.advance(actions.nest(by_path), read))
        return advances[-1].step

    memory = to_tensor(state, device)
    trajectory = act_and_step(PolicyActor(policy), step_with, start, memory, map(Noise, noise))
    if policy.memory_size:
        state[:] = trajectory.states[-1].numpy(force=True)
    rollout = _as_rollout(start, trajectory, device)
    try:
        _check(envs, rollout)
    except UnfitValue as error:
        raise envs.fault(error) from None
    reports = cast(list[Tensors], [advance.reports for advance in advances])
    guessed = [advance.guesses_finals for advance in advances]
    envs.note_ends(
        {name: _to_host([each[name] for each in reports])[rollout.ended] for name in reports[0]},
        (rollout.truncated & ~rollout.terminated)[guessed],
    )
    if envs.reset_check is not None:
        envs.reset_check.watch(rollout.ended, rollout.rewards)
    return rollout


def _to_host(rows: Sequence[Any]) -> np.ndarray:
    return torch.stack(list(rows)).numpy(force=True)


def _as_rollout(first: Tensors, trajectory: Trajectory, device: torch.device) -> Rollout:
    observations, rewards, *flags, finals, _ = zip(*trajectory.steps, strict=True)
    terminated, truncated = map(_to_host, flags)
    ended = terminated | truncated
    ends = to_tensor(ended.nonzero()[1], device).split(ended.sum(1).tolist())
    ending = [(finals[step], ends[step]) for step in np.flatnonzero(ended.any(1)).tolist() or [0]]
    tensors: dict[str, Any] = {
        "observations": {k: torch.stack([x[k] for x in (first, *observations)]) for k in first},
        "actions": torch.stack(trajectory.actions),
        "final_observations": {
            key: torch.cat([of_all[key].index_select(0, rows) for of_all, rows in ending])
            for key in first
        },
    }
    return Rollout(
        **tensors,
        rewards=_to_host(rewards).astype(np.float64),
        terminated=terminated,
        truncated=truncated,
        valid=trajectory.valid(_to_host),
    )


def _check(envs: BatchedEnvs, rollout: Any) -> None:
    """One sum tells whether all is finite. If not, the host finds the step at fault."""
    layout, observations, rewards = envs.layout, rollout.observations, rollout.rewards
    floats = [rows for rows in observations.values() if rows.is_floating_point()]
    total = float(sum(rows.sum() for rows in (rollout.actions, *floats))) + rewards.sum()
    masks = None if layout.mask_source is None else observations[MASK][1:].numpy(force=True)
    if np.isfinite(total) and (masks is None or layout.actions.has_legal_action(masks)):
        return
    envs.steps -= len(rewards)
    for t in range(len(rewards)):
        envs.steps += 1
        if not rollout.actions[t].isfinite().all():
            raise diverged()
        for field in layout.fields:
            replace(field, path=()).read_batch(observations[field.key][t + 1])
        read_reward_batch(rewards[t], envs.simulator.size)
        if masks is not None:
            layout.actions.check_legal(masks[t])
