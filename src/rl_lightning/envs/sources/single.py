"""A single Gymnasium environment, of which there can be copies."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import gymnasium

from rl_lightning.envs.adapter import EnvAdapter, Layout
from rl_lightning.envs.episode_metrics import read_report
from rl_lightning.envs.info import EnvInfo, describe_env
from rl_lightning.envs.make import EnvMaker, wrapped
from rl_lightning.envs.observations import stack
from rl_lightning.envs.sources.base import Episode, Player, Source
from rl_lightning.envs.subprocess import with_workers
from rl_lightning.envs.vector import EnvBatch, LocalEnvs


class SingleSource(Source):
    @staticmethod
    def accepts(made: Any) -> bool:
        return isinstance(made, gymnasium.Env)

    def wrap(self, made: Any) -> gymnasium.Env:
        return wrapped(made, self.config.wrappers, gymnasium.Wrapper)

    def describe(self, copy: Any) -> EnvInfo:
        return describe_env(copy, self.config)

    def open(self, info: EnvInfo, layout: Layout, rank: int = 0, policy: Any = None) -> EnvBatch:
        config, count = self.config, self.config.num_envs
        if info.compiled is not None:
            from rl_lightning.envs.compiled.compiled_envs import CompiledEnvs

            return CompiledEnvs(info.compiled, info.fields[0], count, info.max_episode_steps)
        make = functools.partial(LocalEnvs, self.maker(), layout, info_metrics=config.info_metrics)
        return with_workers(make, layout, range(rank * count, (rank + 1) * count), config.workers)

    def arena(self, layout: Layout, copies: int, render_mode: str | None = None) -> "SingleArena":
        make = self.maker(render_mode=render_mode) if render_mode else self.maker()
        return SingleArena(make, layout, 1 if render_mode else copies, self.config.info_metrics)

    def copies(self, info: EnvInfo) -> int:
        return 0 if info.compiled else self.config.num_envs

    def describe_path(self, info: EnvInfo) -> str:
        return "compiled" if info.compiled else super().describe_path(info)


class SingleArena:
    """Each episode has a copy to itself, so that it depends on its seed alone."""

    def __init__(
        self, make: EnvMaker, layout: Layout, copies: int, info_metrics: Sequence[str]
    ) -> None:
        self._make, self._layout, self._copies = make, layout, copies
        self._info_metrics = info_metrics
        self._envs: list[EnvAdapter] = []

    def play(
        self,
        player: Player,
        seeds: Sequence[int],
        cap: int,
        on_frame: Callable[[Any], None] | None,
    ) -> Iterator[Episode]:
        while len(self._envs) < min(len(seeds), self._copies):
            name = f"evaluation env {len(self._envs)}"
            self._envs.append(EnvAdapter(self._make(), self._layout, name))
        for first in range(0, len(seeds), self._copies):
            yield from self._play_together(
                player, seeds[first : first + self._copies], cap, on_frame
            )

    def _play_together(
        self,
        player: Player,
        seeds: Sequence[int],
        cap: int,
        on_frame: Callable[[Any], None] | None,
    ) -> list[Episode]:
        player.begin(seeds)
        envs, episodes = self._envs, [Episode() for _ in seeds]
        observations = [env.reset(seed) for env, seed in zip(envs, seeds, strict=False)]
        running = list(range(len(seeds)))
        for _ in range(cap):
            if on_frame is not None:
                on_frame(envs[0].env.render())
            actions = player.act(stack([observations[row] for row in running]), running)
            for row, action in zip(running, actions, strict=True):
                observations[row], rewards, terminated, truncated = envs[row].step(action)
                episodes[row].total += sum(rewards)
                episodes[row].length += 1
                episodes[row].ended = terminated or truncated
            if not (running := [row for row in running if not episodes[row].ended]):
                break
        for env, episode in zip(envs, episodes, strict=False):
            episode.report = read_report(env.info, self._info_metrics)
        return episodes

    def close(self) -> None:
        while self._envs:
            self._envs.pop().env.close()
