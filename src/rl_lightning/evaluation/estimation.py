"""`estimate`: the value of a policy from logged steps, with no environment."""

import math
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import one_hot

from rl_lightning.core.errors import InputError
from rl_lightning.core.output import format_return
from rl_lightning.core.randomness import globals_preserved
from rl_lightning.core.validation import SettingError, as_plain
from rl_lightning.evaluation.fitted_q import Episodes, fitted_value, horizons, share_not_covered
from rl_lightning.evaluation.score import Interval, describe_interval
from rl_lightning.evaluation.standalone import read_player
from rl_lightning.experience.logged.config import SourceConfig
from rl_lightning.experience.logged.formats import is_table, open_logs
from rl_lightning.experience.logged.log import Log
from rl_lightning.experience.logged.reading import read_steps
from rl_lightning.experience.logged.steps import LoggedSteps
from rl_lightning.networks.policy import Policy, PolicyActor
from rl_lightning.spaces.actions import Actions
from rl_lightning.spaces.fields import Arrays, Field, select

GAMMA = 0.99
"""For a policy that was trained without a discount."""

_MOST_STEPS, _ROWS_AT_ONCE = 30_000, 4_096
_TOLERATED_SHARE = 0.1
_NORMAL_95 = 1.96


@dataclass(frozen=True)
class Estimation:
    """What `estimate` returns, and what `evaluate --data --json` prints."""

    value: float
    """The discounted return that the policy's greedy actions would earn from an episode's start."""
    interval: Interval
    """The 95% interval of `value`, for the chance in the logs and a measure of the fit's error."""
    logged_value: float
    """The mean discounted return of the logged episodes."""
    gamma: float
    episodes: int
    uncovered: float
    """The share of logged states near which nothing like the policy's action was logged."""
    warnings: list[str]
    """Why `value` should not be trusted, if it should not."""

    def findings(self) -> dict[str, str]:
        """Return the result as labelled lines for a person."""
        doubt = ", which is not to be trusted" if self.warnings else ""
        return {
            "Estimate": f"{format_return(self.value)} ({describe_interval(self.interval)}){doubt}",
            "The logs": f"{format_return(self.logged_value)} over {self.episodes:,} episodes; both "
            f"are returns from an episode's start, at a discount of {self.gamma:g}",
        }


def _one_hot_choices(raw: Tensor, actions: Actions) -> Tensor:
    choices = [one_hot(raw[:, index].long(), size) for index, size in enumerate(actions.sizes)]
    return torch.hstack([*choices, raw[:, len(choices) :]]).float()


def _states(observations: Arrays, fields: Sequence[Field]) -> Tensor:
    columns = []
    for field in fields:
        rows = torch.from_numpy(observations[field.key]).reshape(-1, math.prod(field.shape))
        if field.kind == "discrete":
            entries = zip(rows.T.long(), field.starts, field.sizes, strict=True)
            columns += [one_hot(each - start, size).double() for each, start, size in entries]
        else:
            rows = rows.double()
            columns.append((rows - rows.mean(0)) / rows.std(0, correction=0).clamp(min=1e-30))
    return torch.hstack(columns).float()


