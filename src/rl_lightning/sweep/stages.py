"""A sweep from start to end: check, tune, write the best config, rescore it."""

import contextlib
import math
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Protocol

from rl_lightning.analysis.logged_run import (
    FRESH_SEEDS,
    MEAN_RETURN,
    STAGE_TAG,
    SWEEP_TAG,
    metric_title,
)
from rl_lightning.analysis.reports import format_estimate
from rl_lightning.analysis.statistics import estimate, interquartile_mean
from rl_lightning.config.command_line import write_config
from rl_lightning.core.errors import InputError, RunError, import_extra
from rl_lightning.core.output import format_return
from rl_lightning.core.tables import markdown_paragraphs
from rl_lightning.evaluation.score import limits_first
from rl_lightning.runs.folder import ROOT, folder_name, is_cut_short
from rl_lightning.runs.tracking.experiments import describe_run, like_pattern
from rl_lightning.runs.tracking.outages import waiting_out_outages
from rl_lightning.runs.tracking.store import configure_mlflow, open_store, store_errors
from rl_lightning.runs.tracking.tags import valid_name
from rl_lightning.settings.merge import merge
from rl_lightning.sweep.definition import Point, Sweep, corners, describe_point, digest, grid_points
from rl_lightning.sweep.executor import Executor, GpuPool, Overview, Processes
from rl_lightning.sweep.parent_run import (
    FINGERPRINT_TAG,
    ParentRun,
    SweepLocation,
    folder_lock,
    has_other_defaults,
    has_space_of,
    holding,
)
from rl_lightning.sweep.runner import Grid, Runner, Scored, StoredRun
from rl_lightning.sweep.status_lines import StatusLines

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run


@dataclass(frozen=True, kw_only=True)
class Summary:
    """What `run_sweep` returns: the best settings, and their scores."""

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
    by_environment: dict[str, "Summary"] = field(default_factory=dict)
    """Of a grid over several environments. Each has its own best, and the whole has none."""

    def findings(self) -> dict[str, str]:
        """Return what won, as labelled lines for a person."""
        if self.by_environment:
            return {
                f"{label} ({name})": text
                for name, each in self.by_environment.items()
                for label, text in each.findings().items()
            }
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
    """A grid or a search."""

    def tune(self) -> list[Scored]:
        """Train the points, and return those that were scored."""

    def rescore(self, point: Point) -> list[float | None]:
        """Train a point on the fresh seeds, and return each score."""


def _check(sweep: Sweep, processes: Processes) -> tuple[Point, Overview]:
    """Refuse bad settings before any run exists. Returns a point that is good, too."""

    def check(*points: Point) -> tuple[Point, Overview]:
        task = "rl_lightning.sweep.config_checks.check_configs"
        return points[0], processes.run(task, (sweep, points))

    if not sweep.search:
        return check(*grid_points(sweep.grid))
    # Parts of a search space may be invalid, which fails those trials. A wrong key fails both.
    first, last = corners(sweep.search)
    with contextlib.suppress(InputError):
        return check(last)
    return check(first)


def _rescored(runner: Runner, tuner: Tuner, best: Scored, path: Path | None, env: str) -> Summary:
    """Sum up a point. With a `path`, it has won: write its config, and train it on fresh seeds."""
    parent, fresh_scores = runner.parent, []
    logged_as = "return" if runner.metric == MEAN_RETURN else runner.metric
    logged_as = valid_name(logged_as + (f"/{env}" if env else ""))
    if path:
        with folder_lock(path.parent, "setup"):
            write_config(path, runner.sweep.config_at(best.point))
        parent.log_result({f"sweep/best_{logged_as}": best.score}, path)
        fresh_scores = tuner.rescore(best.point)
    if finished := [each for each in fresh_scores if each is not None]:
        parent.log_result({f"sweep/fresh_{logged_as}": fmean(finished)}, None)
    return Summary(
        name=parent.name,
        best=best.point,
        score=best.score,
        fresh_scores=fresh_scores,
        best_config=path,
        metric=runner.metric,
        experiment=parent.experiment,
        limit_excess=best.excess,
    )


def _tune_and_rescore(runner: Runner, folder: Path, envs: Sequence[str]) -> Summary:
    """Tune, and rescore the winner on each environment.

    `envs` are those of a grid's points. Scores are ranked only within each.
    """
    tuner: Tuner = Grid(runner)
    if runner.sweep.search:
        from rl_lightning.sweep.search import Search

        tuner = Search(runner, folder)
    scored = sorted(tuner.tune(), key=lambda x: (limits_first(x.excess, x.score), -x.number))
    if not scored:
        raise RunError("no config finished on every seed; the failures are above")
    if len(set(envs)) == 1:
        best = scored[-1]
        runner.mark_best([best] if best.point else [])
        return _rescored(runner, tuner, best, folder / "best.yaml" if best.point else None, "")
    winners = dict(sorted({envs[each.number]: each for each in scored}.items()))
    paths = {env: folder / f"best-{folder_name(env)}.yaml" for env in envs if envs.count(env) > 1}
    runner.mark_best(best for env, best in winners.items() if env in paths)
    each = {env: _rescored(runner, tuner, x, paths.get(env), env) for env, x in winners.items()}
    return Summary(
        name=runner.parent.name,
        best={},
        score=math.nan,
        fresh_scores=[],
        best_config=None,
        metric=runner.metric,
        experiment=runner.parent.experiment,
        by_environment=each,
    )


