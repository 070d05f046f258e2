"""What to read from one step of an environment: observation, mask and rewards."""

import copy
import functools
import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from rl_lightning.spaces.actions import Actions
from rl_lightning.spaces.fields import MASK, Arrays, Field, given_fields
from rl_lightning.spaces.values import UnfitValue, as_numbers

SCALARS = (float, int, np.floating, np.integer)

MaskSource = Literal["info", "observation", "method"]


_METHOD = "action_masks"
NO_DURATION = -(2.0**100)
"""Stands for a length that a step did not report."""

ORIGINAL = "(original)"
"""Like a mask, an `Original` travels among the observations, as one more key."""


@dataclass(frozen=True)
class Original:
    """An observation as the environment gave it, for whoever reads no fields."""

    observation: Any
    info: Mapping[str, Any]
    agent: Hashable = None


def find_mask(env: object, observation: object, info: Mapping[str, Any]) -> MaskSource | None:
    """Return where an env gives its action mask, or None if it gives none."""
    if isinstance(observation, Mapping) and MASK in observation:
        return "observation"
    if MASK in info:
        return "info"
    return "method" if hasattr(env, "has_wrapper_attr") and env.has_wrapper_attr(_METHOD) else None


def raw_mask(env: Any, source: MaskSource, observation: Any, info: Mapping[str, Any]) -> Any:
    """Return the mask as the environment gives it."""
    if source == "method":
        return env.get_wrapper_attr(_METHOD)()
    holder = info if source == "info" else observation
    if not isinstance(holder, Mapping) or holder.get(MASK) is None:
        raise UnfitValue(f"no {MASK} in its {source}")
    return holder[MASK]


def refuse_late_mask(info: Mapping[str, Any]) -> None:
    """Refuse a mask in a step's `info`, where the first reset had none."""
    if info.get(MASK) is not None:
        raise UnfitValue(
            f"an {MASK} from step() but none from reset(), which the first action needs; "
            "return one from both, or set env.action_masks to false"
        )


@dataclass(frozen=True)
class Layout:
    """What to read from an environment, and how to act in it."""

    fields: tuple[Field, ...]
    actions: Actions
    mask_source: MaskSource | None
    reward_size: int
    info_rewards: tuple[str, ...] = ()
    """Entries of `info` that follow the environment's own reward as further columns."""
    refuses_masks: bool = False
    """Masks are wanted but the first reset had none, so one that turns up later is a fault."""
    keeps_original: bool = False
    """Whether each observation is also wanted as the environment gave it, under `ORIGINAL`."""
    keeps_tensors: bool = False
    """Whether a tensor simulator's values stay tensors, on its device."""
    duration: str | None = None
    """The entry of `info` with a step's length. It comes as the last column of the rewards."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "fields", given_fields(self.fields))

    @property
    def reward_columns(self) -> int:
        """The number of columns in a step's rewards, with those that come from `info`."""
        return self.reward_size + len(self.info_columns)

    @functools.cached_property
    def info_columns(self) -> list[tuple[str, float]]:
        """The key of each column that follows the reward, and its value where a step lacks it."""
        durations = [] if self.duration is None else [(self.duration, NO_DURATION)]
        return [(key, 0.0) for key in self.info_rewards] + durations

    def read_observation(
        self,
        observation: object,
        info: Mapping[str, Any],
        env: object = None,
        needs_action: bool = True,
    ) -> Arrays:
        """Return checked copies of the fields, and the mask. Raises `UnfitValue`."""
        arrays: dict[str, Any] = {}
        if self.keeps_original:
            arrays[ORIGINAL] = Original(copy.deepcopy(observation), info)
        for field in self.fields:
            arrays[field.key] = field.read(observation)
        if self.mask_source is None:
            if self.refuses_masks and MASK in info:
                refuse_late_mask(info)
            return arrays
        if needs_action:
            given = raw_mask(env, self.mask_source, observation, info)
            mask = self.actions.check_legal(self.actions.read_mask(given))
        else:
            mask = np.ones(self.actions.mask_size, bool)
        arrays[MASK] = mask
        return arrays

    def read_rewards(self, reward: object, info: Mapping[str, Any]) -> list[float]:
        """Return one step's reward columns. Raises `UnfitValue`."""
        rewards = _floats(reward, self.reward_size, "the reward")
        for key, missing in self.info_columns:
            where = f"{'the duration' if key == self.duration else 'the reward'} info[{key!r}]"
            rewards += _floats(info.get(key, missing), 1, where)
        return rewards


def _floats(reward: object, size: int, where: str) -> list[float]:
    if isinstance(reward, SCALARS):
        rewards = [float(reward)]
    else:
        rewards = as_numbers(reward, where).astype(np.float64).ravel().tolist()
    if len(rewards) != size:
        raise UnfitValue(f"{len(rewards)} numbers instead of {size} in {where}")
    if not math.isfinite(sum(rewards)):
        raise UnfitValue(f"NaN or infinity in {where}")
    return rewards
