"""One description of what is observed and done, and how two of them differ, key by key."""

import enum
import itertools
import math
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from rl_lightning.core.errors import InputError
from rl_lightning.spaces.actions import Part
from rl_lightning.spaces.entities import EntityField
from rl_lightning.spaces.fields import Field


class Misfit(enum.Enum):
    """A way in which the spaces that a policy was trained for differ from those on offer."""

    OBSERVATION = enum.auto()
    """A key is missing, or has another shape."""
    UNREAD_KEY = enum.auto()
    OBSERVATION_ORDER = enum.auto()
    READING = enum.auto()
    """The same values, as an image there and a vector here."""
    RANGE = enum.auto()
    KNOWN_AGENTS = enum.auto()
    """The policy knows each agent, but by another number."""
    UNKNOWN_AGENTS = enum.auto()
    AGENT_COUNT = enum.auto()
    ACTION = enum.auto()
    """A key is missing, has another shape, or would get another key's mask."""
    ACTION_ORDER = enum.auto()
    FEWER_CHOICES = enum.auto()
    NARROWER_BOUNDS = enum.auto()
    OTHER_BOUNDS = enum.auto()
    INFERRED = enum.auto()
    """As many entries, of a kind or range that logged steps could not tell."""


# What each use of a trained policy can live with.
TO_TEACH = {Misfit.UNREAD_KEY, Misfit.OBSERVATION_ORDER, Misfit.READING, Misfit.RANGE}
TO_PLAY = TO_TEACH | {
    Misfit.KNOWN_AGENTS,
    Misfit.AGENT_COUNT,
    Misfit.ACTION_ORDER,
    Misfit.FEWER_CHOICES,
    Misfit.NARROWER_BOUNDS,
}
TO_SCORE = TO_PLAY | {Misfit.INFERRED}
TO_TAKE_WEIGHTS = {
    Misfit.RANGE,
    Misfit.KNOWN_AGENTS,
    Misfit.UNKNOWN_AGENTS,
    Misfit.NARROWER_BOUNDS,
    Misfit.OTHER_BOUNDS,
}

_Misfits = Iterator[tuple[Misfit, str]]
_Keyed = TypeVar("_Keyed", Field, Part)


@dataclass(frozen=True)
class Spaces:
    """The observations and actions of an environment, an agent, a dataset or a policy."""

    fields: tuple[Field, ...]
    parts: tuple[Part, ...]
    masked: bool = False
    are_inferred: bool = False
    """Whether they are only the smallest that hold some logged steps."""

    def check_fit(
        self, offered: "Spaces", tolerated: Container[Misfit], who: object, env: object = "the env"
    ) -> dict[Misfit, str]:
        """Refuse these, which `who` was trained for, unless they differ only as is tolerated.

        Returns a sentence on each kind of difference that there is.
        """
        found = {}
        for misfit, what in itertools.chain(
            _observation_misfits(self, offered, f"the observation space of {env}"),
            _action_misfits(self, offered, f"the action space of {env}"),
        ):
            found[misfit] = f"{who} {what}"
            if misfit not in tolerated:
                raise InputError(found[misfit])
        return found

    def resized(self, capacities: Mapping[str, int]) -> "Spaces":
        """Return the spaces with a capacity for so many entities, by key."""
        fields = (
            f.with_capacity(capacities.get(f.key, f.capacity)) if isinstance(f, EntityField) else f
            for f in self.fields
        )
        parts = self.parts
        if capacity := capacities.get(parts[0].choose_from):
            parts = (replace(parts[0], sizes=(capacity,), high=(parts[0].low[0] + capacity - 1,)),)
        return replace(self, fields=tuple(fields), parts=parts)

    def resized_like(self, offered: "Spaces") -> "Spaces":
        """Return the spaces with a capacity for as many entities as the offered ones hold."""
        capacities = {f.key: f.capacity for f in offered.fields if isinstance(f, EntityField)}
        if (key := self.parts[0].choose_from) and len(sizes := offered.parts[0].sizes) == 1:
            capacities[key] = sizes[0]
        return self.resized(capacities)

    def arranged_like(self, trained: "Spaces", keep_reading: Container[str] = ()) -> "Spaces":
        """Return these spaces in the order of trained weights, and read in their way.

        The first release took any Box of three axes for an image, with its channels on the shorter
        side. A checkpoint records how it read each key, so this serves any change of the guess.
        """
        theirs = _by_key(trained.fields)

        def as_trained(field: Field) -> Field:
            old = theirs.get(field.key, field)
            if old.agents and len(old.agents) == len(field.agents):
                return replace(field, agents=_numbered_like(field.agents, old.agents))
            is_reread = old.fits(field) and (old.kind, old.axes) != (field.kind, field.axes)
            is_free = field.key not in keep_reading
            return replace(old, path=field.path) if is_reread and is_free else field

        parts = _ordered_like(self.parts, trained.parts)
        if self.masked and _choice_keys(parts) != _choice_keys(self.parts):
            parts = self.parts  # a flat mask lists the choices in the environment's order
        fields = _ordered_like([*map(as_trained, self.fields)], trained.fields)
        return Spaces(fields, parts, self.masked)


