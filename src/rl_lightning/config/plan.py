"""Turning a config into an algorithm and its resolved settings, for a new run or a resumed one."""

import contextlib
import os
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch import seed_everything

from rl_lightning.algorithms.base import Algorithm
from rl_lightning.algorithms.resume import check_resume
from rl_lightning.checkpoints.format import SECTION, read_checkpoint
from rl_lightning.config.files import dump_yaml, read_config
from rl_lightning.config.load import check_config
from rl_lightning.config.merge import merge
from rl_lightning.config.model import build_algorithm
from rl_lightning.config.trainer import DEFAULTS
from rl_lightning.config.trust import check_trusted
from rl_lightning.errors import InputError
from rl_lightning.settings import SettingError, as_plain, flatten
from rl_lightning.tracking.config import RunConfig
from rl_lightning.tracking.folder import CONFIG, LAST, ROOT, last_checkpoints
from rl_lightning.tracking.origin import RUN_KEY, Origin
from rl_lightning.tracking.plan import Plan

# Settings that make a run longer or shorter, or look different, but not another run.
_INCIDENTAL = (
    "model.init_args.total_steps",
    "trainer.max_epochs",
    "trainer.max_steps",
    "trainer.max_time",
    "trainer.enable_progress_bar",
    "run.",
)


def _seed(given: int | bool | None) -> int:
    if type(given) is int:
        return given
    # Ranks that Lightning starts inherit the seed that rank 0 drew.
    inherited = os.environ.get("PL_GLOBAL_SEED") if "LOCAL_RANK" in os.environ else None
    return int(inherited) if inherited else secrets.randbelow(2**31)


def _resolve(config: Mapping[str, Any]) -> tuple[Algorithm, dict[str, Any]]:
    seed = seed_everything(_seed(config.get("seed_everything", 0)), verbose=False)
    algorithm = build_algorithm(config.get("model", {}))
    return algorithm, {
        "seed_everything": seed,
        "model": {"class_path": algorithm.class_path, "init_args": algorithm.settings},
        "trainer": as_plain(DEFAULTS | config.get("trainer", {})),
        "run": as_plain(RunConfig.of(config)),
    }


def _saved_config(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    model = {
        "class_path": checkpoint[SECTION]["algorithm"],
        "init_args": checkpoint["hyper_parameters"],
    }
    return {**checkpoint.get(RUN_KEY, {}).get("config", {}), "model": model}


def _identity(config: Mapping[str, Any], *, any_seed: bool) -> object:
    if name := config.get("run", {}).get("name"):
        return name
    ignored = (*_INCIDENTAL, "seed_everything") if any_seed else _INCIDENTAL
    return {key: value for key, value in flatten(config).items() if not key.startswith(ignored)}


def _latest_like(config: Mapping[str, Any] | None, *, any_seed: bool = False) -> Path | None:
    """The newest last.ckpt of a run with this name or else these settings, or of any run."""
    for path in last_checkpoints():
        if config is None:
            return path
        with contextlib.suppress(InputError):  # a config that someone removed or spoilt
            theirs = read_config(path.with_name(CONFIG))
            if _identity(theirs, any_seed=any_seed) == _identity(config, any_seed=any_seed):
                return path
    return None


def _changes(
    algorithm: Algorithm, config: Mapping[str, Any], checkpoint: dict[str, Any]
) -> dict[str, tuple[Any, Any]]:
    changes = check_resume(checkpoint, algorithm.class_path, algorithm.settings)
    if RUN_KEY in checkpoint:
        old, new = (
            flatten({**each, "model": None}) for each in (_saved_config(checkpoint), config)
        )
        changes |= {
            key: (old.get(key), new.get(key))
            for key in old | new
            if old.get(key) != new.get(key) and not key.startswith("run.tags")
        }
    if "seed_everything" in changes:
        was = changes["seed_everything"][0]
        problem = f"cannot change on resume, as the saved generators carry on; it was {was}"
        raise SettingError("seed_everything", problem)
    return changes


def make_plan(config: Mapping[str, Any], *, trust_code: bool = False) -> Plan:
    """Check the model's settings and any checkpoint. Nothing is written.

    A config that names no algorithm is laid over the config that its checkpoint holds.
    """
    check_config(config)
    config = merge({}, config)
    given, checkpoint = config.pop("ckpt_path", None), None
    path = None if given in (None, "last") else Path(given).expanduser()
    is_partial = "class_path" not in config.get("model", {})
    any_seed = type(config.get("seed_everything", 0)) is not int
    if given == "last" and is_partial:
        path = _latest_like(config if RunConfig.of(config).name else None)
        if path is None:
            raise InputError(f"--ckpt_path last found no such run with a {LAST} in {ROOT}/")
    if path is not None:
        path = path / LAST if path.is_dir() else path
        checkpoint = read_checkpoint(path)
        if is_partial:
            if not trust_code:
                check_trusted(_saved_config(checkpoint), path)
            config = merge(_saved_config(checkpoint), config)
    algorithm, resolved = _resolve(config)
    if given == "last" and not is_partial and (path := _latest_like(resolved, any_seed=any_seed)):
        checkpoint = read_checkpoint(path)
    origin, changes = None, {}
    if path is not None and checkpoint is not None:
        if any_seed or "seed_everything" not in config:
            seed = _saved_config(checkpoint).get("seed_everything", resolved["seed_everything"])
            resolved["seed_everything"] = seed
        origin, changes = Origin.of(path, checkpoint), _changes(algorithm, resolved, checkpoint)
    return Plan(algorithm, resolved, dump_yaml(resolved), RunConfig.of(config), origin, changes)