def _episodes(policy: Policy, steps: LoggedSteps, chosen: np.ndarray, most: int) -> Episodes:
    """Gather the chosen episodes, each cut after `most` steps."""
    firsts = steps.first_rows(chosen)
    lengths = np.minimum(steps.ends[chosen] - firsts + 1, most)
    rows = np.concatenate([*map(np.arange, firsts, firsts + lengths)])
    observations = steps.observations(rows)
    actor = PolicyActor(policy)
    actions = policy.actions
    batches = np.array_split(np.arange(len(rows)), 1 + len(rows) // _ROWS_AT_ONCE)
    raw = np.concatenate(
        [actor.act(select(observations, x), actor.initial_state(len(x)), None)[0] for x in batches]
    )
    scale, shift, *bounds = actions.transform
    if actions.simplex:  # as the logged ones are read
        raw[:, len(actions.sizes) :] -= raw[:, len(actions.sizes) :].mean(1, keepdims=True)
    else:
        raw = raw.clip(*(np.array(bounds) - shift) / np.where(scale == 0, 1, scale))
    return Episodes(
        states=_states(observations, policy.fields),
        actions=_one_hot_choices(torch.from_numpy(steps.actions[rows]), actions),
        proposed=_one_hot_choices(torch.from_numpy(raw), actions),
        rewards=torch.from_numpy(steps.rewards[rows]),
        terminated=steps.terminated[rows],
        ends=lengths.cumsum() - 1,
        durations=steps.durations[rows] if len(steps.durations) else np.ones(len(rows)),
    )


def _doubts(logs: Episodes, actions: Actions, uncovered: float) -> Iterator[str]:
    logged, proposed = (x[:, : actions.mask_size].any(0) for x in (logs.actions, logs.proposed))
    starts = actions.transform[1, : len(actions.sizes)]
    values = [
        int(start) + n
        for start, size in zip(starts, actions.sizes, strict=True)
        for n in range(size)
    ]
    if unseen := [str(values[index]) for index in np.flatnonzero((proposed & ~logged).numpy())]:
        yield (
            f"The policy takes the action {', '.join(unseen):.100}, which was never logged, "
            "so the logs do not cover it and the estimate is a guess."
        )
    elif uncovered > _TOLERATED_SHARE:
        yield (
            f"The policy leaves what the logs cover: in {uncovered:.0%} of the logged states, "
            "nothing like its action was logged, so the estimate is a guess."
        )


def estimate_from(policy: Policy, logs: Sequence[Log], gamma: float) -> Estimation:
    """Estimate a policy's value from open logs, by fitted Q evaluation."""
    if policy.memory_size:
        raise InputError("an estimate cannot follow network.memory, as it values single steps")
    if any(field.kind in ("image", "entities") for field in policy.fields):
        raise InputError(
            "an estimate takes vector and discrete observations, not images or entities"
        )
    steps = read_steps(logs, policy, transitions=False, to_estimate=True)
    if len(steps.ends) == len(steps) and not steps.terminated.all():
        raise InputError("an estimate needs whole episodes, with their rows in order")
    order = np.random.default_rng(0).permutation(len(steps.ends))
    lengths: np.ndarray = np.diff(steps.ends.astype(np.int64), prepend=-1)
    count = max(1, lengths[order].cumsum().searchsorted(_MOST_STEPS, "right"))
    episodes = _episodes(policy, steps, np.sort(order[:count]), _MOST_STEPS)
    chances = horizons(lengths, steps.terminated[steps.ends])
    value, error, least, most = fitted_value(episodes, gamma, chances)
    uncovered = share_not_covered(episodes, policy.actions.mask_size)
    firsts = steps.first_rows(np.arange(len(lengths)))
    durations = steps.durations.astype(float) if len(steps.durations) else np.ones(len(steps))
    began = durations.cumsum() - durations
    discounts = gamma ** (began - np.repeat(began[firsts], lengths))
    return Estimation(
        value=value,
        interval=Interval(
            max(value - _NORMAL_95 * error, least), min(value + _NORMAL_95 * error, most)
        ),
        logged_value=float(discounts @ steps.rewards / len(lengths)),
        gamma=gamma,
        episodes=len(lengths),
        uncovered=uncovered,
        warnings=list(_doubts(episodes, policy.actions, uncovered)),
    )


def estimate(
    checkpoint: Policy | str | os.PathLike[str],
    data: Any = None,
    *,
    gamma: float | None = None,
    trust_code: bool = False,
) -> Estimation:
    """Estimate a policy's value from logged steps, by fitted Q evaluation.

    It warns if the logs do not cover the policy.

    Args:
        checkpoint: A checkpoint, a policy, or an algorithm.
        data: A source, or the `data` group of settings. By default the run's own, whose `columns`
            also apply to another table.
        gamma: The discount. By default the number that the run was given, or else 0.99.
        trust_code: Import any code that the checkpoint names.
    """
    policy, settings, _ = read_player(checkpoint, needs_file=data is None, trust_code=trust_code)
    if not isinstance(policy, Policy):
        raise InputError(f"an estimate is of a checkpoint or a policy, not {checkpoint!r:.60}")
    gamma = _discount_of(settings) if gamma is None else gamma
    if not 0 <= gamma <= 1:
        raise SettingError("gamma", f"should be from 0 to 1, not {gamma}")
    with globals_preserved():
        duration = (settings.get("env") or {}).get("duration")
        result = estimate_from(
            policy, open_logs(_source(data, settings.get("data")), duration), gamma
        )
    for warning in result.warnings:
        warnings.warn(warning, stacklevel=2)
    return result


def _discount_of(settings: Mapping[str, Any]) -> float:
    """Return the discount to estimate with.

    A clone's settings have a gamma of 1, which it never uses.
    """
    data, gamma = settings.get("data"), settings.get("gamma")
    is_clone = isinstance(data, Mapping) and "held_out" in data and "expectile" not in settings
    return gamma if isinstance(gamma, int | float) and not is_clone else GAMMA


def _source(given: object, saved: object) -> SourceConfig:
    def keys_of(data: object) -> dict[str, Any]:
        group = SourceConfig.from_shorthand(as_plain(data)) or {}
        if not isinstance(group, Mapping):
            raise InputError(f"data should be a source or the data group, not {data!r:.60}")
        return {key: group[key] for key in ("source", "columns") if group.get(key) is not None}

    own, changes = keys_of(saved), keys_of(given)
    if "source" not in own | changes:
        raise InputError("the run had no data of its own, so give some")
    source = SourceConfig(**own | changes)
    if "columns" in changes or any(map(is_table, source.sources)):
        return source
    return replace(source, columns=None)
