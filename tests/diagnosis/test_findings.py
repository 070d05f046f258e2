import sys
import time
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest

from rl_lightning.diagnosis.findings import diagnose
from rl_lightning.diagnosis.report import describe
from rl_lightning.envs.config import EnvConfig
from tests.diagnosis.flawed import Flawed
from tests.envs.multi_agent.toy_games import Shifts


def diagnose_with(flaw):
    return diagnose(EnvConfig(factory=Flawed, kwargs={"flaw": flaw}), steps=30)


def test_a_sound_environment_is_measured():
    diagnosis = diagnose_with(None)
    play = diagnosis.play
    assert (diagnosis.problems, diagnosis.warnings, diagnosis.diverges_at) == ([], [], None)
    assert (play.returns, play.lengths, play.truncations) == ([6] * 10, [3] * 10, 0)
    assert (play.reward.low, play.reward.high, play.reward.mean) == (1, 3, 2)
    assert play.scales["observation"].std == pytest.approx(125**0.5)
    assert [name for name, why in diagnosis.unfit.items() if why] == ["TD3"]


@pytest.mark.parametrize(
    ("flaw", "kind", "message"),
    [
        ("nan", "problems", "in observation at 10 steps, first at step 2"),
        ("infinite", "problems", "in the reward at 30 steps, first at step 1"),
        ("unseeded", "warnings", "same seed gives different runs"),
        ("outside", "warnings", "10 observations"),
        ("endless", "warnings", "No episode ended"),
        ("zero", "warnings", "Every reward was 0"),
    ],
)
def test_a_flaw_is_found(flaw, kind, message):
    assert message in " ".join(getattr(diagnose_with(flaw), kind))


def test_gymnasiums_checker_is_heard():
    class Unseedable(Flawed):
        def reset(self, *, seed=None, options=None):
            return super().reset()

    [warning] = diagnose(EnvConfig(factory=Unseedable), steps=5).warnings
    assert warning.startswith("Gymnasium's checker")


class Pixels(Flawed):
    observation_space = gymnasium.spaces.Box(0, 255, (6, 6, 1), np.uint8)

    def observe(self):
        if self.time != 2:
            return np.ones((6, 6, 1), np.uint8)
        return {"scaled": np.full((6, 6, 1), 0.5), "shape": np.ones(3)}.get(
            self.flaw, np.ones((6, 6))
        )

    def reset(self, *, seed=None, options=None):
        if self.flaw == "short seed" and (seed or 0) > 2**15:
            raise OverflowError("seed is too large")
        return super().reset(seed=seed)

    def step(self, action):
        *result, info = super().step(action)
        if (self.flaw, self.time) == ("exits", 2):
            sys.exit(0)
        late = {"late mask": {"action_mask": [1, 1]}, "no info": None}
        return *result, late.get(self.flaw, info) if self.time == 2 else info


@pytest.mark.parametrize(
    ("flaw", "message"),
    [
        (
            "scaled",
            "0.5, which uint8 cannot hold, in the observation, key 'observation', at step 2",
        ),
        ("shape", "shape (3,) instead of (6, 6, 1)"),
        ("exits", "sys.exit(0)"),
        ("late mask", "from step() but none from reset()"),
        ("no info", "None as the info"),
        ("short seed", "reset(seed=2147483647) raised OverflowError"),
    ],
)
def test_what_would_stop_training_is_a_problem(flaw, message):
    diagnosis = diagnose(EnvConfig(factory=Pixels, kwargs={"flaw": flaw}), steps=30)
    (problem,) = diagnosis.problems
    assert message in problem
    assert problem in describe(diagnosis)


def test_the_reading_is_shown_and_a_black_image_is_noticed():
    report = describe(diagnose(EnvConfig(factory=Pixels), steps=5))
    assert "read as a 6×6 image with 1 channel" in report
    assert "divided by 255, but it only reached 1" in report


class Robot(Flawed):
    is_open = False

    def __init__(self):
        super().__init__()
        if Robot.is_open:
            raise OSError("the port is in use")
        Robot.is_open = True

    def close(self):
        Robot.is_open = False


def test_one_copy_is_enough():
    (problem,) = diagnose(EnvConfig(factory=Robot), steps=5).problems
    assert "set env.max_open to 1" in problem
    diagnosis = diagnose(EnvConfig(factory=Robot, max_open=1), steps=5)
    assert (diagnosis.problems, diagnosis.warnings, Robot.is_open) == ([], [], False)


@pytest.mark.parametrize("mode", list(gymnasium.vector.AutoresetMode))
def test_a_batch_is_measured_without_its_reset_steps(mode):
    def batch(flaw=None):
        return gymnasium.vector.SyncVectorEnv([Flawed, lambda: Flawed(flaw)], autoreset_mode=mode)

    diagnosis = diagnose(EnvConfig(factory=batch), steps=12)
    assert (diagnosis.problems, diagnosis.warnings) == ([], [])
    assert (set(diagnosis.play.returns), set(diagnosis.play.lengths)) == ({6}, {3})
    (problem,) = diagnose(EnvConfig(factory=batch, kwargs={"flaw": "nan"}), steps=12).problems
    assert "Env 1 returned NaN" in problem


def test_a_game_is_described_by_its_seats():
    report = describe(diagnose(EnvConfig(factory=Shifts), steps=30))
    for text in ("The policy plays early, late", "for a critic", "team_return 43", "No problems"):
        assert text in report


def test_a_slow_environment_gets_progress_and_a_time_budget(monkeypatch, capsys):
    steps = []

    class Slow(Flawed):
        def step(self, action):
            steps.append(action)
            return super().step(action)

    clock = SimpleNamespace(monotonic=lambda: len(steps) / 25, perf_counter=time.perf_counter)
    monkeypatch.setattr("rl_lightning.diagnosis.random_play.time", clock)
    diagnosis = diagnose(EnvConfig(factory=Slow, kwargs={"flaw": None}))
    assert 15 < clock.monotonic() < 25
    assert "time ran out" in describe(diagnosis)
    assert "Random steps: 126 of 2,000" in capsys.readouterr().err
    assert diagnose(EnvConfig(factory=Slow, kwargs={"flaw": None}), steps=500).play.steps == 500
