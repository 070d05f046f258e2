"""Comparisons written out, for people and for programs."""

import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from rl_lightning.analysis.comparison import SCALE, Comparison, Group, across_environments
from rl_lightning.analysis.logged_run import MEAN_RETURN, SUCCESS_RATE, metric_title
from rl_lightning.analysis.statistics import Estimate
from rl_lightning.core.output import format_return
from rl_lightning.core.tables import (
    Table,
    csv_table,
    escape_markdown,
    markdown_table,
    printable,
    text_table,
)


def format_estimate(estimate: Estimate, number: Callable[[float], str] = format_return) -> str:
    """Format a value with its interval."""
    value, low, high = (None if n is None else number(n) for n in estimate)
    return f"{value}" if low is None else f"{value} ({low} to {high})"


_ACROSS = "Across environments"
_IN_LATEX = {ord(each): f"\\{each}" for each in "&%$#_{}"} | {
    ord(character): f"\\text{name}{{}}"
    for character, name in zip(
        "\\~^<>|", ("backslash", "asciitilde", "asciicircum", "less", "greater", "bar"), strict=True
    )
}


def _finite(value: float) -> float | None:
    return float(value) if np.isfinite(value) else None


def _steps_to_threshold(comparison: Comparison, group: Group) -> tuple[float | None, int | None]:
    """Describe the median steps to the threshold, and how many runs got there."""
    if comparison.threshold is None:
        return None, None
    steps = group.steps_to(comparison.threshold, comparison.metric)
    return _finite(np.median(steps)), int(np.isfinite(steps).sum())


def _other_metrics(comparison: Comparison) -> list[str]:
    """Return and success rate, where runs have them and are ranked by something else."""
    return [
        metric
        for metric in (MEAN_RETURN, SUCCESS_RATE)
        if metric != comparison.ranked_by
        and any(np.isfinite(group.finals(metric)).any() for group in comparison.groups)
    ]


def _mean(group: Group, metric: str) -> float | None:
    return _finite(group.finals(metric).mean())


def _cell(value: float | None) -> str:
    return "" if value is None else format_return(value)


def _ranking(comparison: Comparison) -> Table:
    best, others = comparison.groups[0], _other_metrics(comparison)
    rows = []
    for rank, group in enumerate(comparison.groups, 1):
        row = {
            "#": str(rank),
            "config": group.label,
            "seeds": str(len(group.runs)),
            f"IQM {metric_title(group.ranked_by)} (95% CI)": format_estimate(group.score),
            "mean": _cell(_mean(group, group.ranked_by)),
            **{metric_title(metric): _cell(_mean(group, metric)) for metric in others},
        }
        if len(comparison.groups) > 1:
            better = format_estimate(best.improvement_over(group), "{:.2f}".format)
            row["P(#1 is better)"] = better if rank > 1 else ""
        if comparison.threshold is not None:
            steps, reached = _steps_to_threshold(comparison, group)
            median = "-" if steps is None else f"{steps:,.0f}"
            row[f"steps to {comparison.threshold:g}"] = f"{median} ({reached}/{len(group.runs)})"
        seconds = _finite(group.seconds)
        rows.append(
            row | {"steps": f"{group.steps:,}", "time": f"{seconds:,.1f} s" if seconds else ""}
        )
    score_column = list(rows[0])[3]
    for name, score in comparison.baselines(comparison.ranked_by).items():
        row = {"config": f"baseline: {name}", score_column: format_estimate(score)}
        rows.append(dict.fromkeys(rows[0], "") | row)
    return [list(rows[0]), *(list(row.values()) for row in rows)]


def _differing_settings(comparison: Comparison) -> Table:
    rows = [["setting", *(f"#{rank}" for rank in range(1, len(comparison.groups) + 1))]]
    for key in comparison.differences:
        rows.append([key, *(group.settings.get(key, "") for group in comparison.groups)])
    # A search has many groups and few settings: the long side goes down the page.
    return rows if len(rows) >= len(rows[0]) else list(zip(*rows, strict=True))


def _runs(comparison: Comparison) -> Table:
    metrics = [comparison.ranked_by, *_other_metrics(comparison)]
    rows = [["#", "run", "seed", *(f"final {metric_title(metric)}" for metric in metrics)]]
    for rank, group in enumerate(comparison.groups, 1):
        for run in group.runs:
            finals = (_cell(_finite(run.final(metric))) for metric in metrics)
            rows.append([str(rank), run.name, run.seed or "", *finals])
    return rows


def _tables(comparison: Comparison) -> Iterator[Table]:
    if comparison.groups:
        yield _ranking(comparison)
    if comparison.differences:
        yield _differing_settings(comparison)


def _across(comparisons: Sequence[Comparison]) -> Table:
    rows = [
        [str(rank), each.label, str(each.seeds), format_estimate(each.score, "{:.2f}".format)]
        for rank, each in enumerate(across_environments(comparisons), 1)
    ]
    return [["#", "config", "seeds on each", "normalised IQM (95% CI)"], *rows] if rows else []


def _overall(comparisons: Sequence[Comparison]) -> Callable[[Group], dict[str, float | None]]:
    """Return a function that gives a group's columns for its score across environments."""
    scores = {id(x): each.score for each in across_environments(comparisons) for x in each.groups}
    names = ("normalized_iqm", "normalized_iqm_low", "normalized_iqm_high") if scores else ()
    return lambda group: dict(zip(names, scores.get(id(group), (None,) * 3), strict=False))


