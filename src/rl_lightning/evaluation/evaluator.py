"""Scoring actors on the environment itself, never on its compiled version."""

import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from rl_lightning.actors import Actor, FunctionActor, Generators, Noise, SideBySide
from rl_lightning.core.randomness import globals_preserved, seed_globals
from rl_lightning.core.validation import SettingError, as_plain
from rl_lightning.envs.batched.source import sized_to_play
from rl_lightning.envs.config import EnvConfig
from rl_lightning.envs.env_batch import EpisodeBatch, EpisodeResult
from rl_lightning.envs.make import dependencies_named
from rl_lightning.envs.single.source import SingleSource
from rl_lightning.envs.source import SEED_LIMIT, EnvInfo
from rl_lightning.evaluation.config import EvaluationConfig
from rl_lightning.evaluation.playing import Observer, Scores, play_episodes
from rl_lightning.evaluation.responses import Responses, references_of
from rl_lightning.evaluation.score import Score
from rl_lightning.experience.source_choice import describe_source
from rl_lightning.fast.acting import CompiledActor, why_not_compiled
from rl_lightning.networks.policy import Policy, PolicyActor
from rl_lightning.spaces.controller import ControllerConfig
from rl_lightning.spaces.description import TO_PLAY, TO_SCORE, Misfit
from rl_lightning.spaces.fields import Arrays, Field
from rl_lightning.spaces.layout import Layout
from rl_lightning.spaces.values import Array

_MOST_COPIES, _TURNS = 16, 4
_REPEATS, _REPEATED_STEPS = 9, 2_000


class _InEnvSpaces(PolicyActor):
    """A policy whose spaces were inferred from logs, in the environment's true ones.

    A category beyond those in the logs is read as the nearest one.
    """

    takes_tensors = False

    def __init__(self, actor: PolicyActor, info: EnvInfo) -> None:
        super().__init__(actor.policy, sample=actor.samples)
        self.fields = info.select_fields([field.key for field in actor.fields])
        self._actor, self.actions = actor, info.actions

    def noise(self, generators: Generators) -> Noise | None:
        return self._actor.noise(generators)

    def act(self, observations: Arrays, state: Array, noise: Noise | None) -> tuple[Array, Array]:
        own = {field.key: field.nearest(observations[field.key]) for field in self._actor.fields}
        return self._actor.act(observations | own, state, noise)

    def values(self, chosen: np.ndarray) -> np.ndarray:
        own = self._actor.values(chosen)
        columns = self._actor.actions.columns
        values = np.hstack([own[:, columns[key]] for key in self.actions.columns])
        if choices := len(self.actions.sizes):
            values[:, :choices] = values[:, :choices].round()
        return values.clip(*self.actions.transform[2:])


def _is_same(one: ControllerConfig | None, other: ControllerConfig | None) -> bool:
    """Compare two controllers by their names, as one may have been read from a checkpoint."""
    return one is other or as_plain(one) == as_plain(other)


class _WithItsOwnGate(FunctionActor):
    """A policy that was trained beside another controller than the env's, or beside none."""

    def __init__(self, policy: Policy, info: EnvInfo, *, sample: bool, name: str) -> None:
        own = tuple(field for field in policy.fields if field.origin == "action")
        policy.spaces.check_fit(replace(info.spaces, fields=info.fields + own), TO_PLAY, name)
        super().__init__(lambda seen: policy.act(seen, not sample), info.actions, name=name)
        self._policy = policy

    def initial_state(self, rows: int) -> np.ndarray:
        self._policy.reset()
        return super().initial_state(rows)


class Determinism:
    """The evidence that every seed gives an env the same episode, so that one will do for all.

    An env may hide a source of randomness, so its first episodes have to repeat as well.
    """

    def __init__(self) -> None:
        self.holds = False
        self._episodes: dict[Hashable, EpisodeResult] = {}
        self._repeats: list[int] = []

    def note(self, key: Hashable, episode: EpisodeResult) -> None:
        """Keep an episode, under a key that stands for its actor and how it was played."""
        if key in self._episodes:
            self.holds &= episode == self._episodes[key]
            self._repeats.append(episode.length)
        self._episodes[key] = episode

    def known_episode(self, key: Hashable) -> EpisodeResult | None:
        """Return the episode that playing again would give, if that is certain enough."""
        is_proven = len(self._repeats) >= _REPEATS or sum(self._repeats) >= _REPEATED_STEPS
        return self._episodes.get(key) if self.holds and is_proven else None


