"""Waiting for a store that is away. A sweep keeps its scores there, so it cannot go on without."""

import contextlib
import functools
import logging
import signal
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from rl_lightning.core.signals import STOP_SIGNALS, handling

log = logging.getLogger(__name__)

_SECONDS_TO_WAIT, _SECONDS_BETWEEN_TRIES = 900, 1.0

_waiting: list[threading.Event] = []


@contextlib.contextmanager
def waiting_out_outages(stopping: threading.Event | None = None) -> Iterator[None]:
    """Make calls to the store wait for it to come back, until a signal or `stopping`."""
    _waiting.append(stopping or threading.Event())
    try:
        yield
    finally:
        _waiting.pop()


def stop_waiting() -> None:
    """End the waiting, so that tidying up does not wait all over again."""
    for each in _waiting:
        each.set()


def outage_seconds() -> float:
    """Return how long a call may wait now."""
    return _SECONDS_TO_WAIT if _waiting and not any(each.is_set() for each in _waiting) else 0


@contextlib.contextmanager
def noticing_signals() -> Iterator[list[int]]:
    """Yield a list of the stop signals that arrive, which their handlers may only note."""
    noticed: list[int] = []
    previous: dict[int, Any] = {each: signal.getsignal(each) for each in STOP_SIGNALS}

    def handle(number: int, frame: FrameType | None) -> None:
        noticed.append(number)
        previous[number](number, frame)

    with handling([each for each in STOP_SIGNALS if callable(previous[each])], handle):
        yield noticed


def _is_outage(error: BaseException | None) -> bool:
    from requests import exceptions

    away = (exceptions.ConnectionError, exceptions.Timeout, exceptions.RetryError)
    while error is not None:
        if isinstance(error, (*away, exceptions.ChunkedEncodingError)):
            return True
        error = error.__cause__ or error.__context__
    return False


def _patiently(call: Callable[..., Any], *args: object, **kwargs: object) -> Any:
    began, is_said = time.monotonic(), False
    with noticing_signals() as signals:
        while True:
            try:
                return call(*args, **kwargs)
            except Exception as error:
                if not _is_outage(error):
                    raise
                if signals or time.monotonic() - began >= outage_seconds():
                    stop_waiting()
                    raise
            if not is_said:
                is_said = True
                log.warning("the MLflow server is away; waiting up to %d s", _SECONDS_TO_WAIT)
            time.sleep(_SECONDS_BETWEEN_TRIES)


class PatientClient:
    """An `MlflowClient` whose calls are repeated while its server is away."""

    def __init__(self, client: Any) -> None:
        self.impatient = client

    def __getattr__(self, name: str) -> Any:
        found = getattr(self.impatient, name)
        return functools.partial(_patiently, found) if callable(found) else found
