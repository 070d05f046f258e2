"""From a value to its text."""

import collections
import dataclasses
import datetime
import decimal
import enum
import fractions
import functools
import hashlib
import io
import pathlib
import sys
import types
import uuid
from collections.abc import Iterable
from typing import Any

import numpy as np

from rl_lightning.core.literals import Blobs

MAX_TEXT = 20_000
MAX_ARRAY_BYTES = 2**28
_MAX_WRITTEN_OUT = 1_000

BUILTIN_TYPES = (bool, int, float, complex, str, bytes, list, tuple, dict, set)
_BY_TEXT = (decimal.Decimal, fractions.Fraction, uuid.UUID)
_BY_ISO_FORMAT = (datetime.date, datetime.datetime, datetime.time)


class UnsavableError(Exception):
    """No text could bring this value back."""


def name_of(value: Any) -> str:
    """The dotted name of a function, a class or an enum's member, or else of the value's class."""
    if isinstance(value, enum.Enum):
        return f"{name_of(type(value))}.{value.name}"
    named = value if isinstance(getattr(value, "__qualname__", None), str) else type(value)
    return f"{getattr(named, '__module__', None)}.{named.__qualname__}"


def is_importable(value: Any) -> bool:
    """Whether its name leads back to it, unlike that of a lambda or of a local class."""
    module = str(getattr(value, "__module__", None))
    attributes = name_of(value).removeprefix(f"{module}.").split(".")
    try:
        return functools.reduce(getattr, attributes, sys.modules.get(module)) is value
    except AttributeError:
        return False


