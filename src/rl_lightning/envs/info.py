"""What one short trial of an environment reveals about it."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import gymnasium
import numpy as np
from gymnasium.wrappers import FrameStackObservation, TimeLimit

from rl_lightning.core.errors import InputError
from rl_lightning.core.settings import SettingError, suggestion
from rl_lightning.envs.actions import Actions, Part, allows_simplex, describe_actions
from rl_lightning.envs.adapter import EnvAdapter, Layout, MaskSource, checked_reset, checked_step
from rl_lightning.envs.compiled.interface import CompiledEnv
from rl_lightning.envs.compiled.lookup import find_compiled
from rl_lightning.envs.config import EnvConfig
from rl_lightning.envs.make import layers
from rl_lightning.envs.masks import find_mask, refuse_late_mask
from rl_lightning.envs.observations import MASK, Field
from rl_lightning.envs.readings import describe_observations
from rl_lightning.envs.state import why_inexact
from rl_lightning.envs.values import as_numbers

if TYPE_CHECKING:
    from rl_lightning.envs.sources.base import Source

GOAL_METHODS = ("compute_reward", "compute_terminated")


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
    rows: int = 1
    """Of the batch that each training process acts in."""
    goal_methods: tuple[str, ...] = ()
    """Which of `GOAL_METHODS` the environment has."""
    has_invalid_rows: bool = False
    """Whether some steps of some rows are no transitions."""
    source: "Source | None" = dataclasses.field(default=None, compare=False)
    """Opens the environment. None where there are only spaces, as for a dataset."""
    device: str | None = None
    """Where a tensor simulator keeps its tensors."""
    reward_clip: float | None = None
    """What the simulator would have clipped its rewards to, had it not been asked for scores."""

    @property
    def observation_bytes(self) -> int:
        return sum(math.prod(each.shape) * np.dtype(each.dtype).itemsize for each in self.fields)

    def layout(self, fields: Sequence[Field], actions: Actions) -> Layout:
        return Layout(tuple(fields), actions, self.mask_source, self.reward_size)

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
            if (
                field.origin != "state"
                if keys is None
                else any(is_under(field.key, k) for k in keys)
            )
        )
        if not fields:
            raise SettingError(setting, "leaves the policy nothing to observe")
        return fields

    def check_fits(
        self, fields: Sequence[Field], actions: Actions, who: str, *, exactly: bool = True
    ) -> None:
        """Refuse a trained policy whose spaces are not this environment's.

        Unless they must fit `exactly`, its actions may cover only a part of the space.
        """
        offered = {field.key: field for field in self.fields}
        for field in fields:
            if (found := offered.get(field.key)) is None:
                raise InputError(f"{who} reads {field.key}; the environment has {list(offered)}")
            if not field.fits(found):
                raise InputError(
                    f"{who} reads {field.key} as {field.kind} {field.sizes or field.shape}, "
                    f"but the environment's is {found.kind} {found.sizes or found.shape}"
                )
        ours, has_masks = self.actions.parts, self.mask_source is not None
        lie_within = len(actions.parts) == len(ours) and all(map(_lies_within, actions.parts, ours))
        is_unmasked_part = lie_within and not (has_masks and actions.sizes != self.actions.sizes)
        if actions.parts != ours and (exactly or not is_unmasked_part):
            raise InputError(f"{who} was trained for another action space than the environment's")


def _lies_within(part: Part, other: Part) -> bool:
    kinds = {(each.path, each.shape, each.is_integer, bool(each.sizes)) for each in (part, other)}
    if len(kinds) > 1:
        return False
    return bool(
        np.greater_equal(part.low, other.low).all() & np.less_equal(part.high, other.high).all()
    )


def describe_spaces(
    observation_space: gymnasium.Space[Any],
    action_space: gymnasium.Space[Any],
    config: EnvConfig,
    mask_source: MaskSource | None = None,
) -> EnvInfo:
    """What the spaces alone tell. A source replaces the entries that it knows better."""
    fields, unsupported = describe_observations(observation_space, config.read_as)
    actions = Actions(describe_actions(action_space))
    if not (config.action_masks and actions.sizes):
        mask_source = None
    if mask_source is not None:
        fields = tuple(field for field in fields if field.path[:1] != (MASK,))
    return EnvInfo(
        fields=fields,
        unsupported=unsupported,
        actions=actions,
        mask_source=mask_source,
        reward_size=1,
        info_keys=(),
        max_episode_steps=None,
        frame_stack=1,
        compiled=None,
        not_compiled_because=f"{config.name} has no compiled version",
        inexact_because=f"{config.name} cannot save its state",
        rows=config.num_envs,
    )


def trial_values(actions: Actions, masks: np.ndarray | None, rows: int = 1) -> np.ndarray:
    """A harmless action for each row: the first legal choices, and the middle of the bounds."""
    raw = np.zeros((rows, actions.width))
    if masks is not None:
        for column, legal in enumerate(np.split(masks, np.cumsum(actions.sizes)[:-1], 1)):
            raw[:, column] = legal.argmax(1)
    # Equal weights where the space allows them, as the environment may insist on a sum of 1.
    return Actions(actions.parts, simplex=allows_simplex(actions.parts)).values(raw)


def describe_env(env: gymnasium.Env, config: EnvConfig) -> EnvInfo:
    """One Gymnasium environment. Resets it and takes one step."""
    spaces = env.observation_space, env.action_space
    describe_spaces(*spaces, config)  # refuses spaces before the environment runs
    about = describe_spaces(*spaces, config, find_mask(env, *checked_reset(env, 0)))
    actions, masks = about.actions, None
    if about.mask_source is not None:
        masks = EnvAdapter(env, about.layout((), actions), config.name).reset(0)[MASK][None]
    _, reward, _, _, info = checked_step(env, actions.unpack(trial_values(actions, masks)[0]))
    if config.action_masks and actions.sizes and masks is None:
        refuse_late_mask(info)
    rewards = as_numbers(reward, "the reward")

    compiled, reason = find_compiled(env, config, about.fields, about.mask_source, rewards)
    return dataclasses.replace(
        about,
        reward_size=rewards.size,
        info_keys=tuple(info),
        max_episode_steps=time_limit(env),
        frame_stack=_frame_stack(env),
        goal_methods=tuple(filter(env.has_wrapper_attr, GOAL_METHODS)),
        compiled=compiled,
        not_compiled_because=reason,
        inexact_because=None if compiled else why_inexact(env),
    )


def time_limit(env: gymnasium.Env) -> int | None:
    limits = [layer._max_episode_steps for layer in layers(env) if isinstance(layer, TimeLimit)]
    return min(limits, default=None)


def _frame_stack(env: gymnasium.Env) -> int:
    is_stack = isinstance(env, FrameStackObservation) and env.padding_type == "reset"
    return env.stack_size if is_stack else 1  # type: ignore[attr-defined]
