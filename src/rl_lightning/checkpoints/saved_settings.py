"""An algorithm's settings in a checkpoint: writing them, and whether a run may resume from them."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from rl_lightning.checkpoints.format import SECTION
from rl_lightning.core.errors import InputError
from rl_lightning.core.validation import Parameters, as_plain
from rl_lightning.envs.config import EnvConfig
from rl_lightning.envs.placement import DEVICE, names_a_device
from rl_lightning.settings.arguments import Arguments
from rl_lightning.settings.encoding import SavedArguments, concealed, saved_arguments
from rl_lightning.settings.history import Change, changes, complete, is_inherited
from rl_lightning.settings.notation import PREFIX

BLOBS = "stored_values"
"""Format 1 has no such key, and holds tuples and arrays as lists."""
GIVEN = "given"
"""`Arguments.given`. Checkpoints of the first releases do not say."""

Changes = dict[str, tuple[object, object]]


_INSTEAD = "; to start a new run from its weights, use --init_from in place of --ckpt_path"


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
    """Return the arguments that build a checkpoint's algorithm as it was trained, still encoded.

    They are its settings, unless a subclass chose some of those for its parent.
    """
    saved = checkpoint[SECTION].get("init_args", checkpoint["hyper_parameters"])
    return complete(parameters, saved, with_defaults=False)


def environment_name(checkpoint: Mapping[str, Any]) -> str | None:
    """Return a checkpoint's env name for labels, without importing or building anything."""
    env = checkpoint["hyper_parameters"].get("env") or {}
    if fmu := env.get("fmu"):
        return Path(fmu["path"]).stem
    factory = env.get("factory")
    if factory is not None and factory.startswith(PREFIX):
        factory = factory.partition("'")[2].partition("'")[0]
    return EnvConfig(id=env.get("id"), factory=factory).name if factory or env.get("id") else None


def _differences(checkpoint: Mapping[str, Any], arguments: Arguments) -> list[Change]:
    old = concealed(checkpoint["hyper_parameters"])  # earlier releases kept secrets
    is_exact = BLOBS in checkpoint[SECTION]
    settings = saved_arguments(arguments).settings if is_exact else as_plain(arguments.values)
    settings = concealed(settings)
    # Format 1 does not hold what a subclass chooses for its parent.
    chosen = {name: value for name, value in settings.items() if name not in arguments.init_args}
    found = changes(arguments.parameters, complete(arguments.parameters, chosen | old), settings)
    rewritten = saved_arguments(arguments).rewritten
    return [change for change in found if (repr(change.old), repr(change.new)) not in rewritten]


def inherited_settings(checkpoint: Mapping[str, Any], arguments: Arguments) -> dict[str, Any]:
    """Return the saved values that a resume keeps in place of today's defaults."""
    given = arguments.given | set(checkpoint[SECTION].get(GIVEN, ()))
    return {
        key: old
        for key, old, *_ in _differences(checkpoint, arguments)
        if key.partition(".")[0] in arguments.init_args and is_inherited(key, old, given)
    }


def check_resume(
    checkpoint: Mapping[str, Any], class_path: str, arguments: Arguments, files: Mapping[str, int]
) -> Changes:
    """Return the settings that differ from the checkpoint's, and refuse those that may not.

    `files` has checksums by setting. Such a file may move, but not change where it lies.
    """
    if (saved := checkpoint[SECTION]["algorithm"]) != class_path:
        raise InputError(f"the checkpoint is of {saved}, not of {class_path}{_INSTEAD}")
    if not checkpoint[SECTION]["ranks"]:
        raise InputError(
            f"the checkpoint holds weights only, so training cannot resume from it{_INSTEAD}"
        )
    found = _differences(checkpoint, arguments)
    saved_files = checkpoint[SECTION]["outside_files"]
    changed = {each.key for each in found}
    same_files = {
        key for key, checksum in files.items() if saved_files.get(key, checksum) == checksum
    }
    if altered := files.keys() - same_files - changed:
        raise InputError(
            f"{min(altered)} holds other contents than the checkpoint was trained with{_INSTEAD}"
        )
    for key, before, after, is_allowed in found:
        is_move = key == f"env.kwargs.{DEVICE}" and all(
            each is None or names_a_device(each) for each in (before, after)
        )
        if not (is_allowed or is_move or (key in same_files and before is not None)):
            raise InputError(
                f"{key} cannot change on resume: the checkpoint has {before!r:.200}, "
                f"and this run {after!r:.200}{_INSTEAD}"
            )
    return {change.key: (change.old, change.new) for change in found}
