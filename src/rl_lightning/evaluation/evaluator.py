"""Scoring a policy on Gymnasium's own environment."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import gymnasium
import numpy as np
import torch

from rl_lightning.core.randomness import globals_preserved, seed_globals
from rl_lightning.envs.adapter import EnvAdapter, Layout
from rl_lightning.envs.config import EnvConfig
from rl_lightning.envs.info import inspect_env
from rl_lightning.envs.make import env_maker, missing_dependency
from rl_lightning.envs.observations import Arrays, stack
from rl_lightning.evaluation.config import EvaluationConfig
from rl_lightning.networks.distributions import to_noise
from rl_lightning.networks.policy import Policy, to_tensors

_CAP_WITHOUT_TIME_LIMIT = 10_000
_MOST_ENVS = 16


@dataclass(frozen=True)
class Score:
    returns: np.ndarray
    lengths: np.ndarray
    capped: int
    """How many episodes were cut at `cap` steps before the environment ended them."""
    cap: int

    @property
    def mean_return(self) -> float:
        return float(self.returns.mean())

    @property
    def std_return(self) -> float:
        return float(self.returns.std())


@dataclass
class _Episode:
    env: EnvAdapter
    observation: Arrays
    rng: np.random.Generator
    total: float = 0.0
    length: int = 0
    ended: bool = False


class Evaluator:
    """Plays one episode for each seed, so that short episodes are not favoured.

    It keeps its environments between calls, and leaves the global generators as it found them.
    """

    def __init__(
        self,
        policy: Policy[Any],
        env: EnvConfig,
        config: EvaluationConfig,
        render_mode: str | None = None,
    ) -> None:
        self._policy, self._config = policy, config
        with globals_preserved():
            info = inspect_env(env, **config.env_kwargs)
        info.check_fits(policy.fields, policy.actions, "the policy")
        self.cap = config.max_episode_steps or info.max_episode_steps or _CAP_WITHOUT_TIME_LIMIT
        self._layout = Layout(policy.fields, policy.actions, info.mask_source, info.reward_size)
        rendering = {"render_mode": render_mode} if render_mode else {}
        self._make = env_maker(env, **config.env_kwargs | rendering)
        self._at_once = 1 if render_mode else _MOST_ENVS
        self._envs: list[EnvAdapter] = []

    def run(
        self,
        seeds: Sequence[int],
        on_frame: Callable[[Any], None] | None = None,
        on_episode: Callable[[float, int], None] | None = None,
    ) -> Score:
        episodes: list[_Episode] = []
        with globals_preserved(), torch.no_grad(), self._policy.acting():
            for first in range(0, len(seeds), self._at_once):
                for episode in self._play(seeds[first : first + self._at_once], on_frame):
                    episodes.append(episode)
                    if on_episode is not None:
                        on_episode(episode.total, episode.length)
        return Score(
            returns=np.array([episode.total for episode in episodes]),
            lengths=np.array([episode.length for episode in episodes]),
            capped=sum(not episode.ended for episode in episodes),
            cap=self.cap,
        )

    def _play(self, seeds: Sequence[int], on_frame: Callable[[Any], None] | None) -> list[_Episode]:
        seed_globals(seeds[0] % 2**32)
        while len(self._envs) < len(seeds):
            name = f"evaluation env {len(self._envs)}"
            self._envs.append(EnvAdapter(self._make(), self._layout, name))
        # The generator's stream is not the one that the environment derives from the same seed.
        episodes = [
            _Episode(env, env.reset(seed), np.random.default_rng([seed, 1]))
            for env, seed in zip(self._envs, seeds, strict=False)
        ]
        policy, running = self._policy, episodes
        memory = policy.blank_memory(len(running))
        for _ in range(self.cap):
            if on_frame is not None:
                on_frame(running[0].env.env.render())
            observations = stack([episode.observation for episode in running])
            raw, memory = policy(
                to_tensors(observations, policy.device), memory, self._noise(running)
            )
            actions = policy.actions.values(raw.numpy(force=True))
            for episode, action in zip(running, actions, strict=True):
                episode.observation, rewards, terminated, truncated = episode.env.step(action)
                episode.total += sum(rewards)
                episode.length += 1
                episode.ended = terminated or truncated
            continuing = [index for index, episode in enumerate(running) if not episode.ended]
            if not continuing:
                break
            running = [running[index] for index in continuing]
            memory = None if memory is None else memory[continuing]
        return episodes

    def _noise(self, episodes: list[_Episode]) -> torch.Tensor | None:
        if self._config.deterministic:
            return None
        actions = self._policy.actions
        uniform = np.stack([each.rng.random(actions.noise_size, np.float32) for each in episodes])
        return to_noise(torch.from_numpy(uniform), actions).to(self._policy.device)

    def close(self) -> None:
        while self._envs:
            self._envs.pop().env.close()


def evaluate(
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
