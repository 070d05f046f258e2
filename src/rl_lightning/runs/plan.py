"""All that is known of a run before it starts, whether it is new or resumed."""

import contextlib
import dataclasses
import os
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch import seed_everything

from rl_lightning.checkpoints.compatibility import check_resume, saved_init_args
from rl_lightning.checkpoints.format import SECTION, read_checkpoint
from rl_lightning.config.command_line import check_config
from rl_lightning.config.files import dump_yaml, read_config
from rl_lightning.config.merge import merge
from rl_lightning.config.model import algorithm_class, build_algorithm
from rl_lightning.config.run import RunConfig
from rl_lightning.config.trainer import DEFAULTS
from rl_lightning.config.trust import check_trusted
from rl_lightning.core.arguments import arguments_of, parameters_of
from rl_lightning.core.errors import InputError
from rl_lightning.core.saved_settings import complete, non_default_keys
from rl_lightning.core.settings import SettingError, as_plain, flatten
from rl_lightning.engine.algorithm import Algorithm
from rl_lightning.runs.folder import CONFIG, LAST, ROOT, last_checkpoints
from rl_lightning.runs.origin import RUN_KEY, Origin

# Settings that make a run longer or shorter, or look different, but not another run.
_INCIDENTAL = (
    "model.init_args.total_steps",
    "trainer.max_epochs",
    "trainer.max_steps",
    "trainer.max_time",
    "trainer.enable_progress_bar",
    "run.",
)


@dataclasses.dataclass(frozen=True)
class Plan:
    algorithm: Algorithm
    config: dict[str, Any]
    """With every default of the algorithm filled in."""
    yaml: str
    """The text of config.yaml."""
    run: RunConfig
    origin: Origin | None
    changes: dict[str, tuple[Any, Any]]
    """The old and new value of each setting that differs from the origin's."""

    @property
    def name(self) -> str:
        default = f"{type(self.algorithm).__name__.lower()}-seed{self.config['seed_everything']}"
        return self.run.name or default

    @property
    def params(self) -> dict[str, Any]:
        return {
            **self.algorithm.settings,
            "algorithm": type(self.algorithm).__name__,
            "seed": self.config["seed_everything"],
            "trainer": self.config["trainer"],
        }

    @property
    def non_default_keys(self) -> list[str]:
        parameters = arguments_of(self.algorithm).parameters
        return list(non_default_keys(parameters, self.algorithm.init_args))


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
        "model": {"class_path": algorithm.class_path, "init_args": algorithm.init_args},
        "trainer": as_plain(DEFAULTS | config.get("trainer", {})),
        "run": as_plain(RunConfig.of(config)),
    }


def _saved_config(checkpoint: Mapping[str, Any], cls: type = object) -> dict[str, Any]:
    """With its algorithm's class, the config also has the settings of later releases."""
    model = {
        "class_path": checkpoint[SECTION]["algorithm"],
        "init_args": saved_init_args(checkpoint, parameters_of(cls)),
    }
    return {**checkpoint.get(RUN_KEY, {}).get("config", {}), "model": model}


def _identity(config: Mapping[str, Any], *, any_seed: bool) -> object:
    if name := config.get("run", {}).get("name"):
        return name
    ignored = (*_INCIDENTAL, "seed_everything") if any_seed else _INCIDENTAL
    return {key: value for key, value in flatten(config).items() if not key.startswith(ignored)}


def _completed(config: dict[str, Any], algorithm: Algorithm | None) -> dict[str, Any]:
    """A run's config.yaml, with the settings that were added after it was written."""
    model = config.get("model")
    if algorithm is None or not isinstance(model, dict) or "init_args" not in model:
        return config
    arguments = arguments_of(algorithm)
    taken = {
        name: each for name, each in arguments.parameters.items() if name in arguments.init_args
    }
    return config | {"model": model | {"init_args": complete(taken, model["init_args"])}}


def _latest_like(
    config: Mapping[str, Any] | None, algorithm: Algorithm | None = None, *, any_seed: bool = False
) -> Path | None:
    """The newest last.ckpt of a run with this name or else these settings, or of any run."""
    for path in last_checkpoints():
        if config is None:
            return path
        with contextlib.suppress(InputError):  # a config that someone removed or spoilt
            theirs = _completed(read_config(path.with_name(CONFIG)), algorithm)
            if _identity(theirs, any_seed=any_seed) == _identity(config, any_seed=any_seed):
                return path
    return None


def _changes(
    algorithm: Algorithm, config: Mapping[str, Any], checkpoint: dict[str, Any]
) -> dict[str, tuple[Any, Any]]:
    changes = check_resume(checkpoint, algorithm.class_path, arguments_of(algorithm))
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
            cls = algorithm_class(checkpoint[SECTION]["algorithm"])
            config = merge(_saved_config(checkpoint, cls), config)
    algorithm, resolved = _resolve(config)
    if (
        given == "last"
        and not is_partial
        and (path := _latest_like(resolved, algorithm, any_seed=any_seed))
    ):
        checkpoint = read_checkpoint(path)
    origin, changes = None, {}
    if path is not None and checkpoint is not None:
        if any_seed or "seed_everything" not in config:
            seed = _saved_config(checkpoint).get("seed_everything", resolved["seed_everything"])
            resolved["seed_everything"] = seed
        origin, changes = Origin.of(path, checkpoint), _changes(algorithm, resolved, checkpoint)
    return Plan(algorithm, resolved, dump_yaml(resolved), RunConfig.of(config), origin, changes)
