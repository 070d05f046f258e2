"""Action masks: where an environment keeps them, and how they are read."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np

from rl_lightning.envs.observations import MASK
from rl_lightning.envs.spaces import Path, pick
from rl_lightning.envs.values import UnfitValue, as_numbers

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


class MaskLayout:
    """The flags of several discrete choices, side by side. `paths` find them in a nested mask."""

    def __init__(self, sizes: tuple[int, ...], paths: Sequence[Path]) -> None:
        self.sizes, self.mask_size, self._paths = sizes, sum(sizes), paths
        self._choice_starts = np.cumsum((0, *sizes[:-1]))

    def read_mask(self, mask: Any) -> np.ndarray:
        """One flag for each value of each discrete choice, from a flat or a nested mask."""
        if type(mask) is np.ndarray and mask.shape == (self.mask_size,):
            return _flags(mask)
        return self._joined([_flags(piece).ravel() for piece in self._pieces(mask)])

    def read_masks(self, masks: Any, rows: int) -> np.ndarray:
        """[rows, mask_size], from a list of masks, or from one whose arrays have a batch axis."""
        if isinstance(masks, list) or (isinstance(masks, np.ndarray) and masks.dtype == object):
            pieces = [np.array([self.read_mask(mask) for mask in masks])]
        else:
            pieces = [_flags(piece) for piece in self._pieces(masks)]
        for piece in pieces:
            if piece.shape[:1] != (rows,):
                raise UnfitValue(f"action masks of shape {piece.shape} for a batch of {rows}")
        return self._joined([piece.reshape(rows, -1) for piece in pieces])

    def _pieces(self, mask: Any) -> list[Any]:
        if isinstance(mask, Mapping):
            try:
                mask = [pick(mask, path) for path in self._paths]
            except (LookupError, TypeError) as error:
                raise UnfitValue(f"an action mask without the key {error}") from None
        if isinstance(mask, list | tuple) and mask and not np.isscalar(mask[0]):
            return [piece for each in mask if each is not None for piece in self._pieces(each)]
        return [mask]

    def _joined(self, pieces: list[np.ndarray]) -> np.ndarray:
        flags = np.concatenate(pieces, -1) if pieces else np.zeros(0, bool)
        if (size := flags.shape[-1]) != self.mask_size:
            raise UnfitValue(f"an action mask of {size} entries instead of {self.mask_size}")
        return flags

    def legal_rows(self, masks: np.ndarray) -> np.ndarray:
        """For each mask of a batch, whether it leaves each choice a legal value."""
        return np.asarray(np.logical_or.reduceat(masks, self._choice_starts, -1).all(-1))

    def has_legal_action(self, mask: np.ndarray) -> bool:
        """Of one mask, or of every mask in a batch."""
        if mask.ndim == len(self.sizes) == 1:
            return bool(np.count_nonzero(mask))
        return bool(self.legal_rows(mask).all())


def _flags(mask: Any) -> np.ndarray:
    array = as_numbers(mask, "the action mask")
    # A mask that is added to the logits, 0 or −inf, would be read the wrong way round.
    if array.dtype.kind == "f" and not (array >= 0).all():
        raise UnfitValue(f"{array.min()} in the action mask, where 1 means legal and 0 illegal")
    return array.astype(bool)
