import pytest

from rl_lightning import EnvConfig, InputError
from rl_lightning.checkpoints.format import SECTION
from rl_lightning.checkpoints.overlay import SettingsFile, overlay
from rl_lightning.settings.encoding import SettingsEncoder, decode
from rl_lightning.settings.history import changes

FILE = SettingsFile({SECTION: {}}, "x.ckpt", False, "give it")
ENV = {"id": "A-v0", "factory": None, "kwargs": {"size": 1, "road": {"lanes": 2, "cars": 3}}}


@pytest.mark.parametrize("as_values", [False, True])
@pytest.mark.parametrize(
    ("saved", "given", "expected"),
    [
        ({"a": {"b": 1, "c": [2]}}, {"a": {"c": [3]}}, {"a": {"b": 1, "c": [3]}}),
        ({"env": ENV}, {"env": {"factory": "f.g"}}, {"env": ENV | {"id": None, "factory": "f.g"}}),
        (
            {"env": ENV},
            {"env": {"kwargs": {"size": 5}}},
            {"env": ENV | {"kwargs": ENV["kwargs"] | {"size": 5}}},
        ),
        (
            {"class_path": "rl_lightning.A", "init_args": {"x": 1}},
            {"class_path": "a.B"},
            {"class_path": "a.B"},
        ),
        (
            {"class_path": "rl_lightning.A", "init_args": {"x": 1}},
            {"y": 2},
            {"class_path": "rl_lightning.A", "init_args": {"x": 1, "y": 2}},
        ),
    ],
)
def test_settings_are_laid_over_saved_ones(saved, given, expected, as_values):
    assert overlay(saved, given, FILE, as_values=as_values) == expected


def test_a_flag_reaches_into_a_kwarg_and_a_python_value_replaces_it():
    given = {"env": {"kwargs": {"road": {"lanes": 4}}}}
    roads = [
        overlay({"env": ENV}, given, FILE, as_values=x)["env"]["kwargs"]["road"]
        for x in (False, True)
    ]
    assert roads == [{"lanes": 4, "cars": 3}, {"lanes": 4}]


@pytest.mark.parametrize(
    ("factory", "message"), [("os.system", "asks to run"), ("py:unsaved('a.B')", "does not hold")]
)
def test_only_what_stays_in_force_has_to_be_held_and_trusted(factory, message):
    saved = {"env": {"id": None, "factory": factory, "size": "py:(1, 2)"}}
    with pytest.raises(InputError, match=message):
        overlay(saved, {}, FILE)
    given = {"env": {"id": "py:A-v0"}}
    expected = {"id": "py:A-v0", "factory": None, "size": (1, 2)}
    assert overlay(saved, given, FILE, as_values=True) == {"env": expected}


def test_a_subclasss_env_argument_of_format_2_is_read_and_has_not_changed():
    today = SettingsEncoder().value(EnvConfig(id="A-v0"))
    saved = today.replace("envs.config.AgentsConfig", "envs.multi_agent.config.AgentsConfig")
    assert saved != today
    assert decode(saved, {}) == EnvConfig(id="A-v0")
    assert not list(changes({}, {"held_out": saved}, {"held_out": today}))
