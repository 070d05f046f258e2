"""Getting through large imports quickly."""

import contextlib
import gc
import sys
from collections.abc import Iterator

from rl_lightning.core.import_internals import deferring_imports_of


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
        with deferring_imports_of(module):
            yield
    finally:
        gc.freeze()
        gc.enable()
