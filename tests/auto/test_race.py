import os
import shlex
import signal
from functools import partial
from pathlib import Path

import pytest
from lightning import Callback

from rl_lightning import InputError, evaluate, load_config, train
from rl_lightning.__main__ import main
from tests.evaluation.markets import Weather
from tests.fitting import assert_same_weights, stored_runs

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
    assert sorted(run.info.status for run in children) == ["FINISHED", "KILLED"]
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
