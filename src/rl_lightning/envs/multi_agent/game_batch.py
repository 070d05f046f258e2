"""Copies of a game as a batch with a row for each seat, and the numbers that are logged for it."""

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import PurePath
from typing import Any

import numpy as np

from rl_lightning.actors import LearningActor
from rl_lightning.core.errors import RunError
from rl_lightning.core.output import free_name
from rl_lightning.envs.config import SelfPlayConfig
from rl_lightning.envs.env_batch import EnvBatch, EpisodeBatch, EpisodeResult, Step, called
from rl_lightning.envs.episode_metrics import Report, by_name, read_report, team_return
from rl_lightning.envs.make import open_copies
from rl_lightning.envs.multi_agent.games import Agent, Side, View, as_game, holder_of
from rl_lightning.envs.multi_agent.lineup import Player, Pool, Seating
from rl_lightning.envs.multi_agent.match import Match, Moves, play_on
from rl_lightning.envs.source import SEED_LIMIT
from rl_lightning.spaces.fields import Arrays, stack
from rl_lightning.spaces.layout import Layout

_MOST_AGENTS_LOGGED = 20
_OUTCOMES = {"win_rate": 1.0, "draw_rate": 0.5, "loss_rate": 0.0}
_MOST_GAMES_WITHOUT_A_TURN = 1000


def _legal_name(name: object) -> str:
    return re.sub(r"[^\w-]", "_", str(name))


@functools.cache
def _return_names(agents: tuple[Agent, ...]) -> dict[Agent, str]:
    """Return the metric name of each agent's return.

    A name that is legal as it stands is kept. Others that would be alike get a number.
    """
    names: dict[Agent, str] = {}
    for agent in sorted(agents, key=lambda agent: _legal_name(agent) != str(agent)):
        names[agent] = free_name(f"return/{_legal_name(agent)}", names.values())
    return names


def return_against(seating: Seating, index: int) -> str:
    """Return the name that the return against one opponent is logged as."""
    name = PurePath(seating.opponents[index].name).name.removesuffix(".ckpt")
    return f"return_against/{index}_{_legal_name(name.rpartition('.')[2])}"


def game_metric_names(seating: Seating) -> list[str]:
    """Return every metric that training or evaluation may report for a game."""
    agents = tuple(seating.at_random.actors)
    names = [*_return_names(agents).values()] if len(agents) <= _MOST_AGENTS_LOGGED else []
    names += map(team_return, seating.teams)
    if len(seating.opponents) > 1:
        names += [return_against(seating, index) for index in range(len(seating.opponents))]
    if seating.opponents or seating.self_play:
        names += _OUTCOMES
    if not (seating.opponents and seating.self_play):
        names.append("team_return")
    return [*names, "elo"] if seating.self_play else names


def score(match: Match, rivals: Sequence[Agent]) -> float:
    """Return 1 if the policy's seat beat each rival, ½ for a tie with the best, or 0."""
    returns = match.game.returns
    lead = returns.get(match.seats[0], 0.0) - max(returns.get(agent, 0.0) for agent in rivals)
    return float(np.sign(lead) + 1) / 2


def report_game(
    match: Match,
    team: Sequence[Agent],
    rivals: Sequence[Agent],
    info_metrics: Sequence[str],
    teams: Mapping[str, Side],
) -> Report:
    """Return a finished game's metrics. The policy played `team`, and its opponent `rivals`."""
    returns = match.game.returns
    of_seats = [read_report(info, info_metrics) for info in match.infos.values()]
    report = {name: float(np.mean(values)) for name, values in by_name(of_seats).items()}
    if len(match.game.agents) <= _MOST_AGENTS_LOGGED:
        names = _return_names(tuple(match.game.env.possible_agents))
        report |= {names[a]: each for a, each in returns.items() if a not in rivals}
    for name, (agents, *_) in teams.items():
        if own := [returns[agent] for agent in agents if agent in returns and agent not in rivals]:
            report[team_return(name)] = float(np.mean(own))
    if not rivals:
        return report | {"team_return": sum(returns.get(agent, 0.0) for agent in team)}
    points = score(match, rivals)
    return report | {name: float(points == each) for name, each in _OUTCOMES.items()}


def _open_matches(make: Callable[[], Any], view: View, names: Sequence[str]) -> list[Match]:
    envs = open_copies(make, len(names))
    return [Match(as_game(env), view, name) for env, name in zip(envs, names, strict=True)]


