"""What the user gave comes back, or is asked for by name."""

import collections
import dataclasses
import io
import logging
import threading
from pathlib import Path

import gymnasium
import lightning
import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import rl_lightning
from rl_lightning import PPO, InputError, load_config, load_policy, train
from rl_lightning.__main__ import main
from rl_lightning.settings.encoding import SettingsEncoder, decode
from rl_lightning.settings.merge import merge
from tests import toys
from tests.algorithms.running import QUIET, Watch, fit, small, toy
from tests.fitting import saved_step, tiny
from tests.settings.values import VALUES, assert_identical

pytestmark = pytest.mark.usefixtures("empty_folder")

SEEN = []
KWARGS = {"goal": (3, 0), "walls": {(1, 2): {"a"}}, "prices": np.arange(5_000, dtype=np.float32)}


class Keeper(toys.Spaces):
    def __init__(self, observation_space=toys.LINE, action_space=toys.TWO, **kwargs):
        super().__init__(observation_space, action_space)
        SEEN.append(kwargs)


class Tagged(gymnasium.Wrapper):
    def __init__(self, env, tag):
        super().__init__(env)
        SEEN[-1] = SEEN[-1] | {"tag": tag}


class Shaped(PPO):
    def __init__(self, corner=(0, 0), sizes: tuple[int, ...] = (1,), **kwargs):
        super().__init__(**kwargs)
        self.corner, self.sizes = corner, sizes


def config(kwargs, *options, **env):
    env = {"id": None, "factory": Keeper, "kwargs": kwargs} | env
    return merge(
        tiny("--trainer.logger=false", "--model.total_steps=64", *options), {"model.env": env}
    )


def assert_gives(expected, action):
    SEEN.clear()
    result = action()
    assert SEEN
    for kwargs in SEEN:
        assert_identical(kwargs, expected)
    return result


def test_kwargs_survive_every_way_of_coming_back():
    wrappers = [{"class_path": Tagged, "init_args": {"tag": b"\0"}}]
    given_config, expected = config(KWARGS, wrappers=wrappers), KWARGS | {"tag": b"\0"}
    first = assert_gives(expected, lambda: train(given_config))
    path, yaml = first.checkpoint, first.folder / "config.yaml"
    assert "goal: py:(3, 0)" in yaml.read_text()
    assert yaml.stat().st_size < 5_000
    assert_gives(expected, lambda: rl_lightning.evaluate(path, episodes=1))
    assert_gives(expected, lambda: PPO.load_from_checkpoint(io.BytesIO(path.read_bytes())))
    for steps, resumed in [
        (128, {"ckpt_path": path}),
        (192, given_config | {"ckpt_path": "last"}),
        (256, load_config([f"--config={yaml}", "--ckpt_path=last"])),
    ]:
        assert_gives(expected, lambda: train(resumed | {"model.total_steps": steps}))  # noqa: B023
        assert saved_step(path) == steps
    with pytest.raises(InputError, match=r"env\.kwargs\.goal cannot change .* --init_from"):
        train({"ckpt_path": path, "model.env.kwargs.goal": [3, 0]})


def test_a_subclass_and_an_evaluation_get_their_own_values_back():
    model = Shaped(
        corner=(1, np.int8(2)),
        sizes=(3, 4),
        env=Keeper,
        total_steps=1,
        evaluation={"env_kwargs": {"goal": (0, 1)}},
    )
    trainer = lightning.Trainer(**QUIET)
    trainer.strategy.connect(model)
    trainer.save_checkpoint("shaped.ckpt")
    again = Shaped.load_from_checkpoint("shaped.ckpt")
    assert_identical((again.corner, again.sizes), ((1, np.int8(2)), (3, 4)))
    assert_gives({"goal": (0, 1)}, lambda: rl_lightning.evaluate("shaped.ckpt", episodes=1))


def test_what_cannot_be_saved_trains_is_named_once_and_is_asked_for(caplog, capsys):
    lock = threading.Lock()  # which cannot even be copied
    with caplog.at_level(logging.WARNING):
        path = train(config({"lock": lock, "goal": (1,)}), quiet=True).checkpoint
    assert all(kwargs["lock"] is lock for kwargs in SEEN[-3:])
    assert caplog.text.count("cannot hold env.kwargs.lock (_thread.lock)") == 1
    for command in ("evaluate", "fit"):
        assert main([command, f"--ckpt_path={path}"]) == 2
        assert "does not hold env.kwargs.lock (_thread.lock); give" in capsys.readouterr().err
    with pytest.raises(InputError, match=r"does not hold env\.kwargs\.lock"):
        train(load_config([f"--config={path.with_name('config.yaml')}"]))
    again = {"lock": lock}
    rl_lightning.evaluate(path, episodes=1, env_kwargs=again)
    PPO.load_from_checkpoint(path, env={"kwargs": again})
    train({"ckpt_path": path, "model.total_steps": 128, "model.env.kwargs.lock": lock})
    assert (saved_step(path), SEEN[-1]) == (128, {"lock": lock, "goal": (1,)})


