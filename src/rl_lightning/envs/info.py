"""What one short trial of an environment reveals about it."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import gymnasium
import numpy as np
from gymnasium.wrappers import FrameStackObservation, TimeLimit

from rl_lightning.core.errors import InputError
from rl_lightning.core.settings import SettingError, suggestion
from rl_lightning.envs.actions import Actions, allows_simplex, describe_actions
from rl_lightning.envs.adapter import EnvAdapter, Layout, MaskSource, checked_reset, checked_step
from rl_lightning.envs.compiled.interface import CompiledEnv
from rl_lightning.envs.compiled.lookup import find_compiled
from rl_lightning.envs.config import EnvConfig
from rl_lightning.envs.make import layers, make_env
from rl_lightning.envs.observations import MASK, Field
from rl_lightning.envs.readings import describe_observations
from rl_lightning.envs.state import why_inexact


@dataclass(frozen=True)
class EnvInfo:
    fields: tuple[Field, ...]
    unsupported: dict[str, str]
    actions: Actions
    mask_source: MaskSource | None
    reward_size: int
    info_keys: tuple[str, ...]
    """The entries of `info` after the first step."""
    max_episode_steps: int | None
    frame_stack: int
    """How many frames each observation stacks on its first axis, the newest last."""
    compiled: CompiledEnv | None
    not_compiled_because: str | None
    inexact_because: str | None

    def select_fields(self, keys: Sequence[str] | None) -> tuple[Field, ...]:
        """The fields under the given keys, or all of them."""
        setting, known = "network.observation_keys", [field.key for field in self.fields]

        def is_under(key: str, chosen: str) -> bool:
            return f"{key}.".startswith(f"{chosen}.")

        for key, space in self.unsupported.items():
            if keys is None or any(is_under(key, chosen) for chosen in keys):
                fix = f"leave it out with {setting}: {known}" if known else "wrap the environment"
                raise InputError(f"no algorithm can read {key}, a {space} space; {fix}")
        for chosen in keys or ():
            if not any(is_under(key, chosen) for key in known):
                raise SettingError(setting, f"no key {chosen}; {suggestion(chosen, known)}")
        fields = tuple(
            field
            for field in self.fields
            if keys is None or any(is_under(field.key, chosen) for chosen in keys)
        )
        if not fields:
            raise SettingError(setting, "leaves the policy nothing to observe")
        return fields

    def check_fits(self, fields: Sequence[Field], actions: Actions, who: str) -> None:
        """Refuse a trained policy whose spaces are not this environment's."""
        offered = {field.key: field for field in self.fields}
        for field in fields:
            if (ours := offered.get(field.key)) is None:
                raise InputError(f"{who} reads {field.key}; the environment has {list(offered)}")
            if (ours.kind, ours.shape, ours.sizes) != (field.kind, field.shape, field.sizes):
                raise InputError(
                    f"{who} reads {field.key} as {field.kind} {field.sizes or field.shape}, "
                    f"but the environment's is {ours.kind} {ours.sizes or ours.shape}"
                )
        if actions.parts != self.actions.parts:
            raise InputError(f"{who} was trained for another action space than the environment's")


def inspect_env(config: EnvConfig, **extra_kwargs: Any) -> EnvInfo:
    with closing(make_env(config, **extra_kwargs)) as env:
        if config.factory is not None:
            with closing(make_env(config, **extra_kwargs)) as second:
                if second.unwrapped is env.unwrapped:
                    raise SettingError("env.factory", "should make a new environment on each call")
        return describe_env(env, config)


def describe_env(env: gymnasium.Env, config: EnvConfig) -> EnvInfo:
    """Resets the environment and takes one step."""
    fields, unsupported = describe_observations(env.observation_space, config.read_as)
    actions = Actions(describe_actions(env.action_space))
    observation, info = checked_reset(env, 0)
    mask_source = None
    if config.action_masks and actions.sizes:
        mask_source = _find_mask(env, observation, info)
    if mask_source is not None:
        fields = tuple(field for field in fields if field.path[:1] != (MASK,))

    raw = np.zeros(actions.width)
    if mask_source is not None:
        mask = EnvAdapter(env, Layout((), actions, mask_source, 1), config.name).reset(0)[MASK]
        choices = np.split(mask, np.cumsum(actions.sizes)[:-1])
        raw[: len(choices)] = [legal.argmax() for legal in choices]
    # Equal weights where the space allows them, as the environment may insist on a sum of 1.
    trial = Actions(actions.parts, simplex=allows_simplex(actions.parts))
    _, reward, _, _, info = checked_step(env, trial.unpack(trial.values(raw[None])[0]))

    compiled, not_compiled_because = find_compiled(env, config, fields, mask_source, reward)
    limits = [layer._max_episode_steps for layer in layers(env) if isinstance(layer, TimeLimit)]
    return EnvInfo(
        fields=fields,
        unsupported=unsupported,
        actions=actions,
        mask_source=mask_source,
        reward_size=np.size(reward),
        info_keys=tuple(info),
        max_episode_steps=min(limits, default=None),
        frame_stack=_frame_stack(env),
        compiled=compiled,
        not_compiled_because=not_compiled_because,
        inexact_because=None if compiled else why_inexact(env),
    )


def _find_mask(env: gymnasium.Env, observation: Any, info: dict[str, Any]) -> MaskSource | None:
    if isinstance(observation, Mapping) and MASK in observation:
        return "observation"
    if MASK in info:
        return "info"
    return "method" if env.has_wrapper_attr("action_masks") else None


def _frame_stack(env: gymnasium.Env) -> int:
    is_stack = isinstance(env, FrameStackObservation) and env.padding_type == "reset"
    return env.stack_size if is_stack else 1  # type: ignore[attr-defined]
