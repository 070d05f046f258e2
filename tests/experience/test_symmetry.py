"""`model.symmetry`: what the function is given, what is learned from, and what is refused."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

from rl_lightning import DQN, PPO, SAC, TD3, InputError, evaluate
from rl_lightning.checkpoints.trust import check_trusted
from tests import toys
from tests.algorithms.running import GRU, SEQUENCES, fit, small, toy


class OneSided(gymnasium.Env):
    """It only shows positive values, and pays for an action on their side of 10."""

    observation_space = spaces.Box(-2, 2, (1,))
    action_space = spaces.Box(8, 12, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return np.float32([1]), {}

    def step(self, action):
        self.time += 1
        return np.float32([1 + self.time / 8]), float(action[0] - 10), False, self.time == 3, {}


def around_ten(observations, actions):
    observations *= -1  # in place, which must not reach what is stored
    return observations, 20 - actions


RAW = {"normalize_observations": False}


def test_ppo_learns_from_each_sample_and_its_mirror_image_with_the_first_ones_probability():
    rollout = {"minibatch_size": None, "epochs": 1}
    model = small(PPO, env=toy(OneSided), symmetry=around_ten, network=RAW, rollout=rollout)
    batch = fit(model, keep_batches=True).batches[-1]
    seen, actions, log_probs = (
        each.reshape(8, 2, 2)
        for each in (batch.inputs["observation"], batch.actions, batch.log_probs)
    )
    assert (seen[:, 0] > 0).all()
    assert torch.equal(seen[:, 1], -seen[:, 0])
    assert actions.abs().max() > 1  # unclipped
    torch.testing.assert_close(actions[:, 1], -actions[:, 0])
    assert torch.equal(log_probs[:, 1], log_probs[:, 0])
    assert model.env_steps == 128


def test_a_mirrored_time_limit_bootstraps_from_the_mirrored_last_observation():
    model = small(PPO, env=toy(OneSided), symmetry=around_ten)
    fit(model)
    model.dataset.collector.rank_envs.batch()
    rollout = model._symmetry.beside(model.dataset.collector.collect(6))
    assert rollout.ended.flatten()[rollout.final_rows].all()
    assert len(set(rollout.final_rows.tolist())) == rollout.ended.sum() == 8
    signs = torch.where(rollout.final_rows % 4 < 2, 1, -1)
    assert torch.equal(rollout.final_observations["observation"][:, 0], signs * 1.375)


@pytest.mark.parametrize("memory", [{}, GRU], ids=["plain", "gru"])
def test_half_of_a_replayed_batch_is_mirrored_as_a_whole(memory):
    network = RAW | memory
    model = small(SAC, env=toy(OneSided), symmetry=around_ten, network=network, replay=SEQUENCES)
    batches = fit(model, keep_batches=True).batches
    signs = torch.cat([batch.inputs["observation"][:, 0].sign() for batch in batches])
    assert 0.3 < (signs < 0).float().mean() < 0.7
    for batch in batches:
        sign = batch.inputs["observation"][:, 0].sign()
        assert torch.equal(batch.next_inputs["observation"][:, 0].sign(), sign)
        torch.testing.assert_close(batch.rewards, 2 * sign * batch.actions[:, 0])
    assert (model.dataset.buffer.frames["observation"] >= 0).all()


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [(PPO, {"total_steps": 1_000}), (TD3, {"total_steps": 600, "gamma": 0.5})],
)
def test_the_side_that_was_never_seen_is_learned(algorithm, settings):
    model = small(
        algorithm, env=toy(OneSided), symmetry=around_ten, optimizer={"lr": 0.01}, **settings
    )
    fit(model)
    assert model.policy.act(np.float32([-1]))[0] < 9 < 11 < model.policy.act(np.float32([1]))[0]


def test_choices_are_mirrored_as_whole_numbers():
    def cart_pole(observations, actions):
        assert actions.dtype == torch.int64
        return -observations, 1 - actions

    model = small(DQN, symmetry=cart_pole)
    fit(model)
    assert model.policy.normalizer.moments[0].mean.abs().max() < 1e-6
    assert evaluate(model, episodes=1).mean_return > 0


def test_the_previous_action_is_mirrored_too():
    env = toy(OneSided) | {"max_action_change": 1.0}
    model = small(SAC, env=env, symmetry=around_ten)
    seen = {"observation": torch.ones(1, 1), "previous_action": torch.tensor([[8.5]])}
    assert model._symmetry.observations(seen)["previous_action"].item() == 11.5


@pytest.mark.parametrize("algorithm", [PPO, SAC])
@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda o, a: (o, -a), "leaves the action space: it gives -.* range is 8 to 12"),
        (lambda o, a: (o, a * torch.nan), "leaves the action space"),
        (lambda o, a: (o[:, 0], a), r"returned the shape \[67\] for observation"),
        (lambda o, a: (o, a.repeat(2, 1)), r"returned the shape \[134, 1\] for action"),
        (lambda o, a: (o.numpy(), a), "returned ndarray for observation"),
        (lambda o, a: o, r"should return \(observations, actions\)"),
        (lambda o, a: (o[:, 3], a), "failed on a batch of 67: IndexError"),
        ("tests.toys.mirror_everthing", "did you mean mirror_everything"),
    ],
)
def test_a_wrong_function_is_refused_at_the_start(algorithm, function, message):
    with pytest.raises(InputError, match=f"symmetry: .*{message}"):
        small(algorithm, env=toy(OneSided), symmetry=function)


def test_masks_are_refused():
    with pytest.raises(InputError, match="symmetry: cannot be combined with action masks"):
        small(PPO, env=toy(toys.Everything), symmetry=toys.mirror_everything)


@pytest.mark.parametrize("name", ["os.system", "rl_lightning.train"])
def test_a_checkpoint_from_elsewhere_cannot_name_one_unasked(name):
    with pytest.raises(InputError, match=f"asks to run {name}"):
        check_trusted({"symmetry": name}, "other.ckpt")
