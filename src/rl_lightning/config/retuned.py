"""Packaged configs as earlier releases had them, so that a run keeps the settings it began with.

`former/ppo/taxi.1.yaml` is the first version of `ppo/taxi.yaml`. A merged config does not say which
files it came from, and no run recorded that, so a config is recognised by its settings.
"""

import functools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from rl_lightning.config.command_line import packaged_configs, read_config
from rl_lightning.core.validation import as_plain, flatten
from rl_lightning.settings.merge import merge

_FOLDER = Path(__file__).with_name("former")
_ABSENT: Any = object()
_LEAST_LIKENESS = 2 / 3  # the share of a file's settings that overrides have left as they are


@functools.cache
def former_versions() -> list[tuple[str, dict[str, Any]]]:
    """Each with the name of the packaged config that it was."""
    return [
        (
            f"{path.relative_to(_FOLDER).as_posix().partition('.')[0]}.yaml",
            merge({}, read_config(path)),
        )
        for path in sorted(_FOLDER.rglob("*.yaml"), reverse=True)
    ]


def _is_based_on(config: Mapping[str, Any], packaged: Mapping[str, Any]) -> bool:
    ours, theirs = flatten(config), flatten(packaged)
    same = sum(repr(ours.get(key, _ABSENT)) == repr(value) for key, value in theirs.items())
    return same >= _LEAST_LIKENESS * len(theirs)


def _reverted(value: Any, present: Any, former: Any) -> Any:
    """`former` wherever `value` is still `present`, and so no override of the user's."""
    if repr(value) == repr(present):
        return former
    if not (type(value) is type(present) is dict and (type(former) is dict or former is _ABSENT)):
        return value
    former = {} if former is _ABSENT else former
    entries = {
        key: _reverted(*(each.get(key, _ABSENT) for each in (value, present, former)))
        for key in value | former
    }
    return {key: entry for key, entry in entries.items() if entry is not _ABSENT}


def former_configs(config: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """What the command that gave `config` would have given in earlier releases, if not it."""
    for name, former in former_versions():
        present = merge({}, read_config(packaged_configs()[name]))
        if _is_based_on(config, present):
            reverted = _reverted(config, present, former)
            if repr(reverted) != repr(config):
                yield name, merge({}, reverted)


def as_begun(config: dict[str, Any], saved: Mapping[str, Any]) -> tuple[str, dict[str, Any]] | None:
    """The former config that is nearest to a run's saved one, if that is nearer than `config`."""
    run = flatten(saved)

    def distance(candidate: Mapping[str, Any]) -> int:
        return sum(value != run.get(key) for key, value in flatten(as_plain(candidate)).items())

    nearest = min(former_configs(config), key=lambda pair: distance(pair[1]), default=None)
    return nearest if nearest and distance(nearest[1]) < distance(config) else None
