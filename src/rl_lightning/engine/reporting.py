"""An epoch's end: check that training is sound, evaluate when due, and publish the metrics."""

import math
import time
from contextlib import closing
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from lightning import LightningModule

from rl_lightning.core.distributed import gather, notify
from rl_lightning.core.errors import RunError
from rl_lightning.core.schedules import crossings
from rl_lightning.engine.first_callback import averaged_weights
from rl_lightning.engine.metrics import EpochMetrics
from rl_lightning.engine.monitoring import Publisher
from rl_lightning.evaluation.evaluator import Evaluator
from rl_lightning.experience.collect.collector import Collector

if TYPE_CHECKING:
    from rl_lightning.engine.algorithm import Algorithm

_FIRST_EVALUATION_SEED = 2**31  # training envs are seeded below this


class Reporter:
    def __init__(self, algorithm: "Algorithm[Any]") -> None:
        self._algorithm, self._config = algorithm, algorithm.evaluation
        self.metrics = EpochMetrics()
        self.publisher = Publisher(evaluates=self._config.every is not None)
        self.reached_target = False
        """Whether an evaluation has reached `evaluation.stop_at`."""
        self._scorer = None if self._config.every is None else _Scorer(algorithm)
        self.start(0)

    def start(self, env_steps: int) -> None:
        self._began, self._steps_before = time.perf_counter(), env_steps

    def finish_epoch(self) -> None:
        algorithm, state, config = self._algorithm, self._algorithm.rank_state, self._config
        metrics, steps = self._training_metrics(algorithm.dataset.collector), algorithm.env_steps
        _check_finite(algorithm, metrics, steps)
        state.is_sound = True
        state.elapsed += metrics["time/collect"] + metrics["time/update"]
        metrics["time/elapsed"] = state.elapsed
        is_last = steps >= algorithm.total_steps
        is_due = is_last or crossings(self._steps_before, steps, config.every or 1)
        try:
            if self._scorer and is_due:
                with averaged_weights(algorithm):
                    metrics |= self._scorer.score()
                target = math.inf if config.stop_at is None else config.stop_at
                self.reached_target = metrics["eval/mean_return"] >= target
        finally:  # a failed evaluation does not cost the epoch its other metrics
            algorithm.trainer.should_stop |= is_last or self.reached_target
            self.publisher.publish(algorithm, metrics, steps)
        self.start(steps)

    def _training_metrics(self, collector: Collector) -> dict[str, float]:
        seconds, collecting = time.perf_counter() - self._began, collector.seconds
        collector.seconds = 0.0
        returns, lengths = collector.episodes.take_finished().T
        self.metrics.record_all("rollout/episode_return", returns)
        self.metrics.record_all("rollout/episode_length", lengths)
        self.metrics.record(
            {
                "time/steps_per_second": (collector.env_steps - self._steps_before) / seconds,
                "time/collect": collecting,
                "time/update": seconds - collecting,
            }
        )
        return self.metrics.take_means()

    def close(self) -> None:
        if self._scorer is not None:
            self._scorer.close()


class _Scorer:
    """Every evaluation plays the same seeds, shared among the ranks."""

    def __init__(self, algorithm: "Algorithm[Any]") -> None:
        self._algorithm, self._said_cap = algorithm, False
        self._evaluator = Evaluator(algorithm.policy, algorithm.env, algorithm.evaluation)

    def score(self) -> dict[str, float]:
        algorithm, began, trainer = self._algorithm, time.perf_counter(), self._algorithm.trainer
        first = _FIRST_EVALUATION_SEED + algorithm.rank_state.seed % 2**30
        seeds = range(first, first + algorithm.evaluation.episodes)
        scores = gather(self._evaluator.run(seeds[trainer.global_rank :: trainer.world_size]))
        returns = np.concatenate([score.returns for score in scores])
        if any(score.capped for score in scores) and not self._said_cap:
            self._said_cap = True
            notify(
                f"Evaluation cut episodes at its cap of {self._evaluator.cap:,} steps; "
                "evaluation.max_episode_steps sets it."
            )
        return {
            "eval/mean_return": float(returns.mean()),
            "eval/std_return": float(returns.std()),
            "eval/mean_length": float(np.concatenate([score.lengths for score in scores]).mean()),
            "time/evaluate": max(gather(time.perf_counter() - began)),
        }

    def close(self) -> None:
        self._evaluator.close()


def score_policy(algorithm: "Algorithm[Any]") -> dict[str, float]:
    """One evaluation outside a fit."""
    with closing(_Scorer(algorithm)) as scorer:
        return scorer.score()


@torch.no_grad()
def _check_finite(module: LightningModule, metrics: dict[str, float], steps: int) -> None:
    """Before any callback can save. Losses and weights agree across ranks, so all stop together."""
    total = torch.stack([weight.sum() for weight in module.parameters()]).sum()
    for name, value in [("loss is", metrics.get("loss/total", 0.0)), ("weights are", float(total))]:
        if not math.isfinite(value):
            raise RunError(
                f"the {name} not finite by step {steps:,}: training diverged; "
                "try a lower rate, gradient clipping or smaller rewards"
            )