def _observations(places: Sequence[tuple[Match, Agent]], blank: Arrays) -> Arrays:
    """Stack these seats' observations. `blank` is for an agent that has not appeared yet."""
    return stack([match.observations.get(seat, blank) for match, seat in places])


def _play_moves(places: Sequence[tuple[Match, Agent]], values: np.ndarray, view: View) -> None:
    moves: dict[Match, Moves] = {}
    for (match, seat), row in zip(places, values, strict=True):
        moves.setdefault(match, {})[seat] = view.action(row, seat)
    play_on(moves)


def _others(agents: Sequence[Agent], match: Match) -> list[Agent]:
    seats = set(match.seats)
    return [agent for agent in agents if agent not in seats]


def _opening_length(config: SelfPlayConfig, rng: np.random.Generator) -> int:
    has_opening = config.opening_share == 1 or rng.random() < config.opening_share
    return int(rng.integers(config.opening_moves + 1)) if has_opening else 0


class GameBatch(EnvBatch):
    """Copies of a game to train in. Without a `learner`, its other seats get random moves.

    A row's transition cannot wait for the other rows. So once a game has paid an agent after it
    finished, one seat a game gives samples, and the policy plays the rest out within its step.
    """

    def __init__(
        self,
        make: Callable[[], Any],
        layout: Layout,
        seating: Seating,
        indices: Sequence[int],
        info_metrics: Sequence[str] = (),
        learner: LearningActor | None = None,
        is_in_worker: bool = False,
    ) -> None:
        self._is_in_worker, self._pays_late = is_in_worker, False
        self._layout, self._seating, self._info_metrics = layout, seating, info_metrics
        self._reports: list[Report] = []
        self._view = seating.view(layout)
        self._matches = _open_matches(make, self._view, [f"env {index}" for index in indices])
        self._blank = self._view.blank()
        self._itself = seating.at_random
        self._pool: Pool | None = None
        if learner is not None:
            self._itself = Player({agent: learner.playing(agent) for agent in seating.learners})
            if seating.self_play:
                self._pool = Pool(seating.self_play, learner, seating.learners)

    def reset(self, seeds: Sequence[int]) -> Arrays:
        own_seeds = seeds[:: self._seating.rows_per_game]
        for match, seed in zip(self._matches, own_seeds, strict=True):
            match.rng = np.random.default_rng([seed, 2])  # not the environment's own stream
        self._start(dict(zip(self._matches, own_seeds, strict=True)))
        return _observations(self._places(), self._blank)

    def _places(self) -> list[tuple[Match, Agent]]:
        shared = self._seating.learners if self._seating.rows_per_game > 1 else ()
        return [(match, seat) for match in self._matches for seat in shared or match.seats]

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
        if not (seating.plays_itself or self._pays_late):
            return match.start(seating.learners, seating.fixed_by_agent, seed)
        others = list(seating.learners)
        seat = others.pop(rng.integers(len(others)))
        opponent = self._pool.draw(rng) if self._pool else self._itself
        opening = _opening_length(seating.self_play, rng) if seating.self_play else 0
        match.start(
            [seat],
            seating.fixed_by_agent | dict.fromkeys(others, opponent),
            seed,
            [seating.at_random] * opening,
        )

    def step(self, values: np.ndarray) -> Step:
        layout, rows = self._layout, len(values)
        places = self._places()
        valid = np.array([seat in m.game.due and seat not in m.players for m, seat in places])
        acting = np.flatnonzero(valid).tolist()
        _play_moves([places[row] for row in acting], values[valid], self._view)

        rewards = np.zeros((rows, layout.reward_columns))
        terminated = np.zeros(rows, bool)
        truncated = np.zeros(rows, bool)
        finals = []
        for row in acting:
            match, seat = places[row]
            rewards[row], terminated[row], truncated[row], observation = match.transitions.pop(seat)
            if terminated[row] or truncated[row]:
                finals.append(observation)
        if late := {match.paid_too_late for match in self._matches} - {None}:
            if self._is_in_worker:
                agent = late.pop()
                raise RunError(f"{agent} is paid after it has finished, which needs env.workers 0")
            self._pays_late = True
        if self._pool is not None:
            self._pool.count_moves(len(acting))
        if over := [match for match in self._matches if match.is_over]:
            self._reports += map(self._finish, over)
            self._start(dict.fromkeys(over))
        return Step(
            _observations(self._places(), self._blank),
            rewards,
            terminated,
            truncated,
            stack(finals) if finals else None,
            None if len(acting) == rows else valid,
        )

    def _finish(self, match: Match) -> Report:
        learners = self._seating.learners
        rivals = _others(learners, match) if self._seating.self_play else []
        report = report_game(match, learners, rivals, self._info_metrics, self._seating.teams)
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


