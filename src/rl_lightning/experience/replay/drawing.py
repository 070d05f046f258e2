"""From slots of the ring to batches on the policy's device."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy import ndarray

from rl_lightning.experience.replay.batch import ReplayBatch
from rl_lightning.experience.replay.config import ReplayConfig
from rl_lightning.experience.replay.hindsight import Hindsight
from rl_lightning.experience.replay.inputs import Inputs
from rl_lightning.experience.replay.ring import Reader, Ring
from rl_lightning.experience.replay.sequences import sequences_from
from rl_lightning.experience.rollouts.minibatches import split
from rl_lightning.networks.normalization import Tensors
from rl_lightning.networks.policy import to_tensors

if TYPE_CHECKING:
    from rl_lightning.experience.logged.demonstrations import Demonstrations

_BYTES_AT_ONCE = 2**22


class TransitionBatches:
    """Each slot is one transition. Several batches are read at once, which costs less."""

    def __init__(
        self,
        inputs: Inputs,
        config: ReplayConfig,
        gamma: float,
        rng: np.random.Generator,
        hindsight: Hindsight | None = None,
        demonstrations: "Demonstrations | None" = None,
    ) -> None:
        self._inputs, self._config, self._gamma = inputs, config, gamma
        self._rng, self._hindsight, self._demonstrations = rng, hindsight, demonstrations
        self._shown = 0
        self.read: Reader | None = None
        """In place of the ring's own."""

    def plan(self, env_steps: int, total_steps: int) -> int:
        """How many slots each of the coming batches takes. Demonstrations fill the rest."""
        size = self._config.batch_size
        if self._demonstrations is not None:
            self._shown = self._demonstrations.rows_in_batch(size, env_steps, total_steps)
        return size - self._shown

    @property
    def batches_at_once(self) -> int:
        row = Ring.bytes_per_slot(self._inputs.shapes, self._inputs.policy.actions.width)
        return max(1, _BYTES_AT_ONCE // (self._config.batch_size * row))

    def __call__(self, ring: Ring, slots: ndarray, weights: ndarray) -> Iterator[ReplayBatch]:
        size, n_steps = self._config.batch_size, self._config.n_steps
        if self._hindsight is None:
            drawn = ring.transitions(slots, self._gamma, n_steps, self.read)
        else:
            drawn = self._hindsight.transitions(ring, slots, self._gamma, n_steps, self._rng)
        batches = len(slots) // (size - self._shown)
        if self._demonstrations is not None and self._shown:
            drawn, weights = self._demonstrations.appended_to(
                drawn,
                weights,
                batches=batches,
                rows=self._shown,
                gamma=self._gamma,
                n_steps=n_steps,
                rng=self._rng,
            )
        now, following = self._inputs(drawn.observations), self._inputs(drawn.next_observations)
        rest = self._columns(drawn.actions, drawn.rewards, drawn.discounts, weights)
        parts = [[now], [following], [rest]]
        if batches > 1:
            parts = [split(tensors, [size] * batches) for (tensors,) in parts]
        for now, following, rest in zip(*parts, strict=True):
            yield ReplayBatch(inputs=now, next_inputs=following, **rest)

    def errors_by_slot(self, errors: ndarray) -> ndarray:
        """From the error of each transition in the last batch."""
        return errors[: len(errors) - self._shown]

    def _columns(self, *arrays: ndarray) -> Tensors:
        columns = zip(("actions", "rewards", "discounts", "weights"), arrays, strict=True)
        return to_tensors(dict(columns), self._inputs.policy.device)


class SequenceBatches(TransitionBatches):
    """Each slot is the first step of a sequence."""

    batches_at_once = 1

    def plan(self, env_steps: int, total_steps: int) -> int:
        return math.ceil(self._config.batch_size / self._config.sequence_length)

    def __call__(self, ring: Ring, slots: ndarray, weights: ndarray) -> Iterator[ReplayBatch]:
        config, count = self._config, len(slots)
        sequences, starts, rows = sequences_from(
            ring,
            slots,
            burn_in=config.burn_in,
            length=config.sequence_length,
            n_steps=config.n_steps,
            transitions=config.batch_size,
            rng=self._rng,
        )
        acted, self._owners = sequences[config.burn_in :].ravel()[rows], rows % count
        rewards, discounts, reached = ring.n_step(acted, self._gamma, config.n_steps)
        next_rows = rows + count * ring.steps_between(acted, reached)
        arrays = {"starts": starts, "rows": rows, "next_rows": next_rows}
        places = to_tensors(arrays, self._inputs.policy.device)
        inputs = self._inputs((self.read or ring.read)(sequences.ravel()))
        late = {key: each[config.burn_in * count :] for key, each in inputs.items()}
        yield ReplayBatch(
            inputs={key: each[places["rows"]] for key, each in late.items()},
            next_inputs={key: each[places["next_rows"]] for key, each in late.items()},
            sequences=inputs,
            places=places,
            memory=torch.from_numpy(ring.memories[sequences[0]]).to(self._inputs.policy.device),
            burn_in=config.burn_in,
            **self._columns(ring.actions[acted], rewards, discounts, weights[self._owners]),
        )

    def errors_by_slot(self, errors: ndarray) -> ndarray:
        """The mean over each sequence."""
        return np.bincount(self._owners, errors) / np.bincount(self._owners)
