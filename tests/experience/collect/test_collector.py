import numpy as np
import pytest
import torch

from rl_lightning import DQN, PPO, QRDQN, SAC, TD3
from rl_lightning.envs.compiled.classic_control import CLASSIC_CONTROL
from rl_lightning.experience.collect import rollout as module
from rl_lightning.experience.collect.collector import Collector
from tests import toys
from tests.algorithms.running import small, toy


def rollouts(model, random_share=None):
    collector = Collector(model.policy, model.env, model.env_info, model.env_layout(), 0)
    try:
        return [vars(collector.collect(20, random_share)) for _ in range(2)]
    finally:
        collector.close()


def opinionated(algorithm, **settings):
    model = small(algorithm, **settings)
    with torch.no_grad():
        for weight in model.policy.parameters():
            weight.normal_(0, 0.4)
    for field in model.policy.fields:
        model.policy.normalizer.update({field.key: np.random.normal(0, 0.5, (9, *field.shape))})
    return model


@pytest.mark.parametrize(
    ("algorithm", "env_id", "network"),
    [
        *((PPO, name, {}) for name in CLASSIC_CONTROL),
        (PPO, "Pendulum-v1", {"layer_norm": True}),
        (DQN, "CartPole-v1", {"head": "dueling"}),
        (QRDQN, "CartPole-v1", {}),
        (SAC, "Pendulum-v1", {}),
        (TD3, "Pendulum-v1", {}),
    ],
)
def test_the_fused_collector_matches_the_stepwise_one(algorithm, env_id, network, monkeypatch):
    env = {"id": env_id, "num_envs": 3, "kwargs": {"max_episode_steps": 13}}
    model = opinionated(algorithm, env=env, network={"hidden_sizes": [16, 9]} | network)
    share = None if algorithm is PPO else np.full(20, 0.3)
    assert model.collection_path.startswith("fused")
    fused = rollouts(model, share)
    monkeypatch.setattr(module, "why_not_compiled", lambda policy: "the test wants torch")
    torch.testing.assert_close(fused, rollouts(model, share), atol=1e-4, rtol=1e-4)
    assert fused[0]["truncated"].any() or fused[0]["terminated"].any()


@pytest.mark.parametrize(
    ("algorithm", "env"),
    [
        (PPO, toy(toys.Masked)),
        (DQN, toy(toys.Masked)),
        (QRDQN, toy(toys.Masked)),
        (SAC, toy(toys.Spaces, action_space=toys.LINE)),
        (TD3, toy(toys.Spaces, action_space=toys.LINE)),
        (
            PPO,
            toy(
                toys.Spaces, action_space=toys.spaces.Tuple([toys.LINE, toys.spaces.MultiBinary(3)])
            ),
        ),
    ],
)
def test_the_compiled_actor_matches_torch(algorithm, env, monkeypatch):
    model, share = opinionated(algorithm, env=env), None if algorithm is PPO else np.full(20, 0.3)
    assert "compiled policy" in model.collection_path
    compiled = rollouts(model, share)
    monkeypatch.setattr(module, "why_not_compiled", lambda policy: "the test wants torch")
    torch.testing.assert_close(compiled, rollouts(model, share), atol=1e-5, rtol=1e-5)


def test_subprocesses_collect_the_same_as_this_process():
    env = toy(toys.Everything, num_envs=3)
    shared, alone = (rollouts(small(PPO, env=env | {"workers": workers})) for workers in (1, 0))
    torch.testing.assert_close(shared, alone, atol=0, rtol=0)


TIME_AWARE = {"class_path": "gymnasium.wrappers.TimeAwareObservation"}


@pytest.mark.parametrize(
    ("algorithm", "settings", "path"),
    [
        (PPO, {"env": {"compiled": False}}, "Python environment, compiled policy (env.compiled is"),
        (PPO, {"env": {"id": "Pendulum-v1", "kwargs": {"g": 1}}}, "does not take g"),
        (PPO, {"env": {"wrappers": [TIME_AWARE]}}, "cannot apply TimeAwareObservation"),
        (PPO, {"network": {"memory": "gru"}}, "compiled environment, torch policy (the policy has"),
    ],
)
def test_what_the_fast_path_cannot_honour_takes_the_ordinary_one(algorithm, settings, path):
    described = small(algorithm, **settings).collection_path
    assert described.startswith("stepwise")
    assert path in described


@pytest.mark.parametrize("ends", ["terminated", "truncated"])
def test_an_episodes_last_observation_is_kept_apart(ends):
    rollout = rollouts(small(PPO, env=toy(toys.Counter, ends=ends)))[0]
    assert rollout["observations"]["observation"][:7, 0, 0].tolist() == [0, 1, 2, 0, 1, 2, 0]
    assert rollout[ends][:6, 0].tolist() == [False, False, True] * 2
    assert rollout["final_observations"]["observation"].ravel().tolist() == [3] * 12
