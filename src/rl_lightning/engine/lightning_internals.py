"""Every use of a part of Lightning that is not public. A test fails when one of them changes."""

import contextlib
from typing import Any

from lightning import Trainer
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import Timer


def lift_default_epoch_limit(trainer: Trainer) -> None:
    """Remove Lightning's default limit of 1,000 epochs, which it sets before any hook."""
    if trainer.max_epochs is None:
        trainer.fit_loop.max_epochs = -1


def drop_minimum_duration(trainer: Trainer) -> None:
    """Let `should_stop` end the fit, whatever `min_epochs` and `min_steps` say."""
    trainer.fit_loop.min_epochs = trainer.fit_loop.epoch_loop.min_steps = None


def starts_ranks_by_multiprocessing(trainer: Trainer) -> bool:
    """Return whether the strategy spawns or forks its ranks."""
    return type(trainer.strategy.launcher).__name__ == "_MultiProcessingLauncher"


def callbacks_of(trainer: Trainer) -> list[Callback]:
    """Return a Trainer's callbacks, which its types do not declare."""
    return trainer.callbacks  # type: ignore[attr-defined]


def logging_step(trainer: Trainer) -> int:
    """Return the step at which Lightning and its callbacks log."""
    return getattr(trainer.fit_loop.epoch_loop, "_batches_that_stepped", trainer.global_step)


def update_counter(trainer: Trainer) -> Any:
    """Return the counter behind `global_step`, or None if Lightning keeps it elsewhere."""
    with contextlib.suppress(AttributeError):
        progress = trainer.fit_loop.epoch_loop.automatic_optimization.optim_progress
        return progress.optimizer.step.total
    return None


def step_schedulers_after_short_epoch(trainer: Trainer) -> None:
    """Step the schedulers after an epoch with fewer batches than stated, which Lightning misses."""
    loop = trainer.fit_loop.epoch_loop
    with contextlib.suppress(AttributeError):
        if loop.batch_progress.current.ready and not loop._num_ready_batches_reached():
            loop.batch_progress.is_last_batch = True
            loop.update_lr_schedulers("epoch", update_plateau_schedulers=False)


def acts_within_epochs(callback: Any) -> bool:
    """Return whether a `ModelCheckpoint` or a `Timer` is set to act after a batch."""
    with contextlib.suppress(AttributeError):
        if isinstance(callback, Timer):
            return callback._interval == "step"
        return bool(callback._every_n_train_steps or callback._train_time_interval)
    return True
