"""A policy for each team, which together act as one."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rl_lightning.core.errors import InputError
from rl_lightning.networks.normalization import Tensors
from rl_lightning.networks.policy import Policy
from rl_lightning.spaces.actions import Actions
from rl_lightning.spaces.teams import TEAM, Place, joined_spaces


class TeamPolicies(Policy[Any]):
    """A policy for each team, which together act as one.

    `act` goes to the policy of its `agent`, and `forward` takes the joined rows of a batch.
    """

    def __init__(
        self, members: Mapping[str, Policy], agents: Mapping[str, Sequence[Hashable]]
    ) -> None:
        nn.Module.__init__(self)
        # A list, since a team may have the name of any attribute.
        self._members = nn.ModuleList(members.values())
        self.by_team = dict(members)
        self.agents = {team: [*map(str, agents[team])] for team in members}
        first = self.each()[0]
        joined = joined_spaces({k: x.spaces for k, x in members.items()})
        self.fields, self.masked = joined.fields, joined.masked
        self.actions = Actions(joined.parts, first.actions.simplex)
        self.config = first.config
        self.head_kind = first.head_kind
        self.memory_size = first.memory_size
        self.has_own_parts = first.has_own_parts
        self.places = [Place.of(team, self.actions, x.masked) for team, x in members.items()]
        self._order = np.argsort([at for place in self.places for at in place.columns]).tolist()

    @property
    def device(self) -> torch.device:
        return self.each()[0].device

    def each(self) -> list[Policy]:
        return list(self.by_team.values())

    def playing(self, agent: Hashable) -> Policy:
        for team, agents in self.agents.items():
            if str(agent) in agents:
                return self.by_team[team]
        known = ", ".join(name for agents in self.agents.values() for name in agents)
        raise InputError(
            f"each team has a policy, so the agent should be one of {known:.200}, not {agent!r}"
        )

    def forward(
        self, observations: Tensors, memory: Tensor | None = None, noise: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        actions, next_memory = [], memory
        for index, (member, place) in enumerate(zip(self.each(), self.places, strict=True)):
            own_noise = None if noise is None else noise[:, place.noise]
            raw, state = member(place.observations(observations), memory, own_noise)
            actions.append(raw)
            if next_memory is not None:
                next_memory = torch.where(observations[TEAM][:, None] == index, state, next_memory)
        return torch.cat(actions, 1)[:, self._order], next_memory

    def reset(self, rows: object = None, *, agent: Hashable = None) -> None:
        for member in self.each():
            member.reset(rows, agent=agent)

    def act(
        self,
        observation: Any,
        deterministic: bool = True,
        action_mask: Any = None,
        *,
        agent: Hashable = None,
    ) -> Any:
        return self.playing(agent).act(observation, deterministic, action_mask, agent=agent)

    def act_batch(
        self,
        observations: Any,
        deterministic: bool = True,
        action_mask: Any = None,
        *,
        agents: Sequence[Hashable] | None = None,
    ) -> Any:
        """Return the actions of a batch, whose agents are all of one team."""
        member, *others = set(map(self.playing, agents or [None]))
        if others:
            raise InputError("act_batch takes the agents of one team at a time")
        return member.act_batch(observations, deterministic, action_mask, agents=agents)

    def frozen_copy(self, weights: Mapping[str, Any] | None = None) -> "TeamPolicies":
        copy = TeamPolicies({k: x.frozen_copy() for k, x in self.by_team.items()}, self.agents)
        if weights is not None:
            copy.load_state_dict(weights)
        return copy.eval()
