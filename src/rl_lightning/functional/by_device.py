"""The few functions that depend on the device.

On a CPU each is a numba kernel on the tensors' own memory. Anywhere else, and in a trace, it is
torch with fixed shapes, so the host never waits for a result.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from rl_lightning.core.devices import is_on_host
from rl_lightning.core.jit import kernel
from rl_lightning.core.randomness import DeviceRng


def rows_that_may_be_set(flags: Tensor) -> Tensor:
    """Return the indices of the set flags, or on a GPU, where that would wait, all indices."""
    if is_on_host(flags):
        return torch.from_numpy(flags.numpy().nonzero()[0])
    return torch.arange(len(flags), device=flags.device)


def rows_that_are_set(flags: Tensor, count: int) -> Tensor:
    """Return the indices of the set flags, given how many they are."""
    return rows_that_may_be_set(flags) if is_on_host(flags) else set_rows_first(flags)[:count]


def set_rows_first(flags: Tensor) -> Tensor:
    """Return every index into a vector, with those of the set flags first and in their order."""
    return (~flags).to(torch.uint8).argsort(stable=True)


def write_rows(indices: Tensor, *pairs: tuple[Tensor, Tensor]) -> None:
    """Write rows into each target at `indices`. The rows are [steps, envs, ...] or flat."""
    if not is_on_host(indices):
        for target, rows in pairs:
            target.index_copy_(0, indices, rows.reshape(len(indices), *target.shape[1:]))
        return
    places = indices.numpy()
    for target, rows in pairs:
        stored = target.numpy()
        stored[places] = rows.numpy().reshape(len(places), *stored.shape[1:])


def arrays_if_on_host(*tensors: Tensor) -> tuple[Any, ...]:
    """Return NumPy views of CPU tensors, on which small formulas take a third as long."""
    return tuple([each.numpy() for each in tensors]) if is_on_host(tensors[0]) else tensors


# Scans over time, of [steps, envs, streams]


def discounted_sums(terms: Any, decay: Any) -> Tensor:
    """Compute Sₜ = termₜ + decayₜ Sₜ₊₁, from the last step back.

    It takes what `arrays_if_on_host` gives.
    """
    if isinstance(terms, ndarray):
        return torch.from_numpy(_discounted_sums(terms, decay))
    reach = 1
    while reach < len(terms):  # each round doubles the steps that a sum covers
        near, far = slice(-reach), slice(reach, None)
        terms = torch.cat([terms[near] + decay[near] * terms[far], terms[-reach:]])
        decay = torch.cat([decay[near] * decay[far], decay[-reach:]])
        reach *= 2
    return terms


@kernel
def _discounted_sums(terms: ndarray, decay: ndarray) -> ndarray:
    sums = terms.copy()
    steps, envs, streams = terms.shape
    for step in range(steps - 2, -1, -1):
        for env in range(envs):
            for stream in range(streams):
                sums[step, env, stream] += decay[step, env, stream] * sums[step + 1, env, stream]
    return sums


def running_totals(terms: Tensor, ended: Tensor, gamma: Tensor, carried: Tensor) -> Tensor:
    """Compute Rₜ = γ Rₜ₋₁ + termₜ, restarting after each end, and update `carried`.

    `ended` has a flag for each stream, or one for all. `gamma` is by stream, or like `terms`.
    """
    gamma = gamma if gamma.ndim == 3 else gamma.view(1, 1, -1)
    if is_on_host(terms):
        arrays = terms.numpy(), ended.numpy(), gamma.numpy(), carried.numpy()
        return torch.from_numpy(_running_totals(*arrays))
    goes_on = ~ended
    terms = torch.cat([terms[:1] + gamma[:1] * carried, terms[1:]]).to(carried.dtype)
    decay = gamma * goes_on.roll(1, 0)
    totals = discounted_sums(terms.flip(0), decay.flip(0)).flip(0)
    carried.copy_(totals[-1] * goes_on[-1])
    return totals


@kernel
def _running_totals(terms: ndarray, ended: ndarray, gamma: ndarray, carried: ndarray) -> ndarray:
    steps, envs, streams = terms.shape
    totals = np.empty(terms.shape, carried.dtype)
    for step in range(steps):
        for env in range(envs):
            discounts = gamma[min(step, gamma.shape[0] - 1), min(env, gamma.shape[1] - 1)]
            for stream in range(streams):
                total = discounts[stream] * carried[env, stream] + terms[step, env, stream]
                totals[step, env, stream] = total
                carried[env, stream] = 0.0 if ended[step, env, stream % ended.shape[2]] else total
    return totals


# The replay buffer


class BufferIndex(NamedTuple):
    """Where a replay buffer's steps are. Index `row × envs + env` is in that env's column.

    `ages` and `is_transition` have one spare entry at their end, which takes masked-out writes.
    """

    cursors: Tensor
    """Each env's index for the observation that it has yet to act on."""
    ages: Tensor
    """Steps since the start of the episode."""
    is_transition: Tensor
    filled: Tensor
    """One number: no index from here on has been written."""


