"""Batches drawn from logged steps. An iteration is a few updates, and collects nothing."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rl_lightning.core.randomness import DeviceRng
from rl_lightning.core.validation import SettingError
from rl_lightning.experience.augmentation import RandomShifts, images_to_shift
from rl_lightning.experience.iterations import Clock, IterationDataset
from rl_lightning.experience.logged.steps import LoggedSteps, Split
from rl_lightning.experience.transitions import Inputs
from rl_lightning.networks.network import Context
from rl_lightning.networks.normalization import Tensors
from rl_lightning.networks.policy import split_rows, to_tensors

_MOST_UPDATES_AN_ITERATION = 20
_BYTES_AT_ONCE = 2**19
_MOST_MEASURED_STEPS = 1024


@dataclass(frozen=True)
class LoggedBatch:
    """A batch of logged steps, on the policy's device."""

    inputs: Tensors
    """Normalised observations."""
    next_inputs: Tensors
    """Empty for cloning."""
    columns: Tensors
    """`actions`, with `rewards` and `discounts` for transitions, or `memory` and `starts`."""

    @property
    def actions(self) -> Tensor:
        """The logged actions, raw."""
        return self.columns["actions"]

    @property
    def context(self) -> Context | None:
        """The hidden state and episode starts, for a recurrent policy."""
        if "memory" not in self.columns:
            return None
        return Context(self.columns["memory"], self.columns["starts"])


