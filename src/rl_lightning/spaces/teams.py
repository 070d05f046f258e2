"""Teams with unlike spaces as rows of one batch.

Each row has every team's keys and action columns, and `TEAM` says whose are in use.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from rl_lightning.spaces.actions import Actions
from rl_lightning.spaces.description import Spaces
from rl_lightning.spaces.fields import MASK, Field

TEAM = "(team)"


def joined_key(team: str, key: str) -> str:
    """Return a team's key as it is named in joined rows."""
    return f"{team}/{key}"


def joined_fields(by_team: Mapping[str, tuple[Field, ...]]) -> tuple[Field, ...]:
    """Return every team's fields, after the one that says whose row it is."""
    marker = Field(
        TEAM, (TEAM,), "discrete", (), "int64", (len(by_team),), (0,), agents=(*by_team,)
    )
    each = (replace(f, key=joined_key(team, f.key)) for team, own in by_team.items() for f in own)
    return marker, *each


def joined_spaces(by_team: Mapping[str, Spaces]) -> Spaces:
    """Return the spaces of rows that hold every team's keys and actions."""
    parts = (
        replace(
            part,
            key=joined_key(team, part.key),
            path=(team, *part.path),
            numbered_dicts=tuple(depth + 1 for depth in part.numbered_dicts),
        )
        for team, spaces in by_team.items()
        for part in spaces.parts
    )
    fields = joined_fields({team: spaces.fields for team, spaces in by_team.items()})
    return Spaces(fields, tuple(parts), any(spaces.masked for spaces in by_team.values()))


def own_fields(team: str, joined: tuple[Field, ...]) -> tuple[Field, ...]:
    """Return one team's fields from the joined ones, under its own keys."""
    start = joined_key(team, "")
    return tuple(replace(f, key=f.key[len(start) :]) for f in joined if f.key.startswith(start))


class Place(NamedTuple):
    """Where one team lies in joined rows."""

    team: str
    columns: list[int]
    """Of a raw action."""
    flags: list[int]
    """Of a mask; empty if the team has none."""
    noise: list[int]

    @classmethod
    def of(cls, team: str, joined: Actions, masked: bool) -> "Place":
        """Find a team's columns in the joined actions."""
        is_own = np.zeros(joined.width, bool)
        for part in joined.parts:
            is_own[joined.columns[part.key]] = part.path[0] == team
        noise = np.flatnonzero(np.repeat(is_own, [*joined.sizes, *[1] * joined.continuous_size]))
        flags = noise[noise < joined.mask_size * masked]
        return cls(team, np.flatnonzero(is_own).tolist(), flags.tolist(), noise.tolist())

    def observations(self, joined: Mapping[str, Any]) -> dict[str, Any]:
        """Return the team's part of joined observations, under its own keys."""
        start = joined_key(self.team, "")
        own = {key[len(start) :]: rows for key, rows in joined.items() if key.startswith(start)}
        return own | {MASK: joined[MASK][..., self.flags]} if self.flags else own
