"""Consecutive steps from the ring, for networks with memory."""

from typing import NamedTuple

import numpy as np
from numpy import ndarray

from rl_lightning.experience.replay.ring import Ring


class Sequences(NamedTuple):
    slots: ndarray
    """[steps, sequences]: the burn-in, the steps to learn from, and the n that targets reach."""
    starts: ndarray
    """Of the same shape: true where the memory starts blank."""
    rows: ndarray
    """The transitions to learn from, as flat indices into the steps after the burn-in."""


def sequences_from(
    ring: Ring,
    firsts: ndarray,
    *,
    burn_in: int,
    length: int,
    n_steps: int,
    transitions: int,
    rng: np.random.Generator,
) -> Sequences:
    """A sequence for each first slot. It runs on into the env's next episodes."""
    offsets = np.arange(-burn_in, length + n_steps)[:, None]
    slots, newer = ring.later(firsts, offsets), ring.steps_to_newest(firsts)
    older = ring.size // ring.envs - ring.frame_stack - newer
    starts = (ring.ages[slots] == 0) | (offsets <= -older)
    is_usable = ring.is_transition[slots] & (offsets < newer)
    rows = np.flatnonzero(is_usable[burn_in : burn_in + length])[:transitions]
    # Repeats stand in for the slots that hold no transition, so that no loss needs a mask.
    repeats = rows[rng.integers(len(rows), size=transitions - len(rows))]
    return Sequences(slots, starts, np.concatenate([rows, repeats]))
