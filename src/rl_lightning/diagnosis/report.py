"""A diagnosis as text, and as a first config."""

import textwrap
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from rl_lightning.config.command_line import packaged_configs, read_config
from rl_lightning.core.errors import InputError
from rl_lightning.diagnosis.findings import Diagnosis
from rl_lightning.diagnosis.random_play import Scale
from rl_lightning.envs.episode_metrics import by_name
from rl_lightning.settings.merge import merge
from rl_lightning.spaces.observations import describe_reading
from rl_lightning.spaces.teams import TEAM

_MASK_SOURCES = {
    "info": 'info["action_mask"]',
    "observation": 'observation["action_mask"]',
    "method": "action_masks()",
}


def _scale(scale: Scale) -> str:
    if not scale.count:
        return "no finite values"
    return f"{scale.low:.3g} to {scale.high:.3g}, mean {scale.mean:.3g}, std {scale.std:.3g}"


def _facts(diagnosis: Diagnosis) -> Iterator[tuple[str, str]]:
    info, play = diagnosis.info, diagnosis.play
    if seats := info.source and info.source.describe_seats():
        yield "Agents", seats
    yield "Observations", textwrap.shorten(diagnosis.observation_space, 200)
    for field in (each for each in info.fields if each.key in play.scales and each.key != TEAM):
        whose = "for a critic, " if field.origin == "state" else ""
        scale = _scale(play.scales[field.key])
        yield "", f"{field.key}: {scale}; {whose}read as {describe_reading(field)}"
    yield "Actions", textwrap.shorten(diagnosis.action_space, 200)
    if info.mask_source:
        yield "", f"masked by {_MASK_SOURCES[info.mask_source]}"
    tables = [field.key for field in info.fields if field.kind == "entities"]
    if (
        tables
        and info.actions.width == len(info.actions.sizes) == 1
        and not info.actions.choose_from
    ):
        yield "", f"if that picks one of the entities, set model.network.choose_from to {tables[0]}"
    streams = f", over {info.reward_size} streams" if info.reward_size > 1 else ""
    yield "Rewards", _scale(play.reward) + streams
    limit = f"time limit {info.max_episode_steps:,}" if info.max_episode_steps else "no time limit"
    if play.lengths:
        lengths = f"{min(play.lengths):,} to {max(play.lengths):,} steps"
        counts = f"{len(play.lengths):,} ended, {play.truncations:,} of them truncated"
        yield "Episodes", f"{lengths}, mean {np.mean(play.lengths):,.1f}; {counts}; {limit}"
        yield "Random return", f"{np.mean(play.returns):.4g}, std {np.std(play.returns):.3g}"
    else:
        yield "Episodes", f"none ended; {limit}"
    if reported := by_name(play.reports):
        yield (
            "Reported",
            ", ".join(f"{key} {np.mean(all_):.3g}" for key, all_ in sorted(reported.items())),
        )
    if play.stopped_by is None:
        yield from _facts_of_a_whole_run(diagnosis)
    yield "Algorithms", ", ".join(name for name, why in diagnosis.unfit.items() if why is None)
    for why in dict.fromkeys(filter(None, diagnosis.unfit.values())):
        names = [name for name, its_reason in diagnosis.unfit.items() if its_reason == why]
        yield "", f"not {', '.join(names)}: {why}"
    if "compute_reward" in info.goal_methods:
        yield "Goals", "compute_reward allows hindsight: her.yaml, or replay.hindsight in sac.yaml"
    yield "Fast path", "yes" if info.compiled else f"no: {info.not_compiled_because}"
    yield "Exact resume", f"no: {info.inexact_because}" if info.inexact_because else "yes"


def _facts_of_a_whole_run(diagnosis: Diagnosis) -> Iterator[tuple[str, str]]:
    info, play = diagnosis.info, diagnosis.play
    non_finite = sum(scale.non_finite for scale in (*play.scales.values(), play.reward))
    yield "NaN or infinity", "yes, see below" if non_finite else "none"
    differs = f"two copies differ from step {diagnosis.diverges_at}"
    yield "Seeding", "reproduces" if diagnosis.diverges_at is None else differs
    what = "one copy in Python" if diagnosis.is_plain else f"a batch of {info.rows:,}"
    place = f" on {info.device}" if info.device else ""
    yield "Speed", f"{play.steps / play.seconds:,.0f} steps a second, {what}{place}"


def describe(diagnosis: Diagnosis) -> str:
    """Return a diagnosis as `check` prints it."""
    hurried = ", as time ran out; --steps takes more" if diagnosis.play.moves_in_time else ""
    lines = [f"{diagnosis.env.name}, after {diagnosis.play.steps:,} random steps{hurried}", ""]
    lines += [f"{name:<17}{fact}" for name, fact in _facts(diagnosis)]
    findings = [f"Problem: {text}" for text in diagnosis.problems]
    findings += [f"Warning: {text}" for text in diagnosis.warnings]
    return "\n".join([*lines, "", *(findings or ["No problems found."])])


def starting_config(
    diagnosis: Diagnosis, algorithm: str, given: Mapping[str, Any]
) -> dict[str, Any]:
    """Return an algorithm's packaged config, fitted to the env, under the given settings."""
    if why := diagnosis.unfit.get(algorithm):
        raise InputError(f"{algorithm} cannot train on {diagnosis.env.name}: {why}")
    info = diagnosis.info
    fitted: dict[str, Any] = {"model.env.id": diagnosis.env.id}
    seen = [field for field in info.fields if field.origin != "state"]
    if info.unsupported:
        fitted["model.network.observation_keys"] = [field.key for field in seen]
    if info.reward_size > 1 and not given.get("model", {}).get("init_args", {}).get("streams"):
        fitted["model.streams"] = {f"reward_{n}": {"index": n} for n in range(info.reward_size)}
    defaults = read_config(packaged_configs()[f"{algorithm.lower()}.yaml"])
    return merge(merge(merge({}, defaults), fitted), given)
