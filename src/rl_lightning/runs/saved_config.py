"""The config that a checkpoint holds, as the base of a new one."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rl_lightning.checkpoints.format import SECTION
from rl_lightning.checkpoints.overlay import StoredValues, saved_init_args
from rl_lightning.checkpoints.trust import check_trusted
from rl_lightning.config.building import HOW_TO_GIVE, algorithm_class
from rl_lightning.runs.origin import RUN_KEY
from rl_lightning.settings.arguments import parameters_of
from rl_lightning.settings.encoding import refuse_missing
from rl_lightning.settings.merge import merge


def saved_config(checkpoint: Mapping[str, Any], cls: type = object) -> dict[str, Any]:
    """With its algorithm's class, the config also has the settings of later releases."""
    model = {
        "class_path": checkpoint[SECTION]["algorithm"],
        "init_args": saved_init_args(checkpoint, parameters_of(cls)),
    }
    return {**checkpoint.get(RUN_KEY, {}).get("config", {}), "model": model}


def _not_given(merged: Any, given: Any) -> Any:
    """`merged`, with None for each value that is the very one that the user gave."""
    if merged is given:
        return None
    if isinstance(merged, Mapping) and isinstance(given, Mapping):
        return {key: _not_given(item, given.get(key)) for key, item in merged.items()}
    if type(merged) is type(given) is list and len(merged) == len(given):
        return list(map(_not_given, merged, given))
    return merged


def check_usable(
    saved: Mapping[str, Any], checkpoint: Mapping[str, Any], path: Path, *, trust_code: bool
) -> None:
    """Refuse settings from a checkpoint that are missing there, or that name others' code."""
    blobs = StoredValues(checkpoint)
    refuse_missing(saved, blobs, path, HOW_TO_GIVE)
    if not trust_code:
        check_trusted(saved, path, blobs)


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

    def laid_over(cls: type) -> dict[str, Any]:
        saved = merge(saved_config(checkpoint, cls), {})
        for key in without:
            section, _, name = key.rpartition(".")
            (saved.get(section, {}) if section else saved).pop(name, None)
        return merge(saved, _as_overrides(_with_one_source(config)))

    check_usable(_not_given(laid_over(object), config), checkpoint, path, trust_code=trust_code)
    return laid_over(algorithm_class(checkpoint[SECTION]["algorithm"]))


def _as_overrides(config: Mapping[str, Any]) -> dict[str, Any]:
    """Kwargs under dotted keys, so that each changes one saved entry and keeps the others."""
    config = merge(config, {})
    arguments = config.get("model", {}).get("init_args", {})
    dotted: dict[str, Any] = {}
    for group, name in (("env", "kwargs"), ("evaluation", "env_kwargs")):
        settings = arguments.get(group) if isinstance(arguments, dict) else None
        kwargs = settings.get(name) if isinstance(settings, dict) else None
        if kwargs and isinstance(kwargs, dict) and all(str(key).isidentifier() for key in kwargs):
            dotted |= {f"model.{group}.{name}.{key}": value for key, value in kwargs.items()}
            del arguments[group][name]
    return config | dotted
