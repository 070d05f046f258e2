import shutil
from pathlib import Path

import lightning
import pytest

from rl_lightning.analysis import compare, find_runs
from rl_lightning.runs.tracking.store import DATABASE, open_store
from rl_lightning.runs.training import train
from tests.fitting import FOLDER, saved_step, steps, stored_runs, tiny

pytestmark = pytest.mark.usefixtures("folder_with_store")

ALL_STEPS = [64, 128, 192, 256]
RESUME = f"--ckpt_path={FOLDER}/last.ckpt"


def comparison():
    [only] = compare(find_runs(open_store()))
    return only


def seeds_by_label():
    return {group.label: [run.seed for run in group.runs] for group in comparison().groups}


@pytest.mark.parametrize("loss", ["deleted", "lost"])
def test_two_resumes_of_a_finished_run_that_the_store_lacks_make_one(loss, empty_database):
    first = train(tiny())
    if loss == "deleted":
        open_store().delete_run(first.run_id)
    else:
        Path("mlruns/mlflow.db").write_bytes(empty_database)
    resumed = [train(tiny(RESUME)).run_id for _ in range(2)]
    [run] = stored_runs()
    assert resumed == [run.info.run_id] * 2
    assert (run.info.status, steps(run.info.run_id)) == ("FINISHED", ALL_STEPS)


def test_a_run_resumed_without_its_limit_joins_its_seeds():
    train(tiny("--seed_everything=1"))
    train(tiny("--trainer.max_epochs=2"))
    assert seeds_by_label() == {"PPO": ["1"], "PPO trainer.max_epochs=2": ["0"]}
    train(tiny(RESUME))
    assert seeds_by_label() == {"PPO": ["1", "0"]}


def test_a_change_on_resume_keeps_a_run_and_its_branches_apart():
    train(tiny("--seed_everything=1", "--model.gamma=0.9"))
    train(tiny("--trainer.max_epochs=1"))
    train(tiny(RESUME, "--model.gamma=0.9", "--trainer.max_epochs=2"))
    shutil.copy(FOLDER / "last.ckpt", "older.ckpt")
    train(tiny(RESUME, "--model.gamma=0.9"))
    expected = {"PPO gamma=0.9": ["1"], "PPO gamma=0.99 then 0.9 at 64": ["0"]}
    assert seeds_by_label() == expected
    train(tiny("--ckpt_path=older.ckpt", "--model.gamma=0.9", "--run.name=branch"))
    assert seeds_by_label() == expected
    assert "Kept apart, as a resume changed their settings: branch." in comparison().warnings


def test_a_resume_that_trains_nothing_changes_no_setting():
    train(tiny())
    config = (FOLDER / "config.yaml").read_text()
    train(tiny(RESUME, "--model.gamma=0.5"))
    assert comparison().groups[0].settings["gamma"] == "0.99"
    assert (FOLDER / "config.yaml").read_text() == config


def test_a_change_that_was_lost_with_its_process_is_forgotten():
    train(tiny("--trainer.max_epochs=2"))
    before = (FOLDER / "last.ckpt").read_bytes()
    train(tiny(RESUME, "--model.gamma=0.5", "--trainer.max_epochs=3"))
    (FOLDER / "last.ckpt").write_bytes(before)
    train(tiny(RESUME))
    assert comparison().groups[0].settings["gamma"] == "0.99"


def test_a_fine_tuned_run_names_its_parent_and_is_kept_apart():
    parent = train(tiny())
    train(tiny("--seed_everything=1", f"--init_from={parent.checkpoint}"))
    tags = stored_runs()[1].data.tags
    assert (tags["init_from.run_id"], tags["init_from.step"]) == (parent.run_id, "256")
    assert f"(#/runs/{parent.run_id})" in tags["mlflow.note.content"]
    assert sorted(seeds_by_label().values()) == [["0"], ["1"]]


class Obstructs(lightning.Callback):
    """Puts a folder where a file should go, which not even root can write to."""

    def __init__(self, name):
        self.path = FOLDER / name

    def on_fit_start(self, trainer, algorithm):
        self.path.mkdir()


@pytest.mark.parametrize("name", ["metrics.jsonl", "config.yaml"])
def test_a_side_file_that_cannot_be_written_costs_one_warning(name, caplog):
    outcome = train(tiny(), callbacks=[Obstructs(name)])
    assert caplog.text.count("cannot write") == 1
    assert (saved_step(outcome.checkpoint), steps(outcome.run_id)) == (256, ALL_STEPS)


def test_an_artifact_root_that_cannot_be_written_fails_alone(monkeypatch, caplog):
    Path("a file").touch()
    open_store().create_experiment("CartPole-v1", Path("a file").resolve().as_uri())
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{DATABASE.rename('own.db').resolve()}")

    class LogsLater(lightning.Callback):
        def on_train_end(self, trainer, algorithm):
            trainer.logger.log_hyperparams({"later": 1})

    train(tiny(), callbacks=[LogsLater()])
    [run] = stored_runs()
    assert (run.info.status, run.data.params["later"]) == ("FINISHED", "1")
    assert steps(run.info.run_id) == ALL_STEPS
    assert [message[:25] for message in caplog.messages if "cannot" in message] == [
        "cannot upload config.yaml"
    ]


@pytest.mark.parametrize(("change", "runs"), [({"model.optimizer.lr": 1e-5}, 2), ({}, 1)])
def test_a_resume_that_would_log_other_values_for_the_same_steps_branches(change, runs):
    path = train(tiny("--trainer.max_epochs=1")).checkpoint
    early = path.read_bytes()
    train({"ckpt_path": path, "trainer.max_epochs": 3})
    path.write_bytes(early)  # as if the run had failed before it saved again
    run = train({"ckpt_path": path, "trainer.max_epochs": 4} | change)
    assert len(stored_runs()) == runs
    assert steps(run.run_id) == [64, 128, 192, 256]
