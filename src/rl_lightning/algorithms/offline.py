"""Learning from logged steps alone. The clock counts updates, and an env only evaluates."""

import dataclasses
import logging
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from rl_lightning.algorithms.building import refuse_non_default
from rl_lightning.core.distributed import notify
from rl_lightning.core.randomness import globals_preserved
from rl_lightning.core.validation import SettingError, check_memory
from rl_lightning.engine.algorithm import Algorithm
from rl_lightning.engine.config import OptimizerConfig, RuntimeConfig
from rl_lightning.envs.config import EnvConfig, EnvLike
from rl_lightning.envs.source import EnvInfo, describe_spaces
from rl_lightning.evaluation.config import EvaluationConfig
from rl_lightning.evaluation.estimation import GAMMA, Estimation, estimate_from
from rl_lightning.experience.iterations import Clock
from rl_lightning.experience.logged.config import DataConfig
from rl_lightning.experience.logged.dataset import LoggedBatch, LoggedDataset, SequenceDataset
from rl_lightning.experience.logged.formats import open_logs
from rl_lightning.experience.logged.inferred_spaces import describe_action_ranges, spaces_of
from rl_lightning.experience.logged.reading import read_steps
from rl_lightning.experience.logged.steps import Split
from rl_lightning.experience.transitions import Inputs
from rl_lightning.networks.encoders import in_eval_mode
from rl_lightning.networks.heads import StochasticHead
from rl_lightning.networks.normalization import ObservationNormalizer
from rl_lightning.networks.policy import Policy

OFFLINE_EVALUATION = EvaluationConfig(every=1_000)
OFFLINE_RUNTIME = RuntimeConfig(epoch_steps=500)
_NUMBERS_AT_ONCE = 2**15


class _NoEnv(EnvConfig):
    """The `env` group of a run that has none. The run is named after its data."""

    name = ""


class Offline(Algorithm[LoggedBatch]):
    """The base of BC and IQL, which learn from logged steps alone."""

    policy: Policy[StochasticHead]
    dataset: LoggedDataset
    head_class = StochasticHead
    held_out_loss_is_comparable = True
    """Whether a sweep may choose settings by it."""

    def __init__(
        self,
        data: DataConfig,
        env: EnvLike | None,
        total_steps: int,
        gamma: float,
        optimizer: OptimizerConfig,
        evaluation: EvaluationConfig,
        runtime: RuntimeConfig,
    ) -> None:
        self.data = data
        self._logs = open_logs(data, getattr(env, "duration", None))
        super().__init__(cast(Any, env), total_steps, gamma, optimizer, evaluation, runtime)
        for key in ("schedules", "lessons", "randomize", "training_wrappers"):
            refuse_non_default("env", self.env, [key], "needs training envs; this learns from data")
        if not self.has_env:
            unused = [key for key in vars(evaluation) if key != "every"]
            refuse_non_default("evaluation", evaluation, unused, "needs an env to evaluate on")
            refuse_non_default(
                "env", self.env, ("kwargs", "wrappers"), "needs env.id or env.factory"
            )
            self.evaluation = dataclasses.replace(evaluation, every=None)

    @property
    def has_env(self) -> bool:
        """Whether there is an env to evaluate on."""
        return self.env.is_given

    def inspect_source(self) -> EnvInfo:
        if self.has_env:
            return super().inspect_source()
        self.env = _NoEnv(**vars(self.env))
        vars(self.env)["name"] = self._logs[0].name
        masks = any(log.mask_columns for log in self._logs)
        return describe_spaces(*spaces_of(self._logs), self.env, "info" if masks else None)

    def read_data(self, inputs: Inputs, *, transitions: bool) -> None:
        """Check the data against the policy, and keep it."""
        policy, data, self.inputs = self.policy, self.data, inputs
        policy.has_inferred_spaces = not self.has_env
        self._steps = steps = read_steps(
            self._logs, policy, transitions=transitions, fields=inputs.fields
        )
        steps.clip_rewards(self.env.reward_clip)
        if policy.memory_size and (not steps.knows_episodes or len(steps.ends) == len(steps)):
            raise SettingError(
                "network.memory",
                "needs whole episodes: rows in order, with terminations and truncations",
            )
        if policy.memory_size and data.batch_size % data.sequence_length:
            raise SettingError(
                "data.sequence_length", f"should divide {data.batch_size}, the batch"
            )
        check_memory("data.batch_size", data.batch_size * steps.bytes_per_observation)
        self._parts = Split(steps, data.held_out, needs_episodes=policy.memory_size > 0)
        self._gamma = self.gamma if transitions else None

    # A fit

    @property
    def collection_path(self) -> str:
        held_out = self._parts.held_out_steps
        return (
            f"data: {self._steps.describe()}, with {held_out:,} steps held out; a step is an update"
        )

    def make_dataset(self) -> LoggedDataset:
        clock = Clock(self.rank_state.seed, self.trainer.global_rank)
        self._fit_normalizers()
        if not self.has_env:
            spaces = describe_action_ranges(self.policy.actions)
            notify(f"There is no env, so nothing is evaluated. Actions: {spaces}.", logging.INFO)
        if self.policy.masked and not all(log.mask_columns for log in self._logs):
            notify("Where the data has no action_masks, training takes every action as legal.")
        make: Callable[..., LoggedDataset] = LoggedDataset
        if self.policy.memory_size:
            make = partial(SequenceDataset, length=self.data.sequence_length)
        return make(
            clock,
            self._steps,
            self._parts,
            self.inputs,
            self.data.batch_size,
            self.total_steps,
            self._gamma,
        )

    def _fit_normalizers(self) -> None:
        """Fit the normalisers to the training steps, unless they came with loaded weights."""
        rank, ranks = self.trainer.global_rank, self.trainer.world_size
        normalizers = (each for each in self.modules() if isinstance(each, ObservationNormalizer))
        for key, moments in [pair for each in normalizers for pair in each.by_key().items()]:
            if moments.count:
                continue
            stored = self._steps.stored[key]
            size = max(1, _NUMBERS_AT_ONCE // stored[0].size)
            for first in range(0, len(stored), size):
                rows = slice(first, first + size)
                moments.update(stored[rows][~self._parts.is_held_out[rows]][rank::ranks])

    def estimate(self) -> Estimation:
        """Estimate the present policy's value from this run's data."""
        with globals_preserved():
            return estimate_from(self.policy, self._logs, self._gamma or GAMMA)

    def held_out_loss(self, batch: LoggedBatch, counted: np.ndarray) -> Tensor:
        """Return the mean loss over the rows that are `counted`, which leaves out padding."""
        return self.loss(batch)[0]

    @torch.no_grad()
    def epoch_metrics(self) -> dict[str, float]:
        total, count = 0.0, 0
        with globals_preserved(), in_eval_mode(self):
            for batch, counted in self.dataset.held_out():
                total += float(self.held_out_loss(batch, counted)) * int(counted.sum())
                count += int(counted.sum())
                self.dataset.take_feedback(dict(self.feedback))
                self.feedback.clear()
        return {"loss/held_out": total / count} if count else {}
