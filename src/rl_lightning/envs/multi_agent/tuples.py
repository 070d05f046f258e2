"""Gymnasium's style of several agents, as in lbforaging and rware: Tuples with an entry each."""

from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from rl_lightning.core.validation import SettingError
from rl_lightning.envs.single.adapter import checked_reset
from rl_lightning.spaces.values import UnfitValue

HINT = "if each entry of its Tuples is an agent, set env.agents.from_tuples to true"


def count_agents(observation_space: Any, action_space: Any) -> int:
    """Return the number of agents, which is 0 unless the spaces are Tuples of one length."""
    are_tuples = all(isinstance(each, spaces.Tuple) for each in (observation_space, action_space))
    return len(action_space) if are_tuples and len(action_space) == len(observation_space) else 0


class TupleAgents:
    """Gives a Tuple env the interface of a parallel PettingZoo one. All agents finish together."""

    def __init__(self, env: Any) -> None:
        is_env = isinstance(env, gymnasium.Env)
        if not (count := is_env and count_agents(env.observation_space, env.action_space)):
            problem = (
                "needs a gymnasium.Env whose observations and actions are Tuples of one length"
            )
            raise SettingError("env.agents.from_tuples", problem)
        self.env = env
        self.unwrapped = env.unwrapped
        self.render = env.render
        self.close = env.close
        self.possible_agents = self.agents = [f"agent_{index}" for index in range(count)]

    def observation_space(self, agent: str) -> spaces.Space[Any]:
        """Return one agent's observation space."""
        return self.env.observation_space[self.possible_agents.index(agent)]

    def action_space(self, agent: str) -> spaces.Space[Any]:
        """Return one agent's action space."""
        return self.env.action_space[self.possible_agents.index(agent)]

    def _by_agent(self, values: Any, what: str) -> dict[str, Any]:
        """Share a result out by agent. One number, or one `info`, is for all."""
        if isinstance(values, Mapping) or np.isscalar(values) or getattr(values, "ndim", 1) == 0:
            return dict.fromkeys(self.agents, values)
        if len(values) != len(self.agents):
            raise UnfitValue(f"{len(values)} {what} for {len(self.agents)} agents")
        return dict(zip(self.agents, values, strict=True))

    def reset(self, seed: int | None = None) -> tuple[dict[str, Any], ...]:
        """Reset, and return the observations and infos by agent."""
        observations, info = checked_reset(self.env, seed)
        return self._by_agent(observations, "observations"), self._by_agent(info, "infos")

    def step(self, actions: Mapping[str, Any]) -> tuple[dict[str, Any], ...]:
        """Step, and return each result by agent."""
        observations, rewards, terminated, truncated, info = self.env.step(
            tuple(actions[agent] for agent in self.agents)
        )
        is_over = bool(np.all(np.logical_or(terminated, truncated)))
        flags = np.logical_and(terminated, is_over), is_over
        results = observations, rewards, *flags, info
        return tuple(
            map(self._by_agent, results, ("observations", "rewards", "flags", "flags", "infos"))
        )
