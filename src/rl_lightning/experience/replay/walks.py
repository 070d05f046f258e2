"""Kernels that walk down an env's column of slots in the ring."""

import numpy as np
from numpy import ndarray

from rl_lightning.core.jit import kernel


@kernel
def assign_slots(
    cursors: ndarray, ages: ndarray, valid: ndarray, ended: ndarray, cut: ndarray
) -> ndarray:
    """The slot of each observation, [steps + 1, envs]. Moves the cursors and fills in `ages`."""
    envs = len(cursors)
    slots = np.empty((len(ended) + 1, envs), np.int64)
    for env in range(envs):
        slot = slots[0, env] = cursors[env]
        for step in range(len(ended)):
            if valid[step, env]:
                age, slot = ages[slot] + 1, (slot + envs) % len(ages)
                if cut[step, env]:
                    ages[slot], slot = age, (slot + envs) % len(ages)
                ages[slot] = 0 if ended[step, env] else age
            slots[step + 1, env] = slot
        cursors[env] = slot
    return slots


@kernel
def n_step(
    slots: ndarray,
    rewards: ndarray,
    terminated: ndarray,
    is_transition: ndarray,
    envs: int,
    gamma: float,
    n_steps: int,
) -> tuple[ndarray, ndarray, ndarray]:
    """Σ γᵏ rₖ up to n steps or the first cut, the discount that remains, and the slot reached."""
    sums, discounts = np.empty(len(slots), np.float32), np.empty(len(slots), np.float32)
    reached = np.empty_like(slots)
    for i in range(len(slots)):
        slot, total, discount = slots[i], 0.0, 1.0
        for _ in range(n_steps):
            total += discount * rewards[slot]
            discount = 0.0 if terminated[slot] else discount * gamma
            slot = (slot + envs) % len(rewards)
            if discount == 0 or not is_transition[slot]:
                break
        sums[i], discounts[i], reached[i] = total, discount, slot
    return sums, discounts, reached


@kernel
def steps_left_in_episode(slots: ndarray, newer: ndarray, ages: ndarray, envs: int) -> ndarray:
    """How many of the `newer` slots after each are of its episode: there, age keeps step."""
    steps = np.empty_like(slots)
    for i in range(len(slots)):
        low, high = 0, newer[i]
        while low < high:
            middle = (low + high + 1) // 2
            if ages[(slots[i] + middle * envs) % len(ages)] == ages[slots[i]] + middle:
                low = middle
            else:
                high = middle - 1
        steps[i] = low
    return steps
