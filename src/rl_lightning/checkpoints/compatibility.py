"""Whether a run can resume from a checkpoint of any release, with the settings it has now."""

from collections.abc import Mapping
from typing import Any

from rl_lightning.checkpoints.format import SECTION, check_format
from rl_lightning.checkpoints.saved_arguments import BLOBS
from rl_lightning.core.arguments import Arguments
from rl_lightning.core.errors import InputError
from rl_lightning.core.literals.encoding import saved_arguments
from rl_lightning.core.saved_settings import changes, complete
from rl_lightning.core.settings import as_plain

Changes = dict[str, tuple[Any, Any]]

_INSTEAD = "; to start a new run from its weights, use --init_from in place of --ckpt_path"


def check_resume(checkpoint: Mapping[str, Any], class_path: str, arguments: Arguments) -> Changes:
    """The settings that differ from the checkpoint's. Refuses those that cannot."""
    check_format(checkpoint, "the checkpoint")
    if (saved := checkpoint[SECTION]["algorithm"]) != class_path:
        raise InputError(f"the checkpoint is of {saved}, not of {class_path}{_INSTEAD}")
    if not checkpoint[SECTION]["ranks"]:
        raise InputError(
            f"the checkpoint holds weights only, so training cannot resume from it{_INSTEAD}"
        )
    old = checkpoint["hyper_parameters"]
    is_exact = BLOBS in checkpoint[SECTION]
    settings = saved_arguments(arguments).settings if is_exact else as_plain(arguments.values)
    # Format 1 does not hold what a subclass chooses for its parent.
    chosen = {name: value for name, value in settings.items() if name not in arguments.init_args}
    found = list(
        changes(arguments.parameters, complete(arguments.parameters, chosen | old), settings)
    )
    for key, before, after, is_allowed in found:
        if not is_allowed:
            raise InputError(
                f"{key} cannot change on resume: the checkpoint has {before!r:.200}, "
                f"and this run {after!r:.200}{_INSTEAD}"
            )
    return {change.key: (change.old, change.new) for change in found}
