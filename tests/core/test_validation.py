import re

import pytest

import rl_lightning
from rl_lightning import DQN, Component, EnvConfig, InputError, OptimizerConfig, RolloutConfig
from rl_lightning.core.validation import as_plain


def test_counts_may_be_written_as_floats():
    assert RolloutConfig(steps="1e3", window=2e3) == RolloutConfig(steps=1000, window=2000)


@pytest.mark.parametrize(
    ("group", "settings", "message"),
    [
        (RolloutConfig, {"steps": 1.5}, "steps: should be a valid integer"),
        (RolloutConfig, {"steps": True}, "steps: should be a number"),
        (RolloutConfig, {"step": 1}, "step: unknown setting; did you mean steps?"),
        (OptimizerConfig, {"lr": float("nan")}, "lr: should be a finite number"),
        (OptimizerConfig, {"lr": {"start": -1}}, "lr.start: should be greater than or equal to 0"),
        (OptimizerConfig, {"lr": {"end": 1}}, "lr.start: is required"),
        (EnvConfig, {"wrappers": [{"class": "x"}]}, "wrappers[0].class: unknown setting"),
    ],
)
def test_a_bad_value_is_named(group, settings, message):
    with pytest.raises(InputError, match=re.escape(message)):
        group(**settings)


def test_a_dict_keeps_the_algorithms_own_defaults():
    model = DQN(env="CartPole-v1", total_steps=10, network={"hidden_sizes": [4]})
    assert model.policy.config.activation == "relu"


def test_plain_settings_rebuild_the_group():
    config = EnvConfig(id="A-v0", wrappers=[Component(class_path="a.B", init_args={"c": [1]})])
    assert EnvConfig(**as_plain(config)) == config


def test_a_component_must_be_of_the_right_class():
    with pytest.raises(InputError, match="is not a subclass of dict"):
        Component(class_path="os.getcwd").build(dict)


def test_every_public_name_loads():
    assert [
        getattr(rl_lightning, name).__name__ for name in rl_lightning.__all__
    ] == rl_lightning.__all__
