"""Batches for a policy with memory: truncated backpropagation through whole episodes."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from rl_lightning.experience.logged.dataset import LoggedBatch, LoggedDataset
from rl_lightning.networks.normalization import Tensors

_MOST_MEASURED_STEPS = 1024


class SequenceDataset(LoggedDataset):
    """Each column of a batch plays through one random episode after another, like an env.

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
        memory = self.inputs.policy.blank_memory(columns)
        assert memory is not None
        return memory

    def take_feedback(self, feedback: Tensors) -> None:
        self._memory = feedback["memory"].detach().clone()

    def _draw(self, count: int) -> list[LoggedBatch]:
        shape = self._length, self._columns
        episodes = self.parts.training_episodes(self.batch_size, self.collector.rng)
        rows, starts = self.steps.first_rows(episodes).reshape(shape), np.empty(shape, bool)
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
        """Episodes side by side. The reader should give back each batch's memory as feedback."""
        if not len(episodes := self.parts.held_out_episodes[: self.batch_size]):
            return
        firsts, lasts = self.steps.first_rows(episodes), self.steps.ends[episodes]
        longest = min(int((lasts - firsts).max()) + 1, _MOST_MEASURED_STEPS)
        length = max(1, 4 * self.batch_size // len(episodes))
        training_memory, self._memory = self._memory, self._blank(len(episodes))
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
