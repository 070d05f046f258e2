"""The one loop that plays episodes. Observers make scores, video, datasets and checks of it."""

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Generic, NamedTuple, TypeVar, cast

import numpy as np

from rl_lightning.actors import Actor, rate_limited
from rl_lightning.core.randomness import global_fingerprint, seed_globals
from rl_lightning.envs.env_batch import EpisodeBatch, EpisodeResult, Playable, Step
from rl_lightning.envs.episode_metrics import ACTION_CHANGE, COST
from rl_lightning.spaces.actions import Actions
from rl_lightning.spaces.fields import Arrays, select

Envs = TypeVar("Envs", bound=Playable, contravariant=True)


class Move(NamedTuple):
    observations: Arrays
    """Of all rows, before the step."""
    values: np.ndarray
    """The actions of the rows that were due."""
    step: Step
    seconds: float
    """That the step took."""


class Observer(Generic[Envs]):
    def on_start(self, envs: Envs, seeds: Sequence[int], observations: Arrays) -> None: ...

    def on_move(self, envs: Envs, move: Move) -> None: ...

    def on_end(self, envs: Envs) -> None: ...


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
    actor = rate_limited(actor)
    # Not the stream that the environment derives from the same seed.
    generators = [shared_noise or np.random.default_rng([s, 1]) for s in envs.row_seeds(seeds)]
    state, moves = actor.initial_state(len(generators)), np.zeros(len(generators), int)
    observations = envs.reset(seeds)
    for observer in observers:
        observer.on_start(envs, seeds, observations)
    while len(rows := envs.due(moves < cap)):
        noise = actor.noise([generators[row] for row in rows.tolist()])
        chosen, state[rows] = actor.act(select(observations, rows), state[rows], noise)
        values, began = actor.values(chosen), time.perf_counter()
        step = envs.step_rows(rows, values)
        move = Move(observations, values, step, time.perf_counter() - began)
        for observer in observers:
            observer.on_move(envs, move)
        observations = step.observations
        moves[rows] += 1
        if actor.memory_size and (ended := step.terminated | step.truncated).any():
            state[ended] = actor.initial_state(int(ended.sum()))
    for observer in observers:
        observer.on_end(envs)


def play_episodes(
    envs: EpisodeBatch,
    actor: Actor,
    seeds: Sequence[int],
    cap: int,
    observers: Sequence[Observer[EpisodeBatch]],
) -> bool:
    """An episode for each seed, all at once. Returns whether a global generator was drawn from."""
    seed_globals(envs.row_seeds(seeds)[0] % 2**32)
    before = global_fingerprint()
    play(envs, actor, seeds, cap, observers)
    return global_fingerprint() != before


class Scores(Observer[EpisodeBatch]):
    """`costs` name the last columns of the rewards. An episode of several rows has their mean."""

    def __init__(
        self, actions: Actions, costs: Sequence[str] = (), has_teams: bool = False
    ) -> None:
        self.episodes: list[EpisodeResult] = []
        self._actions, self._costs = actions, costs
        self._boxes = actions.continuous_size * (not has_teams)  # most of whose columns lie idle

    def on_start(self, envs: EpisodeBatch, seeds: Sequence[int], observations: Arrays) -> None:
        rows = len(envs.row_seeds(seeds))
        self._totals, self._lengths = np.zeros(rows), np.zeros(rows, int)
        self._spent = np.zeros((rows, len(self._costs)))
        self._last, self._changes = np.zeros((2, rows, self._boxes))

    def on_move(self, envs: EpisodeBatch, move: Move) -> None:
        rewards, acted = move.step.rewards, cast(np.ndarray, move.step.valid)
        first_cost = rewards.shape[1] - len(self._costs)
        self._totals += rewards[:, :first_cost].sum(1)
        self._spent += rewards[:, first_cost:]
        if self._last.size:
            values, has_last = move.values[:, len(self._actions.sizes) :], self._lengths[acted] > 0
            self._changes[acted] += np.abs(values - self._last[acted]) * has_last[:, None]
            self._last[acted] = values
        self._lengths += acted

    def on_end(self, envs: EpisodeBatch) -> None:
        by_row = dict(zip((COST + key for key in self._costs), self._spent.T, strict=True))
        if self._last.size:
            by_row[ACTION_CHANGE] = self._changes.mean(1) / np.maximum(self._lengths - 1, 1)
        results = envs.results(self._totals, self._lengths)
        means = {name: x.reshape(len(results), -1).mean(1).tolist() for name, x in by_row.items()}
        for index, result in enumerate(results):
            report = result.report | {name: each[index] for name, each in means.items()}
            self.episodes.append(replace(result, report=report))
