"""A preallocated ring that holds each observation, or each frame of a stack, once.

Each env has its own column of slots: slot `row × envs + env`. A transition's next observation is
in the next row. An episode cut by a time limit takes one more slot, for its last observation.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy import ndarray

from rl_lightning.core.jit import kernel
from rl_lightning.experience.limits import Limits
from rl_lightning.experience.transitions import Shapes, Transitions
from rl_lightning.spaces.fields import MASK, PREVIOUS, Arrays, select

_NEVER_STACKED = (MASK, PREVIOUS)

Reader = Callable[[ndarray], dict[str, Any]]
"""Gives the observations in some slots, as arrays or as tensors."""


class Ring:
    def __init__(
        self,
        capacity: int,
        envs: int,
        shapes: Shapes,
        action_width: int,
        frame_stack: int = 1,
        keeps_terminal: bool = False,
        memory_size: int = 0,
        limits: Limits | None = None,
    ) -> None:
        """With `keeps_terminal`, an episode that terminates keeps its last observation too."""
        self.envs, self.frame_stack, self._keeps_terminal = envs, frame_stack, keeps_terminal
        self.size = math.ceil(capacity / envs) * envs
        self.filled = 0
        """No slot from here on has been written."""
        self.frames = {
            key: np.zeros((self.size, *shape[self._is_stacked(key) :]), dtype)
            for key, (shape, dtype) in shapes.items()
        }
        self.actions = np.zeros((self.size, action_width), np.float32)
        self.memories = np.zeros((self.size, memory_size), np.float32)
        """The state that the policy acted from."""
        self.rewards = np.zeros(self.size, np.float32)
        self._limits = limits
        self.costs = np.zeros((len(limits.keys) if limits else 0, self.size), np.float32)
        self.terminated = np.zeros(self.size, bool)
        self.ages = np.zeros(self.size, np.int32)
        """Steps since the start of the episode."""
        self.is_transition = np.zeros(self.size, bool)
        self._cursors = np.arange(envs)
        """Each env's slot for the observation that it has yet to act on."""
        self._episodes_were_cut = False

    @staticmethod
    def bytes_per_slot(
        shapes: Shapes, action_width: int, frame_stack: int = 1, memory_size: int = 0
    ) -> int:
        """With the defaults, that is also the size of an observation's row in a batch."""
        frames = {key: 1 if key in _NEVER_STACKED else frame_stack for key in shapes}
        return 4 * (action_width + memory_size) + 10 + sum(
            math.prod(shape) * np.dtype(dtype).itemsize // frames[key]
            for key, (shape, dtype) in shapes.items()
        )  # fmt: skip

    @property
    def is_empty(self) -> bool:
        return not self.is_transition[self.is_transition.argmax()]  # which stops at the first

    def _is_stacked(self, key: str) -> bool:
        return self.frame_stack > 1 and key not in _NEVER_STACKED

    def add(
        self,
        observations: Arrays,
        actions: ndarray,
        rewards: ndarray,
        terminated: ndarray,
        truncated: ndarray,
        final_observations: Arrays,
        valid: ndarray | None = None,
        memories: ndarray | None = None,
        costs: ndarray | None = None,
    ) -> ndarray:
        """Store a rollout's valid rows. Returns the slots whose `is_transition` was written."""
        if self._episodes_were_cut:
            self._cursors = (self._cursors + self.envs) % self.size
            self.ages[self._cursors], self._episodes_were_cut = 0, False
        ended = terminated | truncated
        cut = ended if self._keeps_terminal else truncated & ~terminated
        advances = np.ones_like(cut) if valid is None else valid
        slots = _assign_slots(self._cursors, self.ages, advances, ended, cut)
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
        self.actions[acted], self.rewards[acted] = actions, rewards
        self.terminated[acted] = terminated
        if memories is not None:
            self.memories[acted] = memories if valid is None else memories[valid]
        if costs is not None:
            self.costs.T[acted] = costs if valid is None else costs[valid]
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
        for key, frames in self.frames.items():
            array = observations[key]
            frames[slots] = array.take(-1, slots.ndim) if self._is_stacked(key) else array

    def places_of(self, slots: ndarray) -> Arrays:
        """By key, the slots of the frames that make up these observations."""
        stacks = slots
        if self.frame_stack > 1:
            back = np.minimum(np.arange(self.frame_stack)[::-1], self.ages[slots, None])
            stacks = (slots[:, None] - back * self.envs) % self.size
        return {key: stacks if self._is_stacked(key) else slots for key in self.frames}

    def read(self, slots: ndarray) -> Arrays:
        return {key: self.frames[key].take(at, 0) for key, at in self.places_of(slots).items()}

    def later(self, slots: ndarray, steps: ndarray | int) -> ndarray:
        return (slots + self.envs * steps) % self.size

    def steps_between(self, slots: ndarray, later: ndarray) -> ndarray:
        return (later - slots) % self.size // self.envs

    def steps_to_newest(self, slots: ndarray) -> ndarray:
        return self.steps_between(slots, self._cursors[slots % self.envs])

    def steps_left_in_episode(self, slots: ndarray) -> ndarray:
        """To its last stored observation."""
        return _steps_left_in_episode(slots, self.steps_to_newest(slots), self.ages, self.envs)

    def n_step(self, slots: ndarray, gamma: float, n: int) -> tuple[ndarray, ndarray, ndarray]:
        """The rewards and discounts of `Transitions`, and the slots reached.

        Costs count at today's multipliers, whatever those were when the step was stored.
        """
        rest = self.terminated, self.is_transition, self.envs, gamma, n
        rewards, discounts, reached = _n_step(slots, self.rewards, *rest)
        if self._limits:
            costs = (_n_step(slots, column, *rest)[0] for column in self.costs)
            rewards = self._limits.penalized_rewards(np.stack([rewards, *costs], 1))
        return rewards, discounts, reached

    def transitions(
        self, slots: ndarray, gamma: float, n_steps: int, read: Reader | None = None
    ) -> Transitions:
        read = read or self.read
        rewards, discounts, reached = self.n_step(slots, gamma, n_steps)
        observations, actions = read(slots), self.actions.take(slots, 0)
        return Transitions(observations, actions, rewards, discounts, read(reached))

    def _columns(self) -> dict[str, ndarray]:
        frames = {f"observation/{key}": frames for key, frames in self.frames.items()}
        return frames | {
            **({"memories": self.memories} if self.memories.size else {}),
            **({"costs": self.costs.T} if self.costs.size else {}),
            "actions": self.actions,
            "rewards": self.rewards,
            "terminated": self.terminated,
            "ages": self.ages,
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


@kernel
def _steps_left_in_episode(slots: ndarray, newer: ndarray, ages: ndarray, envs: int) -> ndarray:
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
