"""Games for evaluation, with the policy in all its seats or against fixed opponents."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from rl_lightning.envs.adapter import Layout
from rl_lightning.envs.multi_agent.games import Agent, as_game
from rl_lightning.envs.multi_agent.outcomes import report_game, return_against
from rl_lightning.envs.multi_agent.seating import Seating
from rl_lightning.envs.multi_agent.table import Table, play_on
from rl_lightning.envs.multi_agent.views import View
from rl_lightning.envs.observations import stack
from rl_lightning.envs.sources.base import SEED_LIMIT, Episode, Player


class GameArena:
    """An episode is a game. Its seed picks the policy's seat, and then the opponent, in turn."""

    def __init__(
        self,
        make: Callable[[], Any],
        layout: Layout,
        seating: Seating,
        copies: int,
        info_metrics: Sequence[str],
    ) -> None:
        self._make, self._layout, self._seating = make, layout, seating
        self._copies, self._info_metrics = copies, info_metrics
        self._tables: list[Table] = []

    def play(
        self,
        player: Player,
        seeds: Sequence[int],
        cap: int,
        on_frame: Callable[[Any], None] | None,
    ) -> Iterator[Episode]:
        while len(self._tables) < min(len(seeds), self._copies):
            game, name = as_game(self._make()), f"evaluation env {len(self._tables)}"
            self._tables.append(Table(game, View(self._layout), name))
            if len(self._tables) == 1:
                self._fixed = self._seating.fixed_players(game.env)
                self._opponents = self._seating.opponent_players(game.env)
        for first in range(0, len(seeds), self._copies):
            games = dict(zip(self._tables, seeds[first : first + self._copies], strict=False))
            yield from self._play_together(player, games, cap, on_frame)

    def _opponent_of(self, seed: int) -> int:
        return seed // len(self._seating.learners) % len(self._opponents)

    def _seat(self, table: Table, seed: int) -> None:
        seats, players = list(self._seating.learners), self._fixed
        if self._opponents:
            others, seats = seats, [seats.pop(seed % len(seats))]
            players = players | dict.fromkeys(others, self._opponents[self._opponent_of(seed)])
        table.rng = np.random.default_rng([seed, 2])
        table.start(seats, players, seed)

    def _play_together(
        self,
        player: Player,
        games: dict[Table, int],
        cap: int,
        on_frame: Callable[[Any], None] | None,
    ) -> list[Episode]:
        def draw() -> None:
            if on_frame is not None:
                on_frame(self._tables[0].game.env.render())

        self._tables[0].before_step = draw
        width = 1 if self._opponents else len(self._seating.learners)
        player.begin([(s * width + n) % SEED_LIMIT for s in games.values() for n in range(width)])
        for table, seed in games.items():
            self._seat(table, seed)
        places = [(table, seat) for table in games for seat in table.seats]
        row_of, moves_made = {place: row for row, place in enumerate(places)}, Counter[Any]()
        play_on({table: {} for table in games})
        while due := [
            (table, seat)
            for table in games
            if all(moves_made[table, seat] < cap for seat in table.due_seats)
            for seat in table.due_seats
        ]:
            observations = stack([table.observations[seat] for table, seat in due])
            values = player.act(observations, [row_of[place] for place in due])
            moves: dict[Table, dict[Agent, Any]] = {}
            for (table, seat), row in zip(due, values, strict=True):
                moves.setdefault(table, {})[seat] = self._layout.actions.unpack(row)
            moves_made.update(due)
            play_on(moves)
            # An agent that comes back starts a new episode, as it does in training.
            if left := [row_of[t, seat] for t, seat in due if _has_left(t, seat)]:
                player.forget(left)
        draw()  # the position that decided the game
        return [
            self._episode(table, seed, max(moves_made[table, seat] for seat in table.seats))
            for table, seed in games.items()
        ]

    def _episode(self, table: Table, seed: int, length: int) -> Episode:
        rivals = [agent for agent in self._seating.learners if agent not in table.seats]
        report = report_game(table, table.seats, rivals, self._info_metrics)
        returns = [each for agent, each in table.game.returns.items() if agent in table.seats]
        total = float(np.mean(returns)) if returns else 0.0
        if len(self._opponents) > 1:
            report[return_against(self._seating, self._opponent_of(seed))] = total
        return Episode(total, length, table.is_over, report)

    def close(self) -> None:
        while self._tables:
            self._tables.pop().game.env.close()


def _has_left(table: Table, seat: Agent) -> bool:
    last = table.transitions.get(seat)
    return last is not None and (last.terminated or last.truncated)
