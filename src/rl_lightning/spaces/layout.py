"""What to read from one step of an environment: observation, mask and rewards."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from rl_lightning.spaces.actions import Actions
from rl_lightning.spaces.fields import MASK, Arrays, Field
from rl_lightning.spaces.values import UnfitValue, as_numbers

SCALARS = (float, int, np.floating, np.integer)

MaskSource = Literal["info", "observation", "method"]


_METHOD = "action_masks"


def find_mask(env: Any, observation: Any, info: Mapping[str, Any]) -> MaskSource | None:
    if isinstance(observation, Mapping) and MASK in observation:
        return "observation"
    if MASK in info:
        return "info"
    return "method" if hasattr(env, "has_wrapper_attr") and env.has_wrapper_attr(_METHOD) else None


def raw_mask(env: Any, source: MaskSource, observation: Any, info: Mapping[str, Any]) -> Any:
    """The mask as the environment gives it."""
    if source == "method":
        return env.get_wrapper_attr(_METHOD)()
    holder = info if source == "info" else observation
    if not isinstance(holder, Mapping) or holder.get(MASK) is None:
        raise UnfitValue(f"no {MASK} in its {source}")
    return holder[MASK]


def refuse_late_mask(info: Mapping[str, Any]) -> None:
    """For the `info` of a step, where the first reset had no mask."""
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

    def read_observation(
        self, observation: Any, info: Mapping[str, Any], env: Any = None, needs_action: bool = True
    ) -> Arrays:
        """Checked copies of the fields, and the mask. Raises `UnfitValue`."""
        arrays = {}
        for field in self.fields:
            arrays[field.key] = field.read(observation)
        if self.mask_source is None:
            if self.refuses_masks and MASK in info:
                refuse_late_mask(info)
            return arrays
        if needs_action:
            mask = self.actions.read_mask(raw_mask(env, self.mask_source, observation, info))
            if not self.actions.has_legal_action(mask):
                raise UnfitValue("an action mask with no legal action")
        else:
            mask = np.ones(self.actions.mask_size, bool)
        arrays[MASK] = mask
        return arrays

    def read_rewards(self, reward: Any, info: Mapping[str, Any]) -> list[float]:
        """One step's reward columns. Raises `UnfitValue`."""
        rewards = _floats(reward, self.reward_size, "the reward")
        for key in self.info_rewards:
            rewards += _floats(info.get(key, 0.0), 1, f"the reward info[{key!r}]")
        return rewards


def _floats(reward: Any, size: int, where: str) -> list[float]:
    if isinstance(reward, SCALARS):
        rewards = [float(reward)]
    else:
        rewards = as_numbers(reward, where).astype(np.float64).ravel().tolist()
    if len(rewards) != size:
        raise UnfitValue(f"{len(rewards)} numbers instead of {size} in {where}")
    if not math.isfinite(sum(rewards)):
        raise UnfitValue(f"NaN or infinity in {where}")
    return rewards
