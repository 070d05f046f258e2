"""The `compare` command: statistics and learning curves over runs."""

import argparse
import math
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from rl_lightning.analysis import (
    Comparison,
    as_csv,
    as_json,
    as_markdown,
    as_text,
    compare,
    find_runs,
)
from rl_lightning.analysis.logged_run import MEAN_RETURN, Run, curve_names
from rl_lightning.analysis.plots import as_pdf
from rl_lightning.analysis.publishing import CURVES, TABLES, log_comparison, write_comparison
from rl_lightning.analysis.reports import as_latex
from rl_lightning.core.errors import InputError, RunError
from rl_lightning.core.ownership import check_replaceable, writing_output
from rl_lightning.core.tables import printable
from rl_lightning.core.validation import suggestion
from rl_lightning.runs.tracking.store import open_store, store_errors

_FORMATS: dict[str, Callable[[Sequence[Comparison]], str | bytes]] = {
    ".md": as_markdown,
    ".csv": as_csv,
    ".json": as_json,
    ".tex": as_latex,
    ".pdf": as_pdf,
}

_DESCRIPTION = """\
Group runs by their settings across seeds, and rank the groups on each environment by the
interquartile mean (IQM) of their final returns, or of another metric, with a 95% bootstrap
interval. Configs that ran on every environment also get one normalised IQM across them.
Learning curves and the tables are logged to MLflow."""

_EXAMPLES = """\
examples:
  rl-lightning compare
  rl-lightning compare --env CartPole-v1 --threshold 475 --output results.md
  rl-lightning compare my-sweep ppo-seed0 --json
  rl-lightning compare --experiment grasping --metric success_rate --threshold 0.9"""


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="rl-lightning compare",
        usage="%(prog)s [NAME ...] [options]",
        description=_DESCRIPTION,
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help="names or ids of runs or sweeps (default: all)")
    add("--env", action="append", default=[], metavar="ID", help="only runs on this environment")
    add("--experiment", action="append", default=[], metavar="NAME", help="only runs in this one")
    add(
        "--metric",
        type=lambda name: name.removeprefix("eval/").removeprefix("final/"),
        metavar="KEY",
        help="rank by success_rate or a key of env.info_metrics, highest first "
        "(default: the runs' evaluation.metric)",
    )
    add("--threshold", type=float, metavar="VALUE", help="report the steps taken to reach this")
    add(
        "--output",
        type=Path,
        action="append",
        default=[],
        metavar="FILE",
        help="write .md, .csv, .json, .tex, or curves as .pdf",
    )
    add("--json", action="store_true", help="print JSON instead of tables")
    add("--no_log", action="store_true", help="draw no curves and add nothing to MLflow")
    return parser


def _check_metric(metric: str, runs: list[Run]) -> None:
    logged = {name for run in runs for name in run.curves}
    if logged.isdisjoint(curve_names(metric)):
        known = {
            name.partition("/")[2]
            for name in logged
            if name.startswith(("eval/", "final/", "rollout/"))
        }
        hint = suggestion(metric, sorted(known - {"episode_return"} | {MEAN_RETURN}))
        raise InputError(f"--metric: none of these runs logged {metric!r}; {hint}")


def main(argv: list[str]) -> int:
    """Run `compare`, and return its exit code."""
    options = _parser().parse_intermixed_args(argv)
    if options.threshold is not None and not math.isfinite(options.threshold):
        raise InputError(f"--threshold should be a finite number, not {options.threshold}")
    for path in options.output:
        if path.suffix.lower() not in _FORMATS:
            raise InputError(f"--output {path} should end in one of {', '.join(_FORMATS)}")
    check_replaceable(*options.output)
    client = open_store()
    with store_errors():
        runs = find_runs(
            client,
            options.names,
            envs=options.env,
            experiments=options.experiment,
            metrics=[options.metric] if options.metric else [],
        )
    if options.metric is not None:
        _check_metric(options.metric, runs)
    comparisons = compare(runs, threshold=options.threshold, metric=options.metric)
    if not any(comparison.groups for comparison in comparisons):
        reasons = " ".join(text for comparison in comparisons for text in comparison.warnings)
        raise InputError(f"there is no finished run to compare. {printable(reasons)}")
    print((as_json if options.json else as_text)(comparisons), end="", flush=True)
    notes = sys.stderr if options.json else sys.stdout
    print(file=notes)
    for path in options.output:
        content = _FORMATS[path.suffix.lower()](comparisons)
        with writing_output(path) as file:
            file.write(content.encode() if isinstance(content, str) else content)
        print(f"Wrote:  {path}", file=notes)
    for comparison in comparisons:
        if comparison.groups and not options.no_log:
            folder = write_comparison(comparison)
            print(f"Curves: {folder / CURVES}", f"Tables: {folder / TABLES}", sep="\n", file=notes)
            try:
                with store_errors():
                    place = log_comparison(client, comparison, folder)
                print(f"MLflow: {printable(place)}", file=notes)
            except RunError as error:  # a team's server may let this user only read
                print(f"warning: the comparison is not logged: {error}", file=sys.stderr)
    return 0
