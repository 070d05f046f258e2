"""Training and scoring one run of a sweep, in a process of its own."""

import math
import time
from collections.abc import Mapping
from dataclasses import replace
from typing import cast

import torch
from lightning import LightningModule
from lightning.pytorch import Callback, Trainer

from rl_lightning.analysis.logged_run import HELD_OUT_LOSS, MINUS_HELD_OUT_LOSS, curve_names
from rl_lightning.checkpoints.loading import load_policy
from rl_lightning.core.errors import RunError
from rl_lightning.engine.algorithm import Algorithm
from rl_lightning.envs.episode_metrics import EXCESS
from rl_lightning.evaluation.standalone import assess
from rl_lightning.runs.tracking.logger import RunLogger
from rl_lightning.runs.tracking.outages import waiting_out_outages
from rl_lightning.runs.tracking.store import open_store, store_errors
from rl_lightning.runs.tracking.tags import timestamp, valid_name
from rl_lightning.runs.training import Outcome, train
from rl_lightning.sweep.executor import Ask, EpochReport, Job, Stopped, metrics_prefix


class InSweep(Callback):
    """Nests a run under its sweep, and stops it with the epoch in which its `seconds` run out."""

    def __init__(self, tags: Mapping[str, str], seconds: float) -> None:
        self._tags, self._deadline = tags, time.monotonic() + seconds

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        assert isinstance(trainer.logger, RunLogger)
        trainer.logger.sweep_tags = self._tags

    def on_report(
        self, trainer: Trainer, algorithm: Algorithm, metrics: Mapping[str, float]
    ) -> None:
        trainer.should_stop |= time.monotonic() >= self._deadline


class _Reporter(Callback):
    """Tells the sweep how the run is doing, and stops the run to prune or pause it."""

    algorithm: Algorithm

    def __init__(self, ask: Ask, job: Job) -> None:
        self._ask, self._job, self.pruned = ask, job, False
        self._latest: float | None = None
        self.monitor = curve_names(job.metric).evaluation
        """As for Lightning's monitors, this keeps evaluations regular, so that runs compare."""

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.algorithm = cast(Algorithm, pl_module)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.algorithm.runtime.threads is None:  # runs side by side share the cores
            torch.set_num_threads(min(self._job.threads, torch.get_num_threads()))
        trainer.should_stop |= self._is_paused()

    def _is_paused(self) -> bool:
        return self._job.until is not None and self.algorithm.env_steps >= self._job.until

    def is_cut_short(self) -> bool:
        return self.pruned or self._job.until is not None

    def on_report(
        self, trainer: Trainer, algorithm: Algorithm, metrics: Mapping[str, float]
    ) -> None:
        curves = curve_names(self._job.metric)
        watched = curves.evaluation if algorithm.evaluation.every else curves.training
        named = {valid_name(name): value for name, value in metrics.items()}
        if HELD_OUT_LOSS in metrics:
            named[curve_names(MINUS_HELD_OUT_LOSS).training] = -metrics[HELD_OUT_LOSS]
        self._latest = named.get(watched, self._latest)
        if metrics.get(f"eval/{EXCESS}", 0.0) > 0:  # a score over a limit must prune no other
            self._latest = None
        progress = min(algorithm.env_steps / (self._job.until or algorithm.total_steps), 1)
        if self._ask(EpochReport(progress, self._latest)):
            self.pruned = True
        trainer.should_stop |= self.pruned or self._is_paused()


def _final_metrics(job: Job, algorithm: Algorithm, outcome: Outcome) -> dict[str, float]:
    assert outcome.checkpoint is not None
    assert outcome.run_id is not None
    if job.metric == MINUS_HELD_OUT_LOSS:
        with store_errors():
            logged = open_store().get_run(outcome.run_id).data.metrics
        return {job.metric: -logged.get(HELD_OUT_LOSS, math.nan)}
    policy = load_policy(outcome.checkpoint, trust_code=True)  # this run has just saved it
    evaluation = replace(algorithm.evaluation, episodes=job.episodes, baselines=())
    result = assess(policy, algorithm.env, evaluation, job.first_episode_seed)
    metrics = {**result.metrics, "episodes": job.episodes}
    if job.until is not None:
        metrics |= {"env_steps": outcome.env_steps, "evaluation_steps": outcome.evaluation_steps}
    return metrics | {"capped_episodes": result.capped_episodes}


def _score(job: Job, algorithm: Algorithm, outcome: Outcome) -> dict[str, float]:
    from mlflow.entities import Metric

    assert outcome.run_id is not None
    values = {valid_name(k): x for k, x in _final_metrics(job, algorithm, outcome).items()}
    now, step = timestamp(), outcome.env_steps
    metrics = [Metric(metrics_prefix(job.until) + k, x, now, step) for k, x in values.items()]
    with store_errors():
        open_store().log_batch(outcome.run_id, metrics, synchronous=True)
    if not math.isfinite(values.get(valid_name(job.metric), math.nan)):
        raise RunError(f"it has no finite {job.metric} to be scored by")
    return values


def train_and_score(job: Job, ask: Ask, *callbacks: Callback) -> dict[str, float] | None:
    """Train a run, and return the metrics of its last checkpoint, or None if it was pruned."""
    reporter = _Reporter(ask, job)
    added = [InSweep(job.tags, job.seconds), reporter, *callbacks]
    with waiting_out_outages():
        outcome = train(job.config, callbacks=added, quiet=True, is_cut_short=reporter.is_cut_short)
        if reporter.pruned:
            return None
        if outcome.stopped_by:
            raise Stopped(outcome.stopped_by)
        return _score(job, reporter.algorithm, outcome)
