"""The agents are written by the real Stable-Baselines3."""

import copy
import json
import subprocess
import sys
import zipfile
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import rl_lightning
from rl_lightning.__main__ import main
from rl_lightning.core.validation import flatten
from rl_lightning.runs.training import resolve, train
from rl_lightning.settings.encoding import SettingsEncoder
from tests import toys
from tests.fitting import tiny

sb3 = pytest.importorskip("stable_baselines3")
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor  # noqa: E402
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize  # noqa: E402

pytestmark = [pytest.mark.usefixtures("empty_folder"), pytest.mark.filterwarnings("ignore")]

VECTOR = spaces.Box(-3, 3, (3,))
LOPSIDED = spaces.Box(np.float32([-2, 0]), np.float32([1, 10]))
THREE = spaces.Discrete(3)
PICTURE = spaces.Box(0, 255, (36, 44, 3), np.uint8)
SMALL = {"net_arch": [8, 6]}
CNN = {"features_extractor_kwargs": {"features_dim": 8}}


def agent_of(algorithm, env, policy="MlpPolicy", **kwargs):
    """Saved as agent.zip, with weights so far from their start that every action occurs."""
    extra = {} if algorithm in ("PPO", "A2C") else {"buffer_size": 10}
    agent = getattr(sb3, algorithm)(policy, env, seed=0, **extra | copy.deepcopy(kwargs))
    for name, weight in agent.policy.named_parameters():
        fan_in = weight[0].numel() if weight.ndim > 1 else 100
        weight.data = torch.randn_like(weight) * (0.3 if "log_std" in name else 1.4) / fan_in**0.5
    agent.save("agent")
    return agent


def convert(*options, **kwargs):
    env = {"factory": "tests.toys.Spaces", "kwargs": SettingsEncoder().value(kwargs)}
    Path("env.yaml").write_text(json.dumps({"model": {"env": env}}))
    has_env = any(option.startswith(("--env=", "--config")) for option in options)
    return main(["convert", "--sb3=agent.zip", *options, *["--config=env.yaml"] * (not has_env)])


def assert_same_actions(agent, space, seen=lambda observation: observation):
    policy = rl_lightning.load_policy("agent.ckpt")
    space.seed(0)
    for observation in [space.sample() for _ in range(20)]:
        expected = agent.predict(seen(observation), deterministic=True)[0]
        np.testing.assert_allclose(policy.act(observation), expected, atol=1e-4)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("algorithm", "observations", "actions", "policy", "kwargs"),
    [
        ("PPO", VECTOR, LOPSIDED, "MlpPolicy", {"net_arch": {"pi": [8], "vf": [4, 4]}}),
        ("A2C", spaces.MultiDiscrete([3, 4]), spaces.MultiBinary(3), "MlpPolicy", SMALL),
        ("DQN", spaces.Discrete(9), THREE, "MlpPolicy", SMALL | {"activation_fn": nn.ELU}),
        ("SAC", VECTOR, LOPSIDED, "MlpPolicy", SMALL),
        ("TD3", PICTURE, LOPSIDED, "CnnPolicy", SMALL | CNN),
        slow("PPO", spaces.Box(-1, 1, (5, 6, 5)), spaces.MultiDiscrete([2, 3]), "MlpPolicy", {}),
        slow("PPO", PICTURE, LOPSIDED, "CnnPolicy", CNN),
        slow("PPO", PICTURE, LOPSIDED, "MlpPolicy", SMALL),
        slow("A2C", PICTURE, THREE, "CnnPolicy", CNN | {"share_features_extractor": False}),
        slow("DQN", spaces.Box(0, 255, (4, 40, 40), np.uint8), THREE, "CnnPolicy", {}),
        slow("DDPG", VECTOR, LOPSIDED, "MlpPolicy", {"net_arch": {"pi": [8], "qf": [5]}}),
        slow(
            "SAC", spaces.Box(0, 2, (2, 36, 36)), LOPSIDED, "CnnPolicy", {"normalize_images": False}
        ),
        slow("SAC", spaces.Dict(a=VECTOR, b=PICTURE, c=THREE), LOPSIDED, "MultiInputPolicy", SMALL),
    ],
)
def test_the_greedy_actions_are_the_same(algorithm, observations, actions, policy, kwargs):
    agent = agent_of(algorithm, toys.Spaces(observations, actions), policy, policy_kwargs=kwargs)
    assert convert(observation_space=observations, action_space=actions) == 0
    assert_same_actions(agent, observations)


