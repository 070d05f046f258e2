"""A file that a run reads may move, but not change."""

from pathlib import Path

import pytest

from rl_lightning import DQN, PPO, InputError, record
from tests.algorithms.running import fit, small, toy
from tests.envs.multi_agent.toy_games import Roles

pytestmark = pytest.mark.usefixtures("empty_folder")


def write_player(seed):
    fit(small(PPO, seed, env=toy(Roles), total_steps=1), save_to="file.ckpt")
    return Path("file.ckpt")


def write_demonstrations(seed):
    Path("file.npz").unlink(missing_ok=True)
    record(lambda _: 0, "CartPole-v1", episodes=3, seed=seed, output="file.npz")
    return Path("file.npz")


def against(path):
    return small(PPO, env=toy(Roles) | {"agents": {"fixed": {0: str(path)}}})


@pytest.mark.parametrize(
    ("write", "make"),
    [
        (write_player, against),
        (write_demonstrations, lambda path: small(DQN, data={"source": str(path)})),
        (
            write_demonstrations,
            lambda path: small(PPO, data={"source": str(path), "cloning_weight": 1}),
        ),
    ],
)
def test_it_is_compared_by_content(write, make):
    fit(make(path := write(0)), max_epochs=2, save_to="half.ckpt")
    moved = path.rename(f"moved{path.suffix}")
    assert fit(make(moved), ckpt_path="half.ckpt").steps == [96, 128]
    with pytest.raises(InputError, match="holds other contents"):
        fit(make(write(10)), ckpt_path="half.ckpt")
