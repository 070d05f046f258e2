"""Getting through large imports quickly."""

import contextlib
import gc
import importlib
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

_SIGNAL = "scipy.signal"


class _UnloadedSignal(ModuleType):
    """Lightning imports torchmetrics, which loads a third of SciPy only to look for `hamming`."""

    hamming = None

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and name != "__path__":  # `inspect` asks these of every module
            raise AttributeError(name)
        self.withdraw()
        return getattr(importlib.import_module(_SIGNAL), name)

    def withdraw(self) -> None:
        if sys.modules.get(_SIGNAL) is self:
            del sys.modules[_SIGNAL]


@contextlib.contextmanager
def importing(module: str) -> Iterator[None]:
    """Pause garbage collection while `module` loads, and exempt what it made from later passes.

    Imports make a million objects that live for ever, which the collector would scan many times.
    """
    if module in sys.modules or not gc.isenabled():
        yield
        return
    gc.disable()
    sys.modules.setdefault(_SIGNAL, stand_in := _UnloadedSignal(_SIGNAL))
    try:
        yield
    finally:
        stand_in.withdraw()
        gc.freeze()
        gc.enable()
