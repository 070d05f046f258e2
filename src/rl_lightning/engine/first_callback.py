"""Lightning calls callbacks before the module, but they should see the epoch's report."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from lightning import Callback
from lightning.pytorch.callbacks import ModelPruning, WeightAveraging

from rl_lightning.engine.lightning_internals import step_schedulers_after_short_epoch
from rl_lightning.engine.monitoring import EnvStepLogger


class FirstCallback(Callback):
    """The part of an algorithm's fit that has to come before the Trainer's own callbacks."""

    def __init__(self) -> None:
        self._patches = ExitStack()
        self._trained_weights: dict[str, Any] | None = None

    def install(self, trainer: Any, has_own_validation: bool) -> None:
        """Pruning stays ahead, so that the policy which is scored is the one which is saved."""
        others = [each for each in trainer.callbacks if not isinstance(each, FirstCallback)]
        pruning = [each for each in others if isinstance(each, ModelPruning)]
        trainer.callbacks = [*pruning, self, *(each for each in others if each not in pruning)]
        if not has_own_validation:  # in a fit, evaluation follows env steps
            self._patches.callback(setattr, trainer, "limit_val_batches", trainer.limit_val_batches)
            trainer.limit_val_batches = 0

    def on_train_start(self, trainer: Any, algorithm: Any) -> None:
        self._patches.callback(setattr, trainer, "loggers", trainer.loggers)
        trainer.loggers = [EnvStepLogger(each, trainer) for each in trainer.loggers]

    def on_train_epoch_start(self, trainer: Any, algorithm: Any) -> None:
        algorithm.follow_schedules()

    def on_train_epoch_end(self, trainer: Any, algorithm: Any) -> None:
        step_schedulers_after_short_epoch(trainer)
        algorithm.report_epoch()

    def on_train_end(self, trainer: Any, algorithm: Any) -> None:
        algorithm.reporter.publisher.finish(algorithm)
        if _averagers(trainer):  # which is about to replace the weights with their average
            self._trained_weights = {key: x.clone() for key, x in algorithm.state_dict().items()}

    def restore_trained_weights(self, checkpoint: dict[str, Any]) -> None:
        """In a checkpoint saved after the fit, so that a resume carries on from them."""
        if self._trained_weights is not None and "current_model_state" in checkpoint:
            checkpoint["current_model_state"] = self._trained_weights

    def on_exception(self, trainer: Any, algorithm: Any, exception: BaseException) -> None:
        self.teardown(trainer, algorithm, "fit")

    def teardown(self, trainer: Any, algorithm: Any, stage: str) -> None:
        self._patches.close()
        trainer.callbacks = [each for each in trainer.callbacks if each is not self]


def _averagers(trainer: Any) -> list[WeightAveraging]:
    return [each for each in trainer.callbacks if isinstance(each, WeightAveraging)]


@contextmanager
def averaged_weights(algorithm: Any) -> Iterator[None]:
    """With `WeightAveraging`, checkpoints hold the average, so that is what evaluation scores."""
    trainer = algorithm.trainer
    with ExitStack() as stack:
        for callback in _averagers(trainer):
            callback.on_validation_epoch_start(trainer, algorithm)
            stack.callback(callback.on_validation_epoch_end, trainer, algorithm)
        yield
