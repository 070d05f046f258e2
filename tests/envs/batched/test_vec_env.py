"""The conventions of rsl_rl's envs and their kin. The real packages have tests of their own."""

import numpy as np
import pytest
import torch

from rl_lightning import DQN, PPO, SAC, evaluate
from rl_lightning.envs.batched import source, vec_env
from tests.algorithms.running import fit, small, toy
from tests.envs.batched.test_simulator import Clock
from tests.toys import TWO

LIMIT = 6


class NoReset:
    """rsl_rl's own interface. It is in the middle of its episodes, and pays 1 a step."""

    num_envs, num_actions, max_episode_length, gravity = 4, 1, LIMIT, 9.8

    def __init__(self, clip_actions=None):
        self.episode_length_buf, self.clip_actions = torch.arange(4), clip_actions

    def get_observations(self):
        return {"policy": torch.ones(4, 2), "critic": torch.ones(4, 3)}

    def advance(self):
        self.episode_length_buf += 1
        done = self.episode_length_buf >= LIMIT
        self.episode_length_buf[done] = 0
        return torch.ones(4), done, {"time_outs": done, "episode": {"gravity": self.gravity}}

    def step(self, actions):
        return self.get_observations(), *self.advance()


class PrivilegedInSecondPlace(NoReset):
    def reset(self):
        self.episode_length_buf[:] = 0
        return torch.ones(4, 2), torch.ones(4, 3)

    def step(self, actions):
        return torch.ones(4, 2), torch.ones(4, 3), *self.advance()


class PrivilegedInExtras(NoReset):
    def get_observations(self):
        return torch.ones(4, 2), {"observations": {"critic": torch.ones(4, 3)}}

    def step(self, actions):
        rewards, done, extras = self.advance()
        return torch.ones(4, 2), rewards, done, extras | self.get_observations()[1]


def keys(network):
    return [field.key for field in network.fields]


@pytest.mark.parametrize("kind", [NoReset, PrivilegedInSecondPlace, PrivilegedInExtras])
def test_each_convention_trains_and_scores_whole_episodes(kind):
    watch = fit(model := small(PPO, env=toy(kind)))
    assert (keys(model.policy), sorted(keys(model.critic))) == (["policy"], ["critic", "policy"])
    assert set(watch.curve("rollout/episode_length")) == {LIMIT}
    assert watch.curve("task/gravity")[0] == pytest.approx(9.8)
    assert evaluate(model, episodes=8).returns == [LIMIT] * 8


def test_an_end_without_time_outs_is_final_and_clocks_start_apart():
    class Finite(PrivilegedInSecondPlace):
        def advance(self):
            return *super().advance()[:2], {}

    def note():
        PPO.on_cycle_start(model)
        rollouts.append(model.dataset.collector.collect(LIMIT))

    model, rollouts = small(PPO, env=toy(Finite), total_steps=1), []
    model.on_cycle_start = note
    fit(model)
    assert rollouts[0].terminated.sum() == 4
    assert not rollouts[0].truncated.any()
    assert rollouts[0].terminated.any(1).sum() > 1


@pytest.mark.parametrize(("clip", "bound"), [(None, np.inf), (2.0, 2), (100.0, np.inf)])
def test_a_clip_is_the_action_range_unless_it_is_only_a_guard(clip, bound):
    assert small(PPO, env=toy(NoReset, clip_actions=clip)).policy.actions.transform[3, 0] == bound


def test_a_schedule_reaches_the_env_itself():
    env = toy(NoReset) | {"schedules": {"gravity": {"start": 1, "end": 2}}}
    assert 1 <= max(fit(small(PPO, env=env)).curve("task/gravity")) <= 2


def test_only_a_critic_reads_a_privileged_group_unless_it_is_named():
    model = small(SAC, env=toy(NoReset, clip_actions=1.0))
    assert keys(model.policy) == ["policy"]
    assert model.critics[0].encoder.width == 5
    both = small(PPO, env=toy(NoReset), network={"observation_keys": ["policy", "critic"]})
    assert sorted(keys(both.policy)) == ["critic", "policy"]


def test_a_policy_that_read_every_group_without_bounds_resumes_and_scores(monkeypatch, tmp_path):
    """As policies of earlier releases did."""
    env = toy(NoReset, clip_actions=2.0)
    with monkeypatch.context() as earlier:
        earlier.setattr(source, "_groups", lambda simulator: None)
        earlier.setattr(vec_env, "_WIDEST_RANGE", 0)
        fit(old := small(PPO, env=env), max_epochs=1, save_to=tmp_path / "old.ckpt")
    fit(model := small(PPO, env=env), ckpt_path=tmp_path / "old.ckpt")
    assert model.policy.spaces == old.policy.spaces
    assert sorted(keys(model.policy)) == ["critic", "policy"]
    assert evaluate(tmp_path / "old.ckpt", trust_code=True).mean_return == LIMIT


def test_a_setting_of_tf32_in_torchs_newer_way_does_not_stop_a_fit():
    try:
        torch.backends.cuda.matmul.fp32_precision = "tf32"
        assert fit(small(DQN, env=toy(Clock, actions=TWO))).reports
        assert torch.get_float32_matmul_precision() == "high"
    finally:
        torch.set_float32_matmul_precision("highest")
