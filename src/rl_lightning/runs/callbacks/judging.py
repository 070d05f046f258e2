"""Ends a run that evaluates with a verdict and advice, and one with no env with an estimate."""

import dataclasses
import logging
import math
from collections.abc import Mapping
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from rl_lightning.algorithms.offline import Offline
from rl_lightning.checkpoints.format import SECTION, read_checkpoint
from rl_lightning.checkpoints.loading import policy_weights
from rl_lightning.core.distributed import gather
from rl_lightning.core.errors import InputError, RunError, describe_error
from rl_lightning.core.signals import Halted
from rl_lightning.core.tables import markdown_paragraphs
from rl_lightning.engine.algorithm import Algorithm
from rl_lightning.engine.reporting import TrainingEvaluator
from rl_lightning.evaluation.estimation import Estimation
from rl_lightning.evaluation.judgement import (
    Judgement,
    VerdictPlan,
    judge,
    plan_by_rounds,
    plan_by_steps,
    steps_to_judge,
)
from rl_lightning.evaluation.responses import draw_responses
from rl_lightning.networks.policy import Policy
from rl_lightning.runs.advice import Evidence, History, advise, has_learned, over_limits_in_training
from rl_lightning.runs.callbacks.run_record import RunRecord
from rl_lightning.runs.callbacks.saving import RunCheckpoints
from rl_lightning.runs.callbacks.stopping import StopOnSignal
from rl_lightning.runs.ending import scores_to_log
from rl_lightning.runs.folder import BEST, RESPONSES
from rl_lightning.runs.resuming import RUN_KEY
from rl_lightning.runs.tracking.logger import RunLogger

log = logging.getLogger(__name__)

_HISTORY_KEY, _STEPS_KEY = "history", "evaluation_steps"
_ESTIMATED = ("value", "logged_value", "uncovered")


