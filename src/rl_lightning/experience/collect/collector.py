"""One rank's environments, and its place in their episodes."""

import functools
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, cast

import numpy as np
import torch

from rl_lightning.actors import Noise
from rl_lightning.core.distributed import gather
from rl_lightning.core.errors import RunError
from rl_lightning.core.randomness import globals_preserved
from rl_lightning.envs.batched.batched_envs import BatchedEnvs
from rl_lightning.envs.config import EnvConfig
from rl_lightning.envs.curriculum import Curriculum
from rl_lightning.envs.env_batch import EnvBatch
from rl_lightning.envs.episode_metrics import SUCCESS_KEY
from rl_lightning.envs.handle import TrainingEnvs
from rl_lightning.envs.source import SEED_LIMIT, EnvInfo
from rl_lightning.experience.collect.episodes import EpisodeLog
from rl_lightning.experience.collect.on_device import device_rollout
from rl_lightning.experience.collect.paths import make_actor, make_roll
from rl_lightning.experience.collect.rollout import Rollout
from rl_lightning.experience.cycles import Clock
from rl_lightning.experience.limits import Limits
from rl_lightning.networks.distributions import to_noise
from rl_lightning.networks.policy import Policy, PolicyActor
from rl_lightning.spaces.fields import PREVIOUS
from rl_lightning.spaces.layout import Layout

_MOST_IDLE_STEPS = 100_000