def assign_indices(
    index: BufferIndex, valid: Tensor | None, ended: Tensor, keeps_final: Tensor, frame_stack: int
) -> tuple[Tensor, Tensor]:
    """Advance the index by a rollout of [steps, envs].

    Returns where each of the (steps + 1) × envs observations goes, and each row's final one.
    Whatever is not to be stored goes to the spare index.
    """
    if is_on_host(ended):
        flags = np.ones(ended.shape, bool) if valid is None else valid.numpy()
        arrays: Any = [each.numpy() for each in (*index, ended, keeps_final)]
        assigned = _assign_indices(frame_stack, flags, *arrays)
        return torch.from_numpy(assigned[0]), torch.from_numpy(assigned[1])
    cursors, ages, is_transition, filled = index
    envs, spare = len(cursors), len(ages) - 1
    valid = torch.ones_like(ended) if valid is None else valid
    reached = (cursors + envs * (valid.long() + keeps_final).cumsum(0)) % spare
    acted = torch.cat([cursors[None], reached[:-1]]).where(valid, spare)
    finals = ((acted + envs) % spare).where(keeps_final, spare).flatten()
    age = ages[cursors, None].float()
    age = running_totals(valid[..., None].float(), ended[..., None], age.new_ones(1), age)[..., 0]
    ages.index_copy_(0, finals, age.int().flatten())
    ages.index_copy_(0, reached.where(valid, spare).flatten(), (age.int() * ~ended).flatten())
    cursors.copy_(reached[-1])
    is_transition.index_fill_(0, acted.flatten(), True)
    is_transition.index_fill_(
        0, torch.cat([finals, unsampleable_indices(index, frame_stack)]), False
    )
    filled.copy_(filled.maximum(torch.maximum(reached.max(), (finals % spare).max()) + 1))
    return torch.cat([acted.flatten(), cursors]), finals


def unsampleable_indices(index: BufferIndex, frame_stack: int) -> Tensor:
    """Return the newest indices, and the oldest ones, whose frames those overwrite."""
    cursors = index.cursors
    rows = torch.arange(frame_stack, device=cursors.device)[:, None]
    return ((cursors + len(cursors) * rows) % (len(index.ages) - 1)).flatten()


@kernel
def _assign_indices(
    frame_stack: int,
    valid: ndarray,
    cursors: ndarray,
    ages: ndarray,
    is_transition: ndarray,
    filled: ndarray,
    ended: ndarray,
    keeps_final: ndarray,
) -> tuple[ndarray, ndarray]:
    (steps, envs), spare = ended.shape, len(ages) - 1
    places = np.full((steps + 1, envs), spare)
    finals = np.full(steps * envs, spare)
    for env in range(envs):
        at = cursors[env]
        for step in range(steps):
            if valid[step, env]:
                places[step, env], is_transition[at] = at, True
                age, at = ages[at] + 1, (at + envs) % spare
                if keeps_final[step, env]:
                    finals[step * envs + env], ages[at], is_transition[at] = at, age, False
                    filled[0], at = max(filled[0], at + 1), (at + envs) % spare
                ages[at] = 0 if ended[step, env] else age
            filled[0] = max(filled[0], at + 1)
        places[steps, env] = cursors[env] = at
        for row in range(frame_stack):
            is_transition[(at + row * envs) % spare] = False
    return places.reshape(-1), finals


def n_step_returns(
    indices: Tensor,
    rewards: Tensor,
    terminated: Tensor,
    continues: Tensor,
    durations: Tensor,
    stride: int,
    gamma: float,
    n_steps: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return Σ γᵏ rₖ for each column of `rewards`, the discount left, and the index reached.

    A step's successor is `stride` further on, around the end. A sum stops after n steps, at a
    termination, or before an index at which `continues` is false. Unless `durations` is empty,
    each step discounts by γ to its length.
    """
    if is_on_host(indices):
        arrays = indices.numpy(), rewards.numpy(), terminated.numpy(), continues.numpy()
        sums, discounts, reached = _n_step_returns(
            *arrays, durations.numpy(), stride, gamma, n_steps
        )
        return torch.from_numpy(sums), torch.from_numpy(discounts), torch.from_numpy(reached)

    def discounts_at(indices: Tensor) -> Tensor:
        return (gamma ** durations[indices] if len(durations) else gamma) * ~terminated[indices]

    total, discount = rewards[indices], discounts_at(indices)
    indices, going = (indices + stride) % len(rewards), discount > 0
    for _ in range(n_steps - 1):
        going = going & continues[indices] & (discount > 0)
        total = total + (going * discount)[:, None] * rewards[indices]
        discount = (discount * discounts_at(indices)).where(going, discount)
        indices = (indices + stride * going) % len(rewards)
    return total, discount, indices


@kernel
def _n_step_returns(
    indices: ndarray,
    rewards: ndarray,
    terminated: ndarray,
    continues: ndarray,
    durations: ndarray,
    stride: int,
    gamma: float,
    n_steps: int,
) -> tuple[ndarray, ndarray, ndarray]:
    sums = np.zeros((len(indices), rewards.shape[1]), np.float32)
    discounts = np.empty(len(indices), np.float32)
    reached = np.empty_like(indices)
    for i in range(len(indices)):
        at, discount = indices[i], 1.0
        for _ in range(n_steps):
            for column in range(rewards.shape[1]):
                sums[i, column] += discount * rewards[at, column]
            of_step = gamma ** np.float64(durations[at]) if len(durations) else gamma
            discount = 0.0 if terminated[at] else discount * of_step
            at = (at + stride) % len(rewards)
            if discount == 0 or not continues[at]:
                break
        discounts[i], reached[i] = discount, at
    return sums, discounts, reached


def sample_uniformly(index: BufferIndex, count: int, rng: DeviceRng) -> Tensor:
    """Return the indices of so many transitions, with replacement."""
    if is_on_host(index.ages):
        usable, filled = index.is_transition.numpy(), index.filled.item()
        drawn = (rng.host.random(count) * filled).astype(np.int64)  # quicker than `integers`
        while len(again := (~usable[drawn]).nonzero()[0]):
            drawn[again] = rng.host.random(len(again)) * filled
        return torch.from_numpy(drawn)
    so_far = index.is_transition.cumsum(0)
    return torch.searchsorted(so_far, rng.below(so_far[-1], count), right=True)
