"""Every use of a part of Lightning that is not public. A test fails when one of them changes.

Where a part is missing, training still works, and only the convenience named here is lost.
"""

import contextlib
from collections.abc import Callable
from typing import Any

from lightning import LightningModule, Trainer

CURRENT_HOOK = "_current_fx_name"
"""Lightning sets this attribute of a module some forty times an update."""


def attached_trainer(module: LightningModule) -> Trainer | None:
    with contextlib.suppress(RuntimeError):
        return module.trainer
    return None


def lift_default_epoch_limit(trainer: Trainer) -> None:
    """Without `max_epochs`, Lightning stops at 1,000 epochs, and decides so before any hook."""
    if trainer.max_epochs is None:
        trainer.fit_loop.max_epochs = -1


def drop_minimum_duration(trainer: Trainer) -> None:
    """Let `should_stop` end the fit, whatever `min_epochs` and `min_steps` say."""
    trainer.fit_loop.min_epochs = trainer.fit_loop.epoch_loop.min_steps = None


def starts_ranks_by_multiprocessing(trainer: Trainer) -> bool:
    return type(trainer.strategy.launcher).__name__ == "_MultiProcessingLauncher"


def log_against(trainer: Trainer, axis: Callable[[], int] | None) -> None:
    """Chart what `self.log` records against `axis`, or with None against updates again."""
    connector: Any = getattr(trainer, "_logger_connector", None)
    if not hasattr(connector, "log_metrics"):
        return
    vars(connector).pop("log_metrics", None)
    if axis is not None:
        log_metrics = connector.log_metrics

        def log_on_axis(metrics: dict[str, Any], step: int | None = None) -> None:
            if metrics:
                log_metrics(metrics, None if "step" in metrics else axis())

        connector.log_metrics = log_on_axis