def test_a_lambda_is_asked_for_before_any_talk_of_trust(capsys):
    fit(small(PPO, env=lambda: Keeper(), total_steps=1), save_to="lambda.ckpt")
    assert main(["evaluate", "--ckpt_path=lambda.ckpt"]) == 2
    error = capsys.readouterr().err
    assert "env.factory (" in error
    assert "env=make_env" in error
    assert "trust_code" not in error
    assert rl_lightning.evaluate("lambda.ckpt", env=Keeper, episodes=1).episodes == 1
    assert PPO.load_from_checkpoint("lambda.ckpt", env=Keeper).env.num_envs == 8


def test_an_override_does_not_hide_code_that_a_checkpoint_names():
    fit(small(PPO, total_steps=1), save_to="named.ckpt")
    checkpoint = torch.load("named.ckpt")
    env = collections.OrderedDict(
        checkpoint["hyper_parameters"]["env"], id=None, factory="os.getcwd"
    )
    checkpoint["hyper_parameters"]["env"] = env
    torch.save(checkpoint, "named.ckpt")
    with pytest.raises(InputError, match=r"asks to run os\.getcwd"):
        train({"ckpt_path": "named.ckpt", "model.env.workers": 0})


def test_an_object_in_the_trainer_section_is_used_as_given_and_asked_for_on_resume():
    watch, profiler = Watch(), lightning.pytorch.profilers.PassThroughProfiler()
    objects = {"trainer.callbacks": [watch], "trainer.profiler": profiler}
    path = train(tiny("--trainer.logger=false") | objects).checkpoint
    assert watch.steps[-1] == 256
    with pytest.raises(InputError, match=r"trainer\.callbacks.*Watch"):
        train({"ckpt_path": path, "model.total_steps": 320})
    train({"ckpt_path": path, "model.total_steps": 320} | objects)
    assert watch.steps[-1] == 320


@dataclasses.dataclass
class Percent:
    share: float

    def __post_init__(self):
        self.share /= 100


@dataclasses.dataclass
class Derived:
    width: dataclasses.InitVar[int]


@pytest.mark.parametrize("value", [Percent(50), Derived(3)])
def test_a_value_that_would_not_read_back_is_asked_for(value):
    fit(small(PPO, env=toy(Keeper, fee=value), total_steps=1), save_to="kept.ckpt")
    with pytest.raises(InputError, match="fee"):
        rl_lightning.evaluate("kept.ckpt", trust_code=True)


def test_an_integer_box_without_bounds_comes_back_without_them():
    box = spaces.Box(-np.inf, np.inf, (2,), np.int64)
    assert not decode(SettingsEncoder().value(box), {}).is_bounded("below")


@pytest.mark.parametrize("text", ["array([1],'U400000000')", "Box(0, 1, (99999, 99999))"])
def test_a_short_text_cannot_ask_for_much_memory(text):
    with pytest.raises(InputError, match="the limit is"):
        decode(f"py:{text}", {})


def test_a_fit_leaves_torchs_threads_as_it_found_them():
    before = torch.get_num_threads()
    fit(small(PPO, total_steps=1, runtime={"threads": before + 1, "matmul_precision": "medium"}))
    assert (torch.get_num_threads(), torch.get_float32_matmul_precision()) == (before, "highest")


KEYS = st.sampled_from(["a", "a.b", "py:1", 0, 7, (1, 2), b"k", 0.5, np.str_("n"), np.int64(3)])
LEAF_SPACES = st.sampled_from(
    [
        lambda: spaces.Discrete(3, start=-1),
        lambda: spaces.MultiDiscrete([[2, 3]]),
        lambda: spaces.MultiBinary(2),
        lambda: spaces.Box(-1, 3, (2,)),
        lambda: spaces.Box(0, np.inf, (), np.float64),
        lambda: spaces.Box(-2, 5, (1, 2), np.int16),
    ]
).map(lambda make: make())
SPACES = st.recursive(
    LEAF_SPACES,
    lambda inner: st.one_of(
        st.lists(inner, min_size=1, max_size=2).map(spaces.Tuple),
        st.dictionaries(KEYS, inner, min_size=1, max_size=3).map(
            lambda entries: spaces.Dict(list(entries.items()))
        ),
    ),
    max_leaves=4,
)


def over_spaces_and_kwargs(examples):
    how = {"derandomize": True, "deadline": None, "database": None}
    limits = settings(max_examples=examples, suppress_health_check=list(HealthCheck), **how)
    return lambda test: limits(given(SPACES, SPACES, VALUES)(test))


def train_save_load_and_act(observations, actions, value):
    kwargs = {"observation_space": observations, "action_space": actions, "value": value}
    model = small(PPO, env={"id": None, "factory": Keeper, "kwargs": kwargs}, total_steps=16)
    fit(model, save_to="any.ckpt")
    assert torch.load("any.ckpt", weights_only=True)
    policy = load_policy("any.ckpt")
    observations.seed(0)
    for deterministic in (True, False):
        assert policy.act(observations.sample(), deterministic) in actions
    assert_gives({"value": value}, lambda: rl_lightning.evaluate(Path("any.ckpt"), episodes=1))


@over_spaces_and_kwargs(12)
def test_any_spaces_and_kwargs_train_save_load_and_act(observations, actions, value):
    train_save_load_and_act(observations, actions, value)


@pytest.mark.slow
@over_spaces_and_kwargs(120)
def test_many_more_of_them(observations, actions, value):
    train_save_load_and_act(observations, actions, value)
