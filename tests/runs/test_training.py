import importlib.metadata
import shutil
from pathlib import Path

import lightning
import pytest
import torch

from rl_lightning.config.command_line import load_config, read_config
from rl_lightning.core.errors import InputError
from rl_lightning.runs.tracking.store import open_store
from rl_lightning.runs.training import resolve, train
from tests.fitting import (
    EPOCH,
    FOLDER,
    assert_same_weights,
    curve,
    saved_step,
    steps,
    stored_runs,
    tiny,
)

pytestmark = pytest.mark.usefixtures("folder_with_store")

ALL_STEPS = [64, 128, 192, 256]
LAST = FOLDER / "last.ckpt"


class Crash(lightning.Callback):
    """Fails within the epoch that follows `step`, so that nothing can be saved."""

    def __init__(self, step):
        self.step = step

    def on_before_optimizer_step(self, trainer, algorithm, optimizer):
        if algorithm.env_steps > self.step:
            raise ZeroDivisionError


def test_a_run_is_recorded_and_writes_only_under_mlruns():
    outcome = train(tiny("--trainer.gradient_clip_val=0.5", "--run.tags.a=1", "--run.tags.b=2"))
    (run,) = stored_runs()
    assert (run.info.run_id, run.info.run_name) == (outcome.run_id, "ppo-seed0")
    assert run.info.status == "FINISHED"
    assert open_store().get_experiment(run.info.experiment_id).name == "CartPole-v1"
    expected = {"algorithm": "PPO", "seed": "0", "env.id": "CartPole-v1", "rollout.steps": "32"}
    assert run.data.params.items() >= (expected | {"trainer.gradient_clip_val": "0.5"}).items()
    tags = {
        "a": "1",
        "b": "2",
        "run_folder": FOLDER.as_posix(),
        "version.torch": importlib.metadata.version("torch"),
    }
    assert run.data.tags.items() >= tags.items()
    assert steps(outcome.run_id) == ALL_STEPS
    evaluations = dict(curve(outcome.run_id, "eval/mean_return"))
    assert outcome.score == evaluations[256]
    assert outcome.best_score == run.data.metrics["verdict/best/mean_return"]
    assert (outcome.checkpoint, saved_step(LAST)) == (LAST, 256)
    artifacts = {file.path for file in open_store().list_artifacts(outcome.run_id)}
    assert artifacts >= {"config.yaml", "last.ckpt", "best.ckpt"}
    assert list(Path().iterdir()) == [Path("mlruns")]


def test_the_saved_config_repeats_a_run_with_a_random_seed():
    first = train(tiny("--seed_everything=true"))
    config = read_config(first.folder / "config.yaml")
    assert resolve(config) == config
    assert_same_weights(first.checkpoint, train(config).checkpoint)


@pytest.mark.parametrize("with_config", [True, False])
def test_a_resume_carries_on_the_run_exactly(with_config):
    clipped = "--trainer.gradient_clip_val=0.01"
    train(tiny(clipped, "--trainer.max_epochs=2"))
    options = [f"--ckpt_path={LAST}", "--trainer.max_epochs=null"]
    resumed = train(tiny(clipped, *options) if with_config else load_config(options))
    (run,) = stored_runs()
    assert (resumed.run_id, resumed.folder) == (run.info.run_id, FOLDER)
    whole = train(tiny(clipped))
    assert_same_weights(LAST, whole.checkpoint)
    assert curve(resumed.run_id) == curve(whole.run_id)


def test_a_run_that_ended_in_mid_epoch_extends_exactly():
    longer = ["--model.runtime.epoch_steps=128", "--model.total_steps=512"]
    train(tiny(*longer, "--model.total_steps=192"))
    train(tiny(*longer, f"--ckpt_path={LAST}"))
    assert_same_weights(LAST, train(tiny(*longer)).checkpoint)


