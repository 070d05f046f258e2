"""PettingZoo's two interfaces as one, and what a policy sees of a game."""

import copy
import sys
from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from rl_lightning.core.errors import InputError
from rl_lightning.envs.env_batch import attribute_holder
from rl_lightning.envs.multi_agent.tuples import TupleAgents
from rl_lightning.spaces.actions import Actions
from rl_lightning.spaces.fields import MASK, Arrays, Field
from rl_lightning.spaces.layout import ORIGINAL, Layout, MaskSource
from rl_lightning.spaces.observations import Reading, describe_observations
from rl_lightning.spaces.teams import TEAM, Place, joined_key, own_fields
from rl_lightning.spaces.values import UnfitValue, as_numbers

Agent = Hashable
IDENTITY = "agent_id"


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
        """Whether the agent's episode is over."""
        return self.terminated or self.truncated


def pettingzoo_types() -> tuple[type, ...]:
    """Return PettingZoo's base classes, or none if nothing has imported it."""
    module = sys.modules.get("pettingzoo")
    return (module.ParallelEnv, module.AECEnv) if module else ()


class Game(ABC):
    """One copy of a PettingZoo env, with one interface for both of its styles."""

    takes_turns: bool

    def __init__(self, env: Any) -> None:
        if not getattr(env, "possible_agents", None):
            raise InputError("a PettingZoo environment has to list its possible_agents")
        self.env = env
        self.due: dict[Agent, Turn] = {}
        """The agents that have to move now. With none, the game is over."""
        self.returns: dict[Agent, float] = {}
        """Of each agent that has appeared in this game, or was paid."""
        self.paid_while_absent: dict[Agent, Any] = {}
        """The last step's rewards for agents that had no turn in it."""
        self.agents = frozenset(env.possible_agents)

    def reset(self, seed: int | None) -> list[Turn]:
        """Start a game, and return the first turns."""
        self.returns = {}
        return self._note(self._reset(seed))

    def step(self, actions: dict[Agent, Any]) -> list[Turn]:
        """Play an action for each agent that is due, and return the turns that follow."""
        return self._note(self._step(actions))

    def _note(self, turns: list[Turn]) -> list[Turn]:
        self.due = {turn.agent: turn for turn in turns if not turn.is_last}
        for agent, _, reward, _, _, info in turns:
            if agent not in self.agents:
                raise UnfitValue(f"the agent {agent!r}, which is not one of its possible_agents")
            if not isinstance(info, Mapping):
                raise UnfitValue(f"{info!r:.40} instead of a dict as the info of {agent}")
            self._pay(agent, reward)
        for agent, reward in self.paid_while_absent.items():
            self._pay(agent, reward)
        return turns

    def _pay(self, agent: Agent, reward: object) -> None:
        if not isinstance(reward, int | float):
            reward = as_numbers(reward, f"the reward of {agent}").sum()
        self.returns[agent] = self.returns.get(agent, 0.0) + float(reward)

    def explained(self, what: str) -> str:
        """Add any likely cause to a description of what the env returned."""
        return what

    @abstractmethod
    def _reset(self, seed: int | None) -> list[Turn]: ...

    @abstractmethod
    def _step(self, actions: dict[Agent, Any]) -> list[Turn]: ...


def _respawn_fault(agent: Agent) -> UnfitValue:
    """Return the error for an instant respawn.

    It looks the same as an agent that is only still listed, until its action is missed.
    """
    return UnfitValue(
        f"{agent} as finished, but played on with it (to respawn, leave it out of agents for a "
        "step, or do not end its episode)"
    )


