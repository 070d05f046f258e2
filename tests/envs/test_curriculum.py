"""Reaching the training envs, by hand and from the config."""

import lightning
import pytest
from gymnasium.vector import SyncVectorEnv

import rl_lightning
from rl_lightning import A2C, PPO, InputError
from tests import toys
from tests.algorithms.running import assert_same_weights, fit, small, toy
from tests.envs.adjustable import Levels
from tests.envs.batched.simulators import TensorWalks


def levels():
    return SyncVectorEnv([Levels] * 2, autoreset_mode="SameStep")


class AtStart(lightning.Callback):
    def __init__(self, check):
        self.check = check

    def on_train_start(self, trainer, model):
        self.check(model.envs)


LIMITED = {"class_path": "gymnasium.wrappers.TimeLimit", "init_args": {"max_episode_steps": 9}}
SOURCES = [toy(Levels) | {"wrappers": [LIMITED]}, toy(Levels) | {"workers": 1}, toy(levels)]


@pytest.mark.parametrize("env", SOURCES)
def test_a_callback_reaches_the_training_envs(env):
    def check(envs):
        envs.set_attr("level", 7)
        assert envs.get_attr("level") == (7, 7)
        with pytest.raises(AttributeError, match="levle"):
            envs.get_attr("levle")
        envs.set_attr("level", [1, 2])
        assert envs.call("doubled", plus=1) == (3, 5)
        assert envs.call_first("doubled", 10) in (12, 14)

    watch = fit(small(A2C, env=env | {"info_metrics": ["stats.level"]}), AtStart(check))
    assert set(watch.curve("rollout/stats.level")) == {1.5}
    assert set(watch.curve("rollout/episode_return")) == {3}


def test_a_batch_has_one_attribute_for_all_its_envs():
    def check(envs):
        envs.set_attr("gives_finals", "yes")
        assert envs.get_attr("gives_finals") == ("yes",) * 3
        with pytest.raises(InputError, match="one gives_finals for all"):
            envs.set_attr("gives_finals", [1, 2, 3])

    fit(small(A2C, env=toy(TensorWalks), total_steps=1), AtStart(check))


def test_compiled_envs_say_how_to_reach_them():
    with pytest.raises(InputError, match=r"set env\.compiled to false"):
        fit(small(A2C), AtStart(lambda envs: envs.set_attr("gravity", 1)))


def test_a_schedule_sets_the_attribute_before_each_rollout_but_not_in_evaluation():
    env = toy(Levels) | {"schedules": {"level": {"start": 0, "end": 8}}}
    watch = fit(small(A2C, env=env, evaluation={"every": 64}, runtime={"epoch_steps": 16}))
    assert watch.curve("rollout/episode_return") == [2 * level for level in range(8)]
    assert watch.curve("curriculum/level") == list(range(8))
    assert watch.curve("eval/mean_return") == [0, 0]


def test_lessons_advance_on_their_metric_and_survive_a_resume(tmp_path):
    def model():
        lessons = {"level": {"values": [1, 2, 3, 4], "threshold": 0.9, "min_steps": 64}}
        return small(PPO, env=toy(Levels) | {"lessons": lessons}, total_steps=256)

    whole = fit(unbroken := model())
    assert whole.curve("curriculum/level") == [1, 1, 2, 2, 3, 3, 3, 3]
    assert whole.curve("curriculum/level_lesson") == [0, 0, 1, 1, 2, 2, 2, 2]
    assert whole.curve("rollout/success_rate") == [1, 1, 1, 1, 0, 0, 0, 0]
    fit(model(), max_epochs=3, save_to=tmp_path / "half.ckpt")
    rest = fit(resumed := model(), ckpt_path=tmp_path / "half.ckpt")
    assert rest.curve("rollout/episode_return") == [4, 6, 6, 6, 6]
    assert_same_weights(unbroken, resumed)


LESSON = {"values": [1, 2], "threshold": 1}


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ({"schedules": {"levle": {"start": 1}}}, "env.schedules.levle: .* no attribute levle"),
        ({"lessons": {"level": LESSON | {"metric": "rollout/succes"}}}, "mean success_rate"),
        ({"lessons": {"level": LESSON | {"metric": "eval/mean_return"}}}, "needs evaluations"),
        ({"lessons": {"level": LESSON | {"threshold": [1, 2]}}}, "should be one number"),
        ({"lessons": {"level": LESSON}, "schedules": {"level": {"start": 1}}}, "contradicts"),
        ({"info_metrics": ["episode_return"]}, "cannot be the name of a metric"),
    ],
)
def test_a_mistake_is_refused_before_training(env, message):
    with pytest.raises(InputError, match=message):
        fit(small(A2C, env=toy(Levels) | env))


def test_a_key_that_never_comes_is_named_once(caplog):
    fit(small(A2C, env=toy(Levels) | {"info_metrics": ["levle"]}))
    assert caplog.text.count("env.info_metrics needs rollout/levle") == 1


@pytest.mark.slow
@pytest.mark.usefixtures("folder_with_store")
def test_the_recipe_solves_what_plain_training_does_not():
    def success_rate(*options):
        config = rl_lightning.load_config(["--config", "recipes/curriculum.yaml", *options])
        checkpoint = rl_lightning.train(config, quiet=True).checkpoint
        return rl_lightning.evaluate(checkpoint, episodes=100).success_rate

    assert success_rate() > 0.9
    assert success_rate("--model.env.lessons=null") < 0.1


class Stubborn(toys.Spaces):
    @property
    def level(self):
        return 0

    def set_level(self, level):
        raise AssertionError("it was called")


@pytest.mark.parametrize(
    ("name", "what"), [("level", "read-only property"), ("set_level", "method")]
)
def test_a_schedule_on_what_cannot_be_set_is_refused(name, what):
    with pytest.raises(InputError, match=rf"schedules\.{name}: {name} is a {what}"):
        small(PPO, env=toy(Stubborn) | {"schedules": {name: {"start": 1}}})
