"""What a few episodes of simple players tell about an environment."""

import math
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np

from rl_lightning.actors import Actor, Noise, RandomActor
from rl_lightning.envs.config import EnvConfig
from rl_lightning.envs.env_batch import EpisodeBatch
from rl_lightning.envs.episode_metrics import SUCCESS_RATE
from rl_lightning.envs.single.source import SingleSource
from rl_lightning.evaluation.config import EvaluationConfig
from rl_lightning.evaluation.constant import ConstantActor, best_constant, doing_nothing
from rl_lightning.evaluation.evaluator import Evaluator
from rl_lightning.evaluation.playing import Move, Observer
from rl_lightning.evaluation.score import RETURN, Score
from rl_lightning.spaces.fields import Arrays
from rl_lightning.spaces.values import Array

_SHARE_OF_BUDGET, _MOST_STEPS = 0.03, 60_000
_FIRST_SEED = 2**30 - 2**21
_MOST_EPISODES = 200
_PLAYED_AT_ONCE = 16
_NOISE_STDS = (0.3, 0.1, 0.03, 0.01, 0.003, 0.001)
_RUINOUS, _BEARABLE = 10, 0.25  # losses, as multiples of the stake
_HEAVY_TAIL, _MOSTLY_OUTSIDE, _LEAST_REWARDS = 100, 0.3, 20
_SLOW_SECONDS = 0.005
_WORSE = 3  # median deviations of a reward
_SHARE_TO_SEE_AN_END, _LEAST_TO_SEE_AN_END = 0.1, 100


@dataclass(frozen=True)
class Probe:
    """What simple players found out about an env. Only `typical_reward` has the rewards' unit."""

    steps: int
    """That it took."""
    length: int
    """The time limit, or the longest episode seen, or if none ended where evaluation cuts them."""
    is_slow: bool
    """Whether a step costs more than an update."""
    constant: Sequence[float] = ()
    """The best fixed action, as raw entries."""
    is_sparse: bool = False
    """Whether every episode of that action returned the same as doing nothing."""
    safe_spread: float | None = None
    """If random play is ruinous, the most noise that the fixed action bears."""
    is_mostly_outside: bool = False
    """Whether the seed decides most of each reward, whatever is done."""
    typical_reward: float | None = None
    """If a few rewards dwarf the rest, the size of the rest."""
    seconds: float = 0.0
    """That the quickest step took."""
    cost_of_lasting: float | None = None
    """If it pays to fail early, as every step costs: the most that one usually does."""
    pays_to_last: bool = False
    """Whether random play soon fails, while a fixed action is paid for most steps that it lasts."""


class _Jittered(ConstantActor):
    takes_tensors = False

    def __init__(self, constant: ConstantActor, std: float) -> None:
        super().__init__(constant.actions, constant.raw)
        is_continuous = np.arange(len(self.raw)) >= len(self.actions.sizes)
        self._stds = np.where(is_continuous, std, 0.0)

    def noise(self, generators: Any) -> Any:
        return Noise(np.array([each.normal(size=len(self.raw)) for each in generators]))

    def act(self, observations: Arrays, state: Array, noise: Noise | None) -> tuple[Array, Array]:
        assert noise is not None
        return super().act(observations, state, None)[0] + self._stds * noise.draws, state


class _Steps(Observer[EpisodeBatch]):
    """Every reward, by the seed of its episode, and the quickest step."""

    def __init__(self) -> None:
        self._rewards: dict[int, list[np.ndarray]] = {}
        self.seconds = math.inf

    def on_start(self, envs: EpisodeBatch, seeds: Sequence[int], observations: Arrays) -> None:
        self._current = self._rewards[seeds[0]] = []

    def on_move(self, envs: EpisodeBatch, move: Move) -> None:
        valid = cast(np.ndarray, move.step.valid)
        self._current.append(np.where(valid, move.step.rewards.sum(1), np.nan))
        self.seconds = min(self.seconds, move.seconds / len(move.values))

    @property
    def last_rewards(self) -> np.ndarray:
        """Of each episode, if they are played a row each."""
        return np.concatenate([*map(_last_of_each, self._rewards.values())])

    @property
    def rewards(self) -> np.ndarray:
        every = np.concatenate([step for steps in self._rewards.values() for step in steps])
        return every[~np.isnan(every)]


