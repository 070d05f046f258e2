"""Checking a sweep before any run exists, and digesting the code and data that it depends on.

This runs in a process of its own, as it opens environments.
"""

import ast
import contextlib
import hashlib
import inspect
import re
import sys
import sysconfig
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from rl_lightning.algorithms.offline import Offline
from rl_lightning.analysis.logged_run import MINUS_HELD_OUT_LOSS
from rl_lightning.core.errors import InputError
from rl_lightning.core.validation import flatten
from rl_lightning.engine.algorithm import Algorithm
from rl_lightning.envs.config import EnvConfig
from rl_lightning.envs.make import find_spec
from rl_lightning.runs.plan import make_plan
from rl_lightning.runs.training import resolve
from rl_lightning.settings.merge import as_list
from rl_lightning.sweep.definition import Point, Sweep, digest
from rl_lightning.sweep.executor import Ask, Overview, visible_gpus

_STARTS_A_SWEEP = re.compile(r"^if __name__ ==|\b(run_sweep|Sweep)\(")
_FILES = ("init_from", "model.init_args.data.source")
_OURS = Path(__file__).resolve().parents[1]
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib")).resolve()


def _code_of(path: Path) -> str:
    """Return a file's code without comments, layout, or the lines that start the sweep."""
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
    wanted = {_module_of(env) for env in envs}
    parts = defaultdict[str, set[str]](set)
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


def check_trainer_for_sweep(trainer: Mapping[str, Any], who: str = "a sweep") -> None:
    """Refuse several devices, and a Trainer without a logger or checkpoints."""
    devices = trainer["devices"]
    is_single = len(devices) == 1 if isinstance(devices, list) else str(devices) == "1"
    if not is_single or trainer.get("num_nodes", 1) != 1:
        fix = "; use --workers to run several" if who == "a sweep" else ""
        raise InputError(f"{who} trains each run on one device{fix}")
    is_off = False in (trainer.get("logger"), trainer.get("enable_checkpointing"))
    if is_off or trainer.get("barebones") or trainer.get("fast_dev_run"):
        raise InputError(f"{who} needs the trainer's logger and checkpoints; leave them on")


def _gpus_to_share(trainers: Sequence[Mapping[str, Any]], workers: int) -> list[str]:
    """Return the GPUs to share out: none for one worker, or where the user named a device."""
    is_named = any(isinstance(trainer["devices"], list) for trainer in trainers)
    may_use_gpu = any(trainer["accelerator"] in ("auto", "gpu", "cuda") for trainer in trainers)
    is_spread = workers > 1 and may_use_gpu and not is_named
    return visible_gpus(torch.cuda.device_count) if is_spread else []


def _objective(algorithm: Algorithm, is_tuning: bool) -> str:
    """Return the metric that scores a run. An offline algorithm may have no environment to play."""
    if not isinstance(algorithm, Offline) or algorithm.has_env:
        return algorithm.evaluation.metric
    if not algorithm.data.held_out:
        raise InputError(
            "a sweep needs something to score; set model.env.id or model.data.held_out"
        )
    if is_tuning and not algorithm.held_out_loss_is_comparable:
        raise InputError(
            f"the held-out loss of {type(algorithm).__name__} does not say which settings are "
            "better; set model.env.id to score them"
        )
    return MINUS_HELD_OUT_LOSS


def check_configs(task: tuple[Sweep, Sequence[Point]], ask: Ask) -> Overview:
    """Refuse a sweep whose config is bad at any of these points."""
    sweep, points = task
    trainers = []
    algorithms = []
    envs = []
    metrics = set()
    configs = []
    for config in map(sweep.config_at, points):
        plan = make_plan(config)
        with contextlib.closing(plan.algorithm) as algorithm:
            metrics.add(_objective(algorithm, is_tuning=bool(sweep.grid or sweep.search)))
        algorithms.append(type(algorithm).__name__)
        envs.append(algorithm.env)
        configs.append(plan.config)
        if algorithm.env.max_open is not None and sweep.workers > 1:
            raise InputError(
                f"model.env.max_open limits the copies of the environment, and {sweep.workers} "
                "runs at a time would each open their own; use --workers 1, and no cluster"
            )
        if plan.config["trainer"] not in trainers:
            trainers.append(resolve(config)["trainer"])
            check_trainer_for_sweep(trainers[-1])
    if len(metrics) > 1:
        raise InputError("the runs of a sweep need the same model.evaluation.metric")
    gpus = [] if sweep.cluster else _gpus_to_share(trainers, sweep.workers)
    names = [env.name for env in envs]
    return Overview(algorithms[0], names, metrics.pop(), gpus, loaded_sources(envs, configs))
