import collections
import dataclasses
import threading

import numpy as np
import pytest

from rl_lightning import EnvConfig, NetworkConfig
from rl_lightning.core.errors import InputError
from rl_lightning.settings.merge import merge

LOOP = []
LOOP.append(LOOP)
KWARGS = {
    "lock": threading.Lock(),
    "prices": np.zeros(3),
    "goal": (3, 0),
    "counts": collections.defaultdict(int),
    "rows": [[1], [2]],
    "loop": LOOP,
    "languages": {"C++": 1, "class_path": "text"},
}


def kwargs_of(config):
    return config["model"]["init_args"]["env"]["kwargs"]


@pytest.mark.parametrize(
    "settings",
    [
        {"model": {"env": {"kwargs": KWARGS}}},
        {"model.env.kwargs": KWARGS},
        {f"model.env.kwargs.{name}": value for name, value in KWARGS.items()},
    ],
)
def test_kwargs_are_passed_on_as_they_are(settings):
    config = merge({}, merge(merge({}, settings), {"model.gamma": 0.9}))
    assert [id(value) for value in kwargs_of(config).values()] == list(map(id, KWARGS.values()))


def test_the_arguments_of_a_wrapper_keep_their_types():
    arguments = {"shape": (8, 8), "lock": KWARGS["lock"]}
    config = merge({}, {"model.env.wrappers": ({"class_path": "a.B", "init_args": arguments},)})
    config = merge(config, {"model.env.wrappers+": "a.C"})
    first, second = config["model"]["init_args"]["env"]["wrappers"]
    assert (first["init_args"], second) == (arguments, {"class_path": "a.C"})


def test_the_configs_that_are_merged_stay_as_they_were():
    base = merge({}, {"model.env.kwargs": {"map": {"size": 4}}, "trainer.callbacks": ["A"]})
    merged = merge(base, {"model.env.kwargs.map.holes": 2})
    merged["trainer"]["callbacks"].append("B")
    assert kwargs_of(merged) == {"map": {"size": 4, "holes": 2}}
    assert (kwargs_of(base), base["trainer"]) == ({"map": {"size": 4}}, {"callbacks": ["A"]})


def test_a_dotted_key_changes_one_value_of_a_group_from_python():
    env, network = EnvConfig(id="Acrobot-v1"), NetworkConfig(hidden_sizes=(7,))
    config = {"model": {"init_args": {"env": env, "network": network}}}
    changes = {"model.network.activation": "relu", "model.env.num_envs": 3}
    merged = merge(config, changes)["model"]["init_args"]
    assert NetworkConfig(**merged["network"]) == NetworkConfig(hidden_sizes=(7,), activation="relu")
    assert EnvConfig(**merged["env"]) == EnvConfig(id="Acrobot-v1", num_envs=3)


@pytest.mark.parametrize(("env", "key"), [("Acrobot-v1", "id"), (dict, "factory")])
def test_a_dotted_key_keeps_an_env_that_was_given_in_short(env, key):
    merged = merge({"model": {"init_args": {"env": env}}}, {"model.env.num_envs": 3})
    assert merged["model"]["init_args"]["env"] == {key: env, "num_envs": 3}


@dataclasses.dataclass(slots=True)
class Proportional:
    gain: float = 1.0


def test_a_mapping_replaces_a_dataclass_of_the_users_whole():
    config = {"model": {"init_args": {"controller": Proportional()}}}
    merged = merge(config, {"model.controller": {"class_path": "pid.PID"}})
    assert merged["model"]["init_args"]["controller"] == {"class_path": "pid.PID"}


def test_an_object_in_place_of_an_env_is_kept_to_be_refused_by_name():
    merged = merge({"model": {"init_args": {"env": (env := object())}}}, {"model.env": {}})
    assert merged["model"]["init_args"]["env"] == {"factory": env}


def test_a_setting_that_holds_itself_is_refused():
    with pytest.raises(InputError, match="nested too deeply"):
        merge({}, {"trainer.callbacks": LOOP})