@torch.no_grad()
def test_critics_and_spreads_are_converted_too():
    inputs, actions = torch.randn(5, 3), torch.rand(5, 2)
    for name in ("PPO", "SAC"):
        theirs = agent_of(name, toys.Spaces(VECTOR, LOPSIDED), policy_kwargs=SMALL).policy
        convert(observation_space=VECTOR, action_space=LOPSIDED)
        ours = getattr(rl_lightning, name).load_from_checkpoint("agent.ckpt")
        if name == "PPO":
            values = ours.critic.body({"observation": inputs}).outputs
            torch.testing.assert_close(values, theirs.predict_values(inputs))
            std = ours.policy.head.log_std().exp() * torch.tensor([1.5, 5])
            torch.testing.assert_close(std, theirs.log_std.exp())
        else:
            expected = torch.stack(theirs.critic(inputs, actions))[..., 0]
            for critics in (ours.critics, ours.target_critics):
                torch.testing.assert_close(critics({"observation": inputs}, actions), expected)


def test_vec_normalize_is_required_and_needs_trust(capsys):
    env = VecNormalize(DummyVecEnv([lambda: gymnasium.make("Pendulum-v1")]))
    agent = agent_of("A2C", env, policy_kwargs=SMALL).learn(20)
    agent.save("agent")
    env.save("stats.pkl")
    assert convert("--env=Pendulum-v1") == 2
    assert "trained under VecNormalize" in capsys.readouterr().err
    assert convert("--env=Pendulum-v1", "--vec_normalize=stats.pkl") == 2
    assert "--trust_code" in capsys.readouterr().err
    assert convert("--env=Pendulum-v1", "--vec_normalize=stats.pkl", "--trust_code") == 0
    assert_same_actions(agent, env.observation_space, env.normalize_obs)


@pytest.mark.slow
def test_stacked_frames_convert_with_gymnasiums_wrapper():
    grey = spaces.Box(0, 255, (36, 36, 1), np.uint8)
    env = VecFrameStack(DummyVecEnv([lambda: toys.Spaces(grey, LOPSIDED)]), 3)
    agent = agent_of("PPO", env, "CnnPolicy", policy_kwargs=CNN)
    stack = {
        "class_path": "gymnasium.wrappers.FrameStackObservation",
        "init_args": {"stack_size": 3},
    }
    kwargs = SettingsEncoder().value({"observation_space": grey, "action_space": LOPSIDED})
    env = {"factory": "tests.toys.Spaces", "kwargs": kwargs, "wrappers": [stack]}
    Path("stack.yaml").write_text(json.dumps({"model": {"env": env}}))
    assert convert("--config=stack.yaml") == 0
    frames = spaces.Box(0, 255, (3, 36, 36, 1), np.uint8)
    assert_same_actions(agent, frames, lambda frames: np.concatenate(frames, -1))


class Own(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 3)

    def forward(self, observations):
        return 2 * observations


@pytest.mark.parametrize(
    ("kwargs", "env", "message"),
    [
        ({"policy_kwargs": {"activation_fn": nn.LeakyReLU}}, "Pendulum-v1", "LeakyReLU"),
        ({"policy_kwargs": {"features_extractor_class": Own}}, "Pendulum-v1", "test_convert.Own"),
        (
            {},
            "CartPole-v1",
            "vector (3,), but the observation space of CartPole-v1 has vector (4,)",
        ),
    ],
)
def test_what_cannot_be_converted_is_refused_by_name(kwargs, env, message, capsys):
    agent_of("PPO", "Pendulum-v1", **kwargs)
    assert convert(f"--env={env}") == 2
    assert message in capsys.readouterr().err
    assert not Path("agent.ckpt").exists()


