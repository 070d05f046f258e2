"""All that is known of a run before it starts, whether it is new or resumed."""

import dataclasses
import os
import secrets
from collections import ChainMap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch import seed_everything

from rl_lightning.checkpoints.format import SECTION, read_checkpoint
from rl_lightning.checkpoints.overlay import SettingsFile
from rl_lightning.checkpoints.saved_settings import GIVEN, Changes, StoredValues
from rl_lightning.config.assembly import DEFAULTS, HOW_TO_GIVE, build_algorithm, plain_trainer
from rl_lightning.config.command_line import algorithm_settings
from rl_lightning.config.sections import RunConfig, check_config, frozen_parts
from rl_lightning.core.errors import InputError
from rl_lightning.core.validation import SettingError, as_plain, flatten
from rl_lightning.engine.algorithm import Algorithm
from rl_lightning.envs.placement import simulators_on
from rl_lightning.runs.folder import BEST, LAST, ROOT
from rl_lightning.runs.hardware import known_device
from rl_lightning.runs.parent import Notes, Parent, prepare_fine_tuning
from rl_lightning.runs.resuming import (
    INCIDENTAL,
    RUN_KEY,
    Origin,
    chosen_keys,
    is_same_source,
    latest_like,
    latest_named,
    latest_where,
    over_saved_config,
    saved_config,
)
from rl_lightning.settings.arguments import arguments_of
from rl_lightning.settings.encoding import concealed
from rl_lightning.settings.history import non_default_keys
from rl_lightning.settings.merge import merge
from rl_lightning.settings.syntax import dump_yaml

_FINE_TUNING = ("init_from", "freeze")


@dataclasses.dataclass(frozen=True)
class Plan:
    """A run before it starts: its algorithm, its whole config, and what it resumes."""

    algorithm: Algorithm
    config: dict[str, Any]
    """With every default of the algorithm filled in."""
    yaml: str
    """The text of config.yaml."""
    run: RunConfig
    origin: Origin | None
    changes: Changes
    """The old and new value of each setting that differs from the origin's."""
    trainer: dict[str, Any]
    """That section as it was given. Any object in it is only named in `config`."""
    parent: Origin | None = None
    """The checkpoint whose weights a new run starts from."""
    notes: Notes = dataclasses.field(default_factory=Notes)

    @property
    def name(self) -> str:
        """The run's name: `run.name`, or else its algorithm and seed."""
        default = f"{type(self.algorithm).__name__.lower()}-seed{self.config['seed_everything']}"
        return self.run.name or default

    @property
    def params(self) -> dict[str, Any]:
        """The settings to log as MLflow's parameters."""
        return {
            **self.algorithm.settings,
            "algorithm": type(self.algorithm).__name__,
            "seed": self.config["seed_everything"],
            "trainer": self.config["trainer"],
            **{key: self.config[key] for key in _FINE_TUNING if key in self.config},
        }

    @property
    def learns_otherwise(self) -> bool:
        """Whether a resume changes a setting that affects what is learned."""
        keys = (
            key if key.startswith(("trainer.", "run.")) else f"model.init_args.{key}"
            for key in self.changes
        )
        return not all(key.startswith(INCIDENTAL) for key in keys)

    @property
    def non_default_keys(self) -> list[str]:
        """The model's settings that differ from their defaults."""
        parameters = arguments_of(self.algorithm).parameters
        return list(non_default_keys(parameters, self.algorithm.init_args))


def _seed(given: int | bool | None) -> int:
    if type(given) is int:
        return given
    # Ranks that Lightning starts inherit the seed that rank 0 drew.
    inherited = os.environ.get("PL_GLOBAL_SEED") if "LOCAL_RANK" in os.environ else None
    return int(inherited) if inherited else secrets.randbelow(2**31)


def _resolve(
    config: Mapping[str, Any], *checkpoints: Mapping[str, Any] | None
) -> tuple[Algorithm, dict[str, Any]]:
    seed = seed_everything(_seed(config.get("seed_everything", 0)), verbose=False)
    stored: list[Any] = [StoredValues(each) for each in checkpoints if each is not None]
    with simulators_on(known_device(config.get("trainer", {}))):
        algorithm = build_algorithm(config.get("model", {}), ChainMap(*stored))
    fine_tuning = {"init_from": config.get("init_from"), "freeze": frozen_parts(config)}
    return algorithm, {
        "seed_everything": seed,
        **{key: as_plain(value) for key, value in fine_tuning.items() if value},
        "model": {"class_path": algorithm.class_path, "init_args": algorithm.init_args},
        "trainer": plain_trainer(config.get("trainer", {})),
        "run": concealed(as_plain(RunConfig.of(config))),
    }


def _file(given: str | Path) -> Path:
    path = Path(given).expanduser()
    return path / LAST if path.is_dir() else path


