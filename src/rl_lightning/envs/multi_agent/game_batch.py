"""The numbers that are logged for a game."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import PurePath
from typing import Any

import numpy as np

from rl_lightning.core.errors import RunError
from rl_lightning.envs.batch import EnvBatch, Step, called
from rl_lightning.envs.episode_metrics import Report, by_name, read_report
from rl_lightning.envs.multi_agent.games import Agent, View, as_game, holder_of
from rl_lightning.envs.multi_agent.match import Match, play_on
from rl_lightning.envs.multi_agent.players import Player, PolicyPlayer, Pool
from rl_lightning.envs.multi_agent.seating import Seating
from rl_lightning.envs.source import SEED_LIMIT, EpisodeResult
from rl_lightning.spaces.fields import Arrays, stack
from rl_lightning.spaces.layout import Layout

_MOST_AGENTS_LOGGED = 20
_OUTCOMES = {"win_rate": 1.0, "draw_rate": 0.5, "loss_rate": 0.0}
_MOST_GAMES_WITHOUT_A_TURN = 1000


def _legal_name(name: object) -> str:
    return re.sub(r"[^\w-]", "_", str(name))


def _return_of(agent: Agent) -> str:
    return f"return/{_legal_name(agent)}"


def return_against(seating: Seating, index: int) -> str:
    name = PurePath(seating.opponents[index].name).name.removesuffix(".ckpt")
    return f"return_against/{index}_{_legal_name(name.rpartition('.')[2])}"


def game_metric_names(seating: Seating) -> list[str]:
    """All that training or evaluation may report."""
    agents = [*seating.learners, *(agent for _, agents in seating.fixed for agent in agents)]
    names = [*map(_return_of, agents)] if len(agents) <= _MOST_AGENTS_LOGGED else []
    if len(seating.opponents) > 1:
        names += [return_against(seating, index) for index in range(len(seating.opponents))]
    if seating.opponents or seating.self_play:
        names += _OUTCOMES
    if not (seating.opponents and seating.self_play):
        names.append("team_return")
    return [*names, "elo"] if seating.self_play else names


def score(match: Match, rivals: Sequence[Agent]) -> float:
    """1 if the policy's one seat earned more than each rival, ½ if as much as the best, else 0."""
    returns = match.game.returns
    lead = returns.get(match.seats[0], 0.0) - max(returns.get(agent, 0.0) for agent in rivals)
    return float(np.sign(lead) + 1) / 2