def test_other_action_bounds_and_other_files_are_refused(capsys):
    agent_of("TD3", toys.Spaces(VECTOR, LOPSIDED), policy_kwargs=SMALL)
    assert convert(observation_space=VECTOR, action_space=spaces.Box(-1, 1, (2,))) == 2
    assert "gives action as float32 (2,) from (-2, 0) to" in capsys.readouterr().err
    Path("agent.zip").write_bytes(Path("agent.zip").read_bytes()[:-500])
    assert convert() == 2
    assert "is damaged" in capsys.readouterr().err


@pytest.mark.slow
def test_it_needs_no_sb3_and_no_pickle_and_the_result_serves_every_command(folder_with_store):
    agent = agent_of("DQN", "CartPole-v1", policy_kwargs=SMALL)
    with zipfile.ZipFile("agent.zip") as old, zipfile.ZipFile("bare.zip", "w") as new:
        data = json.loads(old.read("data"))
        for value in data.values():
            if isinstance(value, dict):
                value.pop(":serialized:", None)
        new.writestr("data", json.dumps(data))
        new.writestr("policy.pth", old.read("policy.pth"))
    program = (
        "import sys; sys.modules['stable_baselines3'] = None\n"
        "from rl_lightning.__main__ import main\n"
        "sys.exit(main('convert --sb3 bare --env CartPole-v1 --output agent.ckpt'.split()))"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
    assert_same_actions(agent, spaces.Box(-1, 1, (4,)))
    assert main(["evaluate", "--ckpt_path=agent.ckpt"]) == 0
    assert main(["export", "--ckpt_path=agent.ckpt"]) == 0
    assert train(tiny("--init_from=agent.ckpt", "--model.network.hidden_sizes=[8,6]")).score


def test_the_settings_travel_to_the_run_that_starts_from_it(capsys):
    env = DummyVecEnv([lambda: gymnasium.make("CartPole-v1")] * 3)
    given = {"n_steps": 24, "batch_size": 12, "n_epochs": 3, "clip_range": 0.1, "ent_coef": 0.02}
    agent = agent_of("PPO", env, gamma=np.float32(0.5), learning_rate=2e-5, **given)
    agent.num_timesteps = np.int64(77)
    agent.save("agent")
    assert convert("--env=CartPole-v1") == 0
    assert "after 77 steps" in capsys.readouterr().out
    config = resolve({"init_from": "agent.ckpt"})
    expected = {"env.num_envs": 3, "rollout.steps": 24, "rollout.minibatch_size": 12, "gamma": 0.5}
    expected |= {
        "rollout.epochs": 3,
        "clip_range": 0.1,
        "entropy_weight": 0.02,
        "optimizer.lr": 2e-5,
    }
    assert flatten(config["model"]["init_args"]).items() >= expected.items()
    assert config["trainer"]["gradient_clip_val"] == 0.5


def test_a_setting_that_cannot_travel_is_named(capsys):
    agent = agent_of("DQN", "CartPole-v1", train_freq=7, learning_rate=lambda left: left)
    agent.buffer_size = 10**13
    agent.save("agent")
    assert convert("--env=CartPole-v1") == 0
    assert "but not learning_rate, buffer_size" in capsys.readouterr().out
    assert rl_lightning.DQN.load_from_checkpoint("agent.ckpt").replay.steps == 7


def test_gsde_converts_with_the_same_greedy_actions():
    agent = agent_of("PPO", toys.Spaces(VECTOR, LOPSIDED), use_sde=True, policy_kwargs=SMALL)
    assert convert(observation_space=VECTOR, action_space=LOPSIDED) == 0
    assert_same_actions(agent, VECTOR)


def test_trpo_has_its_own_name(capsys):
    agent = agent_of("A2C", "CartPole-v1")
    agent.cg_max_steps = 15  # sb3_contrib's TRPO saves A2C's policy, and this among its settings
    agent.save("agent")
    assert convert("--env=CartPole-v1") == 0
    assert "TRPO on CartPole-v1" in capsys.readouterr().out


def convert_stacked(space, *options, padding="zero"):
    arguments = {"stack_size": 2, "padding_type": padding}
    stack = {"class_path": "gymnasium.wrappers.FrameStackObservation", "init_args": arguments}
    kwargs = SettingsEncoder().value({"observation_space": space, "action_space": LOPSIDED})
    env = {"factory": "tests.toys.Spaces", "kwargs": kwargs, "wrappers": [stack]}
    Path("stacked.yaml").write_text(json.dumps({"model": {"env": env}}))
    return convert("--config=stacked.yaml", *options)


@pytest.mark.parametrize(
    ("space", "padding", "differs"),
    [(VECTOR, "zero", False), (VECTOR, "reset", True), (spaces.Box(1, 3, (3,)), "zero", True)],
)
def test_padding_that_differs_is_pointed_out(space, padding, differs, capsys):
    agent_of("A2C", VecFrameStack(DummyVecEnv([lambda: toys.Spaces(space, LOPSIDED)]), 2))
    assert convert_stacked(space, padding=padding) == 0
    assert ("Padding:" in capsys.readouterr().out) == differs


def test_statistics_from_inside_a_stack_apply_to_each_frame():
    inner = VecNormalize(DummyVecEnv([lambda: toys.Spaces(VECTOR, LOPSIDED)]))
    agent = agent_of("A2C", VecFrameStack(inner, 2), policy_kwargs=SMALL).learn(20)
    agent.save("agent")
    inner.save("stats.pkl")
    assert convert_stacked(VECTOR, "--vec_normalize=stats.pkl", "--trust_code") == 0
    assert_same_actions(agent, spaces.Box(-3, 3, (2, 3)), lambda x: inner.normalize_obs(x).ravel())


def test_a_wrapper_that_changed_a_shape_cannot_be_left_out(capsys):
    agent_of("A2C", gymnasium.wrappers.FlattenObservation(toys.Spaces(PICTURE, LOPSIDED)))
    assert convert(observation_space=PICTURE, action_space=LOPSIDED) == 2
    table = spaces.Dict(cars=spaces.Box(-1, 1, (3, 2)))
    env = VecFrameStack(DummyVecEnv([lambda: toys.Spaces(table, LOPSIDED)]), 2)
    agent_of("A2C", env, "MultiInputPolicy")
    assert convert_stacked(table) == 2
    assert "cars" in capsys.readouterr().err


def test_sacs_gsde_is_refused_by_name(capsys):
    agent_of("SAC", "Pendulum-v1", use_sde=True)
    assert convert("--env=Pendulum-v1") == 2
    assert "gSDE" in capsys.readouterr().err


@pytest.mark.parametrize("is_normalized", [False, True])
@pytest.mark.parametrize(
    "space",
    [spaces.Box(10, 20, (3,)), spaces.Box(-np.inf, np.inf, (3,), np.float64), VECTOR],
    ids=["outside the bounds", "of another type", "statistics beside it"],
)
def test_an_off_policy_agent_under_vec_normalize_needs_its_statistics(space, is_normalized, capsys):
    env = DummyVecEnv([lambda: toys.Spaces(space, THREE)])
    env = VecNormalize(env) if is_normalized else env
    agent_of("DQN", env, policy_kwargs=SMALL).learn(20).save("agent")
    if is_normalized and space is VECTOR:
        env.save("stats.pkl")
    assert convert(observation_space=space, action_space=THREE) == 2 * is_normalized
    assert ("trained under VecNormalize" in capsys.readouterr().err) == is_normalized
