"""Games in which other players move by themselves, until it is the policy's turn again."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from rl_lightning.core.errors import RunError
from rl_lightning.envs.make import env_fault, exit_fault
from rl_lightning.envs.multi_agent.games import Agent, Game, Turn, View
from rl_lightning.envs.multi_agent.lineup import Player, Request
from rl_lightning.spaces.fields import Arrays
from rl_lightning.spaces.values import UnfitValue

Moves = dict[Agent, Any]

_LONGEST_WAIT = 100_000  # moves of other players in a row


class Transition(NamedTuple):
    """What follows an agent's move, up to its next turn, with all that it earned meanwhile."""

    rewards: list[float]
    terminated: bool
    truncated: bool
    observation: Arrays


class Match:
    """One game after another, with the policy in some seats and players in the rest."""

    def __init__(self, game: Game, view: View, name: str) -> None:
        self.game, self.name, self._view = game, name, view
        self.rng = np.random.default_rng(0)
        self.before_step: Callable[[], None] | None = None
        self.steps = 0
        self.paid_too_late: Agent | None = None
        """A seat that earned something after its last transition had been taken."""
        self._begin((), {})

    def _begin(self, seats: Sequence[Agent], players: Mapping[Agent, Player]) -> None:
        self.seats, self.players = seats, players
        self.observations: dict[Agent, Arrays] = {}
        """Each seat's latest."""
        self.infos: dict[Agent, Mapping[str, Any]] = {}
        self.transitions: dict[Agent, Transition] = {}
        """The outcome of each seat's last move, once it is known and until it is taken."""
        self._advances: dict[Agent, np.ndarray] = {}
        """What a seat earned before its first move, which that move's transition will hold."""
        self._moved: set[Agent] = set()
        self._hidden_states: dict[Agent, np.ndarray] = {}
        self._game_steps = 0

    def start(
        self,
        seats: Sequence[Agent],
        players: Mapping[Agent, Player],
        seed: int | None = None,
        opening: Sequence[Player] = (),
    ) -> None:
        """Start a game. `opening` has the player of each of the first moves, whoever is due."""
        self._begin(seats, players)
        with self.faults_named():
            self.game.reset(seed)
            for player in opening:
                if due := self.game.due:
                    actions = player.move([self.request(agent) for agent in due])
                    self.game.step(dict(zip(due, actions, strict=True)))
            self._see(list(self.game.due.values()))

    @property
    def is_over(self) -> bool:
        """Whether no agent is left to move."""
        return not self.game.due

    @property
    def due_seats(self) -> list[Agent]:
        """The policy's agents that are due to move."""
        return [agent for agent in self.game.due if agent not in self.players]

    def request(self, agent: Agent) -> Request:
        """Return the request for an agent's move."""
        return Request(self.game.due[agent], self.rng, self._hidden_states)

    def step(self, moves: Moves) -> None:
        """Play a move for every agent that is due."""
        if self.before_step is not None:
            self.before_step()
        self.steps += 1
        self._game_steps += 1
        for agent in self.due_seats:
            self._moved.add(agent)
            self.transitions.pop(agent, None)
        with self.faults_named():
            self._see(self.game.step(moves))
            for agent, reward in self.game.paid_while_absent.items():
                if agent not in self.players:
                    self._credit(agent, reward, is_late=agent in self.observations)
            if self.is_over and self._moved:
                agent = next(iter(self._moved))
                raise UnfitValue(f"no agents, before {agent} was terminated or truncated")

    def _see(self, turns: list[Turn]) -> None:
        state = None
        for turn in turns:
            agent = turn.agent
            if agent in self.players:
                if turn.is_last:
                    self._hidden_states.pop(agent, None)
                continue
            if turn.is_last and agent not in self._moved:
                continue
            if turn.terminated:  # nothing is learned from what follows, and there may be nothing
                observation = self.observations[agent] | self._view.read_if_fit(turn)
            elif turn.observation is None and turn.truncated:
                observation = self.observations[agent]
            else:
                state = self._view.read_state(self.game) if state is None else state
                observation = self._view.read(turn) | state
            self.observations[agent], self.infos[agent] = observation, turn.info
            if agent in self._moved:
                self._moved.remove(agent)
                flags = turn.terminated, turn.truncated
                rewards = self._view.rewards(turn)
                if agent in self._advances:
                    rewards = (self._advances.pop(agent) + rewards).tolist()
                self.transitions[agent] = Transition(rewards, *flags, observation)
            elif np.any(turn.reward):
                self._credit(agent, turn.reward, is_late=False)

    def _credit(self, agent: Agent, reward: object, *, is_late: bool) -> None:
        """Add a reward that follows none of the agent's moves to its last one, or to its first."""
        rewards = np.array(self._view.rewards(Turn(agent, None, reward, False, False, {})))
        if not is_late:
            self._advances[agent] = rewards + self._advances.get(agent, 0.0)
        elif (last := self.transitions.get(agent)) is not None:
            self.transitions[agent] = last._replace(rewards=(rewards + last.rewards).tolist())
        else:
            self.paid_too_late = agent

    @contextmanager
    def faults_named(self) -> Iterator[None]:
        """Name the game and the step in any error that is raised in here."""
        try:
            yield
        except UnfitValue as error:
            raise env_fault(
                self.name, self.game.explained(error.what), self.steps, self._game_steps
            ) from None
        except SystemExit as error:
            raise exit_fault(error, self.name, f"at step {self.steps}") from None
        except Exception as error:
            error.add_note(f"raised in {self.name}")
            raise


def play_on(moves: Mapping[Match, Moves]) -> None:
    """Make the policy's moves, and the others' until a seat of it is due or the game is over.

    A match without moves only catches up. Each player acts for all its matches in one batch.
    """
    moves = {match: dict(own) for match, own in moves.items() if own or _waits_for_others(match)}
    for _ in range(_LONGEST_WAIT):
        if not moves:
            return
        asked: dict[Player, list[tuple[Match, Agent]]] = {}
        for match in moves:
            for agent in match.game.due:
                if agent in match.players:
                    asked.setdefault(match.players[agent], []).append((match, agent))
        for player, places in asked.items():
            for (match, agent), action in zip(places, _ask(player, places), strict=True):
                moves[match][agent] = action
        for match, all_moves in moves.items():
            match.step(all_moves)
        moves = {match: {} for match in moves if _waits_for_others(match)}
    raise RunError(
        f"{next(iter(moves)).name} went {_LONGEST_WAIT:,} steps without a turn for the policy"
    )


def _waits_for_others(match: Match) -> bool:
    return not (match.is_over or match.due_seats)


def _ask(player: Player, places: list[tuple[Match, Agent]]) -> list[Any]:
    try:
        return player.move([match.request(agent) for match, agent in places])
    except UnfitValue:
        for match, agent in places:  # one at a time, to name the environment
            with match.faults_named():
                player.move([match.request(agent)])
        raise