def report_game(
    match: Match, team: Sequence[Agent], rivals: Sequence[Agent], info_metrics: Sequence[str]
) -> Report:
    """`team` are the agents that the policy played, and `rivals` those that its opponent did."""
    returns = match.game.returns
    of_seats = [read_report(info, info_metrics) for info in match.infos.values()]
    report = {name: float(np.mean(values)) for name, values in by_name(of_seats).items()}
    if len(match.game.agents) <= _MOST_AGENTS_LOGGED:
        report |= {_return_of(a): each for a, each in returns.items() if a not in rivals}
    if not rivals:
        return report | {"team_return": sum(returns.get(agent, 0.0) for agent in team)}
    points = score(match, rivals)
    return report | {name: float(points == each) for name, each in _OUTCOMES.items()}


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
        self._matches: list[Match] = []
        self._reports: list[Report] = []
        view = View(layout)
        self._blank = view.blank()
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            for index in indices:
                self._matches.append(Match(as_game(make()), view, f"env {index}"))
            self._fixed = seating.fixed_players(self._matches[0].game.env)
            on_failure.pop_all()
        self._itself: Player = self._matches[0].random_player
        self._pool: Pool | None = None
        if policy is not None:
            self._itself = PolicyPlayer(policy, sample=True)
            self._pool = Pool(seating.self_play, policy) if seating.self_play else None

    def reset(self, seeds: Sequence[int]) -> Arrays:
        own_seeds = seeds[:: self._seating.rows_per_game]
        for match, seed in zip(self._matches, own_seeds, strict=True):
            match.rng = np.random.default_rng([seed, 2])  # not the environment's own stream
        self._start(dict(zip(self._matches, own_seeds, strict=True)))
        return self._observations()

    def _start(self, seeds: dict[Match, int | None]) -> None:
        """Play up to the policy's first turn. A game that is over by then is passed over."""
        for _ in range(_MOST_GAMES_WITHOUT_A_TURN):
            for match, seed in seeds.items():
                self._seat(match, seed)
            play_on({match: {} for match in seeds})
            if not (seeds := {match: None for match in seeds if match.is_over}):
                return
        games = f"{_MOST_GAMES_WITHOUT_A_TURN:,} games"
        raise RunError(f"{next(iter(seeds)).name} played {games} without a turn for the policy")

    def _seat(self, match: Match, seed: int | None) -> None:
        seating, rng = self._seating, match.rng
        if not seating.plays_itself:
            return match.start(seating.learners, self._fixed, seed)
        others = list(seating.learners)
        seat = others.pop(rng.integers(len(others)))
        opponent = self._pool.draw(rng) if self._pool else self._itself
        opening = int(rng.integers(seating.self_play.opening_moves + 1)) if seating.self_play else 0
        match.start([seat], self._fixed | dict.fromkeys(others, opponent), seed, opening)

    def _observations(self) -> Arrays:
        blank = self._blank  # for an agent that has not appeared yet
        return stack([t.observations.get(seat, blank) for t in self._matches for seat in t.seats])

    def step(self, values: np.ndarray) -> Step:
        layout, rows = self._layout, len(values)
        places = [(match, seat) for match in self._matches for seat in match.seats]
        valid = np.array([seat in match.game.due for match, seat in places])
        acting = np.flatnonzero(valid).tolist()
        moves: dict[Match, dict[Any, Any]] = {match: {} for match in self._matches}
        for row in acting:
            match, seat = places[row]
            moves[match][seat] = layout.actions.unpack(values[row])
        play_on(moves)

        rewards = np.zeros((rows, layout.reward_size + len(layout.info_rewards)))
        terminated, truncated, finals = np.zeros(rows, bool), np.zeros(rows, bool), []
        for row in acting:
            match, seat = places[row]
            rewards[row], terminated[row], truncated[row], observation = match.transitions[seat]
            if terminated[row] or truncated[row]:
                finals.append(observation)
        if self._pool is not None:
            self._pool.count_moves(len(acting))
        if over := [match for match in self._matches if match.is_over]:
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

    def _finish(self, match: Match) -> Report:
        learners = self._seating.learners
        rivals = [a for a in learners if a not in match.seats] if self._seating.self_play else []
        report = report_game(match, learners, rivals, self._info_metrics)
        if self._pool is not None:
            self._pool.record(match.players[rivals[0]], score(match, rivals))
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
        holders = [holder_of(match.game.env, name) for match in self._matches]
        return [called(getattr(holder, name), args, kwargs) for holder in holders]

    def set_attr(self, name: str, values: Sequence[Any]) -> None:
        for match, value in zip(self._matches, values, strict=True):
            setattr(holder_of(match.game.env, name), name, value)

    def close(self) -> None:
        while self._matches:
            self._matches.pop().game.env.close()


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
        self._matches: list[Match] = []

    def play(
        self,
        player: Any,
        seeds: Sequence[int],
        cap: int,
        on_frame: Callable[[Any], None] | None,
    ) -> Iterator[EpisodeResult]:
        while len(self._matches) < min(len(seeds), self._copies):
            game, name = as_game(self._make()), f"evaluation env {len(self._matches)}"
            self._matches.append(Match(game, View(self._layout), name))
            if len(self._matches) == 1:
                self._fixed = self._seating.fixed_players(game.env)
                self._opponents = self._seating.opponent_players(game.env)
        for first in range(0, len(seeds), self._copies):
            games = dict(zip(self._matches, seeds[first : first + self._copies], strict=False))
            yield from self._play_together(player, games, cap, on_frame)

    def _opponent_of(self, seed: int) -> int:
        return seed // len(self._seating.learners) % len(self._opponents)

    def _seat(self, match: Match, seed: int) -> None:
        seats, players = list(self._seating.learners), self._fixed
        if self._opponents:
            others, seats = seats, [seats.pop(seed % len(seats))]
            players = players | dict.fromkeys(others, self._opponents[self._opponent_of(seed)])
        match.rng = np.random.default_rng([seed, 2])
        match.start(seats, players, seed)

    def _play_together(
        self,
        player: Any,
        games: dict[Match, int],
        cap: int,
        on_frame: Callable[[Any], None] | None,
    ) -> list[EpisodeResult]:
        def draw() -> None:
            if on_frame is not None:
                on_frame(self._matches[0].game.env.render())

        self._matches[0].before_step = draw
        width = 1 if self._opponents else len(self._seating.learners)
        player.begin([(s * width + n) % SEED_LIMIT for s in games.values() for n in range(width)])
        for match, seed in games.items():
            self._seat(match, seed)
        places = [(match, seat) for match in games for seat in match.seats]
        row_of, moves_made = {place: row for row, place in enumerate(places)}, Counter[Any]()
        play_on({match: {} for match in games})
        while due := [
            (match, seat)
            for match in games
            if all(moves_made[match, seat] < cap for seat in match.due_seats)
            for seat in match.due_seats
        ]:
            observations = stack([match.observations[seat] for match, seat in due])
            values = player.act(observations, [row_of[place] for place in due])
            moves: dict[Match, dict[Agent, Any]] = {}
            for (match, seat), row in zip(due, values, strict=True):
                moves.setdefault(match, {})[seat] = self._layout.actions.unpack(row)
            moves_made.update(due)
            play_on(moves)
            # An agent that comes back starts a new episode, as it does in training.
            if left := [row_of[t, seat] for t, seat in due if _has_left(t, seat)]:
                player.forget(left)
        draw()  # the position that decided the game
        return [
            self._episode(match, seed, max(moves_made[match, seat] for seat in match.seats))
            for match, seed in games.items()
        ]

    def _episode(self, match: Match, seed: int, length: int) -> EpisodeResult:
        rivals = [agent for agent in self._seating.learners if agent not in match.seats]
        report = report_game(match, match.seats, rivals, self._info_metrics)
        returns = [each for agent, each in match.game.returns.items() if agent in match.seats]
        total = float(np.mean(returns)) if returns else 0.0
        if len(self._opponents) > 1:
            report[return_against(self._seating, self._opponent_of(seed))] = total
        return EpisodeResult(total, length, match.is_over, report)

    def close(self) -> None:
        while self._matches:
            self._matches.pop().game.env.close()


def _has_left(match: Match, seat: Agent) -> bool:
    last = match.transitions.get(seat)
    return last is not None and (last.terminated or last.truncated)
