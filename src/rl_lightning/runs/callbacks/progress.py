"""Progress in env steps: one bar in a terminal, plain lines in a pipe or a log file."""

import sys
import time
from collections.abc import Mapping
from typing import cast

from lightning.pytorch import Callback, LightningModule, Trainer
from tqdm import tqdm

from rl_lightning.core.output import format_return
from rl_lightning.engine.algorithm import Algorithm

_SHOWN = {"rollout/episode_return": "return", "eval/mean_return": "eval"}
_MIN_SECONDS_BETWEEN_LINES, _MAX_SECONDS_BETWEEN_LINES = 1.0, 60.0


class Progress(Callback):
    """Shows the env steps, the returns and the time left."""

    def __init__(self) -> None:
        self._bar: tqdm | None = None
        self._returns: dict[str, float] = {}
        self._first_step = self._printed_step = 0
        self._start = self._printed_at = 0.0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        algorithm = cast(Algorithm, pl_module)
        self._first_step = self._printed_step = algorithm.env_steps
        self._start = time.monotonic()
        has_work = algorithm.env_steps < algorithm.total_steps
        if trainer.is_global_zero and sys.stdout.isatty() and has_work:
            self._bar = tqdm(
                total=algorithm.total_steps,
                initial=algorithm.env_steps,
                bar_format="{percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt}{postfix}",
                unit_scale=True,
                dynamic_ncols=True,
                file=sys.stdout,
            )

    def on_report(
        self, trainer: Trainer, algorithm: Algorithm, metrics: Mapping[str, float]
    ) -> None:
        if not trainer.is_global_zero:
            return
        metric = algorithm.evaluation.metric
        shown = {f"eval/{metric}": metric} | _SHOWN
        self._returns |= {shown[key]: metrics[key] for key in _SHOWN | shown if key in metrics}
        steps, total = algorithm.env_steps, algorithm.total_steps
        if self._bar is not None:
            self._bar.set_postfix_str(self._status(steps, total), refresh=False)
            self._bar.update(min(steps, total) - self._bar.n)
        elif self._line_is_due(steps, total):
            share = f"{min(steps / total, 1):4.0%}"
            print(f"{share} {steps:,}/{total:,} steps, {self._status(steps, total)}", flush=True)
            self._printed_step, self._printed_at = steps, time.monotonic()

    def _line_is_due(self, steps: int, total: int) -> bool:
        waited = time.monotonic() - self._printed_at
        is_next_tenth = 10 * steps // total > 10 * self._printed_step // total
        interval = _MIN_SECONDS_BETWEEN_LINES if is_next_tenth else _MAX_SECONDS_BETWEEN_LINES
        return steps >= total or self._printed_step == self._first_step or waited >= interval

    def _status(self, steps: int, total: int) -> str:
        speed = max(steps - self._first_step, 1) / (time.monotonic() - self._start)
        left = tqdm.format_interval(max(total - steps, 0) / speed)
        returns = [f"{label} {format_return(value)}" for label, value in self._returns.items()]
        return ", ".join([*returns, f"{speed:,.0f} steps/s", f"{left} left"])

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._bar is not None:
            self._bar.close()

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self.on_train_end(trainer, pl_module)
