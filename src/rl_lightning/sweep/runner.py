"""One run of a sweep: skipped if it is done, resumed if it was begun, and never fatal."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, cast

from rl_lightning.analysis.logged_run import FRESH_SEEDS, PRUNED_TAG, SHORT_NAME_TAG
from rl_lightning.core.errors import InputError, RunError
from rl_lightning.core.output import format_return
from rl_lightning.core.secrets import redacted
from rl_lightning.envs.episode_metrics import EXCESS
from rl_lightning.runs.folder import LAST
from rl_lightning.runs.tracking.tags import FOLDER_TAG, NAME_TAG, valid_name
from rl_lightning.settings.encoding import concealed
from rl_lightning.settings.merge import merge
from rl_lightning.sweep.definition import (
    Point,
    Sweep,
    brief_point,
    describe_point,
    digest,
    grid_points,
)
from rl_lightning.sweep.executor import EpochReport, Executor, Job, Lost, metrics_prefix
from rl_lightning.sweep.parent_run import ParentRun
from rl_lightning.sweep.status_lines import StatusLines

if TYPE_CHECKING:
    from mlflow.entities import Run

T = TypeVar("T")
R = TypeVar("R")

_TRAIN = "rl_lightning.sweep.worker.train_and_score"
_TRIES = 4  # a run that crashes its own process looks like a lost node

Pruner = Callable[[EpochReport], bool]


@dataclass(frozen=True)
class Result:
    """How one run of a sweep ended. One that was neither scored nor pruned has failed."""

    score: float | None = None
    pruned: bool = False
    metrics: Mapping[str, float] = field(default_factory=dict)
    """All that was measured with the score."""
    error: str = ""

    @property
    def excess(self) -> float:
        """The most that a cost was over its limit, as a share of it."""
        return self.metrics.get(EXCESS, 0.0)


class Scored(NamedTuple):
    """A point, with its means over the seeds."""

    point: Point
    score: float
    excess: float
    number: int
    """In its grid or search."""

    @classmethod
    def of(cls, number: int, point: Point, results: Sequence[Result]) -> "Scored":
        """Average the results of a point's seeds."""
        scores = (cast(float, each.score) for each in results)
        return cls(point, fmean(scores), fmean(each.excess for each in results), number)


class _Entry(NamedTuple):
    key: str
    """What finds its run again."""
    label: str
    title: str
    config: dict[str, Any]
    tags: dict[str, str]


class StoredRun(NamedTuple):
    """A run in MLflow, and the folder that has its checkpoints."""

    run_id: str
    folder: str | None
    """None if another run has taken it."""

    @classmethod
    def of(cls, run: "Run") -> "StoredRun":
        """Read it from MLflow's record."""
        return cls(run.info.run_id, run.data.tags.get(FOLDER_TAG))

    def checkpoint(self) -> Path | None:
        """Return its last.ckpt, or None if it saved nothing yet, or did so on another machine."""
        if self.folder is None or not (path := Path(self.folder, LAST)).is_file():
            return None
        from rl_lightning.runs.resuming import Origin  # it imports torch

        try:
            return path if self.run_id in Origin.read(path).ids else None
        except InputError:
            return path  # a resume says what is wrong with it


