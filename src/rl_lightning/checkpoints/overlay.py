"""Laying new settings over saved ones: on resume, for `init_from`, to evaluate and to load.

Mappings merge key by key. A new id, factory or FMU takes the place of the saved one, whichever of
them that was, and another class takes none of the saved arguments. Only what stays in force has to
be in the checkpoint, and to be trusted.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from rl_lightning.checkpoints.saved_settings import StoredValues
from rl_lightning.checkpoints.trust import check_trusted, is_own
from rl_lightning.core.validation import as_plain
from rl_lightning.settings.encoding import decode, refuse_missing
from rl_lightning.settings.merge import CLASS_KEYS, ENV_KEYS, KWARGS, names_an_env

_ENV_KWARGS = (("env", "kwargs"), ("evaluation", "env_kwargs"))


class SettingsFile(NamedTuple):
    """The checkpoint that saved settings come from, and whether to trust it."""

    checkpoint: Mapping[str, Any]
    name: object
    """Its path, for messages."""
    trust_code: bool
    how_to_give: str
    """For the message about a value that the checkpoint could not hold."""


def overlay(
    saved: Mapping[str, Any],
    given: Mapping[str, Any],
    file: SettingsFile | None,
    *,
    as_values: bool = False,
) -> dict[str, Any]:
    """Lay `given` over `saved`, which is from `file` or else from a live algorithm.

    Both are a config's plain data, and so is the result. With `as_values`, `given` holds Python's
    values and so does the result; each kwarg is then one value, which is replaced whole.
    """
    kept, changes = _split(saved, given, (), as_values)
    if file is not None:
        blobs = StoredValues(file.checkpoint)
        refuse_missing(kept, blobs, file.name, file.how_to_give)
        if not (file.trust_code or is_own(file.checkpoint)):
            check_trusted(kept, file.name, blobs)
        kept = decode(kept, blobs) if as_values else kept
    return _joined(kept, changes)


def _split(
    saved: Mapping[str, Any], given: Mapping[str, Any], path: tuple[str, ...], as_values: bool
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the saved settings that `given` leaves in force, and `given` as it applies to them."""
    kept, changes = dict(saved), dict(given)
    if path[-1:] == ("env",) and names_an_env(given):
        changes = {key: None for key in ENV_KEYS if key in saved} | changes
    if "class_path" in saved and not set(path) & set(KWARGS):
        if as_plain(given.get("class_path", saved["class_path"])) != as_plain(saved["class_path"]):
            return {}, changes
        if arguments := {key: changes.pop(key) for key in given if key not in CLASS_KEYS}:
            changes["init_args"] = changes.get("init_args", {}) | arguments
    for key, value in changes.items():
        inner = (*path, key)
        if type(value) is type(kept.get(key)) is dict and _merges(inner, value, as_values):
            kept[key], changes[key] = _split(kept[key], value, inner, as_values)
        else:
            kept.pop(key, None)
    return kept, changes


def _merges(path: tuple[str, ...], given: Mapping[str, Any], as_values: bool) -> bool:
    if set(path[:-1]) & set(KWARGS):
        return not as_values  # a flag such as --model.env.kwargs.road.lanes reaches into a kwarg
    if path[-1] in KWARGS and not as_values:
        # As between config files, but for an env's, where only an empty mapping replaces them all.
        return path[-2:] in _ENV_KWARGS and bool(given)
    return True


def _joined(kept: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    return dict(kept) | {
        key: _joined(kept[key], value) if key in kept else value for key, value in changes.items()
    }
