"""Whether two policies observe and act alike, so that one can take the other's weights."""

from collections.abc import Mapping
from typing import Any

from rl_lightning.core.errors import InputError


def _layout(entries: list[dict[str, Any]], *keys: str) -> str:
    def show(entry: dict[str, Any]) -> str:
        size = f"of {list(entry['sizes'])} values" if entry["sizes"] else str(list(entry["shape"]))
        return " ".join([*(str(entry[key]) for key in keys), size])

    return "; ".join(map(show, entries))


def check_spaces(theirs: Mapping[str, Any], ours: Mapping[str, Any], name: object) -> list[str]:
    """Refuse described policies that cannot share weights. Returns warnings about the rest."""
    observed, offered = (_layout(each["fields"], "key", "kind") for each in (theirs, ours))
    if observed != offered:
        keys = [field["key"] for field in theirs["fields"]]
        has_more = set(keys) < {field["key"] for field in ours["fields"]}
        fix = f"; leave the others out with network.observation_keys: {keys}" if has_more else ""
        raise InputError(
            f"{name} does not fit this observation space: it reads {observed}, "
            f"and the environment gives {offered}{fix}"
        )
    given, wanted = (_layout(each["actions"], "key") for each in (theirs, ours))
    if given != wanted:
        raise InputError(
            f"{name} does not fit this action space: it gives {given}, "
            f"and the environment takes {wanted}"
        )
    return [
        f"The range of {old['key']} differs from the parent's, so its encoder sees other values."
        for old, new in zip(theirs["fields"], ours["fields"], strict=True)
        if (old["starts"], old["brightest"]) != (new["starts"], new["brightest"])
    ]
