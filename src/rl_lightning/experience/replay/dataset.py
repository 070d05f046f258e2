"""The off-policy loop: act with exploration noise, store, and sample."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rl_lightning.core.devices import widest_float
from rl_lightning.core.distributed import notify
from rl_lightning.core.randomness import DeviceRng
from rl_lightning.core.schedules import Schedule, value_at
from rl_lightning.experience.augmentation import RandomShifts
from rl_lightning.experience.collect.collector import Collector
from rl_lightning.experience.collect.rollout import Rollout
from rl_lightning.experience.iterations import Graphed, IterationDataset
from rl_lightning.experience.replay.batch import ReplayBatch
from rl_lightning.experience.replay.buffer import ReplayBuffer
from rl_lightning.experience.replay.config import ReplayConfig
from rl_lightning.experience.replay.hindsight import ACHIEVED, DESIRED, Hindsight
from rl_lightning.experience.replay.priorities import Priorities
from rl_lightning.experience.replay.sampling import (
    Demonstrations,
    SequenceBatches,
    TransitionBatches,
)
from rl_lightning.experience.symmetry import Symmetry
from rl_lightning.experience.transitions import Inputs
from rl_lightning.functional.by_device import running_totals, sample_uniformly
from rl_lightning.networks.normalization import ReturnUnit, RewardUnit, Tensors
from rl_lightning.networks.policy import Policy
from rl_lightning.spaces.fields import Field


class PinkNoise:
    """Standard normal noise with a spectrum near 1/f (Eberhard et al., 2023).

    It is a sum of Ornstein-Uhlenbeck processes, with time constants from 1 to `longest` steps. So
    it needs no episode length, and its whole state is a few numbers.
    """

    def __init__(self, longest: int, shape: tuple[int, int], rng: DeviceRng) -> None:
        times = np.geomspace(longest, 1, math.ceil(math.log(longest, 4)) + 1)
        self._kept = torch.from_numpy(np.exp(-1 / times)[:, None, None]).float().to(rng.device)
        self._renewed, self._rng = (1 - self._kept.square()).sqrt(), rng
        self.state = rng.normal(len(times), *shape)

    def __call__(self, steps: int) -> Tensor:
        """[steps, envs, actions]"""
        states = self._renewed * self._rng.normal(steps, *self.state.shape)
        for state in states:
            self.state = state.addcmul_(self._kept, self.state)
        return states.sum(1) / math.sqrt(len(self.state))


class HeldNoise:
    """Noise that each env repeats for n ≤ `longest` steps, with a chance in proportion to 1/n².

    That is how FlashSAC explores (Kim et al., 2026).
    """

    def __init__(self, longest: int, shape: tuple[int, int], rng: DeviceRng) -> None:
        chances = np.arange(1, longest + 1) ** -2.0
        self._cumulative = torch.from_numpy(chances.cumsum() / chances.sum()).float().to(rng.device)
        self._rng = rng
        self.state = torch.zeros(shape[0], 1 + shape[1], device=rng.device)
        """For each env, the steps that its draw has left, and then the draw."""

    def __call__(self, steps: int) -> Tensor:
        """[steps, envs, actions]"""
        envs, width = self.state.shape
        repeats = torch.bucketize(self._rng.uniform(steps, envs, 1), self._cumulative)
        states = torch.cat([repeats + 1, self._rng.normal(steps, envs, width - 1)], 2)
        for state in states:
            self.state = state.copy_(self.state.where(self.state[:, :1] > 0, state))
            self.state[:, 0] -= 1
        return states[..., 1:].contiguous()


NOISES: dict[str, type[PinkNoise | HeldNoise]] = {"pink": PinkNoise, "held": HeldNoise}


def stored_state_size(policy: Policy) -> int:
    """Return the size of the hidden state to store. Attention needs none, given its burn-in."""
    return 0 if policy.config.window else policy.memory_size


def _device_for_buffer(inputs: Inputs, size: int, is_relabelled: bool) -> torch.device:
    """Return the policy's device if half of its free memory holds `size` bytes, or else the CPU."""
    device = inputs.policy.device
    has_room = device.type != "cuda" or size <= torch.cuda.mem_get_info(device)[0] / 2
    if device.type == "cpu" or (has_room and not is_relabelled):
        return device
    why = "hindsight relabels it there" if is_relabelled else "it is too large for the device"
    notify(f"The replay buffer stays in host memory, as {why}.", logging.INFO)
    return torch.device("cpu")


