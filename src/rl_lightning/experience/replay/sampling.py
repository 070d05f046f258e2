"""From indices of the replay buffer to batches on the policy's device."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rl_lightning.core.randomness import DeviceRng
from rl_lightning.core.schedules import value_at
from rl_lightning.experience.limits import Limits
from rl_lightning.experience.logged.config import DemonstrationsConfig
from rl_lightning.experience.logged.log import MASKS, Log
from rl_lightning.experience.logged.reading import read_steps
from rl_lightning.experience.replay.batch import ReplayBatch
from rl_lightning.experience.replay.buffer import ReplayBuffer
from rl_lightning.experience.replay.config import ReplayConfig
from rl_lightning.experience.replay.hindsight import Hindsight
from rl_lightning.experience.symmetry import Symmetry
from rl_lightning.experience.transitions import Inputs, Transitions
from rl_lightning.functional.by_device import set_rows_first
from rl_lightning.networks.normalization import RewardUnit, Tensors
from rl_lightning.networks.policy import Policy, split_rows, to_tensors
from rl_lightning.spaces.fields import Field

_BYTES_AT_ONCE, _BYTES_AT_ONCE_ON_A_DEVICE = 2**22, 2**25


class Demonstrations:
    """Logged steps on the host, which make up a share of each batch."""

    def __init__(
        self,
        config: DemonstrationsConfig,
        logs: Sequence[Log],
        policy: Policy,
        fields: Sequence[Field],
        reward_clip: float | None,
    ) -> None:
        """`fields` are those that the replay stores."""
        for log in logs:
            if policy.masked and log.mask_columns is None:
                raise log.error(f"it has no array {MASKS}, so targets would value illegal actions")
        self.share = config.share
        self.steps = read_steps(logs, policy, transitions=True, fields=fields)
        self.checksum = self.steps.checksum()  # before clipping, which a resume may change
        self.steps.clip_rewards(reward_clip)

    def rows_in_batch(self, batch_size: int, env_steps: int, total_steps: int) -> int:
        """Return how many rows of a batch are demonstrations at this step."""
        return min(round(batch_size * value_at(self.share, env_steps, total_steps)), batch_size - 1)

    def appended_to(
        self,
        own: Transitions,
        weights: Tensor,
        *,
        batches: int,
        rows: int,
        gamma: float,
        n_steps: int,
        rng: np.random.Generator,
    ) -> tuple[Transitions, Tensor]:
        """Append `rows` demonstrations of weight 1 to each of the batches in `own`."""
        drawn = rng.integers(len(self.steps), size=batches * rows)
        demonstrated = self.steps.transitions(drawn, gamma, n_steps)

        def joined(first: Any, second: Any) -> Any:
            if isinstance(first, dict):
                return {key: joined(array, second[key]) for key, array in first.items()}
            parts = first, second.to(first.device)
            return torch.cat([each.unflatten(0, (batches, -1)) for each in parts], 1).flatten(0, 1)

        mixed = Transitions(*map(joined, own, demonstrated))
        return mixed, joined(weights, weights.new_ones(len(drawn)))


class Sequences(NamedTuple):
    """Where the sequences of a recurrent batch lie in the replay buffer."""

    indices: Tensor
    """[steps, sequences]: the burn-in, the steps to learn from, and the n that targets reach."""
    starts: Tensor
    """Of the same shape: true where the memory starts blank."""
    rows: Tensor
    """The transitions to learn from, as flat indices into the steps after the burn-in."""


def sequences_from(
    buffer: ReplayBuffer,
    firsts: Tensor,
    *,
    burn_in: int,
    length: int,
    n_steps: int,
    transitions: int,
    rng: DeviceRng,
) -> Sequences:
    """Return a sequence from each first index. It runs on into the env's next episodes."""
    offsets = torch.arange(-burn_in, length + n_steps, device=firsts.device)[:, None]
    indices = buffer.later(firsts, offsets)
    newer = buffer.steps_to_newest(firsts)
    older = buffer.size // buffer.envs - buffer.frame_stack - newer
    starts = (buffer.ages[indices] == 0) | (offsets <= -older)
    is_usable = (buffer.is_transition[indices] & (offsets < newer))[burn_in : burn_in + length]
    # Repeats stand in for the steps that are no transition, so that no loss needs a mask.
    places = torch.arange(transitions, device=firsts.device)
    count = is_usable.sum()
    places = places.where(places < count, rng.below(count, transitions))
    return Sequences(indices, starts, set_rows_first(is_usable.flatten())[places])


