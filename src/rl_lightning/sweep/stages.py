"""A sweep from start to end: check, tune, write the best config, rescore it."""

import contextlib
import shlex
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Protocol

from rl_lightning.analysis.logged_run import MEAN_RETURN, metric_title
from rl_lightning.analysis.reports import format_estimate
from rl_lightning.analysis.statistics import estimate, interquartile_mean
from rl_lightning.core.atomic import replacing
from rl_lightning.core.errors import InputError, RunError, import_extra
from rl_lightning.core.output import format_return
from rl_lightning.core.tables import markdown_paragraphs
from rl_lightning.evaluation.score import limits_first
from rl_lightning.runs.folder import ROOT, folder_name
from rl_lightning.runs.tracking.experiments import describe_run
from rl_lightning.runs.tracking.store import configure_mlflow, open_store, store_errors
from rl_lightning.runs.tracking.tags import valid_name
from rl_lightning.settings.encoding import encode_config
from rl_lightning.settings.syntax import dump_yaml
from rl_lightning.sweep.definition import Point, Sweep, corners, describe_point, grid_points
from rl_lightning.sweep.executor import Executor
from rl_lightning.sweep.job import GpuPool, Overview
from rl_lightning.sweep.parent_run import ParentRun, as_begun_sweep, folder_lock, holding
from rl_lightning.sweep.processes import Processes
from rl_lightning.sweep.runner import Grid, Runner, Scored
from rl_lightning.sweep.status_lines import StatusLines


@dataclass(frozen=True, kw_only=True)
class Summary:
    name: str
    """What `compare` and `find_runs` know the sweep by."""
    best: Point
    """The winning settings; empty for a sweep over seeds alone."""
    score: float
    """Their mean `metric` over the sweep's seeds."""
    fresh_scores: list[float | None]
    """Their `metric` on each fresh seed, or None where the run failed."""
    best_config: Path | None
    metric: str = MEAN_RETURN
    """The config's `evaluation.metric`."""
    experiment: str | None = None
    """The MLflow experiment, if the user chose one."""
    limit_excess: float = 0.0
    """Above 0 if no settings kept to the limits, and the nearest to them won."""

    def findings(self) -> dict[str, str]:
        """What won, as labelled lines for a person."""
        title = metric_title(self.metric)
        mean = f"mean {title} {format_return(self.score)}"
        if self.limit_excess > 0:
            mean += f" (the limits were never met: it is over by {self.limit_excess:.0%})"
        if self.best_config is None:
            return {"Score": f"{mean} over the seeds"}
        rows = {
            "Best": describe_point(self.best),
            "Tuning seeds": f"{mean}, flattered by being the best",
        }
        if fresh := [score for score in self.fresh_scores if score is not None]:
            failed = len(self.fresh_scores) - len(fresh)
            iqm = format_estimate(estimate(interquartile_mean, fresh))
            failures = f"; {failed} failed" if failed else ""
            rows["Fresh seeds"] = f"IQM {title} {iqm} over {len(fresh)}{failures}"
        return rows | {
            "Train it": f"rl-lightning fit --config {shlex.quote(str(self.best_config))}"
        }


class Tuner(Protocol):
    def tune(self) -> list[Scored]: ...

    def rescore(self, point: Point) -> list[float | None]: ...


def _check(sweep: Sweep, processes: Processes) -> Overview:
    """Refuse bad settings before any run exists."""

    def check(*points: Point) -> Overview:
        return processes.run("rl_lightning.sweep.config_checks.check_configs", (sweep, points))

    if not sweep.search:
        return check(*grid_points(sweep.grid))
    # Parts of a search space may be invalid, which fails those trials. A wrong key fails both.
    first, last = corners(sweep.search)
    with contextlib.suppress(InputError):
        return check(last)
    return check(first)


def _tune_and_rescore(runner: Runner, folder: Path) -> Summary:
    sweep, parent = runner.sweep, runner.parent
    logged_as = "return" if runner.metric == MEAN_RETURN else valid_name(runner.metric)
    tuner: Tuner = Grid(runner)
    if sweep.search:
        from rl_lightning.sweep.search import Search

        tuner = Search(runner, folder)
    scored = tuner.tune()
    if not scored:
        raise RunError("no config finished on every seed; the failures are above")
    best, score, excess = max(scored, key=lambda each: limits_first(each.excess, each.score))
    best_config, fresh_scores = None, []
    if best:
        best_config = folder / "best.yaml"
        with folder_lock(folder, "setup"), replacing(best_config) as file:
            file.write(dump_yaml(encode_config(sweep.config_at(best))).encode())
        parent.log_result({f"sweep/best_{logged_as}": score}, best_config)
        fresh_scores = tuner.rescore(best)
    if finished := [each for each in fresh_scores if each is not None]:
        parent.log_result({f"sweep/fresh_{logged_as}": fmean(finished)}, None)
    return Summary(
        name=parent.name,
        best=best,
        score=score,
        fresh_scores=fresh_scores,
        best_config=best_config,
        metric=runner.metric,
        experiment=parent.experiment,
        limit_excess=excess,
    )


def run_sweep(sweep: Sweep) -> Summary:
    """Do whatever of this sweep is not done yet. Raises `Stopped` after Ctrl-C or SIGTERM.

    It starts processes, so a script must call it under `if __name__ == "__main__":`.
    """
    if sweep.search:
        import_extra("optuna", "sweep")
    configure_mlflow()
    sweep = as_begun_sweep(sweep)
    processes = Processes(preload="rl_lightning.sweep.warm")
    with contextlib.ExitStack() as stack:
        executor: Executor = processes
        if sweep.cluster is not None:
            from rl_lightning.sweep.cluster import Cluster

            cluster = Cluster(sweep.cluster, sweep.cpus, sweep.gpus)
            executor = stack.enter_context(contextlib.closing(cluster))
        if sweep.workers == 1 < executor.capacity:
            sweep = replace(sweep, workers=executor.capacity)
        lines = stack.enter_context(contextlib.closing(StatusLines()))
        with processes.stopped_by_signals():
            algorithm, env, metric, gpus = _check(sweep, processes)
        stack.enter_context(executor.stopped_by_signals())
        processes.gpus = GpuPool(gpus)
        name = sweep.name or f"{algorithm.lower()}-{sweep.fingerprint[:6]}"
        folder = ROOT / folder_name(env) / f"sweep-{folder_name(name)}"
        client = open_store(create=True)
        # Only a search can be worked on by two commands at once.
        with holding(folder, shared=bool(sweep.search)), store_errors():
            with folder_lock(folder, "setup"):
                parent = ParentRun(client, sweep, name, env)
            scored = f", scored by {metric}" * (metric != MEAN_RETURN)
            spread = f", over {min(len(gpus), sweep.workers)} GPUs" * (len(gpus) > 1)
            lines.say(f"Sweep {name}: {algorithm} on {env}, {sweep.describe()}{scored}{spread}")
            runner = Runner(sweep, metric, parent, executor, lines)
            with parent.recording_status():
                summary = _tune_and_rescore(runner, folder)
                describe_run(client, parent.run_id, markdown_paragraphs(summary.findings()))
    return summary
