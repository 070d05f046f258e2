"""An algorithm's arguments in a checkpoint: writing them, and getting them back."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from rl_lightning.checkpoints.format import SECTION
from rl_lightning.checkpoints.trust import check_trusted
from rl_lightning.core.literals.decoding import decode, refuse_missing
from rl_lightning.core.literals.encoding import SavedArguments
from rl_lightning.core.saved_settings import complete
from rl_lightning.core.settings import Parameters

BLOBS = "stored_values"
"""Format 1 has no such key, and holds tuples and arrays as lists."""


class StoredValues(Mapping[str, bytes]):
    """The values that were too long for the settings. Each is read when it is asked for."""

    def __init__(self, checkpoint: Mapping[str, Any]) -> None:
        self._tensors = checkpoint[SECTION].get(BLOBS, {})

    def __getitem__(self, digest: str) -> bytes:
        return self._tensors[digest].numpy(force=True).tobytes()

    def __contains__(self, digest: object) -> bool:
        return digest in self._tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)


def save_arguments(checkpoint: dict[str, Any], saved: SavedArguments) -> None:
    """Add them to a checkpoint that has our section."""
    checkpoint["hyper_parameters"] = saved.settings
    checkpoint[SECTION][BLOBS] = {
        digest: torch.frombuffer(bytearray(content), dtype=torch.uint8)
        for digest, content in saved.blobs.items()
    }
    if saved.init_args != saved.settings:
        checkpoint[SECTION]["init_args"] = saved.init_args


def saved_init_args(checkpoint: Mapping[str, Any], parameters: Parameters) -> dict[str, Any]:
    """The arguments that build a checkpoint's algorithm as it was trained, still encoded.

    They are its settings, unless a subclass chose some of those for its parent.
    """
    saved = checkpoint[SECTION].get("init_args", checkpoint["hyper_parameters"])
    return complete(parameters, saved, with_defaults=False)


def restore(
    saved: dict[str, Any],
    checkpoint: Mapping[str, Any],
    name: object,
    fix: str,
    *,
    trust_code: bool,
) -> dict[str, Any]:
    """Settings from the checkpoint called `name`, as the values that they were.

    Leave out those that the user gives again. `fix` says how to give one that is missing.
    """
    blobs = StoredValues(checkpoint)
    refuse_missing(saved, blobs, name, fix)
    if not trust_code:
        check_trusted(saved, name, blobs)
    return decode(saved, blobs)


def restored_init_args(
    checkpoint: Mapping[str, Any],
    name: object,
    parameters: Parameters,
    given: Mapping[str, Any],
    *,
    trust_code: bool,
) -> dict[str, Any]:
    """Keyword arguments for the constructor. A group given as a dict changes only its own keys."""
    saved = saved_init_args(checkpoint, parameters)
    saved_env, env = saved.get("env"), given.get("env")
    if isinstance(saved_env, dict) and (isinstance(env, str) or callable(env)):
        given = {**given, "env": {"id": env} if isinstance(env, str) else {"factory": env}}
    kept, changes = split_overrides(saved, given)
    fix = "pass it to load_from_checkpoint, as in env={'kwargs': {NAME: VALUE}} or env=FACTORY"
    return overlaid(restore(kept, checkpoint, name, fix, trust_code=trust_code), changes)


def split_overrides(
    saved: Mapping[str, Any], given: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The saved settings that `given` leaves in force, and `given` as it applies to them."""
    kept, changes = dict(saved), dict(given)
    if {"id", "factory"} <= kept.keys() and (given.get("id") or given.get("factory")):
        changes = {"id": None, "factory": None} | changes
    for key, value in changes.items():
        if type(value) is dict and type(kept.get(key)) is dict:
            if key in ("kwargs", "env_kwargs"):  # each entry is one value of the user's
                kept[key] = {name: item for name, item in kept[key].items() if name not in value}
            else:
                kept[key], changes[key] = split_overrides(kept[key], value)
        else:
            kept.pop(key, None)
    return kept, changes


def overlaid(kept: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Join the two halves that `split_overrides` gave."""
    return dict(kept) | {
        key: overlaid(kept[key], value) if key in kept else value for key, value in changes.items()
    }
