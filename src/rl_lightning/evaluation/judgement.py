"""The end of a run: its best and last policies, and its baselines, on the same fresh episodes."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from rl_lightning.core.distributed import notify
from rl_lightning.core.output import format_return
from rl_lightning.envs.config import EnvConfig
from rl_lightning.envs.env_batch import EpisodeBatch
from rl_lightning.evaluation.config import DEFAULT_BASELINES, Baseline, EvaluationConfig
from rl_lightning.evaluation.evaluator import Evaluator
from rl_lightning.evaluation.players import actor_of, with_names
from rl_lightning.evaluation.playing import Move, Observer
from rl_lightning.evaluation.score import (
    RETURN,
    Margin,
    Score,
    Verdict,
    describe_interval,
    describe_margin,
    describe_verdict,
    margins_over,
    rank,
    verdict_of,
)
from rl_lightning.networks.policy import Policy
from rl_lightning.spaces.actions import Actions

_SHARE_OF_TRAINING, _SHARE_OF_COMPILED_TRAINING, _LEAST_STEPS = 0.05, 0.015, 10_000
_MOST_EPISODES = 100
_NEAR_A_BOUND = 0.01


@dataclass(frozen=True)
class Judgement:
    metric: str
    last: Score
    best: Score
    """Of the better one here, of the last policy and the one that evaluations had picked."""
    baselines: Mapping[str, Score | None]
    """None for one that could not be played."""
    share_at_bound: float
    """Of the last policy's steps, the most that one entry of its action spent at one bound."""
    opponents: Sequence[str]
    sampled: Score | None = None
    """The last policy's with sampled actions, if training had scored above its greedy ones."""

    @cached_property
    def margins(self) -> dict[str, Margin]:
        played = {name: score for name, score in self.baselines.items() if score is not None}
        return margins_over(self.best, played, self.metric)

    @property
    def verdict(self) -> Verdict | None:
        verdict, is_whole = verdict_of(self.margins), all(self.baselines.values())
        return verdict if is_whole or verdict == "worse" else "unclear"

    def findings(self) -> dict[str, str]:
        """Labelled lines for a person."""
        lines = {}
        if self.verdict == verdict_of(self.margins) and self.margins:
            lines["Verdict"] = describe_verdict(self.margins)
        elif self.baselines:
            lines["Verdict"] = "unclear, as a baseline could not be played"
        against = f" against {' and '.join(self.opponents)}" * bool(self.opponents)
        episodes = f"on {len(self.best.seeds)} fresh episodes{against}"
        lines["Score"] = f"{self.describe(self.best)} {episodes}"
        if self.best.limits:
            lines["Limits"] = "\n".join(self.best.describe_costs())
        if self.margins:
            lines["Baselines"] = "\n".join(itertools.starmap(describe_margin, self.margins.items()))
        return lines

    def describe(self, score: Score) -> str:
        metrics = score.metrics
        names = [name for name in dict.fromkeys([self.metric, RETURN]) if name in metrics]
        return " and ".join(
            f"{format_return(metrics[name])} {'mean return' if name == RETURN else name}"
            f" ({describe_interval(score.interval(name))})"
            for name in names
        )


class _TimeAtBounds(Observer[EpisodeBatch]):
    def __init__(self, actions: Actions) -> None:
        self._boxes = slice(len(actions.sizes), None)
        scale, _, *bounds = actions.transform[:, self._boxes]
        self._bounds, self._near = np.array(bounds), _NEAR_A_BOUND * scale
        self._counts, self._steps = np.zeros(self._bounds.shape), 0

    def on_move(self, envs: EpisodeBatch, move: Move) -> None:
        if self._counts.size:
            distances = np.abs(move.values[:, None, self._boxes] - self._bounds)
            self._counts += (distances < self._near).sum(0)
            self._steps += len(move.values)

    @property
    def share(self) -> float:
        return float(self._counts.max(initial=0) / max(self._steps, 1))


def baselines_of(env: EnvConfig, config: EvaluationConfig) -> dict[str, Baseline]:
    """An env with `max_open` may be a machine, which nothing random should move unasked."""
    default: Any = DEFAULT_BASELINES if env.max_open is None else ()
    return with_names(default if config.baselines is None else config.baselines)


def steps_to_judge(trained_steps: int, *, was_compiled: bool) -> int:
    """Episodes are played in Python, which a compiled environment's training far outruns."""
    share = _SHARE_OF_COMPILED_TRAINING if was_compiled else _SHARE_OF_TRAINING
    return int(max(share * trained_steps, min(trained_steps, _LEAST_STEPS)))


def judge(
    evaluator: Evaluator,
    config: EvaluationConfig,
    last: Policy[Any],
    picked: Policy[Any] | None,
    *,
    first_seed: int,
    steps: int,
    episode_lengths: tuple[float, float],
    training_return: float,
    most_steps: float = math.inf,
) -> Judgement | None:
    """`picked` is the policy with the best evaluation, unless that is the last.

    It plays about `steps`. `episode_lengths` are the policy's, and those of an untrained one.
    To stay within `most_steps`, it leaves out the search for a constant, then episodes and
    `picked`, and at last gives None.
    """
    players, metric = baselines_of(evaluator.env, config), config.metric
    steps_a_seed = np.dot(episode_lengths, (2, len(players)))
    episodes = min(steps // max(steps_a_seed, 1), _MOST_EPISODES)
    is_costly = evaluator.env.max_open is not None
    count = max(config.episodes, 2, 0 if is_costly else int(episodes))
    searched = steps // 3
    if is_tight := count * (steps_a_seed + episode_lengths[0]) + steps > most_steps:
        if 2 * steps_a_seed > most_steps:
            picked, steps_a_seed = None, steps_a_seed - episode_lengths[0]
        count, searched = min(count, int(most_steps // max(steps_a_seed, 1))), 0
        if count < 2:
            return None
    seeds, samples = range(first_seed, first_seed + count), not config.deterministic

    actor = evaluator.actor_for(last, sample=samples)
    bounds = _TimeAtBounds(actor.actions)
    best = of_last = evaluator.run(actor, seeds, [bounds])
    if picked is not None:
        of_picked = evaluator.run(evaluator.actor_for(picked, sample=samples), seeds)
        best = max(of_picked, of_last, key=lambda score: rank(score.metrics, metric))

    def play(name: str, player: Baseline) -> Score | None:
        try:
            return evaluator.run(
                actor_of(player, evaluator, actor.actions, metric, searched), seeds
            )
        except Exception as error:  # an env may fail on actions that no policy of the run took
            notify(f"The baseline {name} could not be played: {type(error).__name__}: {error}")
            return None

    baselines = {name: play(name, player) for name, player in players.items()}
    sampled = None
    if not (samples or is_costly or is_tight) and training_return > of_last.interval()[1]:
        sampled = evaluator.run(evaluator.actor_for(last, sample=True), seeds)
    return Judgement(metric, of_last, best, baselines, bounds.share, evaluator.opponents, sampled)
