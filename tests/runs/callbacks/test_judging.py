import numpy as np
import pytest
import torch
from lightning import Callback

from rl_lightning import InputError, evaluate, load_policy
from rl_lightning.__main__ import main
from rl_lightning.runs.tracking.store import open_store
from rl_lightning.runs.training import train
from tests import toys
from tests.evaluation.markets import Weather
from tests.fitting import FOLDER, TINY, assert_same_weights, saved_step, stored_runs, tiny

pytestmark = pytest.mark.usefixtures("folder_with_store")

UNTRACKED = "--trainer.logger=false"


def on(factory, **kwargs):
    name = f"{factory.__module__}.{factory.__name__}"
    return "--model.env.id=null", f"--model.env.factory={name}", f"--model.env.kwargs={kwargs}"


def test_a_policy_that_loses_to_a_rule_is_called_worse_everywhere(capsys):
    assert main(["fit", *TINY, "--model.evaluation.baselines=[examples.controllers.balance]"]) == 0
    assert "worse than examples.controllers.balance" in capsys.readouterr().out
    [run] = stored_runs()
    assert run.data.tags["verdict"] == "worse"
    assert "worse than" in run.data.tags["mlflow.note.content"]
    assert "try " in run.data.tags["mlflow.note.content"].lower()
    assert run.data.metrics["verdict/baseline/examples.controllers.balance/mean_return"] == 500


def test_the_verdict_changes_no_weight():
    judged, plain = (
        train(tiny(UNTRACKED, *words)) for words in ([], ["--model.evaluation.baselines=[]"])
    )
    assert (list(judged.baselines), plain.verdict) == (["random", "constant"], None)
    assert_same_weights(judged.checkpoint, plain.checkpoint)


@pytest.mark.parametrize("draws", ["own", "python"])
def test_no_policy_is_better_where_reward_ignores_the_action(draws):
    outcome = train(tiny(UNTRACKED, *on(Weather, draws=draws)))
    assert outcome.verdict == "unclear"
    assert [margin.difference for margin in outcome.baselines.values()] == [0, 0]


class Machine(toys.Constant):
    actions = []  # noqa: RUF012

    def __init__(self):
        super().__init__(length=4, action_space=toys.LINE)

    def step(self, action):
        self.actions.append(float(action[0]))
        return super().step(action)


def test_all_steps_are_counted_and_a_machine_is_never_moved_at_random():
    alone = "--model.env.max_open=1", "--model.env.num_envs=1"
    Machine.actions.clear()
    outcome = train(tiny(UNTRACKED, *on(Machine), *alone))
    assert (outcome.verdict, outcome.baselines) == (None, {})
    assert 0 <= len(Machine.actions) - outcome.env_steps - outcome.evaluation_steps <= 2  # a probe
    greedy = load_policy(outcome.checkpoint).act(np.ones(1, np.float32))
    assert Machine.actions[-8:] == pytest.approx([greedy[0]] * 8, abs=0.05)
    asked = train(tiny(UNTRACKED, *on(Machine), *alone, "--model.evaluation.baselines=random"))
    assert list(asked.baselines) == ["random"]


class Gamble(toys.Constant):
    """Action 1 wins a little in most episodes, those of evaluation too, and is ruin in the rest."""

    def __init__(self):
        super().__init__(length=1)

    def reset(self, *, seed=None, options=None):
        self.is_ruin = seed is not None and seed % 7 == 0 and seed > 2**30 + 1
        return super().reset(seed=seed)

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, action * (-100.0 if self.is_ruin else 1.0), *rest


class Script(Callback):
    """Makes the policy take one action until the first evaluation, and the other from there on."""

    def __init__(self, first):
        self.first = first

    def on_train_epoch_start(self, trainer, algorithm):
        action = self.first if algorithm.env_steps < 128 else 1 - self.first
        algorithm.policy.network.output.bias.data.copy_(50 * torch.eye(2)[action])


def test_a_lucky_best_gives_way_to_a_last_policy_that_is_better():
    outcome = train(tiny(*on(Gamble)), callbacks=[Script(first=1)])
    history = open_store().get_metric_history(outcome.run_id, "eval/mean_return")
    assert [metric.value for metric in history] == [1, 0]
    assert (outcome.best_score, outcome.interval) == (0, (0, 0))
    assert saved_step(outcome.best_checkpoint) == 256
    assert evaluate(outcome.best_checkpoint, episodes=10).mean_return == 0


def test_a_true_best_stays_and_the_fall_is_told():
    outcome = train(tiny(UNTRACKED, *on(toys.Masked)), callbacks=[Fall()])
    assert saved_step(outcome.best_checkpoint) == 128
    assert outcome.interval.low < outcome.best_score < outcome.interval.high
    assert "Last" in outcome.findings


class Fall(Callback):
    def on_train_epoch_start(self, trainer, algorithm):
        slope = 50 if algorithm.env_steps < 128 else -50
        algorithm.policy.network.output.bias.data.copy_(slope * torch.arange(4))


def test_a_resumed_run_has_the_verdict_and_the_advice_of_a_whole_one():
    whole = train(tiny("--run.name=whole"))
    train(tiny("--trainer.max_epochs=2"))
    resumed = train(tiny(f"--ckpt_path={FOLDER}/last.ckpt"))
    assert (resumed.findings, resumed.advice) == (whole.findings, whole.advice)
    assert resumed.evaluation_steps > whole.evaluation_steps


def test_a_bad_baseline_is_refused_before_training():
    with pytest.raises(InputError, match=r"evaluation\.baselines.*outside the action space"):
        train(tiny("--model.evaluation.baselines=[tests.evaluation.markets.half]"))
    with pytest.raises(InputError, match="should list random, constant"):
        train(tiny("--model.evaluation.baselines=[randon]"))


class Fragile(Weather):
    def step(self, action):
        assert self.time < 3 or action[0] != 0, "stalled"
        return super().step(action + 1e-9)


def test_a_baseline_that_cannot_be_played_is_not_counted_as_beaten():
    class Nudge(Callback):
        def on_fit_start(self, trainer, algorithm):
            algorithm.policy.network.output.bias.data.fill_(0.01)

    outcome = train(tiny(UNTRACKED, *on(Fragile, cost=1, noise=0)), callbacks=[Nudge()])
    assert "constant raised AssertionError" in outcome.findings["Baselines"]
    assert (outcome.verdict, outcome.baselines["random"].verdict) == ("unclear", "better")


class Crash(Callback):
    def on_report(self, trainer, algorithm, metrics):
        if algorithm.env_steps == 128:
            raise ZeroDivisionError("my <b>bug</b>")


def test_a_failed_run_says_why_and_how_to_go_on():
    with pytest.raises(ZeroDivisionError):
        train(tiny(), callbacks=[Crash()])
    [run] = stored_runs()
    description = run.data.tags["mlflow.note.content"]
    assert "at step 128" in description
    assert "\n    ZeroDivisionError: my <b>bug</b>" in description
    assert "traceback.txt" in [file.path for file in open_store().list_artifacts(run.info.run_id)]
    assert main(description.rpartition("rl_lightning ")[2].split()) == 0
    [run] = stored_runs()
    assert "Failed" not in run.data.tags["mlflow.note.content"]
