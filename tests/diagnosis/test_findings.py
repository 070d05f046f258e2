import pytest

from rl_lightning.diagnosis.findings import diagnose
from rl_lightning.envs.config import EnvConfig
from tests.diagnosis.flawed import Flawed


def diagnose_with(flaw):
    return diagnose(EnvConfig(factory=Flawed, kwargs={"flaw": flaw}), steps=30)


def test_a_sound_environment_is_measured():
    diagnosis = diagnose_with(None)
    play = diagnosis.play
    assert (diagnosis.problems, diagnosis.warnings, diagnosis.diverges_at) == ([], [], None)
    assert (play.returns, play.lengths, play.truncations) == ([6] * 10, [3] * 10, 0)
    assert (play.reward.low, play.reward.high, play.reward.mean) == (1, 3, 2)
    assert play.scales["observation"].std == pytest.approx(125**0.5)
    assert [name for name, why in diagnosis.unfit.items() if not why] == ["PPO", "A2C", "DQN"]


@pytest.mark.parametrize(
    ("flaw", "kind", "message"),
    [
        ("nan", "problems", "in observation at 10 steps, first at step 2"),
        ("infinite", "problems", "in the reward at 30 steps, first at step 1"),
        ("unseeded", "warnings", "same seed gives different runs"),
        ("outside", "warnings", "10 observations"),
        ("endless", "warnings", "No episode ended"),
        ("large", "warnings", "1e+04"),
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
