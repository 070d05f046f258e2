"""A sweep from start to end: check, tune, write the best config, rescore it."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Protocol

import filelock

from rl_lightning.config.files import dump_yaml
from rl_lightning.core.atomic import replacing, write_failure
from rl_lightning.core.errors import InputError, RunError, import_extra
from rl_lightning.runs.folder import ROOT, folder_name
from rl_lightning.runs.tracking.store import configure_mlflow, open_store, store_errors
from rl_lightning.sweep.definition import Sweep
from rl_lightning.sweep.grid import Grid
from rl_lightning.sweep.parent_run import Record
from rl_lightning.sweep.processes import Processes, Stopped
from rl_lightning.sweep.ranges import Point, corners, grid_points
from rl_lightning.sweep.runner import Runner
from rl_lightning.sweep.status_lines import Progress


@dataclass(frozen=True, kw_only=True)
class Summary:
    name: str
    """What `compare` and `find_runs` know the sweep by."""
    best: Point
    """The winning settings; empty for a sweep over seeds alone."""
    score: float
    """Their mean return over the sweep's seeds."""
    fresh_scores: list[float | None]
    """Their return on each fresh seed, or None where the run failed."""
    best_config: Path | None


class Tuner(Protocol):
    def tune(self) -> list[tuple[Point, float]]: ...

    def rescore(self, point: Point) -> list[float | None]: ...


def _check(sweep: Sweep, processes: Processes) -> tuple[str, str]:
    """Refuse bad settings before any run exists. Returns the algorithm and the environment."""

    def check(*points: Point) -> tuple[str, str]:
        configs = [sweep.config_at(point) for point in points]
        return processes.run("rl_lightning.sweep.worker.check_configs", configs)

    if not sweep.search:
        return check(*grid_points(sweep.grid))
    # Parts of a search space may be invalid, which fails those trials. A wrong key fails both.
    first, last = corners(sweep.search)
    with contextlib.suppress(InputError):
        return check(last)
    return check(first)


@contextlib.contextmanager
def _holding(folder: Path, *, shared: bool) -> Iterator[None]:
    """Only a search can be worked on by two commands at once."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(folder / ".lock")
        held = contextlib.nullcontext() if shared else lock.acquire(blocking=False)
    except filelock.Timeout:
        raise InputError(f"another process is still running the sweep in {folder}") from None
    except OSError as error:
        raise write_failure(folder, error) from error
    with held:
        yield


def _tune_and_rescore(runner: Runner, folder: Path) -> Summary:
    sweep, record = runner.sweep, runner.record
    tuner: Tuner = Grid(runner)
    if sweep.search:
        from rl_lightning.sweep.search import Search

        tuner = Search(runner, folder)
    scored = tuner.tune()
    if not scored:
        raise RunError("no config finished on every seed; the failures are above")
    best, score = max(scored, key=lambda pair: pair[1])
    best_config, fresh_scores = None, []
    if best:
        best_config = folder / "best.yaml"
        with filelock.FileLock(folder / ".setup.lock"), replacing(best_config) as file:
            file.write(dump_yaml(sweep.config_at(best)).encode())
        record.log_result({"sweep/best_return": score}, best_config)
        fresh_scores = tuner.rescore(best)
    if finished := [each for each in fresh_scores if each is not None]:
        record.log_result({"sweep/fresh_return": fmean(finished)}, None)
    return Summary(
        name=record.name, best=best, score=score, fresh_scores=fresh_scores, best_config=best_config
    )


def run_sweep(sweep: Sweep) -> Summary:
    """Do whatever of this sweep is not done yet. Raises `Stopped` after Ctrl-C or SIGTERM.

    It starts processes, so a script must call it under `if __name__ == "__main__":`.
    """
    if sweep.search:
        import_extra("optuna", "sweep")
    configure_mlflow()
    processes = Processes(preload="rl_lightning.sweep.warm")
    with processes.stopped_by_signals(), contextlib.closing(Progress()) as progress:
        algorithm, env = _check(sweep, processes)
        name = sweep.name or f"{algorithm.lower()}-{sweep.fingerprint[:6]}"
        folder = ROOT / folder_name(env) / f"sweep-{folder_name(name)}"
        client = open_store(create=True)
        with _holding(folder, shared=bool(sweep.search)), store_errors():
            with filelock.FileLock(folder / ".setup.lock"):
                record = Record(client, sweep, name, env)
            progress.say(f"Sweep {name}: {algorithm} on {env}, {sweep.describe()}")
            status = "FAILED"
            try:
                summary = _tune_and_rescore(Runner(sweep, record, processes, progress), folder)
                status = "FINISHED"
            except Stopped:
                status = "KILLED"
                raise
            finally:
                record.close(status)
    return summary
