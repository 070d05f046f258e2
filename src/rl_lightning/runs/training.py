"""What the `fit` command runs: a config in, a tracked and checkpointed run out."""

import contextlib
import dataclasses
import logging
import signal
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.plugins.io import CheckpointIO
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from lightning.pytorch.utilities.warnings import PossibleUserWarning

from rl_lightning.config.assembly import build_trainer, listed, trainer_arguments
from rl_lightning.core.distributed import AnotherRankFailed
from rl_lightning.core.errors import InputError, RunError
from rl_lightning.core.output import only_warnings_from, tolerating_lost_output
from rl_lightning.core.signals import Halted
from rl_lightning.evaluation.score import RETURN, Interval, Margin, Verdict
from rl_lightning.runs.callbacks.judging import Judge
from rl_lightning.runs.callbacks.progress import Progress
from rl_lightning.runs.callbacks.run_record import RunRecord
from rl_lightning.runs.callbacks.saving import AtomicCheckpointIO, RunCheckpoints
from rl_lightning.runs.callbacks.stopping import StopOnSignal, leave_in_order, lost_a_rank
from rl_lightning.runs.folder import BEST, LAST, ROOT
from rl_lightning.runs.hardware import choose_device
from rl_lightning.runs.plan import Plan, make_plan
from rl_lightning.runs.tracking.logger import RunLogger

log = logging.getLogger(__name__)

_CHATTY_LOGGERS = (
    "lightning.fabric.utilities.distributed",
    "lightning.fabric.utilities.rank_zero",
    "lightning.fabric.utilities.seed",
    "lightning.pytorch.accelerators.cuda",
    "lightning.pytorch.trainer.connectors.signal_connector",
    "lightning.pytorch.utilities.rank_zero",
)


@dataclasses.dataclass(frozen=True)
class Outcome:
    """How a run ended. Under DDP only rank 0 has a run id, a folder and checkpoints."""

    run_id: str | None
    folder: Path | None
    checkpoint: Path | None
    """last.ckpt, or the checkpoint resumed from if there was nothing to train."""
    best_checkpoint: Path | None
    score: float | None
    """Mean return of the latest evaluation."""
    best_score: float | None
    """The `metric` of best.ckpt on fresh episodes, or after a signal that of its evaluation."""
    env_steps: int
    total_steps: int
    stopped_by: signal.Signals | None
    rank: int
    metric: str = RETURN
    """`evaluation.metric`, by which best.ckpt is chosen."""
    evaluation: Mapping[str, float] = dataclasses.field(default_factory=dict)
    """All metrics of the latest evaluation, by their names under `eval/`."""
    reached_target: bool = False
    """Whether `evaluation.stop_at` ended the run."""
    has_env: bool = True
    verdict: Verdict | None = None
    """`better` than every baseline, `worse` than one, or `unclear`. None if none was played."""
    advice: list[str] = dataclasses.field(default_factory=list)
    """Sentences on what went wrong, and what to try."""
    interval: Interval | None = None
    """The 95% interval of `best_score`."""
    baselines: Mapping[str, Margin] = dataclasses.field(default_factory=dict)
    """By name, how the best policy fared against each."""
    evaluation_steps: int = dataclasses.field(default=0, compare=False)
    """Env steps that evaluations and the verdict took, beyond `env_steps`."""
    findings: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """The verdict and the scores in words, by their labels in the summary."""
    is_finished: bool = False
    """Whether it spent its budget, which for `auto.yaml` may leave a few steps over."""


@contextlib.contextmanager
def _without_tips() -> Iterator[None]:
    """Silence Lightning's banners, and its advice about data loaders, which does not apply."""
    with warnings.catch_warnings(), only_warnings_from(*_CHATTY_LOGGERS):
        warnings.filterwarnings("ignore", category=PossibleUserWarning)
        warnings.filterwarnings("ignore", category=FutureWarning, module="lightning")
        yield


def _assemble(
    plan: Plan, stop: StopOnSignal, extra: Sequence[Callback], *, quiet: bool
) -> tuple[Trainer, RunRecord, RunCheckpoints, Judge]:
    """Return the user's Trainer, with our logger, callbacks and way of saving beside their own."""
    given = trainer_arguments(plan.trainer)
    is_bare = given.get("barebones", False)
    is_tracked = given.get("logger") is not False and not (is_bare or given.get("fast_dev_run"))
    logger = RunLogger(lambda: plan.algorithm.env_steps) if is_tracked else None
    record = RunRecord(plan, logger)
    checkpoints = RunCheckpoints(record, stop, plan.run.checkpoint_seconds)
    callbacks = [stop, checkpoints.ranking, record, *listed(given.get("callbacks")), *extra]
    has_own_bar = any(isinstance(callback, ProgressBar) for callback in callbacks)
    if given.get("enable_progress_bar") is not False and not (quiet or has_own_bar):
        callbacks.append(Progress())
    saves = given.get("enable_checkpointing") is not False and not is_bare
    judge = Judge(record, stop, checkpoints, saves=saves)
    callbacks += [judge, checkpoints] if saves else [judge]
    plugins = listed(given.get("plugins"))
    if not any(isinstance(plugin, CheckpointIO) for plugin in plugins):
        plugins.append(AtomicCheckpointIO())
    ours = {
        "logger": [*listed(logger), *listed(given.get("logger"))] or False,
        "callbacks": callbacks,
        "plugins": plugins,
        "enable_progress_bar": has_own_bar,
        "enable_model_summary": bool(given.get("enable_model_summary")),
        "default_root_dir": given.get("default_root_dir") or ROOT,
    }
    trainer = build_trainer(given | ours | choose_device(given, plan.algorithm, plan.notes))
    return trainer, record, checkpoints, judge


