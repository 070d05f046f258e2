"""The settings that define a group of runs, and that tell groups apart."""

import re
from collections.abc import Sequence
from dataclasses import replace

from rl_lightning.analysis.reading import FRESH_SEEDS, STAGE_TAG, Run
from rl_lightning.runs.tracking.store import NON_DEFAULT_TAG

_SETTINGS_IN_A_LABEL = 3
# These leave what is learned unchanged.
_IGNORED = re.compile(r"seed|evaluation\.every|env\.workers|(run\.|trainer\.(enable_|logger)).*")


def _fold_schedules(params: dict[str, str]) -> dict[str, str]:
    """Each schedule as one setting, so that it lines up with a constant."""
    folded = dict(params)
    for key in (key.removesuffix(".kind") for key in params if key.endswith(".kind")):
        parts = [f"{key}.{part}" for part in ("kind", "start", "end", "steps", "fraction")]
        if all(part in params for part in parts):
            kind, start, end, steps, fraction = map(folded.pop, parts)
            if kind == "None":  # a resume replaced it with a constant
                continue
            folded[key] = f"{kind} {start} to {end}"
            folded[key] += f" over {steps} steps" * (steps != "None")
            folded[key] += f" over {fraction} of the budget" * (fraction != "None")
    return folded


def _parents(key: str) -> list[str]:
    return [key[:dot] for dot, letter in enumerate(key) if letter == "."]


def with_later_settings(runs: Sequence[Run]) -> list[Run]:
    """Give each run the settings that were added after it, as the newer runs show them."""
    defaults: dict[str | None, dict[str, tuple[str, set[str]]]] = {}
    for run in runs:
        if NON_DEFAULT_TAG in run.tags:
            chosen = set(run.tags[NON_DEFAULT_TAG].split())
            known = defaults.setdefault(run.params.get("algorithm"), {})
            for key in run.params.keys() - chosen - known.keys():
                if not key.startswith("trainer."):
                    known[key] = run.params[key], chosen.intersection(_parents(key))
    return [_completed(run, defaults.get(run.params.get("algorithm"), {})) for run in runs]


def _completed(run: Run, defaults: dict[str, tuple[str, set[str]]]) -> Run:
    """`defaults` has each key's value, and the optional groups that the key belongs to."""
    groups = {parent for key in run.params for parent in _parents(key)}
    added = {
        key: value
        for key, (value, optional) in defaults.items()
        if key not in groups and optional <= groups and run.params.keys().isdisjoint(_parents(key))
    }
    return replace(run, params=added | run.params)


def settings_of(run: Run) -> dict[str, str]:
    """Runs for which this is equal belong to one group."""
    params = sorted(_fold_schedules(run.params).items())
    settings = {key: value for key, value in params if not _IGNORED.fullmatch(key)}
    # Pooled with the runs for which they were picked, fresh seeds would inherit their luck.
    if run.tags.get(STAGE_TAG) == FRESH_SEEDS:
        settings[STAGE_TAG] = FRESH_SEEDS
    return settings


def _varying(settings: Sequence[dict[str, str]]) -> list[str]:
    keys = sorted({key for one in settings for key in one})
    return [key for key in keys if len({one.get(key) for one in settings}) > 1]


def _varying_beside(own: dict[str, str], everyone: Sequence[dict[str, str]]) -> list[str]:
    return _varying([one for one in everyone if one.get("algorithm") == own.get("algorithm")])


def label(own: dict[str, str], everyone: Sequence[dict[str, str]]) -> str:
    """The algorithm, and what sets this group apart from others of that algorithm."""
    keys = [key for key in _varying_beside(own, everyone) if key in own and key != STAGE_TAG]
    words = [own.get("algorithm", "run").rpartition(".")[2]]
    words += [f"{key}={_short(own[key])}" for key in keys[:_SETTINGS_IN_A_LABEL]]
    words += ["..."] * (len(keys) > _SETTINGS_IN_A_LABEL) + ["(fresh seeds)"] * (STAGE_TAG in own)
    return " ".join(words)


def _short(value: str) -> str:
    value = re.sub(r"\d+\.\d{7,}(e-\d+)?", lambda number: f"{float(number[0]):.4g}", value)
    return value if len(value) <= 30 else f"{value[:27]}..."


def differences(everyone: Sequence[dict[str, str]]) -> tuple[str, ...]:
    """Keys that differ, leaving out those that one algorithm has and another lacks."""
    keys = {key for own in everyone for key in _varying_beside(own, everyone)}
    keys |= {k for k in _varying(everyone) if len({one[k] for one in everyone if k in one}) > 1}
    return tuple(sorted(keys - {STAGE_TAG}))
