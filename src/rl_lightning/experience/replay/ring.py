"""A preallocated ring that holds each observation, or each frame of a stack, once.

Each env has its own column of slots: slot `row × envs + env`. A transition's next observation is
in the next row. An episode cut by a time limit takes one more slot, for its last observation.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from rl_lightning.core.jit import kernel
from rl_lightning.envs.observations import MASK, Arrays, select

Shapes = Mapping[str, tuple[tuple[int, ...], str]]


class Transitions(NamedTuple):
    observations: Arrays
    actions: ndarray
    rewards: ndarray
    """Discounted and summed over up to n steps."""
    discounts: ndarray
    """γ to the number of steps taken, or 0 after termination."""
    next_observations: Arrays


class Ring:
    def __init__(
        self, capacity: int, envs: int, shapes: Shapes, action_width: int, frame_stack: int = 1
    ) -> None:
        self.envs, self.frame_stack = envs, frame_stack
        self.size = math.ceil(capacity / envs) * envs
        self.filled = 0
        """No slot from here on has been written."""
        self._frames = {
            key: np.zeros((self.size, *shape[self._is_stacked(key) :]), dtype)
            for key, (shape, dtype) in shapes.items()
        }
        self._actions = np.zeros((self.size, action_width), np.float32)
        self._rewards = np.zeros(self.size, np.float32)
        self._terminated = np.zeros(self.size, bool)
        self._ages = np.zeros(self.size, np.int32)
        self.is_transition = np.zeros(self.size, bool)
        self._cursors = np.arange(envs)
        """Each env's slot for the observation that it has yet to act on."""
        self._episodes_were_cut = False

    @staticmethod
    def bytes_per_slot(shapes: Shapes, action_width: int, frame_stack: int) -> int:
        return 4 * action_width + 10 + sum(
            math.prod(shape) * np.dtype(dtype).itemsize // (1 if key == MASK else frame_stack)
            for key, (shape, dtype) in shapes.items()
        )  # fmt: skip

    @property
    def is_empty(self) -> bool:
        return not self.is_transition[self.is_transition.argmax()]  # which stops at the first

    def _is_stacked(self, key: str) -> bool:
        return self.frame_stack > 1 and key != MASK

    def add(
        self,
        observations: Arrays,
        actions: ndarray,
        rewards: ndarray,
        terminated: ndarray,
        truncated: ndarray,
        final_observations: Arrays,
        valid: ndarray | None = None,
    ) -> ndarray:
        """Store a rollout's valid rows. Returns the slots whose `is_transition` was written."""
        if self._episodes_were_cut:
            self._cursors = (self._cursors + self.envs) % self.size
            self._ages[self._cursors], self._episodes_were_cut = 0, False
        cut = truncated & ~terminated
        ended, advances = terminated | truncated, np.ones_like(cut) if valid is None else valid
        slots = _assign_slots(self._cursors, self._ages, advances, ended, cut)
        acted, finals = slots[:-1], (slots[:-1][cut] + self.envs) % self.size
        if valid is None:
            self._write(slots, observations)
        else:
            kept = np.concatenate([valid, np.ones((1, self.envs), bool)])
            self._write(slots[kept], select(observations, kept))
            acted, actions, rewards = acted[valid], actions[valid], rewards[valid]
            terminated = terminated[valid]
        if len(finals):
            self._write(finals, select(final_observations, cut[ended]))
        self._actions[acted], self._rewards[acted] = actions, rewards
        self._terminated[acted] = terminated
        # The oldest slots lose the earlier frames of their stacks.
        ahead = self._cursors + self.envs * np.arange(self.frame_stack)[:, None]
        unusable = np.concatenate([finals, ahead.ravel() % self.size])
        self.is_transition[acted], self.is_transition[unusable] = True, False
        self.filled = max(self.filled, int(slots.max()) + 1, int(finals.max(initial=0)) + 1)
        return np.concatenate([acted.ravel(), unusable])

    def start_new_episodes(self) -> None:
        """Keep each waiting observation as the last of its episode."""
        self._episodes_were_cut = True

    def _write(self, slots: ndarray, observations: Arrays) -> None:
        for key, frames in self._frames.items():
            array = observations[key]
            frames[slots] = array.take(-1, slots.ndim) if self._is_stacked(key) else array

    def _read(self, slots: ndarray) -> Arrays:
        stacks = slots
        if self.frame_stack > 1:
            back = np.minimum(np.arange(self.frame_stack)[::-1], self._ages[slots, None])
            stacks = (slots[:, None] - back * self.envs) % self.size
        return {
            key: frames.take(stacks if self._is_stacked(key) else slots, 0)
            for key, frames in self._frames.items()
        }

    def transitions(self, slots: ndarray, gamma: float, n_steps: int) -> Transitions:
        rewards, discounts, reached = _n_step(
            slots, self._rewards, self._terminated, self.is_transition, self.envs, gamma, n_steps
        )
        observations, actions = self._read(slots), self._actions[slots]
        return Transitions(observations, actions, rewards, discounts, self._read(reached))

    def _columns(self) -> dict[str, ndarray]:
        return {f"observation/{key}": frames for key, frames in self._frames.items()} | {
            "actions": self._actions,
            "rewards": self._rewards,
            "terminated": self._terminated,
            "ages": self._ages,
            "is_transition": self.is_transition,
        }

    def snapshot(self) -> dict[str, Any]:
        """Views, not copies."""
        columns = select(self._columns(), slice(self.filled))
        return {"filled": self.filled, "cursors": self._cursors, "columns": columns}

    def restore(self, state: dict[str, Any]) -> None:
        self.filled, self._cursors[:] = state["filled"], state["cursors"]
        for name, column in self._columns().items():
            column[: self.filled] = state["columns"][name]


@kernel
def _assign_slots(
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
def _n_step(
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
