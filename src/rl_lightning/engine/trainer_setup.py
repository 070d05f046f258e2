"""What a fit asks of the Trainer and of torch's threads, and the callback that it puts first."""

import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import (
    BackboneFinetuning,
    BatchSizeFinder,
    LearningRateFinder,
    ModelPruning,
    StochasticWeightAveraging,
    WeightAveraging,
)
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy

from rl_lightning.core.errors import InputError
from rl_lightning.engine.config import RuntimeConfig
from rl_lightning.engine.lightning_internals import callbacks_of, step_schedulers_after_short_epoch
from rl_lightning.engine.monitoring import EnvStepLogger

_PRECISIONS = ("32-true", "bf16-mixed", "16-mixed")
_REFUSED_CALLBACKS = {
    LearningRateFinder: "lr_find cannot work, as a lower loss is no better policy; "
    "search model.optimizer.lr with sweep",
    BatchSizeFinder: "scale_batch_size cannot work, as the batch size changes what is learned; "
    "set rollout.minibatch_size or replay.batch_size",
}
_AT_IMPORT = torch.get_num_threads()


def check_callbacks(trainer: Trainer, module: LightningModule) -> None:
    """Refuse the Lightning callbacks that cannot work with an RL algorithm."""
    for callback in callbacks_of(trainer):
        for kind, reason in _REFUSED_CALLBACKS.items():
            if isinstance(callback, kind):
                raise InputError(f"{kind.__name__}: {reason}")
        if isinstance(callback, BackboneFinetuning) and not hasattr(module, "backbone"):
            raise InputError("BackboneFinetuning needs a subclass with a `backbone` property")


def check_epochs(trainer: Trainer, epochs: int) -> None:
    """Refuse weight averaging that would end after the run does."""
    averages = any(isinstance(each, StochasticWeightAveraging) for each in callbacks_of(trainer))
    if averages and (trainer.max_epochs or 0) > epochs:
        raise InputError(
            f"StochasticWeightAveraging ends at trainer.max_epochs, but total_steps ends the run "
            f"after {epochs} epochs; set max_epochs to at most that"
        )


def check_trainer(trainer: Trainer) -> None:
    """Refuse a precision, strategy or limit that cannot work."""
    if trainer.precision not in _PRECISIONS:
        raise InputError(
            f"trainer.precision {trainer.precision} cannot work, as weights and running statistics "
            f"must stay float32; choose from {', '.join(_PRECISIONS)}"
        )
    if not isinstance(trainer.strategy, SingleDeviceStrategy | DDPStrategy):
        raise InputError(
            f"trainer.strategy {type(trainer.strategy).__name__} cannot work, as every process "
            "needs the whole policy to act; use ddp"
        )
    if trainer.min_steps:
        raise InputError("trainer.min_steps contradicts total_steps, which ends the run")
    if trainer.overfit_batches:  # type: ignore[attr-defined]
        raise InputError("trainer.overfit_batches cannot work, as no batch is ever read twice")


