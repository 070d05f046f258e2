"""EnvPool and ALE's vector env, for real."""

from contextlib import closing

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode

import rl_lightning
from rl_lightning import DQN, PPO, SAC, InputError, evaluate
from rl_lightning.experience.collect.collector import Collector
from tests.algorithms.running import fit, small, toy

pytestmark = pytest.mark.slow


def rollout_and_metrics(env, steps, seed=0):
    model = small(PPO, env=env)
    with closing(Collector(model.policy, model.env, model.env_info, model.env_layout(), seed)) as c:
        return c.collect(steps), c.take_metrics()


def pool(**kwargs):
    return pytest.importorskip("envpool").make_gymnasium("CartPole-v1", num_envs=3, **kwargs)


def test_a_pools_transitions_follow_gymnasiums_physics():
    rollout, metrics = rollout_and_metrics(toy(pool, max_episode_steps=15), 80)
    assert rollout.terminated.any()
    assert rollout.truncated.any()
    observations = rollout.observations["observation"].numpy()
    following = observations[1:].copy()
    following[rollout.ended.numpy()] = rollout.final_observations["observation"].numpy()
    env = gymnasium.make("CartPole-v1").unwrapped
    for at in zip(*rollout.valid.numpy().nonzero(), strict=True):
        env.reset()
        env.state = observations[at].astype(np.float64)
        np.testing.assert_allclose(
            env.step(int(rollout.actions[at][0]))[0], following[at], atol=1e-5
        )
    np.testing.assert_array_equal(
        metrics["rollout/episode_return"], metrics["rollout/episode_length"]
    )


def test_a_pool_follows_the_runs_seed():
    def first(seed):
        return rollout_and_metrics(toy(pool), 1, seed)[0].observations["observation"][0].tolist()

    assert first(0) == first(0) != first(1)
    model = small(PPO, env=toy(pool))
    assert evaluate(model, seed=5) == evaluate(model, seed=5) != evaluate(model, seed=50)


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (toy(pool, batch_size=2), "asynchronous"),
        ({"id": "CartPole-v9", "backend": "envpool"}, "did you mean CartPole-v"),
        ({"backend": "envpool", "kwargs": {"gravty": 1}}, "env.kwargs: .*gravty"),
    ],
)
def test_a_mistake_with_a_pool(env, message):
    pytest.importorskip("envpool")
    with pytest.raises(InputError, match=message):
        small(PPO, env=env)


@pytest.mark.parametrize("algorithm", [DQN, SAC])
def test_off_policy_algorithms_train_on_a_pool(algorithm):
    pytest.importorskip("envpool")
    env = {"backend": "envpool", "kwargs": {"max_episode_steps": 9}}
    watch = fit(small(algorithm, env=env, evaluation={"every": 64, "episodes": 2}))
    assert (
        7 < min(watch.curve("eval/mean_length")) <= max(watch.curve("rollout/episode_length")) == 9
    )


def invaders(**kwargs):
    pytest.importorskip("ale_py")
    return gymnasium.make_vec("ALE/SpaceInvaders-v5", 2, max_num_frames_per_episode=800, **kwargs)


@pytest.mark.parametrize(
    "env",
    [
        toy(invaders),
        toy(invaders, autoreset_mode=AutoresetMode.SAME_STEP),
        {
            "id": "ALE/SpaceInvaders-v5",
            "backend": "vector",
            "kwargs": {"max_num_frames_per_episode": 800},
        },
        {
            "id": "SpaceInvaders-v5",
            "backend": "envpool",
            "kwargs": {"max_episode_steps": 200},
            "reward_clip": 1,
        },
    ],
)
def test_atari_logs_game_scores_and_learns_from_clipped_rewards(env):
    pytest.importorskip("envpool" if env.get("backend") == "envpool" else "ale_py")
    rollout, metrics = rollout_and_metrics(env, 210)
    mean, episodes = metrics["rollout/episode_return"]
    assert episodes == 2
    assert mean >= 5  # the least that an invader pays
    assert (2 * mean) % 5 == 0
    assert rollout.rewards.max() == 1


def test_an_old_atari_id_is_found():
    pytest.importorskip("ale_py")
    assert small(PPO, env={"id": "Pong-v4", "num_envs": 1}).env_info.actions.sizes == (6,)


@pytest.mark.usefixtures("folder_with_store")
@pytest.mark.parametrize(
    ("name", "needs"),
    [("half_cheetah_envpool", "envpool"), ("pong_envpool", "envpool"), ("pong_vector", "ale_py")],
)
def test_a_packaged_config_trains_and_its_checkpoint_is_scored(name, needs):
    pytest.importorskip(needs)
    short = ["--model.total_steps=32", "--model.env.num_envs=2", "--model.rollout.steps=16"]
    short += [
        "--model.evaluation={episodes: 2, max_episode_steps: 5}",
        "--model.runtime.compile=false",
    ]
    run = rl_lightning.train(
        rl_lightning.load_config(["--config", f"ppo/{name}.yaml", *short]), quiet=True
    )
    assert evaluate(run.checkpoint).mean_length == 5
