"""If one of these fails, Lightning has changed a part that lightning_internals.py relies on."""

import lightning
from lightning.pytorch.callbacks import ModelCheckpoint, Timer

from rl_lightning import PPO
from rl_lightning.engine import lightning_internals as internals
from tests.algorithms.running import QUIET, fit, small


def test_global_step_reads_the_update_counter():
    trainer = lightning.Trainer(**QUIET)
    internals.update_counter(trainer).completed += 7
    assert trainer.global_step == 7


def test_limits_on_epochs_can_be_lifted():
    trainer = lightning.Trainer(min_epochs=3, min_steps=4, **QUIET)
    internals.lift_default_epoch_limit(trainer)
    internals.drop_minimum_duration(trainer)
    assert (trainer.max_epochs, trainer.min_epochs, trainer.min_steps) == (-1, None, None)


def test_the_logging_step_counts_batches():
    model = small(PPO)
    batches = fit(model, keep_batches=True).batches
    assert model.trainer.fit_loop.epoch_loop._batches_that_stepped == len(batches)
    assert internals.logging_step(model.trainer) == len(batches)


def test_the_launcher_is_recognised():
    for strategy, spawns in (("ddp_spawn", True), ("ddp", False)):
        trainer = lightning.Trainer(strategy=strategy, devices=2, **QUIET)
        assert internals.starts_ranks_by_multiprocessing(trainer) == spawns


def test_callbacks_say_whether_they_act_within_epochs():
    idle = ModelCheckpoint(), Timer(interval="epoch")
    busy = ModelCheckpoint(every_n_train_steps=5), Timer(interval="step")
    assert list(map(internals.acts_within_epochs, (*idle, *busy))) == [False, False, True, True]
