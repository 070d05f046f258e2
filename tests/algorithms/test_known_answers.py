"""Tasks whose values are known, for every algorithm that they apply to."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

from rl_lightning import A2C, DQN, PPO, PQN, QRDQN, SAC, TD3, TQC
from tests import toys
from tests.algorithms.running import ALGORITHMS, action_space, fit, merged, small, toy

ONE = {"observation": torch.ones(1, 1)}


def learn(algorithm, env, **changes):
    settings = {
        "env": env,
        "gamma": 0.9,
        "total_steps": 2400,
        "network": {"hidden_sizes": [8], "activation": "tanh", "normalize_observations": False},
        "optimizer": {"lr": {"start": 0.1}},
        "runtime": {"epoch_steps": 800},
    }
    settings |= {
        PPO: {"rollout": {"minibatch_size": None}},
        A2C: {"total_steps": 4800},
        DQN: {"tau": 1.0, "target_every": 8, "replay": {"updates": 1}},
        SAC: {
            "tau": 1.0,
            "temperature": 1e-4,
            "learn_temperature": False,
            "replay": {"updates": 1},
        },
        TD3: {"tau": 1.0, "actor_every": 1, "replay": {"updates": 1}},
        PQN: {"rollout": {"minibatch_size": None}},
    }[{QRDQN: DQN, TQC: SAC}.get(algorithm, algorithm)]
    model = small(algorithm, **merged(settings, changes))
    model.watch = fit(model)
    return model


@torch.no_grad()
def values(model, inputs=ONE):
    if isinstance(model, DQN | PQN):
        return model.policy.head.values(model.policy.network(inputs).outputs).flatten().tolist()
    if isinstance(model, SAC | TD3):
        return model.critics(inputs, model.policy(inputs)[0]).flatten(1).mean(1).tolist()
    return model.critic.unnormalize(model.critic(inputs, None)[0]).flatten().tolist()


def approx(value, model):
    return pytest.approx([value] * len(values(model)), rel=0.03)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_time_limit_bootstraps(algorithm):
    model = learn(algorithm, toy(toys.Constant, length=5, action_space=action_space(algorithm)))
    assert values(model) == approx(10, model)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_termination_keeps_its_reward_and_does_not_bootstrap(algorithm):
    env = toy(
        toys.Constant, reward=7, length=1, ends="terminated", action_space=action_space(algorithm)
    )
    model = learn(algorithm, env, total_steps=1200)
    assert values(model) == approx(7, model)


class Gamble(toys.Constant):
    def step(self, action):
        self.reward = 10.0 * self.np_random.integers(2)
        return super().step(action)


@pytest.mark.parametrize("algorithm", [QRDQN, pytest.param(TQC, marks=pytest.mark.slow)])
def test_quantiles_are_those_of_the_return(algorithm):
    env = toy(Gamble, length=1, ends="terminated", action_space=action_space(algorithm))
    model = learn(
        algorithm, env, network={"quantiles": 4}, replay={"batch_size": 64, "capacity": 5000}
    )
    if algorithm is QRDQN:
        outputs = model.policy.network(ONE).outputs
        quantiles = model.policy.head.quantiles_of(outputs, torch.zeros(1, 1).long())[0]
    else:
        quantiles = model.critics(ONE, torch.zeros(1, 1))[0, 0]
    # The Huber loss draws each towards the middle: by τ / (1 − τ) from below.
    assert quantiles.tolist() == pytest.approx([1 / 7, 0.6, 9.4, 10 - 1 / 7], abs=0.3)


@pytest.mark.parametrize("trace", [0.0, 0.5, 1.0])
def test_q_lambda_matches_its_recursion_over_legal_actions(trace):
    class OnlyFirstLater(toys.Counter):
        def action_masks(self):
            return [True, self.time == 0]

    rollout = {"steps": 8, "epochs": 1, "minibatch_size": None, "gae_lambda": trace}
    env = toy(OnlyFirstLater, num_envs=1, ends="terminated", length=5)
    model = small(PQN, env=env, gamma=0.5, total_steps=8, rollout=rollout)
    with torch.no_grad():
        model.policy.network.output.weight.zero_()
        model.policy.network.output.bias.copy_(torch.tensor([4.0, 100.0]))
    returns = [4.0]
    for step in reversed(range(8)):
        returns.insert(0, 1 + 0.5 * (step != 4) * ((1 - trace) * 4 + trace * returns[0]))
    assert fit(model, keep_batches=True).batches[0].targets[:, 0].tolist() == pytest.approx(
        returns[:-1], abs=1e-4
    )


@pytest.mark.parametrize("algorithm", [PPO, A2C])
@pytest.mark.parametrize("normalize_returns", [False, True])
def test_each_stream_has_its_own_discount(algorithm, normalize_returns):
    streams = {"a": {"index": 0}, "b": {"index": 1, "gamma": 0.5}}
    env = toy(toys.Constant, reward=np.array([1.0, -2.0]))
    model = learn(algorithm, env, streams=streams, rollout={"normalize_returns": normalize_returns})
    assert values(model) == pytest.approx([10, -4], rel=0.03)
    assert model.watch.curve("stream/b/reward")[-1] == -2


def test_a_stream_that_termination_does_not_end_runs_on():
    env = toy(toys.Constant, length=1, ends="terminated")
    model = learn(PPO, env, streams={"ends": {}, "goes_on": {"episodic": False}})
    assert values(model) == pytest.approx([1, 10], rel=0.03)


class Allocate(toys.Constant):
    def __init__(self):
        super().__init__(length=1, ends="terminated", action_space=spaces.Box(0, 1, (3,)))

    def step(self, action):
        assert action.sum() == pytest.approx(1, abs=1e-5)
        self.reward = -float(np.square(action - [0.2, 0.3, 0.5]).sum())
        return super().step(action)


@pytest.mark.parametrize("algorithm", [PPO, A2C])
def test_a_simplex_action_is_learned(algorithm):
    model = learn(
        algorithm,
        toy(Allocate, num_envs=8),
        total_steps=9600,
        network={"head": "simplex", "initial_std": 0.3},
        optimizer={"lr": {"start": 0.02}},
        rollout={"normalize_advantages": True},
    )
    assert model.policy.act(np.ones(1)) == pytest.approx([0.2, 0.3, 0.5], abs=0.03)


class Aim(toys.Constant):
    """The best action is 3, within lopsided bounds."""

    def __init__(self):
        super().__init__(length=1, ends="terminated", action_space=spaces.Box(1, 9, (1,)))

    def step(self, action):
        self.reward = -float((action[0] - 3) ** 2) / 16
        return super().step(action)


@pytest.mark.parametrize("algorithm", [PPO, A2C, SAC, TD3])
def test_a_bounded_action_is_learned(algorithm):
    # A wide Gaussian's best mean is not 3, as the lower bound clips its worst samples.
    changes = {"optimizer": {"lr": {"start": 0.01}}, "network": {"initial_std": 0.3}}
    if algorithm in (SAC, TD3):
        changes = {"replay": {"warmup_steps": 400, "capacity": 5000, "batch_size": 64}}
        changes["total_steps"] = 4800
        changes["optimizer"] = {"lr": {"start": 0.003}, "critic_lr": {"start": 0.05}}
    model = learn(algorithm, toy(Aim), **changes)
    assert model.policy.act(np.ones(1)) == pytest.approx([3], abs=0.4)


@pytest.mark.parametrize("algorithm", [PPO, A2C, DQN, QRDQN, PQN])
@pytest.mark.parametrize("convention", ["info", "observation", "method"])
def test_no_illegal_action_is_ever_taken(algorithm, convention):
    """The environment raises on one, in training and in evaluation."""
    evaluation = {"every": 64, "deterministic": convention == "info"}
    model = small(algorithm, env=toy(toys.Masked, convention=convention), evaluation=evaluation)
    watch = fit(model, keep_batches=True)
    assert watch.batches
    assert model.env_info.mask_source == convention
    assert [field.key for field in model.policy.fields] == ["position"]
    for batch in watch.batches:
        legal = batch.inputs["action_mask"]
        assert legal.sum(1).eq(2).all()
        assert legal.gather(1, batch.actions.long()).all()
    if algorithm in (PPO, A2C):
        assert max(watch.curve("policy/entropy")) <= np.log(2) + 1e-6
    assert model.policy.act({"position": np.ones(1)}, action_mask=[0, 1, 0, 0]) == 1


@pytest.mark.parametrize("double", [False, True])
def test_q_targets_count_legal_actions_only(double):
    class OnlyFirstLater(toys.Counter):
        """Action 1 pays 5, but is legal only at the start."""

        def action_masks(self):
            return [True, self.time == 0]

        def step(self, action):
            self.reward = 5.0 * action
            return super().step(action)

    model = small(DQN, env=toy(OnlyFirstLater, ends="terminated"), double=double, huber_delta=None)
    batch = next(b for b in fit(model, keep_batches=True).batches if b.discounts.any())
    with torch.no_grad():
        for network, bias in ((model.policy.network, [0.0, 9.0]), (model.target, [2.0, 100.0])):
            network.output.weight.zero_()
            network.output.bias.copy_(torch.tensor(bias))
    errors = 9 * batch.actions[:, 0] - (batch.rewards + batch.discounts * 2)
    assert model.loss(batch)[0].item() == pytest.approx(errors.square().mean().item())
