"""Against the real rsl_rl where it is installed, and against files in each of its layouts."""

import contextlib
import io

import numpy as np
import pytest
import torch
from torch import nn

import rl_lightning
from rl_lightning.__main__ import main

ENVS = 16
SIZES = {"policy": 5, "height": 3, "critic": 7}


class Robot:
    num_envs, num_actions, max_episode_length, device, cfg = ENVS, 2, 10, "cpu", {}

    def __init__(self, clip_actions=None):
        self.episode_length_buf, self.clip_actions = torch.zeros(ENVS).long(), clip_actions

    def get_observations(self):
        return {key: 3 + 2 * torch.randn(ENVS, size) for key, size in SIZES.items()}

    def step(self, actions):
        self.episode_length_buf += 1
        done = self.episode_length_buf >= 10
        self.episode_length_buf[done] = 0
        extras = {"time_outs": done, "final_obs": self.get_observations()}
        return self.get_observations(), -(actions - 1).abs().sum(1), done, extras


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    (tmp_path / "env.yaml").write_text(
        f"model: {{init_args: {{env: {{factory: {__name__}.Robot}}}}}}"
    )
    (tmp_path / "params").mkdir()
    return tmp_path


def convert(*flags):
    return main(["convert", "--rsl_rl", "model_3.pt", "--config", "env.yaml", *flags])


def far_out():
    """Some are more than 10 deviations from the mean, where our own policies clip."""
    return {key: 3 + 12 * torch.randn(200, size) for key, size in SIZES.items()}


def actions_for(observations):
    policy = rl_lightning.load_policy("model_3.ckpt")
    return policy.act_batch({key: each.numpy() for key, each in observations.items()})


def mlp(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 8), nn.ELU(), nn.Linear(8, outputs))


def statistics(size):
    return {
        "_mean": torch.randn(1, size),
        "_std": torch.rand(1, size) + 1,
        "count": torch.tensor(99),
    }


def under(prefix, weights):
    return {prefix + key: value for key, value in weights.items()}


def save(version, actor, critic, of_actor, of_critic):
    std = torch.full((2,), 0.3)
    both = (
        under("actor.", actor.state_dict()) | under("critic.", critic.state_dict()) | {"std": std}
    )
    models = {
        2: {
            "model_state_dict": both,
            "obs_norm_state_dict": of_actor,
            "privileged_obs_norm_state_dict": of_critic,
        },
        3: {
            "model_state_dict": both
            | under("actor_obs_normalizer.", of_actor)
            | under("critic_obs_normalizer.", of_critic)
        },
        5: {
            "actor_state_dict": under("mlp.", actor.state_dict())
            | under("obs_normalizer.", of_actor)
            | {"distribution.std_param": std},
            "critic_state_dict": under("mlp.", critic.state_dict())
            | under("obs_normalizer.", of_critic),
        },
    }
    torch.save(models[version] | {"iter": 3, "infos": None}, "model_3.pt")


@pytest.mark.parametrize("clip", [None, 3.0])
@pytest.mark.parametrize("version", [2, 3, 5])
def test_each_layout_gives_the_same_actions_values_and_spread(version, clip):
    actor, critic, of_actor, of_critic = mlp(5, 2), mlp(7, 1), statistics(5), statistics(7)
    save(version, actor, critic, of_actor, of_critic)
    assert convert("--env_kwargs", f"{{clip_actions: {clip or 'null'}}}") == 0
    seen = far_out()

    def through(network, key, moments):
        return network((seen[key] - moments["_mean"]) / (moments["_std"] + 0.01)).detach()

    expected = through(actor, "policy", of_actor).clamp(-(clip or 1e9), clip or 1e9)
    np.testing.assert_allclose(actions_for(seen), expected, atol=1e-5)
    model = rl_lightning.PPO.load_from_checkpoint("model_3.ckpt", trust_code=True)
    values, _ = model.critic(model.critic.normalizer(seen), None)
    torch.testing.assert_close(values, through(critic, "critic", of_critic))
    spread = model.policy.head.log_std().exp() * model.policy.transform[0]
    torch.testing.assert_close(spread, torch.full((2,), 0.3))


def test_what_cannot_be_matched_is_refused_by_name(capsys, folder):
    save(5, mlp(8, 2), mlp(7, 1), {}, {})
    assert convert() == 2
    assert "reads 8 numbers" in capsys.readouterr().err
    torch.save({"model_state_dict": {"memory_a.rnn.weight_ih_l0": torch.zeros(1)}}, "model_3.pt")
    assert convert() == 2
    assert "only a plain MLP can, and it has memory_a.rnn" in capsys.readouterr().err
    (folder / "model_3.pt").write_text("text")
    assert convert() == 2
    assert "is not a model that rsl_rl saved" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["PPO", "SAC"])
def test_a_policy_that_rsl_rl_trained_acts_alike_and_trains_on(algorithm, folder):
    runners = pytest.importorskip("rsl_rl.runners")
    if algorithm == "SAC" and not hasattr(runners, "OffPolicyRunner"):
        pytest.skip("SAC came with rsl_rl 6")
    from tensordict import TensorDict

    class Theirs(Robot):
        def get_observations(self):
            return TensorDict(super().get_observations(), [ENVS])

    network = {"hidden_dims": [16, 8], "activation": "tanh", "obs_normalization": True}
    is_ppo, groups = algorithm == "PPO", {"actor": ["policy", "height"], "critic": ["critic"]}
    distribution = {
        "class_name": "GaussianDistribution" if is_ppo else "SquashedGaussianDistribution"
    }
    own = {"rnd_cfg": None} if is_ppo else {"num_warmup_transitions": 64, "batch_size": 32}
    config = {
        "save_interval": 100,
        "num_steps_per_env": 8,
        "obs_groups": groups,
        "algorithm": {"class_name": algorithm, "symmetry_cfg": None, **own},
        "actor": {"class_name": "MLPModel", "distribution_cfg": distribution, **network},
        "critic": {"class_name": "MLPModel" if is_ppo else "QMLPModel", **network},
    }
    (folder / "params/agent.yaml").write_text(
        "actor: {activation: tanh}\nobs_groups:\n  actor: !!python/tuple [policy, height]\n"
    )
    with contextlib.redirect_stdout(io.StringIO()):
        runner = (runners.OnPolicyRunner if is_ppo else runners.OffPolicyRunner)(Theirs(), config)
        runner.learn(4)
    torch.save(runner.alg.save() | {"iter": 3, "infos": None}, "model_3.pt")
    assert convert() == 0
    seen = far_out()
    expected = runner.get_inference_policy()(TensorDict(seen, [200])).detach()
    np.testing.assert_allclose(actions_for(seen), expected, atol=1e-5)
    config = {"init_from": "model_3.ckpt", "model": {"init_args": {"total_steps": 512}}}
    assert rl_lightning.train(config, quiet=True, trust_code=True).env_steps >= 512
