import json
from pathlib import Path

import gymnasium
import numpy as np
import pytest

from rl_lightning import PPO, InputError, evaluate
from rl_lightning.__main__ import main
from tests import toys
from tests.algorithms.running import assert_same_weights, fit, small, toy


class Heavy(toys.Constant):
    """Pays its gravity at each step, and shows it."""

    def __init__(self, gravity=10.0):
        super().__init__(length=2)
        self.gravity, self.wind = gravity, 0.0

    def observe(self):
        return np.array([self.gravity], np.float32)

    def step(self, action):
        self.reward = self.gravity + self.wind
        return super().step(action)

    def state_dict(self):
        return {"time": self.time}

    def load_state_dict(self, state):
        vars(self).update(state)


class Shuffle(gymnasium.Wrapper):
    def reset(self, **arguments):
        self.unwrapped.gravity = self.np_random.uniform(1, 2)
        return super().reset(**arguments)


gymnasium.register("Heavy-v0", Heavy)
SHUFFLE = [{"class_path": f"{__name__}.Shuffle"}]


@pytest.mark.parametrize(
    "changes", [{"randomize": {"gravity": [1, 2]}}, {"training_wrappers": SHUFFLE}]
)
def test_training_is_randomised_and_evaluation_is_not(changes):
    model = small(PPO, env=toy(Heavy) | changes, evaluation={"every": 64})
    watch = fit(model)
    returns = watch.curve("rollout/episode_return")
    assert 2 < min(returns) < max(returns) < 4
    assert watch.curve("eval/mean_return") == [20, 20]
    assert evaluate(model, env_kwargs={"gravity": 5}).mean_return == 10


def test_a_randomised_run_resumes_exactly(tmp_path):
    env = toy(Heavy) | {"randomize": {"gravity": [1, 2], "wind": [0, 1]}}
    fit(whole := small(PPO, env=env))
    fit(small(PPO, env=env), max_epochs=2, save_to=tmp_path / "half.ckpt")
    fit(resumed := small(PPO, 1, env=env), ckpt_path=tmp_path / "half.ckpt")
    assert_same_weights(resumed, whole)


def test_a_wrapper_does_not_override_what_evaluate_was_asked_for():
    model = small(PPO, env=toy(Heavy) | {"wrappers": SHUFFLE})
    assert evaluate(model, env_kwargs={"gravity": 5}).returns == [10] * 10
    assert 2 < evaluate(model).mean_return < 4


@pytest.mark.parametrize(
    ("ranges", "message"),
    [
        ({"gravty": [1, 2]}, "did you mean gravity"),
        ({"gravity": [2, 1]}, r"env\.randomize"),
        ({"ends": [1, 2]}, "no number"),
    ],
)
def test_a_range_that_would_change_nothing_is_refused(ranges, message):
    with pytest.raises(InputError, match=message):
        small(PPO, env=toy(Heavy) | {"randomize": ranges})


def test_a_grid_covers_kwargs_and_attributes(empty_folder, capsys):
    command = ["evaluate", "random", f"--env={__name__}:Heavy-v0", "--episodes=2"]
    assert main([*command, "--grid", "gravity=1,5", "wind=0,0.5", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert [row["mean_return"] for row in result["grid"]] == [2, 3, 10, 11]
    assert Path(result["picture"]).read_bytes().startswith(b"\x89PNG")
    assert main([*command, "--grid", "gravity=1,5", "--baseline=constant"]) == 0
    assert "unclear" in capsys.readouterr().out
    assert main([*command, "--grid", "wnd=1,2"]) == 2
    assert "did you mean wind" in capsys.readouterr().err
