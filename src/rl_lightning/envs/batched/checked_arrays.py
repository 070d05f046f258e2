"""Checked copies of what a simulator returns for all its envs."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rl_lightning.envs.actions import Actions
from rl_lightning.envs.adapter import Layout
from rl_lightning.envs.batched import access
from rl_lightning.envs.batched.simulator import Simulator, info_entry
from rl_lightning.envs.observations import MASK, Arrays
from rl_lightning.envs.values import UnfitValue, as_numbers, first_row


def read_flags(flags: Any, size: int) -> np.ndarray:
    if type(flags) is np.ndarray and flags.shape == (size,):
        return flags.astype(bool)
    array = as_numbers(flags, "terminated or truncated")
    if array.size != size:
        raise UnfitValue(f"end flags of shape {array.shape} for {size} environments")
    return array.astype(bool).reshape(size)


def read_observations(
    simulator: Simulator,
    layout: Layout,
    observations: Any,
    info: Mapping[str, Any],
    acting: np.ndarray | None = None,
) -> Arrays:
    """Only the envs that are `acting` need a legal action; by default all of them."""
    size, actions = simulator.size, layout.actions
    arrays = {field.key: field.read_batch(observations, size) for field in layout.fields}
    if layout.mask_source is None:
        return arrays
    if layout.mask_source == "method":
        masks = actions.read_masks(access.action_masks(simulator), size)
    elif layout.mask_source == "info" and acting is not None and not acting.any():
        masks = np.ones((size, actions.mask_size), bool)
    else:
        masks = read_masks(info if layout.mask_source == "info" else observations, actions, size)
    if acting is not None:
        masks[~acting] = True
    if not actions.has_legal_action(masks):
        raise UnfitValue(
            "an action mask with no legal action", first_row(~actions.legal_rows(masks))
        )
    return arrays | {MASK: masks}


def read_masks(holder: Mapping[str, Any], actions: Actions, size: int) -> np.ndarray:
    if (masks := holder.get(MASK)) is None:
        raise UnfitValue(f"no {MASK}, though it did at first")
    if getattr(masks, "dtype", None) == np.dtype(object):  # None for an env that gave no mask
        masks = [np.zeros(actions.mask_size, bool) if each is None else each for each in masks]
    return actions.read_masks(masks, size)


def read_info(info: Mapping[str, Any], key: str, size: int, missing: float = np.nan) -> np.ndarray:
    """A number for each env. One number alone stands for all of them."""
    value, is_given = info_entry(info, key)
    if value is None:
        return np.full(size, missing)
    if getattr(value, "dtype", None) == np.dtype(object):
        value = [missing if each is None else each for each in value]
    numbers = as_numbers(value, f"info[{key!r}]").astype(np.float64)
    if numbers.size not in (1, size):
        raise UnfitValue(
            f"shape {numbers.shape} in info[{key!r}], instead of a number for each env"
        )
    numbers = np.broadcast_to(numbers.ravel(), size)
    return numbers if is_given is None else np.where(read_flags(is_given, size), numbers, missing)
