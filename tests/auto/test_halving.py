import math
import os
import shlex
import signal
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from lightning import Callback

from rl_lightning import InputError, evaluate, load_config, train
from rl_lightning.__main__ import main
from rl_lightning.auto import portfolio
from rl_lightning.core.errors import RunError
from tests.auto.test_portfolio import Motor
from tests.evaluation.markets import Weather
from tests.fitting import assert_same_weights, saved, stored_runs
from tests.toys import Constant

pytestmark = pytest.mark.usefixtures("folder_with_store")

BUDGET = 42_000
QUICK = "--model.network.hidden_sizes=[8]", "--model.rollout.epochs=1"  # which leaves only PPO


def auto(*options):
    words = ["--config=auto.yaml", f"--model.total_steps={BUDGET}", "--trainer.accelerator=cpu"]
    return load_config([*words, *options])


class Interrupt(Callback):
    def __init__(self, reports):
        self.left = reports

    def on_report(self, trainer, algorithm, metrics):
        self.left -= 1
        if not self.left:
            os.kill(os.getpid(), signal.SIGINT)


def test_a_race_is_one_run_that_resumes_and_whose_config_trains_the_same_policy(capsys):
    whole = train(auto(*QUICK), quiet=True)
    parent, *children = stored_runs()
    assert (parent.info.run_id, parent.data.tags["verdict"]) == (whole.run_id, "better")
    assert {run.data.tags["mlflow.parentRunId"] for run in children} == {whole.run_id}
    marks = sorted((run.info.run_name.partition(":")[0], run.info.status) for run in children)
    assert marks == [("best", "FINISHED"), ("pruned", "FINISHED")]
    assert "Chose" in parent.data.tags["mlflow.note.content"]
    assert 0.9 * BUDGET < whole.env_steps <= BUDGET
    assert capsys.readouterr().out == ""

    plain = train(load_config([f"--config={whole.folder}/config.yaml"]), quiet=True)
    assert_same_weights(plain.checkpoint, whole.checkpoint)
    assert_same_weights(plain.best_checkpoint, whole.best_checkpoint)

    for reports in (3, 20):  # in the round, and in the winner's own time
        stopped = train(auto(*QUICK), callbacks=[Interrupt(reports)], quiet=True)
        assert (stopped.stopped_by, stopped.folder.name) == (signal.SIGINT, "auto-seed0-2")
    assert main(shlex.split(stopped.findings["Resume"].partition("lightning ")[2])) == 0
    output = capsys.readouterr().out
    assert "(done before)" in output
    assert "dqn is left out" in output
    assert f"Finished at step {whole.env_steps:,}" in output
    assert_same_weights(stopped.folder / "best.ckpt", whole.best_checkpoint)


class Counted(Weather):
    steps = 0

    def step(self, action):
        Counted.steps += 1
        return super().step(action)


def test_a_small_gain_under_outside_noise_is_learned_within_the_budget():
    Counted.steps = 0
    env = partial(Counted, "python", cost=1.0, best=0.4)
    config = auto("--model.total_steps=20000", "--model.network.hidden_sizes=[8]")
    outcome = train(config | {"model.env": env}, quiet=True)
    assert "paired" in outcome.findings["Chose"]
    assert Counted.steps - outcome.evaluation_steps <= 20_000
    result = evaluate(outcome.best_checkpoint, env, 5, baselines=[lambda x: 0.4])
    assert next(iter(result.baselines.values())).difference > -0.05


def test_a_policy_that_loses_to_the_rule_says_so():
    rule = "--model.evaluation.baselines=examples.controllers.balance"
    outcome = train(auto(*QUICK, rule, "--model.total_steps=600"), quiet=True)
    assert (outcome.verdict, bool(outcome.advice)) == ("worse", True)
    assert 450 < outcome.env_steps <= 600


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--model.gama=0.9", "did you mean .*gamma"),
        ("--model.env.id=CartPol-v1", "CartPol"),
        ("--trainer.devices=2", "auto.yaml trains each run on one device"),
        ("--trainer.logger=false", "auto.yaml needs the trainer's logger"),
        ("--trainer.max_epochs=2", "differs between auto.yaml's candidates"),
        ("--init_from=x.ckpt", "init_from: cannot be combined with auto.yaml"),
        ("--ckpt_path=x.ckpt", "resumes with --ckpt_path last"),
    ],
)
def test_what_cannot_work_is_refused_before_any_run(option, message):
    with pytest.raises(InputError, match=message):
        train(auto(option), quiet=True)
    assert (stored_runs(), list(Path("mlruns").glob("*/*/"))) == ([], [])


def test_a_sweep_refuses_it_by_name(capsys):
    assert main(["sweep", "--config=auto.yaml"]) == 2
    assert "auto is for fit alone" in capsys.readouterr().err


def test_check_offers_it(capsys):
    env = "--model.env.factory=tests.toys.Masked", "--model.env.kwargs={convention: method}"
    assert main(["check", *env, "--model.total_steps=300", "--output=ppo-config.yaml"]) == 0
    offered = shlex.split(capsys.readouterr().out.rpartition("rl-lightning ")[2])
    assert (
        main(["check", *env, "--model.total_steps=300", "--output=a.yaml", "--algorithm=auto"]) == 0
    )
    for command in (offered, ["fit", "--config=a.yaml"]):
        assert main(command) == 0
        assert "Chose" in capsys.readouterr().out