def _announce(plan: Plan, trainer: Trainer) -> None:
    algorithm = plan.algorithm
    ranks = f" in {trainer.world_size} processes" if trainer.world_size > 1 else ""
    log.info(
        f"{type(algorithm).__name__} on {algorithm.env.name} for {algorithm.total_steps:,} steps, "
        f"seed {plan.config['seed_everything']}, on {trainer.strategy.root_device.type}{ranks}"
    )
    if plan.origin:
        log.info(f"Resuming from {plan.origin.path} at step {plan.origin.env_steps:,}")
    for key, (old, new) in plan.changes.items():
        if key.startswith("trainer."):  # the algorithm reports its own
            log.info(f"{key} changes from {old} to {new}")
    for fact in plan.notes.facts:
        log.info(fact)


def _fit(plan: Plan, trainer: Trainer, record: RunRecord, stop: StopOnSignal, judge: Judge) -> None:
    status = "FAILED"
    try:
        path = plan.origin.path if plan.origin else None
        trainer.fit(plan.algorithm, ckpt_path=path, weights_only=True)
        dataset = getattr(plan.algorithm, "dataset", None)
        status = "KILLED" if dataset is not None and dataset.clock.is_halted else "FINISHED"
        if record.logger:
            judge.log_to(record.logger)
    except Halted:  # outside an epoch, as in a video's episode
        status = "KILLED"
    except MisconfigurationException as error:
        raise InputError(str(error)) from None
    except Exception as error:
        if isinstance(error, AnotherRankFailed):
            raise
        if lost_a_rank(trainer, error):
            raise RunError(f"rank {trainer.global_rank} lost contact with another rank") from error
        if isinstance(error, RunError) and trainer.world_size > 1:
            raise RunError(f"rank {trainer.global_rank}: {error}") from error
        raise
    finally:
        if stop.quit_at_once or (stop.received and status == "FINISHED"):
            status = "KILLED"
        if status != "FINISHED":
            leave_in_order(trainer)
        if status == "FAILED" and (failure := sys.exception()):
            record.note_failure(failure)
        record.close(status, in_a_hurry=stop.quit_at_once)


def resolve(config: Mapping[str, Any], *, trust_code: bool = False) -> dict[str, Any]:
    """Check a whole config as `train` would, and return it with its defaults. No run is made."""
    with _without_tips():
        plan = make_plan(config, trust_code=trust_code)
        with contextlib.closing(plan.algorithm):
            _assemble(plan, StopOnSignal(), (), quiet=True)
    return plan.config


def train(
    config: Mapping[str, Any],
    *,
    callbacks: Sequence[Callback] = (),
    quiet: bool = False,
    trust_code: bool = False,
    is_cut_short: Callable[[], bool] = lambda: False,
) -> Outcome:
    """Train one run, as `rl_lightning.train` describes. One that `is_cut_short` gets no verdict."""
    with _without_tips(), tolerating_lost_output():
        plan = make_plan(config, trust_code=trust_code)
        with contextlib.closing(plan.algorithm) as algorithm, StopOnSignal(quiet=quiet) as stop:
            trainer, record, checkpoints, judge = _assemble(plan, stop, callbacks, quiet=quiet)
            judge.is_cut_short = is_cut_short
            if trainer.is_global_zero and not quiet:
                _announce(plan, trainer)
            if trainer.is_global_zero:
                for warning in plan.notes.warnings:
                    log.warning(warning)
            _fit(plan, trainer, record, stop, judge)
    folder = record.path if record.started else None
    last, best = (folder / name if folder else None for name in (LAST, BEST))
    has_best = best is not None and best.exists()
    metric = algorithm.evaluation.metric
    resumed_from = plan.origin.path if plan.origin else None
    judgement = judge.judgement
    best_metrics = judgement.best.metrics if judgement else checkpoints.ranking.best
    return Outcome(
        run_id=record.run_id,
        folder=folder,
        checkpoint=last if last and last.exists() else resumed_from,
        best_checkpoint=best if has_best else None,
        score=record.score,
        best_score=best_metrics.get(metric) if has_best else None,
        env_steps=algorithm.env_steps,
        total_steps=algorithm.total_steps,
        stopped_by=stop.received,
        rank=trainer.global_rank,
        metric=metric,
        has_env=algorithm.env.is_given,
        evaluation=checkpoints.ranking.latest,
        reached_target=hasattr(algorithm, "reporter") and algorithm.reporter.reached_target,
        verdict=judgement.verdict if judgement else None,
        advice=judge.advice,
        interval=judgement.best.interval(metric) if judgement else None,
        baselines=judgement.margins if judgement else {},
        evaluation_steps=judge.evaluation_steps,
        findings=judge.findings,
        is_finished=algorithm.env_steps >= algorithm.total_steps,
    )
