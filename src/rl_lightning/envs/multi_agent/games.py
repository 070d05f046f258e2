"""PettingZoo's two interfaces as one: some agents are due to move, and others have finished."""

import copy
import sys
from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

from rl_lightning.core.errors import InputError
from rl_lightning.envs.values import UnfitValue, as_numbers

Agent = Hashable


class Turn(NamedTuple):
    """What an agent learns when it is due to move or has finished. The arrays may be reused."""

    agent: Agent
    observation: Any
    reward: Any
    """Since its own last move."""
    terminated: bool
    truncated: bool
    info: Mapping[str, Any]

    @property
    def is_last(self) -> bool:
        return self.terminated or self.truncated


def pettingzoo_types() -> tuple[type, ...]:
    """Without importing it: if nothing has, then no environment is one of these."""
    module = sys.modules.get("pettingzoo")
    return (module.ParallelEnv, module.AECEnv) if module else ()


class Game(ABC):
    """One copy of an environment."""

    takes_turns: bool

    def __init__(self, env: Any) -> None:
        if not getattr(env, "possible_agents", None):
            raise InputError("a PettingZoo environment has to list its possible_agents")
        self.env = env
        self.due: dict[Agent, Turn] = {}
        """The agents that have to move now. With none, the game is over."""
        self.returns: dict[Agent, float] = {}
        """Of each agent that has appeared in this game."""
        self.agents = frozenset(env.possible_agents)

    def reset(self, seed: int | None) -> list[Turn]:
        self.returns = {}
        return self._note(self._reset(seed))

    def step(self, actions: dict[Agent, Any]) -> list[Turn]:
        """Takes an action for each agent that is due."""
        return self._note(self._step(actions))

    def _note(self, turns: list[Turn]) -> list[Turn]:
        self.due = {turn.agent: turn for turn in turns if not turn.is_last}
        for agent, _, reward, _, _, info in turns:
            if agent not in self.agents:
                raise UnfitValue(f"the agent {agent!r}, which is not one of its possible_agents")
            if not isinstance(info, Mapping):
                raise UnfitValue(f"{info!r:.40} instead of a dict as the info of {agent}")
            if not isinstance(reward, int | float):
                reward = as_numbers(reward, f"the reward of {agent}").sum()
            self.returns[agent] = self.returns.get(agent, 0.0) + float(reward)
        return turns

    @abstractmethod
    def _reset(self, seed: int | None) -> list[Turn]: ...

    @abstractmethod
    def _step(self, actions: dict[Agent, Any]) -> list[Turn]: ...


class ParallelGame(Game):
    takes_turns = False

    def _reset(self, seed: int | None) -> list[Turn]:
        result = self.env.reset(seed=seed)
        if not (isinstance(result, tuple) and len(result) == 2):
            raise InputError("reset() returned no (observations, infos) pair")
        return self._turns([], result[0], {}, {}, {}, result[1])

    def _step(self, actions: dict[Agent, Any]) -> list[Turn]:
        result = self.env.step(dict(actions))
        if not (isinstance(result, tuple) and len(result) == 5):
            raise InputError("step() should return five dicts, with terminations and truncations")
        return self._turns(list(actions), *result)

    def _turns(self, moved: list[Agent], *results: Any) -> list[Turn]:
        if not all(isinstance(result, Mapping) for result in results):
            raise UnfitValue("something other than dicts by agent")
        observations, rewards, terminations, truncations, infos = results
        present, turns = dict.fromkeys(self.env.agents), []
        for agent in dict.fromkeys(moved) | present:
            truncated = bool(truncations.get(agent, False))
            has_left = agent not in present and not truncated
            turn = Turn(
                agent,
                observations.get(agent),
                rewards.get(agent, 0.0),
                bool(terminations.get(agent, False)) or has_left,
                truncated,
                infos.get(agent, {}),
            )
            if turn.observation is None and not turn.is_last:
                if agent in moved or agent not in self.returns:
                    raise UnfitValue(f"no observation for {agent}, which is one of its agents")
            # Some environments go on listing an agent that has finished.
            elif agent in moved or not turn.is_last:
                turns.append(turn)
        return turns


class TurnByTurnGame(Game):
    takes_turns = True

    def _reset(self, seed: int | None) -> list[Turn]:
        self.env.reset(seed=seed)
        return self._turns()

    def _step(self, actions: dict[Agent, Any]) -> list[Turn]:
        (action,) = actions.values()
        self.env.step(action)
        return self._turns()

    def _turns(self) -> list[Turn]:
        """Those of the agents that have just finished, and then of the one that is due."""
        env, turns = self.env, list[Turn]()
        while env.agents:
            observation, reward, terminated, truncated, info = env.last()
            agent = env.agent_selection
            turn = Turn(agent, observation, reward, bool(terminated), bool(truncated), info)
            if not turn.is_last:
                return [*turns, turn]
            if any(agent == each.agent for each in turns):
                raise UnfitValue(f"{agent} again after its step(None), which should remove it")
            # The step below may change the arrays, and clear the info.
            turns.append(
                turn._replace(observation=copy.deepcopy(observation), info=copy.copy(info))
            )
            env.step(None)
        return turns


def as_game(env: Any) -> Game:
    parallel, _ = pettingzoo_types()
    return ParallelGame(env) if isinstance(env, parallel) else TurnByTurnGame(env)


def holder_of(env: Any, name: str) -> Any:
    """The outermost wrapper that has this attribute itself, or else the environment inside."""
    while name not in vars(env) and not hasattr(type(env), name):
        inner = vars(env).get("env", vars(env).get("aec_env"))
        if not isinstance(inner, pettingzoo_types()):
            break
        env = inner
    return env
