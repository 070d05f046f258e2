"""An epoch's end: check that the weights are finite, evaluate when due, and publish the metrics."""

import logging
import math
import time
from collections.abc import Callable
from dataclasses import replace

import torch
from lightning import LightningModule
from lightning.pytorch import Trainer

from rl_lightning.actors import Actor
from rl_lightning.core.distributed import gather, notify
from rl_lightning.core.errors import InputError, RunError
from rl_lightning.core.schedules import crossings
from rl_lightning.core.signals import Halted
from rl_lightning.core.validation import SettingError
from rl_lightning.engine.lightning_internals import callbacks_of
from rl_lightning.engine.monitoring import EpochMetrics, Publisher
from rl_lightning.engine.resume import RankState
from rl_lightning.engine.trainer_setup import averaged_weights
from rl_lightning.envs.config import EnvConfig
from rl_lightning.envs.episode_metrics import EXCESS, SUCCESS_KEY, SUCCESS_RATE
from rl_lightning.envs.source import EnvInfo
from rl_lightning.evaluation.budget import CallBudget, can_afford
from rl_lightning.evaluation.config import EvaluationConfig
from rl_lightning.evaluation.constant import ROWS_TO_SEARCH
from rl_lightning.evaluation.evaluator import Evaluator
from rl_lightning.evaluation.players import actor_of, with_names
from rl_lightning.evaluation.score import Score
from rl_lightning.experience.iterations import Clock
from rl_lightning.networks.policy import Policy

_FIRST_SEED = 2**30  # far from the small seeds that people score with afterwards
_REHEARSED_STEPS = 2
_SHARE_BEFORE_VERDICT = 0.3  # of `evaluation.max_share`
_OF_VALUES = ("value/mean_q", "value/mean_v", "policy/temperature")  # logged in the env's units


def _evaluator_beside(
    training: EnvInfo, env: EnvConfig, config: EvaluationConfig, copies: int | None
) -> Evaluator:
    """Open the evaluator, and explain a failure if it is a simulator's second copy."""
    rows = ROWS_TO_SEARCH if training.is_wide else 0
    source = training.source
    if source is None or source.kept is None:
        return Evaluator(env, config, copies, rows)
    try:
        evaluator = Evaluator(env, config, copies, rows)
    except Exception as error:
        raise source.second_copy_failed(error) from error.__cause__
    assert evaluator.info.source is not None
    source.check_apart(source.kept, evaluator.info.source.kept)
    return evaluator


class TrainingEvaluator:
    """An algorithm's evaluations. Each plays the same seeds, shared among the ranks."""

    def __init__(
        self,
        policy: Policy,
        env: EnvConfig,
        info: EnvInfo,
        config: EvaluationConfig,
        seed: int,
        trainer: Trainer,
    ) -> None:
        env.require("to score the policy on")
        self._metric, self._said_cap, ranks = config.metric, False, trainer.world_size
        first = _FIRST_SEED + seed % 2**29
        share = math.ceil(config.episodes / ranks)
        self._seeds = range(first, first + config.episodes)
        self._rank, self._ranks = trainer.global_rank, ranks
        copies = None
        if env.max_open is not None and info.source is not None:  # else training makes room
            copies = info.source.spare_copies(info, ranks) or env.max_open // ranks
        self.evaluator = _evaluator_beside(info, env, replace(config, episodes=share), copies)
        self.budget = CallBudget(info, self.evaluator, config, ranks) if info.is_wide else None
        self._policy, self._samples = policy, not config.deterministic
        self.evaluator.actor_for(policy, sample=self._samples)  # refuses other spaces
        self._baselines, self.first_fresh_seed = config.baselines, self._seeds.stop
        self.steps_elsewhere = 0
        """That other ranks have played, and this run before it was resumed."""

    @property
    def steps(self) -> int:
        """The env steps that it has played, over all ranks and resumes."""
        return self.evaluator.simulated_steps + self.steps_elsewhere

    def cost(self, episode_length: float) -> float:
        """Return the env steps of one evaluation. All ranks must call this together."""
        plays_one = all(gather(self.evaluator.determinism.holds))
        return episode_length * (1 if plays_one else len(self._seeds))

    def _actor(self) -> Actor:
        """Return an actor with the weights as they are now."""
        return self.evaluator.quickest_actor(self._policy, sample=self._samples)

    def _own_seeds(self, episodes: int) -> range:
        """Consecutive ones, since a batch seeds its envs by counting up from the first."""
        share = math.ceil(episodes / self._ranks)
        return self._seeds[:episodes][self._rank * share :][:share]

    def rehearse(self) -> None:
        """Play a few steps, to meet now whatever would fail at the first evaluation."""
        metric, evaluator = self._metric, self.evaluator
        seeds = (self._own_seeds(len(self._seeds)) or self._seeds)[: evaluator.copies]
        first_steps = evaluator.run(self._actor(), seeds, cap=_REHEARSED_STEPS)
        evaluator.look_for_determinism(seeds)
        for name, player in with_names(self._baselines or ()).items():
            if not isinstance(player, str):
                try:
                    evaluator.run(actor_of(player, evaluator), seeds[:1], cap=_REHEARSED_STEPS)
                except InputError as error:
                    raise SettingError("evaluation.baselines", str(error)) from None
                except Exception as error:
                    error.add_note(f"raised by the baseline {name}")
                    raise
        if metric in first_steps.metrics:
            return
        if metric not in evaluator.run(self._actor(), self._seeds).metrics:
            key = SUCCESS_KEY if metric == SUCCESS_RATE else metric
            problem = f"is {metric}, but no episode ended with {key} in its info"
            raise SettingError("evaluation.metric", problem)

    def score(self, episodes: int | None = None) -> dict[str, float]:
        """Evaluate the policy, and return the metrics. All ranks must call this together."""
        began, before = time.perf_counter(), self.evaluator.simulated_steps
        own = self.evaluator.run(self._actor(), self._own_seeds(episodes or len(self._seeds)))
        score = Score.joined(gather(own))
        played = self.evaluator.simulated_steps - before
        self.steps_elsewhere += sum(gather(played)) - played
        self.evaluator.reports_success |= SUCCESS_RATE in (metrics := score.metrics)
        if score.capped and not self._said_cap:
            self._said_cap = True
            notify(
                f"Evaluation cut episodes at its cap of {score.cap:,} steps; "
                "evaluation.max_episode_steps sets it."
            )
        seconds = max(gather(time.perf_counter() - began))
        return {f"eval/{name}": mean for name, mean in metrics.items()} | {"time/evaluate": seconds}

    def close(self) -> None:
        """Close the evaluation envs."""
        self.evaluator.close()


