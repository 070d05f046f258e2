"""An epoch's metrics: gathered, averaged over ranks, and given to loggers and monitors."""

import re
import warnings
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from lightning import LightningModule
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import Logger
from torchmetrics import MeanMetric

from rl_lightning.core.distributed import gather
from rl_lightning.engine.lightning_internals import callbacks_of, logging_step
from rl_lightning.experience.iterations import Mean

# An epoch may pass without an update or a finished episode.
_OCCASIONAL = frozenset({"rollout", "loss", "policy", "value", "optimizer", "task"})
# A float16 scaler overflows on purpose, and targets that never vary leave nothing to explain.
_MAY_BE_UNDEFINED = ("optimizer/gradient_norm", "/explained_variance")


class EpochMetrics:
    """Keeps what an epoch measures, and averages it over the epoch and the ranks."""

    def __init__(self) -> None:
        self._values: dict[str, list[Any]] = defaultdict(list)
        self._means: dict[str, Mean] = {}
        self._mean = MeanMetric(nan_strategy="disable", sync_on_compute=False).cpu()

    def record(self, metrics: Mapping[str, float | torch.Tensor]) -> None:
        """Keep numbers or scalar tensors. Nothing is computed, and no device is waited for."""
        for name, value in metrics.items():
            self._values[name].append(value.detach() if torch.is_tensor(value) else value)

    def record_all(self, name: str, values: np.ndarray) -> None:
        """Keep many values of one metric."""
        self._values[name].extend(values.tolist())

    def record_means(self, means: Mapping[str, Mean]) -> None:
        """Keep metrics that are means already, with their weights."""
        self._means |= means

    def take_means(self) -> dict[str, float]:
        """Return each metric's mean, and start afresh. All ranks must call this together."""
        ours, self._means = self._means, {}
        for name, kept in self._values.items():
            values = _as_array(kept)
            values = values[np.isfinite(values)] if name.endswith(_MAY_BE_UNDEFINED) else values
            if len(values):
                ours[name] = Mean(float(values.mean(dtype=float)), len(values))
        self._values.clear()
        ranks, means = gather(ours), {}
        for name in sorted({name for rank in ranks for name in rank}):
            first, *others = (rank[name] for rank in ranks if name in rank)
            means[name] = float(first.value)
            if others:
                self._mean.reset()
                self._mean.update(*torch.tensor([first, *others], dtype=torch.float32).T)
                means[name] = float(self._mean.compute())
        return means


def _as_array(values: list[Any]) -> np.ndarray:
    """Join a graph's numbers and an eager update's tensors into one array, in any order."""
    numbers = np.array([each for each in values if not torch.is_tensor(each)], np.float32)
    if len(numbers) == len(values):
        return numbers
    tensors = torch.stack([each for each in values if torch.is_tensor(each)])
    return np.concatenate([numbers, tensors.float().numpy(force=True).ravel()])


def _family(name: str) -> str:
    return name.partition("/")[0]


class Publisher:
    """Hands an epoch's metrics to loggers, monitors and callbacks.

    `callback_metrics` holds this epoch's alone, so that no monitor reads a stale one.
    """

    def __init__(self, evaluates: bool) -> None:
        self._latest: dict[str, torch.Tensor] = {}
        self._occasional = _OCCASIONAL | ({"eval"} if evaluates else set())
        self._strict: list[Any] = []

    def publish(self, module: LightningModule, metrics: dict[str, float], steps: int) -> None:
        """Log metrics at this env step. `self.log` would count optimizer steps, and is slow."""
        trainer = module.trainer
        for logger in trainer.loggers:
            logger.log_metrics(metrics, step=steps)
            logger.save()
        values = torch.tensor(list(metrics.values()), device="cpu")
        fresh = dict(zip(metrics, values, strict=True))
        for name in self._latest.keys() - fresh.keys():
            trainer.callback_metrics.pop(name, None)
        trainer.callback_metrics.update(fresh)
        self._latest |= fresh
        self._let_monitors_wait(trainer)
        if "rollout/episode_return" in metrics:
            trainer.progress_bar_metrics["return"] = metrics["rollout/episode_return"]
        trainer.progress_bar_metrics["env_steps"] = str(steps)  # type: ignore[assignment]
        for callback in callbacks_of(trainer):
            if hasattr(callback, "on_report"):
                callback.on_report(trainer, module, metrics)

    def _may_come(self, name: str) -> bool:
        """Return whether a missing metric may be logged later.

        A name that is missing from a family which has been reported is a mistake.
        """
        reported = set(map(_family, self._latest))
        return name in self._latest or _family(name) in self._occasional - reported

    def _let_monitors_wait(self, trainer: Trainer) -> None:
        """Make monitors skip an epoch without their metric, so patience counts evaluations."""
        stoppers = [each for each in callbacks_of(trainer) if isinstance(each, EarlyStopping)]
        plateaus = [each for each in trainer.lr_scheduler_configs if each.reduce_on_plateau]
        monitors: list[Any] = [*stoppers, *plateaus]
        self._strict += [each for each in monitors if each.strict and each not in self._strict]
        for monitor in self._strict:
            monitor.strict = not self._may_come(monitor.monitor)
        savers = [each for each in callbacks_of(trainer) if isinstance(each, ModelCheckpoint)]
        names = [each.monitor for each in savers] + [each.monitor for each in plateaus]
        for name in filter(None, names):
            if self._may_come(name):
                subject = rf"`ModelCheckpoint\(monitor='{re.escape(name)}'\)` could not find"
                subject += rf"|ReduceLROnPlateau conditioned on metric {re.escape(name)} "
                warnings.filterwarnings("ignore", subject)

    def finish(self, module: LightningModule) -> None:
        """Leave the latest value of every metric in `callback_metrics`, at the end of a fit."""
        module.trainer.callback_metrics.update(self._latest)
        for monitor in self._strict:
            monitor.strict = True


class EnvStepLogger:
    """Stands in for a logger during a fit, to chart on env steps what would go by updates."""

    def __init__(self, logger: Logger, trainer: Trainer) -> None:
        vars(self).update(_logger=logger, _trainer=trainer)

    def log_metrics(self, metrics: dict[str, float], step: int | None = None) -> None:
        """Log at the present env step, unless the caller chose a step of its own."""
        is_lightnings = step in (None, logging_step(self._trainer))
        self._logger.log_metrics(
            metrics, self._trainer.lightning_module.env_steps if is_lightnings else step
        )

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_logger"), name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._logger, name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Callbacks find their logger with `isinstance`."""
        return type(self._logger)
