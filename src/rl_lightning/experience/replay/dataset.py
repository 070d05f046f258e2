"""Off-policy batches: collect, store, sample."""

import logging
import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from rl_lightning.core.distributed import notify
from rl_lightning.core.schedules import Schedule, value_at
from rl_lightning.experience.collect.collector import Collector
from rl_lightning.experience.cycles import CycleDataset
from rl_lightning.experience.replay.batch import ReplayBatch
from rl_lightning.experience.replay.config import ReplayConfig
from rl_lightning.experience.replay.drawing import (
    DeviceFrames,
    SequenceBatches,
    TransitionBatches,
    has_room,
)
from rl_lightning.experience.replay.hindsight import ACHIEVED, DESIRED, Hindsight
from rl_lightning.experience.replay.ring import Ring
from rl_lightning.experience.replay.samplers import Priorities, uniform_slots
from rl_lightning.experience.transitions import Inputs
from rl_lightning.functional.returns import running_totals
from rl_lightning.networks.normalization import ReturnUnit, RewardUnit, Tensors
from rl_lightning.networks.policy import Policy
from rl_lightning.spaces.fields import select

if TYPE_CHECKING:
    from rl_lightning.experience.replay.drawing import Demonstrations


class PinkNoise:
    """Standard normal noise with a spectrum near 1/f (Eberhard et al., 2023).

    It is a sum of Ornstein-Uhlenbeck processes, with time constants from 1 to `longest` steps. So
    it needs no episode length, and its whole state is a few numbers.
    """

    def __init__(self, longest: int, shape: tuple[int, int], rng: np.random.Generator) -> None:
        times = np.geomspace(longest, 1, math.ceil(math.log(longest, 4)) + 1)
        self._kept = np.exp(-1 / times)[:, None, None]
        self._renewed, self._rng = np.sqrt(1 - self._kept**2), rng
        self.state = rng.standard_normal((len(times), *shape))

    def __call__(self, steps: int) -> np.ndarray:
        """[steps, envs, actions]"""
        states = self._renewed * self._rng.standard_normal((steps, *self.state.shape))
        for state in states:
            state += self._kept * self.state
            self.state = state
        return (states.sum(1) / math.sqrt(len(self.state))).astype(np.float32)


