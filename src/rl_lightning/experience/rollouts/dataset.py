"""Fresh on-policy minibatches: collect, annotate, shuffle."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from rl_lightning.core.distributed import gather
from rl_lightning.core.schedules import Schedule, value_at
from rl_lightning.core.validation import SettingError, check_memory
from rl_lightning.experience.collect.collector import Collector
from rl_lightning.experience.cycles import CycleDataset
from rl_lightning.experience.rollouts.annotate import Annotator
from rl_lightning.experience.rollouts.config import RolloutConfig
from rl_lightning.experience.rollouts.minibatches import RolloutBatch, Samples, minibatches

_BYTES_BESIDE_OBSERVATION = 100


def sequence_length(
    config: RolloutConfig, envs: int, has_memory: bool, observation_bytes: int = 0
) -> int:
    """Also refuses sizes that contradict each other, or that no memory could hold."""
    sample_bytes = observation_bytes + _BYTES_BESIDE_OBSERVATION
    check_memory("rollout.steps", config.steps * envs * sample_bytes)
    check_memory("rollout.window", (config.window or 0) * sample_bytes)
    length = min(config.sequence_length, config.steps) if has_memory else 1
    if config.steps % length:
        raise SettingError(
            "rollout.sequence_length", f"should divide rollout.steps, {config.steps}"
        )
    if (config.minibatch_size or length) < length:
        raise SettingError("rollout.minibatch_size", f"is less than a sequence of {length} steps")
    if (config.window or math.inf) < config.steps * envs:
        raise SettingError("rollout.window", f"is less than a rollout of {config.steps * envs}")
    return length


class RolloutDataset(CycleDataset[RolloutBatch]):
    def __init__(
        self,
        collector: Collector,
        annotate: Annotator,
        config: RolloutConfig,
        total_steps: int,
        inference: Callable[[], AbstractContextManager[None]],
    ) -> None:
        """`inference` runs the networks as `training_step` does, but without gradients."""
        super().__init__(collector, config.steps, total_steps)
        self.collector = collector
        self._annotate, self._config, self._inference = annotate, config, inference
        envs = collector.num_envs
        self._length = sequence_length(config, envs, annotate.policy.memory_size > 0)
        self._sequences = (config.window or config.steps * envs) // self._length
        self._per_batch = (config.minibatch_size or self._sequences * self._length) // self._length
        even = self._sequences / math.ceil(self._sequences / self._per_batch)
        self._usual_sizes = math.floor(even), math.ceil(even)
        if config.updates:
            self._usual_sizes = (min(self._per_batch, self._sequences),) * 2
        self._window: Samples | None = None
        self._skipping = self._has_invalid_rows = False
        self.current_pass: list[RolloutBatch] = []
        self.epsilon: float | Schedule | None = None
        """The chance of a random action, for a policy that does not sample its own."""
        collector.episodes.follow_streams(annotate.streams.columns_by_name)

    @property
    def updates_per_cycle(self) -> int:
        batches = math.ceil(self._sequences / self._per_batch)
        return self._config.updates or self._config.epochs * batches

    def recurs(self, batch: RolloutBatch) -> bool:
        """While a window fills, minibatches have sizes that never come again."""
        return len(batch.actions) // self._length in self._usual_sizes

    def skip_remaining_passes(self) -> None:
        self._skipping = True

    def cycle(self) -> Iterator[RolloutBatch]:
        samples = self._fresh_samples()
        sequences, passes = (
            len(samples) // self._length,
            self._config.updates or self._config.epochs,
        )
        self._skipping = False
        # Where rows can be invalid, ranks hold unequal numbers but must make equal updates.
        most = max(gather(sequences)) if self._has_invalid_rows else sequences
        for number in range(1, passes + 1):
            shares = self._shares(self.collector.rng.permutation(sequences), most)
            self.current_pass = minibatches(samples, shares, self._length, number == passes)
            yield from self.current_pass
            if self._skipping:
                return

    def _shares(self, order: np.ndarray, most: int) -> list[np.ndarray]:
        """The sequences of each minibatch of a pass."""
        if not self._has_invalid_rows:
            if self._config.updates:
                return [order[: self._per_batch]]
            return np.array_split(order, math.ceil(len(order) / self._per_batch))
        # Minibatches keep their size, so the last one is filled with sequences drawn again.
        size = self._usual_sizes[1]
        return list(np.resize(order, (1 if self._config.updates else math.ceil(most / size), size)))

    def _fresh_samples(self) -> Samples:
        collector, steps, random_share = self.collector, self._config.steps, None
        if self.epsilon is not None:
            due = range(
                collector.env_steps, collector.env_steps + self.cycle_steps, collector.stride
            )
            random_share = np.array([value_at(self.epsilon, s, self.total_steps) for s in due])
        rollout = collector.collect_on_policy(steps, random_share)
        with self._inference():
            samples = self._annotate(rollout)
        self._has_invalid_rows = rollout.valid is not None
        if rollout.valid is None:
            samples = samples.by_sequence(collector.num_envs, self._length)
        else:
            samples = samples.packed(rollout.valid, self._length)
        if self._config.window:
            if self._window is not None:
                samples = self._window.followed_by(samples, self._sequences * self._length)
            self._window = samples
        columns = dict(samples.columns)
        if self._config.normalize_advantages and len(samples) > 1:
            advantages = columns["advantages"]
            columns["advantages"] = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        if self._config.normalize_returns:
            for key in ("values", "targets"):
                columns[key] = self._annotate.critic.returns(columns[key])
        return Samples(samples.inputs, columns)

    def snapshot(self, with_replay: bool) -> dict[str, Any]:
        window = None if self._window is None else vars(self._window.map(lambda rows: rows.cpu()))
        return {"annotator": self._annotate.snapshot(), "window": window}

    def restore(self, state: dict[str, Any], episodes_continue: bool) -> None:
        if episodes_continue:
            self._annotate.restore(state["annotator"])
        if state["window"] is not None:
            device = self._annotate.policy.device
            self._window = Samples(**state["window"]).map(lambda rows: rows.to(device))
