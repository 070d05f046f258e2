"""What a comparison needs of one training run."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rl_lightning.runs.tracking.experiments import name_asked_for
from rl_lightning.runs.tracking.tags import ENVIRONMENT_TAG, valid_name

MEAN_RETURN, SUCCESS_RATE = "mean_return", "success_rate"
ELAPSED = "time/elapsed"
HELD_OUT_LOSS = "loss/held_out"
MINUS_HELD_OUT_LOSS = "minus_held_out_loss"
"""Ranks offline runs that have no environment. Like every metric here, higher is better."""

PARENT_TAG = "mlflow.parentRunId"
SWEEP_TAG = "sweep.name"
STAGE_TAG = "sweep.stage"
PRUNED_TAG = "sweep.pruned"
FRESH_SEEDS = "best"
"""The stage in which a sweep trains its best config again."""

_IN_TRAINING = {MEAN_RETURN: "episode_return", "mean_length": "episode_length"}


class CurveNames(NamedTuple):
    """Where one metric is logged, from its most exact measure to its least."""

    final: str
    evaluation: str
    training: str


def curve_names(metric: str) -> CurveNames:
    if metric == MINUS_HELD_OUT_LOSS:
        return CurveNames(f"final/{metric}", f"eval/{metric}", f"-{HELD_OUT_LOSS}")
    names = f"final/{metric}", f"eval/{metric}", f"rollout/{_IN_TRAINING.get(metric, metric)}"
    return CurveNames(*map(valid_name, names))


def metric_title(metric: str) -> str:
    return {MEAN_RETURN: "return", SUCCESS_RATE: "success rate"}.get(metric, metric)


class Curve(NamedTuple):
    steps: np.ndarray
    values: np.ndarray


@dataclass(frozen=True, kw_only=True)
class Run:
    """One training run, as `find_runs` reads it from MLflow."""

    id: str
    name: str
    experiment: str
    status: str
    """MLflow's: FINISHED, FAILED, KILLED or RUNNING."""
    params: dict[str, str]
    tags: dict[str, str]
    curves: dict[str, Curve]
    """The history of each metric of its episodes, and of its elapsed time."""

    @property
    def seed(self) -> str | None:
        return self.params.get("seed")

    @property
    def environment(self) -> str:
        if name := self.tags.get(ENVIRONMENT_TAG):
            return name
        env_id = self.params.get("env.id", "None")
        # The first release wrote no tag, and named every experiment after its environment.
        return name_asked_for(self.experiment) if env_id == "None" else env_id.rpartition(":")[2]

    @property
    def metric(self) -> str:
        """The metric that the run ranked its own policies by."""
        return self.params.get("evaluation.metric", MEAN_RETURN)

    def last_measure(self, metric: str) -> str | None:
        """The curve that measured `metric` last, and of equally recent ones the most exact."""
        logged = [name for name in curve_names(metric) if name in self.curves]
        return max(logged, key=lambda name: self.curves[name].steps[-1], default=None)

    def final(self, metric: str) -> float:
        """The last value of a metric such as `success_rate`; NaN if the run has none."""
        name = self.last_measure(metric)
        return float(self.curves[name].values[-1]) if name else np.nan

    @property
    def final_metric(self) -> str | None:
        """The curve that `final_return` comes from."""
        return self.last_measure(MEAN_RETURN)

    @property
    def final_return(self) -> float:
        return self.final(MEAN_RETURN)

    @property
    def steps(self) -> int:
        return max((int(curve.steps[-1]) for curve in self.curves.values()), default=0)

    def seconds_at(self, steps: np.ndarray | int) -> np.ndarray:
        """Training time at these env steps."""
        if ELAPSED not in self.curves:
            return np.full(np.shape(steps), np.nan)
        elapsed = self.curves[ELAPSED]
        return np.asarray(np.interp(steps, np.r_[0, elapsed.steps], np.r_[0, elapsed.values]))
