"""The settings that define a group of runs, and that tell groups apart."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from rl_lightning.analysis.logged_run import FRESH_SEEDS, STAGE_TAG, Run
from rl_lightning.runs.tracking.tags import (
    CHANGED_PREFIX,
    MAX_TEXT,
    NON_DEFAULT_TAG,
    resume_changes,
)

_SETTINGS_IN_A_LABEL = 3
# These leave what is learned unchanged, but for rounding.
_IGNORED = re.compile(
    r"seed|evaluation\.(every|baselines)|env\.workers|runtime\.compile"
    r"|(run\.|trainer\.(enable_|logger)).*"
)
_LIMITS = ("trainer.max_epochs", "trainer.max_steps", "trainer.max_time")
# A resume that changes only these gives the run that their last values would have given.
_LAST_VALUE_COUNTS = ("total_steps", "evaluation.", *_LIMITS)


def _fold_schedules(params: dict[str, str]) -> dict[str, str]:
    """Turn each schedule into one setting, so that it lines up with a constant."""
    folded = dict(params)
    for key in (key.removesuffix(".kind") for key in params if key.endswith(".kind")):
        parts = [f"{key}.{part}" for part in ("kind", "start", "end", "steps", "fraction")]
        if all(part in params for part in parts):
            kind, start, end, steps, fraction = map(folded.pop, parts)
            if kind == "None":  # a resume replaced it with a constant
                continue
            folded[key] = f"{kind} {start} to {end}"
            folded[key] += f" over {steps} steps" if steps != "None" else ""
            folded[key] += f" over {fraction} of the budget" if fraction != "None" else ""
    return folded


def changed_in_training(run: Run) -> dict[str, str]:
    """Return the history of each setting that a resume changed, as in `0.99 then 0.9 at 5,000`."""
    changes, histories = resume_changes(run.tags), dict[str, str]()
    for step, key, old, new in changes:
        if step < run.steps:
            histories[key] = f"{histories.get(key, old)} then {new} at {step:,}"
    described = {change.key for change in changes}
    for tag, value in run.tags.items():
        if (key := tag.removeprefix(CHANGED_PREFIX)) != tag and key not in described:
            histories[key] = f"{value} after a resume"
    return {
        key: history
        for key, history in histories.items()
        if not (_IGNORED.fullmatch(key) or key.startswith(_LAST_VALUE_COUNTS))
    }


def _settings_of(run: Run) -> dict[str, str]:
    params = sorted((_fold_schedules(run.params) | changed_in_training(run)).items())
    settings = {
        key: value
        for key, value in params
        # The Trainer's settings are logged only where given, so null is the same as none.
        if not (_IGNORED.fullmatch(key) or (key.startswith("trainer.") and value == "None"))
    }
    if "init_from" in settings:  # each seed may start from its own seed of an earlier sweep
        settings["init_from"] = re.sub(r"seed\d+", "seedN", settings["init_from"])
    # Pooled with the runs for which they were picked, fresh seeds would inherit their luck.
    if run.tags.get(STAGE_TAG) == FRESH_SEEDS:
        settings[STAGE_TAG] = FRESH_SEEDS
    return settings


def _ended_early(run: Run) -> bool:
    budget = run.params.get("total_steps", "")
    return not budget.isdecimal() or run.steps < int(budget)


def group_settings(runs: Sequence[Run]) -> list[dict[str, str]]:
    """Return, for each run, the settings that are equal within its group.

    A limit on the Trainer counts only if it cut some run with those settings short.
    """
    everyone = [_settings_of(run) for run in runs]
    cut_short = [own for own, run in zip(everyone, runs, strict=True) if _ended_early(run)]
    return [
        own if own in cut_short else {key: own[key] for key in own if key not in _LIMITS}
        for own in everyone
    ]


def _varying(settings: Sequence[dict[str, str]]) -> list[str]:
    keys = sorted({key for one in settings for key in one})
    return [key for key in keys if len({one.get(key) for one in settings}) > 1]


def varying_beside(own: dict[str, str], everyone: Sequence[dict[str, str]]) -> list[str]:
    """Return the settings that vary among the groups of this one's algorithm."""
    return _varying([one for one in everyone if one.get("algorithm") == own.get("algorithm")])


def label(own: dict[str, str], everyone: Sequence[dict[str, str]]) -> str:
    """Return the algorithm, and what sets this group apart from others of that algorithm."""
    keys = [key for key in varying_beside(own, everyone) if key in own and key != STAGE_TAG]
    words = [own.get("algorithm", "run").rpartition(".")[2]]
    words += [f"{key}={_short(own[key])}" for key in keys[:_SETTINGS_IN_A_LABEL]]
    words += (["..."] if len(keys) > _SETTINGS_IN_A_LABEL else []) + (
        ["(fresh seeds)"] if STAGE_TAG in own else []
    )
    return " ".join(words)


def _short(value: str) -> str:
    value = re.sub(r"\d+\.\d{7,}(e-\d+)?", lambda number: f"{float(number[0]):.4g}", value)
    return value if len(value) <= 30 else f"{value[:27]}..."


def differences(everyone: Sequence[dict[str, str]]) -> tuple[str, ...]:
    """Return the keys that differ, but for those that one algorithm has and another lacks."""
    keys = {key for own in everyone for key in varying_beside(own, everyone)}
    keys |= {k for k in _varying(everyone) if len({one[k] for one in everyone if k in one}) > 1}
    return tuple(sorted(keys - {STAGE_TAG}))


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
