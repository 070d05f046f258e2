"""Who plays which agent: the policy, fixed players, or a pool of past policies with ratings."""

import fnmatch
import functools
import itertools
import re
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from rl_lightning.actors import Actor, FunctionActor, LearningActor, RandomActor
from rl_lightning.core.components import import_object
from rl_lightning.core.errors import InputError
from rl_lightning.core.output import free_name
from rl_lightning.core.validation import SettingError, suggestion
from rl_lightning.envs.config import AgentsConfig, PlayerConfig, SelfPlayConfig
from rl_lightning.envs.multi_agent.games import (
    Agent,
    Game,
    Side,
    TeamsView,
    Turn,
    View,
    identity_field,
)
from rl_lightning.envs.source import ActorLoader
from rl_lightning.spaces.actions import Actions, describe_actions
from rl_lightning.spaces.description import TO_PLAY, Spaces
from rl_lightning.spaces.fields import stack
from rl_lightning.spaces.layout import ORIGINAL, Layout, MaskSource, Original, find_mask
from rl_lightning.spaces.observations import describe_observations

FIRST_RATING = 1200.0
_POINTS_A_GAME = 2.0  # far below chess's 16, since games here number thousands
_GAMES_IN_A_ROW = 32  # so that games in progress share few opponents, which act in batches


class Request(NamedTuple):
    """A turn that a player is asked to move in."""

    turn: Turn
    rng: np.random.Generator
    memories: dict[Agent, np.ndarray]
    """For the agents of this game. It is emptied when they finish."""


class Player:
    """An actor for each agent that it plays. It acts for all its games in one batch."""

    def __init__(self, actors: Mapping[Agent, Actor], name: str = "") -> None:
        self.actors, self.name = actors, name
        self._views: dict[tuple[Actor, MaskSource | None], View] = {}

    def move(self, requests: Sequence[Request]) -> list[Any]:
        """Return an action for each request, ready for the environment."""
        alike = itertools.groupby(requests, self._actor_and_mask)
        return [action for how, some in alike for action in self._move(*how, list(some))]

    def _actor_and_mask(self, request: Request) -> tuple[Actor, MaskSource | None]:
        turn, actor = request.turn, self.actors[request.turn.agent]
        return actor, find_mask(None, turn.observation, turn.info) if actor.reads_masks else None

    def _move(self, actor: Actor, mask: MaskSource | None, requests: list[Request]) -> list[Any]:
        turns, generators, memories = zip(*requests, strict=True)
        state = actor.initial_state(len(turns))
        places = list(zip(turns, memories, strict=True)) if actor.memory_size else []
        for row, (turn, memory) in enumerate(places):
            state[row] = memory.get(turn.agent, state[row])
        observations = stack([self._read(actor, mask, turn) for turn in turns])
        chosen, state = actor.act(observations, state, actor.noise(generators))
        for row, (turn, memory) in enumerate(places):
            memory[turn.agent] = state[row]
        return actor.env_actions(chosen)

    def _read(self, actor: Actor, mask: MaskSource | None, turn: Turn) -> dict[str, Any]:
        if actor.reads_original:
            return {ORIGINAL: Original(turn.observation, turn.info, turn.agent)}
        if (actor, mask) not in self._views:
            self._views[actor, mask] = View(Layout(actor.fields, actor.actions, mask, 1))
        return self._views[actor, mask].read(turn)


def make_player(
    config: PlayerConfig, env: Any, agents: Sequence[Agent], load_actor: ActorLoader
) -> Player:
    """Build the player that a config names, for these agents."""
    actor: Actor
    if (function := config.function) is not None:
        named = import_object(function) if isinstance(function, str) else function
        actor = FunctionActor(named, name=config.name)
    elif config.checkpoint is not None:
        trained = load_actor(config)
        players = {agent: trained.playing(agent) for agent in agents}
        for agent, each in players.items():
            each.spaces.check_fit(spaces_of_agent(env, agent), TO_PLAY, config.name, agent)
        return Player(players, config.name)
    else:
        at_random = functools.cache(lambda parts: RandomActor(Actions(parts)))
        actors = {agent: at_random(describe_actions(env.action_space(agent))) for agent in agents}
        return Player(actors, config.name)
    return Player(dict.fromkeys(agents, actor), config.name)