def _is_scored_alike(sweep: Sweep, children: Sequence["Run"]) -> bool:
    episodes = {run.data.metrics.get("final/episodes", sweep.episodes) for run in children}
    seeds = {x.data.params.get("seed") for x in children if x.data.tags[STAGE_TAG] != FRESH_SEEDS}
    has_seeds = not sweep.search or seeds <= {None, *map(str, sweep.tuning_seeds)}
    return episodes == {sweep.episodes} and has_seeds


def _as_begun(
    sweep: Sweep, place: SweepLocation, point: Point, processes: Processes
) -> tuple["Run", Point] | None:
    """Return the parent that this command began under other defaults, and the settings to keep."""
    parents = [named] if (named := place.parent()) else []
    if not (named or sweep.name):  # its name was made from the packaged config of that time
        parents = place.parents_named_like(like_pattern(re.sub(r"\w+$", "______", place.name)))
    for parent in (x for x in parents if has_other_defaults(x) and has_space_of(x, sweep)):
        children = place.children_of(parent.info.run_id)
        is_same = parent.data.tags[FINGERPRINT_TAG] == sweep.fingerprint
        task = sweep.config_at(point), [*map(StoredRun.of, children)], [*point]
        kept = processes.run("rl_lightning.sweep.begun.kept_settings", task)
        if kept is None:
            continue
        if "model.class_path" in point:  # one algorithm's settings are not another's
            kept = kept._replace(stored={})
        # A finished one with other settings may as well have been given them by its command.
        is_meant = named or parent.info.status != "FINISHED" or not kept.stored
        if is_same or (is_meant and kept.is_same_command and _is_scored_alike(sweep, children)):
            return parent, kept.stored
    return None


def _placed(
    client: "MlflowClient", sweep: Sweep, point: Point, seen: Overview, processes: Processes
) -> tuple[Sweep, str, str, Point]:
    """Return the sweep as it began, its name and fingerprint, and the settings that it keeps."""
    name = sweep.name or f"{seen.algorithm.lower()}-{sweep.fingerprint[:6]}"
    fingerprint, kept = sweep.fingerprint, Point()
    if begun := _as_begun(sweep, SweepLocation(client, sweep, name), point, processes):
        parent, kept = begun
        name = parent.data.tags[SWEEP_TAG]
        fingerprint = parent.data.tags[FINGERPRINT_TAG]
    if changed := SweepLocation(client, sweep, name).changed_sources(seen.sources):
        if sweep.name:
            what = ", ".join(changed)
            raise InputError(f"{what} changed after the sweep {name!r} began; choose another name")
        return sweep, f"{name}-{digest(seen.sources)[:6]}", sweep.fingerprint, {}
    if kept:
        sweep = replace(sweep, config=merge(sweep.config, kept))
    return sweep, name, fingerprint, kept


def _folder(env: str, name: str) -> Path:
    """Long names may differ only where a folder's name is cut."""
    usual = ROOT / folder_name(env) / f"sweep-{folder_name(name)}"
    if is_cut_short(name) and not (usual / "study.db").exists():  # of an earlier release
        return usual.with_name(f"{usual.name}-{digest(name)[:6]}")
    return usual


def run_sweep(sweep: Sweep) -> Summary:
    """Run whatever of a sweep is not done yet. Raises `Stopped` after Ctrl-C or SIGTERM.

    It starts processes, so a script must call it under `if __name__ == "__main__":`.
    """
    if sweep.search:
        import_extra("optuna", "sweep")
    configure_mlflow()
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
            point, seen = _check(sweep, processes)
            client = open_store(create=True)
            with store_errors():
                sweep, name, fingerprint, kept = _placed(client, sweep, point, seen, processes)
        stack.enter_context(executor.stopped_by_signals())
        stack.enter_context(waiting_out_outages(executor.stopping))
        processes.gpus, env = GpuPool(seen.gpus), seen.environments[0]
        folder = _folder(env, name)
        # Only a search can be worked on by two commands at once.
        with holding(folder, shared=bool(sweep.search)), store_errors():
            with folder_lock(folder, "setup"):
                parent = ParentRun(open_store(), sweep, name, env, fingerprint=fingerprint)
            parent.note_sources(seen.sources)
            on = ", ".join(dict.fromkeys(seen.environments))
            scored = f", scored by {seen.metric}" if seen.metric != MEAN_RETURN else ""
            gpus = f", over {min(len(seen.gpus), sweep.workers)} GPUs" if len(seen.gpus) > 1 else ""
            lines.say(f"Sweep {name}: {seen.algorithm} on {on}, {sweep.describe()}{scored}{gpus}")
            if kept:
                began = describe_point(kept).replace("init_args.", "")
                lines.say(f"Defaults have changed, and it keeps what it began with: {began}")
            runner = Runner(sweep, seen.metric, parent, executor, lines)
            with parent.recording_status(folder, "the same command"):
                summary = _tune_and_rescore(runner, folder, seen.environments)
                describe_run(parent.client, parent.run_id, markdown_paragraphs(summary.findings()))
    return summary
