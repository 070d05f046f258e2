import lightning
import numpy as np
import pytest
import torch

from rl_lightning import A2C, PPO
from rl_lightning.networks.network import Context
from tests import toys
from tests.algorithms.running import fit, small, toy

FROZEN = {"lr": {"kind": "constant", "start": 0.0}}


@pytest.mark.parametrize("memory", ["lstm", "gru"])
@pytest.mark.parametrize("shared", [False, True])
def test_a_time_limit_bootstraps_with_the_memory_from_before_the_reset(memory, shared):
    """Episodes of three steps span rollouts of eight, and every one must look the same."""
    network = {"memory": memory, "shared": shared, "normalize_observations": False}
    model = small(
        A2C, env=toy(toys.Counter), network=network, optimizer=FROZEN, rollout={"gae_lambda": 0}
    )
    batches = fit(model, keep_batches=True).batches
    episode = {"observation": torch.arange(4.0)[:, None]}
    context = Context(torch.zeros(1, model.policy.memory_size), torch.zeros(4, 1, dtype=torch.bool))
    with torch.no_grad():
        values, _ = model.critic(episode, model.policy.network(episode, context).features, context)
        for batch in batches:
            times = batch.inputs["observation"][:, 0].long()
            torch.testing.assert_close(batch.values, values[times])
            torch.testing.assert_close(model.predict(batch).values, values[times])
            torch.testing.assert_close(batch.targets, 1 + 0.99 * values[times + 1])


def test_the_advantage_is_the_weighted_sum_of_the_streams():
    streams = {"a": {"index": 0, "weight": 2}, "b": {"index": 1, "weight": -0.5, "gamma": 0.5}}
    batch = fit(
        small(A2C, env=toy(toys.Constant, reward=[1, -2]), streams=streams), keep_batches=True
    ).batches[-1]
    expected = (batch.targets - batch.values) @ torch.tensor([2, -0.5])
    torch.testing.assert_close(batch.advantages, expected)


def test_scaling_divides_by_the_spread_and_keeps_each_sign():
    streams = small(A2C, gamma=0, rollout={"scale_rewards": True}).streams
    rewards = torch.tensor([100.0, 300, 500, -100]).reshape(4, 1, 1)
    scaled = streams.scale(rewards, rewards.isnan(), streams.gammas, torch.zeros(1, 1), None)
    np.testing.assert_allclose(scaled, rewards / rewards.std(correction=0), rtol=1e-6)


def test_scaling_keeps_large_rewards_apart():
    streams = small(A2C, gamma=0, rollout={"scale_rewards": True}).streams
    rewards = torch.tensor([100.0, 101]).reshape(2, 1, 1)
    low, high = (
        streams.scale(rewards, rewards.isnan(), streams.gammas, torch.zeros(1, 1), None)
        .ravel()
        .tolist()
    )
    assert high / low == pytest.approx(1.01)


def test_the_normaliser_counts_each_observation_once():
    class Count(lightning.Callback):
        def on_report(self, trainer, model, metrics):
            assert model.policy.normalizer.moments[0].count == model.env_steps

    model = small(A2C, env=toy(toys.Counter, length=4))
    fit(model, Count())
    assert model.policy.normalizer.moments[0].mean.item() == pytest.approx(1.5)


class Weighing(A2C):
    """Each update lowers the second stream's weight by the rate."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.streams.weights = torch.nn.Parameter(self.streams.weights)

    def loss(self, batch):
        loss, metrics = super().loss(batch)
        return loss + self.streams.weights[1], metrics


def test_a_learned_weight_joins_the_next_advantages_and_is_saved(tmp_path):
    def model():
        streams = {"a": {"index": 0, "weight": 0.1}, "b": {"index": 1}}
        settings = {"streams": streams, "optimizer": {"name": "SGD", "lr": 0.125}}
        return Weighing(**small(A2C, env=toy(toys.Constant, reward=[1, -2]), **settings).init_args)

    batches = fit(model(), keep_batches=True, max_epochs=2, save_to=tmp_path / "half.ckpt").batches
    batches += fit(model(), keep_batches=True, ckpt_path=tmp_path / "half.ckpt").batches
    assert len(batches) == 8
    for update, batch in enumerate(batches):
        weights = torch.tensor([0.1, 1 - 0.125 * update])
        torch.testing.assert_close(
            batch.advantages, batch.stream_advantages @ weights, atol=1e-4, rtol=1e-4
        )


class PaysMoreAtFirst(toys.Counter):
    steps = 0

    def step(self, action):
        self.steps += 1
        self.reward = 2.0 if self.steps == 1 else 1.0
        return super().step(action)


class Costly(toys.Counter):
    def __init__(self):
        super().__init__()
        self.reward = -1.0


def moves_the_policy(env, algorithm=PPO, **options):
    """For each of eight rollouts of 8 steps. The discount falls below 0.01 at the 17th step."""
    model = small(algorithm, env=env, gamma=0.75)
    batches = fit(model, keep_batches=True, **options).batches
    updates_per_rollout = 4 if algorithm is PPO else 1
    return [bool(batch.advantages.any()) for batch in batches[::updates_per_rollout]]


def test_advantages_end_once_the_highest_reward_has_been_paid_for_a_whole_horizon():
    assert moves_the_policy(toy(toys.Counter)) == [True] * 2 + [False] * 6


class FailsOnce(toys.Counter):
    steps = 0

    def step(self, action):
        self.steps += 1
        observation, reward, _, truncated, info = super().step(action)
        return observation, reward, self.steps == 28, truncated, info


def test_one_termination_brings_them_back_for_a_whole_horizon():
    assert moves_the_policy(toy(FailsOnce)) == [True, True, False, True, True, True, False, False]


@pytest.mark.parametrize(
    "env",
    [
        toy(toys.Counter, ends="terminated"),
        toy(PaysMoreAtFirst),
        toy(Costly),
    ],
    ids=["an episode terminates", "a higher reward was seen", "every step costs"],
)
def test_any_other_rollout_keeps_its_advantages(env):
    assert all(moves_the_policy(env))


def test_a_single_step_on_each_rollout_keeps_its_advantages():
    assert moves_the_policy(toy(toys.Counter), A2C) == [True] * 8


def test_a_resume_remembers_the_highest_reward(tmp_path, monkeypatch):
    first_half = small(PPO, env=toy(PaysMoreAtFirst), gamma=0.75)
    fit(first_half, save_to=tmp_path / "half.ckpt", max_epochs=2)
    monkeypatch.setattr(PaysMoreAtFirst, "steps", 1)  # no new copy pays it again
    assert moves_the_policy(toy(PaysMoreAtFirst), ckpt_path=tmp_path / "half.ckpt") == [True] * 4