class GameEpisodes(EpisodeBatch):
    """Games to evaluate in. Against opponents, a game's seed picks the side, then the opponent."""

    def __init__(
        self,
        make: Callable[[], Any],
        layout: Layout,
        seating: Seating,
        size: int,
        info_metrics: Sequence[str],
        render_mode: str | None,
    ) -> None:
        super().__init__(size, render_mode)
        self._layout, self._seating, self._info_metrics = layout, seating, info_metrics
        self._view = seating.view(layout)
        names = [f"evaluation env {index}" for index in range(size)]
        self._matches = _open_matches(make, self._view, names)
        self._matches[0].before_step = self.draw
        self._blank = self._view.blank()
        self._seats = max(map(len, seating.sides)) if seating.opponents else len(seating.learners)

    def row_seeds(self, seeds: Sequence[int]) -> list[int]:
        return [(seed * self._seats + n) % SEED_LIMIT for seed in seeds for n in range(self._seats)]

    def reset(self, seeds: Sequence[int]) -> Arrays:
        self._seeds = dict(zip(self._matches, seeds, strict=False))
        for match, seed in self._seeds.items():
            self._seat(match, seed)
        nobody = [object()] * self._seats  # fills the rows of a smaller side
        self._places = [
            (m, seat) for m in self._seeds for seat in [*m.seats, *nobody][: self._seats]
        ]
        self._row_of = {place: row for row, place in enumerate(self._places)}
        play_on({match: {} for match in self._seeds})
        return _observations(self._places, self._blank)

    def _opponent_of(self, seed: int) -> int:
        return seed // len(self._seating.sides) % len(self._seating.opponents)

    def _seat(self, match: Match, seed: int) -> None:
        seating = self._seating
        seats, players = list(seating.learners), seating.fixed_by_agent
        if seating.opponents:
            seats = list(seating.sides[seed % len(seating.sides)])
            others = [agent for agent in seating.learners if agent not in seats]
            players = players | dict.fromkeys(others, seating.opponents[self._opponent_of(seed)])
        match.rng = np.random.default_rng([seed, 2])
        match.start(seats, players, seed)

    def due(self, allowed: np.ndarray) -> np.ndarray:
        """Return the seats that move next. A game stops once any that is due may not move."""
        games = ([self._row_of[match, seat] for seat in match.due_seats] for match in self._seeds)
        return np.array([row for rows in games if allowed[rows].all() for row in rows], int)

    def step_rows(self, rows: np.ndarray, values: np.ndarray) -> Step:
        _play_moves([self._places[row] for row in rows], values, self._view)
        rewards = np.zeros((len(self._places), self._layout.reward_columns))
        terminated, truncated, acted = np.zeros((3, len(rewards)), bool)
        for row, (match, seat) in enumerate(self._places):
            if (known := match.transitions.pop(seat, None)) is not None:
                rewards[row], terminated[row], truncated[row], _ = known
        acted[rows] = True
        observations = _observations(self._places, self._blank)
        return Step(observations, rewards, terminated, truncated, None, acted)

    def results(self, totals: np.ndarray, lengths: np.ndarray) -> list[EpisodeResult]:
        """Return each game's own returns, as a seat may earn something before its first move."""
        longest = lengths.reshape(-1, self._seats).max(1).tolist()
        return list(map(self._result, self._seeds, self._seeds.values(), longest))

    def _result(self, match: Match, seed: int, length: int) -> EpisodeResult:
        rivals = _others(self._seating.learners, match)
        report = report_game(match, match.seats, rivals, self._info_metrics, self._seating.teams)
        seats = set(match.seats)
        returns = [each for agent, each in match.game.returns.items() if agent in seats]
        total = float(np.mean(returns)) if returns else 0.0
        if len(self._seating.opponents) > 1:
            report[return_against(self._seating, self._opponent_of(seed))] = total
        return EpisodeResult(total, length, match.is_over, report)

    def render(self) -> Any:
        return self._matches[0].game.env.render()

    def take_frames(self, *, is_over: bool = False) -> list[Any]:
        if is_over:
            self.draw()  # the position that decided the game
        return super().take_frames()

    def close(self) -> None:
        while self._matches:
            self._matches.pop().game.env.close()