@pytest.mark.parametrize("changes", [[], ["--model.total_steps=384"]])
def test_steps_lost_in_a_crash_are_trained_again_but_charted_once(changes):
    with pytest.raises(ZeroDivisionError):
        train(tiny(), callbacks=[Crash(3 * EPOCH)])
    assert (stored_runs()[0].info.status, saved_step(LAST)) == ("FAILED", EPOCH)
    resumed = train(tiny("--ckpt_path=last", *changes))
    assert stored_runs()[0].info.status == "FINISHED"
    whole = train(tiny(*changes))
    assert_same_weights(LAST, whole.checkpoint)
    assert curve(resumed.run_id) == curve(whole.run_id)
    assert resumed.best_score == whole.best_score


def test_changed_settings_are_applied_and_recorded():
    train(tiny())
    changes = ["--model.total_steps=384", "--model.optimizer.lr=0.125", "--trainer.max_epochs=9"]
    outcome = train(load_config([f"--ckpt_path={LAST}", *changes]))
    (run,) = stored_runs()
    assert steps(outcome.run_id) == [*ALL_STEPS, 320, 384]
    assert torch.load(LAST)["optimizer_states"][0]["param_groups"][0]["lr"] == 0.125
    assert run.data.params["total_steps"] == "256"
    recorded = {"total_steps": "384", "optimizer.lr": "0.125", "trainer.max_epochs": "9"}
    assert {key: run.data.tags[f"changed.{key}"] for key in recorded} == recorded
    assert "total_steps: 256 -> 384" in run.data.tags["resumed.at_step_256"]
    assert read_config(FOLDER / "config.yaml")["model"]["init_args"]["total_steps"] == 384


@pytest.mark.parametrize(
    "change", ["model.network.hidden_sizes=[4]", "model.env.id=Acrobot-v1", "seed_everything=1"]
)
def test_a_setting_that_cannot_change_is_refused_by_name(change):
    train(tiny("--trainer.max_epochs=1"))
    before = {file: file.read_bytes() for file in FOLDER.iterdir()}
    with pytest.raises(InputError, match=change.partition("=")[0].removeprefix("model.")):
        train(tiny(f"--ckpt_path={LAST}", f"--{change}"))
    assert {file: file.read_bytes() for file in FOLDER.iterdir()} == before
    assert [run.info.status for run in stored_runs()] == ["FINISHED"]


def test_an_older_checkpoint_starts_a_branch_and_leaves_its_run_alone():
    train(tiny("--trainer.max_epochs=2"))
    shutil.copy(LAST, "old.ckpt")
    trunk = train(tiny("--ckpt_path=old.ckpt"))
    assert trunk.folder == FOLDER
    before = LAST.read_bytes()
    branch = train(tiny("--ckpt_path=old.ckpt", "--model.optimizer.lr=0.1"))
    assert LAST.read_bytes() == before
    assert stored_runs()[1].data.tags["resumed.from_run"] == trunk.run_id
    assert steps(branch.run_id) == steps(trunk.run_id) == ALL_STEPS
    assert curve(branch.run_id)[:2] == curve(trunk.run_id)[:2]


def test_best_branches_even_when_it_is_as_new_as_last():
    first = train(tiny("--model.total_steps=128"))
    assert saved_step(first.best_checkpoint) == 128
    branch = train(tiny(f"--ckpt_path={first.best_checkpoint}"))
    assert (saved_step(LAST), saved_step(branch.checkpoint)) == (128, 256)


def test_a_checkpoint_from_another_machine_never_takes_over_a_namesake(monkeypatch):
    first = train(tiny("--trainer.max_epochs=2"))
    moved = first.checkpoint.resolve()
    shutil.copytree("mlruns", "other/mlruns", ignore=shutil.ignore_patterns("CartPole-v1"))
    monkeypatch.chdir("other")
    open_store().delete_run(first.run_id)
    namesake = train(tiny("--trainer.max_epochs=1"))
    resumed = train(load_config([f"--ckpt_path={moved}", "--trainer.max_epochs=null"]))
    assert (namesake.folder, saved_step(LAST)) == (FOLDER, EPOCH)
    assert resumed.run_id not in (first.run_id, namesake.run_id)
    assert steps(resumed.run_id) == ALL_STEPS


