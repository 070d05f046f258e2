"""Numbers that an environment reports in `info` when an episode ends."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rl_lightning.core.errors import RunError

SUCCESS_KEY, SUCCESS_RATE = "is_success", "success_rate"
COST = "cost/"
"""Before a key of `info`: the name of its sum over an episode."""
ACTION_CHANGE, EXCESS = "mean_action_change", "limit_excess"
OVERSHOOT, SETTLING_TIME, STEADY_ERROR = OF_A_RESPONSE = (
    "overshoot",
    "settling_time",
    "steady_error",
)
"""Each is followed by a slash, and the name of a variable that has a reference."""

Report = dict[str, float]
"""One episode's numbers, by the name that they are logged under."""
Columns = dict[str, np.ndarray]
"""The same for many episodes, with NaN for a missing number. It always has `SUCCESS_RATE`."""


def team_return(team: str) -> str:
    """Return the name that a team's return is logged as."""
    return f"team/{team}/return"


def metric_names(keys: Sequence[str]) -> dict[str, str]:
    """Return the `info` key of each metric, given `env.info_metrics`."""
    return {SUCCESS_RATE: SUCCESS_KEY} | {key: key for key in keys}


def find_entry(info: Mapping[Any, Any], key: str) -> Any:
    """Return an entry of `info`, or None. A dotted key also reaches into nested dicts."""
    if key in info:
        return info[key]
    outer, _, inner = key.partition(".")
    nested = info.get(outer)
    return find_entry(nested, inner) if inner and isinstance(nested, Mapping) else None


def as_metric(value: Any, key: str) -> float:
    """Return an entry of `info` as one number, or refuse it."""
    try:
        return float(value.item() if hasattr(value, "item") else value)
    except (TypeError, ValueError, RuntimeError):
        raise RunError(
            f"info[{key!r}] is logged, so it should be one number, not {value!r:.60}"
        ) from None


def read_report(info: Mapping[Any, Any], keys: Sequence[str]) -> Report:
    """Read the metrics in an episode's last `info`. One that is missing or NaN is left out."""
    report = {}
    for name, key in metric_names(keys).items():
        value = find_entry(info, key)
        if value is not None and math.isfinite(number := as_metric(value, key)):
            report[name] = number
    return report


def as_columns(reports: Sequence[Report]) -> Columns:
    """Turn one report for each episode into one column for each metric."""
    names = dict.fromkeys([SUCCESS_RATE, *(name for report in reports for name in report)])
    return {name: np.array([report.get(name, np.nan) for report in reports]) for name in names}


def as_reports(columns: Columns) -> list[Report]:
    """Turn columns back into one report for each episode."""
    rows = zip(*(column.tolist() for column in columns.values()), strict=True)
    return [
        {name: value for name, value in zip(columns, row, strict=True) if math.isfinite(value)}
        for row in rows
    ]


def by_name(reports: Sequence[Report], has_success: bool = False) -> dict[str, np.ndarray]:
    """Return the values that were reported, for each metric that has any."""
    return joined([as_columns(reports)], has_success)


def joined(blocks: Sequence[Columns], has_success: bool = False) -> dict[str, np.ndarray]:
    """Join blocks of columns, and keep the values that were given."""
    values = {}
    for name in dict.fromkeys(name for block in blocks for name in block):
        column = np.concatenate([block[name] for block in blocks if name in block])
        is_given = np.isfinite(column)
        if name == SUCCESS_RATE and (has_success or is_given.any()):
            # Many environments mention success only when they meet it, so silence is failure.
            values[name] = np.where(is_given, column, 0.0)
        else:
            values[name] = column[is_given]
    return {name: column for name, column in values.items() if len(column)}
