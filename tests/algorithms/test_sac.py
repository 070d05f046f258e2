"""SAC's choices, and the critics of `efficient.yaml`."""

import math

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from rl_lightning import DQN, IQL, PPO, SAC, TD3, TQC, InputError, load_config, train
from rl_lightning.functional.losses import project
from tests import toys
from tests.algorithms.running import EFFICIENT, GRU, SEQUENCES, fit, small, toy, trained
from tests.algorithms.test_known_answers import ONE, learn

pytestmark = pytest.mark.usefixtures("folder_with_store")

SUPPORT = torch.linspace(-5, 5, 11)


@given(st.lists(st.floats(-5, 5), min_size=3, max_size=3))
def test_a_projection_keeps_the_total_and_the_mean(returns):
    probabilities, returns = torch.tensor([[0.2, 0.3, 0.5]]), torch.tensor([returns])
    projected = project(probabilities, returns, SUPPORT)
    assert projected.sum().item() == pytest.approx(1, abs=1e-5)
    assert (projected @ SUPPORT).item() == pytest.approx(
        (probabilities * returns).sum().item(), abs=1e-5
    )


@pytest.mark.parametrize("algorithm", [SAC, TD3])
@pytest.mark.parametrize(
    ("ends", "length", "value"), [("truncated", 5, 7e4), ("terminated", 1, 7e3)]
)
def test_atoms_learn_the_known_value_in_any_units(algorithm, ends, length, value):
    env = toy(toys.Constant, reward=7e3, length=length, ends=ends, action_space=toys.LINE)
    model = learn(algorithm, env, network={"atoms": 21, "layer_norm": True, "weight_norm": True})
    q = model.critics.frozen(ONE, model.policy(ONE)[0], None) * model.value_unit
    assert q.flatten().tolist() == pytest.approx([value] * 2, rel=0.03)


@pytest.mark.parametrize("algorithm", [SAC, TD3])
def test_weights_keep_their_length_with_memory_too(algorithm):
    model = trained(algorithm, network=EFFICIENT | GRU, replay=SEQUENCES)
    for network in (model.policy.network, model.critic_memory, *model.critics):
        lengths = network.hidden[0].weight.norm(dim=1)
        torch.testing.assert_close(lengths, torch.ones(16))
    assert isinstance(model.critics[0].hidden[0].norm, torch.nn.BatchNorm1d)
    assert isinstance(model.policy.network.hidden[0].norm, torch.nn.LayerNorm)


class Pays(toys.Constant):
    def __init__(self, action_space, reward):
        super().__init__(length=1, ends="terminated", action_space=action_space)
        self.pays = reward

    def step(self, action):
        self.reward = float(self.pays(action))
        return super().step(action)


def on_bandit(space, reward, algorithm=SAC, **changes):
    replay = {"warmup_steps": 400, "capacity": 5000, "batch_size": 64, "updates": 2}
    optimizer = {"lr": {"start": 0.01}, "critic_lr": {"start": 0.03}}
    env = toy(Pays, action_space=space, reward=reward)
    return learn(algorithm, env, replay=replay, optimizer=optimizer, **changes)


@pytest.mark.parametrize("size", [3, 12])
def test_choices_tend_to_the_softmax_of_their_values(size):
    """Of 12 values, an update tries only 8."""
    values = np.linspace(0, 1, size)
    model = on_bandit(
        spaces.Discrete(size), values.item, temperature=0.5, network={"hidden_sizes": [16]}
    )
    learned = model.policy.network(ONE).outputs.softmax(1).detach()[0]
    np.testing.assert_allclose(learned, torch.tensor(values / 0.5).softmax(0), rtol=0.1)


@pytest.mark.parametrize("algorithm", [SAC, pytest.param(TQC, marks=pytest.mark.slow)])
def test_a_mixed_action_is_learned(algorithm):
    def reward(action):
        return (action[0] == [2, 0]).sum() - (action[1][0] - 0.5) ** 2

    space = spaces.Tuple([spaces.MultiDiscrete([3, 2]), toys.LINE])
    model = on_bandit(space, reward, algorithm, temperature=0.05, network={"hidden_sizes": [32]})
    choices, value = model.policy.act(np.ones(1))
    assert (choices.tolist(), value[0]) == ([2, 0], pytest.approx(0.5, abs=0.2))


def test_the_entropy_target_counts_only_legal_choices():
    model = small(SAC, env=toy(toys.Masked), evaluation={"every": 64, "deterministic": False})
    batch = fit(model, keep_batches=True).batches[0]
    assert model._target_entropy(batch.inputs).item() == pytest.approx(0.2 * math.log(2))


@pytest.mark.parametrize(("limit", "gamma"), [(20, 0.9), (200, 0.975), (5000, 0.99)])
def test_the_discount_follows_the_time_limit(limit, gamma):
    assert small(SAC, gamma="auto", env={"kwargs": {"max_episode_steps": limit}}).gamma == gamma


@pytest.mark.parametrize(
    ("algorithm", "network", "message"),
    [
        (PPO, {"batch_norm": True}, "batch_norm: is for SAC, TD3 and TQC"),
        (DQN, {"atoms": 51}, "atoms: is for SAC and TD3"),
        (TQC, {"atoms": 51}, "atoms: is for SAC and TD3"),
        (SAC, {"weight_norm": True}, "weight_norm: needs layer_norm or batch_norm"),
    ],
)
def test_refusals(algorithm, network, message):
    with pytest.raises(InputError, match=f"network.{message}"):
        small(algorithm, network=network)


def test_iql_refuses_them_too():
    with pytest.raises(InputError, match=r"network\.atoms"):
        IQL(data="steps.npz", total_steps=1, network={"atoms": 51})


@pytest.mark.parametrize(("steps", "has_verdict"), [(600, False), (2_000, True)])
def test_evaluation_keeps_to_its_share(steps, has_verdict):
    words = [f"--model.total_steps={steps}", "--model.env.kwargs={max_episode_steps: 40}"]
    words += [
        "--model.replay={steps: 50, updates: 1, warmup_steps: 100}",
        "--model.evaluation.every=200",
    ]
    outcome = train(load_config(["--config", "efficient.yaml", *words]), quiet=True)
    assert outcome.best_checkpoint.is_file()
    assert 0 < outcome.evaluation_steps <= steps / 5
    assert (outcome.verdict is not None) == has_verdict
