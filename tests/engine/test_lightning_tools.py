"""Every callback that Lightning ships does its job, or is refused at the start in one line."""

import csv
import inspect
from pathlib import Path

import lightning
import pytest
import torch
from lightning.pytorch import callbacks
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.tuner import Tuner

from rl_lightning import DQN, PPO, InputError, RunError, load_policy
from tests import toys
from tests.algorithms.running import QUIET, assert_same_weights, fit, small, toy

pytestmark = pytest.mark.usefixtures("empty_folder")
both_kinds = pytest.mark.parametrize("algorithm", [PPO, DQN])
SECOND_EPOCHS = {"every": 64, "episodes": 2, "max_episode_steps": 20}
CHECKS = {}


def checks(*classes):
    def register(function):
        CHECKS.update(dict.fromkeys(classes, function))
        return function

    return register


def logged(model, callback, name):
    """The steps and values that reach a CSV logger under the first column with that name in it."""
    logger = CSVLogger(".")
    fit(model, callback, logger=logger, log_every_n_steps=1, enable_checkpointing=True)
    with Path(logger.log_dir, "metrics.csv").open() as file:
        rows = list(csv.DictReader(file))
    column = next(key for key in rows[0] if name in key)
    return [(int(row["step"]), float(row[column])) for row in rows if row[column]]


@checks(callbacks.EarlyStopping)
def early_stopping(cls, algorithm):
    model = small(algorithm, env=toy(toys.Constant), evaluation=SECOND_EPOCHS, total_steps=640)
    watch = fit(model, cls("eval/mean_return", mode="max", patience=2))
    assert watch.curve("eval/mean_return") == [20] * 3
    with pytest.raises(RuntimeError, match="eval/mean_retrun"):
        fit(small(algorithm, evaluation=SECOND_EPOCHS), cls("eval/mean_retrun"))


@checks(callbacks.ModelCheckpoint)
def model_checkpoint(cls, algorithm):
    saver = cls("saved", "{epoch}", monitor="eval/mean_return", mode="max", save_top_k=9)
    fit(small(algorithm, evaluation=SECOND_EPOCHS), saver, enable_checkpointing=True)
    assert sorted(path.stem for path in Path("saved").iterdir()) == ["epoch=1", "epoch=3"]


@checks(callbacks.LearningRateMonitor)
def learning_rate_monitor(cls, algorithm):
    model = small(algorithm, optimizer={"lr": {"kind": "cosine", "start": 0.01}})
    steps, rates = zip(*logged(model, cls("epoch"), "lr-"), strict=True)
    assert steps == (0, 32, 64, 96)
    assert rates == pytest.approx([0.01, 0.00853553, 0.005, 0.00146447], rel=1e-4)


@checks(callbacks.DeviceStatsMonitor)
def device_stats_monitor(cls, algorithm):
    assert max(logged(small(algorithm), cls(cpu_stats=True), "cpu_percent"))[0] == 128


@checks(callbacks.ThroughputMonitor)
def throughput_monitor(cls, algorithm):
    model = small(algorithm)
    points = logged(model, cls(lambda batch: len(batch.actions), window_size=2), "samples")
    assert max(points)[1] > 0
    assert max(points)[0] == 128


@checks(callbacks.LambdaCallback, callbacks.Callback, callbacks.Checkpoint)
def own_hooks(cls, algorithm):
    def note(trainer, model):
        seen.append(float(trainer.callback_metrics["time/elapsed"]))
        model.log("mine", 1.0)

    seen, callback = [], cls()
    callback.on_train_epoch_end = note
    model = small(algorithm)
    assert [step for step, _ in logged(model, callback, "mine")] == [32, 64, 96, 128]
    assert len(set(seen)) == 4
    assert seen[-1] == float(model.trainer.callback_metrics["time/elapsed"])


@checks(callbacks.ModelPruning)
def pruning(cls, algorithm):
    model = small(algorithm, evaluation=SECOND_EPOCHS | {"max_episode_steps": 200})
    watch = fit(model, cls("l1_unstructured", amount=0.3), save_to="last.ckpt")
    weights = load_policy("last.ckpt").network.hidden[0].weight
    assert (weights == 0).any()
    assert torch.equal(weights, model.policy.network.hidden[0].weight)
    (scores,) = lightning.Trainer(**QUIET).test(model, verbose=False)
    assert scores["eval/mean_return"] == watch.curve("eval/mean_return")[-1]


@checks(callbacks.WeightAveraging, callbacks.EMAWeightAveraging)
def weight_averaging(cls, algorithm):
    fit(plain := small(algorithm))
    fit(whole := small(algorithm), cls())
    assert not torch.equal(whole.policy.network.output.weight, plain.policy.network.output.weight)
    fit(small(algorithm), cls(), max_epochs=2, save_to="half.ckpt")
    fit(resumed := small(algorithm), cls(), ckpt_path="half.ckpt")
    assert_same_weights(resumed, whole)


