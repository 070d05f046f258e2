"""A simulator that is a whole batch: a vector env, an EnvPool pool or a tensor simulator."""

import logging
from dataclasses import replace
from typing import Any

import gymnasium
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import TimeLimit

from rl_lightning.actors import LearningActor
from rl_lightning.core.errors import InputError
from rl_lightning.core.validation import SettingError
from rl_lightning.envs.batched import access, libraries
from rl_lightning.envs.batched.array_reader import ArrayReader
from rl_lightning.envs.batched.batched_envs import BatchedEnvs
from rl_lightning.envs.batched.episode_counts import BatchedEpisodes
from rl_lightning.envs.batched.simulator import Simulator, is_batch
from rl_lightning.envs.env_batch import attribute_holder
from rl_lightning.envs.make import layers
from rl_lightning.envs.single.source import time_limit
from rl_lightning.envs.source import (
    GOAL_METHODS,
    ActorLoader,
    EnvInfo,
    Source,
    describe_spaces,
    step_at_rest,
)
from rl_lightning.spaces.fields import MASK
from rl_lightning.spaces.layout import Layout, find_mask, refuse_late_mask
from rl_lightning.spaces.values import UnfitValue, read_reward_batch


class BatchedSource(Source):
    """Its copies are `Simulator`s."""

    accepts = staticmethod(is_batch)

    def adopt(self, made: Any) -> Simulator:
        if self.config.workers:
            raise SettingError("env.workers", "is for single envs; a batch steps its envs itself")
        made = libraries.as_standard_batch(made)
        if any(type(layer) is TimeLimit for layer in layers(made)):
            raise InputError(
                f"{self.config.name} is a batch under Gymnasium's TimeLimit, which is for one env; "
                "leave out max_episode_steps, and let the batch end its own episodes"
            )
        libraries.check_synchronous(made)
        libraries.unclip_rewards(made)
        return Simulator(made)

    def holder_of(self, copy: Simulator, name: str) -> Any:
        is_of_singles = isinstance(copy.unwrapped, SyncVectorEnv)
        return attribute_holder(copy.unwrapped.envs[0] if is_of_singles else copy.env, name)

    def describe(self, copy: Simulator, load_actor: ActorLoader) -> EnvInfo:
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
            stays_on_device=copy.can_stay_on_device,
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
        read = ArrayReader(simulator.size, about.actions)
        first = BatchedEnvs(simulator, layout).read(observations, info, read)
        masks = None if about.mask_source is None else first[MASK]
        unpack = about.actions.unpack_batch
        about, outcome = step_at_rest(
            about, masks, simulator.size, lambda x: simulator.step(simulator.as_native(unpack(x)))
        )
        if self.config.action_masks and about.actions.sizes and masks is None:
            refuse_late_mask(outcome.info)
        rewards = read_reward_batch(outcome.rewards, simulator.size)
        return about, outcome._replace(rewards=rewards, info=dict(outcome.info))

    def open(
        self, info: EnvInfo, layout: Layout, rank: int = 0, learner: LearningActor | None = None
    ) -> BatchedEnvs:
        simulator = self.maker()()
        if rank == 0 and (reason := libraries.why_not_game_scores(simulator.env)):
            logging.getLogger("rl_lightning").warning(
                f"Logged returns may not be game scores: {reason}. "
                "env.reward_clip clips rewards for learning alone."
            )
        return BatchedEnvs(simulator, layout, self.config.info_metrics, "env", rank * info.rows)

    def open_episodes(
        self, layout: Layout, episodes: int, copies: int, render_mode: str | None = None
    ) -> BatchedEpisodes:
        # Only an id can be asked for a size, and only then does `num_envs` matter.
        size = 1 if render_mode else min(episodes, max(16, self.config.num_envs))
        simulator = BatchedSource(replace(self.config, num_envs=size)).maker(render_mode)()
        keys = self.config.info_metrics
        envs = BatchedEnvs(simulator, layout, keys, "evaluation env", is_for_training=False)
        return BatchedEpisodes(envs, render_mode, libraries.own_time_limit(simulator.env))

    def copies(self, info: EnvInfo) -> int:
        return 1

    def describe_path(self, info: EnvInfo) -> str:
        return "batched" if info.device is None else f"tensor ({info.device})"
