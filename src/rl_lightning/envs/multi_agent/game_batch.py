"""Copies of a game as a batch, with a row for each seat that gives samples."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np

from rl_lightning.core.errors import RunError
from rl_lightning.envs.adapter import Layout
from rl_lightning.envs.episode_metrics import Report
from rl_lightning.envs.multi_agent.games import as_game, holder_of
from rl_lightning.envs.multi_agent.outcomes import report_game, score
from rl_lightning.envs.multi_agent.players import Player, PolicyPlayer
from rl_lightning.envs.multi_agent.pool import Pool
from rl_lightning.envs.multi_agent.seating import Seating
from rl_lightning.envs.multi_agent.table import Table, play_on
from rl_lightning.envs.multi_agent.views import View
from rl_lightning.envs.observations import Arrays, stack
from rl_lightning.envs.vector import EnvBatch, Step, called

_MOST_GAMES_WITHOUT_A_TURN = 1000


class GameBatch(EnvBatch):
    """Without a `policy`, the seats that it would play against itself get random moves."""

    def __init__(
        self,
        make: Callable[[], Any],
        layout: Layout,
        seating: Seating,
        indices: Sequence[int],
        info_metrics: Sequence[str] = (),
        policy: Any = None,
    ) -> None:
        self._layout, self._seating, self._info_metrics = layout, seating, info_metrics
        self._tables: list[Table] = []
        self._reports: list[Report] = []
        view = View(layout)
        self._blank = view.blank()
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            for index in indices:
                self._tables.append(Table(as_game(make()), view, f"env {index}"))
            self._fixed = seating.fixed_players(self._tables[0].game.env)
            on_failure.pop_all()
        self._itself: Player = self._tables[0].random_player
        self._pool: Pool | None = None
        if policy is not None:
            self._itself = PolicyPlayer(policy, sample=True)
            self._pool = Pool(seating.self_play, policy) if seating.self_play else None

    def reset(self, seeds: Sequence[int]) -> Arrays:
        own_seeds = seeds[:: self._seating.rows_per_game]
        for table, seed in zip(self._tables, own_seeds, strict=True):
            table.rng = np.random.default_rng([seed, 2])  # not the environment's own stream
        self._start(dict(zip(self._tables, own_seeds, strict=True)))
        return self._observations()

    def _start(self, seeds: dict[Table, int | None]) -> None:
        """Play up to the policy's first turn. A game that is over by then is passed over."""
        for _ in range(_MOST_GAMES_WITHOUT_A_TURN):
            for table, seed in seeds.items():
                self._seat(table, seed)
            play_on({table: {} for table in seeds})
            if not (seeds := {table: None for table in seeds if table.is_over}):
                return
        games = f"{_MOST_GAMES_WITHOUT_A_TURN:,} games"
        raise RunError(f"{next(iter(seeds)).name} played {games} without a turn for the policy")

    def _seat(self, table: Table, seed: int | None) -> None:
        seating, rng = self._seating, table.rng
        if not seating.plays_itself:
            return table.start(seating.learners, self._fixed, seed)
        others = list(seating.learners)
        seat = others.pop(rng.integers(len(others)))
        opponent = self._pool.draw(rng) if self._pool else self._itself
        opening = int(rng.integers(seating.self_play.opening_moves + 1)) if seating.self_play else 0
        table.start([seat], self._fixed | dict.fromkeys(others, opponent), seed, opening)

    def _observations(self) -> Arrays:
        blank = self._blank  # for an agent that has not appeared yet
        return stack([t.observations.get(seat, blank) for t in self._tables for seat in t.seats])

    def step(self, values: np.ndarray) -> Step:
        layout, rows = self._layout, len(values)
        places = [(table, seat) for table in self._tables for seat in table.seats]
        valid = np.array([seat in table.game.due for table, seat in places])
        acting = np.flatnonzero(valid).tolist()
        moves: dict[Table, dict[Any, Any]] = {table: {} for table in self._tables}
        for row in acting:
            table, seat = places[row]
            moves[table][seat] = layout.actions.unpack(values[row])
        play_on(moves)

        rewards = np.zeros((rows, layout.reward_size + len(layout.info_rewards)))
        terminated, truncated, finals = np.zeros(rows, bool), np.zeros(rows, bool), []
        for row in acting:
            table, seat = places[row]
            rewards[row], terminated[row], truncated[row], observation = table.transitions[seat]
            if terminated[row] or truncated[row]:
                finals.append(observation)
        if self._pool is not None:
            self._pool.count_moves(len(acting))
        if over := [table for table in self._tables if table.is_over]:
            self._reports += map(self._finish, over)
            self._start(dict.fromkeys(over))
        return Step(
            self._observations(),
            rewards,
            terminated,
            truncated,
            stack(finals) if finals else None,
            None if len(acting) == rows else valid,
        )

    def _finish(self, table: Table) -> Report:
        learners = self._seating.learners
        rivals = [a for a in learners if a not in table.seats] if self._seating.self_play else []
        report = report_game(table, learners, rivals, self._info_metrics)
        if self._pool is not None:
            self._pool.record(table.players[rivals[0]], score(table, rivals))
            report["elo"] = self._pool.rating
        return report

    def take_reports(self) -> list[Report]:
        reports, self._reports = self._reports, []
        return reports

    def state_dict(self) -> Any:
        return self._pool and self._pool.state_dict()

    def load_state_dict(self, state: Any) -> None:
        if self._pool is not None:
            self._pool.load_state_dict(state)

    def snapshot(self) -> list[Any]:
        raise NotImplementedError("PettingZoo has no way to save a game in progress")

    def restore(self, snapshots: list[Any]) -> None:
        raise NotImplementedError("PettingZoo has no way to save a game in progress")

    def call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        holders = [holder_of(table.game.env, name) for table in self._tables]
        return [called(getattr(holder, name), args, kwargs) for holder in holders]

    def set_attr(self, name: str, values: Sequence[Any]) -> None:
        for table, value in zip(self._tables, values, strict=True):
            setattr(holder_of(table.game.env, name), name, value)

    def close(self) -> None:
        while self._tables:
            self._tables.pop().game.env.close()
