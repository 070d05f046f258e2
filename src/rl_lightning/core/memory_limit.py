"""Refusing a setting that this machine's memory could never hold, before anything is allocated."""

import os
from pathlib import Path

from rl_lightning.core.settings import SettingError


def memory_limit() -> float:
    """Physical memory, or the container's limit if that is lower."""
    limits = [float("inf")]
    if hasattr(os, "sysconf"):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        file = Path("/sys/fs/cgroup", name)
        if file.is_file() and (text := file.read_text().strip()).isdigit():
            limits.append(int(text))
    return min(limits)


def check_memory(key: str, needed_bytes: float) -> None:
    """`needed_bytes` should be a low estimate, so that nothing that could work is refused."""
    if needed_bytes > (limit := memory_limit()):
        size = f"{needed_bytes / 1e9:,.1f}" if needed_bytes < 1e21 else "over a trillion"
        raise SettingError(
            key, f"needs {size} GB, but the limit is this machine's memory, {limit / 1e9:,.1f} GB"
        )