def _user_chose() -> bool:
    """Torch does not say whether `set_num_threads` was called, so this looks for its effects."""
    threads = torch.get_num_threads()
    if threads != _AT_IMPORT or {"OMP_NUM_THREADS", "MKL_NUM_THREADS"} & os.environ.keys():
        return True
    if sys.platform != "linux":  # where the default may count the fast cores alone
        return False
    cores = os.cpu_count() or 1, len(os.sched_getaffinity(0))
    return threads not in (torch.get_num_interop_threads(), *cores, *(n // 2 for n in cores))


def settle_matmul_precision() -> str:
    """Return torch's matmul precision, even after mjlab has set it in torch's newer way."""
    try:
        return torch.get_float32_matmul_precision()
    except RuntimeError:
        precision = "high" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "highest"
        torch.set_float32_matmul_precision(precision)  # Lightning and the compiler ask too
        return precision


@contextmanager
def torch_settings(
    runtime: RuntimeConfig, small_networks: bool, device: torch.device
) -> Iterator[None]:
    """Set torch's threads and matmul precision for a fit, and restore them afterwards."""
    threads = torch.get_num_threads()
    precision = settle_matmul_precision()
    is_default_on_gpu = device.type == "cuda" and precision == "highest"
    with ExitStack() as restore:
        # More threads only slow a small network down.
        if wanted := runtime.threads or (small_networks and not _user_chose()):
            restore.callback(torch.set_num_threads, threads)
            torch.set_num_threads(int(wanted))
        if runtime.matmul_precision is not None or is_default_on_gpu:
            restore.callback(torch.set_float32_matmul_precision, precision)
            torch.set_float32_matmul_precision(runtime.matmul_precision or "high")
        yield


class FirstCallback(Callback):
    """Reports each epoch before other callbacks run, as Lightning calls the module last."""

    def __init__(self) -> None:
        self._patches = ExitStack()
        self._trained_weights: dict[str, torch.Tensor] | None = None

    def install(self, trainer: Any, has_own_validation: bool) -> None:
        """Put this callback first.

        Only pruning stays ahead, so the policy scored is the one saved.
        """
        others = [each for each in trainer.callbacks if not isinstance(each, FirstCallback)]
        pruning = [each for each in others if isinstance(each, ModelPruning)]
        trainer.callbacks = [*pruning, self, *(each for each in others if each not in pruning)]
        if not has_own_validation:  # in a fit, evaluation follows env steps
            self._patches.callback(setattr, trainer, "limit_val_batches", trainer.limit_val_batches)
            trainer.limit_val_batches = 0

    def keep_until_teardown(self, context: AbstractContextManager[None]) -> None:
        """Enter a context, and leave it when the fit is torn down."""
        self._patches.enter_context(context)

    def on_train_start(self, trainer: Any, algorithm: Any) -> None:
        self._patches.callback(setattr, trainer, "loggers", trainer.loggers)
        trainer.loggers = [EnvStepLogger(each, trainer) for each in trainer.loggers]

    def on_train_epoch_start(self, trainer: Trainer, algorithm: Any) -> None:
        algorithm.follow_schedules()

    def on_train_epoch_end(self, trainer: Trainer, algorithm: Any) -> None:
        step_schedulers_after_short_epoch(trainer)
        algorithm.report_epoch()

    def on_train_end(self, trainer: Trainer, algorithm: Any) -> None:
        algorithm.reporter.publisher.finish(algorithm)
        if _averagers(trainer):  # which is about to replace the weights with their average
            self._trained_weights = {key: x.clone() for key, x in algorithm.state_dict().items()}

    def restore_trained_weights(self, checkpoint: dict[str, Any]) -> None:
        """Put the unaveraged weights into a checkpoint saved after the fit, for a resume."""
        if self._trained_weights is not None and "current_model_state" in checkpoint:
            checkpoint["current_model_state"] = self._trained_weights

    def on_exception(self, trainer: Trainer, algorithm: Any, exception: BaseException) -> None:
        if (dataset := algorithm.rank_state.dataset) is not None:
            dataset.clock.stop_acting()  # before anything is saved or sent, which takes long
        self.teardown(trainer, algorithm, "fit")

    def teardown(self, trainer: Any, algorithm: LightningModule, stage: str) -> None:
        self._patches.close()
        trainer.callbacks = [each for each in trainer.callbacks if each is not self]


def _averagers(trainer: Trainer) -> list[WeightAveraging]:
    return [each for each in callbacks_of(trainer) if isinstance(each, WeightAveraging)]


@contextmanager
def averaged_weights(algorithm: LightningModule) -> Iterator[None]:
    """Swap in the weights of any `WeightAveraging`, which are those that checkpoints hold."""
    trainer = algorithm.trainer
    with ExitStack() as stack:
        for callback in _averagers(trainer):
            callback.on_validation_epoch_start(trainer, algorithm)
            stack.callback(callback.on_validation_epoch_end, trainer, algorithm)
        yield
