"""An epoch's end: check that training is sound, evaluate when due, and publish the metrics."""

import math
import time
from typing import TYPE_CHECKING, Any

import torch
from lightning import LightningModule

from rl_lightning.core.distributed import notify
from rl_lightning.core.errors import RunError
from rl_lightning.core.schedules import crossings
from rl_lightning.engine.first_callback import averaged_weights
from rl_lightning.engine.metrics import EpochMetrics
from rl_lightning.engine.monitoring import Publisher
from rl_lightning.engine.scorer import Scorer
from rl_lightning.envs.config import EnvConfig
from rl_lightning.experience.collect.collector import Collector

if TYPE_CHECKING:
    from rl_lightning.engine.algorithm import Algorithm


class Reporter:
    def __init__(self, algorithm: "Algorithm[Any]") -> None:
        self._algorithm, self._config = algorithm, algorithm.evaluation
        self.metrics = EpochMetrics()
        self.publisher = Publisher(evaluates=self._config.every is not None)
        self.reached_target = False
        """Whether an evaluation has reached `evaluation.stop_at`."""
        self._scorer = None if self._config.every is None else Scorer(algorithm)
        if self._scorer is not None:
            self._scorer.rehearse()
        self._awaited = _awaited_metrics(algorithm.env)
        self.start(0)

    def start(self, env_steps: int) -> None:
        self._began, self._steps_before = time.perf_counter(), env_steps

    def finish_epoch(self) -> None:
        algorithm, state, config = self._algorithm, self._algorithm.rank_state, self._config
        collector = algorithm.dataset.collector
        metrics, steps = self._training_metrics(collector), algorithm.env_steps
        _check_finite(algorithm, metrics, steps)
        state.is_sound = True
        state.elapsed += metrics["time/collect"] + metrics["time/update"]
        metrics["time/elapsed"] = state.elapsed
        is_last = steps >= algorithm.total_steps
        is_due = is_last or crossings(self._steps_before, steps, config.every or 1)
        try:
            if self._scorer and is_due:
                collector.make_room()
                with averaged_weights(algorithm):
                    metrics |= self._scorer.score()
                target = math.inf if config.stop_at is None else config.stop_at
                self.reached_target = metrics.get(f"eval/{config.metric}", -math.inf) >= target
            collector.follow_metrics(metrics)
            self._warn_of_missing(metrics)
        finally:  # a failed evaluation does not cost the epoch its other metrics
            algorithm.trainer.should_stop |= is_last or self.reached_target
            self.publisher.publish(algorithm, metrics, steps)
        self.start(steps)

    def _training_metrics(self, collector: Collector) -> dict[str, float]:
        seconds, collecting = time.perf_counter() - self._began, collector.seconds
        collector.seconds = 0.0
        for name, values in collector.take_metrics().items():
            self.metrics.record_all(name, values)
        self.metrics.record(
            {
                "time/steps_per_second": (collector.env_steps - self._steps_before) / seconds,
                "time/collect": collecting,
                "time/update": seconds - collecting,
            }
        )
        self.metrics.record(self._algorithm.epoch_metrics())
        return self.metrics.take_means()

    def _warn_of_missing(self, metrics: dict[str, float]) -> None:
        """Once, for a metric that a setting names and that should have come by now."""
        for name, key in list(self._awaited.items()):
            family = name.partition("/")[0]
            is_due = any(other.startswith(f"{family}/") for other in metrics)
            if (
                name in metrics
                or is_due
                or (family not in ("rollout", "eval") and "loss/total" in metrics)
            ):
                del self._awaited[name]
                if name not in metrics:
                    notify(f"{key} needs {name}, which has had no value so far.")

    def close(self) -> None:
        if self._scorer is not None:
            self._scorer.close()


def _awaited_metrics(env: EnvConfig | None) -> dict[str, str]:
    """By metric, the setting that names it."""
    if env is None:
        return {}
    awaited = {f"rollout/{key}": "env.info_metrics" for key in env.info_metrics}
    return awaited | {each.metric: f"env.lessons.{name}" for name, each in env.lessons.items()}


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
