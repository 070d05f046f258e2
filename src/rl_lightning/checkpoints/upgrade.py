"""Gives a checkpoint of any earlier format today's layout, so that no reader has to ask.

Settings are the exception. They complete themselves from their marks, in `settings/history.py`.
"""

import math
from typing import Any

import torch

SECTION = "rl_lightning"
FORMAT_VERSION = 3


def upgrade(checkpoint: dict[str, Any]) -> None:
    """Give a checkpoint today's layout, in place. What a signature covers stays as it is."""
    section = checkpoint[SECTION]
    ranks = [rank for rank in section["ranks"] if rank]  # one that never trained has no state
    for rank in ranks:
        dataset = _completed(rank, evaluation_costs=[])["dataset"]
        for of_policy in (dataset, *_entries(dataset).values()):  # one policy, or each team's
            if isinstance(of_policy, dict) and (returns := _entries(of_policy).get("annotator")):
                _completed(returns, highest_reward=-math.inf, flawless_steps=0.0)
    if section["format"] >= FORMAT_VERSION:
        return
    added = {"has_parent": False, "frozen_parts": [], "computed_weights": {}, "outside_files": {}}
    section |= added | section | {"format": FORMAT_VERSION}
    if (score := checkpoint.get("run", {}).get("score")) is not None:
        checkpoint.setdefault("evaluation", {"mean_return": score})
    for rank in ranks:
        _upgrade_rank(rank)


def _upgrade_rank(rank: object) -> None:
    parts = _completed(rank, compiles=False)
    dataset = _completed(parts["dataset"])
    collector = _completed(parts["collector"])
    if "ring" in dataset:
        _completed(parts["dataset"], returns=0.0)
    if "episodes" not in collector:  # it learned from logged data
        return
    nothing = {"__type__": "dict", "data": []}
    _completed(parts["collector"], curriculum=nothing, has_success=False, batch=None)
    if collector["episodes"] is not None:
        _completed(collector["episodes"], is_first=None)
    if collector.get("limits"):
        # The integral was of another scale, and the third row held the last error.
        multipliers, _, _, means = (array := _completed(collector["limits"])["control"])["data"]
        array["data"] = torch.stack([multipliers, (10 * multipliers).log1p(), means, means])


def _entries(plain: dict[str, Any]) -> dict[str, Any]:
    """Return the entries of a dict as `to_plain` wrote it. Any other value has none."""
    return dict(plain["data"]) if plain["__type__"] == "dict" else {}


def _completed(plain: Any, **defaults: Any) -> dict[str, Any]:
    """Add the entries that such a dict lacks, and return all of them."""
    entries = _entries(plain)
    plain["data"] += [[key, value] for key, value in defaults.items() if key not in entries]
    return defaults | entries
