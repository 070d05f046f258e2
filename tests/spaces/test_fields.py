"""Which arrays count as images, and how to say otherwise."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary

from rl_lightning import InputError
from rl_lightning.spaces.observations import describe_observations, describe_readings

LARGEST = np.finfo(np.float32).max


@pytest.mark.parametrize(
    ("space", "encoder_input"),
    [
        (Box(0, 1, (12, 8, 8), np.uint8), (12, 8, 8)),
        (Box(0, 1, (8, 8, 12)), (12, 8, 8)),
        (Box(0, 1, (8, 8, 111), bool), (111, 8, 8)),
        (Box(0, 1, (6, 7, 12), np.int8), (12, 6, 7)),
        (Box(0, 1, (14, 10, 9), np.int8), (14, 10, 9)),
        (Box(0, 1, (4, 4, 16), np.uint8), (16, 4, 4)),
        (Box(0, 1, (2, 12, 8, 8)), (24, 8, 8)),
        (Box(0, 255, (3, 10, 100), np.uint8), (3, 10, 100)),
        (Box(0, 255, (210, 160, 3), np.uint8), (3, 210, 160)),
        (Box(0, 255, (4, 84, 84)), (4, 84, 84)),
        (Box(0, 65535, (20, 30, 1), np.uint16), (1, 20, 30)),
    ],
    ids=str,
)
def test_pixels_and_board_planes_are_images(space, encoder_input):
    ((field,), _) = describe_observations(space)
    assert (field.kind, field.input_shape) == ("image", encoder_input)


@pytest.mark.parametrize("bounds", [(-np.inf, np.inf), (0, np.inf), (0, LARGEST), (0, 5000)])
@pytest.mark.parametrize("shape", [(5, 6, 5), (2, 9, 9, 3)])
def test_floats_beyond_the_range_of_pixels_are_vectors(bounds, shape):
    assert describe_observations(Box(*bounds, shape))[0][0].kind == "vector"


def test_the_guess_is_shown_and_can_be_overridden():
    space = Dict(a=Box(0, 1, (5, 6, 7)), b=MultiBinary((2, 5, 5)), c=Discrete(3))
    assert describe_readings(describe_observations(space)[0]) == (
        "Reading a as a 6×7 image with 5 channels, b as a vector of 50 from shape (2, 5, 5), "
        "c as a one-hot vector of 3 (env.read_as changes that)."
    )
    a, b, _ = describe_observations(space, {"a": "channels_last", "b": "image"})[0]
    assert (a.input_shape, b.kind, b.input_shape) == ((7, 5, 6), "image", (2, 5, 5))
    assert describe_observations(space, {"a": "vector"})[0][0].kind == "vector"


@pytest.mark.parametrize(
    ("read_as", "message"),
    [
        ({"price": "vector"}, "env.read_as: no key price; did you mean prices"),
        ({"prices": "image"}, r"env.read_as.prices: image does not fit the shape \(4,\)"),
        ({"side": "vector"}, "only to a Box"),
    ],
)
def test_an_override_that_cannot_apply_is_refused(read_as, message):
    with pytest.raises(InputError, match=message):
        describe_observations(Dict(prices=Box(0, 1, (4,)), side=Discrete(2)), read_as)
