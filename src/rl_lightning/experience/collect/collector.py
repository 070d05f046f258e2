"""Collecting rollouts with the present policy, in one rank's training environments."""

import time
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rl_lightning.actors import LearningActor, Noise
from rl_lightning.core.distributed import gather
from rl_lightning.core.errors import RunError
from rl_lightning.core.randomness import DeviceRng, globals_preserved
from rl_lightning.envs.config import EnvConfig
from rl_lightning.envs.curriculum import Curriculum
from rl_lightning.envs.env_batch import EnvBatch, TrainingEnvs
from rl_lightning.envs.source import SEED_LIMIT, EnvInfo
from rl_lightning.experience.collect.episode_stats import EpisodeStats
from rl_lightning.experience.collect.rollout import Rollout, make_actor, make_roll
from rl_lightning.experience.iterations import Clock, Graphed, Mean
from rl_lightning.experience.limits import Limits
from rl_lightning.gate import Gate, without_originals
from rl_lightning.networks.distributions import draw_noise
from rl_lightning.networks.policy import Policy, PolicyActor
from rl_lightning.spaces.layout import NO_DURATION, Layout
from rl_lightning.spaces.values import Array, as_numbers

_MOST_IDLE_STEPS = 100_000


class RankEnvs:
    """One rank's training envs, with each row's latest observation and hidden state."""

    def __init__(
        self,
        clock: Clock,
        info: EnvInfo,
        layout: Layout,
        learner: LearningActor,
        curriculum: Curriculum,
        stats: EpisodeStats,
        *,
        rank: int,
        world_size: int,
    ) -> None:
        assert info.source is not None
        self._source, self._info, self._layout, self._clock = info.source, info, layout, clock
        self._learner, self._rank, self._curriculum, self._stats = learner, rank, curriculum, stats
        self.handle = TrainingEnvs(self.batch, info.source.config.num_envs)
        self.observations: dict[str, Array] = {}
        self.memory: Array = None
        """The actor's state."""
        self.gate = Gate(layout.actions, info.rows)
        self.restarted = False
        """Whether episodes were abandoned since the last rollout."""
        self._is_crowded = info.source.spare_copies(info, world_size) == 0
        self._batch: EnvBatch | None = None
        self._spare: EnvBatch | None = None
        self._set_aside: dict[str, Any] | None = None
        """The state of the environments while they are closed for another's turn."""

    @property
    def if_open(self) -> EnvBatch | None:
        """The batch of envs, or None while it is closed."""
        return self._batch

    def batch(self) -> EnvBatch:
        """Return the batch of envs, and open it if need be."""
        if self._batch is None:
            self._batch = self._source.open(self._info, self._layout, self._rank, self._learner)
            self._curriculum.check_attributes(self._batch)
            self.apply_curriculum(again=True)
            state, self._set_aside = self._set_aside, None
            if state is None:
                self._start_episodes()
                return self._batch
            with globals_preserved():
                self.handle.assign_again()
                if state["episodes"] is not None:  # an environment is restored after a reset
                    self._batch.reset([0] * self._info.rows)
                self.restarted = self.restore(state) is not None
        return self._batch

    def restart(self) -> None:
        """Abandon the episodes in progress, and start new ones."""
        self._start_episodes()
        self.restarted = True

    def _start_episodes(self) -> None:
        batch = self.batch()
        rows = self._info.rows
        actions = self._layout.actions
        first = batch.reset(self._clock.rng.integers(SEED_LIMIT, size=rows).tolist())
        self.gate = Gate(actions, rows, batch.own)
        self.observations = without_originals(self.gate.show(first))
        self.memory = batch.own(self._learner.initial_state(rows))
        self._stats.start_episodes(are_whole=batch.starts_whole)
        self._has_ended: Array = False
        self._steps_played = 0

    def carry_on_from(self, rollout: Rollout) -> None:
        """Keep a rollout's last observations as the start of the next."""
        is_array = isinstance(self.memory, np.ndarray)
        self.observations = {
            key: rows.numpy()[-1].copy() if is_array else rows[-1].clone()
            for key, rows in rollout.observations.items()
        }
        if self._is_crowded:
            self._has_ended = rollout.ended.any(0) | self._has_ended
            self._steps_played += len(rollout.ended)

    def apply_curriculum(self, *, again: bool = False) -> None:
        """Set the envs' scheduled attributes for the present step."""
        steps = self._clock.env_steps
        self._curriculum.apply(self.batch(), self.handle.num_envs, steps, again=again)

    def call_spare(self, name: str, *args: object) -> Any:
        """Call a method that may change its env, on a spare copy unless none may open."""
        source = self._source
        if source.config.max_open is not None:
            return self.handle.call_first(name, *args)
        count = source.config.num_envs if source.copies(self._info) == 1 else 1
        if self._spare is None:
            with globals_preserved():
                one = type(source)(replace(source.config, num_envs=count, workers=0))
                self._spare = one.open(self._info, self._layout)
                self._spare.reset([0] * count)
        assigned = {key: values[0] for key, values in self.handle.assigned.items()}
        for key, value in (assigned | self._curriculum.applied).items():
            self._spare.set_attr(key, [value] * count)
        return self._spare.call_one(name, args)

    def can_make_room(self, longest_episode: int) -> bool:
        """Return whether closing the envs for an evaluation would spare their episodes enough."""
        if not self._is_crowded or self._info.inexact_because is None:
            return True
        have_ended = self._steps_played > 0 and bool(self._has_ended.all())
        return all(gather(have_ended or self._steps_played >= longest_episode))

    def make_room(self) -> None:
        """Save and close the envs, if `env.max_open` leaves no copy for an evaluation."""
        if self._is_crowded and self._batch is not None:
            self._stats.add_reports(self._batch.take_columns())
            self._set_aside = self.snapshot()
            self.close()

    def snapshot(self) -> dict[str, Any]:
        """Return the envs' state, with the episodes in progress if they can be saved."""
        if self._set_aside is not None:
            return self._set_aside
        batch, episodes = self.batch(), None
        if self._info.inexact_because is None:
            episodes = {
                "compiled": self._info.compiled is not None,
                "envs": batch.snapshot(),
                "observations": {key: as_numbers(x, key) for key, x in self.observations.items()},
                "memory": as_numbers(self.memory, "the memory").copy(),
                **self._stats.snapshot(),
            }
            if self._layout.actions.controller is not None:
                episodes["controllers"] = self.gate.state_dict()
        return {"episodes": episodes, "batch": batch.state_dict()}

    def restore(self, state: dict[str, Any]) -> str | None:
        """Restore a snapshot. Returns the reason if episodes had to start afresh."""
        batch, episodes = self.batch(), state["episodes"]
        if state["batch"] is not None:
            batch.load_state_dict(state["batch"])
        if episodes is None or episodes["compiled"] != (self._info.compiled is not None):
            self._start_episodes()
            return self._info.inexact_because or "the checkpoint is from another kind of collector"
        batch.restore(episodes["envs"])
        self.apply_curriculum(again=True)  # an environment's own state may hold older values
        self.observations = {key: batch.own(x) for key, x in episodes["observations"].items()}
        self.memory = batch.own(episodes["memory"].copy())
        if self._layout.actions.controller is not None:
            self.gate.load_state_dict(episodes["controllers"])
        self._stats.restore(episodes["totals"], episodes["is_first"])
        return None

    def close(self) -> None:
        """Close the envs."""
        batches = (self._batch, self._spare)
        self._batch = None
        self._spare = None
        for batch in filter(None, batches):
            batch.close()


