"""The global generators, which users' environments and encoders may draw from."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


def seed_globals(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def global_states() -> dict[str, Any]:
    return {
        "python": random.getstate(),
        "numpy": np.random.get_state(),
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None,
        "each_cuda": torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else [],
        "mps": torch.mps.get_rng_state() if torch.backends.mps.is_available() else None,
    }


def set_global_states(states: dict[str, Any]) -> None:
    random.setstate(states["python"])
    np.random.set_state(states["numpy"])
    torch.set_rng_state(states["torch"].cpu())
    if states["cuda"] is not None and torch.cuda.is_initialized():
        # A simulator may draw on another GPU. The present one's state follows the networks.
        each = states.get("each_cuda", [])[: torch.cuda.device_count()]
        torch.cuda.set_rng_state_all([state.cpu() for state in each])
        torch.cuda.set_rng_state(states["cuda"].cpu())
    if states["mps"] is not None and torch.backends.mps.is_available():
        torch.mps.set_rng_state(states["mps"].cpu())


@contextmanager
def globals_preserved() -> Iterator[None]:
    states = global_states()
    try:
        yield
    finally:
        set_global_states(states)


def global_fingerprint() -> tuple[Any, ...]:
    """It changes with any draw on the CPU."""
    numpy: Any = np.random.get_state(legacy=True)
    return random.getstate(), bytes(numpy[1]), numpy[2], torch.get_rng_state().numpy().tobytes()