class ParallelGame(Game):
    """A game in which all agents move at once."""

    takes_turns = False

    def _reset(self, seed: int | None) -> list[Turn]:
        self._finished: set[Agent] = set()
        self._still_listed: list[Agent] = []
        """Those that finished in the last step, but stayed among the environment's agents."""
        result = self.env.reset(seed=seed)
        if not (isinstance(result, tuple) and len(result) == 2):
            raise InputError("reset() returned no (observations, infos) pair")
        return self._turns({}, result[0], {}, {}, {}, result[1])

    def _step(self, actions: dict[Agent, Any]) -> list[Turn]:
        try:
            result = self.env.step(dict(actions))
        except KeyError as error:
            if error.args and error.args[0] in self._still_listed:
                raise _respawn_fault(error.args[0]) from None
            raise
        if not (isinstance(result, tuple) and len(result) == 5):
            raise InputError("step() should return five dicts, with terminations and truncations")
        return self._turns(actions, *result)

    def _turns(self, moved: Mapping[Agent, Any], *results: Any) -> list[Turn]:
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
                if agent in moved or agent not in self._finished:
                    raise UnfitValue(f"no observation for {agent}, which is one of its agents")
            elif agent in self._still_listed and not turn.is_last:
                raise _respawn_fault(agent)
            # Some environments go on listing an agent that has finished.
            elif agent in moved or not turn.is_last:
                turns.append(turn)
        playing = {x.agent for x in turns}
        finished = [x.agent for x in turns if x.is_last]
        self._finished.update(finished)
        self._still_listed = [agent for agent in finished if agent in present]
        self.paid_while_absent = {
            agent: reward
            for agent, reward in rewards.items()
            if agent not in playing and agent in self.agents and np.any(reward)
        }
        return turns

    def explained(self, what: str) -> str:
        if "no legal action" not in what:
            return what
        return (
            f"{what} (in a parallel game all agents move at once; for a game of turns, give its "
            "AEC env itself, without turn_based_aec_to_parallel)"
        )


class TurnByTurnGame(Game):
    """A game in which agents move one after another, PettingZoo's AEC."""

    takes_turns = True

    def _reset(self, seed: int | None) -> list[Turn]:
        self.env.reset(seed=seed)
        return self._turns()

    def _step(self, actions: dict[Agent, Any]) -> list[Turn]:
        (action,) = actions.values()
        self.env.step(action)
        return self._turns()

    def _turns(self) -> list[Turn]:
        """Return the turns of the agents that have just finished, then of the one due."""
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


def as_game(env: object) -> Game:
    """Wrap an env in the `Game` for its style."""
    is_parallel = isinstance(env, (TupleAgents, *pettingzoo_types()[:1]))
    return ParallelGame(env) if is_parallel else TurnByTurnGame(env)


def holder_of(env: Any, name: str) -> Any:
    """Return the outermost wrapper that has this attribute itself, or else the env inside."""
    if isinstance(env, TupleAgents):
        return attribute_holder(env.env, name)
    while name not in vars(env) and not hasattr(type(env), name):
        inner = vars(env).get("env", vars(env).get("aec_env"))
        if not isinstance(inner, pettingzoo_types()):
            break
        env = inner
    return env


def identity_field(agents: Sequence[Agent]) -> Field:
    """Return the observation field that tells a policy which agent it plays."""
    field = Field(IDENTITY, (IDENTITY,), "discrete", (), "int64", (len(agents),), (0,))
    return replace(field, origin="agent", agents=tuple(map(str, agents)))


def describe_view(
    env: Any, agents: Sequence[Agent], identity: bool, read_as: Mapping[str, Reading], capacity: int
) -> tuple[tuple[Field, ...], dict[str, str]]:
    """Return the fields that these agents of one space can be given, and those unsupported."""
    space = env.observation_space(agents[0])
    roots = {field.key.partition(".")[0] for field in describe_observations(space)[0]}
    state_key = "global_state" if "state" in roots else "state"
    of_state = {key: how for key, how in read_as.items() if key.partition(".")[0] == state_key}
    of_observation = {key: how for key, how in read_as.items() if key not in of_state}
    fields, unsupported = describe_observations(space, of_observation, capacity)
    if identity:
        if IDENTITY in roots:
            raise InputError(f"the observation has {IDENTITY} already; drop env.agents.identity")
        fields += (identity_field(agents),)
    if (state_space := _state_space(env)) is not None:
        state_fields, _ = describe_observations(
            spaces.Dict({state_key: state_space}), of_state, capacity
        )
        fields += tuple(replace(field, origin="state") for field in state_fields)
    return fields, unsupported