class Collector(Clock):
    """One rank's source of rollouts, for every algorithm that learns from an env."""

    def __init__(
        self,
        policy: Policy,
        config: EnvConfig,
        info: EnvInfo,
        layout: Layout,
        seed: int,
        *,
        rank: int = 0,
        world_size: int = 1,
        total_steps: int = 1,
        limits: Limits | None = None,
    ) -> None:
        super().__init__(seed, rank, stride=info.rows * world_size)
        self.num_envs, self.layout, self.limits, self._info = info.rows, layout, limits, info
        self.device = torch.device(info.device if info.stays_on_device and info.device else "cpu")
        """Of its rollouts."""
        self.device_rng = DeviceRng(self.rng, self.device)
        self.draw_noise: Callable[[int], Tensor] | None = None
        """Gives the sampling noise of some steps, in place of independent draws."""
        self.noise_scale = 1.0
        """Multiplies the sampling noise, so 0 acts greedily."""
        self.actor = make_actor(policy, info)
        self.episodes = EpisodeStats(info, self.device, limits.keys if limits else ())
        self.curriculum = Curriculum(config, total_steps)
        self._reward_clip = config.reward_clip or info.reward_clip
        self._rolled_in: tuple[EnvBatch, Gate] | None = None
        self._outlives_fit = False
        self.rank_envs = RankEnvs(
            self,
            info,
            replace(layout, keeps_tensors=True),
            PolicyActor(policy),
            self.curriculum,
            self.episodes,
            rank=rank,
            world_size=world_size,
        )
        if limits:
            limits.move_to(policy.device)
        try:
            self.rank_envs.batch()
        except BaseException:
            self.close()
            raise

    def collect(self, steps: int, random_share: np.ndarray | None = None) -> Rollout:
        """Act and step, until at least one row is valid.

        `random_share` is each step's chance of a uniformly random action.
        """
        began, envs = time.perf_counter(), self.rank_envs
        envs.apply_curriculum()
        for _ in range(1 + _MOST_IDLE_STEPS // steps):
            rollout = self._roll(steps, random_share)
            if rollout.valid is None or rollout.valid_count:
                break
        else:
            raise RunError(f"no agent has acted for {_MOST_IDLE_STEPS:,} steps")
        rollout.restarted, envs.restarted = envs.restarted, False
        self._count(rollout)
        if self.layout.duration is not None:
            self._split_off_durations(rollout)
        self.episodes.add(rollout)
        if self._reward_clip is not None or self.limits:
            self._prepare_rewards(rollout)
        self.seconds += time.perf_counter() - began
        return rollout

    def restart_episodes_of(self, steps: int) -> None:
        """Restart all episodes if one has lasted `steps`, unless a time limit comes first.

        An env with no time limit may not be meant to be reset, and is left alone. So is one whose
        controller keeps it from mishaps.
        """
        if self.layout.actions.controller is not None:
            return
        if steps < (self._info.max_episode_steps or 0) and self.episodes.longest_running() >= steps:
            self.rank_envs.restart()

    def _roll(self, steps: int, random_share: np.ndarray | None) -> Rollout:
        envs = self.rank_envs
        if (batch := envs.batch(), envs.gate) != self._rolled_in:
            self._rolled_in = batch, envs.gate
            self._roll_in_batch = make_roll(batch, self.actor, envs.gate)
        noise = self._noise(steps, random_share, batch)
        self.actor.refresh()
        rollout = self._roll_in_batch(envs.observations, envs.memory, noise)
        envs.carry_on_from(rollout)
        return rollout

    def _noise(self, steps: int, random_share: np.ndarray | None, batch: EnvBatch) -> Noise:
        """Draw noise for each step and env, as the kind of array that the batch steps with."""
        shape, rng = (steps, self.num_envs), self.device_rng
        if self.draw_noise is None:
            draws = draw_noise(shape, self.layout.actions, rng)
        else:
            draws = self.draw_noise(steps)
        is_on_device, explores = self._info.stays_on_device, None
        if random_share is not None and random_share.any():
            chances = rng.uniform(*shape) if is_on_device else rng.host.random(shape)
            shares = batch.own(random_share) if is_on_device else random_share
            explores = chances < shares[:, None]
        if self.noise_scale != 1:
            # Random actions are made from the same draws, and have to stay uniform.
            scaled = self.noise_scale * draws
            if explores is not None:
                scaled = draws.where(torch.as_tensor(explores)[..., None], scaled)
            draws = scaled
        return Noise(draws if is_on_device else draws.numpy(), explores)

    @property
    def is_on_device_of_policy(self) -> bool:
        """Whether acting is torch on the simulator's own tensors."""
        return self._info.stays_on_device and self.device == self.actor.policy.device

    def use_graphs(self, graphed: Graphed) -> None:
        """Act through a CUDA graph."""
        self.actor.graph = graphed(self.actor.choose, "acting")

    def _count(self, rollout: Rollout) -> None:
        if not self._info.has_invalid_rows:
            assert rollout.valid is None, "the source should declare has_invalid_rows"
            self.env_steps += len(rollout.ended) * self.stride
            return
        if rollout.valid is None:
            rollout.valid, rollout.valid_count = rollout.ended | True, rollout.ended.numel()
        self.env_steps += sum(gather(rollout.valid_count))

    def _split_off_durations(self, rollout: Rollout) -> None:
        durations = rollout.durations = rollout.rewards[..., -1].contiguous()
        rollout.rewards = rollout.rewards[..., :-1].contiguous()
        if (least := float(durations.min())) < 0:
            key = self.layout.duration
            what = f"has no {key}" if least == NO_DURATION else f"has a negative {key}, {least:g}"
            raise RunError(f"env.duration: by step {self.env_steps:,}, a step's info {what}")

    def _prepare_rewards(self, rollout: Rollout) -> None:
        """Clip them for learning, and steer the cost limits by them."""
        first_cost = rollout.rewards.shape[2] - (len(self.limits.keys) if self.limits else 0)
        gains, costs = rollout.rewards.tensor_split([first_cost], 2)
        if (limit := self._reward_clip) is not None:
            gains = gains.clamp(-limit, limit)
            rollout.rewards = torch.cat([gains, costs], 2)
        if self.limits:
            self.limits.update(gains, costs, *self.episodes.latest_costs())

    @property
    def envs(self) -> TrainingEnvs:
        return self.rank_envs.handle

    def can_make_room(self, longest_episode: int) -> bool:
        return self.rank_envs.can_make_room(longest_episode)

    def make_room(self) -> None:
        self.rank_envs.make_room()

    def take_metrics(self) -> dict[str, Mean]:
        levels = self.curriculum.metrics() | (self.limits.metrics() if self.limits else {})
        if (batch := self.rank_envs.if_open) is not None:
            self.episodes.add_reports(batch.take_columns())
            levels |= {
                f"task/{name.strip('/')}": x for name, x in batch.take_task_metrics().items()
            }
        return self.episodes.take_metrics() | {name: Mean(x, 1) for name, x in levels.items()}

    def follow_metrics(self, metrics: Mapping[str, float]) -> None:
        self.curriculum.advance(metrics, self.env_steps)

    def snapshot(self) -> dict[str, Any]:
        return {
            **self.rank_envs.snapshot(),
            **super().snapshot(),
            "curriculum": self.curriculum.state_dict(),
            "has_success": self.episodes.has_success,
            "limits": self.limits and self.limits.state_dict(),
        }

    def restore(self, state: dict[str, Any]) -> str | None:
        super().restore(state)
        self.curriculum.load_state_dict(state["curriculum"])
        self.episodes.has_success |= state["has_success"]
        if self.limits:
            self.limits.load_state_dict(state["limits"])
        self.rank_envs.apply_curriculum()
        return self.rank_envs.restore(state)

    def outlive_fit(self) -> Callable[[bool], None]:
        """Stay open after the fit, and return a function that acts greedily until it is halted.

        That takes whether to start new episodes first.
        """

        def keep_acting(restarts: bool) -> None:
            self._outlives_fit, self.noise_scale = False, 0.0
            with closing(self):
                if restarts:
                    self.rank_envs.restart()
                while True:
                    self._roll(1, None)

        self._outlives_fit = True
        return keep_acting

    def close(self) -> None:
        if not self._outlives_fit:
            self.stop_acting()
            self.rank_envs.close()
