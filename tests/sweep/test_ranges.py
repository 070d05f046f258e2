import pytest

from rl_lightning.core.errors import InputError
from rl_lightning.sweep.definition import Range, grid_points, parse_space


def test_values_are_read_as_in_a_config():
    arguments = ["a=3e-4,1e6", "b=[64],[64,64]", "c=null,gru", "d=log:1e-5:1e-2", "e=int:1:10"]
    assert parse_space("--search", arguments) == {
        "a": [0.0003, 1_000_000],
        "b": [[64], [64, 64]],
        "c": [None, "gru"],
        "d": Range("log", 1e-5, 1e-2),
        "e": Range("int", 1, 10),
    }


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["a"], "KEY=VALUES"),
        (["a=1", "a=2"], "twice"),
        (["a=log:0:1"], "above 0"),
        (["a=uniform:2:1"], "below the high end"),
        (["a=uniform:1"], "uniform:LOW:HIGH"),
        (["a=int:1:2.5"], "ints"),
        (["a=uniform:x:1"], "floats"),
        (["a=[1"], "--search a"),
    ],
)
def test_mistakes_are_named(arguments, message):
    with pytest.raises(InputError, match=message):
        parse_space("--search", arguments)


def test_grid_points():
    assert grid_points({}) == [{}]
    assert grid_points({"a": [1, 2], "b": [3]}) == [{"a": 1, "b": 3}, {"a": 2, "b": 3}]
