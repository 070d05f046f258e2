"""Putting off large modules that Lightning and MLflow import, and that most runs never use.

Each gets a stand-in with the few names that are taken from it at start-up. Any other use loads
the real module, so a library that changes costs time and nothing else.
"""

import contextlib
import functools
import importlib
import sys
from collections.abc import Callable, Iterator
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_PLOTS, _COMPILER = "torchmetrics.utilities.plot", "torch._dynamo"


class _StandIn(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and name != "__version__":  # `inspect` asks these of every module
            raise AttributeError(name)
        return getattr(_load(self.__name__), name)


class _SubmoduleImporter(MetaPathFinder, Loader):
    """Imports a submodule of a stand-in, once the real package has loaded in its usual order."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        is_deferred = isinstance(sys.modules.get(name.rpartition(".")[0]), _StandIn)
        return ModuleSpec(name, self) if is_deferred else None

    def exec_module(self, module: ModuleType) -> None:
        del sys.modules[module.__name__]
        _load(module.__name__.rpartition(".")[0])
        importlib.import_module(module.__name__)


def _withdraw(module: str) -> None:
    if isinstance(sys.modules.get(module), _StandIn):
        del sys.modules[module]


def _load(module: str) -> Any:
    _withdraw(module)
    return importlib.import_module(module)


def _is_loaded(module: str) -> bool:
    return module in sys.modules and not isinstance(sys.modules[module], _StandIn)


def _plot_function(name: str) -> Callable[..., Any]:
    return lambda *args, **kwargs: getattr(_load(_PLOTS), name)(*args, **kwargs)


class _ClassStandIn(type):
    """Answers `isinstance` for the real class, of which nothing is an instance until it loads."""

    def __instancecheck__(cls, value: object) -> bool:
        module = cls.__module__
        return _is_loaded(module) and isinstance(value, getattr(_load(module), cls.__name__))


def _classes(module: str, *names: str) -> dict[str, type]:
    return {name: _ClassStandIn(name, (), {"__module__": module}) for name in names}


def _disable(function: Any = None, *args: Any, **kwargs: Any) -> Any:
    """Keep the compiler out of a function, from whenever it is loaded."""
    if function is None:
        return lambda function: _disable(function, *args, **kwargs)
    disabled = functools.cache(lambda: _load(_COMPILER).disable(function, *args, **kwargs))

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return (disabled() if _is_loaded(_COMPILER) else function)(*args, **kwargs)

    return call


def _install(module: str, **names: object) -> ModuleType:
    if not any(isinstance(each, _SubmoduleImporter) for each in sys.meta_path):
        sys.meta_path.insert(0, _SubmoduleImporter())
    stand_in = _StandIn(module)
    vars(stand_in).update(names, __path__=[], __spec__=ModuleSpec(module, None))
    sys.modules.setdefault(module, stand_in)
    return stand_in


@contextlib.contextmanager
def _standing_in(module: str, **names: object) -> Iterator[None]:
    """Afterwards, whoever has kept the stand-in gets the real names from it."""
    stand_in = _install(module, **names)
    try:
        yield
    finally:
        _withdraw(module)
        for name in names:
            delattr(stand_in, name)


@contextlib.contextmanager
def _for_lightning() -> Iterator[None]:
    import torch  # noqa: F401  # it has to find its own modules as they are

    # This one stays, as every optimizer's step asks for it.
    compiled = _classes(_COMPILER, "OptimizedModule")
    _install(_COMPILER, **compiled, disable=_disable, graph_break=lambda: None)
    plots = ("plot_single_or_multi_val", "plot_confusion_matrix", "plot_curve")
    types = dict.fromkeys(("_AX_TYPE", "_CMAP_TYPE", "_PLOT_OUT_TYPE"), object)
    with (
        _standing_in("scipy.signal", hamming=None),
        _standing_in(_PLOTS, **types, **{name: _plot_function(name) for name in plots}),
    ):
        yield


def deferring_imports_of(module: str) -> contextlib.AbstractContextManager[None]:
    """Return a context in which `module` loads without those that it has no need of."""
    if module == "mlflow":
        return _standing_in("pandas", **_classes("pandas", "DataFrame", "Series"))
    return _for_lightning() if module == "lightning" else contextlib.nullcontext()
