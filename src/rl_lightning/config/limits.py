"""How large a config may be. The limits are checked before any value is built."""

import dataclasses
from collections.abc import Iterable

import yaml

MAX_BYTES = 1_000_000
MAX_VALUES = 100_000
MAX_DEPTH = 50
MAX_DIGITS = 300  # a longer whole number may not convert to a float

TOO_DEEP = f"it is nested too deeply; the limit is {MAX_DEPTH} levels"


@dataclasses.dataclass
class _Size:
    """Of a value and all that it holds, with aliases expanded as later code will expand them."""

    values: int = 0
    characters: int = 0
    depth: int = 0


@dataclasses.dataclass
class _Collection:
    start: yaml.CollectionStartEvent
    before: _Size
    """The document's size where this collection opened."""
    depth: int = 1
    items: int = 0

    @property
    def expects_key(self) -> bool:
        return isinstance(self.start, yaml.MappingStartEvent) and self.items % 2 == 0


class _TooLarge(yaml.MarkedYAMLError):
    pass


def _excess(total: _Size) -> str | None:
    if total.values > MAX_VALUES:
        return f"it expands to more than the limit of {MAX_VALUES:,} values"
    if total.characters > MAX_BYTES:
        return f"it expands to more than the limit of {MAX_BYTES:,} characters"
    return TOO_DEEP if total.depth > MAX_DEPTH else None


def _measure(events: Iterable[yaml.Event]) -> None:
    total, anchors = _Size(), dict[str | None, _Size]()
    enclosing: list[_Collection] = []
    for event in events:
        size = _Size(values=1)
        if isinstance(event, yaml.CollectionEndEvent):
            closed = enclosing.pop()
            size.values = total.values - closed.before.values
            size.characters, size.depth = total.characters - closed.before.characters, closed.depth
            anchors[closed.start.anchor] = size
        elif isinstance(event, yaml.CollectionStartEvent):
            enclosing.append(_Collection(event, dataclasses.replace(total)))
            anchors[event.anchor] = _Size(MAX_VALUES + 1)  # an alias inside it would never end
            total.values += 1
        elif isinstance(event, yaml.ScalarEvent | yaml.AliasEvent):
            if isinstance(event, yaml.ScalarEvent):
                size.characters = len(event.value)
                anchors[event.anchor] = size
            size = anchors.get(event.anchor, size)
            is_key = bool(enclosing) and enclosing[-1].expects_key
            total.values += size.values - is_key
            total.characters += size.characters
        else:
            continue
        if enclosing and not isinstance(event, yaml.CollectionStartEvent):
            enclosing[-1].items += 1
            enclosing[-1].depth = max(enclosing[-1].depth, size.depth + 1)
        total.depth = len(enclosing) + size.depth
        if problem := _excess(total):
            raise _TooLarge(problem=problem, problem_mark=event.start_mark)  # type: ignore[arg-type]


def check_size(text: str) -> None:
    """Raise a `yaml.MarkedYAMLError` at the place where `text` passes a limit."""
    if yaml.__with_libyaml__:  # it reads a megabyte in a moment, but explains mistakes less well
        try:
            return _measure(yaml.parse(text, yaml.CSafeLoader))
        except _TooLarge:
            raise
        except (yaml.YAMLError, UnicodeError):
            pass
    return _measure(yaml.parse(text, yaml.SafeLoader))