def test_a_run_whose_folder_is_elsewhere_carries_on_in_a_shared_store():
    first = train(tiny("--trainer.max_epochs=2"))
    FOLDER.rename("elsewhere")
    assert train(tiny("--ckpt_path=elsewhere")).run_id == first.run_id
    assert steps(first.run_id) == ALL_STEPS


def test_a_lost_store_is_refilled_from_the_runs_folder():
    first = train(tiny())
    open_store().delete_run(first.run_id)
    again = train(tiny("--ckpt_path=last"))
    assert again.run_id != first.run_id
    assert curve(again.run_id) == curve(first.run_id)


def test_last_finds_the_jobs_own_run():
    def job(*options):
        return train(tiny("--ckpt_path=last", "--trainer.max_epochs=1", *options)).run_id

    jobs = [[], ["--seed_everything=1"], ["--model.gamma=0.5"], ["--run.name=night"]]
    first = [job(*options) for options in jobs]
    assert len(set(first)) == len(jobs)
    assert [job(*options, "--trainer.max_epochs=2") for options in jobs] == first
    assert job("--run.name=night", "--model.optimizer.lr=0.1") == first[-1]
    assert train(load_config(["--ckpt_path=last"])).run_id == first[-1]


def test_a_finished_run_is_not_trained_again():
    first = train(tiny())
    before = LAST.read_bytes()
    again = train(tiny("--ckpt_path=last"))
    assert again == first
    assert (LAST.read_bytes(), steps(first.run_id)) == (before, ALL_STEPS)


def test_a_plain_trainers_checkpoint_resumes():
    import rl_lightning

    lightning.seed_everything(0)
    model = rl_lightning.PPO(**tiny()["model"]["init_args"])
    trainer = lightning.Trainer(max_epochs=2, logger=False, accelerator="cpu")
    trainer.fit(model)
    path = trainer.checkpoint_callback.best_model_path
    resumed = train(load_config([f"--ckpt_path={path}", "--trainer.accelerator=cpu"]))
    assert_same_weights(resumed.checkpoint, train(tiny()).checkpoint)


def test_the_users_callbacks_and_logger_work_beside_ours():
    outcome = train(
        tiny(
            "--trainer.logger={class_path: CSVLogger, init_args: {save_dir: csv}}",
            "--trainer.callbacks+=ModelCheckpoint",
            "--trainer.callbacks+=LearningRateMonitor",
            "--trainer.callbacks.logging_interval=epoch",
            "--trainer.callbacks+=EarlyStopping",
            "--trainer.callbacks.init_args={monitor: time/elapsed, patience: 2}",
        )
    )
    assert saved_step(LAST) == outcome.env_steps == 3 * EPOCH
    assert "loss/total" in next(Path("csv").rglob("metrics.csv")).read_text()
    assert [saved_step(path) for path in FOLDER.glob("checkpoints/*")] == [3 * EPOCH]
    rate = next(key for key in stored_runs()[0].data.metrics if key.startswith("lr-"))
    assert steps(outcome.run_id, rate) == [0, EPOCH, 2 * EPOCH]


def test_a_time_limit_stops_at_an_epochs_end():
    class Slow(lightning.Callback):
        def on_train_batch_start(self, trainer, *arguments):
            for callback in trainer.callbacks:
                if isinstance(callback, lightning.pytorch.callbacks.Timer):
                    callback.load_state_dict({"time_elapsed": {"train": 3600}})

    outcome = train(tiny("--trainer.max_time=00:00:30:00"), callbacks=[Slow()])
    assert (outcome.env_steps, torch.load(LAST)["global_step"]) == (EPOCH, 2)


def test_tracking_and_checkpoints_can_each_be_switched_off():
    untracked = train(tiny("--trainer.logger=false"))
    assert (untracked.run_id, stored_runs(), saved_step(LAST)) == (None, [], 256)
    unsaved = train(tiny("--trainer.enable_checkpointing=false"))
    assert (unsaved.checkpoint, steps(unsaved.run_id)) == (None, ALL_STEPS)
