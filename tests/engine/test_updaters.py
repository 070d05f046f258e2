"""Whichever eager updater runs, the results are the same bits."""

import lightning
import pytest

from rl_lightning import PPO
from tests.algorithms.running import QUIET, VARIANTS, assert_same_weights, fit, small, variant


class Reports(lightning.Callback):
    def __init__(self):
        self.reports = []

    def on_report(self, trainer, algorithm, metrics):
        self.reports.append(without_times(metrics))


def without_times(metrics):
    return {key: value for key, value in metrics.items() if not key.startswith("time/")}


@pytest.mark.parametrize("name", VARIANTS)
def test_whole_epochs_match_lightnings_own_updates(name):
    watch = fit(watched := variant(name), gradient_clip_val=0.5, keep_batches=True)
    model, seen = variant(name), Reports()
    lightning.Trainer(callbacks=[seen], gradient_clip_val=0.5, **QUIET).fit(model)
    assert (model.trainer.num_training_batches, model.trainer.global_step) == (
        1,
        len(watch.batches),
    )
    assert_same_weights(model, watched)
    assert seen.reports == list(map(without_times, watch.reports))


@pytest.mark.parametrize(
    ("limit", "updates"), [({"max_steps": 3}, 3), ({"limit_train_batches": 1, "max_epochs": 2}, 2)]
)
def test_a_limit_on_batches_counts_updates(limit, updates):
    trainer = lightning.Trainer(**QUIET, **limit)
    trainer.fit(small(PPO))
    assert trainer.global_step == updates