@checks(callbacks.StochasticWeightAveraging)
def stochastic_weight_averaging(cls, algorithm):
    averager = cls(0.05, swa_epoch_start=2, annealing_epochs=1)
    watch = fit(small(algorithm), averager, max_epochs=4)
    assert watch.curve("schedule/learning_rate")[-1] == pytest.approx(0.05)
    assert averager.n_averaged == 3
    with pytest.raises(InputError, match="after 4 epochs"):
        fit(small(algorithm), cls(0.05), max_epochs=100)


@checks(callbacks.GradientAccumulationScheduler)
def accumulation_scheduler(cls, algorithm):
    model = small(algorithm)
    batches = fit(model, cls({0: 3}), keep_batches=True).batches
    assert len(batches) / 3 <= model.trainer.global_step < len(batches) / 2


@checks(callbacks.BaseFinetuning, callbacks.BackboneFinetuning)
def finetuning(cls, algorithm):
    class WithBackbone(algorithm):
        backbone = property(lambda self: self.policy.network.hidden)

    with pytest.raises(InputError, match="backbone"):
        fit(small(algorithm), callbacks.BackboneFinetuning())
    for epoch, moves in ((9, False), (2, True)):
        model = WithBackbone(**small(algorithm).init_args)
        before = model.backbone[0].weight.clone()
        fit(model, callbacks.BackboneFinetuning(epoch))
        assert torch.equal(model.backbone[0].weight, before) != moves


@checks(callbacks.LearningRateFinder, callbacks.BatchSizeFinder)
def finders(cls, algorithm):
    tuner = Tuner(lightning.Trainer(**QUIET))
    find = tuner.lr_find if cls is callbacks.LearningRateFinder else tuner.scale_batch_size
    with pytest.raises(InputError, match=r"\A.*cannot work.*\Z"):
        find(small(algorithm))


@checks(callbacks.Timer)
def timer(cls, algorithm):
    model = small(algorithm, total_steps=10**6)
    fit(model, cls({"milliseconds": 1}, interval="epoch"))
    assert model.env_steps == 32


@checks(callbacks.OnExceptionCheckpoint)
def on_exception_checkpoint(cls, algorithm):
    with pytest.raises(RunError):
        fit(
            small(algorithm, env=toy(toys.Faulty, fault="reward")),
            cls("."),
            enable_checkpointing=True,
        )
    assert load_policy("on_exception.ckpt").act({"position": [0]}, action_mask=[0, 1]) == 1


@checks(callbacks.SpikeDetection)
def spike_detection(cls, algorithm):
    detector = cls(atol=1e9, rtol=1e9)
    fit(small(algorithm), detector)
    assert detector.running_mean.compute().isfinite()


@checks(callbacks.TQDMProgressBar, callbacks.RichProgressBar, callbacks.ProgressBar)
def progress_bar(cls, algorithm):
    model = small(algorithm)
    fit(model, bar := cls(), enable_progress_bar=True)
    assert bar.get_metrics(model.trainer, model)["env_steps"] == "128"


@checks(callbacks.ModelSummary, callbacks.RichModelSummary)
def summary(cls, algorithm):
    shown = []

    class Keeping(cls):
        def summarize(self, table, *args, **kwargs):
            shown.append(str(table))
            cls.summarize(table, *args, **kwargs)

    fit(small(algorithm), Keeping(), enable_model_summary=True)
    assert "policy" in shown[0]


SHIPPED = [each for each in map(vars(callbacks).get, callbacks.__all__) if inspect.isclass(each)]
SHIPPED.remove(callbacks.BasePredictionWriter)  # abstract, and never called in a fit


@both_kinds
@pytest.mark.parametrize("cls", SHIPPED, ids=lambda cls: cls.__name__)
def test_it_does_its_job_or_is_refused(cls, algorithm):
    CHECKS[cls](cls, algorithm)


@both_kinds
@pytest.mark.parametrize("stage", ["validate", "test"])
def test_validate_and_test_score_the_policy(algorithm, stage):
    model = small(algorithm, evaluation=SECOND_EPOCHS)
    score = fit(model, save_to="last.ckpt").curve("eval/mean_return")[-1]
    assert getattr(model.trainer, stage)(model, verbose=False)[0]["eval/mean_return"] == score
    fresh, trainer = small(algorithm, evaluation=SECOND_EPOCHS), lightning.Trainer(**QUIET)
    (scores,) = getattr(trainer, stage)(fresh, ckpt_path="last.ckpt", verbose=False)
    assert scores["eval/mean_return"] == score


def test_a_run_stops_at_a_score():
    evaluation = SECOND_EPOCHS | {"stop_at": 20}
    assert fit(small(PPO, env=toy(toys.Constant), evaluation=evaluation)).steps == [32, 64]
    assert (
        fit(small(PPO, env=toy(toys.Constant, reward=0.9), evaluation=evaluation)).steps[-1] == 128
    )


def test_a_logger_is_found_by_its_class_and_is_left_as_it_was(tmp_path):
    class Look(lightning.Callback):
        def on_train_epoch_end(self, trainer, model):
            self.seen = isinstance(trainer.logger, type(logger)), "log_metrics" in vars(logger)

    logger, model = lightning.pytorch.loggers.CSVLogger(tmp_path), small(PPO)
    fit(model, look := Look(), logger=logger)
    assert look.seen == (True, False)
    assert model.trainer.logger is logger
