"""BC and IQL: known answers, and the engine's promises with and without an env."""

import math
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from examples.cue_recall import CueRecall
from rl_lightning import BC, IQL, InputError, evaluate, load_policy, record
from rl_lightning.envs.config import EnvConfig
from rl_lightning.functional.losses import advantage_weights, expectile_loss
from tests import toys
from tests.algorithms.offline_runs import MEMORY, VARIANTS, record_mixed, small, variant
from tests.algorithms.running import assert_same_weights, fit
from tests.experience.logged.tables import saved, table

QUICK = {"lr": {"start": 2e-2, "end": 0.0}}


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    return record_mixed(tmp_path_factory.mktemp("data") / "mixed.npz")


def learned(algorithm, source, updates, **changes):
    data = {"batch_size": 64, "held_out": 0.0} | changes.pop("data", {})
    runtime = {"epoch_steps": updates // 4}
    model = small(
        algorithm,
        source,
        total_steps=updates,
        data=data,
        runtime=runtime,
        optimizer=QUICK,
        **changes,
    )
    return model, fit(model)


def one_step_episodes(folder, actions, rewards, terminated=True):
    same, flags = np.ones((len(actions), 1)), np.full(len(actions), terminated)
    arrays = {"observations": same, "next_observations": same, "actions": actions}
    return saved(
        folder, arrays | {"rewards": rewards, "terminations": flags, "truncations": ~flags}
    )


def test_the_expectile_of_0_and_1_is_tau_and_weights_are_capped():
    value = torch.tensor(0.9, requires_grad=True)
    expectile_loss(value, torch.tensor([0.0, 1.0]), 0.9).backward()
    assert abs(value.grad) < 1e-6
    weights = advantage_weights(torch.tensor([-1.0, 0.0, 1e4]), 2.0)
    assert weights.tolist() == pytest.approx([math.exp(-2), 1, 100])


def test_iql_values_rewards_of_0_and_1_at_the_expectile(tmp_path):
    actions = np.arange(100) % 2
    _, watch = learned(
        IQL, one_step_episodes(tmp_path, actions, actions), 200, expectile=0.9, tau=0.2
    )
    assert watch.curve("value/mean_v")[-1] == pytest.approx(0.9, abs=0.02)


@pytest.mark.slow
def test_iql_takes_the_better_action_though_it_is_rare(tmp_path):
    rare = (np.arange(100) < 20).astype(int)
    model, _ = learned(IQL, one_step_episodes(tmp_path, rare, rare), 100, tau=0.2)
    clone, _ = learned(BC, one_step_episodes(tmp_path, rare, rare), 40)
    assert (model.policy.act([1.0]), clone.policy.act([1.0])) == (1, 0)


@pytest.mark.parametrize(("terminated", "value"), [(True, 7), (False, 14)])
@pytest.mark.slow
def test_iql_bootstraps_at_a_time_limit_but_not_at_termination(tmp_path, terminated, value):
    source = one_step_episodes(tmp_path, np.arange(10) % 2, np.full(10, 7.0), terminated)
    _, watch = learned(IQL, source, 160, gamma=0.5, tau=0.5)
    assert watch.curve("value/mean_q")[-1] == pytest.approx(value, rel=0.03)


@pytest.mark.slow
def test_bc_learns_each_part_of_a_mixed_action_in_its_own_range(tmp_path):
    x = np.random.default_rng(0).uniform(100, 101, (400, 1))
    arrays = {"observations": x, "actions.gear": 2 * (x > 100.5), "actions.force": 50 * x - 4000}
    model, watch = learned(BC, saved(tmp_path, arrays), 200, data={"held_out": 0.1})
    for value, gear in [(100.2, 0), (100.8, 2)]:
        action = model.policy.act([value])
        assert action["gear"] == gear
        assert action["force"] == pytest.approx(50 * value - 4000, abs=1.5)
    assert watch.curve("loss/held_out")[-1] == pytest.approx(
        watch.curve("loss/cloning")[-1], abs=0.3
    )


def test_a_masked_choice_costs_the_clone_nothing(tmp_path):
    actions = np.arange(40) % 3
    arrays = {"observations": np.ones(40), "actions": actions, "action_masks": np.eye(4)[actions]}
    model = small(BC, saved(tmp_path, arrays))
    assert fit(model).curve("loss/held_out") == [0] * 4
    assert model.policy.act([1.0], action_mask=[0, 0, 0, 1]) == 3


class Remembers:
    def reset(self):
        self.cue = None

    def __call__(self, observation):
        self.cue = observation if self.cue is None else self.cue
        return self.cue


@pytest.mark.slow
def test_bc_remembers_a_cue_from_before_the_sequence_began(tmp_path):
    source = record(Remembers(), CueRecall, episodes=60, output=tmp_path / "cues.npz").source
    network = {"memory": "gru", "memory_size": 16}
    model, watch = learned(BC, source, 120, network=network, data={"held_out": 0.1})
    assert evaluate(model, CueRecall, episodes=20).mean_return == 1
    assert watch.curve("loss/held_out")[-1] < 0.1


@pytest.mark.parametrize("network", [{}, MEMORY])
def test_held_out_episodes_are_never_trained_on(tmp_path, network):
    network = network | {"normalize_observations": False}
    model = small(BC, saved(tmp_path, table()), data={"held_out": 0.25}, network=network)
    trained = {
        int(x)
        for batch in fit(model, keep_batches=True).batches
        for x in batch.inputs["observation"][:, 0]
    }
    held_out = [batch.inputs["observation"][:, 0] for batch, _ in model.dataset.held_out()]
    assert set(torch.cat(held_out).tolist()) == set(range(8)) - trained
    assert len(trained) == 6


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if "memory" in n else pytest.mark.slow) for n in VARIANTS]
)
def test_a_resumed_run_is_the_unbroken_one(tmp_path, mixed, name):
    whole, resumed = variant(name, mixed), variant(name, mixed, seed=99)
    watch = fit(whole, keep_batches=True)
    fit(variant(name, mixed), max_epochs=2, save_to=tmp_path / "half.ckpt")
    fit(resumed, ckpt_path=tmp_path / "half.ckpt")
    assert_same_weights(whole, resumed)
    assert watch.steps == [8, 16, 24, 32]
    assert len(watch.batches) == 32
    assert len(watch.curve("eval/mean_return")) == 2 * name.endswith("env")
    assert load_policy(tmp_path / "half.ckpt").masked


