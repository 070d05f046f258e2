"""A run's metrics on disk, one JSON line a report. MLflow is fed from here."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from rl_lightning.core.atomic import write_failure


class Report(NamedTuple):
    step: int
    milliseconds: int
    """Since 1970."""
    metrics: dict[str, float]


class Spool:
    def __init__(self, path: Path) -> None:
        self.path = path.absolute()

    def append(self, report: Report) -> None:
        try:
            with self.path.open("a+b") as file:
                file.seek(max(file.tell() - 1, 0))
                cut_short = file.read(1) not in (b"", b"\n")
                file.write(b"\n" * cut_short + json.dumps(report._asdict()).encode() + b"\n")
        except OSError as error:
            raise write_failure(self.path, error) from error

    def read(self, offset: int = 0) -> Iterator[tuple[Report, int]]:
        """Each whole report from byte `offset` on, with the offset that follows it."""
        with contextlib.suppress(OSError), self.path.open("rb") as file:
            if offset > os.fstat(file.fileno()).st_size:
                offset = 0  # the file was removed, and this is a new one
            file.seek(offset)
            for line in file:
                if not line.endswith(b"\n"):
                    return  # still being written
                offset += len(line)
                try:
                    yield Report(**json.loads(line)), offset
                except (ValueError, TypeError):
                    continue  # cut short by a crash or a full disk
