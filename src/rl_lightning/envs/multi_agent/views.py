"""What a policy sees of a game: an agent's observation, its identity, and the global state."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium import spaces

from rl_lightning.core.errors import InputError
from rl_lightning.envs.adapter import Layout
from rl_lightning.envs.multi_agent.games import Agent, Game, Turn
from rl_lightning.envs.observations import MASK, Arrays, Field
from rl_lightning.envs.readings import Reading, describe_observations
from rl_lightning.envs.values import UnfitValue

IDENTITY = "agent_id"


def describe_view(
    env: Any, agents: Sequence[Agent], identity: bool, read_as: Mapping[str, Reading]
) -> tuple[tuple[Field, ...], dict[str, str]]:
    """The fields that these agents, which have one space, can be given; and those unsupported."""
    space = env.observation_space(agents[0])
    roots = {field.key.partition(".")[0] for field in describe_observations(space)[0]}
    state_key = "global_state" if "state" in roots else "state"
    of_state = {key: how for key, how in read_as.items() if key.partition(".")[0] == state_key}
    of_observation = {key: how for key, how in read_as.items() if key not in of_state}
    fields, unsupported = describe_observations(space, of_observation)
    if identity:
        if IDENTITY in roots:
            raise InputError(f"the observation has {IDENTITY} already; drop env.agents.identity")
        names, sizes = tuple(map(str, agents)), (len(agents),)
        field = Field(IDENTITY, (IDENTITY,), "discrete", (), "int64", sizes, (0,))
        fields += (replace(field, origin="agent", agents=names),)
    if (state_space := _state_space(env)) is not None:
        state_fields, _ = describe_observations(spaces.Dict({state_key: state_space}), of_state)
        fields += tuple(replace(field, origin="state") for field in state_fields)
    return fields, unsupported


def _state_space(env: Any) -> spaces.Space[Any] | None:
    """For an environment that has been reset. Many have `state()` and declare no space for it."""
    try:
        state = env.state()
    except Exception:  # it is optional, and some environments use the name for something else
        return None
    if (declared := getattr(env, "state_space", None)) is not None:
        return declared
    is_array = isinstance(state, np.ndarray | list | tuple)
    return spaces.Box(-np.inf, np.inf, np.shape(state)) if is_array else None


class View:
    """Reads a layout's fields for any agent of a game."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        own = tuple(field for field in layout.fields if field.origin == "observation")
        self._own = replace(layout, fields=own)
        self._identities = [field for field in layout.fields if field.origin == "agent"]
        self._state = [field for field in layout.fields if field.origin == "state"]

    def read_state(self, game: Game) -> Arrays:
        if not self._state:
            return {}
        holder = {self._state[0].path[0]: game.env.state()}
        return {field.key: field.read(holder) for field in self._state}

    def read(self, turn: Turn) -> Arrays:
        """All but the state, which is the same for every agent. Raises `UnfitValue`."""
        needs_action = not turn.is_last or (not turn.terminated and self._has_moves(turn))
        arrays = self._own.read_observation(turn.observation, turn.info, None, needs_action)
        for field in self._identities:
            arrays[field.key] = field.identify(turn.agent)
        return arrays

    def read_if_sound(self, turn: Turn) -> Arrays:
        """For an agent that has terminated, of which an environment may return anything."""
        try:
            return self.read(turn)
        except UnfitValue:
            return {}

    def rewards(self, turn: Turn) -> list[float]:
        reward, size = turn.reward, self.layout.reward_size
        if size > 1 and np.ndim(reward) == 0 and reward == 0:  # how PettingZoo clears any reward
            reward = np.zeros(size)
        return self.layout.read_rewards(reward, turn.info)

    def blank(self) -> Arrays:
        """An observation that a network can take, for the row of an absent agent."""
        arrays = {}
        for field in self.layout.fields:
            first = np.reshape(field.starts, field.shape) if field.starts else 0
            arrays[field.key] = np.full(field.shape, first, field.dtype)
        if self.layout.mask_source is not None:
            arrays[MASK] = np.ones(self.layout.actions.mask_size, bool)
        return arrays

    def _has_moves(self, turn: Turn) -> bool:
        """A time limit bootstraps from the legal actions, if the game still says which they are."""
        holder = turn.info if self.layout.mask_source == "info" else turn.observation
        if self.layout.mask_source is None or holder.get(MASK) is None:
            return False
        return self.layout.actions.has_legal_action(self.layout.actions.read_mask(holder[MASK]))
