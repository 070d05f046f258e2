"""An epoch's end: check that training is sound, evaluate when due, and publish the metrics."""

import math
import time
from contextlib import closing
from typing import TYPE_CHECKING, Any

import torch
from lightning import LightningModule

from rl_lightning.core.distributed import gather, notify
from rl_lightning.core.errors import RunError
from rl_lightning.core.schedules import crossings
from rl_lightning.core.validation import SettingError
from rl_lightning.engine.first_callback import averaged_weights
from rl_lightning.engine.monitoring import EpochMetrics, Publisher
from rl_lightning.envs.config import EnvConfig
from rl_lightning.envs.episode_metrics import SUCCESS_KEY, SUCCESS_RATE
from rl_lightning.evaluation.evaluator import Evaluator, Score
from rl_lightning.experience.collect.collector import Collector

if TYPE_CHECKING:
    from rl_lightning.engine.algorithm import Algorithm

_FIRST_SEED = 2**30  # far from the small seeds that people score with afterwards
_REHEARSED_STEPS = 2


class Scorer:
    def __init__(self, algorithm: "Algorithm[Any]") -> None:
        self._algorithm, self._said_cap = algorithm, False
        env, info, ranks = algorithm.env, algorithm.env_info, algorithm.trainer.world_size
        env.require("to score the policy on")
        copies = None
        if env.max_open is not None and info.source is not None:  # else training makes room
            copies = info.source.spare_copies(info, ranks) or env.max_open // ranks
        self._evaluator = Evaluator(algorithm.policy, env, algorithm.evaluation, copies=copies)

    @property
    def _seeds(self) -> range:
        first = _FIRST_SEED + self._algorithm.rank_state.seed % 2**29
        return range(first, first + self._algorithm.evaluation.episodes)

    @property
    def _own_seeds(self) -> range:
        """Consecutive ones, since a batch seeds its envs by counting up from the first."""
        trainer, seeds = self._algorithm.trainer, self._seeds
        share = math.ceil(len(seeds) / trainer.world_size)
        return seeds[trainer.global_rank * share :][:share]

    def rehearse(self) -> None:
        """Meet now whatever would fail at the first evaluation."""
        metric, evaluator = self._algorithm.evaluation.metric, self._evaluator
        try:
            seeds = (self._own_seeds or self._seeds)[: evaluator.copies]
            if metric in evaluator.run(seeds, cap=_REHEARSED_STEPS).metrics:
                return
            if metric not in evaluator.run(self._seeds).metrics:
                key = SUCCESS_KEY if metric == SUCCESS_RATE else metric
                problem = f"is {metric}, but no episode ended with {key} in its info"
                raise SettingError("evaluation.metric", problem)
        except BaseException:
            self.close()
            raise

    def score(self) -> dict[str, float]:
        began = time.perf_counter()
        score = Score.joined(gather(self._evaluator.run(self._own_seeds)))
        self._evaluator.reports_success |= SUCCESS_RATE in (metrics := score.metrics)
        if score.capped and not self._said_cap:
            self._said_cap = True
            notify(
                f"Evaluation cut episodes at its cap of {score.cap:,} steps; "
                "evaluation.max_episode_steps sets it."
            )
        seconds = max(gather(time.perf_counter() - began))
        return {f"eval/{name}": mean for name, mean in metrics.items()} | {"time/evaluate": seconds}

    def close(self) -> None:
        self._evaluator.close()


def score_once(algorithm: "Algorithm[Any]") -> dict[str, float]:
    """One evaluation outside a fit."""
    with closing(Scorer(algorithm)) as scorer:
        return scorer.score()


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