class Reporter:
    """Ends each epoch: it checks the weights, evaluates when that is due, and logs."""

    def __init__(
        self,
        module: LightningModule,
        state: RankState,
        env: EnvConfig,
        config: EvaluationConfig,
        total_steps: int,
        evaluator: TrainingEvaluator | None,
    ) -> None:
        self._module, self._state, self._config = module, state, config
        self._total_steps, self.evaluations = total_steps, evaluator
        self.metrics = EpochMetrics()
        self.publisher = Publisher(evaluates=evaluator is not None)
        self.reached_target = False
        """Whether an evaluation has reached `evaluation.stop_at`."""
        self._is_due = self._said_budget = False
        self._awaited = _awaited_metrics(env)
        self._lesson_metrics = [each.metric for each in env.lessons.values()]
        self.start(0)

    def start(self, env_steps: int) -> None:
        """Start timing an epoch that begins at this step."""
        self._began, self._steps_before = time.perf_counter(), env_steps

    def finish_epoch(
        self, clock: Clock, measure_more: Callable[[], dict[str, float]], value_unit: float
    ) -> None:
        """Check, evaluate and publish, and stop the Trainer if the run is over."""
        module, state, config, steps = self._module, self._state, self._config, clock.env_steps
        self._record_speed(clock)
        self.metrics.record(measure_more())
        metrics = self.metrics.take_means()
        metrics |= {name: value_unit * metrics[name] for name in _OF_VALUES if name in metrics}
        _check_finite(module, metrics, steps)
        state.is_resumable = True
        state.elapsed += metrics["time/collect"] + metrics["time/update"]
        metrics["time/elapsed"] = state.elapsed
        is_last = steps >= self._total_steps
        self._is_due |= crossings(self._steps_before, steps, config.interval or 1) > 0
        try:
            if self.evaluations:
                metrics |= self._evaluate_if_due(clock, self.evaluations, metrics)
            clock.follow_metrics(metrics)
            self._warn_of_missing(metrics)
        finally:  # a failed evaluation does not cost the epoch its other metrics
            module.trainer.should_stop |= is_last or self.reached_target or clock.is_halted
            self.publisher.publish(module, metrics, steps)
        self.start(steps)

    def _evaluate_if_due(
        self, clock: Clock, evaluations: TrainingEvaluator, metrics: dict[str, float]
    ) -> dict[str, float]:
        if not (episodes := self._episodes_due(clock, evaluations, metrics)):
            return {}
        self._is_due = False
        clock.make_room()
        try:
            with averaged_weights(self._module):
                scores = evaluations.score(episodes)
            self._state.evaluation_costs.append(evaluations.cost(scores["eval/mean_length"]))
        except Halted:
            clock.is_halted = True
            return {}
        if (target := self._config.stop_at) is not None:
            score = scores.get(f"eval/{self._config.metric}", -math.inf)
            self.reached_target = score >= target and scores.get(f"eval/{EXCESS}", 0.0) <= 0
        return scores

    def evaluate_now(self, clock: Clock) -> None:
        """Evaluate and publish outside an epoch. All ranks must call this together."""
        assert self.evaluations is not None
        clock.make_room()
        with averaged_weights(self._module):
            metrics = self.evaluations.score()
        self.publisher.publish(self._module, metrics, clock.env_steps)

    def _episodes_due(
        self, clock: Clock, evaluations: TrainingEvaluator, metrics: dict[str, float]
    ) -> int:
        """Return how many episodes to evaluate now.

        An evaluation waits if it would cut every episode short, or cannot be afforded yet.
        """
        config, cap = self._config, evaluations.evaluator.cap
        is_last = clock.env_steps >= self._total_steps
        if clock.is_halted or not (is_last or (self._is_due and clock.can_make_room(cap))):
            return 0
        length = metrics.get("rollout/episode_length", cap)
        if (budget := evaluations.budget) is not None:
            allowed = budget.allows(evaluations.steps, clock.env_steps, self._total_steps, length)
            if is_last or gather(allowed)[0]:
                return config.episodes
            if not self._said_budget:
                self._said_budget = True
                notify(
                    f"Evaluations wait until they make at most {budget.share:.0%} as many calls of "
                    "the simulator as training; evaluation.max_share sets that.",
                    logging.INFO,
                )
            return 0
        if config.max_share is None:
            if is_last or not self._is_too_costly(clock):
                return config.episodes
            self._is_due = False
            return 0
        most_steps = _SHARE_BEFORE_VERDICT * config.max_share * clock.env_steps
        affordable = int((most_steps - gather(evaluations.steps)[0]) // length)
        return min(max(affordable, 1 if is_last else 0), config.episodes)

    def _is_too_costly(self, clock: Clock) -> bool:
        """Return whether `every: auto` skips this evaluation.

        It never skips the first, nor one that something other than best.ckpt waits for.
        """
        costs, trainer = self._state.evaluation_costs, self._module.trainer
        if self._config.every != "auto" or not costs:
            return False
        watchers = [*callbacks_of(trainer), *trainer.lr_scheduler_configs]
        watched = [*self._lesson_metrics, *(getattr(each, "monitor", "") for each in watchers)]
        if self._config.stop_at is not None or any(str(x).startswith("eval/") for x in watched):
            return False
        is_affordable = can_afford(sum(costs) + costs[-1], clock.env_steps, trainer.global_step)
        return not gather(is_affordable)[0]

    def _record_speed(self, clock: Clock) -> None:
        seconds = time.perf_counter() - self._began
        collecting = clock.seconds
        clock.seconds = 0.0
        self.metrics.record_means(clock.take_metrics())
        self.metrics.record(
            {
                "time/steps_per_second": (clock.env_steps - self._steps_before) / seconds,
                "time/collect": collecting,
                "time/update": seconds - collecting,
            }
        )

    def _warn_of_missing(self, metrics: dict[str, float]) -> None:
        """Warn once of a metric that a setting names, and that should have come by now."""
        for name, key in list(self._awaited.items()):
            family = name.partition("/")[0]
            is_due = any(other.startswith(f"{family}/") for other in metrics)
            is_due |= family not in ("rollout", "eval") and "loss/total" in metrics
            if name in metrics or is_due:
                del self._awaited[name]
                if name not in metrics:
                    notify(f"{key} needs {name}, which has had no value so far.")


def _awaited_metrics(env: EnvConfig) -> dict[str, str]:
    """Return the metrics that settings name, each with the key of its setting."""
    awaited = {f"rollout/{key}": "env.info_metrics" for key in env.info_metrics}
    return awaited | {each.metric: f"env.lessons.{name}" for name, each in env.lessons.items()}


@torch.no_grad()
def _check_finite(module: LightningModule, metrics: dict[str, float], steps: int) -> None:
    """Stop the run if the loss or a weight is not finite, before any callback can save.

    Losses and weights agree across ranks, so all stop together.
    """
    total = torch.stack([weight.sum() for weight in module.parameters()]).sum()
    for name, value in [("loss is", metrics.get("loss/total", 0.0)), ("weights are", float(total))]:
        if not math.isfinite(value):
            raise RunError(
                f"the {name} not finite by step {steps:,}: training diverged; "
                "try a lower learning rate, gradient clipping or smaller rewards"
            )
