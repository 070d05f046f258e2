"""A diagnosis as text."""

import textwrap
from collections.abc import Iterator

import numpy as np

from rl_lightning.diagnosis.findings import Diagnosis
from rl_lightning.diagnosis.random_play import Scale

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
    yield "Observations", textwrap.shorten(diagnosis.observation_space, 200)
    for key, scale in play.scales.items():
        yield "", f"{key}: {_scale(scale)}"
    yield "Actions", textwrap.shorten(diagnosis.action_space, 200)
    if info.mask_source:
        yield "", f"masked by {_MASK_SOURCES[info.mask_source]}"
    streams = f", over {info.reward_size} streams" * (info.reward_size > 1)
    yield "Rewards", _scale(play.reward) + streams
    limit = f"time limit {info.max_episode_steps:,}" if info.max_episode_steps else "no time limit"
    if play.lengths:
        lengths = f"{min(play.lengths):,} to {max(play.lengths):,} steps"
        counts = f"{len(play.lengths):,} ended, {play.truncations:,} of them truncated"
        yield "Episodes", f"{lengths}, mean {np.mean(play.lengths):,.1f}; {counts}; {limit}"
        yield "Random return", f"{np.mean(play.returns):.4g}, std {np.std(play.returns):.3g}"
    else:
        yield "Episodes", f"none ended; {limit}"
    non_finite = sum(scale.non_finite for scale in (*play.scales.values(), play.reward))
    yield "NaN or infinity", "yes, see below" if non_finite else "none"
    differs = f"two copies differ from step {diagnosis.diverges_at}"
    yield "Seeding", "reproduces" if diagnosis.diverges_at is None else differs
    yield "Speed", f"{play.steps / play.seconds:,.0f} steps a second, one copy in Python"
    yield "Algorithms", ", ".join(name for name, why in diagnosis.unfit.items() if why is None)
    yield from (("", f"not {name}: {why}") for name, why in diagnosis.unfit.items() if why)
    yield "Fast path", "yes" if info.compiled else f"no: {info.not_compiled_because}"
    yield "Exact resume", f"no: {info.inexact_because}" if info.inexact_because else "yes"


def describe(diagnosis: Diagnosis) -> str:
    lines = [f"{diagnosis.env.name}, after {diagnosis.play.steps:,} random steps", ""]
    lines += [f"{name:<17}{fact}" for name, fact in _facts(diagnosis)]
    findings = [f"Problem: {text}" for text in diagnosis.problems]
    findings += [f"Warning: {text}" for text in diagnosis.warnings]
    return "\n".join([*lines, "", *(findings or ["No problems found."])])