def _last_of_each(steps: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate([row[~np.isnan(row)][-1:] for row in np.stack(steps, axis=1)])


def _ends_early(random: Score, length: int) -> bool:
    """Return whether most episodes end before the time limit, and not with a reported success."""
    if random.has_success or SUCCESS_RATE in random.metrics:
        return False
    return bool(np.median(random.lengths) < length and random.capped <= len(random.lengths) / 2)


def _cost_of_lasting(random: Score, steps: _Steps, length: int) -> float | None:
    """Return the most that a step usually costs, if it pays to fail early.

    A goal ends episodes too, but chance seldom finds it, or the steps near it are cheap.
    """
    rewards = steps.rewards
    if not (_ends_early(random, length) and rewards.max() <= 0):
        return None
    usual = np.median(rewards)
    is_a_failure = np.median(steps.last_rewards) < usual - np.median(abs(rewards - usual)) * _WORSE
    pays = random.returns.max() > usual * length
    return -float(np.quantile(rewards, 0.1)) if is_a_failure and pays else None


def _safe_std(
    constant: Score, idle: Score, random: Score, jittered: Callable[[float], Score]
) -> float | None:
    """Return the largest noise that the fixed action bears, or None if random play is harmless.

    A loss is measured against what is at stake: the return, its deviation and its gain.
    """
    best = constant.mean_return
    stake = max(abs(best), best - idle.mean_return, constant.returns.std())
    if not best - random.mean_return > _RUINOUS * stake > 0:
        return None
    safe = (std for std in _NOISE_STDS if best - jittered(std).mean_return < _BEARABLE * stake)
    return next(safe, _NOISE_STDS[-1])


def _typical_reward(rewards: np.ndarray) -> float | None:
    sizes = np.abs(rewards[rewards != 0])
    typical = float(np.quantile(sizes, 0.9)) if len(sizes) else math.inf
    return typical if sizes.max(initial=0) > _HEAVY_TAIL * typical else None


def probe(
    env: EnvConfig,
    config: EvaluationConfig,
    total_steps: int,
    choose_from: str | None = None,
    seconds: float = math.inf,
) -> Probe:
    """Play a few episodes of simple players. On an env with `max_open`, it only does nothing."""
    budget = int(min(_SHARE_OF_BUDGET * total_steps, _MOST_STEPS))
    config = replace(config, env_kwargs={}, limits={}, episodes=_PLAYED_AT_ONCE)
    with closing(Evaluator(env, config)) as evaluator:
        actions = evaluator.info.choosing_from(choose_from).actions
        limit = evaluator.info.max_episode_steps
        longest = limit or evaluator.cap
        evaluator.cap = min(evaluator.cap, max(budget // 4, 1))
        seeds = range(_FIRST_SEED, _FIRST_SEED + 1)

        def play(actor: Actor, cap: int | None = None) -> tuple[Score, _Steps]:
            return evaluator.run(actor, seeds, [steps := _Steps()], cap=cap), steps

        # With no declared limit, only an episode's end tells its length.
        patience = max(
            _SHARE_TO_SEE_AN_END * total_steps, min(_LEAST_TO_SEE_AN_END, total_steps / 2)
        )
        to_an_end = None if limit else min(max(int(patience), evaluator.cap), longest)
        nothing = ConstantActor(actions, doing_nothing(actions))
        first, steps = play(nothing, to_an_end)
        length = max(int(first.lengths[0]), 1)
        is_slow = steps.seconds > _SLOW_SECONDS
        budget = int(min(budget, _SHARE_OF_BUDGET * seconds / max(steps.seconds, 1e-9)))
        evaluator.cap = min(evaluator.cap, max(budget // 4, 1))
        if env.max_open is not None or first.capped or length > evaluator.cap:
            length = longest if limit or first.capped else length
            return Probe(evaluator.steps, length, is_slow, seconds=steps.seconds)

        constant = best_constant(evaluator, actions, RETURN, budget * 2 // 3)
        seeds = range(
            _FIRST_SEED, _FIRST_SEED + np.clip(budget // (20 * length), 2, _MOST_EPISODES)
        )
        (idle, _), (best, of_best), (random, of_random) = map(
            play, (nothing, constant, RandomActor(actions))
        )
        std = None
        if actions.continuous_size:
            std = _safe_std(best, idle, random, lambda x: play(_Jittered(constant, x))[0])
        other, of_other = play(_Jittered(constant, std)) if std else (random, of_random)
        lengths = np.concatenate([each.lengths for each in (idle, best, random, other)])
        length = limit or int(lengths.max())
        for actor, score in ((constant, best), (RandomActor(actions), random)):
            if not limit and score.capped and length <= evaluator.cap:
                longest_seed = score.seeds[int(score.lengths.argmax())]
                seeds = range(longest_seed, longest_seed + 1)
                whole, _ = play(actor, to_an_end)
                length = longest if whole.capped else max(length, int(whole.lengths[0]))
        ours, theirs = of_other.rewards, of_best.rewards
        is_single = isinstance(evaluator.info.source, SingleSource)
        is_paired = is_single and not np.ptp(lengths)
        is_paired = is_paired and bool(np.count_nonzero(ours) >= _LEAST_REWARDS)
        return Probe(
            steps=evaluator.steps,
            length=length,
            is_slow=is_slow,
            constant=constant.raw.tolist(),
            is_sparse=not np.ptp([*idle.returns, *best.returns]),
            safe_spread=std,
            is_mostly_outside=is_paired
            and bool((ours - theirs).var() < _MOSTLY_OUTSIDE * ours.var()),
            typical_reward=_typical_reward(np.r_[ours, theirs]),
            seconds=steps.seconds,
            cost_of_lasting=_cost_of_lasting(random, of_random, length) if is_single else None,
            pays_to_last=_ends_early(random, length) and bool(np.median(theirs) > 0),
        )
