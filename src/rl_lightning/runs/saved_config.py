"""The config that a checkpoint holds, as the base of a new one."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rl_lightning.checkpoints.format import SECTION
from rl_lightning.checkpoints.saved_arguments import StoredValues, saved_init_args
from rl_lightning.checkpoints.trust import check_trusted
from rl_lightning.config.merge import merge
from rl_lightning.config.model import HOW_TO_GIVE, algorithm_class
from rl_lightning.core.arguments import parameters_of
from rl_lightning.core.literals.decoding import refuse_missing
from rl_lightning.runs.origin import RUN_KEY


def saved_config(checkpoint: Mapping[str, Any], cls: type = object) -> dict[str, Any]:
    """With its algorithm's class, the config also has the settings of later releases."""
    model = {
        "class_path": checkpoint[SECTION]["algorithm"],
        "init_args": saved_init_args(checkpoint, parameters_of(cls)),
    }
    return {**checkpoint.get(RUN_KEY, {}).get("config", {}), "model": model}


def _in_force(saved: Any, merged: Any) -> Any:
    """`saved`, without the text that an override has replaced."""
    if isinstance(saved, str):
        return saved if isinstance(merged, str) and merged == saved else None
    if type(saved) is dict and type(merged) is dict:
        return {key: _in_force(saved[key], merged[key]) for key in saved if key in merged}
    if type(saved) is list and type(merged) is list:
        is_extended = len(merged) >= len(saved)
        return list(map(_in_force, saved, merged)) if is_extended else merged
    return saved if merged is saved else None


def check_usable(
    saved: Mapping[str, Any],
    merged: Mapping[str, Any],
    checkpoint: Mapping[str, Any],
    path: Path,
    *,
    trust_code: bool,
) -> None:
    """Refuse what `merged` keeps of `saved`, if it is missing or names others' code."""
    kept, blobs = _in_force(saved, merged), StoredValues(checkpoint)
    refuse_missing(kept, blobs, path, HOW_TO_GIVE)
    if not trust_code:
        check_trusted(kept, path, blobs)


def _with_one_source(config: dict[str, Any]) -> dict[str, Any]:
    """A new id or factory takes the place of the saved one, whichever of the two that was."""
    env = config.get("model", {}).get("init_args", {}).get("env")
    if isinstance(env, dict) and (env.get("id") or env.get("factory")):
        return merge({"model": {"init_args": {"env": {"id": None, "factory": None}}}}, config)
    return config


def over_checkpoint(
    config: dict[str, Any],
    checkpoint: Mapping[str, Any],
    path: Path,
    *,
    trust_code: bool,
    without: tuple[str, ...] = (),
) -> dict[str, Any]:
    """`config` laid over the checkpoint's own, but for the dotted keys in `without`."""

    def laid_over(cls: type) -> tuple[dict[str, Any], dict[str, Any]]:
        saved = merge(saved_config(checkpoint, cls), {})
        for key in without:
            section, _, name = key.rpartition(".")
            (saved.get(section, {}) if section else saved).pop(name, None)
        return saved, merge(saved, as_overrides(_with_one_source(config)))

    check_usable(*laid_over(object), checkpoint, path, trust_code=trust_code)
    return laid_over(algorithm_class(checkpoint[SECTION]["algorithm"]))[1]


def as_overrides(config: Mapping[str, Any]) -> dict[str, Any]:
    """Kwargs under dotted keys, so that each changes one saved entry and keeps the others."""
    config = merge(config, {})
    arguments, dotted = config.get("model", {}).get("init_args", {}), {}
    for group, name in (("env", "kwargs"), ("evaluation", "env_kwargs")):
        settings = arguments.get(group) if isinstance(arguments, dict) else None
        kwargs = settings.get(name) if isinstance(settings, dict) else None
        if kwargs and isinstance(kwargs, dict) and all(str(key).isidentifier() for key in kwargs):
            dotted |= {f"model.{group}.{name}.{key}": value for key, value in kwargs.items()}
            del arguments[group][name]
    return config | dotted
