"""The one place that decides which format a `data.source` is in. Nothing is downloaded."""

import re
from pathlib import Path

from rl_lightning.core.settings import SettingError
from rl_lightning.experience.logged.logs import Log
from rl_lightning.experience.logged.minari_log import METADATA, MinariLog, minari_root
from rl_lightning.experience.logged.npz import NpzLog


def is_minari_id(text: str) -> bool:
    return re.fullmatch(r"([\w-]{2,}/)*[\w-]+-v\d+", text) is not None


def open_log(source: str) -> Log:
    path = Path(source).expanduser()
    log: Log | None = NpzLog(source, path) if path.is_file() else None
    stored = [minari_root() / source / "data"] if is_minari_id(source) else []
    for folder in (path / "data", path, *stored):
        if log is None and (folder / METADATA).is_file():
            log = MinariLog(source, folder)
    if log is None:
        problem = f"there is no file or folder {source}"
        if path.is_dir():
            problem = f"{source} is no Minari dataset, as it has no data/{METADATA}"
        elif stored:
            problem = (
                f"there is no Minari dataset {source} in {minari_root()}, and nothing is "
                f"downloaded unasked; for a published one, run: minari download {source}"
            )
        raise SettingError("data.source", problem)
    if not log.steps:
        raise log.error("it has no steps")
    return log