class LoggedDataset(IterationDataset[LoggedBatch]):
    """Batches of uniformly sampled steps. With a `gamma`, they are whole transitions."""

    def __init__(
        self,
        clock: Clock,
        steps: LoggedSteps,
        parts: Split,
        inputs: Inputs,
        batch_size: int,
        total_steps: int,
        gamma: float | None,
    ) -> None:
        super().__init__(clock, 1, total_steps)
        self.steps, self.parts, self.inputs = steps, parts, inputs
        self.batch_size, self._gamma = batch_size, gamma
        images = images_to_shift(inputs.policy.config, inputs.fields)
        self._shifts = RandomShifts(images, DeviceRng(clock.rng, inputs.policy.device))
        self._checksum = steps.checksum()
        self._batches_at_once = max(1, _BYTES_AT_ONCE // (batch_size * steps.bytes_per_observation))

    @property
    def updates_per_iteration(self) -> int:
        return self.iteration_steps

    def size_epochs(self, steps: int, accumulate: int) -> None:
        """Size the epochs, with at least 100 iterations in a run for schedules to move in."""
        most = max(1, min(_MOST_UPDATES_AN_ITERATION, self.total_steps // 100))
        self.iteration_steps = max(count for count in range(1, most + 1) if steps % count == 0)
        super().size_epochs(steps, accumulate)

    def iteration(self) -> Iterator[LoggedBatch]:
        clock = self.clock
        updates = min(self.iteration_steps, self.total_steps - clock.env_steps)
        clock.env_steps += updates
        for done in range(0, updates, self._batches_at_once):
            began = time.perf_counter()
            batches = self._draw(min(self._batches_at_once, updates - done))
            if self._shifts.is_on:
                batches = [
                    replace(
                        x, inputs=self._shifts(x.inputs), next_inputs=self._shifts(x.next_inputs)
                    )
                    for x in batches
                ]
            clock.seconds += time.perf_counter() - began
            yield from batches

    def _draw(self, count: int) -> list[LoggedBatch]:
        rng, size = self.clock.rng, self.batch_size
        # One draw a batch, so that the run does not depend on how many are drawn at once.
        drawn = self.batch_of(
            np.concatenate([self.parts.training_rows(size, rng) for _ in range(count)])
        )
        if count == 1:
            return [drawn]
        sizes = [size] * count
        following = split_rows(drawn.next_inputs, sizes) or [{}] * count
        pieces = split_rows(drawn.inputs, sizes), following, split_rows(drawn.columns, sizes)
        return [LoggedBatch(*piece) for piece in zip(*pieces, strict=True)]

    def batch_of(self, rows: np.ndarray) -> LoggedBatch:
        """Read these rows as a batch."""
        device = self.inputs.policy.device
        if self._gamma is None:
            taken = to_tensors({"actions": self.steps.actions[rows]}, device)
            return LoggedBatch(self.inputs(self.steps.observations(rows)), {}, taken)
        now, actions, rewards, discounts, following = self.steps.transitions(rows, self._gamma)
        columns = {"actions": actions, "rewards": rewards[:, 0], "discounts": discounts}
        return LoggedBatch(self.inputs(now), self.inputs(following), to_tensors(columns, device))

    def held_out(self) -> Iterator[tuple[LoggedBatch, np.ndarray]]:
        """Yield the same held-out batches at each call, and which of their rows count."""
        rows = self.parts.measured_rows
        size = self.batch_size * self._batches_at_once
        for first in range(0, len(rows), size):
            some = rows[first : first + size]
            yield self.batch_of(some), np.ones(len(some), bool)

    def snapshot(self, with_replay: bool) -> dict[str, Any]:
        return {"checksum": self._checksum}

    def restore(self, state: dict[str, Any], episodes_continue: bool) -> None:
        # Format 2 left out the masks of all sources if the first had none.
        saved = state["checksum"]
        if saved != self._checksum and saved != self.steps.checksum(with_masks=False):
            raise SettingError(
                "data.source",
                "holds other data than the checkpoint was trained on; to start a new run from its "
                "weights, use --init_from in place of --ckpt_path",
            )


class SequenceDataset(LoggedDataset):
    """Batches for a recurrent policy, whose columns each play one episode after another.

    The memory that an update ends with is where the next begins, so a cue from far earlier in
    the episode is still there, as it will be when the policy acts.
    """

    def __init__(self, *args: Any, length: int) -> None:
        super().__init__(*args)
        self._length, self._columns = length, self.batch_size // length
        self._batches_at_once = 1
        self._last_rows = np.full(self._columns, self.steps.ends[0], np.int64)
        self._memory = self._blank(self._columns)

    def _blank(self, columns: int) -> torch.Tensor:
        policy = self.inputs.policy
        return torch.zeros(columns, policy.memory_size, device=policy.device)

    def take_feedback(self, feedback: Tensors) -> None:
        self._memory = feedback["memory"].detach().clone()

    def _draw(self, count: int) -> list[LoggedBatch]:
        shape = self._length, self._columns
        episodes = self.parts.training_episodes(self.batch_size, self.clock.rng)
        rows = self.steps.first_rows(episodes).reshape(shape)
        starts = np.empty(shape, bool)
        for step in range(self._length):
            starts[step] = self.steps.ended[self._last_rows]
            rows[step] = self._last_rows = np.where(starts[step], rows[step], self._last_rows + 1)
        return [self._sequences(rows, starts)]

    def _sequences(self, rows: np.ndarray, starts: np.ndarray) -> LoggedBatch:
        batch = self.batch_of(rows.ravel())
        context = {
            "memory": self._memory,
            "starts": torch.from_numpy(starts).to(self._memory.device),
        }
        return LoggedBatch(batch.inputs, {}, batch.columns | context)

    def held_out(self) -> Iterator[tuple[LoggedBatch, np.ndarray]]:
        """Yield held-out episodes side by side. Give each batch's hidden state back as feedback."""
        if not len(episodes := self.parts.held_out_episodes[: self.batch_size]):
            return
        firsts = self.steps.first_rows(episodes)
        lasts = self.steps.ends[episodes]
        longest = min(int((lasts - firsts).max()) + 1, _MOST_MEASURED_STEPS)
        length = max(1, 4 * self.batch_size // len(episodes))
        training_memory = self._memory
        self._memory = self._blank(len(episodes))
        try:
            for first in range(0, longest, length):
                rows = firsts + np.arange(first, min(first + length, longest))[:, None]
                batch = self._sequences(np.minimum(rows, lasts), rows == firsts)
                yield batch, (rows <= lasts).ravel()
        finally:
            self._memory = training_memory

    def snapshot(self, with_replay: bool) -> dict[str, Any]:
        own = {"rows": self._last_rows.copy(), "memory": self._memory.to("cpu", copy=True)}
        return super().snapshot(with_replay) | own

    def restore(self, state: dict[str, Any], episodes_continue: bool) -> None:
        super().restore(state, episodes_continue)
        self._last_rows, self._memory = state["rows"], state["memory"].to(self._memory.device)
