"""Scoring a policy on the environment itself, never on its compiled version."""

import functools
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

import gymnasium
import numpy as np
import torch

from rl_lightning.actors import Generators, Noise
from rl_lightning.core.randomness import globals_preserved, seed_globals
from rl_lightning.envs.config import EnvConfig
from rl_lightning.envs.env_batch import EpisodeBatch
from rl_lightning.envs.episode_metrics import SUCCESS_KEY, by_name
from rl_lightning.envs.make import missing_dependency
from rl_lightning.envs.source import SEED_LIMIT, EnvInfo
from rl_lightning.evaluation.config import EvaluationConfig
from rl_lightning.evaluation.playing import Observer, Scores, play_episodes
from rl_lightning.experience.source_choice import describe_source
from rl_lightning.networks.policy import Policy, PolicyActor
from rl_lightning.spaces.description import TO_SCORE, Misfit
from rl_lightning.spaces.fields import Arrays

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


class _InEnvSpaces(PolicyActor):
    """A policy whose spaces were inferred from logs, in the environment's true ones.

    A category beyond those in the logs is read as the nearest one.
    """

    def __init__(self, actor: PolicyActor, info: EnvInfo) -> None:
        super().__init__(actor.policy, sample=actor.samples)
        self.fields = info.select_fields([field.key for field in actor.fields])
        self._actor, self.actions = actor, info.actions

    def noise(self, generators: Generators) -> Noise | None:
        return self._actor.noise(generators)

    def act(self, observations: Arrays, state: Any, noise: Noise | None) -> tuple[Any, Any]:
        own = {field.key: field.nearest(observations[field.key]) for field in self._actor.fields}
        return self._actor.act(observations | own, state, noise)

    def values(self, chosen: np.ndarray) -> np.ndarray:
        own, columns = self._actor.values(chosen), self._actor.actions.columns
        values = np.hstack([own[:, columns[key]] for key in self.actions.columns])
        if choices := len(self.actions.sizes):
            values[:, :choices] = values[:, :choices].round()
        return values.clip(*self.actions.transform[2:])


class Evaluator:
    """Plays one episode for each seed, and leaves the global generators as it found them.

    Unless `env.max_open` is set, it keeps its environments between calls.
    """

    def __init__(
        self,
        actor: PolicyActor,
        env: EnvConfig,
        config: EvaluationConfig,
        render_mode: str | None = None,
        copies: int | None = None,
    ) -> None:
        """`copies` is the most that it may open at once; by default `env.max_open`."""
        with globals_preserved():
            info = describe_source(env, config.env_kwargs)
        assert info.source is not None
        misfits = actor.policy.spaces.check_fit(info.spaces, TO_SCORE, "the policy", env.name)
        if Misfit.INFERRED in misfits:
            actor = _InEnvSpaces(actor, info)
        self._actor, self.cap = actor, config.episode_cap(info.max_episode_steps)
        self.reports_success = SUCCESS_KEY in info.info_keys
        self.copies = (
            1 if render_mode else min(copies or env.max_open or _MOST_COPIES, _MOST_COPIES)
        )
        self._open = functools.partial(
            info.source.open_episodes,
            info.layout_for(actor),
            config.episodes,
            self.copies,
            render_mode,
        )
        self._keeps_open = env.max_open is None
        self._envs: EpisodeBatch | None = None

    def run(
        self,
        seeds: Sequence[int],
        observers: Sequence[Observer[EpisodeBatch]] = (),
        on_episode: Callable[[], object] | None = None,
        cap: int | None = None,
    ) -> Score:
        scores, cap = Scores(on_episode), cap or self.cap
        if seeds := [int(seed) % SEED_LIMIT for seed in seeds]:
            with globals_preserved(), torch.no_grad():
                seed_globals(seeds[0])  # a constructor may draw from them too
                self._envs = self._envs or self._open()
                try:
                    play_episodes(self._envs, self._actor, seeds, cap, [scores, *observers])
                finally:
                    if not self._keeps_open:
                        self.close()
        episodes = scores.episodes
        return Score(
            returns=np.array([episode.total for episode in episodes]),
            lengths=np.array([episode.length for episode in episodes]),
            capped=sum(not episode.ended for episode in episodes),
            cap=cap,
            reported=[episode.report for episode in episodes],
            has_success=self.reports_success,
        )

    def close(self) -> None:
        envs, self._envs = self._envs, None
        if envs is not None:
            envs.close()


def score_policy(
    policy: Policy[Any],
    env: EnvConfig,
    config: EvaluationConfig,
    *,
    seed: int = 0,
    render_mode: str | None = None,
    observers: Sequence[Observer[EpisodeBatch]] = (),
    on_episode: Callable[[], object] | None = None,
) -> Score:
    """Play `config.episodes` episodes, seeded `seed`, `seed + 1` and so on."""
    actor = PolicyActor(policy, sample=not config.deterministic)
    with closing(Evaluator(actor, env, config, render_mode)) as evaluator:
        try:
            return evaluator.run(range(seed, seed + config.episodes), observers, on_episode)
        except gymnasium.error.DependencyNotInstalled as error:
            raise missing_dependency(error) from None
