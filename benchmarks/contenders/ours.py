"""rl_lightning through the function that `fit` calls, with MLflow, progress and checkpoints on."""

import os
import time
from typing import Any

from benchmarks.contenders.interface import CHECK_EVERY, Trained, Until
from benchmarks.contenders.our_config import config
from benchmarks.workloads import Workload
from rl_lightning.core.startup import importing

with importing("lightning"):  # as the command line does
    import lightning
    import torch

    from rl_lightning.runs import training

VERSION = f"with lightning {lightning.__version__}, torch {torch.__version__}"
COMPILE = os.environ.get("BENCHMARK_COMPILE", "true") == "true"


class Stopwatch(lightning.Callback):
    def __init__(self, until: Until | None) -> None:
        self.until = until
        self.start = 0.0

    def on_train_start(self, trainer: lightning.Trainer, algorithm: Any) -> None:
        self.algorithm = algorithm

    def on_train_epoch_start(self, trainer: lightning.Trainer, algorithm: Any) -> None:
        self.start = self.start or time.perf_counter()

    def on_report(self, trainer: lightning.Trainer, algorithm: Any, metrics: Any) -> None:
        if self.until and self.until(self.act):
            trainer.should_stop = True

    def on_train_end(self, trainer: lightning.Trainer, algorithm: Any) -> None:
        self.preparing = getattr(algorithm.updater, "seconds_preparing", 0.0)
        self.seconds = time.perf_counter() - self.start - self.preparing
        self.updates = trainer.global_step

    def act(self, observation: Any, greedy: bool) -> Any:
        return self.algorithm.policy.act(observation, deterministic=greedy)


def train(workload: Workload, seed: int, until: Until | None = None) -> Trained:
    watch = Stopwatch(until)
    # A round stands for a long run, which `auto` would compile. A task to solve takes the default.
    overrides = (
        {"model.runtime.epoch_steps": CHECK_EVERY} if until else {"model.runtime.compile": COMPILE}
    )
    outcome = training.train(config(workload, seed) | overrides, callbacks=[watch])
    weights = watch.algorithm.parameters()
    return Trained(
        act=watch.act,
        seconds=watch.seconds,
        seconds_preparing=watch.preparing,
        steps=outcome.env_steps,
        updates=watch.updates,
        parameters=sum(weight.numel() for weight in weights if weight.requires_grad),
    )