def _read(path: Path) -> dict[str, Any]:
    try:
        return read_checkpoint(path)
    except InputError as error:
        if path.name == LAST and (best := path.with_name(BEST)).is_file():
            raise InputError(f"{error}; the run also has {best}") from None
        raise


def _parent(config: Mapping[str, Any], *, may_resume: bool, trust_code: bool) -> Parent:
    path = _file(config["init_from"])
    if may_resume and not path.exists():
        # A run that it started has the same network, which is all that a resume needs of it.
        child = latest_where(lambda theirs: theirs.get("init_from") == str(config["init_from"]))
        path = child or path
    try:
        return Parent(path, read_checkpoint(path), trust_code=trust_code)
    except InputError as error:
        raise SettingError("init_from", str(error)) from None


def _changes(
    algorithm: Algorithm, config: Mapping[str, Any], checkpoint: dict[str, Any]
) -> Changes:
    changes = algorithm.changes_on_resume(checkpoint)
    if RUN_KEY in checkpoint:
        old, new = (
            flatten(concealed({**each, "model": None}))
            for each in (saved_config(checkpoint), config)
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
    if fixed := changes.keys() & _FINE_TUNING:
        key = min(fixed)
        problem = f"cannot change on resume, and was {changes[key][0]}; leave out --ckpt_path"
        raise SettingError(key, f"{problem} to start a new run")
    return changes


def _resumed_path(given: str | Path | None, config: Mapping[str, Any]) -> Path | None:
    """Return the checkpoint to resume, or None if `last` has to be matched to an algorithm."""
    if given != "last":
        return None if given is None else _file(given)
    if "class_path" in config.get("model", {}) or config.get("init_from"):
        return None
    if (path := latest_named(RunConfig.of(config).name)) is None:
        raise InputError(f"--ckpt_path last found no such run with a {LAST} in {ROOT}/")
    return path


def make_plan(config: Mapping[str, Any], *, trust_code: bool = False) -> Plan:
    """Check the model's settings and any checkpoint. Nothing is written.

    A config that names no algorithm is laid over the config that its checkpoint holds.
    """
    loaded, config = config, merge({}, config)
    check_config(config)
    given = config.pop("ckpt_path", None)
    any_seed = type(config.get("seed_everything", 0)) is not int
    path, parent = _resumed_path(given, config), None
    checkpoint = _read(path) if path else None

    is_whole = "class_path" in config.get("model", {})
    own = chosen_keys(loaded)
    if checkpoint and not is_whole:
        config = over_saved_config(config, SettingsFile(checkpoint, path, trust_code, HOW_TO_GIVE))
    elif config.get("init_from"):
        if path and checkpoint:  # it has the parent's network
            parent = Parent(path, checkpoint, trust_code=trust_code)
        else:
            parent = _parent(config, may_resume=given == "last", trust_code=trust_code)
        config = parent.complete(config)
    algorithm, resolved = _resolve(config, checkpoint, parent.checkpoint if parent else None)
    arguments_of(algorithm).given = own
    if given == "last" and not path:
        path = latest_like(resolved, algorithm, any_seed=any_seed)
        checkpoint = _read(path) if path else None

    origin = None
    changes = {}
    start = None
    notes = Notes()
    if path and checkpoint:
        saved = saved_config(checkpoint)
        if not is_whole:
            own |= set(checkpoint[SECTION].get(GIVEN, ()))
        elif not is_same_source(own, checkpoint):  # then another config is meant to apply
            own |= algorithm_settings(config).keys()
        algorithm = algorithm.arranged_for(checkpoint, resumes=True)
        resolved["model"]["init_args"] = algorithm.init_args
        if any_seed or "seed_everything" not in config:
            resolved["seed_everything"] = saved.get("seed_everything", resolved["seed_everything"])
        resolved |= {key: saved[key] for key in _FINE_TUNING if key in saved and key not in config}
        origin = Origin.of(path, checkpoint)
        changes = _changes(algorithm, resolved, checkpoint)
    elif parent:
        if parent.path != _file(config["init_from"]):
            raise SettingError("init_from", f"{config['init_from']} is missing: no checkpoint")
        algorithm = algorithm.arranged_for(parent.checkpoint)
        parent.give_weights(algorithm)
        start = Origin.of(parent.path, parent.checkpoint)
        notes = parent.notes

    prepare_fine_tuning(algorithm, frozen_parts(resolved), has_parent="init_from" in resolved)
    run = RunConfig.of(config)
    trainer = DEFAULTS | config.get("trainer", {})
    if run.cluster is not None or run.cluster_gpus:
        raise SettingError("run.cluster", "is for auto.yaml; a sweep takes --cluster")
    return Plan(
        algorithm, resolved, dump_yaml(resolved), run, origin, changes, trainer, start, notes
    )
