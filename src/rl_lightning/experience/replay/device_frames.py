"""A copy of the ring's observations on a device, so that a batch sends only its slots there."""

import numpy as np
import torch
from numpy import ndarray

from rl_lightning.experience.replay.ring import Ring
from rl_lightning.networks.normalization import Tensors


def has_room(ring: Ring, device: torch.device) -> bool:
    """Half of what is free is left to the networks."""
    needed = sum(frames.nbytes for frames in ring.frames.values())
    return device.type != "cuda" or needed <= torch.cuda.mem_get_info(device)[0] / 2


class DeviceFrames:
    def __init__(self, ring: Ring, device: torch.device) -> None:
        self._ring, self._device = ring, device
        self._frames = {key: self._sent(frames) for key, frames in ring.frames.items()}

    def _sent(self, array: ndarray) -> torch.Tensor:
        return torch.from_numpy(array).to(self._device)

    def follow(self, written: ndarray) -> None:
        slots = np.unique(written)
        index = self._sent(slots)
        for key, frames in self._frames.items():
            frames.index_copy_(0, index, self._sent(self._ring.frames[key][slots]))

    def read(self, slots: ndarray) -> Tensors:
        places = self._ring.places_of(slots)
        return {key: frames[self._sent(places[key])] for key, frames in self._frames.items()}
