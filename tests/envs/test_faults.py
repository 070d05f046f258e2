"""Environments that go wrong, and mistakes in naming one."""

import multiprocessing
import sys

import gymnasium
import numba
import numpy as np
import pytest
from gymnasium import spaces

from rl_lightning import PPO, CompiledEnv, InputError, RunError
from tests import toys
from tests.algorithms.running import fit, small, toy


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (
            "observation",
            "env 0 returned NaN or infinity in the observation, key 'position', at step 7",
        ),
        ("reward", "env 0 returned NaN or infinity in the reward at step 7"),
        (
            "mask",
            "env 0 returned an action mask with no legal action at step 7.*action_masks false",
        ),
    ],
)
def test_bad_values_stop_the_run_at_once(fault, message, workers):
    with pytest.raises(RunError, match=message):
        fit(small(PPO, env=toy(toys.Faulty, fault=fault) | {"workers": workers}))


def test_a_bug_in_the_env_is_raised_as_it_is():
    with pytest.raises(ZeroDivisionError, match="a bug of my own") as caught:
        fit(small(PPO, env=toy(toys.Faulty, fault="raises")))
    assert caught.value.__notes__ == ["raised in env 0"]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("raises", r"(?s)env worker 0 \(envs 0 to 0\) raised.*toys.py.*a bug of my own"),
        ("dies", r"env worker 0 \(envs 0 to 0\) died with exit code 3"),
    ],
)
def test_a_failing_worker_is_reported_and_none_is_left(fault, message):
    others = set(multiprocessing.active_children())
    with pytest.raises(RuntimeError, match=message):
        fit(small(PPO, env=toy(toys.Faulty, fault=fault) | {"workers": 2}))
    assert set(multiprocessing.active_children()) <= others


@numba.njit
def _reset(state, rng):
    state[0] = 0.0


@numba.njit
def _step(state, action, rng):
    state[0] += 1
    return (np.nan if state[0] == 11 else 1.0), False


@numba.njit
def _observe(state, observation):
    observation[0] = 1.0


def test_a_compiled_env_is_checked_too():
    class Compiled(toys.Constant):
        def compiled(self):
            functions = {"reset": _reset, "step": _step, "observe": _observe}
            return CompiledEnv(state_size=1, read_state=lambda env: [env.time], **functions)

    with pytest.raises(RunError, match="env 0 returned NaN or infinity in the reward at step 11"):
        fit(small(PPO, env=toy(Compiled)))


class OldGym(toys.Constant):
    def step(self, action):
        return self.observe(), 0.0, False, {}


class OldReset(toys.Constant):
    def reset(self):
        return self.observe()


def wrapped(name, **init_args):
    return {"wrappers": [{"class_path": f"gymnasium.wrappers.{name}", "init_args": init_args}]}


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (toy(OldGym), r"step\(\) returned four values.*old Gym"),
        (toy(OldGym) | wrapped("TimeLimit", max_episode_steps=5), "returned four values"),
        (toy(OldReset), r"reset\(\) takes no seed.*old Gym"),
        ({"id": "LunarLander-v2"}, "LunarLander-v3"),
        ({"id": "CartPol-v1"}, "Did you mean: `CartPole`"),
        ({"id": "no_such_module:Env-v0"}, "there is no module no_such_module"),
        ({"id": None}, "env.id: is required"),
        ({"kwargs": {"gravity": 1}}, "env.kwargs: .* 'gravity'"),
        (toy(toys.Constant, size=1), "env.kwargs for Constant"),
        (toy(lambda env=toys.Constant(): env), "a new environment on each call"),
        (toy(dict), "env.factory: returned dict"),
        (wrapped("TimeLimt"), "did you mean TimeLimit"),
        (wrapped("TimeLimit"), "init_args of gymnasium.wrappers.TimeLimit"),
        (wrapped("NormalizeObservation"), "network.normalize_observations"),
        (toy(toys.Spaces, action_space=spaces.Text(3)), "no algorithm can act in a Text space"),
        (
            toy(toys.Spaces, observation_space=spaces.Dict(a=toys.LINE, b=spaces.Text(3))),
            r"no algorithm can read b, a Text space; .*observation_keys: \['a'\]",
        ),
    ],
)
def test_a_mistake_gets_its_cause_and_fix(env, message):
    with pytest.raises(InputError, match=message):
        small(PPO, env=env)


@pytest.mark.parametrize(
    ("env_id", "module", "extra"),
    [
        ("ALE/Pong-v5", "ale_py", "atari"),
        ("MiniGrid-Empty-5x5-v0", "minigrid", "minigrid"),
        ("Hopper-v5", "mujoco", "mujoco"),
        ("LunarLander-v3", "Box2D", "box2d"),
    ],
)
def test_a_missing_simulator_names_its_extra(env_id, module, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    for name in [name for name in sys.modules if name.startswith("gymnasium.envs.box2d")]:
        monkeypatch.delitem(sys.modules, name)
    with pytest.raises(InputError, match=rf'pip install ".\[{extra}\]"'):
        small(PPO, env={"id": env_id})


def test_an_env_in_the_working_folder_is_found(tmp_path, monkeypatch):
    source = "import gymnasium\ngymnasium.register('Mine-v0', 'tests.toys:Counter')\n"
    (tmp_path / "my_own_module.py").write_text(source)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    try:
        watch = fit(small(PPO, env={"id": "my_own_module:Mine-v0", "workers": 1}))
    finally:
        gymnasium.registry.pop("Mine-v0", None)
    assert set(watch.curve("rollout/episode_length")) == {3}
