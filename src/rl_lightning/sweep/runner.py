"""One run of a sweep: skipped if it is done, resumed if it was begun, and never fatal."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from rl_lightning.analysis.reading import FINAL_RETURN, PRUNED_TAG
from rl_lightning.core.errors import InputError, RunError
from rl_lightning.core.formatting import format_return
from rl_lightning.runs.folder import CONFIG, LAST
from rl_lightning.runs.tracking.store import FOLDER_TAG
from rl_lightning.sweep.definition import Sweep, digest
from rl_lightning.sweep.job import Job, Report
from rl_lightning.sweep.parent_run import Record
from rl_lightning.sweep.processes import Processes
from rl_lightning.sweep.ranges import Point, describe_point
from rl_lightning.sweep.status_lines import Progress

if TYPE_CHECKING:
    from mlflow.entities import Run

T = TypeVar("T")
R = TypeVar("R")

Pruner = Callable[[Report], bool]


@dataclass(frozen=True)
class Result:
    """A run that was neither scored nor pruned has failed."""

    score: float | None = None
    pruned: bool = False


def _checkpoint_of(run: "Run", key: str) -> str | None:
    """None if the run saved nothing yet, or did so on another machine."""
    folder = Path(run.data.tags[FOLDER_TAG])
    is_here = (folder / LAST).is_file() and key in (folder / CONFIG).read_text("utf-8")
    return str(folder / LAST) if is_here else None


@dataclass(frozen=True)
class Runner:
    sweep: Sweep
    record: Record
    processes: Processes
    progress: Progress

    def run(
        self, stage: str, number: int | None, point: Point, seed: int, prune: Pruner | None = None
    ) -> Result:
        """Train and score the `number`th point of a stage such as "trial" on one seed."""
        label = f"{stage}{'' if number is None else number}-seed{seed}".removeprefix("seeds-")
        title = f"{label} {describe_point(point)}".rstrip()
        key = digest([self.record.name, label, point])
        earlier = self.record.find(key)
        if earlier and PRUNED_TAG in earlier.data.tags:
            return Result(pruned=True)
        if earlier and (score := earlier.data.metrics.get(FINAL_RETURN)) is not None:
            self.progress.say(f"{title}: {format_return(score)} (done before)")
            return Result(score)
        if earlier:
            self.record.mark_abandoned(earlier)
        settings = {
            "seed_everything": seed,
            "run.name": f"{self.record.name}-{label}",
            "run.tags": self.record.tags_of_child(key, stage),
            "ckpt_path": earlier and _checkpoint_of(earlier, key),
        }
        try:
            score = self._train(label, point | settings, prune)
        except (InputError, RunError) as error:
            self.record.mark_failed(key, str(error))
            self.progress.say(f"{title}: failed: {error}")
            return Result()
        if score is None:
            self.record.mark_pruned(key)
        self.progress.say(f"{title}: {'pruned' if score is None else format_return(score)}")
        return Result(score, pruned=score is None)

    def _train(self, label: str, settings: Point, prune: Pruner | None) -> float | None:
        def answer(report: Report) -> bool:
            self.progress.update(label, report.progress)
            return prune is not None and prune(report)

        job = Job(
            config=self.sweep.config_at(settings),
            episodes=self.sweep.episodes,
            threads=max((os.cpu_count() or 1) // self.sweep.workers, 1),
        )
        self.progress.update(label, 0)
        try:
            return self.processes.run("rl_lightning.sweep.worker.train_and_score", job, answer)
        finally:
            self.progress.update(label, None)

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
