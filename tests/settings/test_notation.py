import collections
import dataclasses
import datetime
import enum
import io
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, settings

from rl_lightning.core.errors import InputError
from rl_lightning.settings.encoding import SettingsEncoder, decode, missing
from rl_lightning.settings.syntax import dump_yaml, parse_yaml
from tests.settings.values import VALUES, assert_identical

Point = collections.namedtuple("Point", "x y")


class Colour(enum.Enum):
    RED = 1


@dataclasses.dataclass
class Rules:
    goal: tuple
    colour: Colour


def round_trip(value):
    encoder = SettingsEncoder()
    file = io.BytesIO()
    torch.save(parse_yaml(dump_yaml({"value": encoder.value(value)}), "config.yaml"), file)
    file.seek(0)
    saved = torch.load(file, weights_only=True)
    assert not missing(saved, encoder.blobs)
    return decode(saved, encoder.blobs)["value"]


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(VALUES)
def test_any_ordinary_value_comes_back(value):
    assert_identical(round_trip(value), value)


@pytest.mark.parametrize(
    "value",
    [
        "py:(1, 2)",
        {"+": 1, "class_path": "a"},
        np.arange(30_000.0).reshape(3, -1).T,
        (np.ones(5_000, np.uint8), list(range(50_000))),
        np.array([(1, 2.5)], [("a", "i2"), ("b", "f4")]),
        np.array([[1], None, "a"], object),
        np.zeros((0, 3)),
        np.datetime64("2024-01-02"),
        [np.float32, float, np.dtype(">i2"), torch.float16, torch.device("cpu"), 3**5000],
        torch.arange(3),
        datetime.datetime(2024, 1, 2, tzinfo=datetime.UTC),
        collections.defaultdict(list, a=[1]),
        Rules(Point(1, (2,)), Colour.RED),
        [round_trip, torch.nn.ReLU, np.abs if hasattr(np.abs, "__module__") else np.mean],
        spaces.Dict(
            [("z", spaces.Box(-np.inf, np.array([1.0, 2.0]), dtype=float)), (1, spaces.Discrete(2))]
        ),
        spaces.Tuple([spaces.MultiBinary([2, 2]), spaces.MultiDiscrete([2, 3], start=[1, -1])]),
    ],
    ids=lambda value: type(value).__name__,
)
def test_rarer_values_come_back(value):
    assert_identical(round_trip(value), value)


def test_the_notation_is_what_a_person_would_write():
    value = {"goal": (3, 0), "map": Path("a/b"), "sizes": [1, 2], "rate": np.float32(0.5)}
    assert SettingsEncoder().value(value) == {
        "goal": "py:(3, 0)",
        "map": "py:Path('a/b')",
        "sizes": [1, 2],
        "rate": "py:float32(0.5)",
    }


def test_what_cannot_be_saved_is_named():
    loop = []
    loop.append(loop)
    saved = SettingsEncoder().setting(
        {"a": [1, object()], "b": (lambda: 0,), "c": loop, "d": (1,)}, dict
    )
    assert missing(saved, {}) == {
        "a[1]": "builtins.object",
        "b": "builtins.tuple",
        "c": "builtins.list",
    }


@pytest.mark.parametrize(
    "text",
    [
        "__import__('os')",
        "open('file', 'w')",
        "Path('a').touch()",
        "(1, 2",
        "9 ** 9 ** 9",
        "set(range(10000000000))",
        "imported('tests.settings.test_notation.io.open')",
        "instance('pathlib.Path', {})",
        "[" * 500,
    ],
    ids=lambda text: text[:20],
)
def test_text_is_never_run(text):
    with pytest.raises(InputError, match=r"^kwargs\.x: "):
        decode({"kwargs": {"x": f"py:{text}"}}, {})
