"""From slots of the ring to batches on the policy's device."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import ndarray

from rl_lightning.core.schedules import value_at
from rl_lightning.experience.logged.config import DemonstrationsConfig
from rl_lightning.experience.logged.formats import open_logs
from rl_lightning.experience.logged.log import MASKS
from rl_lightning.experience.logged.reading import read_steps
from rl_lightning.experience.replay.batch import ReplayBatch
from rl_lightning.experience.replay.config import ReplayConfig
from rl_lightning.experience.replay.hindsight import Hindsight
from rl_lightning.experience.replay.ring import Reader, Ring
from rl_lightning.experience.transitions import Inputs, Transitions
from rl_lightning.networks.normalization import RewardUnit, Tensors
from rl_lightning.networks.policy import Policy, split_rows, to_tensors
from rl_lightning.spaces.fields import Field

_BYTES_AT_ONCE = 2**22


class Demonstrations:
    def __init__(
        self,
        config: DemonstrationsConfig,
        policy: Policy[Any],
        fields: Sequence[Field],
        reward_clip: float | None,
    ) -> None:
        """`fields` are those that the replay stores."""
        logs = open_logs(config)
        for log in logs:
            if policy.masked and log.mask_columns is None:
                raise log.error(f"it has no array {MASKS}, so targets would value illegal actions")
        self.share = config.share
        self.steps = read_steps(logs, policy, transitions=True, fields=fields)
        self.checksum = self.steps.checksum()  # before clipping, which a resume may change
        self.steps.clip_rewards(reward_clip)

    def rows_in_batch(self, batch_size: int, env_steps: int, total_steps: int) -> int:
        return min(round(batch_size * value_at(self.share, env_steps, total_steps)), batch_size - 1)

    def appended_to(
        self,
        own: Transitions,
        weights: np.ndarray,
        *,
        batches: int,
        rows: int,
        gamma: float,
        n_steps: int,
        rng: np.random.Generator,
    ) -> tuple[Transitions, np.ndarray]:
        """`own` holds several batches. Each is followed by `rows` demonstrations of weight 1."""
        drawn = rng.integers(len(self.steps), size=batches * rows)
        demonstrated = self.steps.transitions(drawn, gamma, n_steps)

        def joined(first: Any, second: Any) -> Any:
            if isinstance(first, dict):
                return {key: joined(array, second[key]) for key, array in first.items()}
            shape = first.shape[1:]
            parts = [
                each.reshape(batches, len(each) // batches, *shape) for each in (first, second)
            ]
            return np.concatenate(parts, 1).reshape(-1, *shape)

        mixed = Transitions(*map(joined, own, demonstrated))
        return mixed, joined(weights, np.ones(len(drawn), weights.dtype))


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
        unit: RewardUnit | None = None,
    ) -> None:
        self._inputs, self._config, self._gamma, self._unit = inputs, config, gamma, unit
        self._rng, self._hindsight, self._demonstrations = rng, hindsight, demonstrations
        self._demonstrated, self._n_steps = 0, config.most_n_steps
        self.read: Reader | None = None
        """In place of the ring's own."""

    def plan(self, env_steps: int, total_steps: int) -> int:
        """How many slots each of the coming batches takes. Demonstrations fill the rest."""
        size = self._config.batch_size
        self._n_steps = self._config.n_steps_at(env_steps, total_steps)
        if self._demonstrations is not None:
            self._demonstrated = self._demonstrations.rows_in_batch(size, env_steps, total_steps)
        return size - self._demonstrated

    @property
    def batches_at_once(self) -> int:
        row = Ring.bytes_per_slot(self._inputs.shapes, self._inputs.policy.actions.width)
        return max(1, _BYTES_AT_ONCE // (self._config.batch_size * row))

    def __call__(self, ring: Ring, slots: ndarray, weights: ndarray) -> Iterator[ReplayBatch]:
        size, n_steps = self._config.batch_size, self._n_steps
        if self._hindsight is None:
            drawn = ring.transitions(slots, self._gamma, n_steps, self.read)
        else:
            drawn = self._hindsight.transitions(ring, slots, self._gamma, n_steps, self._rng)
        batches = len(slots) // (size - self._demonstrated)
        if self._demonstrations is not None and self._demonstrated:
            drawn, weights = self._demonstrations.appended_to(
                drawn,
                weights,
                batches=batches,
                rows=self._demonstrated,
                gamma=self._gamma,
                n_steps=n_steps,
                rng=self._rng,
            )
        now, following = self._inputs(drawn.observations), self._inputs(drawn.next_observations)
        rest = self._columns(drawn.actions, drawn.rewards, drawn.discounts, weights)
        parts = [[now], [following], [rest]]
        if batches > 1:
            parts = [split_rows(tensors, [size] * batches) for (tensors,) in parts]
        for now, following, rest in zip(*parts, strict=True):
            yield ReplayBatch(inputs=now, next_inputs=following, **rest)

    def errors_by_slot(self, errors: ndarray) -> ndarray:
        """From the error of each transition in the last batch."""
        return errors[: len(errors) - self._demonstrated]

    def _columns(
        self, actions: ndarray, rewards: ndarray, discounts: ndarray, weights: ndarray
    ) -> Tensors:
        if self._unit:  # of what is replayed, so that demonstrations and new goals count too
            self._unit.follow(rewards)
            rewards = rewards / self._unit.size
        columns = {"actions": actions, "rewards": rewards, "discounts": discounts}
        return to_tensors(columns | {"weights": weights}, self._inputs.policy.device)


class SequenceBatches(TransitionBatches):
    """Each slot is the first step of a sequence."""

    batches_at_once = 1

    def plan(self, env_steps: int, total_steps: int) -> int:
        return math.ceil(super().plan(env_steps, total_steps) / self._config.sequence_length)

    def __call__(self, ring: Ring, slots: ndarray, weights: ndarray) -> Iterator[ReplayBatch]:
        config, count = self._config, len(slots)
        sequences, starts, rows = sequences_from(
            ring,
            slots,
            burn_in=config.burn_in,
            length=config.sequence_length,
            n_steps=config.most_n_steps,  # so that one graph serves a schedule
            transitions=config.batch_size,
            rng=self._rng,
        )
        acted, self._owners = sequences[config.burn_in :].ravel()[rows], rows % count
        rewards, discounts, reached = ring.n_step(acted, self._gamma, self._n_steps)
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
