"""`auto.yaml` builds a tensor simulator once for training and once for playing."""

import pytest

from examples.point_mass import PointMass
from rl_lightning import load_config, train

pytestmark = pytest.mark.usefixtures("folder_with_store")


def test_auto_races_both_locomotion_configs_without_rebuilding_the_simulator():
    built, closed = [], []

    class Counted(PointMass):
        def __init__(self):
            super().__init__(num_envs=256, max_episode_steps=10)
            built.append(self)

        def close(self):
            closed.append(self)

    config = load_config(["--config=auto.yaml", "--model.total_steps=40_000"])
    config["model"]["init_args"] |= {
        "env": {"factory": Counted},
        "network": {"hidden_sizes": [8, 8], "critic_hidden_sizes": [8, 8]},
    }
    rounds = train(config, quiet=True).findings["Rounds"]
    assert "sac" in rounds
    assert "ppo" in rounds
    assert len(built) == 2
    assert sorted(map(id, closed)) == sorted(map(id, built))
