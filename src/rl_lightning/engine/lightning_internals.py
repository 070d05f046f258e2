"""Every use of a part of Lightning that is not public. A test fails when one of them changes."""

import contextlib
from typing import Any

from lightning import Trainer
from lightning.pytorch.callbacks import Timer


def lift_default_epoch_limit(trainer: Trainer) -> None:
    """Without `max_epochs`, Lightning stops at 1,000 epochs, and decides so before any hook."""
    if trainer.max_epochs is None:
        trainer.fit_loop.max_epochs = -1


def drop_minimum_duration(trainer: Trainer) -> None:
    """Let `should_stop` end the fit, whatever `min_epochs` and `min_steps` say."""
    trainer.fit_loop.min_epochs = trainer.fit_loop.epoch_loop.min_steps = None


def starts_ranks_by_multiprocessing(trainer: Trainer) -> bool:
    return type(trainer.strategy.launcher).__name__ == "_MultiProcessingLauncher"


def logging_step(trainer: Trainer) -> int:
    """The step at which Lightning and its callbacks log."""
    return getattr(trainer.fit_loop.epoch_loop, "_batches_that_stepped", trainer.global_step)


def update_counter(trainer: Trainer) -> Any:
    """What `global_step` reads, as `completed`. Without it, Lightning makes every update."""
    with contextlib.suppress(AttributeError):
        progress = trainer.fit_loop.epoch_loop.automatic_optimization.optim_progress
        return progress.optimizer.step.total
    return None


def step_schedulers_after_short_epoch(trainer: Trainer) -> None:
    """Lightning steps them after the last batch, which it misses if there are fewer than stated."""
    loop = trainer.fit_loop.epoch_loop
    with contextlib.suppress(AttributeError):
        if loop.batch_progress.current.ready and not loop._num_ready_batches_reached():
            loop.batch_progress.is_last_batch = True
            loop.update_lr_schedulers("epoch", update_plateau_schedulers=False)


def acts_within_epochs(callback: Any) -> bool:
    """Whether a `ModelCheckpoint` or a `Timer` is set to act after a batch."""
    with contextlib.suppress(AttributeError):
        if isinstance(callback, Timer):
            return callback._interval == "step"
        return bool(callback._every_n_train_steps or callback._train_time_interval)
    return True
