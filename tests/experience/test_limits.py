"""`model.limits`: the multipliers, and what it means to be best within the limits."""

import functools
from pathlib import Path
from types import SimpleNamespace

import lightning
import numpy as np
import pytest
import torch

from rl_lightning import A2C, PPO, SAC, InputError, evaluate, train
from rl_lightning.analysis import compare, find_runs
from rl_lightning.evaluation.score import rank
from rl_lightning.experience.limits import Limits
from rl_lightning.runs.advice import Evidence, History, over_the_limits
from rl_lightning.runs.tracking.store import open_store
from rl_lightning.sweep import Sweep, run_sweep
from tests import toys
from tests.algorithms.running import LIMITED, fit, small, toy, variant

pytestmark = pytest.mark.usefixtures("folder_with_store")

ALWAYS_THE_SAME = np.ones(1, np.float32)
LEARNING = {
    PPO: {
        "total_steps": 24_000,
        "rollout": {"steps": 10, "epochs": 4, "minibatch_size": 40},
        "optimizer": {"lr": {"start": 0.01}},
    },
    A2C: {"total_steps": 60_000, "rollout": {"steps": 5}, "optimizer": {"lr": {"start": 0.01}}},
    SAC: {
        "total_steps": 8_000,
        "temperature": 0.01,
        "entropy_per_entry": -2,
        "tau": 0.1,
        "replay": {"steps": 1, "updates": 3, "batch_size": 64, "capacity": 8_000},
        "optimizer": {"lr": {"start": 0.003}, "critic_lr": {"start": 0.01}},
    },
}


def learned(algorithm, limit, **units):
    network = {"unit_free": True} | ({} if algorithm is SAC else {"initial_std": 0.2})
    env, runtime = toy(toys.Effort, 8, **units), {"epoch_steps": 2_000}
    settings = {"env": env, "gamma": 0.5, "network": network, "runtime": runtime}
    model = small(algorithm, limits={"cost": limit}, **settings, **LEARNING[algorithm])
    multipliers = fit(model).curve("limit/cost/multiplier")
    return model.policy.act(ALWAYS_THE_SAME)[0], multipliers[-1]


SLOW_ONES = [pytest.param(each, marks=pytest.mark.slow) for each in (A2C, SAC)]


@pytest.mark.parametrize("algorithm", [PPO, *SLOW_ONES])
def test_a_limit_is_reached_and_not_passed(algorithm):
    assert learned(algorithm, 1.25)[0] == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize("algorithm", [PPO, *SLOW_ONES])
def test_a_limit_that_never_binds_has_no_multiplier(algorithm):
    action, multiplier = learned(algorithm, 10)
    assert (action, multiplier) == (pytest.approx(1, abs=0.05), 0)


@pytest.mark.parametrize("algorithm", [PPO, SAC])
def test_units_change_nothing(algorithm):
    def after(cost_unit, reward_unit):
        env = toy(toys.Effort, cost_unit=cost_unit, reward_unit=reward_unit)
        model = small(
            algorithm, env=env, limits={"cost": cost_unit / 2}, network={"unit_free": True}
        )
        return [*fit(model).curve("limit/cost/multiplier"), *model.policy.act(ALWAYS_THE_SAME)]

    plain = after(1, 1)
    assert plain[-2] > 0
    assert after(1e6, 1e-3) == pytest.approx(plain, rel=1e-3)


def test_a_limit_that_cannot_be_met_leaves_a_finite_multiplier():
    limits = Limits({"heat": 0.0, "wear": 0.0})
    limits.updates_per_iteration = 100
    for _ in range(500):
        costs = torch.tensor([[1.0, 0.0]] * 4)
        limits.update(torch.ones(4), costs, torch.tensor(1.0), costs.sum(0))
    assert limits.multipliers.tolist() == pytest.approx([100, 0])


def test_costs_are_neither_clipped_nor_part_of_the_return():
    env = toy(toys.Effort, cost_unit=100) | {"reward_clip": 0.5}
    model = small(SAC, env=env, limits={"cost": 1}, evaluation={"every": 128})
    report = fit(model).reports[-1]
    action = model.policy.act(ALWAYS_THE_SAME)[0]
    assert report["eval/mean_return"] == pytest.approx(5 * action, rel=1e-5)
    assert report["eval/cost/cost"] == pytest.approx(500 * action**2, rel=1e-5)
    assert report["eval/limit_excess"] == pytest.approx(500 * action**2 - 1, rel=1e-5)
    assert model.dataset.buffer.rewards[:, 1].max() > 10


def test_within_the_limits_ranks_above_any_score_and_nearer_above_further():
    scored = [(0.5, 9.0), (0.1, 7.0), (-0.9, 1.0), (0.0, 2.0)]
    ranks = [rank({"limit_excess": x, "mean_return": y}, "mean_return") for x, y in scored]
    assert ranks == sorted(ranks)


