"""Digests of the code and data that a sweep's scores depend on, beside its config."""

import ast
import contextlib
import hashlib
import inspect
import re
import sys
import sysconfig
from collections import defaultdict
from pathlib import Path
from typing import Any

from rl_lightning.core.validation import flatten
from rl_lightning.envs.config import EnvConfig
from rl_lightning.envs.make import find_spec
from rl_lightning.settings.merge import as_list
from rl_lightning.sweep.definition import digest

_STARTS_A_SWEEP = re.compile(r"^if __name__ ==|\b(run_sweep|Sweep)\(")
_FILES = ("init_from", "model.init_args.data.source")
_OURS = Path(__file__).resolve().parents[1]
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib")).resolve()


def _code_of(path: Path) -> str:
    """Without comments, layout, and the part of a script that starts the sweep."""
    try:
        tree = ast.parse(path.read_bytes())
    except (SyntaxError, ValueError):  # a compiled extension
        return hashlib.sha256(path.read_bytes()).hexdigest()
    return "\n".join(x for x in map(ast.unparse, tree.body) if not _STARTS_A_SWEEP.search(x))


def _module_of(env: EnvConfig) -> str | None:
    maker: Any = env.fmu.reward if env.fmu else env.factory
    if env.id is not None and env.backend in ("gymnasium", "vector"):
        spec = find_spec(env.id)
        maker = spec.entry_point or spec.vector_entry_point
    if isinstance(maker, str):
        return maker.partition(":")[0] if ":" in maker else maker.rpartition(".")[0]
    return getattr(getattr(maker, "func", maker), "__module__", None)


def _is_installed(path: Path) -> bool:
    is_a_package = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    return is_a_package or path.is_relative_to(_OURS) or path.is_relative_to(_STANDARD_LIBRARY)


def loaded_sources(envs: list[EnvConfig], configs: list[dict[str, Any]]) -> dict[str, str]:
    """Return a digest of each of the user's own packages, each env's, and any logged data."""
    wanted, parts = {_module_of(env) for env in envs}, defaultdict[str, set[str]](set)
    uses_script = "main__" in f"{wanted}{configs}"
    for name, module in list(sys.modules.items()):
        if name.endswith("main__") and not uses_script:
            continue
        if not isinstance(file := inspect.getattr_static(module, "__file__", None), str):
            continue
        path = Path(file).resolve()
        if path.is_file() and (name in wanted or not _is_installed(path)):
            package = path.stem if name.endswith("main__") else name.partition(".")[0]
            parts[package].add(_code_of(path))
    named = [flatten(config).get(key) for config in configs for key in _FILES]
    files = (file for each in named for file in as_list(each))
    for path in {Path(each).expanduser() for each in files if isinstance(each, str)}:
        with contextlib.suppress(OSError), path.open("rb") as data:
            parts[path.name].add(hashlib.file_digest(data, "sha256").hexdigest())
    return {name: digest(sorted(each)) for name, each in parts.items()}
