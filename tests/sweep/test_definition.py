import enum

from rl_lightning import load_config
from rl_lightning.sweep import Range, Sweep
from tests.fitting import TINY


class Level(enum.Enum):
    EASY = 1
    HARD = 2


def test_a_fingerprint_stays_what_the_first_release_made_it():
    search = {"model.gamma": Range("uniform", 0.9, 1), "model.network.hidden_sizes": [(4,), (8,)]}
    config = load_config([word for word in TINY if "optimizer.lr" not in word])
    assert Sweep(config=config, search=search).fingerprint == "d79f05c746188157"


def test_python_values_tell_sweeps_apart():
    values = [Level.EASY, Level.HARD, {1}, {2}, {(0, 1): 1}, {(0, 1): 2}, {1: 1, "a": 1}]
    sweeps = [Sweep(config={"model.env.kwargs": {"value": value}}) for value in values]
    assert len({sweep.fingerprint for sweep in sweeps}) == len(values)
