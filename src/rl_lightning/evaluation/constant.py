"""The `constant` player: the best fixed action that a short search finds."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from rl_lightning.actors import Actor, Generators, Noise
from rl_lightning.evaluation.evaluator import Evaluator
from rl_lightning.evaluation.score import Score, rank
from rl_lightning.spaces.actions import Actions
from rl_lightning.spaces.fields import MASK, Arrays
from rl_lightning.spaces.values import Array, constant, library_of

_FIRST_SEED = 2**30 - 2**20  # apart from those that anyone is scored on
ROWS_TO_SEARCH, MOST_ROUNDS = 256, 3
"""In a wide simulator."""
_SHORTEST_TRY = 20
_WANTED_TRIES, _MOST_EPISODES_A_TRY = 40, 16
_SHARE_TO_CONFIRM = 0.25
_STEPS = 0.5 ** np.arange(1, 11)


class ConstantActor(Actor):
    """Always takes the same action, or the first legal one where that is illegal."""

    takes_tensors = True

    def __init__(self, actions: Actions, raw: np.ndarray) -> None:
        self.actions = actions
        self.raw = raw
        self.reads_masks = bool(actions.sizes)

    def noise(self, generators: Generators) -> None:
        return None

    def fingerprint(self) -> bytes:
        return (self.raw + 0.0).tobytes()

    def act(self, observations: Arrays, state: Array, noise: Noise | None) -> tuple[Array, Array]:
        raw = library_of(state).tile(
            constant(self.raw, state), (len(state) if self.raw.ndim == 1 else 1, 1)
        )
        masks = self.actions.legal(observations.get(MASK), observations)
        for column, legal in enumerate(() if masks is None else self.actions.by_choice(masks)):
            is_wanted = constant(np.arange(legal.shape[1]), state) == raw[:, column, None]
            raw[:, column] = (legal * (1 + is_wanted)).argmax(1)
        return raw, state


def doing_nothing(actions: Actions) -> np.ndarray:
    """Return the raw action nearest to zero. Beside a controller, that is no correction."""
    if actions.controller is not None:
        return np.zeros(actions.width)
    scale, shift = actions.transform[:2]
    return (actions.at_rest - shift) / np.where(scale == 0, 1, scale)


def _extremes(actions: Actions) -> Iterator[np.ndarray]:
    sizes, boxes = np.array(actions.sizes, int), actions.continuous_size
    for share in (1.0, 0.0, 0.5):  # of the way from the low bounds to the high ones
        yield np.r_[np.round(share * (sizes - 1)), np.full(boxes, 2 * share - 1)]


class _Search:
    """A compass search. Every action is tried on the same episodes, or on their first steps."""

    def __init__(self, evaluator: Evaluator, actions: Actions, metric: str, steps: int) -> None:
        self._evaluator, self._actions, self._metric = evaluator, actions, metric
        self._last_step = evaluator.steps + (1 - _SHARE_TO_CONFIRM) * steps
        self.best = doing_nothing(actions)
        length = max(self._play(self.best, [_FIRST_SEED]).lengths[0], 1)
        episodes = steps // (_WANTED_TRIES * length)
        self._seeds = range(_FIRST_SEED, _FIRST_SEED + np.clip(episodes, 2, _MOST_EPISODES_A_TRY))
        count = int(_SHARE_TO_CONFIRM / 2 * _WANTED_TRIES * min(episodes, _MOST_EPISODES_A_TRY))
        self._fresh_seeds = range(self._seeds.stop, self._seeds.stop + max(count, 1))
        self._cap = None if episodes >= 2 else max(steps // (2 * _WANTED_TRIES), _SHORTEST_TRY)
        self._values: dict[bytes, tuple[float, ...]] = {}
        self._value(self.best)

    def _play(self, raw: np.ndarray, seeds: Sequence[int], cap: int | None = None) -> Score:
        return self._evaluator.run(ConstantActor(self._actions, raw), seeds, cap=cap)

    def _value(self, raw: np.ndarray) -> tuple[float, ...]:
        if (key := (raw + 0.0).tobytes()) not in self._values:
            self._values[key] = self._value_on(raw, self._seeds, self._cap)
        return self._values[key]

    def _value_on(
        self, raw: np.ndarray, seeds: Sequence[int], cap: int | None = None
    ) -> tuple[float, ...]:
        return rank(self._play(raw, seeds, cap).metrics, self._metric)

    def run(self) -> np.ndarray:
        for raw in self._candidates():
            if len(self._values) >= _WANTED_TRIES and self._evaluator.steps >= self._last_step:
                break
            if self._value(raw) > self._value(self.best):
                self.best = raw
        # The best on a few episodes may have been lucky, and on their first steps short-sighted.
        others = [doing_nothing(self._actions), *(_extremes(self._actions) if self._cap else ())]
        finalists = list({(raw + 0.0).tobytes(): raw for raw in (self.best, *others)}.values())
        if len(finalists) == 1:
            return self.best
        return max(finalists, key=lambda raw: self._value_on(raw, self._fresh_seeds))

    def _candidates(self) -> Iterator[np.ndarray]:
        """Yield actions to try, from coarse to fine, each starting from the best so far."""
        sizes = np.array(self._actions.sizes, int)
        width = self._actions.width
        yield from _extremes(self._actions)
        for column, size in enumerate(sizes):
            for choice in np.random.default_rng(0).permutation(size):
                yield np.r_[self.best[:column], choice, self.best[column + 1 :]]
        axes = np.eye(width)[len(sizes) :]
        # Like entries, such as orders, tend to have like values.
        directions = [axes.sum(0), *axes] if len(axes) > 1 else axes
        for step, direction, sign in itertools.product(_STEPS, directions, (1, -1)):
            start = None
            while start is not self.best:
                start = self.best
                moved = start + sign * step * direction
                yield np.where(direction, moved.clip(-1, 1), start)


def _search_side_by_side(
    evaluator: Evaluator, actions: Actions, metric: str, rounds: int
) -> np.ndarray:
    """Search in rounds, each of which tries a batchful of actions nearer to the best so far."""
    rows = min(evaluator.info.rows, ROWS_TO_SEARCH)
    episodes = int(np.clip(rows // 32, 2, 8))
    rng = np.random.default_rng(0)
    sizes, best = np.array(actions.sizes, int), doing_nothing(actions)
    for index, radius in enumerate(0.5 ** np.arange(rounds)):
        tried = (best + radius * rng.uniform(-1, 1, (rows // episodes, actions.width))).clip(-1, 1)
        choices = rng.integers(sizes, size=(len(tried), len(sizes)))
        is_kept = rng.random(choices.shape) > radius
        tried[:, : len(sizes)] = np.where(is_kept, best[: len(sizes)], choices)
        fixed = [best, doing_nothing(actions)] if index else [best, *_extremes(actions)]
        tried[: len(fixed)] = fixed
        first = _FIRST_SEED + index * rows
        actor = ConstantActor(actions, tried.repeat(episodes, 0))
        scores = evaluator.run(actor, range(first, first + len(actor.raw))).split(episodes)
        best = tried[max(range(len(tried)), key=lambda at: rank(scores[at].metrics, metric))]
    return best


def best_constant(evaluator: Evaluator, actions: Actions, metric: str, steps: int) -> ConstantActor:
    """Search for the best fixed action, in about so many steps or calls of a wide simulator."""
    if not steps:
        return ConstantActor(actions, doing_nothing(actions))
    if evaluator.info.is_wide:
        rounds = int(np.clip(steps // evaluator.cap, 1, MOST_ROUNDS))
        return ConstantActor(actions, _search_side_by_side(evaluator, actions, metric, rounds))
    return ConstantActor(actions, _Search(evaluator, actions, metric, steps).run())
