"""Which evaluation is the best, and so which policy best.ckpt holds."""

import contextlib
import logging
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from rl_lightning.checkpoints.format import read_checkpoint
from rl_lightning.core.errors import InputError
from rl_lightning.engine.algorithm import Algorithm
from rl_lightning.runs.origin import EVALUATION_KEY, Origin

log = logging.getLogger(__name__)

RETURN = "mean_return"
EvalMetrics = dict[str, float]
"""The metrics of one evaluation, by their names under `eval/`."""


def ranking_metric(algorithm: Algorithm) -> str:
    return algorithm.evaluation.metric


def evaluation_in(metrics: Mapping[str, float]) -> EvalMetrics:
    """Empty for an epoch without one."""
    names = [key.removeprefix("eval/") for key in metrics if key.startswith("eval/")]
    return {name: float(metrics[f"eval/{name}"]) for name in names}


def is_best(evaluation: EvalMetrics, best: EvalMetrics, metric: str) -> bool:
    """A success rate often ties, so the return decides next, and then the later one wins."""
    if math.isnan(evaluation.get(metric, math.nan)):
        return False
    new, old = (
        [each.get(key, -math.inf) for key in (metric, RETURN)] for each in (evaluation, best)
    )
    return new >= old


class Ranking(Callback):
    """Comes before the user's callbacks, so that an error in one cannot hide an evaluation."""

    def __init__(self, origin: Origin | None) -> None:
        self.latest: EvalMetrics = dict(origin.evaluation) if origin else {}
        self.best: EvalMetrics = {}
        """That of the policy in best.ckpt."""
        self.has_new_best = False

    def on_report(
        self, trainer: Trainer, algorithm: Algorithm, metrics: Mapping[str, float]
    ) -> None:
        evaluation = evaluation_in(metrics)
        self.latest = evaluation or self.latest
        self.has_new_best = is_best(evaluation, self.best, ranking_metric(algorithm))

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        checkpoint[EVALUATION_KEY] = self.latest


def saved_best(path: Path) -> EvalMetrics:
    """The evaluation in a run's best.ckpt. A damaged one is moved aside, so that none uses it."""
    if not path.exists():
        return {}
    try:
        return Origin.of(path, read_checkpoint(path)).evaluation
    except InputError as error:
        with contextlib.suppress(OSError):
            path.replace(path.with_name(f"{path.name}.damaged"))
        log.warning(f"{error}. The best policy is chosen afresh from here on.")
        return {}
