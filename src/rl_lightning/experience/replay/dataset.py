"""Off-policy batches: collect, store, sample."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from rl_lightning.core.distributed import notify
from rl_lightning.core.schedules import Schedule, value_at
from rl_lightning.envs.observations import select
from rl_lightning.experience.collect.collector import Collector
from rl_lightning.experience.cycles import CycleDataset
from rl_lightning.experience.replay.config import ReplayConfig
from rl_lightning.experience.replay.inputs import Inputs
from rl_lightning.experience.replay.ring import Ring
from rl_lightning.experience.replay.samplers import Priorities, uniform_slots
from rl_lightning.experience.rollouts.minibatches import split
from rl_lightning.networks.normalization import Tensors
from rl_lightning.networks.policy import to_tensors

_BYTES_AT_ONCE = 2**22


@dataclass(frozen=True)
class ReplayBatch:
    inputs: Tensors
    """Normalised observations."""
    actions: Tensor
    rewards: Tensor
    """Discounted and summed over up to n steps."""
    discounts: Tensor
    """γⁿ, or 0 after termination."""
    next_inputs: Tensors
    weights: Tensor
    """Importance weights; 1 without priorities."""


class ReplayDataset(CycleDataset[ReplayBatch]):
    def __init__(
        self,
        collector: Collector,
        inputs: Inputs,
        config: ReplayConfig,
        total_steps: int,
        gamma: float,
        epsilon: float | Schedule,
        frame_stack: int,
        warms_up_with_policy: bool = False,
    ) -> None:
        super().__init__(collector, config.steps, total_steps)
        self._inputs, self._config, self._gamma, self._epsilon = inputs, config, gamma, epsilon
        self._warm_up_epsilon = 1.0
        if warms_up_with_policy:
            self._warm_up_epsilon = epsilon.end if isinstance(epsilon, Schedule) else epsilon
        shapes, width = inputs.shapes, inputs.policy.actions.width
        self.ring = Ring(config.capacity, collector.num_envs, shapes, width, frame_stack)
        self._priorities = (
            Priorities(self.ring, config.priority_exponent) if config.prioritized else None
        )
        batch_bytes = config.batch_size * Ring.bytes_per_slot(shapes, width, 1)
        self._batches_at_once = 1 if config.prioritized else max(1, _BYTES_AT_ONCE // batch_bytes)
        self._empty_at = 0
        self._last_slots = np.zeros(0, np.int64)
        self._last_errors: Tensor | None = None

    @property
    def updates_per_cycle(self) -> int:
        return self._config.updates

    def epsilon_at(self, step: int) -> float:
        """The chance of a random action. Its schedule counts from step 0, warm-up included."""
        if step < self._config.warmup_steps:
            return self._warm_up_epsilon
        return value_at(self._epsilon, step, self.total_steps)

    def take_feedback(self, feedback: Tensors) -> None:
        """The last batch's TD errors. They are read later, so an update waits for no device."""
        self._last_errors = feedback["td_errors"].detach()

    def cycle(self) -> Iterator[ReplayBatch]:
        self._update_priorities()
        self._collect()
        is_warm = self.collector.env_steps >= self._empty_at + self._config.warmup_steps
        if is_warm and not self.ring.is_empty:
            for done in range(0, self._config.updates, self._batches_at_once):
                yield from self._sample(min(self._batches_at_once, self._config.updates - done))

    def _collect(self) -> None:
        collector, first = self.collector, self.collector.env_steps
        steps = range(first, first + self.cycle_steps, collector.stride)
        rollout = collector.collect(len(steps), np.array([self.epsilon_at(step) for step in steps]))
        valid = getattr(rollout, "valid", None)
        if getattr(rollout, "restarted", False):
            self.ring.start_new_episodes()
        written = self.ring.add(
            rollout.observations,
            rollout.actions,
            rollout.rewards[..., 0],
            rollout.terminated,
            rollout.truncated,
            rollout.final_observations,
            valid,
        )
        if self._priorities is not None:
            self._priorities.add(written)
        if self._inputs.are_normalized:
            acted_on = select(rollout.observations, slice(-1))
            self._inputs.observe(acted_on if valid is None else select(acted_on, valid))

    def _update_priorities(self) -> None:
        if self._priorities is not None and self._last_errors is not None:
            self._priorities.update(self._last_slots, self._last_errors.numpy(force=True))
            self._last_errors = None

    def _sample(self, batches: int) -> Iterator[ReplayBatch]:
        size, rng, device = self._config.batch_size, self.collector.rng, self._inputs.policy.device
        if self._priorities is None:
            slots = uniform_slots(self.ring, batches * size, rng)
            weights = np.ones(len(slots), np.float32)
        else:
            self._update_priorities()
            exponent = value_at(
                self._config.importance_exponent, self.collector.env_steps, self.total_steps
            )
            slots, weights = self._priorities.sample(size, exponent, rng)
        self._last_slots = slots
        drawn = self.ring.transitions(slots, self._gamma, self._config.n_steps)
        inputs = self._inputs(drawn.observations)
        next_inputs = self._inputs(drawn.next_observations)
        columns = to_tensors(
            {
                "actions": drawn.actions,
                "rewards": drawn.rewards,
                "discounts": drawn.discounts,
                "weights": weights,
            },
            device,
        )

        parts = (split(tensors, [size] * batches) for tensors in (inputs, next_inputs, columns))
        for now, following, rest in zip(*parts, strict=True):
            yield ReplayBatch(inputs=now, next_inputs=following, **rest)

    def snapshot(self, with_replay: bool) -> dict[str, Any]:
        self._update_priorities()
        if not with_replay:
            return {"ring": None}
        priorities = None if self._priorities is None else self._priorities.snapshot()
        return {"ring": self.ring.snapshot(), "priorities": priorities, "empty_at": self._empty_at}

    def restore(self, state: dict[str, Any], episodes_continue: bool) -> None:
        if state["ring"] is None:
            self._empty_at = self.collector.env_steps
            notify("This checkpoint holds no replay; the buffer refills before learning resumes.")
            return
        self.ring.restore(state["ring"])
        self._empty_at = state["empty_at"]
        if self._priorities is not None:
            self._priorities.restore(state["priorities"])
        if not episodes_continue:
            self.ring.start_new_episodes()