class ReplayDataset(IterationDataset[ReplayBatch]):
    """The training loop of DQN, SAC and their kin. Lightning makes an update of each batch."""

    def __init__(
        self,
        collector: Collector,
        inputs: Inputs,
        config: ReplayConfig,
        *,
        total_steps: int,
        gamma: float,
        epsilon: float | Schedule,
        frame_stack: int,
        warms_up_with_policy: bool = False,
        hindsight: Hindsight | None = None,
        demonstrations: Demonstrations | None = None,
        unit: RewardUnit | None = None,
        symmetry: Symmetry | None = None,
        images: Sequence[Field] = (),
    ) -> None:
        """`images` are those that batches get shifted."""
        super().__init__(collector, config.steps, total_steps)
        self.collector = collector
        self._inputs, self._config, self._epsilon = inputs, config, epsilon
        self._hindsight, self._warm_up_epsilon = hindsight, 1.0
        if warms_up_with_policy:
            self._warm_up_epsilon = epsilon.end if isinstance(epsilon, Schedule) else epsilon
        envs, width, limits = collector.num_envs, inputs.policy.actions.width, collector.limits
        memory_size = stored_state_size(inputs.policy)
        step_bytes = ReplayBuffer.bytes_per_step(inputs.shapes, width, frame_stack, memory_size)
        device = _device_for_buffer(inputs, config.capacity * step_bytes, hindsight is not None)
        self.buffer = ReplayBuffer(
            config.capacity,
            envs,
            inputs.shapes,
            width,
            frame_stack=frame_stack,
            keeps_terminal=hindsight is not None,
            memory_size=memory_size,
            costs=len(limits.keys) if limits else 0,
            has_durations=collector.layout.duration is not None,
            device=device,
        )
        self._rng = DeviceRng(collector.rng, device)
        self._priorities = (
            Priorities(self.buffer, config.priority_exponent) if config.prioritized else None
        )
        self._noise = None
        if config.noise_steps is not None:
            self._noise = NOISES[config.noise](
                config.noise_steps, (envs, width), collector.device_rng
            )
            collector.draw_noise = self._noise
        self._symmetry, self._shifts = symmetry, RandomShifts(images, self._rng)
        self._batches = (SequenceBatches if inputs.policy.memory_size else TransitionBatches)(
            self.buffer,
            inputs,
            config,
            gamma,
            self._rng,
            hindsight=hindsight,
            demonstrations=demonstrations,
            unit=unit,
            limits=limits,
            symmetry=symmetry,
            shifts=self._shifts,
        )
        self._batches_at_once = 1 if config.prioritized else self._batches.batches_at_once
        self.on_collected: Callable[[int], None] = lambda steps_before: None
        self._unit = unit
        self._gamma = torch.tensor([float(gamma)], device=collector.device)
        self._returns = self._gamma.new_zeros(envs, 1, dtype=widest_float(collector.device))
        self._empty_at, self._has_begun = 0, False
        self._last_indices = self.buffer.index.cursors[:0]
        self._even_weights = torch.ones(0, device=device)
        self._last_errors: Tensor | None = None

    @property
    def updates_per_iteration(self) -> int:
        return self._config.updates

    def use_graphs(self, graphed: Graphed) -> None:
        self._shifts.use_graphs(graphed)
        if self.collector.is_on_device_of_policy:
            self.collector.use_graphs(graphed)

    def epsilon_at(self, step: int) -> float:
        """Return the chance of a random action.

        Its schedule counts from step 0, warm-up included.
        """
        if step < self._config.warmup_steps:
            return self._warm_up_epsilon
        return value_at(self._epsilon, step, self.total_steps)

    def take_feedback(self, feedback: Tensors) -> None:
        """Keep the last batch's TD errors. They are read later, so an update waits for no GPU."""
        self._last_errors = feedback["td_errors"].detach()

    def iteration(self) -> Iterator[ReplayBatch]:
        if not self._has_begun:
            self._has_begun = True
            self._warn_if_all_warm_up()
        self._update_priorities()
        self._restart_long_episodes()
        config, before = self._config, self.collector.env_steps
        due = range(before, before + self.iteration_steps, self.collector.stride)
        epsilons = np.array([self.epsilon_at(step) for step in due])
        self._store(self.collector.collect(config.steps, epsilons))  # act and step
        self.on_collected(before)
        is_warm = self.collector.env_steps >= self._empty_at + config.warmup_steps
        if is_warm and not (self.buffer.is_empty or self.collector.is_behind):
            for done in range(0, config.updates, self._batches_at_once):
                yield from self._sample(min(self._batches_at_once, config.updates - done))

    def _restart_long_episodes(self) -> None:
        """Keep one mishap, such as a robot on its back, from filling a young replay buffer.

        Limits are steered by whole episodes, so those are left alone.
        """
        collector, least = self.collector, self._config.early_episode_steps
        if least is None or collector.limits or 2 * collector.env_steps >= self.total_steps:
            return
        collector.restart_episodes_of(max(least, collector.env_steps // collector.stride // 10))

    def _warn_if_all_warm_up(self) -> None:
        last = (
            self.total_steps + (self.collector.env_steps - self.total_steps) % self.iteration_steps
        )
        if last < self._empty_at + (warm_up := self._config.warmup_steps):
            notify(
                f"total_steps, {self.total_steps:,}, ends within replay.warmup_steps, {warm_up:,}, "
                "so no update will be made."
            )

    def _store(self, rollout: Rollout) -> None:
        """Add it to the buffer, and to every running statistic."""
        if rollout.restarted:
            self.buffer.start_new_episodes()
        acted, finals = self.buffer.add(rollout)
        if isinstance(self._unit, ReturnUnit):  # a value reaches beyond a time limit
            rewards = rollout.rewards[..., :1]
            ends = rollout.terminated[..., None]
            discounts = rollout.discounts(self._gamma)
            self._unit.observe(running_totals(rewards, ends, discounts, self._returns))
        if self._priorities is not None:
            self._priorities.add(acted, finals)
        if self._hindsight is not None:
            self._hindsight.watch(self.buffer, acted)
        if self._inputs.are_normalized:
            seen = {key: rows[:-1] for key, rows in rollout.observations.items()}
            self._inputs.observe(seen, rollout.valid)
            if self._symmetry is not None:
                flat = {key: rows.flatten(0, 1) for key, rows in seen.items()}
                self._inputs.observe(self._symmetry.observations(flat), rollout.valid)
            if self._hindsight is not None:  # the networks will be given these as goals too
                self._inputs.observe({DESIRED: seen[ACHIEVED]}, rollout.valid)

    def _update_priorities(self) -> None:
        if self._priorities is not None and self._last_errors is not None:
            errors = self._batches.errors_by_index(self._last_errors.to(self.buffer.device))
            self._priorities.update(self._last_indices, errors)
            self._last_errors = None

    def _sample(self, batches: int) -> Iterator[ReplayBatch]:
        self._update_priorities()
        progress = self.collector.env_steps, self.total_steps
        count = batches * self._batches.plan(*progress)
        if self._priorities is None:
            indices = sample_uniformly(self.buffer.index, count, self._rng)
            if count != self._even_weights.shape[0]:
                self._even_weights = self._even_weights.new_ones(count)
            weights = self._even_weights
        else:
            exponent = value_at(self._config.importance_exponent, *progress)
            indices, weights = self._priorities.sample(count, exponent, self._rng)
        self._last_indices = indices
        return self._batches(indices, weights)

    def snapshot(self, with_replay: bool) -> dict[str, Any]:
        self._update_priorities()
        state: dict[str, Any] = {"ring": None, "returns": self._returns.numpy(force=True).copy()}
        if self._noise is not None:
            state["noise"] = self._noise.state.numpy(force=True).copy()
        if self._hindsight is not None:
            state["ends_at_goal"] = self._hindsight.ends_at_goal
        if with_replay:
            state["priorities"] = (
                None if self._priorities is None else self._priorities.state_dict()
            )
            state |= {"ring": self.buffer.state_dict(), "empty_at": self._empty_at}
        return state

    def restore(self, state: dict[str, Any], episodes_continue: bool) -> None:
        self._returns.copy_(torch.tensor(state["returns"], dtype=torch.float64))
        if self._noise is not None:
            self._noise.state.copy_(torch.tensor(state["noise"]))
        if self._hindsight is not None:
            self._hindsight.ends_at_goal = state["ends_at_goal"]
        if state["ring"] is None:
            self._empty_at = self.collector.env_steps
            notify("This checkpoint holds no replay; the buffer refills before learning resumes.")
            return
        self.buffer.load_state_dict(state["ring"])
        self._empty_at = state["empty_at"]
        if self._priorities is not None:
            self._priorities.load_state_dict(state["priorities"])
        if not episodes_continue:
            self.buffer.start_new_episodes()
