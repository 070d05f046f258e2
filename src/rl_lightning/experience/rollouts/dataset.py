"""Fresh on-policy minibatches: collect, compute returns, shuffle."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from rl_lightning.core.distributed import gather
from rl_lightning.core.randomness import DeviceRng
from rl_lightning.core.schedules import Schedule, value_at
from rl_lightning.core.validation import SettingError, check_memory
from rl_lightning.envs.source import EnvInfo
from rl_lightning.experience.augmentation import RandomShifts
from rl_lightning.experience.collect.collector import Collector
from rl_lightning.experience.collect.rollout import Rollout, rollout_of_team
from rl_lightning.experience.iterations import Graphed, IterationDataset
from rl_lightning.experience.rollouts.batches import (
    RolloutBatch,
    Samples,
    minibatches,
    repeated,
)
from rl_lightning.experience.rollouts.config import RolloutConfig
from rl_lightning.experience.rollouts.returns import Returns
from rl_lightning.experience.symmetry import Symmetry
from rl_lightning.networks.config import NetworkConfig
from rl_lightning.spaces.fields import Field
from rl_lightning.spaces.teams import Place

_BYTES_BESIDE_OBSERVATION = 100


def check_sizes(config: RolloutConfig, info: EnvInfo, network: NetworkConfig, envs: int) -> None:
    """Refuse sizes that contradict each other or fit no memory. `envs` counts mirrored ones too."""
    sample_bytes = info.observation_bytes + _BYTES_BESIDE_OBSERVATION
    check_memory("rollout.steps", config.steps * envs * sample_bytes)
    check_memory("rollout.window", (config.window or 0) * sample_bytes)
    if network.window and (info.has_invalid_rows or info.teams):
        problem = (
            "attention needs every row to act at every step; use gru, or an off-policy algorithm"
        )
        raise SettingError("network.memory", problem)
    if config.steps % (length := config.length_for(network)):
        key = "network.memory_window" if length == network.window else "rollout.sequence_length"
        raise SettingError(key, f"should divide rollout.steps, {config.steps}")
    if (config.minibatch_size or length) < length:
        raise SettingError("rollout.minibatch_size", f"is less than a sequence of {length} steps")
    if (config.window or math.inf) < config.steps * envs:
        raise SettingError("rollout.window", f"is less than a rollout of {config.steps * envs}")


class RolloutDataset(IterationDataset[RolloutBatch]):
    """The training loop of PPO, A2C and PQN. Lightning makes an update of each batch."""

    def __init__(
        self,
        collector: Collector,
        returns: Mapping[str, Returns],
        config: RolloutConfig,
        total_steps: int,
        inference: Callable[[], AbstractContextManager[None]],
        *,
        symmetry: Symmetry | None = None,
        images: Sequence[Field] = (),
    ) -> None:
        """`returns` are by team, or under "" for a single policy.

        `inference` runs the networks as `training_step` does, but without gradients. `images` are
        those that minibatches get shifted.
        """
        super().__init__(collector, config.steps, total_steps)
        self.collector = collector
        first = next(iter(returns.values()))
        self._envs = envs = first.envs
        config = config.for_envs(envs)
        self._returns, self._config, self._inference = returns, config, inference
        self._length = config.length_for(first.policy.config)
        self._rng = DeviceRng(collector.rng, first.policy.device)
        self._symmetry, self._shifts = symmetry, RandomShifts(images, self._rng)
        self._places = {
            team: Place.of(team, collector.layout.actions, each.policy.masked)
            for team, each in returns.items()
            if team
        }
        self._sequences = (config.window or config.steps * envs) // self._length
        self._per_batch = (config.minibatch_size or self._sequences * self._length) // self._length
        even = self._sequences / math.ceil(self._sequences / self._per_batch)
        self._usual_sizes = math.floor(even), math.ceil(even)
        if config.updates:
            self._usual_sizes = (min(self._per_batch, self._sequences),) * 2
        self._windows: dict[str, Samples] = {}
        self._skipping = self._has_invalid_rows = False
        self.current_pass: list[RolloutBatch] = []
        self.epsilon: float | Schedule | None = None
        """The chance of a random action, for a policy that does not sample its own."""
        collector.episodes.follow_streams(first.streams.columns_by_name)

    @property
    def updates_per_iteration(self) -> int:
        batches = math.ceil(self._sequences / self._per_batch)
        return (self._config.updates or self._config.epochs * batches) * len(self._returns)

    def recurs(self, batch: RolloutBatch) -> bool:
        """Return False for the sizes of minibatch that come only while a window fills."""
        return len(batch.actions) // self._length in self._usual_sizes

    def skip_remaining_passes(self) -> None:
        """End this iteration after the present pass, as the KL stop does."""
        self._skipping = True

    def use_graphs(self, graphed: Graphed) -> None:
        self._shifts.use_graphs(graphed)
        if self.collector.is_on_device_of_policy:
            self.collector.use_graphs(graphed)
            for each in self._returns.values():
                each.use_graphs(graphed)

    def iteration(self) -> Iterator[RolloutBatch]:
        config, self._skipping = self._config, False
        rollout = self.collector.collect(config.steps, self._random_share())  # act and step
        if self._symmetry is not None:
            rollout = self._symmetry.beside(rollout)
        samples = self._compute_returns(rollout)
        if self.collector.is_behind:
            return
        epochs = config.updates or config.epochs
        for epoch in range(1, epochs + 1):
            self.current_pass = self._minibatches(samples, is_last=epoch == epochs)
            yield from self.current_pass  # an update each
            if self._skipping:
                return

    def _random_share(self) -> np.ndarray | None:
        if self.epsilon is None:
            return None
        first, stride = self.collector.env_steps, self.collector.stride
        due = range(first, first + self.iteration_steps, stride)
        return np.array([value_at(self.epsilon, step, self.total_steps) for step in due])

    def _compute_returns(self, rollout: Rollout) -> dict[str, Samples]:
        """Compute each team's samples. In a game of turns, one may have sat out."""
        by_team = {}
        self._has_invalid_rows = rollout.valid is not None or bool(self._places)
        for index, (team, returns) in enumerate(self._returns.items()):
            own = rollout_of_team(rollout, index, self._places[team]) if team else rollout
            with self._inference():
                samples = returns.compute(own)
            if not team or all(gather(own.valid_count > 0)):
                by_team[team] = self._prepared(samples, own, team)
        # Where rows can be invalid, ranks hold unequal numbers but must make equal updates.
        counts = {team: len(samples) // self._length for team, samples in by_team.items()}
        self._most = (
            {k: max(gather(x)) for k, x in counts.items()} if self._has_invalid_rows else counts
        )
        return by_team

    def _minibatches(self, by_team: Mapping[str, Samples], *, is_last: bool) -> list[RolloutBatch]:
        batches, length = [], self._length
        for team, samples in by_team.items():
            shares = self._shares(self._rng.permutation(len(samples) // length), self._most[team])
            batches += minibatches(samples, *shares, length, is_last, team)
        if not self._shifts.is_on:
            return batches
        return [replace(batch, inputs=self._shifts(batch.inputs)) for batch in batches]

    def _shares(self, order: Tensor, most: int) -> tuple[Tensor, list[int]]:
        """Return the sequences of a pass, and how many of them each minibatch takes."""
        if self._has_invalid_rows:
            # Minibatches keep their size, so the last one is filled with sequences drawn again.
            size = self._usual_sizes[1]
            batches = 1 if self._config.updates else math.ceil(most / size)
            return repeated(order, batches * size), [size] * batches
        if self._config.updates:
            order = order[: self._per_batch]
        batches = math.ceil(len(order) / self._per_batch)
        size, larger = divmod(len(order), batches)
        return order, [size + 1] * larger + [size] * (batches - larger)

    def _prepared(self, samples: Samples, rollout: Rollout, team: str) -> Samples:
        envs = self._envs
        if self._symmetry is not None:  # a mirrored action was as likely as the one that was taken
            log_probs = samples.columns["log_probs"].view(-1, 2, envs // 2)[:, :1]
            samples.columns["log_probs"] = log_probs.repeat(1, 2, 1).flatten()
        if (rows := rollout.valid_rows()) is None:
            samples = samples.by_sequence(envs, self._length)
        else:
            samples = samples.packed(rows.to(self._rng.device), envs, self._length)
        if self._config.window:
            if team in self._windows:
                samples = self._windows[team].followed_by(samples, self._sequences * self._length)
            self._windows[team] = samples
        columns = dict(samples.columns)
        if self._config.normalize_advantages and len(samples) > 1:
            advantages = columns["advantages"]
            columns["advantages"] = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        if self._config.normalize_returns:
            for key in ("values", "targets"):
                columns[key] = self._returns[team].critic.returns(columns[key])
        return Samples(samples.inputs, columns)

    def snapshot(self, with_replay: bool) -> dict[str, Any]:
        windows = {team: vars(x.map(lambda rows: rows.cpu())) for team, x in self._windows.items()}
        states = {
            team: {"annotator": each.snapshot(), "window": windows.get(team)}
            for team, each in self._returns.items()
        }
        return states.get("", states)

    def restore(self, state: dict[str, Any], episodes_continue: bool) -> None:
        for team, returns in self._returns.items():
            own, device = state[team] if team else state, returns.policy.device
            returns.restore(own["annotator"], episodes_continue)
            if own["window"] is not None:
                self._windows[team] = Samples(**own["window"]).map(
                    partial(Tensor.to, device=device)
                )
