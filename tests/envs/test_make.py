import sys

import pytest
from gymnasium import wrappers

from rl_lightning import PPO, InputError
from tests import toys
from tests.algorithms.running import small, toy


def stacked(env, size=2):
    return wrappers.FrameStackObservation(env, size)


def forgetful(env):
    stacked(env)


@pytest.mark.parametrize("wrapper", [stacked, f"{__name__}.stacked"])
def test_a_function_may_be_a_wrapper(wrapper):
    model = small(PPO, env=toy(toys.Spaces) | {"wrappers": [wrapper]})
    assert model.policy.fields[0].shape == (2, 1)


@pytest.mark.parametrize(
    ("wrapper", "cause"),
    [
        (forgetful, "forgetful gave NoneType, which is no environment"),
        ("gymnasium.make", "is not a subclass of Wrapper"),  # a checkpoint may name it unasked
    ],
)
def test_what_is_no_wrapper_is_refused(wrapper, cause):
    with pytest.raises(InputError, match=cause):
        small(PPO, env=toy(toys.Spaces) | {"wrappers": [wrapper]})


def test_a_game_that_lacks_a_package_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "chess", None)
    with pytest.raises(InputError, match=r'needs chess; run: pip install "pettingzoo\[classic\]"'):
        small(PPO, env=toy("pettingzoo.classic.chess.chess.env"))