class Writer:
    def __init__(self) -> None:
        self.blobs: Blobs = {}

    def write(self, value: Any) -> str:
        try:
            text = self._text(value)
        except RecursionError:  # it holds itself
            raise UnsavableError from None
        return text if len(text) <= MAX_TEXT else self._store("stored", text.encode())

    def _store(self, kind: str, content: bytes) -> str:
        digest = hashlib.sha256(content).hexdigest()[:32]
        self.blobs[digest] = content
        return f"{kind}({digest!r})"

    def _items(self, values: Iterable[Any]) -> str:
        return ", ".join(map(self._text, values))

    def _call(self, name: str, /, *values: Any) -> str:
        return f"{name}({self._items(values)})"

    def _text(self, value: Any) -> str:
        for writer in (self._builtin, self._standard, self._numpy, self._library, self._named):
            if (text := writer(value)) is not None:
                return text
        raise UnsavableError

    def _builtin(self, value: Any) -> str | None:
        kind = type(value)
        if kind is int and value.bit_length() > 1000:  # Python limits the decimal digits
            return hex(value)
        if value is None or value is ... or kind in (bool, int, float, str, bytes):
            return repr(value)
        if kind is list:
            return f"[{self._items(value)}]"
        if kind is tuple:
            return f"({self._items(value)}{',' * (len(value) == 1)})"
        if kind is dict:
            pairs = (f"{self._text(key)}: {self._text(item)}" for key, item in value.items())
            return f"{{{', '.join(pairs)}}}"
        if kind in (set, frozenset):  # sorted, as their order differs between processes
            return f"{kind.__name__}([{', '.join(sorted(map(self._text, value)))}])"
        if kind in (range, slice):
            return self._call(kind.__name__, value.start, value.stop, value.step)
        if kind is complex:
            return self._call("complex", value.real, value.imag)
        if kind is bytearray:
            return self._call("bytearray", bytes(value))
        is_builtin_type = any(value is each for each in BUILTIN_TYPES)
        return self._call("type", value.__name__) if is_builtin_type else None

    def _standard(self, value: Any) -> str | None:
        kind = type(value)
        if kind in (pathlib.PosixPath, pathlib.WindowsPath):
            return self._call("Path", value.as_posix())
        if kind in (*_BY_TEXT, pathlib.PurePosixPath, pathlib.PureWindowsPath):
            return self._call(kind.__name__, str(value))
        if kind in _BY_ISO_FORMAT:
            has_fixed_zone = isinstance(getattr(value, "tzinfo", None), datetime.timezone | None)
            return self._call(kind.__name__, value.isoformat()) if has_fixed_zone else None
        if kind is datetime.timedelta:
            return self._call("timedelta", value.days, value.seconds, value.microseconds)
        if kind in (collections.OrderedDict, collections.Counter):
            return self._call(kind.__name__, dict(value))
        if kind is collections.defaultdict:
            return self._call("defaultdict", value.default_factory, dict(value))
        if kind is collections.deque:
            return self._call("deque", list(value), value.maxlen)
        return self._call("SimpleNamespace", vars(value)) if kind is types.SimpleNamespace else None

    def _numpy(self, value: Any) -> str | None:
        if isinstance(value, np.dtype):
            is_simple = value.kind in "biufcSUmMO"
            return self._call("dtype", str(value)) if is_simple else None
        if isinstance(value, type) and value in np.sctypeDict.values():
            return self._call("numpy_type", value.__name__)
        if isinstance(value, np.generic) and type(value).__module__ == "numpy":
            if _is_exact_as_text(value.dtype) and value.dtype.kind != "U":
                return self._call(value.dtype.name, value.item())
            return self._call("scalar", np.asarray(value))
        if type(value) not in (np.ndarray, np.memmap) or value.nbytes > MAX_ARRAY_BYTES:
            return None
        if value.dtype == object:
            return self._call("object_array", value.ravel().tolist(), value.shape)
        if _is_exact_as_text(value.dtype) and 0 < value.size <= _MAX_WRITTEN_OUT:
            return self._call("array", value.tolist(), str(value.dtype))
        if value.dtype.hasobject:
            return None
        file = io.BytesIO()
        np.save(file, np.asarray(value, order="C"), allow_pickle=False)
        if file.tell() <= _MAX_WRITTEN_OUT:
            return self._call("npy", file.getvalue())
        return self._store("stored_array", file.getvalue())

    def _library(self, value: Any) -> str | None:
        """Gymnasium's spaces and torch's tensors, without importing either."""
        kind = type(value)
        if kind.__module__.startswith("gymnasium.spaces."):
            match kind.__name__:
                case "Box":
                    bounds = [_bound(value.low), _bound(value.high)]
                    return self._call("Box", *bounds, value.shape, str(value.dtype))
                case "Discrete":
                    return self._call("Discrete", int(value.n), int(value.start), str(value.dtype))
                case "MultiDiscrete":
                    return self._call("MultiDiscrete", value.nvec, value.start)
                case "MultiBinary":
                    return self._call("MultiBinary", value.n)
                case "Tuple":
                    return self._call("Tuple", list(value.spaces))
                case "Dict":
                    return self._call("Dict", list(value.spaces.items()))
        match name_of(kind):
            case "torch.Tensor" if value.is_cpu and not value.requires_grad:
                try:
                    return self._call("tensor", value.numpy())
                except (TypeError, RuntimeError):  # NumPy has no such type or layout
                    return None
            case "torch.dtype" | "torch.device":
                return self._call(f"torch_{kind.__name__}", str(value).removeprefix("torch."))
        return None

    def _named(self, value: Any) -> str | None:
        if is_importable(value):
            return self._call("imported", name_of(value))
        if not is_importable(kind := type(value)):
            return None
        if isinstance(value, tuple) and hasattr(value, "_asdict"):
            return self._call("instance", name_of(kind), dict(value._asdict()))
        if dataclasses.is_dataclass(kind):
            fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(kind)}
            # Its constructor must be all that there is to it.
            is_whole = getattr(value, "__dict__", fields).keys() == fields.keys()
            if is_whole and all(field.init for field in dataclasses.fields(kind)):
                return self._call("instance", name_of(kind), fields)
        return None


def _is_exact_as_text(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biuU" or dtype.char in "efdFD"


def _bound(bound: np.ndarray) -> Any:
    is_uniform = bound.size and bound.dtype.kind != "b" and (bound == bound.flat[0]).all()
    return bound.flat[0].item() if is_uniform else bound
