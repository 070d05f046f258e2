"""A simulator that is a whole batch: a vector env, an EnvPool pool or a tensor simulator."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper

from rl_lightning.core.errors import InputError
from rl_lightning.core.validation import SettingError
from rl_lightning.envs.batched import access, libraries
from rl_lightning.envs.batched.simulator import Simulator, is_batch
from rl_lightning.envs.batched.stepping import BatchedEnvs, read_observations
from rl_lightning.envs.episode_metrics import as_reports
from rl_lightning.envs.make import wrapped
from rl_lightning.envs.single.source import time_limit
from rl_lightning.envs.source import (
    GOAL_METHODS,
    EnvInfo,
    EpisodeResult,
    Player,
    Source,
    describe_spaces,
    trial_values,
)
from rl_lightning.spaces.fields import MASK, select
from rl_lightning.spaces.layout import Layout, find_mask, refuse_late_mask
from rl_lightning.spaces.values import UnfitValue, read_reward_batch


class BatchedSource(Source):
    """Its copies are `Simulator`s."""

    accepts = staticmethod(is_batch)

    def wrap(self, made: Any) -> Simulator:
        if self.config.workers:
            raise SettingError("env.workers", "is for single envs; a batch steps its envs itself")
        libraries.check_synchronous(made)
        libraries.unclip_rewards(made)
        base = VectorWrapper if isinstance(made, VectorEnv) else gymnasium.Wrapper
        return Simulator(wrapped(made, self.config.wrappers, base))

    def describe(self, copy: Simulator) -> EnvInfo:
        try:
            about, outcome = self._try_out(copy)
        except UnfitValue as error:
            raise InputError(f"{self.config.name} returned {error.what}") from None
        self.config = replace(self.config, num_envs=copy.size)
        env, singles = copy.env, getattr(copy.holder_of("envs"), "envs", None)
        limit = libraries.own_time_limit(env)
        if isinstance(singles, list) and isinstance(singles[0], gymnasium.Env):
            limit = time_limit(singles[0])
        return replace(
            about,
            reward_size=outcome.rewards.shape[1],
            info_keys=tuple(outcome.info | outcome.final_info),
            max_episode_steps=limit,
            not_compiled_because="the simulator steps its own batch",
            inexact_because=access.why_batch_inexact(env),
            rows=copy.size,
            goal_methods=tuple(name for name in GOAL_METHODS if access.has_method(copy, name)),
            has_invalid_rows=copy.mode is AutoresetMode.NEXT_STEP,
            device=None if copy.device is None else str(copy.device),
            reward_clip=1.0 if libraries.clips_by_default(env) else None,
        )

    def _try_out(self, simulator: Simulator) -> tuple[EnvInfo, Any]:
        observations, info = simulator.reset(0)
        mask_source = find_mask(None, observations, info)
        if mask_source is None and access.has_method(simulator, "action_masks"):
            mask_source = "method"
        spaces = simulator.observation_space, simulator.action_space
        about = describe_spaces(*spaces, self.config, mask_source)
        layout = about.layout(about.fields, about.actions)
        first = read_observations(simulator, layout, observations, info)
        masks = None if about.mask_source is None else first[MASK]
        actions = about.actions.unpack_batch(trial_values(about.actions, masks, simulator.size))
        outcome = simulator.step(simulator.as_native(actions))
        if self.config.action_masks and about.actions.sizes and masks is None:
            refuse_late_mask(outcome.info)
        rewards = read_reward_batch(outcome.rewards, simulator.size)
        return about, outcome._replace(rewards=rewards, info=dict(outcome.info))

    def open(self, info: EnvInfo, layout: Layout, rank: int = 0, policy: Any = None) -> BatchedEnvs:
        simulator = self.maker()()
        if rank == 0 and (reason := libraries.why_not_game_scores(simulator.env)):
            logging.getLogger("rl_lightning").warning(
                f"Logged returns may not be game scores: {reason}. "
                "env.reward_clip clips rewards for learning alone."
            )
        return BatchedEnvs(simulator, layout, self.config.info_metrics, "env", rank * info.rows)

    def arena(self, layout: Layout, copies: int, render_mode: str | None = None) -> "BatchedArena":
        return BatchedArena(self, layout, render_mode)

    def copies(self, info: EnvInfo) -> int:
        return 1

    def describe_path(self, info: EnvInfo) -> str:
        return "batched" if info.device is None else f"tensor ({info.device})"


class BatchedArena:
    """Counts one episode of each env after a reset, so that short episodes are not favoured."""

    def __init__(self, source: BatchedSource, layout: Layout, render_mode: str | None) -> None:
        self._source, self._layout, self._render_mode = source, layout, render_mode
        self._envs: BatchedEnvs | None = None

    def _open(self, episodes: int) -> BatchedEnvs:
        # Only an id can be asked for a size, and only then does `num_envs` matter.
        size = 1 if self._render_mode else min(episodes, max(16, self._source.config.num_envs))
        config = replace(self._source.config, num_envs=size)
        rendering = {"render_mode": self._render_mode} if self._render_mode else {}
        simulator = BatchedSource(config).maker(**rendering)()
        envs = BatchedEnvs(simulator, self._layout, config.info_metrics, "evaluation env")
        envs.says_guesses = False
        return envs

    def play(
        self,
        player: Player,
        seeds: Sequence[int],
        cap: int,
        on_frame: Callable[[Any], None] | None,
    ) -> Iterator[EpisodeResult]:
        if not seeds:
            return
        envs = self._envs = self._envs or self._open(len(seeds))
        at_once = 1 if self._render_mode else envs.simulator.size
        for first in range(0, len(seeds), at_once):
            yield from self._play_together(
                envs, player, seeds[first : first + at_once], cap, on_frame
            )

    def _play_together(
        self,
        envs: BatchedEnvs,
        player: Player,
        seeds: Sequence[int],
        cap: int,
        on_frame: Callable[[Any], None] | None,
    ) -> list[EpisodeResult]:
        player.begin(seeds)
        observations, size = envs.reset(seeds), envs.simulator.size
        totals, lengths = np.zeros(size), np.zeros(size, int)
        running = np.arange(size) < len(seeds)
        reports: dict[int, Any] = {}
        for _ in range(cap):
            if on_frame is not None:
                on_frame(envs.simulator.render())
            # The other envs have to step too, and their actions have to be legal.
            masks = None if self._layout.mask_source is None else observations[MASK]
            values, rows = trial_values(self._layout.actions, masks, size), np.flatnonzero(running)
            values[rows] = player.act(select(observations, rows), rows.tolist())
            observations, rewards, terminated, truncated, *_ = envs.step(values)
            totals[rows] += rewards[rows].sum(1)
            lengths[rows] += 1
            ended = np.flatnonzero(terminated | truncated)
            reports = dict(zip(ended.tolist(), envs.take_reports(), strict=True)) | reports
            running[ended] = False
            if not running.any():
                break
        cut = as_reports(envs.read_columns(envs.last_info, running))
        reports |= zip(np.flatnonzero(running).tolist(), cut, strict=True)
        return [
            EpisodeResult(float(totals[row]), int(lengths[row]), not running[row], reports[row])
            for row in range(len(seeds))
        ]

    def close(self) -> None:
        envs, self._envs = self._envs, None
        if envs is not None:
            envs.close()
