"""Everything that `check` finds out about an environment."""

from collections.abc import Iterator
from dataclasses import dataclass

from rl_lightning.core.components import import_object
from rl_lightning.diagnosis.env_trials import Trials, run_trials
from rl_lightning.envs.config import EnvConfig
from rl_lightning.envs.episode_metrics import by_name

ALGORITHMS = ("PPO", "A2C", "DQN", "SAC", "TD3", "QRDQN", "PQN", "TQC")
_LARGE_REWARD = 100
_NEARLY_BLACK = 0.05
_STOPS = "Training would stop there."


@dataclass(kw_only=True)
class Diagnosis(Trials):
    unfit: dict[str, str | None]
    """For each algorithm, why it cannot train here, or None."""


def _problems(trials: Trials) -> Iterator[str]:
    play = trials.play
    for name, scale in [*play.scales.items(), ("the reward", play.reward)]:
        if scale.non_finite:
            yield (
                f"NaN or infinity in {name} at {scale.non_finite:,} steps, "
                f"first at step {scale.first_non_finite_step}. {_STOPS}"
            )
    for fault in play.faults.values():
        yield (
            f"The environment returned {fault.what}, at step {fault.step:,} "
            f"({fault.count:,} such steps in all). {_STOPS}"
        )
    if play.stopped_by:
        yield f"{play.stopped_by[0].upper()}{play.stopped_by[1:]}. {_STOPS}"
    if not trials.info.fields:
        yield "No algorithm can read any part of the observation; wrap the environment."


def _observation_warnings(trials: Trials) -> Iterator[str]:
    play, info = trials.play, trials.info
    if play.outside_space:
        yield f"{play.outside_space:,} observations had a value, shape or dtype outside the space."
    for key, space in info.unsupported.items():
        yield f"{key} is a {space} space; leave it out with model.network.observation_keys."
    for field in info.fields:
        scale = play.scales[field.key]
        is_dark = 0 < max(-scale.low, scale.high) < _NEARLY_BLACK * field.brightest
        if field.kind == "image" and is_dark and field.key not in play.faults:
            yield (
                f"{field.key} is read as an image and divided by {field.brightest:g}, but it only "
                f"reached {scale.high:.3g}. Correct the space's bounds, or set model.env.read_as."
            )


def _play_warnings(trials: Trials) -> Iterator[str]:
    play, info = trials.play, trials.info
    if trials.diverges_at is not None:
        yield (
            "The same seed gives different runs. Call super().reset(seed=seed) in reset(), "
            "and draw every random number from self.np_random."
        )
    if not play.lengths and info.max_episode_steps is None:
        yield f"No episode ended in {play.steps:,} steps. Set max_episode_steps, or use --steps."
    if play.reward.low == play.reward.high == 0:
        yield "Every reward was 0. Exploration finds nothing to learn from, so it may be slow."
    if (largest := max(-play.reward.low, play.reward.high)) > _LARGE_REWARD:
        yield f"Rewards reach a size of {largest:.3g}. Values are learned best from rewards near 1."
    for key in trials.env.info_metrics:
        if play.lengths and key not in by_name(play.reports):
            yield f"No episode ended with {key} in its info, though env.info_metrics names it."


def diagnose(env: EnvConfig, *, steps: int = 2_000, seed: int = 0) -> Diagnosis:
    """Take `steps` random steps, among other trials. What the environment raises is raised."""
    trials = run_trials(env, steps, seed)
    trials.problems[:0] = _problems(trials)
    of_play = () if trials.play.stopped_by else _play_warnings(trials)
    trials.warnings[:0] = [*of_play, *_observation_warnings(trials)]
    algorithms = {name: import_object(f"rl_lightning.{name}") for name in ALGORITHMS}
    unfit = {name: algorithm.unfit_for(trials.info) for name, algorithm in algorithms.items()}
    return Diagnosis(**vars(trials), unfit=unfit)
