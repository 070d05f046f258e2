"""Batches drawn from logged steps. A cycle is a few updates, and collects nothing."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
from torch import Tensor

from rl_lightning.core.settings import SettingError
from rl_lightning.experience.cycles import CycleDataset
from rl_lightning.experience.logged.clock import UpdateClock
from rl_lightning.experience.logged.split import Split
from rl_lightning.experience.logged.steps import LoggedSteps
from rl_lightning.experience.replay.inputs import Inputs
from rl_lightning.experience.rollouts.minibatches import split
from rl_lightning.networks.memory import Context
from rl_lightning.networks.normalization import Tensors
from rl_lightning.networks.policy import to_tensors

_MOST_UPDATES_A_CYCLE = 20
_BYTES_AT_ONCE = 2**19


@dataclass(frozen=True)
class LoggedBatch:
    inputs: Tensors
    """Normalised observations."""
    next_inputs: Tensors
    """Empty for cloning."""
    columns: Tensors
    """`actions`, with `rewards` and `discounts` for transitions, or `memory` and `starts`."""

    @property
    def actions(self) -> Tensor:
        return self.columns["actions"]

    @property
    def context(self) -> Context | None:
        if "memory" not in self.columns:
            return None
        return Context(self.columns["memory"], self.columns["starts"])


class LoggedDataset(CycleDataset[LoggedBatch]):
    """Uniformly drawn steps. With a `gamma`, as transitions."""

    def __init__(
        self,
        clock: UpdateClock,
        steps: LoggedSteps,
        parts: Split,
        inputs: Inputs,
        batch_size: int,
        total_steps: int,
        gamma: float | None,
    ) -> None:
        super().__init__(cast(Any, clock), 1, total_steps)
        self.steps, self.parts, self.inputs = steps, parts, inputs
        self.batch_size, self._gamma = batch_size, gamma
        self._checksum = steps.checksum()
        self._batches_at_once = max(1, _BYTES_AT_ONCE // (batch_size * steps.bytes_per_observation))

    @property
    def updates_per_cycle(self) -> int:
        return self.cycle_steps

    def size_epochs(self, steps: int, accumulate: int) -> None:
        """Schedules move once a cycle, so a cycle is at most a hundredth of the run."""
        most = max(1, min(_MOST_UPDATES_A_CYCLE, self.total_steps // 100))
        self.cycle_steps = max(count for count in range(1, most + 1) if steps % count == 0)
        super().size_epochs(steps, accumulate)

    def cycle(self) -> Iterator[LoggedBatch]:
        clock = self.collector
        updates = min(self.cycle_steps, self.total_steps - clock.env_steps)
        clock.env_steps += updates
        for done in range(0, updates, self._batches_at_once):
            began = time.perf_counter()
            batches = self._draw(min(self._batches_at_once, updates - done))
            clock.seconds += time.perf_counter() - began
            yield from batches

    def _draw(self, count: int) -> list[LoggedBatch]:
        rng, size = self.collector.rng, self.batch_size
        # One draw a batch, so that the run does not depend on how many are drawn at once.
        drawn = self.batch_of(
            np.concatenate([self.parts.training_rows(size, rng) for _ in range(count)])
        )
        if count == 1:
            return [drawn]
        sizes = [size] * count
        following = split(drawn.next_inputs, sizes) or [{}] * count
        pieces = split(drawn.inputs, sizes), following, split(drawn.columns, sizes)
        return [LoggedBatch(*piece) for piece in zip(*pieces, strict=True)]

    def batch_of(self, rows: np.ndarray) -> LoggedBatch:
        device = self.inputs.policy.device
        if self._gamma is None:
            taken = to_tensors({"actions": self.steps.actions[rows]}, device)
            return LoggedBatch(self.inputs(self.steps.observations(rows)), {}, taken)
        now, actions, rewards, discounts, following = self.steps.transitions(rows, self._gamma)
        columns = {"actions": actions, "rewards": rewards, "discounts": discounts}
        return LoggedBatch(self.inputs(now), self.inputs(following), to_tensors(columns, device))

    def held_out(self) -> Iterator[tuple[LoggedBatch, np.ndarray]]:
        """The same batches at each call, and which of their rows count."""
        rows, size = self.parts.measured_rows, self.batch_size * self._batches_at_once
        for first in range(0, len(rows), size):
            some = rows[first : first + size]
            yield self.batch_of(some), np.ones(len(some), bool)

    def snapshot(self, with_replay: bool) -> dict[str, Any]:
        return {"checksum": self._checksum}

    def restore(self, state: dict[str, Any], episodes_continue: bool) -> None:
        if state["checksum"] != self._checksum:
            raise SettingError(
                "data.source",
                "holds other data than the checkpoint was trained on; to start a new run from its "
                "weights, use --init_from in place of --ckpt_path",
            )
