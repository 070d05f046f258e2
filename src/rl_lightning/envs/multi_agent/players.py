"""Players that do not learn: random, a function, or a policy."""

import inspect
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

import rl_lightning
from rl_lightning.core.components import check_call, import_object
from rl_lightning.core.errors import InputError
from rl_lightning.envs.multi_agent.config import PlayerConfig, SelfPlayConfig
from rl_lightning.envs.multi_agent.games import Agent, Turn, View
from rl_lightning.spaces.actions import Actions, describe_actions
from rl_lightning.spaces.fields import describe_observations, stack
from rl_lightning.spaces.layout import Layout, find_mask, raw_mask

if TYPE_CHECKING:
    from rl_lightning.networks.policy import Policy

FIRST_RATING = 1200.0
_POINTS_A_GAME = 2.0  # far below chess's 16, since games here number thousands
_GAMES_IN_A_ROW = 32  # so that games in progress share few opponents, which act in batches


class Request(NamedTuple):
    turn: Turn
    rng: np.random.Generator
    memories: dict[Agent, np.ndarray]
    """For the agents of this game. It is emptied when they finish."""


class Player(Protocol):
    def act(self, requests: Sequence[Request]) -> list[Any]:
        """An action for each, ready for the environment."""


class RandomPlayer:
    """Uniform over the legal actions of any agent of an environment."""

    def __init__(self, env: Any) -> None:
        self._space_of = env.action_space
        self._actions: dict[Agent, Actions] = {}

    def act(self, requests: Sequence[Request]) -> list[Any]:
        return [self._move(turn, rng) for turn, rng, _ in requests]

    def _move(self, turn: Turn, rng: np.random.Generator) -> Any:
        if turn.agent not in self._actions:
            self._actions[turn.agent] = Actions(describe_actions(self._space_of(turn.agent)))
        actions, mask = self._actions[turn.agent], None
        if actions.sizes and (source := find_mask(None, turn.observation, turn.info)):
            mask = actions.read_mask(raw_mask(None, source, turn.observation, turn.info))
        return actions.unpack(actions.random_values(rng, mask)[0])


class FunctionPlayer:
    def __init__(self, function: Callable[..., Any], name: str) -> None:
        if not callable(function):
            raise InputError(f"{name} is no function")
        named = inspect.signature(function).parameters
        self._function = function
        self._extras = [extra for extra in ("agent", "info", "rng") if extra in named]
        check_call(f"{name} as a player", function, None, **dict.fromkeys(self._extras))

    def act(self, requests: Sequence[Request]) -> list[Any]:
        actions = []
        for turn, rng, _ in requests:
            extras = {"agent": turn.agent, "info": turn.info, "rng": rng}
            actions.append(self._function(turn.observation, **{n: extras[n] for n in self._extras}))
        return actions


class PolicyPlayer:
    """Acts for all its games in one batch, with a memory for each agent of each game."""

    def __init__(self, policy: "Policy[Any]", sample: bool) -> None:
        self.policy, self._sample = policy, sample
        self._view: View | None = None

    def act(self, requests: Sequence[Request]) -> list[Any]:
        policy, uniform, memory = self.policy, None, None
        view = self._view = self._view or self._view_for(requests[0].turn)
        arrays = stack([view.read(request.turn) for request in requests])
        if self._sample:
            size = policy.actions.noise_size
            uniform = np.array([request.rng.random(size, np.float32) for request in requests])
        if policy.memory_size:
            blank = np.zeros(policy.memory_size, np.float32)
            memory = np.array([memories.get(turn.agent, blank) for turn, _, memories in requests])
        values, memory = policy.act_on_arrays(arrays, memory, uniform)
        if memory is not None:
            for (turn, _, memories), row in zip(requests, memory, strict=True):
                memories[turn.agent] = row
        return [policy.actions.unpack(row) for row in values]

    def _view_for(self, turn: Turn) -> View:
        policy = self.policy
        source = find_mask(None, turn.observation, turn.info) if policy.masked else None
        return View(Layout(policy.fields, policy.actions, source, 1))


def make_player(config: PlayerConfig, env: Any, agents: Sequence[Agent]) -> Player:
    """For the given agents of an environment."""
    if (function := config.function) is not None:
        named = import_object(function) if isinstance(function, str) else function
        return FunctionPlayer(named, config.name)
    if config.checkpoint is None:
        return RandomPlayer(env)
    # The package's lazy name, so that only a worker with such a player imports torch.
    policy = rl_lightning.load_policy(config.checkpoint, trust_code=config.trust_code)
    for agent in agents:
        _check_fits(policy, env, agent, config.name)
    return PolicyPlayer(policy, config.sample)


def _check_fits(policy: "Policy[Any]", env: Any, agent: Agent, name: str) -> None:
    offered = {field.key: field for field in describe_observations(env.observation_space(agent))[0]}
    for field in policy.fields:
        if field.origin == "agent":
            if str(agent) not in field.agents:
                raise InputError(f"{name} knows the agents {', '.join(field.agents)}, not {agent}")
        elif field.key not in offered or not field.fits(offered[field.key]):
            raise InputError(f"{name} was trained for another observation space than {agent}'s")
    if policy.actions.parts != describe_actions(env.action_space(agent)):
        raise InputError(f"{name} was trained for another action space than {agent}'s")


def expected_score(rating: float, opponent_rating: float) -> float:
    """Elo (1978): 1 for a win, ½ for a draw. A lead of 400 points gives odds of 10 to 1."""
    return 1 / (1 + 10 ** ((opponent_rating - rating) / 400))


class _Member(PolicyPlayer):
    def __init__(self, policy: "Policy[Any]", rating: float) -> None:
        super().__init__(policy, sample=True)
        self.rating = rating


class Pool:
    """A member keeps the rating that the policy had when it joined, as it never changes."""

    def __init__(self, config: SelfPlayConfig, policy: "Policy[Any]") -> None:
        self.rating = FIRST_RATING
        self.members: list[_Member] = []
        self._config, self._policy = config, policy
        self._newest = PolicyPlayer(policy, sample=True)
        self._moves = 0
        """Since the policy last joined."""
        self._queue: list[_Member] = []

    def _join(self) -> None:
        self.members.append(_Member(self._policy.frozen_copy(), self.rating))
        del self.members[: -self._config.window]

    def count_moves(self, moves: int) -> None:
        self._moves += moves
        if self._moves >= self._config.save_every:
            self._moves %= self._config.save_every
            self._join()

    def draw(self, rng: np.random.Generator) -> Player:
        if not self.members:
            self._join()
        if rng.random() < self._config.newest_share:
            return self._newest
        if not self._queue:
            self._queue = [self.members[rng.integers(len(self.members))]] * _GAMES_IN_A_ROW
        return self._queue.pop()

    def record(self, opponent: Player, score: float) -> None:
        """A game against the policy itself says nothing of its strength."""
        if isinstance(opponent, _Member):
            self.rating += _POINTS_A_GAME * (score - expected_score(self.rating, opponent.rating))

    def state_dict(self) -> dict[str, Any]:
        members = [(member.policy.state_dict(), member.rating) for member in self.members]
        return {"rating": self.rating, "moves": self._moves, "members": members}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.rating, self._moves = state["rating"], state["moves"]
        self.members = [
            _Member(self._policy.frozen_copy(weights), rating)
            for weights, rating in state["members"][-self._config.window :]
        ]
