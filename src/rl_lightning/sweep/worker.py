"""The tasks that a sweep runs, each in a process of its own."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer

from rl_lightning.analysis.reading import EVALUATION_RETURN, FINAL_RETURN, TRAINING_RETURN
from rl_lightning.checkpoints.loading import load_policy
from rl_lightning.core.errors import InputError
from rl_lightning.engine.algorithm import Algorithm
from rl_lightning.envs.config import EnvConfig
from rl_lightning.evaluation.evaluator import evaluate
from rl_lightning.runs.tracking.store import open_store, store_errors
from rl_lightning.runs.training import Outcome, resolve, train
from rl_lightning.sweep.job import Job, Report
from rl_lightning.sweep.processes import Ask, Stopped


def check_configs(configs: Sequence[dict[str, Any]], ask: Ask) -> tuple[str, str]:
    """Refuse bad configs. Returns the names of the first one's algorithm and environment."""
    resolved = [resolve(config) for config in configs]
    for trainer in (config["trainer"] for config in resolved):
        devices = trainer["devices"]
        is_single = len(devices) == 1 if isinstance(devices, list) else str(devices) == "1"
        if not is_single or trainer.get("num_nodes", 1) != 1:
            raise InputError("a sweep trains each run on one device; use --workers to run several")
        is_off = False in (trainer.get("logger"), trainer.get("enable_checkpointing"))
        if is_off or trainer.get("barebones") or trainer.get("fast_dev_run"):
            raise InputError("a sweep needs the trainer's logger and checkpoints; leave them on")
    model = resolved[0]["model"]
    return model["class_path"].rpartition(".")[2], EnvConfig(**model["init_args"]["env"]).name


class _Reporter(Callback):
    """Tells the sweep how the run is doing, and stops the run if the sweep prunes it."""

    algorithm: Algorithm

    def __init__(self, ask: Ask, threads: int) -> None:
        self._ask, self._threads, self.pruned = ask, threads, False
        self._latest: float | None = None

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        self.algorithm = pl_module

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        if self.algorithm.runtime.threads is None:  # runs side by side share the cores
            torch.set_num_threads(min(self._threads, torch.get_num_threads()))

    def on_report(
        self, trainer: Trainer, algorithm: Algorithm, metrics: Mapping[str, float]
    ) -> None:
        metric = EVALUATION_RETURN if algorithm.evaluation.every else TRAINING_RETURN
        self._latest = metrics.get(metric, self._latest)
        if self._ask(Report(min(algorithm.env_steps / algorithm.total_steps, 1), self._latest)):
            self.pruned = trainer.should_stop = True


def _score(job: Job, algorithm: Algorithm, outcome: Outcome) -> float:
    from mlflow.entities import Metric

    assert outcome.checkpoint is not None
    assert outcome.run_id is not None
    policy = load_policy(outcome.checkpoint, trust_code=True)  # this run has just saved it
    evaluation = replace(algorithm.evaluation, episodes=job.episodes)
    score = evaluate(policy, algorithm.env, evaluation, seed=job.first_episode_seed)
    values = {
        FINAL_RETURN: score.mean_return,
        "final/std_return": score.std_return,
        "final/episodes": job.episodes,
        "final/capped_episodes": score.capped,
    }
    now = time.time_ns() // 10**6
    metrics = [Metric(name, value, now, outcome.env_steps) for name, value in values.items()]
    with store_errors():
        open_store().log_batch(outcome.run_id, metrics, synchronous=True)
    return score.mean_return


def train_and_score(job: Job, ask: Ask) -> float | None:
    """The mean return of the last checkpoint, or None if the run was pruned."""
    reporter = _Reporter(ask, job.threads)
    outcome = train(job.config, callbacks=[reporter], quiet=True)
    if reporter.pruned:
        return None
    if outcome.stopped_by:
        raise Stopped
    return _score(job, reporter.algorithm, outcome)
