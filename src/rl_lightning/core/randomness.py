"""A rank's own random numbers, and the global generators that users' code may draw from."""

import random
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor


class DeviceRng:
    """Random tensors, made on the device that uses them. All of their state is that of `host`."""

    def __init__(self, host: np.random.Generator, device: torch.device) -> None:
        self.host = host
        self.device = device
        self.is_host = device.type == "cpu"
        self._generator = None
        with suppress(RuntimeError):  # a kind of device that has only the global generator
            self._generator = None if self.is_host else torch.Generator(device)

    def _on_device(self) -> dict[str, Any]:
        seed = int(self.host.integers(2**63))
        generator = self._generator and self._generator.manual_seed(seed)
        return {"device": self.device, "generator": generator}

    def uniform(self, *shape: int) -> Tensor:
        """Draw numbers from [0, 1)."""
        if self.is_host:
            return torch.from_numpy(self.host.random(shape, np.float32))
        return torch.rand(shape, **self._on_device())

    def normal(self, *shape: int) -> Tensor:
        """Draw standard normal numbers."""
        if self.is_host:
            return torch.from_numpy(self.host.standard_normal(shape, np.float32))
        return torch.randn(shape, **self._on_device())

    def below(self, high: Tensor, count: int) -> Tensor:
        """Draw whole numbers from 0 to under `high`, which is one number or one for each."""
        if self.is_host:
            return torch.from_numpy(self.host.integers(high.numpy(), size=count))
        return torch.randint(2**62, (count,), **self._on_device()) % high

    def permutation(self, count: int) -> Tensor:
        """Draw an order of the numbers from 0 to under `count`."""
        if self.is_host:
            return torch.from_numpy(self.host.permutation(count))
        return torch.randperm(count, **self._on_device())


def seed_globals(seed: int) -> None:
    """Seed the global generators of Python, NumPy and torch."""
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def global_states() -> dict[str, Any]:
    """Return the state of every global generator."""
    return {
        "python": random.getstate(),
        "numpy": np.random.get_state(),
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None,
        "each_cuda": torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else [],
        "mps": torch.mps.get_rng_state() if torch.backends.mps.is_available() else None,
    }


def set_global_states(states: dict[str, Any]) -> None:
    """Restore what `global_states` gave."""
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
    """Put the global generators back afterwards, as they were before."""
    states = global_states()
    try:
        yield
    finally:
        set_global_states(states)


def global_fingerprint() -> tuple[Any, ...]:
    """Return a value that changes with any draw from a global generator on the CPU."""
    numpy: Any = np.random.get_state(legacy=True)
    return random.getstate(), bytes(numpy[1]), numpy[2], torch.get_rng_state().numpy().tobytes()
