"""The one place where a fit's updater is chosen. Nothing is timed, and no cache is looked in."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Literal, NamedTuple

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch import callbacks
from lightning.pytorch.plugins import MixedPrecision, Precision
from lightning.pytorch.profilers import PassThroughProfiler
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch import nn

from rl_lightning.core.distributed import notify
from rl_lightning.core.validation import SettingError
from rl_lightning.engine.graphs.build_cache import why_cannot_build, why_no_compiler
from rl_lightning.engine.graphs.optimizer_steps import can_trace
from rl_lightning.engine.graphs.updater import TracedUpdater
from rl_lightning.engine.lightning_internals import acts_within_epochs, callbacks_of, update_counter
from rl_lightning.engine.stepping import Stepping
from rl_lightning.engine.updaters import DirectUpdater, Fit, Updater
from rl_lightning.networks.customization import Fingerprint, is_stock

_BATCH_HOOKS = ("on_train_batch_start", "on_train_batch_end")
_GRADIENT_HOOKS = (
    "on_before_zero_grad",
    "on_before_backward",
    "on_after_backward",
    "on_before_optimizer_step",
)
_STEPPING_HOOKS = (
    "training_step",
    "backward",
    "optimizer_step",
    "optimizer_zero_grad",
    "configure_optimizers",
    "configure_gradient_clipping",
    "on_before_batch_transfer",
    "on_after_batch_transfer",
    "transfer_batch_to_device",
)
# These change the optimizer, its rate or the number of batches in an update.
_STEPPING_CALLBACKS = (
    callbacks.BaseFinetuning,
    callbacks.GradientAccumulationScheduler,
    callbacks.StochasticWeightAveraging,
)
UPDATES_TO_REPAY_A_BUILD, _UPDATES_TO_REPAY_ON_A_GPU = 30_000, 100


def _overridden(instance: object, base: type, hooks: Iterable[str]) -> str | None:
    """Return the first of these hooks that is not the base's own, as `Class.hook`."""
    for hook in hooks:
        method = getattr(instance, hook)
        if method is not None and getattr(method, "__func__", method) is not getattr(base, hook):
            return f"{type(instance).__name__}.{hook}"
    return None


def why_lightning_must_step(algorithm: LightningModule, base: type) -> str | None:
    """Return what relies on Lightning's own backward pass and optimizer step, if anything does."""
    trainer = algorithm.trainer
    plugin = trainer.precision_plugin
    if not isinstance(trainer.strategy, SingleDeviceStrategy):
        return "DDP"
    if not (type(plugin) is Precision or (type(plugin) is MixedPrecision and not plugin.scaler)):
        return f"precision {trainer.precision}"
    if trainer.accumulate_grad_batches > 1:
        return "gradient accumulation"
    if not isinstance(trainer.profiler, PassThroughProfiler):  # type: ignore[attr-defined]
        return "a profiler"
    if update_counter(trainer) is None:
        return "this version of Lightning"
    if hook := _overridden(algorithm, base, (*_BATCH_HOOKS, *_GRADIENT_HOOKS, *_STEPPING_HOOKS)):
        return hook
    for callback in callbacks_of(trainer):
        if isinstance(callback, _STEPPING_CALLBACKS):
            return type(callback).__name__
        if hook := _overridden(callback, Callback, _GRADIENT_HOOKS):
            return hook
    return None


def _ignores_batches(callback: Callback) -> bool:
    """Return whether it is one of Lightning's default callbacks, with its batch hooks unused."""
    if type(callback) in (callbacks.ModelCheckpoint, callbacks.Timer):
        return not acts_within_epochs(callback)
    return type(callback) in (callbacks.TQDMProgressBar, callbacks.RichProgressBar)


def who_counts_batches(trainer: Trainer) -> str | None:
    """Return what needs a Lightning batch to be one update, if anything does."""
    if trainer.max_steps != -1:
        return "max_steps"
    if isinstance(limit := trainer.limit_train_batches, int) or limit != 1:
        return "limit_train_batches"
    watchers = (each for each in callbacks_of(trainer) if not _ignores_batches(each))
    return next(filter(None, (_overridden(x, Callback, _BATCH_HOOKS) for x in watchers)), None)


class UpdatePath(NamedTuple):
    """The way that a fit makes its updates, and the reason in words."""

    make: Callable[[Fit], Updater]
    takes_whole_epochs: bool
    description: str
    is_compiled: bool = False


def _why_no_graph(learner: Stepping[Any]) -> str | None:
    config, device = learner.optimizer_config, learner.trainer.strategy.root_device.type
    if not can_trace(config.optimizer_class(), config.kwargs):
        return f"a graph cannot step {config.name} with these settings"
    if any(isinstance(part, nn.RNNBase) for part in learner.modules()):
        return "a network has one of torch's recurrent layers"
    if device != "cpu":
        return None if device == "cuda" else f"graphs are not built for {device}"
    return why_cannot_build()


def _why_not_by_itself(learner: Stepping[Any], updates: int, is_small: bool) -> str | None:
    """Return why `auto` leaves the updates of a new run eager."""
    is_on_cpu = learner.trainer.strategy.root_device.type == "cpu"
    enough = UPDATES_TO_REPAY_A_BUILD if is_on_cpu else _UPDATES_TO_REPAY_ON_A_GPU
    if not learner.is_built_in:
        return "runtime.compile: true would trace this subclass"
    if not (is_stock(learner) and Fingerprint(learner).holds()):
        return "the networks have parts of your own"
    if getattr(learner.trainer, "fast_dev_run", False):
        return "this is a fast_dev_run"
    if is_on_cpu and not is_small:
        return "a large network gains little from a build"
    if updates < enough * learner.graphs_to_build:
        return f"{updates:,} would not repay a build"
    return None


def choose_updater(
    learner: Stepping[Any],
    wanted: bool | Literal["auto"],
    *,
    began_compiled: bool | None,
    updates: int,
    is_small: bool,
) -> UpdatePath:
    """Choose between a graph, eager updates and Lightning's own step.

    `began_compiled` is None for a new run, and `is_small` says so of the policy.
    """
    observer = why_lightning_must_step(learner, Stepping)
    by_epoch = observer is None and who_counts_batches(learner.trainer) is None
    is_on_cpu = learner.trainer.strategy.root_device.type == "cpu"
    reason = None if wanted else "runtime.compile is false"
    if wanted == "auto" and (began_compiled is None or not is_on_cpu):
        reason = _why_not_by_itself(learner, updates, is_small)
    elif wanted == "auto" and not began_compiled:
        reason = "the run began with them"
    reason = reason or (observer and f"{observer} needs Lightning's own step")
    reason = reason or _why_no_graph(learner)
    if reason is None:
        why = "runtime.compile is true" if wanted is True else "the budget repays the build"
        make = partial(TracedUpdater, takes_whole_epochs=by_epoch)
        return UpdatePath(make, by_epoch, f"compiled updates ({why})", is_compiled=True)
    if began_compiled and wanted:
        notify(f"This run began with compiled updates, so rounding will differ: {reason}.")
    if wanted is True:
        if is_on_cpu and (missing := why_no_compiler()):
            raise SettingError(
                "runtime.compile", f"is true, but {missing}; install one, or use auto"
            )
        return UpdatePath(
            partial(Updater, compiles_loss=True), False, f"a compiled loss ({reason})"
        )
    if by_epoch and learner.is_built_in:  # a subclass's loss may call `self.log`
        return UpdatePath(DirectUpdater, True, f"eager updates ({reason})")
    return UpdatePath(Updater, False, f"eager updates ({reason})")
