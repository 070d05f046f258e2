"""Getting through large imports quickly."""

import contextlib
import gc
import sys
from collections.abc import Iterator


@contextlib.contextmanager
def importing(module: str) -> Iterator[None]:
    """Pause garbage collection while `module` loads, and exempt what it made from later passes.

    Imports make a million objects that live for ever, which the collector would scan many times.
    """
    if module in sys.modules or not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