def stored_state_size(policy: Policy[Any]) -> int:
    """A burn-in that is as long as its window gives attention the very state that it had."""
    return 0 if policy.config.window else policy.memory_size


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
        hindsight: Hindsight | None = None,
        demonstrations: "Demonstrations | None" = None,
        unit: RewardUnit | None = None,
    ) -> None:
        super().__init__(collector, config.steps, total_steps)
        self.collector = collector
        self._inputs, self._config, self._epsilon = inputs, config, epsilon
        self._hindsight, self._warm_up_epsilon = hindsight, 1.0
        if warms_up_with_policy:
            self._warm_up_epsilon = epsilon.end if isinstance(epsilon, Schedule) else epsilon
        envs, width, rng = collector.num_envs, inputs.policy.actions.width, collector.rng
        keeps_terminal, memory_size = hindsight is not None, stored_state_size(inputs.policy)
        self.ring = Ring(
            config.capacity,
            envs,
            inputs.shapes,
            width,
            frame_stack,
            keeps_terminal,
            memory_size,
            collector.limits,
        )
        self._priorities = (
            Priorities(self.ring, config.priority_exponent) if config.prioritized else None
        )
        self._noise = None
        if config.noise_steps is not None:
            self._noise = collector.draw_noise = PinkNoise(config.noise_steps, (envs, width), rng)
        batches = SequenceBatches if inputs.policy.memory_size else TransitionBatches
        self._batches = batches(inputs, config, gamma, rng, hindsight, demonstrations, unit)
        self._batches_at_once = 1 if config.prioritized else self._batches.batches_at_once
        self._is_edited_on_host = hindsight is not None or demonstrations is not None
        self._on_device: DeviceFrames | None = None
        self.on_collected: Callable[[int], None] = lambda steps_before: None
        self._unit, self._gamma, self._returns = unit, np.array([gamma]), np.zeros((envs, 1))
        self._empty_at, self._has_begun = 0, False
        self._last_slots = np.zeros(0, np.int64)
        self._last_errors: Tensor | None = None

    @property
    def updates_per_cycle(self) -> int:
        return self._config.updates

    def keep_on_device(self) -> None:
        device = self._inputs.policy.device
        if self._is_edited_on_host or not has_room(self.ring, device):
            why = "is relabelled or mixed there" if self._is_edited_on_host else "is too large"
            notify(f"The replay stays in host memory, as it {why}.", logging.INFO)
        else:
            self._on_device = DeviceFrames(self.ring, device)
            self._batches.read = self._on_device.read

    def epsilon_at(self, step: int) -> float:
        """The chance of a random action. Its schedule counts from step 0, warm-up included."""
        if step < self._config.warmup_steps:
            return self._warm_up_epsilon
        return value_at(self._epsilon, step, self.total_steps)

    def take_feedback(self, feedback: Tensors) -> None:
        """The last batch's TD errors. They are read later, so an update waits for no device."""
        self._last_errors = feedback["td_errors"].detach()

    def cycle(self) -> Iterator[ReplayBatch]:
        if not self._has_begun:
            self._has_begun = True
            self._warn_if_all_warm_up()
        self._update_priorities()
        before = self.collector.env_steps
        self._collect()
        self.on_collected(before)
        is_warm = self.collector.env_steps >= self._empty_at + self._config.warmup_steps
        if is_warm and not self.ring.is_empty:
            for done in range(0, self._config.updates, self._batches_at_once):
                yield from self._sample(min(self._batches_at_once, self._config.updates - done))

    def _warn_if_all_warm_up(self) -> None:
        last = self.total_steps + (self.collector.env_steps - self.total_steps) % self.cycle_steps
        if last < self._empty_at + (warm_up := self._config.warmup_steps):
            notify(
                f"total_steps, {self.total_steps:,}, ends within replay.warmup_steps, {warm_up:,}, "
                "so no update will be made."
            )

    def _collect(self) -> None:
        collector, first = self.collector, self.collector.env_steps
        steps = range(first, first + self.cycle_steps, collector.stride)
        rollout = collector.collect(len(steps), np.array([self.epsilon_at(step) for step in steps]))
        if rollout.restarted:
            self.ring.start_new_episodes()
        written = self.ring.add(
            rollout.observations,
            rollout.actions,
            rollout.rewards[..., 0],
            rollout.terminated,
            rollout.truncated,
            rollout.final_observations,
            rollout.valid,
            rollout.memories,
            rollout.rewards[..., 1:] if collector.limits else None,
        )
        if isinstance(self._unit, ReturnUnit):  # a value reaches beyond a time limit
            ends = rollout.terminated[..., None]
            self._unit.follow(
                running_totals(rollout.rewards[..., :1], ends, self._gamma, self._returns)
            )
        if self._on_device is not None:
            self._on_device.follow(written)
        if self._priorities is not None:
            self._priorities.add(written)
        if self._hindsight is not None:
            self._hindsight.watch(self.ring, written)
        if self._inputs.are_normalized:
            seen = select(rollout.observations, slice(-1))
            seen = seen if rollout.valid is None else select(seen, rollout.valid)
            if self._hindsight is not None:  # the networks will be given these as goals too
                seen[DESIRED] = np.concatenate([seen[DESIRED], seen[ACHIEVED]])
            self._inputs.observe(seen)

    def _update_priorities(self) -> None:
        if self._priorities is not None and self._last_errors is not None:
            errors = self._batches.errors_by_slot(self._last_errors.numpy(force=True))
            self._priorities.update(self._last_slots, errors)
            self._last_errors = None

    def _sample(self, batches: int) -> Iterator[ReplayBatch]:
        self._update_priorities()
        rng, progress = self.collector.rng, (self.collector.env_steps, self.total_steps)
        count = batches * self._batches.plan(*progress)
        if self._priorities is None:
            slots, weights = uniform_slots(self.ring, count, rng), np.ones(count, np.float32)
        else:
            exponent = value_at(self._config.importance_exponent, *progress)
            slots, weights = self._priorities.sample(count, exponent, rng)
        self._last_slots = slots
        return self._batches(self.ring, slots, weights)

    def snapshot(self, with_replay: bool) -> dict[str, Any]:
        self._update_priorities()
        state: dict[str, Any] = {"ring": None, "returns": self._returns.copy()}
        if self._noise is not None:
            state["noise"] = self._noise.state.copy()
        if self._hindsight is not None:
            state["ends_at_goal"] = self._hindsight.ends_at_goal
        if with_replay:
            state["priorities"] = None if self._priorities is None else self._priorities.snapshot()
            state |= {"ring": self.ring.snapshot(), "empty_at": self._empty_at}
        return state

    def restore(self, state: dict[str, Any], episodes_continue: bool) -> None:
        self._returns[:] = state.get("returns", 0.0)
        if self._noise is not None:
            self._noise.state = state["noise"]
        if self._hindsight is not None:
            self._hindsight.ends_at_goal = state["ends_at_goal"]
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
