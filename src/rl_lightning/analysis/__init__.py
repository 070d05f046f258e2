"""Statistics, tables and learning curves over the runs in an MLflow store."""

from rl_lightning.analysis.comparison import Comparison, Group, compare
from rl_lightning.analysis.logged_run import Run, find_runs
from rl_lightning.analysis.plots import plot_comparison
from rl_lightning.analysis.reports import as_csv, as_json, as_markdown, as_text

__all__ = [
    "Comparison",
    "Group",
    "Run",
    "as_csv",
    "as_json",
    "as_markdown",
    "as_text",
    "compare",
    "find_runs",
    "plot_comparison",
]