def _by_key(entries: Iterable[_Keyed]) -> dict[str, _Keyed]:
    return {entry.key: entry for entry in entries}


def _ordered_like(entries: Sequence[_Keyed], model: Sequence[_Keyed]) -> tuple[_Keyed, ...]:
    """Put the keys that both have in the model's order. The others stay where they are."""
    ours, theirs = _by_key(entries), _by_key(model)
    shared = (ours[key] for key in theirs if key in ours)
    return tuple(next(shared) if entry.key in theirs else entry for entry in entries)


def _numbered_like(agents: Sequence[str], model: Sequence[str]) -> tuple[str, ...]:
    """Order agents so that one which the model has keeps its number.

    New agents take the numbers that are left.
    """
    present, known = set(agents), set(model)
    new = (agent for agent in agents if agent not in known)
    return tuple(agent if agent in present else next(new) for agent in model)


def _choice_keys(parts: Iterable[Part]) -> list[str]:
    return [part.key for part in parts if part.sizes]


def _observation_misfits(trained: Spaces, offered: Spaces, space: str) -> _Misfits:
    theirs, ours = _by_key(trained.fields), _by_key(offered.fields)
    keys = f"reads the keys {list(theirs)}, but {space} has {list(ours)}"
    if theirs.keys() - ours.keys():
        yield Misfit.OBSERVATION, keys
    elif ours.keys() - theirs.keys():
        yield Misfit.UNREAD_KEY, f"{keys}; network.observation_keys can leave the others out"
    elif list(theirs) != list(ours):
        yield Misfit.OBSERVATION_ORDER, keys
    for key in (key for key in theirs if key in ours):
        yield from _field_misfits(theirs[key], ours[key], space, trained.are_inferred)


def _field_misfits(old: Field, new: Field, space: str, are_inferred: bool) -> _Misfits:
    if old.agents and new.agents and old.agents != new.agents:
        what = f"knows the agents {', '.join(old.agents):.200}, not {', '.join(new.agents):.200}"
        is_known = set(new.agents) <= set(old.agents)
        yield Misfit.KNOWN_AGENTS if is_known else Misfit.UNKNOWN_AGENTS, what
        if old.sizes != new.sizes:
            yield Misfit.AGENT_COUNT, what
        return
    was, now = (f"{each.kind} {each.sizes or each.shape}" for each in (old, new))
    if are_inferred and not old.fits(new) and math.prod(old.shape) == math.prod(new.shape):
        yield Misfit.INFERRED, f"reads {old.key} as {was}, but {space} has {now}"
    elif not old.fits(new) or old.kind != new.kind:
        misfit = Misfit.READING if old.fits(new) else Misfit.OBSERVATION
        yield misfit, f"reads {old.key} as {was}, but {space} has {now}"
    elif (old.starts, old.brightest) != (new.starts, new.brightest):
        yield Misfit.RANGE, f"read {old.key} in another range, so its encoder sees other values"


def _action_misfits(trained: Spaces, offered: Spaces, space: str) -> _Misfits:
    theirs, ours = _by_key(trained.parts), _by_key(offered.parts)
    if list(theirs) != list(ours):
        is_mask_moved = offered.masked and _choice_keys(trained.parts) != _choice_keys(
            offered.parts
        )
        is_reordered = theirs.keys() == ours.keys() and not is_mask_moved
        misfit = Misfit.ACTION_ORDER if is_reordered else Misfit.ACTION
        yield misfit, f"acts on the keys {list(theirs)}, but {space} has {list(ours)}"
    for key in (key for key in theirs if key in ours and theirs[key] != ours[key]):
        old, new = theirs[key], ours[key]
        what = f"gives {key} as {_describe_part(old)}, but {space} has {_describe_part(new)}"
        misfit = _part_misfit(old, new, offered.masked)
        is_guess = trained.are_inferred and len(old.low) == len(new.low) and old.path == new.path
        is_guess &= misfit in (Misfit.ACTION, Misfit.OTHER_BOUNDS) and not offered.masked
        yield Misfit.INFERRED if is_guess else misfit, what


def _part_misfit(old: Part, new: Part, masked: bool) -> Misfit:
    if (old.shape, bool(old.sizes)) != (new.shape, bool(new.sizes)):
        return Misfit.ACTION
    lies_within = (
        (old.path, old.is_integer) == (new.path, new.is_integer)
        and np.greater_equal(old.low, new.low).all()
        and np.less_equal(old.high, new.high).all()
    )
    if old.sizes != new.sizes:
        return Misfit.FEWER_CHOICES if lies_within and not masked else Misfit.ACTION
    return Misfit.NARROWER_BOUNDS if lies_within else Misfit.OTHER_BOUNDS


def describe_bounds(part: Part) -> str:
    """Put the bounds of a part of the action into words."""

    def text_of(bounds: tuple[float, ...]) -> str:
        texts = [f"{bound:.4g}" for bound in bounds]
        return texts[0] if len(set(texts)) == 1 else f"({', '.join(texts):.80})"

    return f"from {text_of(part.low)} to {text_of(part.high)}"


def _describe_part(part: Part) -> str:
    kind = "choices" if part.sizes else part.dtype
    return f"{f'{kind} {part.shape}' if part.shape else 'one value'} {describe_bounds(part)}"