def spaces_of_agent(env: Any, agent: Agent) -> Spaces:
    """Return an agent's spaces. A game may bring masks at any turn, so it counts as masked."""
    fields, _ = describe_observations(env.observation_space(agent))
    identity = identity_field([agent])
    return Spaces((identity, *fields), describe_actions(env.action_space(agent)), masked=True)


def expected_score(rating: float, opponent_rating: float) -> float:
    """Return Elo's (1978) expected score. A lead of 400 points gives odds of 10 to 1."""
    return 1 / (1 + 10 ** ((opponent_rating - rating) / 400))


class _Member(Player):
    def __init__(self, actor: LearningActor, agents: Sequence[Agent], rating: float) -> None:
        super().__init__(dict.fromkeys(agents, actor))
        self.actor, self.rating = actor, rating


class Pool:
    """Past copies of the policy for self-play, each with the rating that it had when it joined."""

    def __init__(
        self, config: SelfPlayConfig, learner: LearningActor, agents: Sequence[Agent]
    ) -> None:
        self.rating = FIRST_RATING
        self.members: list[_Member] = []
        self._config, self._learner, self._agents = config, learner, agents
        self._newest = Player(dict.fromkeys(agents, learner))
        self._moves = 0
        """Since the policy last joined."""
        self._queue: list[_Member] = []

    def _join(self) -> None:
        self.members.append(_Member(self._learner.frozen_copy(), self._agents, self.rating))
        del self.members[: -self._config.window]

    def count_moves(self, moves: int) -> None:
        """Count the policy's moves, and add a copy of it to the pool when that is due."""
        self._moves += moves
        if self._moves >= self._config.save_every:
            self._moves %= self._config.save_every
            self._join()

    def draw(self, rng: np.random.Generator) -> Player:
        """Draw the opponent for a game."""
        if not self.members:
            self._join()
        if rng.random() < self._config.newest_share:
            return self._newest
        if not self._queue:
            self._queue = [self.members[rng.integers(len(self.members))]] * _GAMES_IN_A_ROW
        return self._queue.pop()

    def record(self, opponent: Player, score: float) -> None:
        """Update the policy's rating. A game against itself says nothing of its strength."""
        if isinstance(opponent, _Member):
            self.rating += _POINTS_A_GAME * (score - expected_score(self.rating, opponent.rating))

    def state_dict(self) -> dict[str, Any]:
        """Return the members and the ratings, for a checkpoint."""
        members = [(member.actor.state_dict(), member.rating) for member in self.members]
        return {"rating": self.rating, "moves": self._moves, "members": members}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` gave."""
        self.rating, self._moves = state["rating"], state["moves"]
        self.members = [
            _Member(self._learner.frozen_copy(weights), self._agents, rating)
            for weights, rating in state["members"][-self._config.window :]
        ]


@dataclass(frozen=True)
class Seating:
    """Who plays which agent of a game, in training and in evaluation."""

    learners: tuple[Agent, ...]
    """The agents that a policy can play."""
    fixed: tuple[Player, ...]
    at_random: Player
    """Of every agent, for opening moves and trials."""
    takes_turns: bool
    self_play: SelfPlayConfig | None
    opponents: tuple[Player, ...]
    """Of evaluation. With none, the policy takes all its seats there."""
    teams: Mapping[str, Side]
    """Empty where one policy plays all the learners."""

    @property
    def sides(self) -> list[tuple[Agent, ...]]:
        """What evaluation plays against its opponents: each team, or else each seat."""
        return [team.agents for team in self.teams.values()] or [(x,) for x in self.learners]

    def view(self, layout: Layout) -> View:
        """Return the reader of this layout for the policy's seats."""
        return TeamsView(layout, self.teams) if self.teams else View(layout)

    @property
    def rows_per_game(self) -> int:
        """How many rows a game has in a batch. Rows move at once, so a game of turns has one."""
        return 1 if self.takes_turns or self.self_play else len(self.learners)

    @property
    def plays_itself(self) -> bool:
        """Whether copies of the policy take seats that give no samples."""
        return self.rows_per_game < len(self.learners)

    @functools.cached_property
    def fixed_by_agent(self) -> dict[Agent, Player]:
        """The fixed player of each agent that has one."""
        return {agent: player for player in self.fixed for agent in player.actors}


def seat_agents(game: Game, config: AgentsConfig, load_actor: ActorLoader) -> Seating:
    """Share a game's agents out between the policy, its teams and the fixed players."""

    def player_of(key: str, player: PlayerConfig, agents: Sequence[Agent]) -> Player:
        try:
            return make_player(player, game.env, agents, load_actor)
        except InputError as error:
            raise SettingError(f"env.agents.{key}", str(error)) from None

    free, fixed = list(game.env.possible_agents), []
    for pattern, player in config.fixed.items():
        fixed.append(player_of("fixed", player, _matching("fixed", pattern, free, config.fixed)))
        free = [agent for agent in free if agent not in fixed[-1].actors]
    if not free:
        raise SettingError("env.agents.fixed", "leaves no agent for the policy to play")
    teams = _teams(game.env, free, config.policies)
    if teams and config.self_play:
        raise SettingError(
            "env.agents.self_play",
            f"needs one policy for all seats, but there is one each for {', '.join(teams):.200}",
        )
    for name in ("self_play", "opponents"):
        if getattr(config, name) and len(free) < 2:
            problem = f"needs two agents that the policy can play, but there is only {free[0]}"
            raise SettingError(f"env.agents.{name}", problem)
    default = (PlayerConfig(),) if config.self_play else ()
    opponents = default if config.opponents is None else config.opponents
    return Seating(
        learners=tuple(free),
        fixed=tuple(fixed),
        at_random=make_player(PlayerConfig(), game.env, game.env.possible_agents, load_actor),
        takes_turns=game.takes_turns,
        self_play=config.self_play,
        opponents=tuple(player_of("opponents", each, free) for each in opponents),
        teams=teams,
    )


def _matching(
    key: str, pattern: str, free: Sequence[Agent], patterns: Container[str]
) -> list[Agent]:
    """Return the free agents that a pattern matches.

    An exact name wins, as a pattern and over other patterns.
    """
    others = (agent for agent in free if str(agent) not in patterns)
    named = [agent for agent in free if str(agent) == pattern]
    if named := named or [agent for agent in others if fnmatch.fnmatchcase(str(agent), pattern)]:
        return named
    problem = f"no agent is left for {pattern}; {suggestion(pattern, map(str, free))}"
    raise SettingError(f"env.agents.{key}", problem)


def _teams(env: Any, free: Sequence[Agent], given: Mapping[str, Sequence[Any]]) -> dict[str, Side]:
    """Return the teams that are given, and one for each kind of spaces among the other agents."""

    def alike(agents: Sequence[Agent]) -> list[list[Agent]]:
        kinds: dict[Any, list[Agent]] = {}
        for agent in agents:
            kind = describe_observations(env.observation_space(agent))[0]
            kinds.setdefault((kind, describe_actions(env.action_space(agent))), []).append(agent)
        return list(kinds.values())

    teams = {}
    patterns = [str(pattern) for each in given.values() for pattern in each]
    for name, own in given.items():
        key = f"policies.{name}"
        named = {agent for pattern in own for agent in _matching(key, str(pattern), free, patterns)}
        agents, *others = alike([agent for agent in free if agent in named])
        if others:
            raise SettingError(
                f"env.agents.{key}", f"the spaces of {others[0][0]} differ from {agents[0]}'s"
            )
        teams[name] = Side(tuple(agents))
        free = [agent for agent in free if agent not in named]
    for agents in alike(free):
        stem = re.sub(r"[^\w-]", "_", re.sub(r"(?<=.)[_-]\d+$", "", str(agents[0])), flags=re.ASCII)
        teams[free_name(stem, teams)] = Side(tuple(agents))
    return dict(sorted(teams.items())) if len(teams) > 1 else {}
