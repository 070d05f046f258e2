"""Each real package on a CPU. docs/simulators.md says how they install."""

import importlib

import lightning
import numpy as np
import pytest
import torch

import rl_lightning
from rl_lightning import InputError
from rl_lightning.__main__ import main

pytestmark = pytest.mark.slow

LIMIT, ENVS = 10, 16
MJLAB = {"backend": "mjlab", "id": "Mjlab-Cartpole-Balance", "num_envs": ENVS}
PLAYGROUND = {"backend": "playground", "id": "CartpoleBalance", "num_envs": ENVS}


def mjlab_env(device="cpu"):
    from mjlab.envs import ManagerBasedRlEnv
    from mjlab.tasks.registry import load_env_cfg

    config = load_env_cfg(MJLAB["id"])
    config.scene.num_envs, config.episode_length_s = ENVS, 0.5
    return ManagerBasedRlEnv(config, device)


def mjlab_for_rsl_rl():
    from mjlab.rl import RslRlVecEnvWrapper

    return RslRlVecEnvWrapper(mjlab_env(), clip_actions=2.0)


def playground_for_rsl_rl():
    from mujoco_playground import registry, wrapper_torch

    task = registry.load(PLAYGROUND["id"], config_overrides={"impl": "jax"})
    return wrapper_torch.RSLRLBraxWrapper(task, ENVS, 0, LIMIT, 1)


def plain_rsl_rl():
    from rsl_rl.env import VecEnv
    from tensordict import TensorDict

    class Drift(VecEnv):
        num_envs, num_actions, max_episode_length, device, cfg = ENVS, 1, LIMIT, "cpu", None

        def __init__(self):
            self.episode_length_buf = torch.zeros(ENVS, dtype=torch.long)

        def get_observations(self):
            return TensorDict(
                policy=torch.randn(ENVS, 3), critic=torch.randn(ENVS, 2), batch_size=[ENVS]
            )

        def step(self, actions):
            self.episode_length_buf += 1
            done = self.episode_length_buf >= LIMIT
            self.episode_length_buf[done] = 0
            return self.get_observations(), -actions[:, 0].abs(), done.long(), {"time_outs": done}

    return Drift()


def maniskill(**kwargs):
    import gymnasium
    from mani_skill.envs.tasks.empty_env import EmptyEnv
    from mani_skill.utils.registration import register_env

    # Its own tasks have coloured objects, which need a GPU even if nothing is drawn.
    @register_env("Lift-v1", max_episode_steps=50, override=True)
    class Lift(EmptyEnv):
        SUPPORTED_REWARD_MODES = ("normalized_dense",)

        def evaluate(self):
            return {"success": self.agent.tcp.pose.p[:, 2] > 2}

        def compute_normalized_dense_reward(self, obs, action, info):
            return self.agent.tcp.pose.p[:, 2]

    return gymnasium.make("Lift-v1", num_envs=1, render_backend="none", **kwargs)


def brax():
    from brax import envs
    from brax.envs.wrappers import gym, torch

    task = envs.create("inverted_pendulum", episode_length=LIMIT, batch_size=ENVS)
    return torch.TorchWrapper(gym.VectorGymWrapper(task))


def made_by(factory, **kwargs):
    return {"factory": f"{__name__}.{factory.__name__}", "kwargs": kwargs}


# The package, the env, the keys that the policy reads, and the largest action.
CASES = {
    "mjlab": ("mjlab", MJLAB | {"kwargs": {"episode_length_s": 0.5}}, ["actor"], np.inf),
    "mjlab-factory": ("mjlab", made_by(mjlab_env), ["actor"], np.inf),
    "mjlab-rsl_rl": ("mjlab", made_by(mjlab_for_rsl_rl), ["actor"], 2),
    "playground": (
        "mujoco_playground",
        PLAYGROUND | {"kwargs": {"episode_length": LIMIT}},
        ["observation"],
        1,
    ),
    "playground-rsl_rl": ("mujoco_playground", made_by(playground_for_rsl_rl), ["state"], 1),
    "rsl_rl": ("rsl_rl", made_by(plain_rsl_rl), ["policy"], np.inf),
    "maniskill": ("mani_skill", made_by(maniskill, max_episode_steps=LIMIT), ["observation"], 1),
    "brax": ("brax.envs.wrappers.gym", made_by(brax), ["observation"], 1),
}


def fit(env, algorithm="PPO", callbacks=(), **settings):
    own = {"rollout": {"steps": 8}} if algorithm == "PPO" else {"replay": {"warmup_steps": 32}}
    settings = {"env": env, "total_steps": 512, "evaluation": {"episodes": 3}, **own, **settings}
    model = {"class_path": f"rl_lightning.{algorithm}", "init_args": settings}
    return rl_lightning.train({"model": model}, callbacks=callbacks, quiet=True)


