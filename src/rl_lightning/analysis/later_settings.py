"""Settings that were added after a run was logged, so that they do not split it from its seeds."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from rl_lightning.analysis.logged_run import Run
from rl_lightning.runs.tracking.tags import MAX_TEXT, NON_DEFAULT_TAG


class _Default(NamedTuple):
    value: str
    optional_groups: set[str]
    """The groups around the setting that a run may be without."""


def _parents(key: str) -> list[str]:
    return [key[:dot] for dot, letter in enumerate(key) if letter == "."]


def _defaults_shown_by(run: Run) -> dict[str, _Default]:
    listed = run.tags.get(NON_DEFAULT_TAG)
    if listed is None or len(listed) >= MAX_TEXT:
        return {}
    chosen = set(listed.split())
    # `env.kwargs.*` stands for a mapping whose keys are the user's, and so have no defaults.
    free = ("trainer.", *(name.removesuffix("*") for name in chosen if name.endswith(".*")))
    return {
        key: _Default(value, chosen.intersection(_parents(key)))
        for key, value in run.params.items()
        if key not in (*chosen, "seed") and not key.startswith(free)
    }


def _completed(run: Run, defaults: dict[str, _Default]) -> Run:
    groups = {parent for key in run.params for parent in _parents(key)}
    added = {
        key: value
        for key, (value, optional) in defaults.items()
        if key not in groups and optional <= groups and run.params.keys().isdisjoint(_parents(key))
    }
    return replace(run, params=added | run.params)


def with_later_settings(runs: Sequence[Run]) -> list[Run]:
    """Give each run the settings that were added after it, as the newer runs show them."""
    defaults: dict[str | None, dict[str, _Default]] = {}
    for run in runs:
        algorithm = run.params.get("algorithm")
        defaults[algorithm] = _defaults_shown_by(run) | defaults.get(algorithm, {})
    return [_completed(run, defaults[run.params.get("algorithm")]) for run in runs]
