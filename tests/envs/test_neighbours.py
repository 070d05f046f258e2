"""The real simulators, which do not all install beside the pinned versions."""

import numpy as np
import pytest
import torch

from rl_lightning import PPO, SAC, EnvConfig, evaluate
from rl_lightning.experience.source_choice import first_copy
from tests.algorithms.running import fit, small, toy

pytestmark = [pytest.mark.slow, pytest.mark.neighbour, pytest.mark.filterwarnings("ignore")]

ROBOT = {"obs_mode": "state", "reward_mode": "none", "render_backend": "none"}
CPU_WRAPPER = "mani_skill.utils.wrappers.gymnasium.CPUGymWrapper"


@pytest.mark.parametrize(("wrappers", "device"), [([], "cpu"), ([CPU_WRAPPER], None)])
def test_maniskills_episodes_have_their_length(wrappers, device):
    pytest.importorskip("mani_skill")
    kwargs = ROBOT | {"max_episode_steps": 5}
    env = {"id": "mani_skill.envs:Empty-v1", "kwargs": kwargs, "wrappers": wrappers, "num_envs": 1}
    model = small(PPO, env=env, total_steps=64, evaluation={"every": 64, "episodes": 2})
    watch = fit(model)
    assert model.env_info.device == device
    assert watch.curve("rollout/episode_length") == [5, 5]
    assert watch.curve("eval/mean_length") == [5]


def gymnax_cart_poles():
    import gymnax
    from gymnax.wrappers import GymnaxToVectorGymWrapper

    env, params = gymnax.make("CartPole-v1")
    return GymnaxToVectorGymWrapper(env, num_envs=32, params=params)


def test_gymnax_learns_as_it_comes_and_shares_its_arrays():
    pytest.importorskip("gymnax")
    with first_copy(EnvConfig(factory=gymnax_cart_poles)) as (_, simulator):
        array = simulator.env.reset(seed=0)[0]
        simulator.env.reset = lambda seed: (array, {})
        assert simulator.reset(0)[0].data_ptr() == array.unsafe_buffer_pointer()
    torch.manual_seed(0)
    model = PPO(
        env=gymnax_cart_poles, total_steps=40_000, rollout={"steps": 32}, optimizer={"lr": 2e-3}
    )
    fit(model)
    assert evaluate(model, episodes=16).mean_return > 150  # random play scores 22


@pytest.mark.parametrize("factory", ["parallel_env", "env"])
def test_supersuits_functions_are_wrappers(factory):
    pytest.importorskip("supersuit")
    wrappers = [{"class_path": "supersuit.frame_stack_v2", "init_args": {"stack_size": 3}}]
    model = small(
        PPO, env=toy(f"mpe2.simple_spread.simple_spread.{factory}") | {"wrappers": wrappers}
    )
    assert [field.shape for field in model.policy.fields] == [(3 * 18,)]
    assert np.isfinite(fit(model).curve("loss/total")).all()


def test_hindsight_trains_on_fetch():
    pytest.importorskip("gymnasium_robotics")
    env = {"id": "gymnasium_robotics:FetchReach-v4", "num_envs": 1}
    watch = fit(small(SAC, env=env, replay={"hindsight": 0.8, "capacity": 500}))
    assert watch.curve("rollout/episode_length") == [50, 50]
    assert len(watch.curve("rollout/success_rate")) == 2