@pytest.mark.parametrize("name", CASES)
def test_it_fits_evaluates_resumes_and_exports(name, tmp_path, monkeypatch):
    package, env, keys, bound = CASES[name]
    pytest.importorskip(package)
    monkeypatch.chdir(tmp_path)
    run = fit(env)
    policy = rl_lightning.load_policy(run.checkpoint)
    assert [field.key for field in policy.fields] == keys
    assert set(policy.actions.transform[3]) == {bound}
    assert run.verdict is not None
    assert set(run.baselines) == {"random", "constant"}

    scored = rl_lightning.evaluate(run.checkpoint, episodes=2 * ENVS, trust_code=True)
    assert scored.mean_length == LIMIT or name == "brax"  # whose pole falls
    assert len(set(scored.returns)) > ENVS or name in ("brax", "maniskill")  # which pay alike

    more = {"ckpt_path": str(run.checkpoint), "model": {"init_args": {"total_steps": 1024}}}
    assert rl_lightning.train(more, quiet=True, trust_code=True).env_steps == 1024
    assert not main(["export", "--ckpt_path", str(run.checkpoint), "--output", "policy.onnx"])
    assert (tmp_path / "policy.onnx").exists()


@pytest.mark.parametrize("name", ["mjlab", "playground"])
def test_sac_needs_only_the_name_of_a_task_which_is_built_twice(name, tmp_path, monkeypatch):
    package, env, *_ = CASES[name]
    pytest.importorskip(package)
    monkeypatch.chdir(tmp_path)
    backend = importlib.import_module(f"rl_lightning.envs.backends.{name}")
    make, built, logged = backend.make, [], set()

    def counted(*args, **kwargs):
        built.append(kwargs["num_envs"])
        return make(*args, **kwargs)

    class Names(lightning.Callback):
        def on_report(self, trainer, algorithm, metrics):
            logged.update(metrics)

    monkeypatch.setattr(backend, "make", counted)
    run = fit(env, "SAC", [Names()])
    assert built == [ENVS, ENVS]
    assert rl_lightning.load_policy(run.checkpoint).actions.transform[2:, 0].tolist() == [-1, 1]
    assert {"task/Episode_Reward/smooth_reward", "task/reward/upright"} & logged


@pytest.mark.parametrize(("package", "env"), [("mjlab", MJLAB), ("mujoco_playground", PLAYGROUND)])
def test_a_misspelt_task_or_setting_is_named(package, env):
    pytest.importorskip(package)
    with pytest.raises(InputError, match=f"did you mean {env['id']}"):
        rl_lightning.PPO(env=env | {"id": env["id"][:-1]}, total_steps=1)
    with pytest.raises(InputError, match=r"kwargs\.episode_len\b.*did you mean episode_length"):
        rl_lightning.PPO(env=env | {"kwargs": {"episode_len": 1}}, total_steps=1)


def test_success_in_maniskill_is_reported_and_ends_nothing():
    pytest.importorskip("mani_skill")
    from rl_lightning.envs.batched import access
    from rl_lightning.envs.config import EnvConfig
    from rl_lightning.experience.source_choice import describe_copy, first_copy

    with first_copy(EnvConfig(factory=maniskill)) as (source, batch):
        info = describe_copy(source, batch)
        assert (info.max_episode_steps, info.reports_success) == (50, True)
        assert access.call(batch, "control_mode", (), {}) == ["pd_joint_delta_pos"]
        task, flags = batch.env.unwrapped, iter([True] + [False] * 60)
        task.evaluate = lambda: {"success": torch.tensor([next(flags)])}
        steps = [batch.step(torch.zeros(1, 8)) for _ in range(50)]
    assert not any(step.terminated for step in steps)
    assert steps[48].truncated
    assert steps[48].final_info["is_success"]
    assert not steps[49].info["is_success"]


def test_playgrounds_domain_randomisation_reaches_each_env(monkeypatch):
    playground = pytest.importorskip("mujoco_playground")
    import jax

    from rl_lightning.envs.backends.playground import make

    def randomize(model, rng):
        axes = jax.tree.map(lambda leaf: None, model).tree_replace({"opt.gravity": 0})
        scales = jax.vmap(jax.random.uniform)(rng)[:, None] > 0.5
        return model.tree_replace({"opt.gravity": 100 * scales * model.opt.gravity}), axes

    monkeypatch.setattr(playground.registry, "get_domain_randomizer", lambda task: randomize)
    batch = make(PLAYGROUND["id"], ENVS, "cpu", domain_randomization=True)
    batch.reset(seed=0)
    for _ in range(20):
        observations, *_, info = batch.step(torch.zeros(ENVS, 1))
    assert observations.equal(info["final_obs"])
    has_fallen = observations[:, 1] < 0.99
    assert 0 < has_fallen.sum() < ENVS
