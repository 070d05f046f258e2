"""The settings in a checkpoint of any release, and whether a run can resume with others."""

from collections.abc import Mapping
from typing import Any

from rl_lightning.checkpoints.format import SECTION, check_format
from rl_lightning.core.arguments import Arguments
from rl_lightning.core.errors import InputError
from rl_lightning.core.saved_settings import changes, complete
from rl_lightning.core.settings import Parameters, as_plain

Changes = dict[str, tuple[Any, Any]]


def saved_init_args(checkpoint: Mapping[str, Any], parameters: Parameters) -> dict[str, Any]:
    """The arguments that build a checkpoint's algorithm as it was trained.

    They are its settings, unless a subclass chose some of those for its parent.
    """
    saved = checkpoint[SECTION].get("init_args", checkpoint["hyper_parameters"])
    return complete(parameters, saved, with_defaults=False)


def check_resume(checkpoint: Mapping[str, Any], class_path: str, arguments: Arguments) -> Changes:
    """The settings that differ from the checkpoint's. Refuses those that cannot."""
    check_format(checkpoint, "the checkpoint")
    if (saved := checkpoint[SECTION]["algorithm"]) != class_path:
        raise InputError(f"the checkpoint is of {saved}, not of {class_path}")
    if not checkpoint[SECTION]["ranks"]:
        raise InputError("the checkpoint holds weights only, so training cannot resume from it")
    settings, old = as_plain(arguments.values), checkpoint["hyper_parameters"]
    # The first release did not save what a subclass chooses for its parent.
    chosen = {name: value for name, value in settings.items() if name not in arguments.init_args}
    found = list(
        changes(arguments.parameters, complete(arguments.parameters, chosen | old), settings)
    )
    for key, before, after, is_allowed in found:
        if not is_allowed:
            raise InputError(
                f"{key} cannot change on resume: the checkpoint has {before!r:.200}, "
                f"and this run {after!r:.200}"
            )
    return {change.key: (change.old, change.new) for change in found}
