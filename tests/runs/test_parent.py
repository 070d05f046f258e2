"""`init_from`, and the weights that it copies."""

import logging
from pathlib import Path

import lightning
import numpy as np
import pytest
import torch
from gymnasium import spaces

import rl_lightning
from rl_lightning import A2C, DQN, PPO, SAC, TD3, InputError, load_config, train
from rl_lightning.checkpoints.format import read_checkpoint
from rl_lightning.checkpoints.transfer import take_weights
from rl_lightning.conversion.agent import save_weights
from rl_lightning.networks.freezing import targets_in
from rl_lightning.runs.plan import make_plan
from tests import toys
from tests.algorithms.running import QUIET, fit, small, toy
from tests.envs.multi_agent.toy_games import Named
from tests.fitting import assert_same_weights, saved, stored_runs, tiny

pytestmark = pytest.mark.usefixtures("empty_folder")

UNTRACKED = "--trainer.logger=false"


@torch.no_grad()
def parent(algorithm, **changes):
    """Saved as parent.ckpt, with weights and statistics unlike those of a new network."""
    model = small(algorithm, seed=1, **changes)
    for weight in model.parameters():
        weight.normal_(0, 0.3)
    for moments in model.policy.normalizer.moments:
        moments.update(np.random.default_rng(0).normal(1, 2, (50, *moments.mean.shape)))
    save_weights(model, Path("parent.ckpt"), 1000)
    return model


def plan(*options):
    return make_plan(load_config([*options, "--init_from=parent.ckpt"]))


def actions(model, size):
    return model.policy.act_batch(np.random.default_rng(0).normal(0, 2, (64, size)))


def test_a_packaged_config_takes_the_parents_network_critics_and_temperature():
    old, new = parent(SAC), plan("--config=sac.yaml", "--model.env.kwargs.g=15")
    model = new.algorithm
    np.testing.assert_array_equal(actions(model, 3), actions(old, 3))
    for critics in (model.critics, model.target_critics):
        torch.testing.assert_close(critics.state_dict(), old.critics.state_dict())
    assert model.log_temperature == old.log_temperature
    assert (model.env_steps, model.warms_up_with_policy) == (0, True)
    assert new.notes.facts == [
        "Starting from parent.ckpt, SAC at step 1,000",
        "  Took: observation normaliser, hidden layers, output layer, critics, temperature",
        "  Left: optimizer, replay, step count",
    ]


@pytest.mark.parametrize(
    ("algorithm", "network", "config"),
    [
        (DQN, {"head": "dueling"}, "ppo.yaml"),
        (A2C, {}, "dqn.yaml"),
        (DQN, {"head": "dueling"}, "qrdqn.yaml"),
        (rl_lightning.QRDQN, {}, "dqn.yaml"),
        (TD3, {}, "sac.yaml"),
    ],
)
def test_another_algorithm_starts_with_the_same_greedy_actions(algorithm, network, config):
    old, size = parent(algorithm, network=network), 3 if algorithm is TD3 else 4
    assert len(np.unique(actions(old, size))) > 1
    np.testing.assert_allclose(
        actions(plan(f"--config={config}").algorithm, size), actions(old, size), atol=1e-5
    )


def test_actions_and_their_spread_keep_their_values_under_other_bounds():
    def env(high):
        return toy(toys.Spaces, action_space=spaces.Box(-50, high, (2,)))

    old = parent(PPO, env=env(60), network={"initial_std": 0.5})
    new = small(A2C, env=env(100))
    transfer = take_weights(new, read_checkpoint("parent.ckpt"), "parent.ckpt")
    assert "bounds differ" in transfer.warnings[0]
    inside = actions(old, 1) < 60
    np.testing.assert_allclose(actions(new, 1)[inside], actions(old, 1)[inside], atol=1e-3)
    torch.testing.assert_close(
        75 * new.policy.head.log_std().exp(), 55 * old.policy.head.log_std().exp()
    )


def test_a_new_initial_std_is_not_overridden_and_the_normaliser_follows_the_parent():
    parent(PPO, env={"id": "Pendulum-v1"})
    new = plan("--model.network={initial_std: 0.2, normalize_observations: false}")
    assert new.algorithm.policy.head.log_std().exp().item() == pytest.approx(0.2)
    assert "standard deviation" in new.notes.facts[2]
    assert "normalize_observations is True, not False" in new.notes.warnings[0]


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--model.env.id=Acrobot-v1", r"reads observation as vector \(4,\).* has vector \(6,\)"),
        ("--model.network.hidden_sizes=[5]", r"hidden_sizes is \[16\] there and \[5\] here"),
        ("--freeze=encoder", "no weights in its encoder"),
        ("--freeze=encodr", "did you mean encoder"),
    ],
)
def test_what_does_not_fit_is_refused(option, message):
    parent(PPO)
    with pytest.raises(InputError, match=message):
        plan(option)


def test_other_actions_and_a_freeze_without_a_parent_are_refused():
    parent(PPO, env=toy(toys.Spaces))
    with pytest.raises(InputError, match=r"action as one value from 0 to 1, but .* from 0 to 2"):
        plan("--model.env.kwargs.action_space=py:Discrete(3)")
    with pytest.raises(InputError, match="freeze: needs init_from"):
        make_plan(tiny("--freeze=hidden"))


