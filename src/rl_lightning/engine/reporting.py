"""An epoch's end: check that training is sound, evaluate when due, and publish the metrics."""

import math
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from lightning import LightningModule

from rl_lightning.core.distributed import gather, notify
from rl_lightning.core.errors import RunError
from rl_lightning.core.schedules import crossings
from rl_lightning.engine.metrics import EpochMetrics
from rl_lightning.engine.resume import RankState
from rl_lightning.evaluation.config import EvaluationConfig
from rl_lightning.evaluation.evaluator import Evaluator
from rl_lightning.experience.collect.collector import Collector

_FIRST_EVALUATION_SEED = 2**31  # training envs are seeded below this


class Reporter:
    def __init__(self, config: EvaluationConfig, make_evaluator: Callable[[], Evaluator]) -> None:
        self.metrics = EpochMetrics()
        self._config = config
        self._evaluator = None if config.every is None else make_evaluator()
        self._said_cap = False
        self.start(0)

    def start(self, env_steps: int) -> None:
        self._began, self._steps_before = time.perf_counter(), env_steps

    def finish_epoch(
        self, module: LightningModule, collector: Collector, state: RankState, is_last: bool
    ) -> None:
        steps = collector.env_steps
        seconds, collecting = time.perf_counter() - self._began, collector.seconds
        collector.seconds = 0.0
        returns, lengths = collector.episodes.take_finished().T
        self.metrics.record_all("rollout/episode_return", returns)
        self.metrics.record_all("rollout/episode_length", lengths)
        self.metrics.record(
            {
                "time/steps_per_second": (steps - self._steps_before) / seconds,
                "time/collect": collecting,
                "time/update": seconds - collecting,
            }
        )
        metrics = self.metrics.take_means()
        _check_finite(module, metrics, steps)
        every = self._config.every
        if every is not None and (is_last or crossings(self._steps_before, steps, every)):
            metrics |= self._evaluate(module, state.seed)
        state.elapsed += metrics["time/collect"] + metrics["time/update"]
        metrics["time/elapsed"] = state.elapsed
        _publish(module, metrics, steps)
        self.start(steps)

    def _evaluate(self, module: LightningModule, seed: int) -> dict[str, float]:
        """Every evaluation plays the same seeds, shared among the ranks."""
        assert self._evaluator is not None
        began, trainer = time.perf_counter(), module.trainer
        first = _FIRST_EVALUATION_SEED + seed % 2**30
        seeds = range(first, first + self._config.episodes)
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
        if self._evaluator is not None:
            self._evaluator.close()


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


def _publish(module: LightningModule, metrics: dict[str, float], steps: int) -> None:
    """`self.log` would count optimizer steps, and costs half a millisecond a key."""
    trainer: Any = module.trainer
    for logger in trainer.loggers:
        logger.log_metrics(metrics, step=steps)
        logger.save()
    values = torch.tensor(list(metrics.values()), device="cpu")
    trainer.callback_metrics.update(zip(metrics, values, strict=True))
    if "rollout/episode_return" in metrics:
        trainer.progress_bar_metrics["return"] = metrics["rollout/episode_return"]
    trainer.progress_bar_metrics["env_steps"] = str(steps)
    for callback in trainer.callbacks:
        if hasattr(callback, "on_report"):
            callback.on_report(trainer, module, metrics)