def config(limit, **more):
    evaluation = {"every": 64, "episodes": 2} | more
    settings = {"env": toy(toys.Effort), "total_steps": 256, "limits": {"cost": limit}}
    settings |= {"rollout": {"steps": 16}, "evaluation": evaluation}
    return {"seed_everything": 0, "model": {"class_path": "PPO", "init_args": settings}}


def test_a_limit_that_was_never_met_is_said_and_stops_nothing():
    outcome = train(config(0.001, stop_at=0.0), quiet=True)
    assert outcome.env_steps == 256
    assert outcome.advice[0].startswith("The limits were never met")
    assert "over its limit of 0.001" in outcome.findings["Limits"]
    assert outcome.verdict == "worse"  # than doing nothing, which keeps to it
    result = evaluate(outcome.best_checkpoint, baselines="constant", trust_code=True)
    assert (result.metrics["limit_excess"] > 0, result.verdict) == (True, "worse")


def test_a_limit_that_was_met_in_training_is_not_called_never_met():
    history = History()
    for step, excess in enumerate([1.0] * 200 + [-0.01] + [1.0] * 200):
        history.add(step, {"eval/limit_excess": excess})
    judgement = SimpleNamespace(best=SimpleNamespace(excess=0.1))
    advice = over_the_limits(Evidence(SimpleNamespace(limits={}), history, judgement))
    assert advice.startswith("The limits are not met on fresh episodes")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["grid", "search"])
def test_a_sweep_and_compare_prefer_a_lower_score_within_the_limits(kind, monkeypatch):
    if kind == "search":  # unseeded, one search in eight draws the same choice four times
        samplers = pytest.importorskip("optuna").samplers
        monkeypatch.setattr(samplers, "TPESampler", functools.partial(samplers.TPESampler, seed=0))
    given, key = config(1.0), "model.network.initial_action"
    given["model"]["init_args"]["env"]["factory"] = "tests.toys.Effort"
    space = {kind: {key: [[0.9], [0.2]]}, "trials": 4, "prune": False}
    summary = run_sweep(Sweep(config=given, seeds=1, episodes=2, rescore=0, **space))
    assert (list(summary.best[key]), summary.limit_excess < 0) == ([0.2], True)
    first, last = compare(find_runs(open_store()))[0].groups
    assert first.limit_excess < 0 < last.limit_excess
    assert first.returns.mean() < last.returns.mean()


def test_a_run_without_evaluations_says_so_too():
    assert "limit on cost is not met" in train(config(0.001, every=None), quiet=True).advice[0]


@pytest.mark.parametrize(
    ("algorithm", "settings", "message"),
    [
        (PPO, {"limits": {"cots": 1}}, "limits.cots: Effort reported no cots .* did you mean cost"),
        (PPO, {"evaluation": {"limits": {"heat": 1}}}, "evaluation.limits.heat"),
        (PPO, {"limits": {"a;b": 1}}, "limits: .* name a metric"),
        (SAC, {"limits": {"cost": 1}, "data": {"source": "x.npz"}}, "data: cannot be combined"),
    ],
)
def test_refusals(algorithm, settings, message):
    with pytest.raises(InputError, match=message):
        fit(small(algorithm, env=toy(toys.Effort), **settings))


def test_a_cost_that_is_reported_only_at_times_is_found():
    class Late(toys.Effort):
        def step(self, action):
            *step, info = super().step(action)
            return *step, info if self.time == 4 else {}

    assert fit(small(PPO, env=toy(Late), limits={"cost": 1})).curve("rollout/cost/cost")[-1] > 0


def test_under_limits_sac_ends_greedy_and_with_a_slow_actor():
    model = small(SAC, env=toy(toys.Effort), limits={"cost": 0.5}, total_steps=512)
    last = fit(model).reports[-1]
    assert last["schedule/actor_learning_rate"] < last["schedule/learning_rate"] / 10
    assert model.dataset.collector.noise_scale == 0
    assert last["loss/cost"] > 0


def test_a_sac_run_of_format_2_resumes_with_its_optimizer_and_gains_cost_critics():
    path = Path(__file__).with_name("format-2-sac-limits.ckpt")
    (saved,) = torch.load(path)["optimizer_states"][0]["state"].values()

    class Moments(lightning.Callback):
        def on_train_start(self, trainer, algorithm):
            state = trainer.optimizers[0].state_dict()["state"]
            self.loaded = torch.cat([each["exp_avg"] for each in state.values()])

    model = variant("sac-limits")
    watch = fit(model, moments := Moments(), ckpt_path=path)
    before, added = moments.loaded.tensor_split([len(saved["exp_avg"])])
    assert torch.equal(before, saved["exp_avg"])
    assert len(added)
    assert not added.any()
    assert watch.steps == [96, 128]
    assert watch.curve("loss/cost")


def test_random_actions_stay_uniform_while_the_noise_fades():
    model = small(
        SAC, **LIMITED, total_steps=1_000, replay={"capacity": 2_000, "warmup_steps": 1_000}
    )
    fit(model)
    assert model.dataset.collector.noise_scale == 0
    assert model.dataset.buffer.actions[800:1_000].std() == pytest.approx(3**-0.5, rel=0.15)