def small(*options):
    return auto(*QUICK, "--model.total_steps=600", "--model.evaluation.baselines=[]", *options)


def test_a_larger_budget_extends_the_winner():
    first = train(small(), quiet=True)
    for _ in range(2):
        more = train(small("--model.total_steps=1500", "--ckpt_path=last"), quiet=True)
        assert (more.run_id, more.checkpoint) == (first.run_id, first.checkpoint)
        assert 1300 < more.env_steps <= more.total_steps + 128 == 1628
    assert "bit for bit" not in more.findings["Config"]


def test_a_long_name_gets_a_folder_each_time_and_resumes_there():
    first, second = (train(small(f"--run.name={'x' * 250}"), quiet=True) for _ in range(2))
    assert first.folder != second.folder
    again = load_config([f"--config={second.folder}/auto.yaml", "--ckpt_path=last"])
    assert train(again, quiet=True).run_id == second.run_id


def test_an_candidates_config_trains_a_run_of_its_own():
    config = load_config([f"--config={train(small(), quiet=True).checkpoint.parent}/config.yaml"])
    tags = stored_runs()[1].data.tags
    as_written_before = {key: tags[key] for key in ("sweep.key", "mlflow.parentRunId")}
    for each in (config, config | {"run.tags": as_written_before}):
        train(each, quiet=True)
        assert stored_runs()[-1].data.tags.keys().isdisjoint(as_written_before)


class Fragile(Constant):
    steps_left = math.inf

    def step(self, action):
        Fragile.steps_left -= 1
        if Fragile.steps_left < 0:
            raise BrokenPipeError
        return super().step(action)


@pytest.mark.parametrize("steps", [12, 300], ids=["probe", "rounds"])
def test_a_failure_has_its_cause_and_a_command_that_resumes(steps, monkeypatch):
    monkeypatch.setattr(Fragile, "steps_left", steps)
    with pytest.raises(BrokenPipeError):
        train(small("--model.env.id=null", f"--model.env.factory={__name__}.Fragile"), quiet=True)
    parent = stored_runs()[0]
    note = parent.data.tags["mlflow.note.content"]
    assert (parent.info.status, "BrokenPipeError" in note) == ("FAILED", True)
    assert "in step" in Path(parent.data.tags["run_folder"], "traceback.txt").read_text()
    Fragile.steps_left = math.inf
    assert main(shlex.split(note.rpartition("lightning ")[2])) == 0
    assert [run.info.status for run in stored_runs()] == ["FINISHED"] * 2


@pytest.mark.slow
def test_max_share_bounds_the_whole_race():
    outcome = train(auto(*QUICK, "--model.evaluation.max_share=0.1"), quiet=True)
    assert "Rounds" in outcome.findings
    assert 0 < outcome.evaluation_steps <= 0.1 * BUDGET


@pytest.mark.slow
def test_max_time_bounds_the_whole_race(monkeypatch):
    """On a clock that only the environment's steps move."""
    clock = SimpleNamespace(monotonic=lambda: Counted.steps / 1000, time_ns=time.time_ns)
    for module in ("auto.halving", "sweep.worker"):
        monkeypatch.setattr(f"rl_lightning.{module}.time", clock)
    Counted.steps = 0
    config = auto(*QUICK, "--model.total_steps=1e6", "--trainer.max_time={seconds: 100}")
    outcome = train(config | {"model.env": partial(Counted, "python")}, quiet=True)
    assert 50_000 < outcome.env_steps < 110_000
    assert "in equal time" in outcome.findings["Rounds"]


@pytest.mark.slow
def test_it_does_not_win_by_failing_early():
    config = auto("--model.total_steps=30000") | {"model.env": Motor}
    assert evaluate(train(config, quiet=True).best_checkpoint, Motor, 20).mean_length == 100


def test_a_race_keeps_its_settings_when_a_packaged_config_changes(monkeypatch):
    first = train(small(), quiet=True)
    read = portfolio.read_config
    monkeypatch.setattr(portfolio, "read_config", lambda x: read(x) | {"model.clip_range": 0.33})
    monkeypatch.setattr("rl_lightning.sweep.parent_run._defaults", lambda: "others")
    more = train(small("--model.total_steps=1500", "--ckpt_path=last"), quiet=True)
    assert (more.run_id, saved(more.checkpoint)["hyper_parameters"]["clip_range"]) == (
        first.run_id,
        0.2,
    )


def test_a_store_that_fails_ends_it_with_the_cause_and_how_to_resume(monkeypatch, caplog):
    from mlflow.exceptions import MlflowException

    full = Mock(side_effect=MlflowException("database or disk is full"))
    monkeypatch.setattr("rl_lightning.sweep.parent_run.ParentRun.log_result", full)
    with pytest.raises(RunError, match=r"cannot use the MLflow store .*disk is full"):
        train(small(), quiet=True)
    assert "auto.yaml --ckpt_path last" in caplog.text
