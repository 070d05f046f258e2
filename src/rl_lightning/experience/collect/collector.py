"""Collecting rollouts with the present policy, and counting their steps."""

import time
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rl_lightning.actors import Noise
from rl_lightning.core.distributed import gather
from rl_lightning.core.errors import RunError
from rl_lightning.core.randomness import DeviceRng
from rl_lightning.envs.config import EnvConfig
from rl_lightning.envs.curriculum import Curriculum
from rl_lightning.envs.env_batch import EnvBatch
from rl_lightning.envs.handle import TrainingEnvs
from rl_lightning.envs.source import EnvInfo
from rl_lightning.experience.collect.episode_stats import EpisodeStats
from rl_lightning.experience.collect.paths import make_actor, make_roll
from rl_lightning.experience.collect.rank_envs import RankEnvs
from rl_lightning.experience.collect.rollout import Rollout
from rl_lightning.experience.iterations import Clock, Graphed, Mean
from rl_lightning.experience.limits import Limits
from rl_lightning.gate import Gate
from rl_lightning.networks.distributions import draw_noise
from rl_lightning.networks.policy import Policy, PolicyActor
from rl_lightning.spaces.layout import NO_DURATION, Layout

_MOST_IDLE_STEPS = 100_000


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
        """For each step and env, as the kind that the batch steps with."""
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
