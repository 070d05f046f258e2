"""Ordinary Python and NumPy values, and a comparison that minds their types."""

import collections
import dataclasses
from pathlib import Path

import numpy as np
import torch
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

DTYPES = st.sampled_from(
    ["bool", "int8", "uint64", "float16", "float32", ">f8", "complex64", "U3", "S3", "M8[D]"]
).map(np.dtype)
KEYS = st.one_of(
    st.text(max_size=4),
    st.integers(),
    st.booleans(),
    st.none(),
    st.binary(max_size=3),
    st.tuples(st.integers(0, 3), st.text(max_size=2)),
    st.integers(0, 9).map(np.int64),
    st.sampled_from(["a", "1e6", "null", "010"]).map(np.str_),
)
LEAVES = st.one_of(
    KEYS,
    st.floats(),
    st.complex_numbers(),
    st.sampled_from([Path("a b/é"), range(1, 9, 2), slice(None, 3), bytearray(b"a"), "1e6", "~"]),
    st.dates(),
    st.timedeltas(),
    st.decimals(allow_nan=False),
    st.fractions(),
    st.sets(KEYS, max_size=3),
    st.frozensets(KEYS, max_size=3),
    arrays.arrays(DTYPES, arrays.array_shapes(min_dims=0, min_side=0, max_side=2)),
    arrays.arrays(DTYPES, ()).map(lambda array: array[()]),
)
VALUES = st.recursive(
    LEAVES,
    lambda inner: st.one_of(
        st.lists(inner, max_size=3),
        st.lists(inner, max_size=3).map(tuple),
        st.lists(inner, max_size=3).map(lambda items: collections.deque(items, 5)),
        st.dictionaries(KEYS, inner, max_size=3),
        st.dictionaries(KEYS, inner, max_size=3).map(collections.OrderedDict),
    ),
    max_leaves=6,
)


def assert_identical(got, given):
    assert type(got) is type(given), (got, given)
    if isinstance(given, np.ndarray | np.generic | torch.Tensor):
        assert (got.dtype, got.shape) == (given.dtype, given.shape)
        assert repr(got.tolist()) == repr(given.tolist())
    elif isinstance(given, dict):
        assert_identical(list(got.items()), list(given.items()))
    elif isinstance(given, list | tuple | collections.deque):
        for pair in zip(got, given, strict=True):
            assert_identical(*pair)
    elif isinstance(given, set | frozenset):
        assert sorted(map(repr, got)) == sorted(map(repr, given))
    elif dataclasses.is_dataclass(given):
        assert_identical(vars(got), vars(given))
    else:
        assert repr(got) == repr(given)
