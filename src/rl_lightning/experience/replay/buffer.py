"""A preallocated replay buffer that holds each observation, or each frame of a stack, once.

Each env has its own column: index `row × envs + env`. A transition's next observation is in the
next row. An episode cut by a time limit takes one more row, for its last observation.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rl_lightning.core.devices import is_on_host
from rl_lightning.experience.collect.rollout import Rollout
from rl_lightning.experience.transitions import Shapes, Transitions
from rl_lightning.functional.by_device import (
    BufferIndex,
    assign_indices,
    n_step_returns,
    write_rows,
)
from rl_lightning.networks.normalization import Tensors
from rl_lightning.spaces.fields import CONTROLLER, MASK, PREVIOUS

_NEVER_STACKED = (MASK, PREVIOUS, CONTROLLER)


class ReplayBuffer:
    """Stores rollouts, and reads n-step transitions back, without making the host wait."""

    def __init__(
        self,
        capacity: int,
        envs: int,
        shapes: Shapes,
        action_width: int,
        *,
        frame_stack: int = 1,
        keeps_terminal: bool = False,
        memory_size: int = 0,
        costs: int = 0,
        has_durations: bool = False,
        device: torch.device = torch.device("cpu"),
    ) -> None:
        """With `keeps_terminal`, an episode that terminates keeps its last observation too."""
        self.envs, self.frame_stack, self._keeps_terminal = envs, frame_stack, keeps_terminal
        self.size, self.device = math.ceil(capacity / envs) * envs, device
        self.frames = {
            key: self._column(dtype, *shape[self._is_stacked(key) :])
            for key, (shape, dtype) in shapes.items()
        }
        self.actions = self._column("float32", action_width)
        self.memories = self._column("float32", memory_size)
        """The state that the policy acted from."""
        self.rewards = self._column("float32", 1 + costs)
        """The reward, then each cost."""
        self.durations = self._column("float32")[: None if has_durations else 0]
        """The length of each step, or empty."""
        self.terminated, self.is_transition = self._column("bool"), self._column("bool")
        self.ages = self._column("int32")
        cursors = torch.arange(envs, device=device)
        self.index = BufferIndex(cursors, self.ages, self.is_transition, cursors.new_zeros(1))
        self._without_spare = self.rewards[:-1], self.terminated, self.is_transition, self.durations
        self._episodes_were_cut = self._has_transitions = False

    def _column(self, dtype: str, *shape: int) -> Tensor:
        """Allocate a column, with one spare entry at its end that takes masked-out writes."""
        if self.device.type == "cpu":  # NumPy's zeros take memory only as they are written
            return torch.from_numpy(np.zeros((self.size + 1, *shape), dtype))
        return torch.zeros(self.size + 1, *shape, dtype=getattr(torch, dtype), device=self.device)

    @staticmethod
    def bytes_per_step(
        shapes: Shapes, action_width: int, frame_stack: int = 1, memory_size: int = 0
    ) -> int:
        """Return the bytes that a step takes. With the defaults, that is a batch's row too."""
        frames = {key: 1 if key in _NEVER_STACKED else frame_stack for key in shapes}
        observation = sum(
            math.prod(shape) * np.dtype(dtype).itemsize // frames[key]
            for key, (shape, dtype) in shapes.items()
        )
        return observation + 4 * (action_width + memory_size) + 10  # a reward, an age and two flags

    @property
    def is_empty(self) -> bool:
        """Whether it holds no transition. A GPU is asked only until it has one."""
        if is_on_host(self.is_transition):
            flags = self.is_transition.numpy()
            return not flags[flags.argmax()]  # which stops at the first
        self._has_transitions = self._has_transitions or bool(self.is_transition.any())
        return not self._has_transitions

    def _is_stacked(self, key: str) -> bool:
        return self.frame_stack > 1 and key not in _NEVER_STACKED

    def add(self, rollout: Rollout) -> tuple[Tensor, Tensor]:
        """Store a rollout's valid rows. Returns where its steps and its final observations went."""
        rollout, cursors = rollout.to(self.device), self.index.cursors
        if self._episodes_were_cut:
            self.ages.index_fill_(0, cursors.copy_(self.later(cursors, 1)), 0)
            self._episodes_were_cut = False
        ended = rollout.ended
        keeps_final = ended if self._keeps_terminal else ended ^ rollout.terminated
        places, finals = assign_indices(
            self.index, rollout.valid, ended, keeps_final, self.frame_stack
        )
        self._write(places, rollout.observations)
        if rollout.final_rows.numel():
            self._write(finals[rollout.final_rows], rollout.final_observations)
        acted = places[: ended.numel()]
        write_rows(
            acted,
            (self.actions, rollout.actions),
            (self.rewards, rollout.rewards),
            (self.terminated, rollout.terminated),
        )
        if rollout.memories is not None:
            write_rows(acted, (self.memories, rollout.memories))
        if rollout.durations is not None:
            write_rows(acted, (self.durations, rollout.durations))
        if rollout.lacks_final is not None:  # nobody saw where such a step led
            unknown = acted.where(rollout.lacks_final.view(-1), self.size)
            self.is_transition.index_fill_(0, unknown, False)
        return acted, finals

    def start_new_episodes(self) -> None:
        """Keep each waiting observation as the last of its episode."""
        self._episodes_were_cut = True

    def _write(self, indices: Tensor, observations: Tensors) -> None:
        for key, frames in self.frames.items():
            rows = observations[key]
            newest = rows.select(-frames.ndim, -1) if self._is_stacked(key) else rows
            write_rows(indices, (frames, newest))

    def read(self, indices: Tensor) -> Tensors:
        """Return the observations at these indices."""
        if self.frame_stack == 1:
            return {key: frames.index_select(0, indices) for key, frames in self.frames.items()}
        back = torch.arange(self.frame_stack - 1, -1, -1, device=self.device)
        stacks = self.later(indices[:, None], -back.minimum(self.ages[indices, None]))
        return {
            key: frames.index_select(0, stacks.flatten()).unflatten(0, stacks.shape)
            if self._is_stacked(key)
            else frames.index_select(0, indices)
            for key, frames in self.frames.items()
        }

    def later(self, indices: Tensor, steps: Tensor | int) -> Tensor:
        """Return the indices so many steps later in the same env."""
        return (indices + self.envs * steps) % self.size

    def steps_between(self, indices: Tensor, later: Tensor) -> Tensor:
        """Return how many steps later the second indices are than the first."""
        return (later - indices) % self.size // self.envs

    def steps_to_newest(self, indices: Tensor) -> Tensor:
        """Return how many steps each index is before its env's newest observation."""
        return self.steps_between(indices, self.index.cursors[indices % self.envs])

    def n_step(self, indices: Tensor, gamma: float, n: int) -> tuple[Tensor, Tensor, Tensor]:
        """Return the rewards and discounts of `Transitions`, and the indices reached."""
        return n_step_returns(indices, *self._without_spare, self.envs, gamma, n)

    def transitions(self, indices: Tensor, gamma: float, n_steps: int) -> Transitions:
        """Return the n-step transitions that start at these indices."""
        rewards, discounts, reached = self.n_step(indices, gamma, n_steps)
        actions = self.actions.index_select(0, indices)
        return Transitions(self.read(indices), actions, rewards, discounts, self.read(reached))

    def _columns(self) -> Tensors:
        frames = {f"observation/{key}": frames for key, frames in self.frames.items()}
        optional = {
            "memories": self.memories,
            "costs": self.rewards[:, 1:],
            "durations": self.durations,
        }
        return frames | {
            **{name: column for name, column in optional.items() if column.numel()},
            "actions": self.actions,
            "rewards": self.rewards[:, 0],
            "terminated": self.terminated,
            "ages": self.ages,
            "is_transition": self.is_transition,
        }

    def state_dict(self) -> dict[str, Any]:
        """Return its contents, which on the host are views and not copies."""
        filled = int(self.index.filled)
        columns = {name: x[:filled].numpy(force=True) for name, x in self._columns().items()}
        cursors = self.index.cursors.numpy(force=True)
        return {"filled": filled, "cursors": cursors, "columns": columns}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the contents that `state_dict` gave."""
        saved = {key: state["columns"][f"observation/{key}"] for key in self.frames}
        if any(saved[key].ndim > frames.ndim for key, frames in self.frames.items()):
            # Format 2 kept whole stacks where a time limit was outside the stack's wrapper.
            self.frame_stack = 1
            self.frames = {k: self._column(str(x.dtype), *x.shape[1:]) for k, x in saved.items()}
        self.index.filled.fill_(state["filled"])
        self.index.cursors.copy_(torch.from_numpy(state["cursors"]))
        for name, column in self._columns().items():
            column[: state["filled"]].copy_(torch.from_numpy(state["columns"][name]))
