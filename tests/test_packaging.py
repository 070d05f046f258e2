"""What gets installed: its dependencies, its files, and that it works away from the checkout."""

import ast
import os
import re
import shutil
import site
import subprocess
import sys
import tomllib
import venv
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
SOURCES = ("src", "configs", "examples")


def names(requirements):
    return {re.match(r"[\w.-]+", line)[0].lower().replace("_", "-") for line in requirements}


def imported_modules(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.partition(".")[0]


def declared():
    extras = PROJECT["optional-dependencies"]
    return {"core": names(PROJECT["dependencies"])} | {k: names(v) for k, v in extras.items()}


def test_every_import_is_declared():
    for_users = set().union(*(found for extra, found in declared().items() if extra != "dev"))
    through_mlflow = {"flask", "sqlalchemy"}  # MLflow chooses their versions
    providers = packages_distributions()
    undeclared = {
        (module, path.name)
        for path in (ROOT / "src").rglob("*.py")
        for module in imported_modules(path)
        if module not in {*sys.stdlib_module_names, "rl_lightning", *through_mlflow}
        and not names(providers.get(module, [])) & for_users
    }
    assert not undeclared


def test_every_dependency_has_a_tested_version():
    lines = (ROOT / "constraints.txt").read_text().splitlines()
    tested = names(line for line in lines if "==" in line)
    assert set().union(*declared().values()) - tested == {PROJECT["name"]}


def run(*command, cwd, **variables):
    dropped = ("PYTHONPATH", "MLFLOW_TRACKING_URI")
    env = {key: value for key, value in os.environ.items() if key not in dropped} | variables
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def source(tmp_path):
    """A copy of the project, with uncommitted edits too."""
    copy = tmp_path / "source"
    for folder in SOURCES:
        shutil.copytree(ROOT / folder, copy / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for file in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / file, copy)
    return copy


def built_wheel(source):
    run(sys.executable, "-m", "build", cwd=source)  # by way of the sdist
    (wheel,) = (source / "dist").glob("*.whl")
    return [wheel]


def git_url(source):
    identity = ("-c", "user.name=test", "-c", "user.email=test@localhost")
    for arguments in (["init"], ["add", "."], [*identity, "commit", "--no-gpg-sign", "-m", "Copy"]):
        run("git", *arguments, cwd=source)
    return [f"git+{source.as_uri()}"]


def install(arguments, folder):
    """Install into a new venv, which borrows this one's dependencies to save gigabytes."""
    venv.create(folder, with_pip=True)
    run(folder / "bin/pip", "install", "--no-deps", *arguments, cwd=folder)
    (packages,) = folder.glob("lib/*/site-packages")
    # The .pth files in a folder added like this are not read, so the checkout stays out of reach.
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    return packages / "rl_lightning"


def files(folder, pattern="*"):
    paths = (path for path in folder.rglob(pattern) if path.is_file())
    return {path.relative_to(folder) for path in paths if "__pycache__" not in path.parts}


@pytest.mark.slow
@pytest.mark.parametrize("origin", [built_wheel, git_url])
def test_installed_package_trains_and_writes_only_mlruns(origin, source, tmp_path):
    package = install(origin(source), tmp_path / "venv")
    assert files(package / "configs") == files(source / "configs")
    assert files(package / "examples") == files(source / "examples", "*.py")
    assert (package / "py.typed").exists()
    shutil.rmtree(source)

    work, home = tmp_path / "work", tmp_path / "home"
    work.mkdir()
    home.mkdir()
    python, command = tmp_path / "venv/bin/python", tmp_path / "venv/bin/rl-lightning"
    found = run(python, "-c", "import rl_lightning.examples as e; print(e.__file__)", cwd=work)
    assert Path(found.strip()).is_relative_to(package)
    # Importing Lightning imports matplotlib, which caches its list of fonts.
    run(python, "-c", "import lightning", cwd=work, HOME=str(home))
    caches = files(home)
    fit = ("fit", "--config", "ppo.yaml", "--model.total_steps", "4096")
    run(command, *fit, cwd=work, HOME=str(home))

    assert [path.name for path in work.iterdir()] == ["mlruns"]
    assert {"mlflow.db", "config.yaml", "last.ckpt"} <= {path.name for path in files(work)}
    assert files(home) == caches


@pytest.mark.slow
def test_editable_install_reads_configs_and_examples_from_the_checkout(source, tmp_path):
    package = install(["--editable", source], tmp_path / "venv")
    code = (
        "from rl_lightning import examples;"
        "from rl_lightning.config.command_line import find_config;"
        "print(examples.__file__); print(find_config('ppo.yaml'))"
    )
    found = run(tmp_path / "venv/bin/python", "-c", code, cwd=tmp_path).splitlines()

    assert not package.exists()
    assert [Path(path).resolve() for path in found] == [
        source / "examples/__init__.py",
        source / "configs/ppo.yaml",
    ]
