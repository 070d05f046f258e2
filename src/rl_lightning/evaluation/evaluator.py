"""Scoring a policy on the environment itself, never on its compiled version."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

import gymnasium
import numpy as np
import torch

from rl_lightning.core.randomness import globals_preserved, seed_globals
from rl_lightning.envs.config import EnvConfig
from rl_lightning.envs.episode_metrics import SUCCESS_KEY, by_name
from rl_lightning.envs.make import missing_dependency
from rl_lightning.envs.source import SEED_LIMIT
from rl_lightning.evaluation.config import EvaluationConfig
from rl_lightning.experience.sources import describe_source
from rl_lightning.networks.distributions import to_noise
from rl_lightning.networks.policy import Policy, to_tensors
from rl_lightning.spaces.fields import Arrays

_CAP_WITHOUT_TIME_LIMIT = 10_000
_MOST_COPIES = 16


@dataclass(frozen=True)
class Score:
    returns: np.ndarray
    lengths: np.ndarray
    capped: int
    """How many episodes were cut at `cap` steps before the environment ended them."""
    cap: int
    reported: Sequence[dict[str, float]] = field(default_factory=tuple)
    """What the environment reported at each episode's end, by the metric's name."""
    has_success: bool = False
    """Whether the environment is known to report `is_success`, even if no episode here did."""

    @property
    def mean_return(self) -> float:
        return float(self.returns.mean())

    @property
    def std_return(self) -> float:
        return float(self.returns.std())

    @property
    def metrics(self) -> dict[str, float]:
        """Everything that is logged under `eval/`."""
        reported = by_name(self.reported, self.has_success)
        return {
            "mean_return": self.mean_return,
            "std_return": self.std_return,
            "mean_length": float(self.lengths.mean()),
        } | {name: float(np.mean(values)) for name, values in reported.items()}

    @staticmethod
    def joined(scores: Sequence["Score"]) -> "Score":
        return Score(
            returns=np.concatenate([score.returns for score in scores]),
            lengths=np.concatenate([score.lengths for score in scores]),
            capped=sum(score.capped for score in scores),
            cap=scores[0].cap,
            reported=[episode for score in scores for episode in score.reported],
            has_success=any(score.has_success for score in scores),
        )


class PolicyPlayer:
    """A policy in several episodes at once, each with its own memory and noise."""

    def __init__(self, policy: Policy[Any], deterministic: bool) -> None:
        self.policy, self._deterministic = policy, deterministic

    def begin(self, seeds: Sequence[int]) -> None:
        seed_globals(seeds[0])
        self._memory = self.policy.blank_memory(len(seeds))
        # The generator's stream is not the one that the environment derives from the same seed.
        self._generators = [np.random.default_rng([seed, 1]) for seed in seeds]

    def act(self, observations: Arrays, rows: Sequence[int]) -> np.ndarray:
        policy, rows = self.policy, list(rows)
        memory = None if self._memory is None else self._memory[self._index(rows)]
        raw, memory = policy(to_tensors(observations, policy.device), memory, self._noise(rows))
        if self._memory is not None:
            self._memory[self._index(rows)] = memory
        return policy.actions.values(raw.numpy(force=True))

    def forget(self, rows: Sequence[int]) -> None:
        if self._memory is not None:
            self._memory.index_fill_(0, self._index(rows), 0.0)

    def _index(self, rows: Sequence[int]) -> torch.Tensor:
        return torch.tensor(rows, dtype=torch.int64, device=self.policy.device)

    def _noise(self, rows: list[int]) -> torch.Tensor | None:
        if self._deterministic:
            return None
        actions, generators = self.policy.actions, self._generators
        uniform = np.stack([generators[row].random(actions.noise_size, np.float32) for row in rows])
        return to_noise(torch.from_numpy(uniform), actions).to(self.policy.device)


class Evaluator:
    """Plays one episode for each seed, so that short episodes are not favoured.

    It leaves the global generators as it found them. Unless `env.max_open` is set, it keeps its
    environments between calls.
    """

    def __init__(
        self,
        policy: Policy[Any],
        env: EnvConfig,
        config: EvaluationConfig,
        render_mode: str | None = None,
        copies: int | None = None,
    ) -> None:
        """`copies` is the most that it may open at once; by default `env.max_open`."""
        with globals_preserved():
            info = describe_source(env, config.env_kwargs)
        assert info.source is not None
        info.check_fits(policy.fields, policy.actions, "the policy", exactly=False)
        self.cap = config.max_episode_steps or info.max_episode_steps or _CAP_WITHOUT_TIME_LIMIT
        self.reports_success = SUCCESS_KEY in info.info_keys
        self._player = PolicyPlayer(policy, config.deterministic)
        self._keeps_open = env.max_open is None
        self.copies = min(copies or env.max_open or _MOST_COPIES, _MOST_COPIES)
        layout = info.layout(policy.fields, policy.actions)
        self._arena = info.source.arena(layout, self.copies, render_mode)

    def run(
        self,
        seeds: Sequence[int],
        on_frame: Callable[[Any], None] | None = None,
        on_episode: Callable[[float, int], None] | None = None,
        cap: int | None = None,
    ) -> Score:
        episodes, cap = [], cap or self.cap
        seeds = [int(seed) % SEED_LIMIT for seed in seeds]
        with globals_preserved(), torch.no_grad(), self._player.policy.acting():
            seed_globals(seeds[0] if seeds else 0)  # a constructor may draw from them too
            try:
                for episode in self._arena.play(self._player, seeds, cap, on_frame):
                    episodes.append(episode)
                    if on_episode is not None:
                        on_episode(episode.total, episode.length)
            finally:
                if not self._keeps_open:
                    self.close()
        return Score(
            returns=np.array([episode.total for episode in episodes]),
            lengths=np.array([episode.length for episode in episodes]),
            capped=sum(not episode.ended for episode in episodes),
            cap=cap,
            reported=[episode.report for episode in episodes],
            has_success=self.reports_success,
        )

    def close(self) -> None:
        self._arena.close()


def score_policy(
    policy: Policy[Any],
    env: EnvConfig,
    config: EvaluationConfig,
    *,
    seed: int = 0,
    render_mode: str | None = None,
    on_frame: Callable[[Any], None] | None = None,
    on_episode: Callable[[float, int], None] | None = None,
) -> Score:
    """Play `config.episodes` episodes, seeded `seed`, `seed + 1` and so on.

    `on_frame` gets what `env.render()` returns before each step, and `on_episode` each episode's
    return and length.
    """
    with closing(Evaluator(policy, env, config, render_mode)) as evaluator:
        try:
            return evaluator.run(range(seed, seed + config.episodes), on_frame, on_episode)
        except gymnasium.error.DependencyNotInstalled as error:
            raise missing_dependency(error) from None
