"""Tasks that are built to fool a verdict or its advice."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import rl_lightning
from rl_lightning.envs.env_batch import EpisodeResult
from rl_lightning.evaluation.score import Score, margin_over
from tests.fitting import FOLDER, tiny

pytestmark = pytest.mark.usefixtures("empty_folder")


def score(length, per_step, **report):
    episodes = [EpisodeResult(per_step * length - 0.01 * n, length, True, report) for n in range(9)]
    return Score(range(9), episodes, 100)


@pytest.mark.parametrize(
    ("ours", "verdict"),
    [
        (score(3, -1.5), "unclear"),
        (score(3, -1.5, success_rate=1.0), "better"),
        (score(30, -0.99), "better"),
        (score(100, -0.5), "better"),
    ],
    ids=["trips", "reports success", "reaches a goal", "controls better"],
)
def test_a_lead_that_comes_from_ending_alone_is_no_lead(ours, verdict):
    assert margin_over(ours, score(100, -1)).verdict == verdict


class Still(gymnasium.Env):
    """The constant action (1, -1, 0) is the best. With `drift`, each day pays less instead."""

    observation_space, action_space, day = spaces.Box(-1, 1, (1,)), spaces.Box(-1, 1, (3,)), 0

    def __init__(self, length, drift=0.0):
        self.length, self.drift = length, drift

    def reset(self, *, seed=None, options=None):
        self.time, self.day = 0, self.day + 1
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.time += 1
        reward = -self.drift * self.day if self.drift else -np.abs(action - [1, -1, 0]).sum()
        return np.zeros(1, np.float32), float(reward), False, self.time >= self.length, {}


def test_an_env_that_drifts_favours_no_player():
    env = {"factory": Still, "kwargs": {"length": 2, "drift": 1.0}}
    assert rl_lightning.evaluate("random", env, 20, baselines=["random"]).verdict == "unclear"


def test_the_constant_is_searched_for_however_long_episodes_are():
    env = {"factory": Still, "kwargs": {"length": 2000}}
    assert rl_lightning.evaluate("constant", env, 1).mean_return == 0


def test_a_run_that_learned_nothing_says_so_first_until_its_rate_is_mended():
    outcome = rl_lightning.train(tiny("--model.optimizer.lr=1e-7"), quiet=True)
    assert "nothing was learned" in outcome.findings["Verdict"]
    assert outcome.verdict != "better"
    more = ["--model.optimizer.lr=1e-3", "--model.total_steps=512", f"--ckpt_path={FOLDER}"]
    mended = rl_lightning.train(tiny(*more), quiet=True)
    assert "nothing was learned" not in mended.findings["Verdict"]
    assert not [line for line in mended.advice if "too small" in line]


CALLS = []


def fails_later(observation):
    CALLS.append(observation)
    return 0 if len(CALLS) < 5 else 1 / 0


def test_a_baseline_that_raises_is_named_with_its_error():
    CALLS.clear()
    config = tiny(f"--model.evaluation.baselines={__name__}.fails_later")
    outcome = rl_lightning.train(config, quiet=True)
    assert "fails_later raised ZeroDivisionError" in outcome.findings["Baselines"]
    assert not [line for line in outcome.advice if "leads" in line]


def test_a_resume_makes_up_an_only_evaluation_that_failed(monkeypatch):
    config = tiny("--model.evaluation.every=999", "--ckpt_path=last")
    with monkeypatch.context() as broken:
        broken.setattr("rl_lightning.engine.reporting.TrainingEvaluator.score", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            rl_lightning.train(config, quiet=True)
    outcome = rl_lightning.train(config, quiet=True)
    assert outcome.verdict is not None
    assert outcome.best_checkpoint.exists()