def as_text(comparisons: Sequence[Comparison]) -> str:
    """Return the tables as plain text, as `compare` prints them."""
    blocks = []
    for comparison in comparisons:
        blocks += [printable(comparison.environment), *map(text_table, _tables(comparison))]
        blocks.append("\n".join(f"Warning: {printable(text)}" for text in comparison.warnings))
    if rows := _across(comparisons):
        blocks += [_ACROSS, text_table(rows), SCALE]
    return "\n\n".join(filter(None, blocks)) + "\n"


def as_markdown(comparisons: Sequence[Comparison]) -> str:
    """Return the tables as Markdown, with a row for each run too."""
    blocks = []
    for comparison in comparisons:
        blocks.append(f"## {escape_markdown(comparison.environment)}")
        blocks += map(markdown_table, _tables(comparison))
        blocks += [f"**Warning:** {escape_markdown(text)}" for text in comparison.warnings]
        blocks.append(markdown_table(_runs(comparison)))
    if rows := _across(comparisons):
        blocks += [f"## {_ACROSS}", markdown_table(rows), SCALE]
    return "\n\n".join(blocks) + "\n"


def _latex_table(caption: str, rows: Table) -> str:
    def text(cell: str) -> str:  # braces, or a bracket would be read as an option of the line above
        return f"{{{printable(cell).translate(_IN_LATEX)}}}"

    header, *body = (" & ".join(map(text, row)) + r" \\" for row in rows)
    start = [r"\begin{table}", r"\centering", rf"\caption{text(caption)}"]
    tabular = [rf"\begin{{tabular}}{{{'l' * len(rows[0])}}}", header, r"\hline", *body]
    return "\n".join([*start, *tabular, r"\end{tabular}", r"\end{table}"])


def as_latex(comparisons: Sequence[Comparison]) -> str:
    """Return a LaTeX table for each environment and one across them, which need no package."""
    tables = [
        _latex_table(" ".join([f"{each.environment}.", *each.warnings]), _ranking(each))
        for each in comparisons
        if each.groups
    ]
    if rows := _across(comparisons):
        tables.append(_latex_table(f"{_ACROSS}. {SCALE}", rows))
    return "\n\n".join(tables) + "\n"


def _numbers(comparison: Comparison) -> Iterator[tuple[Group, dict[str, Any]]]:
    for rank, group in enumerate(comparison.groups, 1):
        better = comparison.groups[0].improvement_over(group) if rank > 1 else (None, None, None)
        steps_to_threshold, reached = _steps_to_threshold(comparison, group)
        yield (
            group,
            {
                "rank": rank,
                "config": group.label,
                "seeds": len(group.runs),
                **dict(zip(("iqm", "iqm_low", "iqm_high"), group.score, strict=True)),
                "mean": _mean(group, group.ranked_by),
                **dict(zip(("p_best", "p_best_low", "p_best_high"), better, strict=True)),
                "steps_to_threshold": steps_to_threshold,
                "reached_threshold": reached,
                "steps": group.steps,
                "seconds": _finite(group.seconds),
                "ranked_by": group.ranked_by,
                MEAN_RETURN: _mean(group, MEAN_RETURN),
                SUCCESS_RATE: _mean(group, SUCCESS_RATE),
            },
        )


def as_csv(comparisons: Sequence[Comparison]) -> str:
    """Return CSV with a row for each group, and a column for each setting that differs."""
    keys = sorted({key for comparison in comparisons for key in comparison.differences})
    played = [group.baselines(c.ranked_by) for c in comparisons for group in c.groups]
    blank = {f"baseline.{name}": None for each in played for name in sorted(each)}
    overall = _overall(comparisons)
    rows = [
        {"environment": comparison.environment, **numbers, **overall(group)}
        | {"runs": "; ".join(run.name for run in group.runs)}
        | {f"setting.{key}": group.settings.get(key) for key in keys}
        | blank
        | {f"baseline.{k}": x.value for k, x in group.baselines(group.ranked_by).items()}
        for comparison in comparisons
        for group, numbers in _numbers(comparison)
    ]
    return csv_table([list(rows[0]), *(list(row.values()) for row in rows)]) if rows else ""


def _json_group(comparison: Comparison, group: Group) -> dict[str, Any]:
    return {
        "settings": {key: group.settings.get(key) for key in comparison.differences},
        "runs": [
            {"id": run.id, "name": run.name, "seed": run.seed}
            | {"final_return": _finite(run.final_return), "score": run.final(group.ranked_by)}
            | {SUCCESS_RATE: _finite(run.final(SUCCESS_RATE))}
            for run in group.runs
        ],
    }


def as_json(comparisons: Sequence[Comparison]) -> str:
    """Return the comparisons as JSON, as `compare --json` prints them."""
    overall = _overall(comparisons)
    records = [
        {
            "environment": c.environment,
            "metric": c.metric,
            "threshold": c.threshold,
            "groups": [numbers | overall(x) | _json_group(c, x) for x, numbers in _numbers(c)],
            "baselines": {name: x._asdict() for name, x in c.baselines(c.ranked_by).items()},
            "warnings": c.warnings,
        }
        for c in comparisons
    ]
    return json.dumps(records, indent=2, allow_nan=False) + "\n"
