"""Learning curves with confidence bands."""

import io
import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np

from rl_lightning.analysis.comparison import SCALE, Comparison, Group, Overall, across_environments
from rl_lightning.analysis.logged_run import MEAN_RETURN, SUCCESS_RATE, curve_names
from rl_lightning.analysis.statistics import bootstrap_interval, interquartile_mean
from rl_lightning.core.output import format_return
from rl_lightning.core.tables import as_label, printable

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MOST_CURVES = 8
_POINTS = 200


class Band(NamedTuple):
    """A learning curve with its confidence band."""

    x: np.ndarray
    middle: np.ndarray
    low: np.ndarray
    high: np.ndarray


def curve_band(group: Group, metric: str, against: Literal["steps", "seconds"]) -> Band | None:
    """Return the interquartile mean over a group's runs, with its bootstrap interval.

    A run that ended before the others keeps its last value.
    """
    curves = []
    for run in group.runs:
        if metric in run.curves:
            steps, values = run.curves[metric]
            x = steps if against == "steps" else run.seconds_at(steps)
            curves += [(x, values)] if np.isfinite(x).all() else []
    if not curves:
        return None
    start = max(x[0] for x, _ in curves)
    end = max(x[-1] for x, _ in curves)
    grid = np.unique(np.linspace(start, end, _POINTS))
    scores = np.stack([np.interp(grid, x, values) for x, values in curves], axis=-1)
    middle = interquartile_mean(scores)
    # Which run is highest changes along a curve, so each point is resampled by itself.
    return Band(grid, middle, *bootstrap_interval(interquartile_mean, scores, resamples=2000))


def draw_curves(
    axes: "Axes",
    groups: Sequence[Group],
    metric: str,
    against: Literal["steps", "seconds"] = "steps",
) -> None:
    """Draw each group's curve and band, labelled for a legend."""
    from matplotlib.ticker import EngFormatter

    for index, group in enumerate(groups):
        if band := curve_band(group, metric, against):
            seeds = "1 seed" if len(group.runs) == 1 else f"{len(group.runs)} seeds"
            label = as_label(f"#{index + 1} {group.label}, {seeds}")
            marker = "o" if len(band.x) == 1 else None
            axes.plot(band.x, band.middle, color=f"C{index}", label=label, marker=marker)
            axes.fill_between(band.x, band.low, band.high, color=f"C{index}", alpha=0.18, lw=0)
    if against == "steps":
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.set_xlabel("environment steps" if against == "steps" else "training time (s)")
    axes.update_datalim([(0, 0)], updatey=False)
    axes.margins(x=0.01)
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)


def _draw_baselines(axes: "Axes", comparison: Comparison, curve: str) -> None:
    """Draw each baseline as a line. One far below every curve is only named in the legend."""
    metric = curve.partition("/")[2].replace("episode_return", MEAN_RETURN)
    styles = itertools.cycle([":", "-.", (0, (5, 5))])
    low, high = axes.get_ylim()
    for (name, score), style in zip(comparison.baselines(metric).items(), styles, strict=False):
        label = as_label(f"baseline: {name}, {format_return(score.value)}")
        height = score.value if score.value > low - 3 * (high - low) else np.nan
        axes.axhline(height, color="black", linestyle=style, linewidth=1, label=label)


def _title(comparison: Comparison, groups: Sequence[Group]) -> str:
    single = [len(group.runs) == 1 for group in groups]
    shown = "interquartile mean and 95% interval" + (
        " where there are several seeds" if any(single) else ""
    )
    if all(single):
        shown = "one seed" if len(groups) == 1 else "one seed each"
    title = f"{printable(comparison.environment)}: {shown}"
    if len(groups) < len(comparison.groups):
        title += f" (best {len(groups)} of {len(comparison.groups)})"
    return title


def _curves_to_draw(comparison: Comparison, groups: Sequence[Group]) -> list[str]:
    logged = {name for group in groups for run in group.runs for name in run.curves}
    success = [name for name in curve_names(SUCCESS_RATE)[1:] if name in logged][:1]
    others = [
        name for name in (curve_names(comparison.ranked_by).training, *success) if name in logged
    ]
    return list(dict.fromkeys([comparison.metric, *others]))


def plot_comparison(comparison: Comparison) -> "Figure":
    """Plot the best groups' curves in evaluation and training, against env steps and time."""
    from matplotlib.figure import Figure  # not pyplot, which would look for a display

    groups = comparison.groups[:_MOST_CURVES]
    metrics = _curves_to_draw(comparison, groups)
    height = (
        0.6
        + 3.2 * len(metrics)
        + 0.2 * (len(groups) + len(comparison.baselines(comparison.ranked_by)))
    )
    figure = Figure(figsize=(10, height), dpi=120, layout="constrained")
    rows = figure.subplots(len(metrics), 2, sharex="col", sharey="row", squeeze=False)
    for (by_steps, by_time), metric in zip(rows, metrics, strict=True):
        draw_curves(by_steps, groups, metric, "steps")
        draw_curves(by_time, groups, metric, "seconds")
        by_steps.set_ylabel(metric, parse_math=False)
        for axes in (by_steps, by_time):
            _draw_baselines(axes, comparison, metric)
    for axes in rows.flat:
        axes.label_outer()
    if comparison.threshold is not None:
        for axes in rows[0]:
            axes.axhline(comparison.threshold, color="grey", linestyle="--", linewidth=1)
    figure.suptitle(_title(comparison, groups), parse_math=False)
    figure.legend(*rows[0, 0].get_legend_handles_labels(), loc="outside lower left", frameon=False)
    return figure


def _plot_across(configs: Sequence[Overall]) -> "Figure":
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 1.4 + 0.35 * len(configs)), layout="constrained")
    axes = figure.subplots()
    for place, (value, low, high) in enumerate(each.score for each in configs):
        axes.plot([value], [place], "o", color=f"C{place}")
        if low is not None and high is not None:
            axes.plot([low, high], [place, place], color=f"C{place}", linewidth=6, alpha=0.4)
    axes.set_yticks(range(len(configs)), [as_label(each.label) for each in configs])
    axes.set(xlim=(-0.02, 1.02), ylim=(len(configs) - 0.5, -0.5), xlabel=SCALE)
    axes.grid(axis="x", alpha=0.3)
    figure.suptitle("Across environments: normalised interquartile mean and 95% interval")
    return figure


def as_pdf(comparisons: Sequence[Comparison]) -> bytes:
    """Return a PDF with a page of curves for each environment, and one of scores across them."""
    from matplotlib.backends.backend_pdf import PdfPages

    with PdfPages(content := io.BytesIO()) as pages:
        if configs := across_environments(comparisons):
            pages.savefig(_plot_across(configs))
        for comparison in (each for each in comparisons if each.groups):
            pages.savefig(plot_comparison(comparison))
    return content.getvalue()
