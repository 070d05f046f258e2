"""Playing a policy, or any function of an observation, into a dataset."""

import copy
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector.utils import concatenate, create_empty_array

from rl_lightning.actors import Actor, FunctionActor, Generators, Noise, RandomActor
from rl_lightning.core.errors import InputError
from rl_lightning.core.randomness import globals_preserved
from rl_lightning.core.validation import SettingError
from rl_lightning.envs.attributes import with_kwargs
from rl_lightning.envs.env_batch import EpisodeBatch
from rl_lightning.envs.single.adapter import EnvAdapter, SingleEpisodes
from rl_lightning.envs.source import EnvInfo
from rl_lightning.evaluation.config import EvaluationConfig
from rl_lightning.evaluation.players import function_of
from rl_lightning.evaluation.playing import Move, Observer, Scores, play_episodes
from rl_lightning.evaluation.standalone import left_open, prepare
from rl_lightning.experience.logged.writing import RecordedEpisode, destination_for
from rl_lightning.experience.source_choice import describe_copy, first_copy
from rl_lightning.fast.acting import CompiledActor, why_not_compiled
from rl_lightning.networks.policy import Policy, PolicyActor
from rl_lightning.spaces.actions import ActionOutsideSpace
from rl_lightning.spaces.description import TO_PLAY
from rl_lightning.spaces.entities import EntityField
from rl_lightning.spaces.fields import MASK, Arrays
from rl_lightning.spaces.layout import ORIGINAL
from rl_lightning.spaces.nesting import assemble
from rl_lightning.spaces.values import Array


@dataclass(frozen=True)
class Recording:
    """What `record` returns."""

    source: str
    """The value for `data.source`."""
    episodes: int
    steps: int
    mean_return: float


def record(
    policy: Policy | str | os.PathLike[str] | Callable[[Any], Any],
    env: Any = None,
    *,
    episodes: int,
    output: str | os.PathLike[str] | None = None,
    seed: int = 0,
    deterministic: bool = True,
    epsilon: float = 0.0,
    env_kwargs: Mapping[str, Any] | None = None,
    max_episode_steps: int | None = None,
    trust_code: bool = False,
    on_episode: Callable[[], object] | None = None,
) -> Recording:
    """Write episodes that are seeded `seed`, `seed + 1` and so on. Nothing is overwritten.

    Args:
        policy: A checkpoint, a policy, or a function from an observation to an action. If the
            function has a `reset` method, that is called before each episode.
        env: As for `evaluate`. By default the one that the policy was trained on.
        episodes: How many.
        output: An `.npz` file, a Minari id such as `cartpole/expert-v0`, or a folder for a Minari
            dataset. By default a new id, named after the environment.
        seed: Of the first episode.
        deterministic: Take a trained policy's greedy action instead of sampling.
        epsilon: The chance of a uniformly random legal action at each step.
        env_kwargs: Replace these arguments of the environment.
        max_episode_steps: Cut episodes here.
        trust_code: Import any code that the checkpoint names.
        on_episode: Called after each episode, as for a progress bar.
    """
    if not 0 <= epsilon <= 1:
        raise SettingError("epsilon", f"should be from 0 to 1, not {epsilon}")
    if seed < 0:
        raise SettingError("seed", f"should not be negative, not {seed}")
    player, config, evaluation = prepare(policy, env, env_kwargs, trust_code=trust_code)
    if isinstance(player, str):
        raise InputError(f"record takes a policy or a function, not {player}; see its epsilon")
    limits = EvaluationConfig(
        episodes=episodes, max_episode_steps=max_episode_steps or evaluation.max_episode_steps
    )
    destination = destination_for(output, config.name)
    config = with_kwargs(config, evaluation.env_kwargs)
    with left_open(env), globals_preserved(), first_copy(config) as (source, opened):
        if (plain := source.plain_env(opened)) is None:
            raise InputError(
                f"record plays one gymnasium.Env, which {config.name} is not; "
                "give it a single env with the same spaces as env, or --env ID"
            )
        info = describe_copy(source, plain)
        actor = _EpsilonActor(_as_actor(player, info, deterministic), epsilon, info)
        layout = replace(info.layout_for(actor), keeps_original=True)
        envs = SingleEpisodes([EnvAdapter(plain, layout, "the env")], ())
        cap = limits.episode_cap(info.max_episode_steps)
        scores = Scores(actor.actions)
        recorder = _Recorder(plain.observation_space, info, config.duration)

        def episodes_played() -> Iterator[RecordedEpisode]:
            for number in range(seed, seed + limits.episodes):
                try:
                    play_episodes(envs, actor, [number], cap, [recorder, scores])
                except ActionOutsideSpace as error:
                    place = f"at step {len(recorder.moves)} of the episode with seed {number}"
                    raise InputError(f"{place}, {error}, {plain.action_space!s:.200}") from None
                if on_episode is not None:
                    on_episode()
                yield recorder.episode()

        destination.write(episodes_played(), plain)
    returns, lengths = zip(*((each.total, each.length) for each in scores.episodes), strict=True)
    return Recording(destination.source, len(returns), sum(lengths), float(np.mean(returns)))