def _state_space(env: Any) -> spaces.Space[Any] | None:
    """Return the space of the global state, for an env that has been reset.

    Many have `state()` and declare no space for it.
    """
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
        """Read the game's global state, if the layout wants it."""
        if not self._state:
            return {}
        holder = {self._state[0].path[0]: game.env.state()}
        return {field.key: field.read(holder) for field in self._state}

    def read(self, turn: Turn) -> Arrays:
        """Read an agent's turn, all but the global state. Raises `UnfitValue`."""
        needs_action = not turn.is_last or (not turn.terminated and self._has_moves(turn))
        arrays: dict[str, Any] = self._own.read_observation(
            turn.observation, turn.info, None, needs_action
        )
        for field in self._identities:
            arrays[field.key] = field.identify(turn.agent)
        if self.layout.keeps_original:
            arrays[ORIGINAL] = replace(arrays[ORIGINAL], agent=turn.agent)
        return arrays

    def read_if_fit(self, turn: Turn) -> Arrays:
        """Read the turn of an agent that has terminated, or return nothing if it is unfit."""
        try:
            return self.read(turn)
        except UnfitValue:
            return {}

    def action(self, values: np.ndarray, agent: Agent) -> Any:
        """Turn a row of values into this agent's action."""
        return self.layout.actions.unpack(values)

    def rewards(self, turn: Turn) -> list[float]:
        """Read a turn's reward columns."""
        reward, size = turn.reward, self.layout.reward_size
        if size > 1 and np.ndim(reward) == 0 and reward == 0:  # how PettingZoo clears any reward
            reward = np.zeros(size)
        return self.layout.read_rewards(reward, turn.info)

    def blank(self) -> Arrays:
        """Return an observation that a network can take, for the row of an absent agent."""
        arrays: dict[str, Any] = {ORIGINAL: None} if self.layout.keeps_original else {}
        for field in self.layout.fields:
            first = np.reshape(field.starts, field.shape) if field.starts else 0
            arrays[field.key] = np.full(field.shape, first, field.dtype)
        if self.layout.mask_source is not None:
            arrays[MASK] = np.ones(self.layout.actions.mask_size, bool)
        return arrays

    def _has_moves(self, turn: Turn) -> bool:
        """Return whether the game still names legal actions, for a time limit to bootstrap."""
        holder = turn.info if self.layout.mask_source == "info" else turn.observation
        if self.layout.mask_source is None or holder.get(MASK) is None:
            return False
        return self.layout.actions.has_legal_action(self.layout.actions.read_mask(holder[MASK]))


class Side(NamedTuple):
    """The agents of one team, and their actions."""

    agents: tuple[Agent, ...]
    actions: Actions | None = None
    mask_source: MaskSource | None = None
    """These two are known once the game has been described."""


class TeamsView(View):
    """Gives each agent the joined row that has its own team's keys filled in."""

    def __init__(self, layout: Layout, teams: Mapping[str, Side]) -> None:
        super().__init__(layout)
        self._blank, self._views = self.blank(), dict[str, View]()
        self._of_agent: dict[Agent, tuple[np.ndarray, Place]] = {}
        for index, (name, (agents, actions, mask_source)) in enumerate(teams.items()):
            assert actions is not None
            fields = own_fields(name, layout.fields)
            self._views[name] = View(
                replace(layout, fields=fields, actions=actions, mask_source=mask_source)
            )
            place = Place.of(name, layout.actions, mask_source is not None)
            self._of_agent |= dict.fromkeys(agents, (np.array(index), place))

    def read_state(self, game: Game) -> Arrays:
        states = {team: view.read_state(game) for team, view in self._views.items()}
        return {joined_key(team, key): x for team, own in states.items() for key, x in own.items()}

    def read(self, turn: Turn) -> Arrays:
        index, place = self._of_agent[turn.agent]
        own = self._views[place.team].read(turn)
        row = self._blank | {TEAM: index} if TEAM in self._blank else dict(self._blank)
        if ORIGINAL in own:
            row[ORIGINAL] = own.pop(ORIGINAL)
        if place.flags:
            row[MASK] = row[MASK].copy()
            row[MASK][place.flags] = own.pop(MASK)
        return row | {joined_key(place.team, key): array for key, array in own.items()}

    def action(self, values: np.ndarray, agent: Agent) -> Any:
        place = self._of_agent[agent][1]
        return self._views[place.team].layout.actions.unpack(values[place.columns])
