"""One run of a sweep: skipped if it is done, resumed if it was begun, and never fatal."""

import itertools
import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, TypeVar

from rl_lightning.analysis.logged_run import FRESH_SEEDS, PRUNED_TAG, SHORT_NAME_TAG, curve_names
from rl_lightning.core.errors import InputError, RunError
from rl_lightning.core.output import format_return
from rl_lightning.runs.folder import CONFIG, LAST
from rl_lightning.runs.tracking.tags import FOLDER_TAG, NAME_TAG
from rl_lightning.sweep.definition import Point, Sweep, describe_point, digest, grid_points
from rl_lightning.sweep.job import EpochReport, GpuPool, Job
from rl_lightning.sweep.parent_run import ParentRun
from rl_lightning.sweep.processes import Processes
from rl_lightning.sweep.status_lines import StatusLines

if TYPE_CHECKING:
    from mlflow.entities import Run

T = TypeVar("T")
R = TypeVar("R")

_TRAIN = "rl_lightning.sweep.worker.train_and_score"

Pruner = Callable[[EpochReport], bool]


@dataclass(frozen=True)
class Result:
    """A run that was neither scored nor pruned has failed."""

    score: float | None = None
    pruned: bool = False


def _checkpoint_of(run: "Run", key: str) -> str | None:
    """None if the run saved nothing yet, or did so on another machine."""
    folder = Path(run.data.tags[FOLDER_TAG])
    try:
        is_this_run = key in (folder / CONFIG).read_text("utf-8", errors="replace")
    except OSError:
        is_this_run = _run_id_in(folder / LAST) == run.info.run_id
    return str(folder / LAST) if is_this_run and (folder / LAST).is_file() else None


def _run_id_in(checkpoint: Path) -> str | None:
    from rl_lightning.runs.origin import Origin  # it imports torch

    try:
        return Origin.read(checkpoint).run_id
    except InputError:
        return None


def _usable_cores() -> int:
    """A scheduler or `taskset` may allow fewer than the machine has."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@dataclass(frozen=True)
class Runner:
    sweep: Sweep
    metric: str
    parent: ParentRun
    processes: Processes
    gpus: GpuPool
    status: StatusLines

    def run(
        self, stage: str, number: int | None, point: Point, seed: int, prune: Pruner | None = None
    ) -> Result:
        """Train and score the `number`th point of a stage such as "trial" on one seed."""
        label = f"{stage}{'' if number is None else number}-seed{seed}".removeprefix("seeds-")
        title = f"{label} {describe_point(point)}".rstrip()
        key = digest([self.parent.full_name, label, point])
        earlier = self.parent.find(key)
        if earlier and PRUNED_TAG in earlier.data.tags:
            return Result(pruned=True)
        score = earlier.data.metrics.get(curve_names(self.metric).final) if earlier else None
        if score is not None and math.isfinite(score):
            self.status.say(f"{title}: {format_return(score)} (done before)")
            return Result(score)
        if earlier:
            self.parent.mark_abandoned(earlier)
            self.parent.clear_failure(earlier)
        name, tags = f"{self.parent.name}-{label}", self.parent.tags_of_child(key, stage)
        if point:  # first, as a chart's legend cuts a name short
            tags |= {NAME_TAG: f"{describe_point(point):.120} ({name:.120})", SHORT_NAME_TAG: name}
        settings = {
            "seed_everything": seed,
            "run.name": name,
            "run.tags": tags,
            "ckpt_path": earlier and _checkpoint_of(earlier, key),
        }
        try:
            score = self._train(label, point | settings, prune)
        except (InputError, RunError) as error:
            self.parent.mark_failed(key, str(error))
            self.status.say(f"{title}: failed: {error}")
            return Result()
        if score is None:
            self.parent.mark_pruned(key)
        self.status.say(f"{title}: {'pruned' if score is None else format_return(score)}")
        return Result(score, pruned=score is None)

    def _train(self, label: str, settings: Point, prune: Pruner | None) -> float | None:
        def answer(report: EpochReport) -> bool:
            self.status.update(label, report.progress)
            return prune is not None and prune(report)

        job = Job(
            config=self.sweep.config_at(settings),
            metric=self.metric,
            episodes=self.sweep.episodes,
            threads=max(_usable_cores() // self.sweep.workers, 1),
        )
        self.status.update(label, 0)
        try:
            with self.gpus.borrowed() as variables:
                return self.processes.run(_TRAIN, job, answer, variables)
        finally:
            self.status.update(label, None)

    def in_parallel(self, work: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """Threads, each of which waits for one run's process. An error in one stops them all."""
        with ThreadPoolExecutor(self.sweep.workers) as threads:
            futures = [threads.submit(work, item) for item in items]
            for future in as_completed(futures):
                if future.exception():
                    self.processes.stop()
                    threads.shutdown(cancel_futures=True)
                    future.result()
        return [future.result() for future in futures]


class Grid:
    def __init__(self, runner: Runner) -> None:
        self._runner, self._sweep = runner, runner.sweep

    def tune(self) -> list[tuple[Point, float]]:
        """The points that finished on every seed, and their mean scores."""
        points, seeds = grid_points(self._sweep.grid), self._sweep.tuning_seeds
        scores: dict[int, list[float]] = defaultdict(list)

        def train(job: tuple[int, int]) -> None:
            index, seed = job
            stage, number = ("point", index) if self._sweep.grid else ("seeds", None)
            if (score := self._runner.run(stage, number, points[index], seed).score) is not None:
                scores[index].append(score)

        self._runner.in_parallel(train, itertools.product(range(len(points)), seeds))
        complete = [index for index in sorted(scores) if len(scores[index]) == len(seeds)]
        return [(points[index], fmean(scores[index])) for index in complete]

    def rescore(self, point: Point) -> list[float | None]:
        def score(seed: int) -> float | None:
            return self._runner.run(FRESH_SEEDS, None, point, seed).score

        return self._runner.in_parallel(score, self._sweep.fresh_seeds)
