"""What a simulator does not declare is found out, and what is guessed is checked."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces, wrappers
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from rl_lightning import DQN, PPO, SAC, InputError, RunError
from rl_lightning.envs.batched.access import set_batch_state
from rl_lightning.envs.batched.reset_check import ResetCheck
from tests import toys
from tests.algorithms.running import fit, small, toy

UNBOUNDED = spaces.Box(-np.inf, np.inf, (1,))


class Clock(gymnasium.Env):
    """As Isaac Lab's tasks: it declares no mode, and has unbounded actions."""

    single_observation_space = spaces.Box(-np.inf, np.inf, (1,))

    def __init__(self, length=20, resets=True, actions=UNBOUNDED, num_envs=4):
        self.max_episode_length, self.resets, self.num_envs = length, resets, num_envs
        self.single_action_space, self.actions = actions, torch.zeros(num_envs, 1)
        self.observation_space = spaces.Box(-np.inf, np.inf, (num_envs, 1))

    def reset(self, *, seed=None, options=None):
        self.time = torch.zeros(self.num_envs)
        return self.time[:, None], {}

    def step(self, actions):
        assert actions.shape == self.actions.shape
        self.time += 1
        cut = self.time >= self.max_episode_length
        self.time[cut & self.resets] = 0
        return self.time[:, None], actions[:, 0].float(), torch.zeros_like(cut), cut, {}


@pytest.mark.parametrize("algorithm", [PPO, DQN])
def test_a_simulator_that_never_resets_an_env_is_stopped(algorithm):
    with pytest.raises(RunError, match=r"does not reset an env.*ManiSkillVectorEnv"):
        fit(small(algorithm, env=toy(Clock, length=5, resets=False, actions=toys.TWO)))


def test_episodes_that_do_last_one_step_are_not_taken_for_that():
    assert set(fit(small(PPO, env=toy(Clock, length=1))).curve("rollout/episode_length")) == {1}


def test_a_reset_in_the_next_step_shows_by_its_missing_reward():
    def judge(first_reward):
        time, check = np.arange(100)[:, None].repeat(4, 1) % 5, ResetCheck()
        check.judge(check.count(time == 4, np.where(time == 0, first_reward, 1)[..., None]))

    judge(1)
    with pytest.raises(RunError, match=r"may reset in that step.*autoreset_mode"):
        judge(0)


def test_evaluation_waits_for_episodes_that_it_would_restart():
    env, evaluation = toy(Clock) | {"max_open": 1}, {"every": 32, "episodes": 2}
    watch = fit(small(PPO, env=env, evaluation=evaluation, total_steps=288))
    assert watch.curve("rollout/episode_length") == watch.curve("eval/mean_length") == [20] * 3


def test_the_time_limit_is_isaac_labs():
    assert small(PPO, env=toy(Clock)).env_info.max_episode_steps == 20


def test_a_time_limit_for_one_env_is_refused_on_a_batch():
    with pytest.raises(InputError, match="TimeLimit, which is for one env"):
        small(PPO, env=toy(lambda: wrappers.TimeLimit(Clock(), 5)))


class Unbatched(gymnasium.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.observation_space, self.action_space = env.single_observation_space, UNBOUNDED

    def reset(self, **arguments):
        return self.env.reset(**arguments)[0][0].numpy(), {}

    def step(self, action):
        *results, info = self.env.step(torch.from_numpy(action)[None])
        return *(each[0].numpy() for each in results), info


def test_the_outermost_wrapper_decides_whether_it_is_a_batch():
    model = small(PPO, env=toy(lambda: Clock(num_envs=1)) | {"wrappers": [Unbatched]})
    assert model.env_info.device is None
    assert set(fit(model).curve("rollout/episode_length")) == {20}


@pytest.mark.parametrize("kind", [SyncVectorEnv, AsyncVectorEnv])
@pytest.mark.parametrize("wrapper", [wrappers.NormalizeObservation, wrappers.NormalizeReward])
def test_a_normaliser_inside_a_batch_is_refused(kind, wrapper):
    with pytest.raises(InputError, match=f"statistics of {wrapper.__name__} would not be saved"):
        small(PPO, env=toy(lambda: kind([lambda: wrapper(toys.Spaces())])))


@pytest.mark.parametrize(("bounds", "low", "high"), [(2, -2, 2), ([1, 3], 1, 3)])
def test_action_bounds_let_sac_train_on_unbounded_actions(bounds, low, high):
    with pytest.raises(InputError, match=r"env\.action_bounds"):
        small(SAC, env=toy(Clock))
    fit(model := small(SAC, env=toy(Clock) | {"action_bounds": bounds}))
    assert model.policy.actions.transform[2:, 0].tolist() == [low, high]


@pytest.mark.parametrize(("actions", "cause"), [(toys.TWO, "discrete"), (toys.LINE, "no range")])
def test_action_bounds_that_cannot_apply_are_refused(actions, cause):
    with pytest.raises(InputError, match=rf"action_bounds.*{cause}"):
        small(PPO, env=toy(Clock, actions=actions) | {"action_bounds": [2, 3]})


def test_a_saved_tensor_goes_back_to_the_device_of_the_live_one():
    class Elsewhere:
        state = {"parts": [torch.zeros(2, device="meta")], "random": torch.zeros(2)}  # noqa: RUF012

        def state_dict(self):
            return self.state

        def load_state_dict(self, state):
            self.state = state

    saved = {"parts": [torch.ones(2)], "random": torch.ones(2)}
    set_batch_state(env := Elsewhere(), [(saved, None)])
    assert (env.state["parts"][0].device.type, env.state["random"].tolist()) == ("meta", [1, 1])


def test_advantages_are_float32_in_mixed_precision():
    model = small(PPO, env=toy(Clock))
    batches = fit(model, keep_batches=True, precision="bf16-mixed").batches
    targets = torch.cat([batch.targets for batch in batches])
    assert {batch.advantages.dtype for batch in batches} == {targets.dtype} == {torch.float32}
    assert not targets.equal(targets.bfloat16().float())


def test_a_camera_without_bounds_gets_a_hint(caplog):
    camera = spaces.Box(-np.inf, np.inf, (32, 32, 3))
    fit(small(PPO, env=toy(toys.Spaces, observation_space=camera), total_steps=1))
    assert "set env.read_as to {observation: image}" in caplog.text


def test_a_mode_that_another_env_left_in_the_shared_metadata_is_not_believed(monkeypatch):
    monkeypatch.setitem(gymnasium.Env.metadata, "autoreset_mode", "NextStep")
    assert not small(PPO, env=toy(Clock)).env_info.has_invalid_rows