class Judge(Callback):
    """Plays a run's verdict on rank 0, once last.ckpt is safe. The winner becomes best.ckpt."""

    def __init__(
        self, record: RunRecord, stop: StopOnSignal, checkpoints: RunCheckpoints, *, saves: bool
    ) -> None:
        self._record, self._stop, self._checkpoints, self._saves = record, stop, checkpoints, saves
        self._algorithm = record.plan.algorithm
        self.history, self._earlier_steps = History(), 0
        self.judgement: Judgement | None = None
        self.estimation: Estimation | None = None
        self.advice: list[str] = []
        self._in_training: dict[str, float] = {}
        self.findings: dict[str, str] = {}
        self.is_cut_short = lambda: False

    @property
    def _evaluations(self) -> TrainingEvaluator | None:
        has_started = hasattr(self._algorithm, "reporter")
        return self._algorithm.reporter.evaluations if has_started else None

    @property
    def evaluation_steps(self) -> int:
        """Env steps beyond the budget, over all ranks and resumes."""
        return self._evaluations.steps if self._evaluations else self._earlier_steps

    def log_to(self, logger: RunLogger) -> None:
        """Log the verdict, its scores and the advice to MLflow."""
        verdict, scores = None, {}
        if self.judgement:
            verdict = self.judgement.verdict
            scores = scores_to_log(self.judgement)
        if self.estimation:
            scores = {f"estimate/{key}": getattr(self.estimation, key) for key in _ESTIMATED}
        if self.findings:
            logger.log_ending(markdown_paragraphs(self.findings, self.advice), verdict, scores)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        algorithm = self._algorithm
        if self._evaluations:
            self._evaluations.steps_elsewhere += self._earlier_steps
        if trainer.is_global_zero and self._evaluations:
            self.history.add_weights(algorithm.env_steps, algorithm.policy)

    def on_report(
        self, trainer: Trainer, algorithm: Algorithm, metrics: Mapping[str, float]
    ) -> None:
        if trainer.is_global_zero and self._evaluations:
            self.history.add(algorithm.env_steps, metrics)
            self.history.add_weights(algorithm.env_steps, algorithm.policy)
        self._in_training |= metrics

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        checkpoint[RUN_KEY] |= {
            _HISTORY_KEY: self.history.points,
            _STEPS_KEY: self.evaluation_steps,
        }

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        saved = checkpoint.get(RUN_KEY, {})
        # Advice is of the present settings.
        self.history = History(
            None if self._record.plan.learns_otherwise else saved.get(_HISTORY_KEY)
        )
        self._earlier_steps = saved.get(_STEPS_KEY, 0)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._saves:
            self._checkpoints.save_unsaved_work(trainer)
        evaluations = self._evaluations
        is_stopping = any(gather(self._stop.received or self.is_cut_short()))
        if isinstance(self._algorithm, Offline) and not (self._algorithm.has_env or is_stopping):
            self._estimate(self._algorithm, trainer)
        if evaluations is None and not is_stopping:
            self.advice += over_limits_in_training(self._algorithm, self._in_training)
        if evaluations and not is_stopping and self._lacks_last_evaluation():
            self._algorithm.reporter.evaluate_now(self._algorithm.dataset.clock)
            if self._saves:
                self._checkpoints.save_evaluation(trainer)
        if evaluations is None or is_stopping or not self._checkpoints.ranking.latest:
            return
        self._algorithm.dataset.clock.make_room()
        replaces_best = trainer.is_global_zero and self._judge(evaluations)
        if gather(replaces_best)[0]:
            self._checkpoints.save_as_best(trainer)

    def _lacks_last_evaluation(self) -> bool:
        """Return whether the budget is spent with no evaluation, as after an error in it."""
        algorithm = self._algorithm
        return algorithm.env_steps >= algorithm.total_steps and not self._checkpoints.ranking.latest

    def _estimate(self, algorithm: Offline, trainer: Trainer) -> None:
        try:
            self.estimation = algorithm.estimate() if trainer.is_global_zero else None
        except InputError as error:
            self.findings = {"Estimate": f"none: {error}"}
        if self.estimation:
            self.findings, self.advice = self.estimation.findings(), self.estimation.warnings

    def _judge(self, evaluations: TrainingEvaluator) -> bool:
        """Play the verdict, and return whether the last policy beat that of best.ckpt."""
        algorithm, evaluator = self._algorithm, evaluations.evaluator
        evaluator.before_episodes = self._stop_if_asked
        if (plan := self._plan(evaluations)) is None:
            self.findings = {"Verdict": "none, as evaluation.max_share leaves it too few steps"}
            return False
        try:
            picked = self._picked()
            judgement = judge(
                evaluator,
                algorithm.evaluation,
                algorithm.policy,
                picked,
                plan,
                first_seed=evaluations.first_fresh_seed,
                training_return=self.history.mean("rollout/episode_return", 0.9),
            )
        except Halted:
            return False
        except Exception as error:  # the run itself is whole, and saved
            cause = describe_error(error)
            self.findings = {"Verdict": f"none, as its episodes failed with {cause}"}
            log.warning(f"There is no verdict, as its episodes failed with {cause}")
            return False
        learned = has_learned(self.history, algorithm.warms_up_with_policy)
        self.judgement = judgement = dataclasses.replace(judgement, has_learned=learned)
        self.findings = judgement.findings()
        if judgement.best is not judgement.last:
            which = "as many" if evaluator.info.is_wide else "the same"
            self.findings["Last"] = f"{judgement.describe(judgement.last)} on {which} episodes"
        self.advice = advise(Evidence(algorithm, self.history, judgement))
        if judgement.best.episodes[0].responses:
            self._draw_responses(judgement)
        return picked is not None and judgement.best is judgement.last

    def _draw_responses(self, judgement: Judgement) -> None:
        path = self._record.path / RESPONSES
        try:
            draw_responses(judgement.responders, path)
        except RunError as error:
            log.warning(f"The responses were not drawn: {error}")
            return
        self.findings["Plot"] = str(path)
        if self._record.logger:
            self._record.logger.upload(path)

    def _plan(self, evaluations: TrainingEvaluator) -> VerdictPlan | None:
        algorithm = self._algorithm
        config = self._algorithm.evaluation
        evaluator = evaluations.evaluator
        length = self._checkpoints.ranking.latest.get("mean_length", evaluator.cap)
        if evaluations.budget is not None and evaluator.info.is_wide:
            rounds = evaluations.budget.rounds_left(evaluations.steps, algorithm.env_steps, length)
            return plan_by_rounds(evaluator, config, rounds)
        was_compiled = algorithm.env_info.compiled is not None
        return plan_by_steps(
            evaluator.env,
            config,
            steps_to_judge(algorithm.env_steps, was_compiled=was_compiled),
            (length, [*self.history.values("rollout/episode_length"), length][0]),
            (config.max_share or math.inf) * algorithm.total_steps - self.evaluation_steps,
        )

    def _stop_if_asked(self) -> None:
        if self._stop.received:
            raise Halted

    def _picked(self) -> Policy | None:
        """Return the policy in best.ckpt, unless it is the last one."""
        policy, path = self._algorithm.policy, self._record.path / BEST
        if not (self._saves and path.is_file()):
            return None
        saved = read_checkpoint(path)
        if saved[SECTION]["env_steps"] == self._algorithm.env_steps:
            return None
        return policy.frozen_copy(policy_weights(saved)).to(policy.device)
