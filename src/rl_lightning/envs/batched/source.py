"""A simulator that is a whole batch: a vector env, an EnvPool pool or a tensor simulator."""

import logging
import weakref
from dataclasses import replace
from typing import Any

import gymnasium
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import TimeLimit

from rl_lightning.actors import LearningActor
from rl_lightning.core.errors import InputError
from rl_lightning.core.validation import SettingError
from rl_lightning.envs.batched import access, libraries
from rl_lightning.envs.batched.batched_envs import BatchedEnvs
from rl_lightning.envs.batched.episode_counts import BatchedEpisodes
from rl_lightning.envs.batched.readers import ArrayReader
from rl_lightning.envs.batched.simulator import Simulator, SimulatorStep, is_batch
from rl_lightning.envs.config import EnvConfig
from rl_lightning.envs.env_batch import attribute_holder
from rl_lightning.envs.make import layers, takes_a_size
from rl_lightning.envs.single.source import time_limit
from rl_lightning.envs.source import (
    GOAL_METHODS,
    ActorLoader,
    EnvInfo,
    ObservationGroups,
    Source,
    describe_spaces,
    step_at_rest,
)
from rl_lightning.spaces.fields import MASK
from rl_lightning.spaces.layout import Layout, find_mask, refuse_late_mask
from rl_lightning.spaces.values import UnfitValue, read_reward_batch

_FEWEST_TO_PLAY = 16
_PRIVILEGED = ("critic", "privileged", "privileged_state")


def sized_to_play(config: EnvConfig, episodes: int) -> EnvConfig:
    """Size a batch for so many episodes, if it can be asked. Isaac Lab's scene cannot."""
    if not takes_a_size(config) or config.backend == "isaaclab":
        return config
    return replace(config, num_envs=min(episodes, max(_FEWEST_TO_PLAY, config.num_envs)))


def _groups(simulator: Simulator) -> ObservationGroups | None:
    """Return what the actor and the critic read, by the task's config or else the groups' names."""
    if simulator.device is None or not isinstance(simulator.observation_space, spaces.Dict):
        return None
    keys = tuple(map(str, simulator.observation_space))
    given = simulator.attribute("observation_groups") or {}
    actor = given.get("actor") or given.get("policy") or [x for x in keys if x not in _PRIVILEGED]
    critic = given.get("critic") or keys
    if not actor or set(actor) == set(keys) or not {*actor, *critic} <= set(keys):
        return None
    return ObservationGroups(tuple(actor), tuple(critic))


class BatchedSource(Source[Simulator]):
    """The source for a batched simulator. Its copies are `Simulator`s."""

    accepts = staticmethod(is_batch)
    _kept: Simulator | None = None

    def release(self, copy: Simulator) -> None:
        """Keep a tensor simulator for the next `open`, as it may take minutes to build."""
        if copy.device is None or self.config.max_open is not None:
            return copy.close()
        self._kept, self._closer = copy, weakref.finalize(self, copy.close)

    @property
    def kept(self) -> Simulator | None:
        return self._kept

    def close(self) -> None:
        if self._kept is not None:
            self._kept = None
            self._closer()

    def __getstate__(self) -> dict[str, Any]:
        return {key: x for key, x in vars(self).items() if key not in ("_kept", "_closer")}

    def _take_kept(self) -> Simulator | None:
        kept, self._kept = self._kept, None
        if kept is not None:
            self._closer.detach()
        return kept

    def adopt(self, made: object) -> Simulator:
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
        if is_of_singles:
            return attribute_holder(copy.unwrapped.envs[0], name)
        return access.owner_of(copy, name) or attribute_holder(copy.env, name)

    def describe(self, copy: Simulator, load_actor: ActorLoader) -> EnvInfo:
        counters = copy.counters()
        try:
            about, outcome = self._try_out(copy)
        except UnfitValue as error:
            raise InputError(f"{self.config.name} returned {error.what}") from None
        copy.set_counters(counters)
        self.config = replace(self.config, num_envs=copy.size)
        env = copy.env
        singles = getattr(copy.holder_of("envs"), "envs", None)
        limit = libraries.own_time_limit(env)
        if isinstance(singles, list) and isinstance(singles[0], gymnasium.Env):
            limit = time_limit(singles[0])
        return replace(
            about,
            reward_size=outcome.rewards.shape[1],
            info_keys=tuple({**outcome.info, **outcome.final_info}),
            max_episode_steps=limit,
            not_compiled_because="the simulator steps its own batch",
            inexact_because=access.why_batch_inexact(env),
            rows=copy.size,
            goal_methods=tuple(name for name in GOAL_METHODS if access.has_method(copy, name)),
            has_invalid_rows=copy.mode is AutoresetMode.NEXT_STEP,
            device=None if copy.device is None else str(copy.device),
            stays_on_device=copy.can_stay_on_device,
            groups=_groups(copy),
            has_inferred_bounds=self.config.action_bounds is None
            and bool(copy.attribute("has_inferred_bounds")),
            reward_clip=1.0 if libraries.clips_by_default(env) else None,
        )

    def _try_out(self, simulator: Simulator) -> tuple[EnvInfo, SimulatorStep]:
        observations, info = simulator.reset(0)
        mask_source = find_mask(None, observations, info)
        if mask_source is None and access.has_method(simulator, "action_masks"):
            mask_source = "method"
        declared = simulator.observation_space, simulator.action_space
        about = describe_spaces(*declared, self.config, mask_source)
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
        simulator = self._take_kept() or self.maker()()
        if rank == 0 and (reason := libraries.why_not_game_scores(simulator.env)):
            logging.getLogger("rl_lightning").warning(
                f"Logged returns may not be game scores: {reason}. "
                "env.reward_clip clips rewards for learning alone."
            )
        return BatchedEnvs(simulator, layout, self.config.info_metrics, "env", rank * info.rows)

    def open_episodes(
        self, layout: Layout, episodes: int, copies: int, render_mode: str | None = None
    ) -> BatchedEpisodes:
        config = replace(self.config, num_envs=1) if render_mode else self.config
        simulator = None if render_mode else self._take_kept()
        self.close()
        simulator = simulator or BatchedSource(sized_to_play(config, episodes)).maker(render_mode)()
        keys = self.config.info_metrics
        envs = BatchedEnvs(simulator, layout, keys, "evaluation env", is_for_training=False)
        return BatchedEpisodes(envs, render_mode, libraries.own_time_limit(simulator.env))

    def copies(self, info: EnvInfo) -> int:
        return 1

    def describe_path(self, info: EnvInfo) -> str:
        return "batched" if info.device is None else f"tensor ({info.device})"
