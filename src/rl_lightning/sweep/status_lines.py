"""A line for each result, and between them how far the runs have got."""

import sys
import threading
import time

from tqdm import tqdm

from rl_lightning.core.tables import printable

_SECONDS_BETWEEN_LINES = 30


class StatusLines:
    """Prints a sweep's results and progress: one changing line in a terminal, or lines in a log."""

    def __init__(self, *, quiet: bool = False) -> None:
        self._is_quiet = quiet
        self._running: dict[str, float] = {}
        self._lock = threading.Lock()
        self._printed_at = time.monotonic()
        self._status = tqdm(
            desc="starting",
            bar_format="{elapsed} {desc}",
            file=sys.stdout,
            leave=False,
            disable=quiet or None,
            miniters=0,
            dynamic_ncols=True,
        )

    def say(self, text: str) -> None:
        """Print a message above the status."""
        if self._is_quiet:
            return
        with self._lock:
            self._status.write("\n".join(map(printable, text.splitlines())), sys.stdout)
            sys.stdout.flush()
            self._printed_at = time.monotonic()

    def update(self, name: str, share: float | None) -> None:
        """Note how much of its budget a run has spent, or None when it has ended."""
        with self._lock:
            if share is None:
                self._running.pop(name, None)
            else:
                self._running[name] = share
        if self._running:
            self.show()

    def show(self) -> None:
        """Redraw the status, or in a log print it if that is due."""
        with self._lock:
            runs = ", ".join(f"{run} {spent:.0%}" for run, spent in self._running.items())
            status = f"running: {runs}" if runs else "waiting for other workers' trials"
            self._status.set_description_str(status, refresh=False)
            self._status.update(0)
        is_due = time.monotonic() - self._printed_at > _SECONDS_BETWEEN_LINES
        if self._status.disable and is_due:
            self.say(status)

    def close(self) -> None:
        """Remove the status line."""
        self._status.close()