class TransitionBatches:
    """Reads batches of single transitions, several at once, which costs less."""

    def __init__(
        self,
        buffer: ReplayBuffer,
        inputs: Inputs,
        config: ReplayConfig,
        gamma: float,
        rng: DeviceRng,
        *,
        hindsight: Hindsight | None = None,
        demonstrations: Demonstrations | None = None,
        unit: RewardUnit | None = None,
        limits: Limits | None = None,
        symmetry: Symmetry | None = None,
        shifts: Callable[[Tensors], Tensors] = lambda inputs: inputs,
    ) -> None:
        self._symmetry, self._shifts = symmetry, shifts
        self._buffer, self._inputs, self._config, self._gamma = buffer, inputs, config, gamma
        self._rng, self._hindsight, self._demonstrations = rng, hindsight, demonstrations
        self._unit, self._limits, self._device = unit, limits, inputs.policy.device
        self._demonstrated, self._n_steps = 0, config.most_n_steps

    def plan(self, env_steps: int, total_steps: int) -> int:
        """Return how many indices each coming batch takes. Demonstrations fill the rest."""
        size = self._config.batch_size
        self._n_steps = self._config.n_steps_at(env_steps, total_steps)
        if self._demonstrations is not None:
            self._demonstrated = self._demonstrations.rows_in_batch(size, env_steps, total_steps)
        return size - self._demonstrated

    @property
    def batches_at_once(self) -> int:
        """How many batches are read together."""
        row = ReplayBuffer.bytes_per_step(self._inputs.shapes, self._inputs.policy.actions.width)
        most = _BYTES_AT_ONCE if self._device.type == "cpu" else _BYTES_AT_ONCE_ON_A_DEVICE
        return max(1, most // (self._config.batch_size * row))

    def __call__(self, indices: Tensor, weights: Tensor) -> Iterator[ReplayBatch]:
        size, n_steps, rng = self._config.batch_size, self._n_steps, self._rng.host
        if self._hindsight is None:
            drawn = self._buffer.transitions(indices, self._gamma, n_steps)
        else:
            drawn = self._hindsight.transitions(self._buffer, indices, self._gamma, n_steps, rng)
        batches = len(indices) // (size - self._demonstrated)
        if self._demonstrations is not None and self._demonstrated:
            drawn, weights = self._demonstrations.appended_to(
                drawn,
                weights,
                batches=batches,
                rows=self._demonstrated,
                gamma=self._gamma,
                n_steps=n_steps,
                rng=rng,
            )
        if self._symmetry is not None:
            drawn = self._symmetry.every_other(drawn)
        now = self._shifts(self._inputs(drawn.observations))
        following = self._shifts(self._inputs(drawn.next_observations))
        rest = self._columns(drawn.actions, drawn.rewards, drawn.discounts, weights)
        parts = [[now], [following], [rest]]
        if batches > 1:
            parts = [split_rows(tensors, [size] * batches) for (tensors,) in parts]
        for now, following, rest in zip(*parts, strict=True):
            yield ReplayBatch(
                inputs=now, next_inputs=following, multipliers=self._multipliers, **rest
            )

    def errors_by_index(self, errors: Tensor) -> Tensor:
        """Return the TD error of each index that was sampled for the last batch."""
        return errors[: len(errors) - self._demonstrated]

    def _columns(
        self, actions: Tensor, rewards: Tensor, discounts: Tensor, weights: Tensor
    ) -> Tensors:
        columns = {
            "actions": actions,
            "rewards": rewards,
            "discounts": discounts,
            "weights": weights,
        }
        if self._buffer.device != self._device:
            columns = to_tensors(columns, self._device)
        rewards = columns["rewards"]
        if self._unit:  # of what is replayed, so that demonstrations and new goals count too
            self._unit.observe(rewards[:, 0])
            rewards = rewards / self._unit.size
        columns["rewards"] = rewards[:, 0]
        if self._limits is not None:
            columns["costs"] = rewards[:, 1:] / self._limits.cost_per_reward
        return columns

    @property
    def _multipliers(self) -> Tensor | None:
        return None if self._limits is None else self._limits.multipliers.float()


class SequenceBatches(TransitionBatches):
    """Reads batches of sequences, for a recurrent policy. Each index is a first step."""

    batches_at_once = 1

    def plan(self, env_steps: int, total_steps: int) -> int:
        return math.ceil(super().plan(env_steps, total_steps) / self._config.sequence_length)

    def __call__(self, indices: Tensor, weights: Tensor) -> Iterator[ReplayBatch]:
        buffer = self._buffer
        config = self._config
        count = len(indices)
        sequences, starts, rows = sequences_from(
            buffer,
            indices,
            burn_in=config.burn_in,
            length=config.sequence_length,
            n_steps=config.most_n_steps,  # so that one graph serves a schedule
            transitions=config.batch_size,
            rng=self._rng,
        )
        acted = sequences[config.burn_in :].flatten()[rows]
        self._owners = rows % count
        rewards, discounts, reached = buffer.n_step(acted, self._gamma, self._n_steps)
        next_rows = rows + count * buffer.steps_between(acted, reached)
        places = to_tensors({"starts": starts, "rows": rows, "next_rows": next_rows}, self._device)
        seen = buffer.read(sequences.flatten())
        actions = buffer.actions[acted]
        memory, self._count = buffer.memories[sequences[0]], count
        if self._symmetry is not None:
            # Every other sequence, whose memory then starts blank, as none was stored for it.
            chosen = torch.arange(count, device=buffer.device) % 2 == 1
            actions = self._symmetry.actions_where(
                chosen[self._owners], buffer.read(acted), actions
            )
            seen = self._symmetry.where(chosen.repeat(len(sequences)), seen)
            memory = memory * ~chosen[:, None]
        inputs = self._shifts(self._inputs(seen))
        late = {key: each[config.burn_in * count :] for key, each in inputs.items()}
        yield ReplayBatch(
            inputs={key: each[places["rows"]] for key, each in late.items()},
            next_inputs={key: each[places["next_rows"]] for key, each in late.items()},
            sequences=inputs,
            places=places,
            memory=memory.to(self._device),
            burn_in=config.burn_in,
            multipliers=self._multipliers,
            **self._columns(actions, rewards, discounts, weights[self._owners]),
        )

    def errors_by_index(self, errors: Tensor) -> Tensor:
        """Return the mean TD error of each sequence."""
        is_own = self._owners == torch.arange(self._count, device=errors.device)[:, None]
        return (is_own * errors).sum(1) / is_own.sum(1)
