"""Loading a checkpoint that read an observation otherwise than today's guess does."""

import dataclasses
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from rl_lightning.checkpoints.format import SECTION
from rl_lightning.core.arguments import arguments_of
from rl_lightning.envs.info import EnvInfo
from rl_lightning.envs.observations import Field

_ATTRIBUTE = "_saved_fields"


def with_saved_readings(algorithm: object, info: EnvInfo) -> EnvInfo:
    """`info`, with the fields that `adopt_saved_readings` found, if it built the algorithm."""
    saved = vars(algorithm).get(_ATTRIBUTE, {})
    return dataclasses.replace(info, fields=tuple(saved.get(f.key, f) for f in info.fields))


def adopt_saved_readings(algorithm: Any, checkpoint: Mapping[str, Any]) -> bool:
    """Build the algorithm again if its networks would not fit the saved weights. True if it did.

    The first release took any Box of three axes for an image, with its channels on the shorter
    side. A checkpoint records how it read each key, so this serves any change of the guess.
    """
    ours = {field.key: field for field in algorithm.env_info.fields}
    differing = {}
    for saved in (Field(**field) for field in checkpoint[SECTION]["policy"]["fields"]):
        field = ours.get(saved.key)
        if field is None or saved.key in algorithm.env.read_as:
            continue
        if saved.fits(field) and (saved.kind, saved.axes) != (field.kind, field.axes):
            differing[saved.key] = dataclasses.replace(saved, path=field.path)
    if not differing:
        return False
    init_args, trainer = arguments_of(algorithm).init_args, None
    with suppress(RuntimeError):  # it has none
        trainer = algorithm.trainer
    algorithm.close()
    vars(algorithm).clear()
    vars(algorithm)[_ATTRIBUTE] = differing
    algorithm.__init__(**init_args)
    algorithm.trainer = trainer
    return True
