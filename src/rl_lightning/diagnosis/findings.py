"""Everything that `check` finds out about an environment."""

import re
import warnings
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field

import gymnasium
from gymnasium.utils.env_checker import check_env

from rl_lightning.core.components import import_object
from rl_lightning.core.errors import InputError
from rl_lightning.diagnosis.random_play import RandomPlay, first_divergence, play_randomly
from rl_lightning.envs.compiled.parity import check_compiled
from rl_lightning.envs.config import EnvConfig
from rl_lightning.envs.info import EnvInfo, describe_env
from rl_lightning.envs.make import env_maker

ALGORITHMS = ("PPO", "A2C", "DQN", "SAC", "TD3")
_SEEDING_STEPS = 500
_LARGE_REWARD = 100
# Gymnasium's advice on things that training here handles.
_HARMLESS = re.compile(
    "value is -?infinity|symmetric and normalized space|different from the unwrapped version"
    "|reward returned by `step\\(\\)` must be a float"
)


@dataclass(frozen=True, kw_only=True)
class Diagnosis:
    env: EnvConfig
    info: EnvInfo
    observation_space: str
    action_space: str
    play: RandomPlay
    diverges_at: int | None
    """The first step at which two copies with the same seed differ."""
    unfit: dict[str, str | None]
    """For each algorithm, why it cannot train here, or None."""
    problems: list[str] = field(default_factory=list)
    """What would stop or spoil training."""
    warnings: list[str] = field(default_factory=list)


def _gymnasium_complaints(env: gymnasium.Env) -> list[str]:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            check_env(env, skip_render_check=True, skip_close_check=True)
        except Exception as error:  # its random actions ignore masks, so anything may be raised
            warnings.warn(f"{type(error).__name__}: {error}", stacklevel=1)
    messages = (re.sub(r"\x1b\[\d+m|WARN: ", "", str(warning.message)) for warning in caught)
    return [" ".join(m.split()) for m in dict.fromkeys(messages) if not _HARMLESS.search(m)]


def _problems(diagnosis: Diagnosis) -> Iterator[str]:
    play = diagnosis.play
    for name, scale in [*play.scales.items(), ("the reward", play.reward)]:
        if scale.non_finite:
            yield (
                f"NaN or infinity in {name} at {scale.non_finite:,} steps, "
                f"first at step {scale.first_non_finite_step}. Training would stop there."
            )
    for each in diagnosis.info.fields:
        scale = play.scales[each.key]
        if each.kind == "discrete":
            ends = [start + size for start, size in zip(each.starts, each.sizes, strict=True)]
            if scale.low < min(each.starts) or scale.high >= max(ends):
                yield f"{each.key} took values outside its space. Training would stop there."
    if not diagnosis.info.fields:
        yield "No algorithm can read any part of the observation; wrap the environment."


def _warnings(diagnosis: Diagnosis) -> Iterator[str]:
    play, info = diagnosis.play, diagnosis.info
    if diagnosis.diverges_at is not None:
        yield (
            "The same seed gives different runs. Call super().reset(seed=seed) in reset(), "
            "and draw every random number from self.np_random."
        )
    if play.outside_space:
        yield f"{play.outside_space:,} observations had a value, shape or dtype outside the space."
    for key, space in info.unsupported.items():
        yield f"{key} is a {space} space; leave it out with model.network.observation_keys."
    if not play.lengths and info.max_episode_steps is None:
        yield f"No episode ended in {play.steps:,} steps. Set max_episode_steps, or use --steps."
    if play.reward.low == play.reward.high == 0:
        yield "Every reward was 0. Exploration finds nothing to learn from, so it may be slow."
    if (largest := max(-play.reward.low, play.reward.high)) > _LARGE_REWARD:
        yield f"Rewards reach a size of {largest:.3g}. Values are learned best from rewards near 1."


def diagnose(env: EnvConfig, *, steps: int = 2_000, seed: int = 0) -> Diagnosis:
    """Run Gymnasium's checker and `steps` random steps. What the environment raises is raised."""
    make = env_maker(env)
    with closing(make()) as instance:
        info = describe_env(instance, env)
        play = play_randomly(instance, info, steps, seed)
    diagnosis = Diagnosis(
        env=env,
        info=info,
        observation_space=str(instance.observation_space),
        action_space=str(instance.action_space),
        play=play,
        diverges_at=first_divergence(make, info, min(steps, _SEEDING_STEPS), seed),
        unfit={name: import_object(f"rl_lightning.{name}").unfit_for(info) for name in ALGORITHMS},
    )
    diagnosis.problems.extend(_problems(diagnosis))
    diagnosis.warnings.extend(_warnings(diagnosis))
    with closing(make()) as instance:
        complaints = _gymnasium_complaints(instance)
        diagnosis.warnings.extend(f"Gymnasium's checker: {text}" for text in complaints)
        try:
            if info.compiled is not None:
                check_compiled(instance, info.compiled, steps=steps, seed=seed)
        except InputError as error:
            diagnosis.problems.append(str(error))
    return diagnosis
