import gymnasium
import numpy as np
import pytest

from rl_lightning.core.errors import InputError
from rl_lightning.envs.minigrid import MiniGridCells
from rl_lightning.spaces.observations import describe_observations

wrappers = pytest.importorskip("minigrid.wrappers")


@pytest.mark.parametrize("view", [gymnasium.Wrapper, wrappers.FullyObsWrapper])
def test_cells_are_categories_that_hold_every_code(view):
    env = MiniGridCells(view(gymnasium.make("MiniGrid-DoorKey-5x5-v0")))
    fields, unsupported = describe_observations(env.observation_space)
    assert {field.key: field.kind for field in fields}["image"] == "discrete"
    assert list(unsupported) == ["mission"]
    env.reset(seed=0)
    for action in np.random.default_rng(0).integers(7, size=100):
        assert env.step(action)[0]["image"] in env.observation_space["image"]


def test_other_environments_are_refused():
    with pytest.raises(InputError, match="needs a MiniGrid task"):
        MiniGridCells(gymnasium.make("CartPole-v1"))
