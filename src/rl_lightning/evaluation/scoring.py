"""Scoring a trained policy, from Python or for the `evaluate` command."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from rl_lightning.core.errors import InputError
from rl_lightning.envs.config import EnvConfig
from rl_lightning.envs.episode_metrics import SUCCESS_RATE
from rl_lightning.evaluation import evaluator
from rl_lightning.evaluation.config import EvaluationConfig
from rl_lightning.evaluation.preparation import against, left_open, prepare
from rl_lightning.evaluation.score import Score
from rl_lightning.networks.policy import Policy


@dataclass(frozen=True)
class Evaluation:
    """What `evaluate` returns, and what `evaluate --json` prints."""

    mean_return: float
    std_return: float
    episodes: int
    min_return: float
    max_return: float
    mean_length: float
    capped_episodes: int
    """How many episodes were cut before the environment ended them."""
    deterministic: bool
    seed: int
    env: str
    success_rate: float | None
    """None unless the environment reports `is_success`."""
    metrics: dict[str, float]
    """Everything that training logs under `eval/`, such as the means of `env.info_metrics`."""


def summarize(score: Score, env: EnvConfig, config: EvaluationConfig, seed: int) -> Evaluation:
    metrics = score.metrics
    return Evaluation(
        mean_return=score.mean_return,
        std_return=score.std_return,
        episodes=len(score.returns),
        min_return=float(score.returns.min()),
        max_return=float(score.returns.max()),
        mean_length=float(score.lengths.mean()),
        capped_episodes=score.capped,
        deterministic=config.deterministic,
        seed=seed,
        env=env.name,
        success_rate=metrics.get(SUCCESS_RATE),
        metrics=metrics,
    )


def evaluate(
    policy_or_path: Policy[Any] | str | os.PathLike[str],
    env: Any = None,
    episodes: int | None = None,
    seed: int = 0,
    *,
    deterministic: bool = True,
    env_kwargs: Mapping[str, Any] | None = None,
    max_episode_steps: int | None = None,
    opponent: Any = None,
    trust_code: bool = False,
) -> Evaluation:
    """Score a policy on episodes that are seeded `seed`, `seed + 1` and so on.

    Args:
        policy_or_path: A checkpoint, a policy, or an algorithm.
        env: An id, a factory, an open environment, or the `env` group of settings. By default
            the one that the policy was trained on, whose wrappers also apply to another id.
        episodes: By default as many as in evaluations during training, or else 10.
        seed: Of the first episode.
        deterministic: Take the greedy action instead of sampling.
        env_kwargs: Replace these arguments of the environment.
        max_episode_steps: Cut episodes here.
        opponent: In a game: a checkpoint, `"random"` or a function, or a list of them.
        trust_code: Import any code that the checkpoint names.
    """
    if isinstance(seed, bool) or not hasattr(seed, "__index__") or seed < 0:
        raise InputError(f"seed should be a whole number that is not negative, not {seed!r}")
    policy, played, config = prepare(policy_or_path, env, env_kwargs, trust_code=trust_code)
    config = with_changes(
        config, episodes=episodes, deterministic=deterministic, max_episode_steps=max_episode_steps
    )
    played = against(played, opponent, sample=not deterministic, trust_code=trust_code)
    with left_open(env):
        score = evaluator.evaluate(policy, played, config, seed=seed)
    return summarize(score, played, config, int(seed))


def with_changes(config: EvaluationConfig, **changes: Any) -> EvaluationConfig:
    """None changes nothing."""
    return replace(config, **{key: value for key, value in changes.items() if value is not None})
