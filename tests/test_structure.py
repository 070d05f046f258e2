import collections
import importlib
import inspect
import pkgutil
import re
import tomllib
from pathlib import Path
from types import FunctionType

import pytest

from benchmarks.fast_paths import PATHS

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "src/rl_lightning"
SAME_JOB_EVERYWHERE = {"__init__.py", "config.py", "dataset.py", "source.py"}


def test_no_two_modules_share_a_name():
    """A command's file has the command's name."""
    paths = [path for path in PACKAGE.rglob("*.py") if path.parent.name != "commands"]
    counts = collections.Counter(path.name for path in paths)
    assert {name for name, count in counts.items() if count > 1} <= SAME_JOB_EVERYWHERE


def test_the_documented_layers_are_the_enforced_ones():
    contracts = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]
    enforced = [re.findall(r"\w+", layer) for layer in contracts["contracts"][0]["layers"]]
    page = (
        (ROOT / "docs/architecture.md").read_text("utf-8").split("## Layers")[1].split("\n## ")[0]
    )
    cells = re.findall(r"^\| (`.*?) \|", page, re.MULTILINE)
    assert [re.findall(r"\w+", cell) for cell in cells] == enforced


def test_private_parts_of_libraries_are_used_in_one_place_each():
    private = re.compile(
        r"\b(torch|lightning|mlflow|trainer|optimizer)(\.\w+)*\._[a-zA-Z]|\.fit_loop\b"
        r"|^\s*from (torch|lightning|mlflow)[\w.]* import (.*, )?_",
        re.MULTILINE,
    )
    users = {path.name for path in PACKAGE.rglob("*.py") if private.search(path.read_text("utf-8"))}
    assert {name for name in users if not name.endswith("_internals.py")} == set()


@pytest.mark.parametrize("target", sorted({path.patch[0] for path in PATHS if path.patch}))
def test_what_the_benchmark_switches_off_exists(target):
    assert callable(pkgutil.resolve_name(f"rl_lightning.{target}"))


def test_no_two_classes_share_a_name():
    texts = (path.read_text("utf-8") for path in PACKAGE.rglob("*.py"))
    names = [
        name for text in texts for name in re.findall(r"^class ([A-Z]\w*)", text, re.MULTILINE)
    ]
    assert [name for name, count in collections.Counter(names).items() if count > 1] == []


def public_definitions():
    for path in PACKAGE.rglob("[!_]*.py"):
        name = ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts)
        for key, value in vars(importlib.import_module(name)).items():
            if key[0] == "_" or getattr(value, "__module__", None) != name:
                continue
            if inspect.isfunction(value):
                yield f"{name}.{key}", value.__doc__
            elif inspect.isclass(value):
                yield f"{name}.{key}", value.__doc__
                for method, member in vars(value).items():
                    is_inherited = any(hasattr(base, method) for base in value.__mro__[1:])
                    is_own = method[0] != "_" and method != "on_report" and not is_inherited
                    if is_own and isinstance(member, FunctionType | property):
                        yield f"{name}.{key}.{method}", member.__doc__


def test_every_public_definition_has_a_docstring():
    """A method that overrides another, or implements a hook, is described there."""
    definitions = dict(public_definitions())
    assert "rl_lightning.algorithms.ppo.PPO" in definitions
    assert [name for name, docstring in definitions.items() if not docstring] == []