class Evaluator:
    """Plays one episode for each seed, and leaves the global generators as it found them.

    Unless `env.max_open` is set, it keeps its environments between calls.
    """

    def __init__(
        self, env: EnvConfig, config: EvaluationConfig, copies: int | None = None, rows: int = 0
    ) -> None:
        """`copies` is the most that it may open at once; by default `env.max_open`.

        A batch that can be given a size gets one for the episodes, or for `rows` if that is more.
        """
        self.env = env
        self._episodes = max(config.episodes, rows)
        self.limits = config.limits
        with globals_preserved():
            self.info = describe_source(sized_to_play(env, self._episodes), config.env_kwargs)
        self._references = references_of(env, config)
        if self._references and not isinstance(self.info.source, SingleSource):
            raise SettingError("evaluation.references", "is for a single Gymnasium env")
        self.cap = config.episode_cap(self.info.max_episode_steps)
        self.reports_success = self.info.reports_success
        self.copies = min(copies or env.max_open or _MOST_COPIES, _MOST_COPIES)
        self.plays_alone = False
        """Whether episodes come one after another, as they must if they share any state."""
        self.steps = 0
        """Of all the episodes that it has played."""
        self.simulated_steps = 0
        """With those that a batch's other envs had to take meanwhile."""
        self.replays_seeds = True
        self.determinism = Determinism()
        self.before_episodes: Callable[[], None] = lambda: None
        self._envs: EpisodeBatch | None = None
        self._use: tuple[object, ...] = ()
        self._fields: set[Field] = set()

    @property
    def opponents(self) -> list[str]:
        """The names of the other players, in a game between rivals."""
        return [] if self.info.source is None else self.info.source.opponents()

    def calls_for(self, length: int) -> int:
        """Return how many calls of the simulator it takes to play episodes of this length."""
        return length if self._envs is None else self._envs.moves_for(length)

    def actor_for(
        self,
        policy: Policy,
        *,
        sample: bool,
        name: str = "the policy",
        kind: type[PolicyActor] = PolicyActor,
    ) -> Actor:
        """Return an actor for a policy, or refuse one whose spaces do not fit the env's."""
        if not _is_same(policy.actions.controller, self.info.actions.controller):
            self.plays_alone = True
            return _WithItsOwnGate(policy, self.info, sample=sample, name=name)
        actor = kind(policy, sample=sample)
        own = tuple(field for field in policy.fields if field.origin == "action")
        offered = replace(self.info.with_bounds_of(policy.spaces), fields=self.info.fields + own)
        misfits = actor.fit_to(offered).check_fit(offered, TO_SCORE, name, self.env.name)
        actor.actions = actor.actions.also_limited_like(self.info.actions)
        return _InEnvSpaces(actor, self.info) if Misfit.INFERRED in misfits else actor

    def quickest_actor(self, policy: Policy, *, sample: bool) -> Actor:
        """Return an actor in numba if that can run the policy, and else one in torch."""
        needs_torch = self.info.stays_on_device or why_not_compiled(policy)
        kind = PolicyActor if needs_torch else CompiledActor
        return self.actor_for(policy, sample=sample, kind=kind)

    def look_for_determinism(self, seeds: Sequence[int]) -> None:
        """Check whether the copies are equal, after one actor has played these seeds in them."""
        envs = self._envs
        self.determinism.holds = (
            envs is not None
            and not self.plays_alone
            and self.env.controller is None
            and not envs.has_used_seeds(seeds)
            and envs.are_in_one_state()
        )

    def run(
        self,
        actor: Actor,
        seeds: Sequence[int],
        observers: Sequence[Observer[EpisodeBatch]] = (),
        *,
        on_episode: Callable[[], object] | None = None,
        cap: int | None = None,
        render_mode: str | None = None,
    ) -> Score:
        """Play one episode for each seed, and return their score."""
        seeds = [int(seed) % SEED_LIMIT for seed in seeds]
        cap = cap or self.cap
        episodes: list[EpisodeResult] = []
        determinism = self.determinism
        fingerprint = actor.fingerprint() if determinism.holds else None
        key = fingerprint, cap, *observers  # a new observer has to see the episode once
        responses = [Responses(self._references, self.env)] if self._references else []
        observers = [*observers, *responses]
        layout = self.info.layout_for(actor)
        layout = replace(
            layout,
            keeps_original=layout.keeps_original or any(x.reads_original for x in observers),
            info_rewards=tuple(self.limits),
            keeps_tensors=self.info.stays_on_device
            and actor.takes_tensors
            and all(each.takes_tensors for each in observers),
        )
        with globals_preserved(), torch.no_grad(), dependencies_named(), ExitStack() as closer:
            closer.callback(self.close)
            while waiting := seeds[len(episodes) :]:
                if known := determinism.known_episode(key):
                    episodes += [known] * len(waiting)
                    break
                self.before_episodes()
                envs = self._opened(layout, render_mode, waiting[0])
                may_repeat = determinism.holds and fingerprint is not None
                together = waiting[: 1 if self.plays_alone or may_repeat else envs.size]
                scores = Scores(actor.actions, layout.info_rewards, bool(self.info.teams))
                drew = play_episodes(envs, actor, together, cap, [scores, *observers])
                played = sum(episode.length for episode in scores.episodes)
                self.steps += played
                self.simulated_steps += envs.simulated_steps or played
                self.replays_seeds = envs.replays_seeds
                if envs.must_play_again():
                    continue
                if drew and envs.has_copies:
                    # Side by side, each episode's draws would depend on how the others were played.
                    self.plays_alone = True
                    if len(together) > 1:
                        continue
                for each in responses:
                    scores.episodes = list(each.added_to(scores.episodes))
                for episode in scores.episodes:
                    episodes.append(episode)
                    if on_episode is not None:
                        on_episode()
                if determinism.holds and (drew or envs.has_used_seeds(together)):
                    determinism.holds = False
                elif may_repeat:
                    determinism.note(key, episodes[-1])
            if self.env.max_open is None:
                closer.pop_all()
        return Score(seeds, episodes, cap, self.reports_success, self.limits)

    def run_each(
        self,
        actors: Sequence[Actor],
        seeds: Sequence[int],
        observers: Sequence[Observer[EpisodeBatch]] = (),
        *,
        may_fail_from: float = math.inf,
        **how: Any,
    ) -> list[Score | Exception]:
        """Score several players fairly. The observers and `how` are for the first.

        A player from the index `may_fail_from` on gets its error in place of a score.
        """
        if self.info.is_wide:
            with suppress(Exception):  # one at a time, they show who is at fault
                return [*self._side_by_side(actors, seeds, observers)]
        # An env may drift from one reset to the next, so players take turns, and in both orders.
        has_copies = isinstance(self.info.source, SingleSource) and len(actors) > 1
        size = math.ceil(len(seeds) / (_TURNS if has_copies else 1))
        parts: list[list[Score]] = [[] for _ in actors]
        failures: dict[int, Exception] = {}
        order = list(range(len(actors)))
        for first in range(0, len(seeds), size):
            for index in order:
                own = {"observers": observers, **how} if index == 0 else {}
                try:
                    if index not in failures:
                        parts[index].append(self.run(actors[index], seeds[first:][:size], **own))
                except Exception as error:
                    if index < may_fail_from:
                        raise
                    failures[index] = error
            order.reverse()
        return [failures.get(index) or Score.joined(each) for index, each in enumerate(parts)]

    def _side_by_side(
        self,
        actors: Sequence[Actor],
        seeds: Sequence[int],
        observers: Sequence[Observer[EpisodeBatch]] = (),
    ) -> list[Score]:
        """Play as many actors at a time as fit, each in envs of its own.

        The first one's rows come first.
        """
        count = len(seeds)
        together = list(
            itertools.takewhile(
                lambda each: each.takes_tensors and each.actions.parts == actors[0].actions.parts,
                actors[: self.info.rows // count],
            )
        )
        if len(together) < 2:
            scores = [self.run(actors[0], seeds, observers)]
        else:
            all_seeds = range(seeds[0], seeds[0] + count * len(together))
            scores = self.run(SideBySide(together, count), all_seeds, observers).split(count)
        rest = actors[len(scores) :]
        return scores + (self._side_by_side(rest, seeds) if rest else [])

    def _opened(self, layout: Layout, render_mode: str | None, seed: int) -> EpisodeBatch:
        """Return open envs for a layout.

        Those that are open serve an actor that reads no more than they give.
        """
        use = layout.actions.parts, layout.keeps_original, layout.keeps_tensors, render_mode
        if self._envs is not None and use == self._use and set(layout.fields) <= self._fields:
            return self._envs
        envs = self._envs.reading(layout) if self._envs and render_mode == self._use[-1] else None
        if envs is None:
            self._close_envs()
            seed_globals(seed)  # a constructor may draw from them too
            assert self.info.source is not None
            copies = 1 if render_mode else self.copies
            envs = self.info.source.open_episodes(layout, self._episodes, copies, render_mode)
        self._envs = envs
        self._use = use
        self._fields = set(layout.fields)
        return envs

    def close(self) -> None:
        """Close its environments. The next run opens them again."""
        self._close_envs()
        if self.info.source is not None:
            self.info.source.close()

    def _close_envs(self) -> None:
        envs, self._envs = self._envs, None
        if envs is not None:
            envs.close()
