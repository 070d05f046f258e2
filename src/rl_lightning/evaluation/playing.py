"""The one loop that plays episodes. Observers make scores, video, datasets and checks of it."""

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Generic, NamedTuple, TypeVar, cast

import numpy as np

from rl_lightning.actors import Actor
from rl_lightning.core.randomness import global_fingerprint, seed_globals
from rl_lightning.envs.env_batch import EpisodeBatch, EpisodeResult, Playable, Step
from rl_lightning.envs.episode_metrics import ACTION_CHANGE, COST
from rl_lightning.gate import Gate
from rl_lightning.spaces.actions import Actions
from rl_lightning.spaces.fields import Arrays, select
from rl_lightning.spaces.values import as_numbers

Envs = TypeVar("Envs", bound=Playable, contravariant=True)


class Move(NamedTuple):
    """One step of `play`, as an observer sees it."""

    observations: Arrays
    """Of all rows, before the step."""
    values: np.ndarray
    """The actions of the rows that were due."""
    step: Step
    seconds: float
    """That the step took."""
    rows: np.ndarray | slice
    """Those that were due."""


class Observer(Generic[Envs]):
    """Watches `play`, to make a score, a video, a dataset or a check of it."""

    takes_tensors = False
    """Set where it can watch a tensor simulator's steps without their coming to the host."""
    reads_original = False
    """Set where it needs each observation and `info` as the environment gave them."""

    def on_start(self, envs: Envs, seeds: Sequence[int], observations: Arrays) -> None:
        """Take the first observations, just after the reset."""

    def on_move(self, envs: Envs, move: Move) -> None:
        """Take one step."""

    def on_end(self, envs: Envs) -> None:
        """Finish, once no row is left to act."""


def play(
    envs: Envs,
    actor: Actor,
    seeds: Sequence[int],
    cap: int,
    observers: Sequence[Observer[Envs]],
    shared_noise: np.random.Generator | None = None,
) -> None:
    """Reset, and play until no row is due. A row acts at most `cap` times.

    A row's noise follows from its seed alone, unless all rows draw from `shared_noise`.
    """
    count = len(envs.row_seeds(seeds))
    state, moves = actor.initial_state(count), np.zeros(count, int)
    observations = envs.reset(seeds)
    state, gate = envs.own(state), Gate(actor.actions, count, envs.own)
    generators = [shared_noise] * count if shared_noise else envs.generators(seeds)
    for observer in observers:
        observer.on_start(envs, seeds, observations)
    with envs.handing_back(gate):
        while isinstance(rows := envs.due(moves < cap), slice) or len(rows):
            of_rows: Any = generators
            noise = actor.noise(of_rows if isinstance(rows, slice) else [of_rows[x] for x in rows])
            shown = gate.show(select(observations, rows), rows)
            _, values, state[rows] = gate.act(actor, shown, state[rows], noise, rows)
            began = time.perf_counter()
            step = envs.step_rows(rows, values)
            move = Move(observations, values, step, time.perf_counter() - began, rows)
            for observer in observers:
                observer.on_move(envs, move)
            observations = step.observations
            moves[rows] += 1
            if actor.memory_size:
                state = state * envs.goes_on(step)[:, None]
            if not gate.is_open:
                gate.start_episodes(~envs.goes_on(step))
    for observer in observers:
        observer.on_end(envs)
    if envs.is_real_time and len(running := np.arange(count)[envs.due(np.ones(count, bool))]):
        gate.show(select(observations, running), running)  # the cap has cut its episode
        envs.hand_back(gate)


def play_episodes(
    envs: EpisodeBatch,
    actor: Actor,
    seeds: Sequence[int],
    cap: int,
    observers: Sequence[Observer[EpisodeBatch]],
) -> bool:
    """Play an episode for each seed, at once. Returns whether a global generator was drawn from."""
    seed_globals(envs.row_seeds(seeds)[0] % 2**32)
    before = global_fingerprint()
    play(envs, actor, seeds, envs.moves_for(cap), observers)
    return global_fingerprint() != before


class Scores(Observer[EpisodeBatch]):
    """Sums each episode's return, length and costs.

    `costs` name the last columns of the rewards, and an episode of several rows has their mean.
    """

    takes_tensors = True

    def __init__(
        self, actions: Actions, costs: Sequence[str] = (), has_teams: bool = False
    ) -> None:
        self.episodes: list[EpisodeResult] = []
        self._actions, self._costs = actions, costs
        self._boxes = 0 if has_teams else actions.continuous_size  # most of whose columns lie idle

    def on_start(self, envs: EpisodeBatch, seeds: Sequence[int], observations: Arrays) -> None:
        rows = len(envs.row_seeds(seeds))
        self._totals = envs.own(np.zeros(rows))
        self._lengths = envs.own(np.zeros(rows, int))
        self._spent = envs.own(np.zeros((rows, len(self._costs))))
        self._last, self._changes = envs.own(np.zeros((2, rows, self._boxes)))

    def on_move(self, envs: EpisodeBatch, move: Move) -> None:
        rewards = move.step.rewards
        acted = cast(np.ndarray, move.step.valid)
        rows = move.rows
        first_cost = rewards.shape[1] - len(self._costs)
        self._totals += rewards[:, :first_cost].sum(1)
        self._spent += rewards[:, first_cost:]
        if self._boxes:
            values = move.values[:, len(self._actions.sizes) :]
            has_last = (acted & (self._lengths > 0))[rows, None]
            self._changes[rows] += abs(values - self._last[rows]) * has_last
            self._last[rows] = values
        self._lengths += acted

    def on_end(self, envs: EpisodeBatch) -> None:
        totals, lengths, spent, changes = (
            as_numbers(each, "a score")
            for each in (self._totals, self._lengths, self._spent, self._changes)
        )
        by_row = dict(zip((COST + key for key in self._costs), spent.T, strict=True))
        if self._boxes:
            by_row[ACTION_CHANGE] = changes.mean(1) / np.maximum(lengths - 1, 1)
        results = envs.results(totals, lengths)
        means = {name: x.reshape(len(results), -1).mean(1).tolist() for name, x in by_row.items()}
        for index, result in enumerate(results):
            report = result.report | {name: each[index] for name, each in means.items()}
            self.episodes.append(replace(result, report=report))
