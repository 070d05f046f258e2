"""Train each tuned config on its report seeds, print their table, and draw the pictures.

python -m benchmarks.results FOLDER

The runs go to FOLDER/mlruns. Run again, it carries on from there.
"""

import argparse
import contextlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from benchmarks.publish import DOCS
from rl_lightning import load_config, open_store
from rl_lightning.analysis import Group, compare, find_runs
from rl_lightning.analysis.plots import draw_curves
from rl_lightning.analysis.statistics import estimate
from rl_lightning.core.tables import markdown_table
from rl_lightning.sweep import Sweep, run_sweep
from rl_lightning.sweep.definition import digest

FIRST_SEED = 200  # no config may be tuned on these
HEADLINES = ("ppo/lunar_lander", "ppo/half_cheetah", "dqn/mountain_car")


class Published(NamedTuple):
    mean: float
    budget: str
    source: str = "Zoo"
    spread: float | None = None
    seeds: int = 5
    """Of ours."""
    tried: int = 1
    """Our configs that have been scored on the report seeds."""

    def __str__(self) -> str:
        spread = f" ± {self.spread}" if self.spread else ""
        return f"{self.mean:,}{spread} at {self.budget} ({self.source})"


PUBLISHED = {
    "ppo/acrobot": Published(-73.5, "1M"),
    "ppo/mountain_car": Published(-110.4, "1M"),
    "ppo/pendulum": Published(-172.2, "100k"),
    "ppo/lunar_lander": Published(242, "1M", "Zoo, on v2"),
    "ppo/hopper": Published(2383, "1M", "CleanRL, on v4", spread=272, seeds=3),
    "ppo/half_cheetah": Published(1443, "1M", "CleanRL, on v4", spread=46, seeds=3, tried=2),
    "a2c/acrobot": Published(-83.4, "500k"),
    "a2c/pendulum": Published(-163.0, "1M"),
    "dqn/acrobot": Published(-76.6, "100k"),
    "dqn/mountain_car": Published(-100.8, "120k"),
    "dqn/lunar_lander": Published(154, "100k", "Zoo, on v2"),
    "sac/pendulum": Published(-157.0, "20k"),
    "td3/pendulum": Published(-151.9, "20k"),
}


def measure(name: str, workers: int, overrides: list[str]) -> Group:
    config, seeds = load_config(["--config", f"{name}.yaml", *overrides]), PUBLISHED[name].seeds
    # Named after the settings, so that an edited config is trained anew.
    title = f"{name.replace('/', '-')}-{digest(config)[:6]}"
    run_sweep(Sweep(config=config, seeds=seeds, first_seed=FIRST_SEED, workers=workers, name=title))
    [comparison] = compare(find_runs(open_store(), [title]))
    [group] = comparison.groups
    if len(group.runs) != seeds:
        raise SystemExit(f"{name}: only {len(group.runs)} of {seeds} runs finished")
    return group


def _mean(scores: np.ndarray) -> np.ndarray:
    return scores.mean(-1)


SCORE_COLUMNS = ["Mean return", "95% interval", "Worst seed"]


def score_cells(group: Group) -> list[str]:
    mean, low, high = estimate(_mean, group.returns)
    return [f"{mean:,.1f}", f"{low:,.1f} to {high:,.1f}", f"{group.returns.min():,.1f}"]


def verdict(name: str, group: Group) -> str:
    published = PUBLISHED[name].mean
    shortfall = (published - group.returns.mean()) / abs(published)
    return "above" if shortfall <= 0 else f"{shortfall:.1%} below"


def table(groups: dict[str, Group]) -> str:
    rows = [["Config", "Steps", *SCORE_COLUMNS, "Seconds", "Published", "Ours is", "Configs tried"]]
    for name, group in groups.items():
        ours = [f"{group.steps:,}", *score_cells(group), f"{group.seconds:.0f}"]
        rows.append(
            [name, *ours, str(PUBLISHED[name]), verdict(name, group), str(PUBLISHED[name].tried)]
        )
    return markdown_table(rows)


def compiled_table(groups: dict[str, Group]) -> str:
    rows = [[name, *score_cells(group), verdict(name, group)] for name, group in groups.items()]
    return markdown_table([["Config", *SCORE_COLUMNS, "To the published figure"], *rows])


def draw(groups: dict[str, Group], columns: int, path: Path) -> None:
    rows = -(-len(groups) // columns)
    figure = Figure(figsize=(3 * columns, 2.4 * rows), dpi=90, layout="constrained")
    for index, (name, group) in enumerate(groups.items()):
        axes = figure.add_subplot(rows, columns, index + 1, title=name)
        draw_curves(axes, [group], "rollout/episode_return")
        axes.axhline(PUBLISHED[name].mean, color="grey", linestyle="--", linewidth=1)
        axes.set_ylabel("training return" if index % columns == 0 else "")
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument(
        "--only", nargs="+", choices=PUBLISHED, help="print these; draw no pictures"
    )
    parser.add_argument("--compile", action="store_true", help="every update, for its own table")
    arguments = parser.parse_args()
    overrides = ["--model.runtime.compile=true"] if arguments.compile else []
    arguments.folder.mkdir(parents=True, exist_ok=True)
    with contextlib.chdir(arguments.folder):
        groups = {
            name: measure(name, arguments.workers, overrides)
            for name in arguments.only or PUBLISHED
        }
    print((compiled_table if arguments.compile else table)(groups))
    if not (arguments.only or arguments.compile):
        draw(groups, 3, DOCS / "results.png")
        draw({name: groups[name] for name in HEADLINES}, 3, DOCS / "curves.png")


if __name__ == "__main__":
    main()
