"""Where an environment keeps its action mask."""

from collections.abc import Mapping
from typing import Any, Literal

from rl_lightning.envs.observations import MASK
from rl_lightning.envs.values import UnfitValue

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
