"""The end of a run: its best and last policies, and its baselines, on the same fresh episodes."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, cast

import numpy as np

from rl_lightning.core.errors import describe_error
from rl_lightning.core.output import format_return
from rl_lightning.envs.config import EnvConfig
from rl_lightning.envs.env_batch import EpisodeBatch
from rl_lightning.evaluation.config import DEFAULT_BASELINES, Baseline, EvaluationConfig
from rl_lightning.evaluation.constant import MOST_ROUNDS
from rl_lightning.evaluation.evaluator import Evaluator
from rl_lightning.evaluation.players import actor_of, with_names
from rl_lightning.evaluation.playing import Move, Observer
from rl_lightning.evaluation.responses import describe_responses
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
from rl_lightning.spaces.fields import Arrays
from rl_lightning.spaces.values import Array, as_numbers, constant

_SHARE_OF_TRAINING, _SHARE_OF_COMPILED_TRAINING, _LEAST_STEPS = 0.05, 0.015, 10_000
_MOST_EPISODES = 100
_NEAR_A_BOUND = 0.01


@dataclass(frozen=True)
class Judgement:
    """The scores behind a run's verdict: of its best and last policies, and of its baselines."""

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
    failures: Mapping[str, str] = field(default_factory=dict)
    """By name, why a baseline could not be played."""
    has_searched: bool = True
    """Whether `constant` is the best of a search. If not, it only did nothing."""
    has_learned: bool = True

    @cached_property
    def margins(self) -> dict[str, Margin]:
        """How the best policy fared against each baseline that could be played."""
        played = {name: score for name, score in self.baselines.items() if score is not None}
        return margins_over(self.best, played, self.metric)

    @property
    def verdict(self) -> Verdict | None:
        """`better`, `unclear` or `worse`, or None without baselines."""
        verdict = verdict_of(self.margins)
        is_whole = all(self.baselines.values())
        is_in_doubt = not is_whole or (verdict == "better" and not self.has_learned)
        return "unclear" if is_in_doubt and verdict != "worse" else verdict

    def findings(self) -> dict[str, str]:
        """Return the verdict and the scores as labelled lines for a person."""
        lines = {}
        names = {} if self.has_searched else {"constant": "doing nothing"}
        margins = {names.get(name, name): each for name, each in self.margins.items()}
        if not self.has_learned and self.verdict != "worse":
            lines["Verdict"] = f"{self.verdict or 'none'}, as nothing was learned"
        elif self.verdict == verdict_of(margins) and margins:
            lines["Verdict"] = describe_verdict(margins)
        elif self.failures:
            lines["Verdict"] = f"unclear, as {' and '.join(self.failures)} could not be played"
        against = f" against {' and '.join(self.opponents)}" if self.opponents else ""
        episodes = f"on {len(self.best.seeds)} fresh episodes{against}"
        lines["Score"] = f"{self.describe(self.best)} {episodes}"
        if self.best.limits:
            lines["Limits"] = "\n".join(self.best.describe_costs())
        if self.baselines:
            failed = (f"{name} raised {cause}" for name, cause in self.failures.items())
            played = (describe_margin(name, margin) for name, margin in margins.items())
            lines["Baselines"] = "\n".join([*played, *failed])
        if responses := describe_responses(self.responders):
            lines["Response"] = responses
        return lines

    @property
    def rivals(self) -> dict[str, Score]:
        """The baselines that are meant to do the task, unlike `random` and `constant`."""
        played = self.baselines.items()
        return {name: score for name, score in played if score and name not in DEFAULT_BASELINES}

    @property
    def responders(self) -> dict[str, Score]:
        """The players whose step responses are compared: the policy and its rivals."""
        return {"policy": self.best} | self.rivals

    def describe(self, score: Score) -> str:
        """Put a score and its interval into words."""
        metrics = score.metrics
        names = [name for name in dict.fromkeys([self.metric, RETURN]) if name in metrics]
        return " and ".join(
            f"{format_return(metrics[name])} {'mean return' if name == RETURN else name}"
            f" ({describe_interval(score.interval(name))})"
            for name in names
        )


class _TimeAtBounds(Observer[EpisodeBatch]):
    """Of the first `episodes`. Later rows may be other players'."""

    takes_tensors = True

    def __init__(self, actions: Actions, episodes: int) -> None:
        self._boxes = slice(len(actions.sizes), None)
        self._episodes = episodes
        scale, _, *bounds = actions.transform[:, self._boxes]
        self._bounds, self._near = np.array(bounds), _NEAR_A_BOUND * scale
        self._counts: Array = 0
        self._steps: Array = 0

    def on_start(self, envs: EpisodeBatch, seeds: Sequence[int], observations: Arrays) -> None:
        self._own = slice(None if envs.replays_seeds else self._episodes)

    def on_move(self, envs: EpisodeBatch, move: Move) -> None:
        if self._bounds.size:
            values = move.values[self._own]
            acted = cast(Array, move.step.valid)[move.rows][self._own]
            distances = abs(values[:, None, self._boxes] - constant(self._bounds, values))
            is_near = (distances < constant(self._near, values)) & acted[:, None, None]
            self._counts, self._steps = self._counts + is_near.sum(0), self._steps + acted.sum()

    @property
    def share(self) -> float:
        return float(as_numbers(self._counts, "").max() / max(int(self._steps), 1))


