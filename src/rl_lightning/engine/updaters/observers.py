"""Who could tell if Lightning did not make each update itself."""

from collections.abc import Iterable
from typing import Any

from lightning import Callback, LightningModule
from lightning.pytorch import callbacks
from lightning.pytorch.plugins import Precision
from lightning.pytorch.profilers import PassThroughProfiler
from lightning.pytorch.strategies import SingleDeviceStrategy

from rl_lightning.engine.lightning_internals import acts_within_epochs, update_counter

_BATCH_HOOKS = ("on_train_batch_start", "on_train_batch_end")
_GRADIENT_HOOKS = (
    *("on_before_zero_grad", "on_before_backward"),
    *("on_after_backward", "on_before_optimizer_step"),
)
_STEPPING_HOOKS = (
    *("training_step", "backward", "optimizer_step", "optimizer_zero_grad", "configure_optimizers"),
    *("configure_gradient_clipping", "on_before_batch_transfer", "on_after_batch_transfer"),
    "transfer_batch_to_device",
)
# These change the optimizer, its rate or the number of batches in an update.
_STEPPING_CALLBACKS = (
    callbacks.BaseFinetuning,
    callbacks.GradientAccumulationScheduler,
    callbacks.StochasticWeightAveraging,
)


def _overridden(instance: object, base: type, hooks: Iterable[str]) -> str | None:
    """The first of these hooks that is not the base's own, as `Class.hook`."""
    for hook in hooks:
        method = getattr(instance, hook)
        if method is not None and getattr(method, "__func__", method) is not getattr(base, hook):
            return f"{type(instance).__name__}.{hook}"
    return None


def who_needs_lightnings_step(algorithm: LightningModule, base: type) -> str | None:
    """What relies on Lightning's own backward pass and optimizer step, if anything does."""
    trainer: Any = algorithm.trainer
    reasons = [
        not isinstance(trainer.strategy, SingleDeviceStrategy) and "DDP",
        type(trainer.precision_plugin) is not Precision and f"precision {trainer.precision}",
        trainer.accumulate_grad_batches > 1 and "gradient accumulation",
        not isinstance(trainer.profiler, PassThroughProfiler) and "a profiler",
        update_counter(trainer) is None and "this version of Lightning",
        _overridden(algorithm, base, (*_BATCH_HOOKS, *_GRADIENT_HOOKS, *_STEPPING_HOOKS)),
    ]
    for callback in trainer.callbacks:
        reasons.append(isinstance(callback, _STEPPING_CALLBACKS) and type(callback).__name__)
        reasons.append(_overridden(callback, Callback, _GRADIENT_HOOKS))
    return next((reason for reason in reasons if isinstance(reason, str)), None)


def _ignores_batches(callback: Callback) -> bool:
    """Lightning's default callbacks have batch hooks, but only some settings put them to use."""
    if type(callback) in (callbacks.ModelCheckpoint, callbacks.Timer):
        return not acts_within_epochs(callback)
    return type(callback) in (callbacks.TQDMProgressBar, callbacks.RichProgressBar)


def who_counts_batches(trainer: Any) -> str | None:
    """What needs a Lightning batch to be one update, if anything does."""
    limit = trainer.limit_train_batches
    reasons = [
        trainer.max_steps != -1 and "max_steps",
        (isinstance(limit, int) or limit != 1) and "limit_train_batches",
        *(
            _overridden(callback, Callback, _BATCH_HOOKS)
            for callback in trainer.callbacks
            if not _ignores_batches(callback)
        ),
    ]
    return next((reason for reason in reasons if isinstance(reason, str)), None)