def test_an_env_changes_nothing_that_is_learned_and_can_score_a_policy_trained_without(tmp_path):
    source = record(lambda x: x[2] > 0, "CartPole-v1", episodes=2, output=tmp_path / "a.npz").source
    without, evaluated = small(BC, source), small(BC, source, env="CartPole-v1")
    fit(without, save_to=tmp_path / "bc.ckpt")
    watch = fit(evaluated)
    assert_same_weights(without, evaluated)
    assert watch.curve("eval/mean_return")[-1] > 8
    assert evaluate(tmp_path / "bc.ckpt", "CartPole-v1").mean_return > 8
    assert without.env.name == "a"


def test_a_resume_follows_moved_data_but_refuses_other_data(tmp_path):
    fit(small(BC, saved(tmp_path, table())), max_epochs=1, save_to=tmp_path / "bc.ckpt")
    moved = small(BC, saved(tmp_path, table(), "moved.npz"))
    assert fit(moved, ckpt_path=tmp_path / "bc.ckpt").steps == [16, 24, 32]
    with pytest.raises(InputError, match=r"data\.source: holds other data"):
        fit(small(BC, saved(tmp_path, table(length=4))), ckpt_path=tmp_path / "bc.ckpt")


@pytest.mark.parametrize(
    ("algorithm", "changes", "message"),
    [
        (IQL, {"network": MEMORY}, "network.memory"),
        (IQL, {"expectile": 1}, "expectile"),
        (BC, {"network": MEMORY, "data": {"sequence_length": 3}}, "data.sequence_length"),
        (BC, {"optimizer": {"critic_lr": 0.1}}, "optimizer.critic_lr"),
        (BC, {"evaluation": {"stop_at": 1}}, "evaluation.stop_at: needs an env"),
        (BC, {"data": {"batch_size": 10**13}}, "data.batch_size: needs"),
        (BC, {"env": "CartPole-v1"}, r"observations: shape \(2,\) instead of \(4,\)"),
        (
            BC,
            {"env": {"factory": toys.Constant, "schedules": {"a": {"start": 1}}}},
            "env.schedules",
        ),
    ],
)
def test_what_cannot_work_is_refused_by_name(tmp_path, algorithm, changes, message):
    with pytest.raises(InputError, match=message):
        small(algorithm, saved(tmp_path, table()), **changes)


def test_memory_needs_episodes(tmp_path):
    source = saved(tmp_path, {name: table()[name] for name in ("observations", "actions")})
    with pytest.raises(InputError, match=r"network\.memory: needs whole episodes"):
        small(BC, source, network=MEMORY)


@pytest.mark.slow
def test_two_ranks_draw_their_own_batches_agree_and_resume_exactly(tmp_path):
    record_mixed(tmp_path / "mixed.npz")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [*torchrun, *loopback, "-m", "tests.algorithms.offline_runs", tmp_path]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True, timeout=500)
    ranks = [torch.load(tmp_path / f"rank{rank}.pt") for rank in range(2)]
    for name in VARIANTS:
        first, second = (rank[name] for rank in ranks)
        for weights in (second["whole"], first["resumed"], second["resumed"]):
            torch.testing.assert_close(weights, first["whole"], rtol=0, atol=0, msg=name)
        assert first["steps"] == second["steps"] == [8, 16, 24, 32], name
        assert not torch.equal(first["seen"], second["seen"]), name


def test_a_clone_made_without_an_env_is_scored_on_one(tmp_path):
    route = {0: 1, 4: 1, 8: 2, 9: 1, 13: 2, 14: 2}  # never in the last state, and never upwards
    np.savez(
        path := tmp_path / "lake.npz", observations=[*route] * 20, actions=[*route.values()] * 20
    )
    model = BC(data={"source": str(path)}, total_steps=200, optimizer={"lr": 3e-3})
    fit(model, save_to=tmp_path / "clone.ckpt")
    lake = EnvConfig(id="FrozenLake-v1", kwargs={"is_slippery": False})
    assert evaluate(tmp_path / "clone.ckpt", env=lake).mean_return == 1


@pytest.mark.parametrize("order", [1, -1])
def test_masks_count_whichever_source_has_them(order, tmp_path, caplog):
    steps = {"observations": np.zeros((8, 2)), "actions": np.arange(8) % 2}
    np.savez(tmp_path / "plain.npz", **steps)
    np.savez(tmp_path / "masked.npz", **steps, action_masks=np.ones((8, 3), bool))
    sources = [str(tmp_path / name) for name in ("plain.npz", "masked.npz")][::order]
    fit(model := BC(data={"source": sources}, total_steps=1))
    assert (model.policy.masked, model.policy.actions.sizes) == (True, (3,))
    assert "has no action_masks" in caplog.text
