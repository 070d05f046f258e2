"""Ctrl-C and SIGTERM end a run at the end of its epoch, where it can be resumed exactly."""

import contextlib
import os
import signal
import threading
from types import FrameType
from typing import Any, Self

from lightning.pytorch import Callback, LightningModule, Trainer

from rl_lightning.core.distributed import gather
from rl_lightning.engine.lightning_internals import drop_minimum_duration

# SLURM warns of a time limit with SIGUSR1, on which Lightning would save in mid-epoch.
_NAMES = ("SIGINT", "SIGTERM", "SIGUSR1", "SIGHUP")
_STOPS = [signal.Signals[name] for name in _NAMES if hasattr(signal, name)]


class StopOnSignal(Callback):
    """Handles the signals inside a `with` block. One that reaches any rank stops them all.

    Before training starts there is nothing to save, so a signal quits at once.
    """

    def __init__(self, *, quiet: bool = False) -> None:
        self.received: signal.Signals | None = None
        self.quit_at_once = False
        self._quiet = quiet
        self._training = self._interrupted = False
        self._previous: dict[signal.Signals, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._previous = {
                number: signal.signal(number, self._handle)
                for number in _STOPS
                if number.name != "SIGHUP" or signal.getsignal(number) != signal.SIG_IGN  # nohup
            }
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._training = True
        # Lightning has just installed its own handler, which quits without saving.
        for number in self._previous:
            signal.signal(number, self._handle)
        self._quiet |= not trainer.is_global_zero

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if not self._training or (number == signal.SIGINT and self._interrupted):
            self.quit_at_once = True
            # Not KeyboardInterrupt, which Lightning turns into exit code 1.
            raise SystemExit(128 + number)
        self._interrupted |= number == signal.SIGINT
        if self.received is None:
            self.received = signal.Signals(number)
            again = "; press Ctrl-C again to quit at once" if self._interrupted else ""
            if not self._quiet:
                with contextlib.suppress(OSError):  # `print` is not safe in a signal handler
                    os.write(2, f"\nStopping after this epoch{again}.\n".encode())

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if first := next(filter(None, gather(self.received)), None):
            self.received = first
            trainer.should_stop = True
            drop_minimum_duration(trainer)