def test_a_frozen_encoder_stays_still_under_new_layers(caplog):
    old = parent(PPO, env=toy(toys.Everything))
    options = ["--init_from=parent.ckpt", "--freeze=encoder", "--model.network.hidden_sizes=[4]"]
    with caplog.at_level(logging.WARNING):
        outcome = train(load_config([*options, UNTRACKED, "--model.total_steps=32"]))
    assert "does not act as its parent did" in caplog.text
    encoder = rl_lightning.load_policy(outcome.checkpoint).network.encoder
    torch.testing.assert_close(encoder.state_dict(), old.policy.network.encoder.state_dict())


def test_a_fine_tuning_run_resumes_exactly_even_once_its_parent_is_gone():
    old = parent(DQN, replay={"warmup_steps": 48})
    job = load_config(
        ["--init_from=parent.ckpt", "--freeze=hidden", UNTRACKED, "--model.epsilon=0"]
    )
    whole = train(job | {"run.name": "whole"}).checkpoint
    first = train(job | {"trainer.max_epochs": 1, "ckpt_path": "last"}).checkpoint
    model = DQN.load_from_checkpoint(first)
    lightning.Trainer(**QUIET).fit(model, ckpt_path=first)
    torch.testing.assert_close(model.state_dict(), saved(whole)["state_dict"], rtol=0, atol=0)
    Path("parent.ckpt").unlink()
    assert train(job | {"trainer.max_epochs": 2, "ckpt_path": "last"}).checkpoint == first
    assert_same_weights(train({"ckpt_path": first, "trainer.max_epochs": None}).checkpoint, whole)
    new = model.policy.network
    torch.testing.assert_close(new.hidden.state_dict(), old.policy.network.hidden.state_dict())
    assert not new.output.weight.equal(old.policy.network.output.weight)
    with pytest.raises(InputError, match="freeze: cannot change on resume"):
        train({"ckpt_path": first, "freeze": None})


def test_the_new_run_is_linked_to_its_parent(folder_with_store):
    first = train(tiny("--model.total_steps=64", "--run.name=first"))
    second = train({"init_from": first.folder, "model.gamma": 0.5})
    run = stored_runs()[1]
    assert (run.info.run_id, run.info.run_name) == (second.run_id, "ppo-seed0")
    assert run.data.tags["init_from.run_id"] == first.run_id
    assert run.data.params["init_from"] == str(first.folder)


@pytest.mark.parametrize("algorithm", [SAC, TD3])
def test_each_target_equals_its_own_source_though_layers_began_alike(algorithm):
    parent(
        algorithm,
        network={"layer_norm": True, "hidden_sizes": [8, 8], "memory": "gru"},
        replay={"batch_size": 16},
    )
    child = plan().algorithm
    pairs = {"target_critics": child.critics, "target_memory": child.critic_memory}
    pairs |= {"target_actor": child.policy.network} if algorithm is TD3 else {}
    assert targets_in(child) == pairs
    for name, source in pairs.items():
        torch.testing.assert_close(getattr(child, name).state_dict(), source.state_dict())


def test_each_target_equals_its_source_where_layer_norms_start_alike():
    parent(SAC, network={"layer_norm": "critic", "hidden_sizes": [8, 8]})
    model = plan().algorithm
    torch.testing.assert_close(model.target_critics.state_dict(), model.critics.state_dict())


def test_an_agent_keeps_its_behaviour_among_other_agents():
    env = toy(Named, names=["a", "b"]) | {"agents": {"identity": True}}
    old, new = parent(PPO, env=env), plan("--model.env.kwargs.names=[b, c]").algorithm
    (was,), (now,) = ([f for f in x.policy.fields if f.agents] for x in (old, new))
    assert now.identify("b") == was.identify("b") == 1
    assert now.identify("c") == 0


def test_iqls_critics_are_rescaled_to_the_units_of_the_rewards():
    source = rl_lightning.record(
        lambda _: [0.0], "Pendulum-v1", episodes=1, output="log.npz"
    ).source
    old = rl_lightning.IQL(
        data={"source": source}, env="Pendulum-v1", total_steps=1, evaluation={"every": None}
    )
    fit(old, save_to="parent.ckpt")
    new = plan("--config=sac.yaml").algorithm
    inputs, pushes = {"observation": torch.randn(4, 3)}, torch.rand(4, 1)
    assert old.value_unit > 2
    values = torch.stack([critic(inputs, actions=pushes).outputs[:, 0] for critic in old.critics])
    torch.testing.assert_close(
        new.critics(inputs, pushes) * new.value_unit, values * old.value_unit
    )


class Pretrained(torch.nn.Linear):
    def __init__(self, shape):
        super().__init__(shape[0], 4)


def test_an_encoder_of_ones_own_is_frozen_without_a_parent():
    config = tiny(UNTRACKED, f"--model.network.encoder={__name__}.Pretrained", "--freeze=encoder")
    before = make_plan(config).algorithm.state_dict()
    train(config | {"trainer.max_epochs": 1})
    after = saved(train(config | {"ckpt_path": "last"}).checkpoint)["state_dict"]
    moved = {key for key in before if not before[key].equal(after[key])}
    assert "policy.network.output.weight" in moved
    assert not any(key.startswith("policy.network.encoder") for key in moved)