@dataclass(frozen=True)
class Runner:
    """Trains and scores a sweep's runs, or finds that they are done."""

    sweep: Sweep
    metric: str
    parent: ParentRun
    executor: Executor
    status: StatusLines

    def run(
        self, stage: str, number: int | None, point: Point, seed: int, prune: Pruner | None = None
    ) -> Result:
        """Train and score the `number`th point of a stage such as "trial" on one seed."""
        label = f"{stage}{'' if number is None else number}-seed{seed}".removeprefix("seeds-")
        key = digest([self.parent.full_name, label, point])
        name = f"{self.parent.name}-{label}"
        tags = self.parent.tags_of_child(key, stage)
        if point:  # first, as a chart's legend cuts a name short
            tags |= {NAME_TAG: f"{brief_point(point):.110} ({name:.120})", SHORT_NAME_TAG: name}
        config = self.sweep.config_at(point | {"seed_everything": seed, "run.name": name})
        title = f"{label} {describe_point(point)}".rstrip()
        return self._result(_Entry(key, label, title, config, tags), prune)

    def mark_best(self, winners: Iterable[Scored]) -> None:
        """Mark the runs of the winning points in MLflow."""
        stage = "trial" if self.sweep.search else "point"
        keys = [
            digest([self.parent.full_name, f"{stage}{each.number}-seed{seed}", each.point])
            for each in winners
            for seed in self.sweep.tuning_seeds
        ]
        self.parent.mark_best(keys)

    def run_until(self, step: int, name: str, config: Mapping[str, Any], seconds: float) -> Result:
        """Train a candidate of `auto.yaml` to this step or for so long, and score it there."""
        return self._result(self._candidate_entry(name, config), until=step, seconds=seconds)

    def resumed(
        self, name: str, config: Mapping[str, Any]
    ) -> tuple[dict[str, Any], dict[str, str]]:
        """Return the config and the tags that carry on a candidate of `auto.yaml`."""
        entry = self._candidate_entry(name, config)
        return self._resumed(entry, self.parent.find(entry.key)), entry.tags

    def candidate_key(self, name: str) -> str:
        """Return the key by which a candidate's run is found again."""
        return digest([self.parent.full_name, name])

    def _candidate_entry(self, name: str, config: Mapping[str, Any]) -> _Entry:
        key = self.candidate_key(name)
        whole = f"{self.parent.name:.200}-{name}"
        tags = self.parent.tags_of_child(key, "race")
        return _Entry(key, name, name, merge(config, {"run.name": whole}), tags)

    def _resumed(self, entry: _Entry, earlier: "Run | None") -> dict[str, Any]:
        if earlier:
            self.parent.mark_abandoned(earlier)
            self.parent.clear_failure(earlier)
        path = StoredRun.of(earlier).checkpoint() if earlier else None
        return entry.config | {"ckpt_path": path and str(path)}

    def _result(
        self,
        entry: _Entry,
        prune: Pruner | None = None,
        until: int | None = None,
        seconds: float = math.inf,
        tries: int = _TRIES,
    ) -> Result:
        earlier = self.parent.find(entry.key)
        prefix = metrics_prefix(until)
        name = valid_name(self.metric)
        logged = earlier.data.metrics.items() if earlier else ()
        known = {key.removeprefix(prefix): x for key, x in logged if key.startswith(prefix)}
        if math.isfinite(known.get(name, math.nan)):
            self.status.say(f"{entry.title}: {format_return(known[name])} (done before)")
            return Result(known[name], metrics=known)
        if earlier and PRUNED_TAG in earlier.data.tags:
            return Result(pruned=True)
        job = Job(
            config=self._resumed(entry, earlier),
            metric=self.metric,
            episodes=self.sweep.episodes,
            threads=self.executor.threads(self.sweep.workers),
            until=until,
            seconds=seconds,
            tags=entry.tags,
        )
        try:
            metrics = self._train(entry.label, job, prune)
        except (InputError, RunError) as error:
            concealed(entry.config)  # so that its secrets are known in this process too
            if isinstance(error, Lost) and tries > 1:
                self.status.say(f"{entry.title}: its node was lost, so it carries on elsewhere")
                return self._result(entry, prune, until, seconds, tries - 1)
            self.parent.mark_failed(entry.key, redacted(str(error)))
            self.status.say(redacted(f"{entry.title}: failed: {error}"))
            return Result(error=redacted(str(error)))
        if metrics is None:
            self.parent.mark_pruned(entry.key)
            self.status.say(f"{entry.title}: pruned")
            return Result(pruned=True)
        over = ", over a limit" if metrics.get(EXCESS, 0.0) > 0 else ""
        self.status.say(f"{entry.title}: {format_return(metrics[name])}{over}")
        return Result(metrics[name], metrics=metrics)

    def _train(self, label: str, job: Job, prune: Pruner | None) -> dict[str, float] | None:
        def answer(report: EpochReport) -> bool:
            self.status.update(label, report.progress)
            return prune is not None and prune(report)

        self.status.update(label, 0)
        try:
            return self.executor.run(_TRAIN, job, answer)
        finally:
            self.status.update(label, None)

    def in_parallel(self, work: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """Map `work` over items in threads, each of which waits for one run. An error stops all."""
        with ThreadPoolExecutor(self.sweep.workers) as threads:
            futures = [threads.submit(work, item) for item in items]
            for future in as_completed(futures):
                if future.exception():
                    self.executor.stop()
                    threads.shutdown(cancel_futures=True)
                    future.result()
        return [future.result() for future in futures]


class Grid:
    """Trains every point of a grid on every seed."""

    def __init__(self, runner: Runner) -> None:
        self._runner, self._sweep = runner, runner.sweep

    def tune(self) -> list[Scored]:
        """Train them all, and return the points that finished on every seed."""
        points = grid_points(self._sweep.grid)
        seeds = self._sweep.tuning_seeds
        scores: dict[int, list[Result]] = defaultdict(list)

        def train(job: tuple[int, int]) -> None:
            index, seed = job
            stage, number = ("point", index) if self._sweep.grid else ("seeds", None)
            if (result := self._runner.run(stage, number, points[index], seed)).score is not None:
                scores[index].append(result)

        self._runner.in_parallel(train, itertools.product(range(len(points)), seeds))
        complete = [index for index in sorted(scores) if len(scores[index]) == len(seeds)]
        return [Scored.of(index, points[index], scores[index]) for index in complete]

    def rescore(self, point: Point) -> list[float | None]:
        """Train a point on the fresh seeds, and return each score."""

        def score(seed: int) -> float | None:
            return self._runner.run(FRESH_SEEDS, None, point, seed).score

        return self._runner.in_parallel(score, self._sweep.fresh_seeds)