def _as_actor(player: Any, info: EnvInfo, deterministic: bool) -> Actor:
    if not isinstance(player, Policy):
        if not deterministic:
            raise SettingError("deterministic", "is for a trained policy; epsilon suits a function")
        return _Demonstrator(function_of(player), offered=())
    is_quick = deterministic and why_not_compiled(player) is None
    actor = (CompiledActor if is_quick else _SamplingGlobally)(player, sample=not deterministic)
    actor.fit_to(info.spaces).check_fit(info.spaces, TO_PLAY, "the policy")
    return actor


class _Demonstrator(FunctionActor):
    def initial_state(self, rows: int) -> np.ndarray:
        getattr(self._function, "reset", lambda: None)()
        return super().initial_state(rows)


class _SamplingGlobally(PolicyActor):
    """Samples as `Policy.act` does, and leaves the episode's own generator to epsilon."""

    def noise(self, generators: Generators) -> Noise | None:
        return self.global_noise(len(generators))


class _EpsilonActor(Actor):
    """Plays one row. The other actor acts at a random step too, to keep its memory."""

    def __init__(self, other: Actor, epsilon: float, info: EnvInfo) -> None:
        own = getattr(other, "actions", info.actions)
        self._other = other
        self._epsilon = epsilon
        self._random = RandomActor(own)
        self.actions = info.actions.also_limited_like(own)
        self.memory_size = other.memory_size
        self.reads_original, self.corrects = other.reads_original, other.corrects
        self.fields = other.fields or info.fields
        self.reads_masks = info.mask_source is not None

    def initial_state(self, rows: int) -> np.ndarray:
        return self._other.initial_state(rows)

    def noise(self, generators: Generators) -> Noise:
        return Noise(generators)

    def act(self, observations: Arrays, state: Array, noise: Noise | None) -> tuple[Array, Array]:
        assert noise is not None
        actor, (rng,) = self._other, noise.draws
        chosen, state = actor.act(observations, state, actor.noise([rng]))
        if rng.random() < self._epsilon:
            actor = self._random
            chosen, _ = actor.act(observations, state, actor.noise([rng]))
        return self.actions.pack(actor.env_actions(chosen)[0])[None], state

    def values(self, chosen: np.ndarray) -> np.ndarray:
        return chosen


class _Recorder(Observer[EpisodeBatch]):
    """Keeps an episode of one row, with its observations as the environment gave them."""

    def __init__(self, space: gymnasium.Space[Any], info: EnvInfo, duration: str | None) -> None:
        self._space, self._info, self._duration = space, info, duration

    def on_start(self, envs: EpisodeBatch, seeds: Sequence[int], observations: Arrays) -> None:
        (self._seed,) = seeds
        self.moves: list[Move] = []
        self._observations: list[Any] = []
        self._masks: list[np.ndarray] = []
        self._durations: list[float] = []
        self._see(observations)

    def on_move(self, envs: EpisodeBatch, move: Move) -> None:
        self.moves.append(move._replace(observations={}, step=move.step._replace(observations={})))
        self._see(move.step.observations)
        if (key := self._duration) is not None:
            length = move.step.observations[ORIGINAL][0].info.get(key)
            if length is None or not float(length) >= 0:
                raise SettingError("env.duration", f"a step's info has {length} as its {key}")
            self._durations.append(float(length))

    def _see(self, observations: Arrays) -> None:
        # A copy, as a function may change what it is given.
        self._observations.append(copy.deepcopy(observations[ORIGINAL][0].observation))
        if self._info.mask_source is not None:
            self._masks.append(observations[MASK][0])

    def _stacked(self) -> Any:
        """Entities that vary in number are kept as the tables that a policy reads."""
        fields = [f for f in self._info.fields if f.origin == "observation"]
        seen = self._observations
        if not any(isinstance(f, EntityField) and f.form != "table" for f in fields):
            blank: Any = create_empty_array(self._space, len(seen), np.empty)
            return concatenate(self._space, seen, blank)
        return assemble({f.path: np.array([*map(f.read, seen)]) for f in fields})

    def episode(self) -> RecordedEpisode:
        values = np.concatenate([move.values for move in self.moves])
        last = self.moves[-1].step
        return RecordedEpisode(
            self._seed,
            self._stacked(),
            self._info.actions.unpack_batch(values),
            np.array([move.step.rewards.sum() for move in self.moves]),
            bool(last.terminated[0]),
            bool(last.truncated[0] or not last.terminated[0]),
            np.array(self._masks) if self._masks else None,
            {self._duration: np.array(self._durations)} if self._duration else {},
        )