class Collector(Clock):
    def __init__(
        self,
        policy: Policy[Any],
        config: EnvConfig,
        info: EnvInfo,
        layout: Layout,
        seed: int,
        rank: int = 0,
        world_size: int = 1,
        total_steps: int = 1,
        limits: Limits | None = None,
    ) -> None:
        assert info.source is not None
        super().__init__(seed, rank, stride=info.rows * world_size)
        self.num_envs, self.layout = info.rows, layout
        self.draw_noise: Callable[[int], np.ndarray] | None = None
        """Gives the sampling noise of some steps, in place of independent draws."""
        self.limits, self._costs = limits, limits.keys if limits else ()
        has_success = SUCCESS_KEY in info.info_keys
        self.episodes = EpisodeLog(info.rows, layout.reward_size, has_success, self._costs)
        self.curriculum = Curriculum(config, total_steps)
        self._envs = TrainingEnvs(self._open_batch, info.source.config.num_envs)
        self._policy, self._info = policy, info
        self._stays_on_device = info.stays_on_device and layout.actions.max_change is None
        self._reward_clip = config.reward_clip or info.reward_clip
        self._actor = make_actor(policy, info)
        self._memory = self._actor.initial_state(info.rows)
        self._open = functools.partial(info.source.open, info, layout, rank, PolicyActor(policy))
        self._is_crowded = info.source.spare_copies(info, world_size) == 0
        self._batch: EnvBatch | None = None
        self._spare: EnvBatch | None = None
        self._has_ended, self._rounds = np.zeros(info.rows, bool), 0
        """Since episodes were last started: which rows have ended one, and the steps of each."""
        self._set_aside: dict[str, Any] | None = None
        """The state of the environments while they are closed for another's turn."""
        self._restarted = False
        try:
            self._open_batch()
        except BaseException:
            self.close()
            raise

    @property
    def envs(self) -> TrainingEnvs:
        return self._envs

    def _open_batch(self) -> EnvBatch:
        if self._batch is None:
            self._batch = self._open()
            self._roll = make_roll(self._batch, self._actor)
            self.curriculum.check_attributes(self._batch)
            self._follow_curriculum(again=True)
            state, self._set_aside = self._set_aside, None
            if state is None:
                self._start_episodes()
                return self._batch
            with globals_preserved():
                self.envs._assign_again()
                if state["episodes"] is not None:  # an environment is restored after a reset
                    self._batch.reset([0] * self.num_envs)
                self._restarted = self._resume_episodes(state) is not None
        return self._batch

    def _start_episodes(self) -> None:
        seeds = self.rng.integers(SEED_LIMIT, size=self.num_envs).tolist()
        self._observations = self._open_batch().reset(seeds)
        if self.layout.actions.max_change is not None:
            self._observations = self._observations | {
                PREVIOUS: self.layout.actions.rest(self.num_envs)
            }
        self._memory[:] = self.episodes.running[:] = self._has_ended[:] = self._rounds = 0

    def _follow_curriculum(self, *, again: bool = False) -> None:
        self.curriculum.apply(self._open_batch(), self.envs.num_envs, self.env_steps, again=again)

    def can_make_room(self, longest_episode: int) -> bool:
        if not self._is_crowded or self._info.inexact_because is None:
            return True
        return all(gather(bool(self._has_ended.all()) or self._rounds >= longest_episode))

    def call_spare(self, name: str, *args: Any) -> Any:
        """Call a method that may change its env, on a spare copy unless none may open."""
        source = self._info.source
        assert source is not None
        if source.config.max_open is not None:
            return self.envs.call_first(name, *args)
        count = source.config.num_envs if source.copies(self._info) == 1 else 1
        if self._spare is None:
            with globals_preserved():
                one = type(source)(replace(source.config, num_envs=count, workers=0))
                self._spare = one.open(self._info, self.layout)
                self._spare.reset([0] * count)
        assigned = {key: values[0] for key, values in self.envs._assigned.items()}
        for key, value in (assigned | self.curriculum.applied).items():
            self._spare.set_attr(key, [value] * count)
        return self._spare.call_one(name, args)

    def make_room(self) -> None:
        if self._is_crowded and self._batch is not None:
            self.episodes.add_reports(self._batch.take_columns())
            self._set_aside = self._batch_state()
            self.close()

    def collect(self, steps: int, random_share: np.ndarray | None = None) -> Rollout:
        """Step with the current weights. `random_share` is each step's chance to explore."""
        return self._collect(functools.partial(self._roll_on_host, steps, random_share))

    def collect_on_policy(self, steps: int, random_share: np.ndarray | None = None) -> Rollout:
        """The same, with at least one valid row. A tensor simulator's tensors stay tensors."""

        def roll() -> Rollout:
            for _ in range(1 + _MOST_IDLE_STEPS // steps):
                if random_share is None and self._stays_on_device:
                    batch, first = cast(BatchedEnvs, self._open_batch()), self._observations
                    rollout = device_rollout(batch, self._policy, first, self._memory, steps)
                else:
                    rollout = self._roll_on_host(steps, random_share)
                if rollout.valid is None or rollout.valid.any():
                    return rollout
                self._keep_last(rollout)
            raise RunError(f"no agent has acted for {_MOST_IDLE_STEPS:,} steps")

        return self._collect(roll)

    def _roll_on_host(self, steps: int, random_share: np.ndarray | None) -> Rollout:
        shape, actions = (steps, self.num_envs), self.layout.actions
        if self.draw_noise is None:
            uniform = self.rng.random((*shape, actions.noise_size), np.float32)
            noise = to_noise(torch.from_numpy(uniform), actions).numpy()
        else:
            noise = self.draw_noise(steps)
        at_random = np.zeros(shape, bool)
        if random_share is not None:
            at_random = self.rng.random(shape) < random_share[:, None]
        self._actor.refresh()
        return self._roll(self._observations, self._memory, Noise(noise, at_random))

    def _collect(self, roll: Callable[[], Rollout]) -> Rollout:
        began = time.perf_counter()
        self._follow_curriculum()
        rollout = roll()
        self._keep_last(rollout)
        if self._info.has_invalid_rows:
            valid = np.ones_like(rollout.terminated) if rollout.valid is None else rollout.valid
            rollout = replace(rollout, valid=valid)
            self.env_steps += sum(gather(int(np.count_nonzero(valid))))
        else:
            assert rollout.valid is None, "the source should declare has_invalid_rows"
            self.env_steps += len(rollout.terminated) * self.stride
        self.episodes.add(rollout)
        if self._is_crowded:
            self._has_ended |= rollout.ended.any(0)
            self._rounds += len(rollout.terminated)
        rewards, first_cost = rollout.rewards, rollout.rewards.shape[2] - len(self._costs)
        if (limit := self._reward_clip) is not None:
            rewards = rewards.copy()
            rewards[..., :first_cost] = rewards[..., :first_cost].clip(-limit, limit)
            rollout = replace(rollout, rewards=rewards)
        if self.limits:
            gains, costs = np.split(rewards, [first_cost], 2)
            self.limits.follow(gains, costs, self.episodes.latest_costs())
        if self._restarted:
            rollout, self._restarted = replace(rollout, restarted=True), False
        self.seconds += time.perf_counter() - began
        return rollout

    def _keep_last(self, rollout: Rollout) -> None:
        self._observations = {
            key: rows[-1].copy() if isinstance(rows, np.ndarray) else rows[-1].clone()
            for key, rows in rollout.observations.items()
        }

    def take_metrics(self) -> dict[str, np.ndarray]:
        if self._batch is not None:
            self.episodes.add_reports(self._batch.take_columns())
        levels = self.curriculum.metrics() | (self.limits.metrics() if self.limits else {})
        return self.episodes.take_metrics() | {
            name: np.array([value]) for name, value in levels.items()
        }

    def follow_metrics(self, metrics: Mapping[str, float]) -> None:
        self.curriculum.advance(metrics, self.env_steps)

    def snapshot(self) -> dict[str, Any]:
        return {
            **(self._set_aside or self._batch_state()),
            **super().snapshot(),
            "curriculum": self.curriculum.state_dict(),
            "has_success": self.episodes.has_success,
            "limits": self.limits and self.limits.state_dict(),
        }

    def _batch_state(self) -> dict[str, Any]:
        batch, episodes = self._open_batch(), None
        if self._info.inexact_because is None:
            episodes = {
                "compiled": self._info.compiled is not None,
                "envs": batch.snapshot(),
                "observations": {
                    key: rows if isinstance(rows, np.ndarray) else rows.numpy(force=True)
                    for key, rows in self._observations.items()
                },
                "memory": self._memory.copy(),
                "totals": self.episodes.running.copy(),
            }
        return {"episodes": episodes, "batch": batch.state_dict()}

    def restore(self, state: dict[str, Any]) -> str | None:
        super().restore(state)
        self.curriculum.load_state_dict(state.get("curriculum", {}))
        self.episodes.has_success |= state.get("has_success", False)
        if self.limits:
            self.limits.load_state_dict(state["limits"])
        self._follow_curriculum()
        return self._resume_episodes(state)

    def _resume_episodes(self, state: dict[str, Any]) -> str | None:
        batch, episodes = self._open_batch(), state["episodes"]
        if state.get("batch") is not None:
            batch.load_state_dict(state["batch"])
        if episodes is None or episodes["compiled"] != (self._info.compiled is not None):
            self._start_episodes()
            return self._info.inexact_because or "the checkpoint is from another kind of collector"
        batch.restore(episodes["envs"])
        self._follow_curriculum(again=True)  # an environment's own state may hold older values
        self._observations, totals = episodes["observations"], episodes["totals"]
        self._memory[:] = episodes["memory"]
        self.episodes.running[:, : totals.shape[1]] = totals
        return None

    def close(self) -> None:
        batches, self._batch, self._spare = (self._batch, self._spare), None, None
        for batch in filter(None, batches):
            batch.close()
