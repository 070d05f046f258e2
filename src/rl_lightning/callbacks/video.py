"""Clips of the policy, logged where MLflow's UI plays them."""

import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import MLFlowLogger

from rl_lightning.core.errors import InputError
from rl_lightning.core.validation import Count
from rl_lightning.engine.algorithm import Algorithm
from rl_lightning.evaluation.clips import frame_rate, record_video
from rl_lightning.runs.tracking.logger import RunLogger
from rl_lightning.settings.arguments import validated


class LogVideo(Callback):
    """Records one episode at the end of training, and along the way if asked.

    Args:
        every: Env steps between clips. With None there is only the one at the end.
        max_steps: Cut the episode here.
    """

    @validated
    def __init__(self, *, every: Count | None = None, max_steps: Count = 1000) -> None:
        self.every, self.max_steps = every, max_steps
        self._recorded_at = 0

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Check that videos can be made, so as to fail now and not after hours of training."""
        algorithm = cast(Algorithm, pl_module)
        _mlflow_logger(trainer)
        frame_rate(algorithm.env, algorithm.evaluation)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._recorded_at = cast(Algorithm, pl_module).env_steps

    def on_report(
        self, trainer: Trainer, algorithm: Algorithm, metrics: Mapping[str, float]
    ) -> None:
        if self.every and algorithm.env_steps // self.every > self._recorded_at // self.every:
            self._record(trainer, algorithm)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        algorithm = cast(Algorithm, pl_module)
        # A run that is told to stop early may have only seconds left.
        if self._recorded_at < algorithm.total_steps <= algorithm.env_steps:
            self._record(trainer, algorithm)

    def _record(self, trainer: Trainer, algorithm: Algorithm) -> None:
        self._recorded_at = algorithm.env_steps
        algorithm.dataset.clock.make_room()
        if not trainer.is_global_zero:
            return
        logger = _mlflow_logger(trainer)
        name = f"step-{algorithm.env_steps:0{len(str(algorithm.total_steps)) + 1}}.mp4"
        evaluation = replace(
            algorithm.evaluation, episodes=1, max_episode_steps=self.max_steps, baselines=()
        )
        if isinstance(logger, RunLogger):
            record_video(algorithm.policy, algorithm.env, evaluation, logger.folder / name)
            logger.upload(logger.folder / name)
            return
        with tempfile.TemporaryDirectory() as folder:
            record_video(algorithm.policy, algorithm.env, evaluation, Path(folder, name))
            logger.experiment.log_artifact(logger.run_id, str(Path(folder, name)))


def _mlflow_logger(trainer: Trainer) -> Any:
    for logger in trainer.loggers:
        if isinstance(logger, RunLogger | MLFlowLogger):
            return logger
    raise InputError("LogVideo needs an MLflow run: use fit, or give the Trainer an MLFlowLogger")
