"""Isaac Sim needs a GPU, so these stand in for the calls that Isaac Lab 2.3's source shows."""

import sys
from types import SimpleNamespace as Parts

import gymnasium
import pytest
import torch
from gymnasium import spaces

from rl_lightning import PPO, InputError
from rl_lightning.envs.backends import isaaclab
from tests.algorithms.running import fit, small

ENV = {"backend": "isaaclab", "id": "Isaac-Drift-v0", "num_envs": 4}


class Drift(gymnasium.Env):
    is_vector_env, max_episode_length, common_step_counter, device = True, 5, 0, "cpu"
    single_action_space = spaces.Box(-float("inf"), float("inf"), (1,))
    single_observation_space = spaces.Dict(policy=single_action_space, critic=single_action_space)

    def __init__(self, cfg, render_mode=None, **kwargs):
        self.cfg, self.num_envs = cfg, cfg.scene.num_envs
        self.observation_space, self.action_space = (
            self.single_observation_space,
            self.single_action_space,
        )
        cfg.events.append("scene")

    def reset(self, seed=None, options=None):
        self.episode_length_buf = torch.zeros(self.num_envs, dtype=torch.long)
        return dict.fromkeys(("policy", "critic"), torch.zeros(self.num_envs, 1)), {}

    def step(self, actions):
        self.common_step_counter += 1
        self.episode_length_buf += 1
        cut = self.episode_length_buf >= 5
        self.episode_length_buf[cut] = 0
        seen = dict.fromkeys(("policy", "critic"), actions)
        log = {"Curriculum/steps": self.common_step_counter, "friction": self.cfg.scene.friction}
        return seen, actions[:, 0], cut & False, cut, {"log": log}


@pytest.fixture
def events(monkeypatch):
    events = []

    def launcher(**arguments):
        events.append(arguments)
        monkeypatch.setitem(sys.modules, "omni.usd", Parts())
        return Parts(app=Parts(close=lambda: None))

    def parse_env_cfg(task, device, num_envs):
        return Parts(scene=Parts(num_envs=num_envs, friction=1.0), events=events)

    def load_cfg_from_registry(task, key):
        return Parts(clip_actions=2.0, obs_groups={"policy": ["policy"], "critic": ["critic"]})

    utils = Parts(parse_env_cfg=parse_env_cfg, load_cfg_from_registry=load_cfg_from_registry)
    monkeypatch.setitem(sys.modules, "isaaclab.app", Parts(AppLauncher=launcher))
    monkeypatch.setitem(sys.modules, "isaaclab_tasks.utils", utils)
    spec = gymnasium.envs.registration.EnvSpec(
        ENV["id"], Drift, disable_env_checker=True, kwargs={"rsl_rl_cfg_entry_point": ""}
    )
    monkeypatch.setitem(gymnasium.registry, ENV["id"], spec)
    monkeypatch.setattr(isaaclab, "_scene", {})
    return events


def test_training_and_evaluation_share_one_scene(events):
    env = ENV | {"kwargs": {"scene": {"friction": 0.5}}}
    watch = fit(model := small(PPO, env=env, evaluation={"every": 32}))
    assert events == [{"headless": True, "device": "cpu", "enable_cameras": False}, "scene"]
    assert [field.key for field in (*model.policy.fields, *model.critic.fields)] == [
        "policy",
        "critic",
    ]
    assert model.policy.actions.transform[3, 0] == 2
    assert set(watch.curve("eval/mean_length")) == {5}
    assert set(watch.curve("task/friction")) == {0.5}
    # An epoch is 8 steps of each env, and evaluation does not move a curriculum on.
    assert torch.tensor(watch.curve("task/Curriculum/steps")).diff().tolist() == [8, 8, 8]


def test_mistakes_are_named(events):
    with pytest.raises(InputError, match=r"env\.kwargs\.scene\.frictoin.*did you mean friction"):
        small(PPO, env=ENV | {"kwargs": {"scene.frictoin": 2}})
    with pytest.raises(InputError, match="contradicts isaaclab"):
        small(PPO, env=ENV | {"max_open": 2})


@pytest.mark.parametrize("backend", ["isaaclab", "mjlab", "playground"])
def test_a_missing_package_says_how_to_install_it(backend, monkeypatch):
    for name in ("isaaclab.app", "mjlab.tasks.registry", "mujoco_playground"):
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(InputError, match=r"is missing; install"):
        small(PPO, env=ENV | {"backend": backend})