def baselines_of(env: EnvConfig, config: EvaluationConfig) -> dict[str, Baseline]:
    """Return the players to beat, by name. A controller always is one, and by default the only one.

    An env with `max_open` may be a machine, which nothing random should move unasked.
    """
    default = DEFAULT_BASELINES if env.max_open is None and env.controller is None else ()
    players = default if config.baselines is None else config.baselines
    adds_controller = env.controller is not None and "controller" not in players
    return with_names(("controller", *players) if adds_controller else players)


def steps_to_judge(trained_steps: int, *, was_compiled: bool) -> int:
    """Return the steps that a verdict may play, which are fewer after a compiled env."""
    share = _SHARE_OF_COMPILED_TRAINING if was_compiled else _SHARE_OF_TRAINING
    return int(max(share * trained_steps, min(trained_steps, _LEAST_STEPS)))


class VerdictPlan(NamedTuple):
    """How much a verdict plays."""

    episodes: int
    """For each player."""
    searched: int
    """For `best_constant`."""
    plays_picked: bool = True
    may_sample: bool = True


def plan_by_steps(
    env: EnvConfig,
    config: EvaluationConfig,
    steps: int,
    episode_lengths: tuple[float, float],
    most_steps: float = math.inf,
) -> VerdictPlan | None:
    """Plan a verdict of about `steps`, given the episode lengths after and before training.

    To stay within `most_steps`, it leaves out the search for a constant, then episodes and the
    picked policy, and at last gives None.
    """
    steps_a_seed = np.dot(episode_lengths, (2, len(baselines_of(env, config))))
    episodes = min(steps // max(steps_a_seed, 1), _MOST_EPISODES)
    is_costly = env.max_open is not None
    count = max(config.episodes, 2, 0 if is_costly else int(episodes))
    if count * (steps_a_seed + episode_lengths[0]) + steps <= most_steps:
        return VerdictPlan(count, steps // 3, may_sample=not is_costly)
    plays_picked = 2 * steps_a_seed <= most_steps
    steps_a_seed -= 0 if plays_picked else episode_lengths[0]
    count = min(count, int(most_steps // max(steps_a_seed, 1)))
    return VerdictPlan(count, 0, plays_picked, may_sample=False) if count >= 2 else None


def plan_by_rounds(evaluator: Evaluator, config: EvaluationConfig, rounds: float) -> VerdictPlan:
    """Plan a verdict on a wide simulator, in which a round is an episode in every env."""
    players = 2 + len(baselines_of(evaluator.env, config))
    count = max(config.episodes, 2, min(evaluator.info.rows // players, _MOST_EPISODES))
    spare = rounds - fewest_rounds(evaluator, config)
    searched = int(np.clip(spare, 0, MOST_ROUNDS)) * evaluator.cap
    return VerdictPlan(count, searched, may_sample=spare >= MOST_ROUNDS + 1)


def fewest_rounds(evaluator: Evaluator, config: EvaluationConfig) -> int:
    """Return the rounds that a verdict takes on a wide simulator, with no search."""
    baselines = baselines_of(evaluator.env, config)
    rows = evaluator.info.rows
    count = max(config.episodes, 2)
    turns = math.ceil((2 + len(baselines)) / max(rows // count, 1))
    return turns * math.ceil(count / rows)


def judge(
    evaluator: Evaluator,
    config: EvaluationConfig,
    last: Policy,
    picked: Policy | None,
    plan: VerdictPlan,
    *,
    first_seed: int,
    training_return: float,
) -> Judgement:
    """Play the last policy, the picked one and the baselines on the same fresh episodes.

    `picked` is the policy with the best evaluation, unless that is the last.
    """
    metric, samples = config.metric, not config.deterministic
    seeds = range(first_seed, first_seed + plan.episodes)
    policies = [last] if picked is None or not plan.plays_picked else [last, picked]
    own = [evaluator.quickest_actor(each, sample=samples) for each in policies]
    actions = own[0].actions
    players = baselines_of(evaluator.env, config)
    bounds = _TimeAtBounds(actions, plan.episodes)

    actors, failures = {}, {}
    for name, player in players.items():
        try:
            actors[name] = actor_of(player, evaluator, actions, metric, plan.searched)
        except Exception as error:  # an env may fail on actions that no policy of the run took
            failures[name] = error
    observers = [bounds] if actions.continuous_size else []
    # Every player plays every seed: no test on fewer can rule out a rare disaster or jackpot.
    results = evaluator.run_each([*own, *actors.values()], seeds, observers, may_fail_from=len(own))
    scores = cast(list[Score], results[: len(own)])
    baselines: dict[str, Score | None] = dict.fromkeys(players)
    for name, result in zip(actors, results[len(own) :], strict=True):
        if isinstance(result, Exception):
            failures[name] = result
        else:
            baselines[name] = result
    of_last = scores[0]
    best = max(reversed(scores), key=lambda score: rank(score.metrics, metric))
    sampled = None
    if plan.may_sample and not samples and training_return > of_last.interval()[1]:
        sampled = evaluator.run(evaluator.quickest_actor(last, sample=True), of_last.seeds)
    return Judgement(
        metric,
        last=of_last,
        best=best,
        baselines=baselines,
        share_at_bound=bounds.share,
        opponents=evaluator.opponents,
        sampled=sampled,
        failures={name: describe_error(error) for name, error in failures.items()},
        has_searched=plan.searched > 0,
    )
