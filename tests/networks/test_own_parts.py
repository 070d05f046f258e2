"""A head, memory or joint encoder of the user's serves wherever a built-in one does."""

import numpy as np
import pytest
import torch
from torch import nn

from rl_lightning import BC, DQN, PPO, InputError, evaluate, load_config, load_policy, record, train
from rl_lightning.__main__ import main
from rl_lightning.checkpoints.trust import check_trusted
from rl_lightning.conversion.agent import save_weights
from rl_lightning.export.verification import sample_observations
from rl_lightning.runs.plan import make_plan
from tests import toys
from tests.algorithms.running import assert_same_weights, fit, small, toy
from tests.fitting import tiny
from tests.networks.own_parts import (
    OWN,
    PENDULUM,
    Costs,
    Leaky,
    Product,
    SpreadByState,
    named,
    with_own,
)

pytestmark = pytest.mark.usefixtures("empty_folder")


def greedy_actions(policy):
    batch = sample_observations(policy, 16, np.random.default_rng(0))
    memory = torch.ones(16, policy.memory_size) if policy.memory_size else None
    return policy({key: torch.from_numpy(rows) for key, rows in batch.items()}, memory)[0]


@pytest.mark.parametrize("name", OWN)
def test_it_trains_resumes_loads_under_trust_and_is_scored(name, as_another_user):
    fit(whole := with_own(name))
    assert "torch policy" in whole.collection_path
    fit(with_own(name), max_epochs=2, save_to="half.ckpt")
    fit(resumed := with_own(name, seed=1), ckpt_path="half.ckpt", save_to="last.ckpt")
    assert_same_weights(resumed, whole)
    assert load_policy("last.ckpt").has_own_parts
    as_another_user()
    with pytest.raises(InputError, match=r"needs to import tests\.networks\.own_parts.*trust_code"):
        load_policy("last.ckpt")
    loaded = load_policy("last.ckpt", trust_code=True)
    assert type(loaded.head) is type(whole.policy.head)
    assert torch.equal(greedy_actions(loaded), greedy_actions(whole.policy))
    assert evaluate("last.ckpt", episodes=2, trust_code=True) == evaluate(whole, episodes=2)


@pytest.mark.parametrize("name", OWN)
def test_a_child_takes_it_from_its_parent(name, tmp_path):
    old = with_own(name)
    for weight in old.policy.parameters():
        weight.data.normal_(0, 0.3)
    save_weights(old, tmp_path / "parent.ckpt", 1)
    child = make_plan(load_config(["--init_from=parent.ckpt"])).algorithm
    assert torch.equal(greedy_actions(child.policy), greedy_actions(old.policy))


QUICK = ("head", "memory", "joint-encoder", "built-head")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in OWN]
)
def test_it_is_exported(name, tmp_path, capsys, as_another_user):
    save_weights(with_own(name), tmp_path / "own.ckpt", 1)
    as_another_user()
    assert main(["export", "--ckpt_path=own.ckpt"]) == 2
    assert main(["export", "--ckpt_path=own.ckpt", "--trust_code"]) == 0
    assert "Verified" in capsys.readouterr().out


def test_flags_name_it_and_set_its_arguments():
    flags = (
        "--model.network.memory.class_path=tests.networks.own_parts.Leaky",
        "--model.network.memory.rate=0.1",
    )
    last = train(tiny(*flags, "--trainer.logger=false"), quiet=True).checkpoint
    assert load_policy(last, trust_code=True).network.memory.cell.rate == 0.1


def test_the_head_decides_what_is_collected():
    model = with_own("built-head", optimizer={"lr": 1e-9}, replay={"warmup_steps": 0})
    model.schedules["epsilon"] = 0.0
    model.policy.network.output.bias.data = torch.tensor([100.0, 0.0])
    assert all(batch.actions.all() for batch in fit(model, keep_batches=True).batches)


def test_ppo_carries_on_with_the_head_of_a_clone(tmp_path):
    data = record(lambda _: 0.5, "Pendulum-v1", episodes=1, output="logs.npz").source
    clone = BC(data=data, env="Pendulum-v1", total_steps=1, network={"head": SpreadByState})
    save_weights(clone, tmp_path / "clone.ckpt", 1)
    flags = ["--config=ppo.yaml", "--model.env.id=Pendulum-v1", "--init_from=clone.ckpt"]
    child = make_plan(load_config(flags)).algorithm
    assert torch.equal(greedy_actions(child.policy), greedy_actions(clone.policy))


def test_it_acts_in_eval_mode():
    policy = small(PPO, network={"memory": named(Leaky, dropout=0.5)}, env=PENDULUM).policy
    actions = [(policy.reset(), policy.act(np.ones(3)))[1] for _ in range(2)]
    assert policy.training
    np.testing.assert_array_equal(*actions)


def test_a_joint_encoder_gets_each_key_prepared_or_from_its_own_encoder():
    def shapes(**network):
        model = small(PPO, env=toy(toys.Everything), network={"joint_encoder": Product} | network)
        return model.policy.network.encoder[-1].shapes

    assert shapes() == {"image": (3, 6, 6), "position": (2,), "secret": (3,)}
    assert shapes(encoders={"image": "examples.encoder.Silhouettes"})["image"] == (48,)


class Forgetful(nn.Linear):
    state_size = 99

    def forward(self, inputs, state):
        return super().forward(inputs)


@pytest.mark.parametrize(
    ("algorithm", "network", "message"),
    [
        (PPO, {"head": Costs}, "network.head: .*Costs is not a subclass of StochasticHead"),
        (DQN, {"head": "duelling"}, "network.head: should be 'standard', 'simplex' or 'dueling'"),
        (PPO, {"head": named(SpreadByState, gian=1)}, "network.head: init_args .* 'gian'"),
        (PPO, {"memory": "lstn"}, "network.memory: should be 'lstm', 'gru' or 'attention'"),
        (PPO, {"memory": Forgetful}, "network.memory: .* next state, of 99 entries, not 64"),
        (PPO, {"joint_encoder": nn.Identity}, r"Identity should return \[batch, features\]"),
    ],
)
def test_a_part_that_cannot_serve_is_refused_by_name(algorithm, network, message):
    with pytest.raises(InputError, match=message):
        small(algorithm, network=network)


@pytest.mark.parametrize("key", ["head", "memory", "joint_encoder"])
def test_someone_elses_class_in_a_saved_config_needs_trust(key):
    with pytest.raises(InputError, match=r"asks to run this\.Part"):
        check_trusted({"network": {key: "this.Part"}}, "x.ckpt")
