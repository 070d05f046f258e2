"""Mirrored experience, from a function of the user's (Mittal et al., 2024)."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeAlias

import torch
from torch import Tensor

from rl_lightning.core.components import import_object
from rl_lightning.core.errors import InputError, first_line
from rl_lightning.core.validation import SettingError, as_plain
from rl_lightning.envs.source import EnvInfo
from rl_lightning.experience.collect.rollout import Rollout
from rl_lightning.experience.transitions import Transitions
from rl_lightning.networks.normalization import Tensors
from rl_lightning.spaces.actions import Actions
from rl_lightning.spaces.fields import PREVIOUS, Field, given_fields, select
from rl_lightning.spaces.nesting import KeyPath, assemble, pick
from rl_lightning.spaces.values import Array, constant

SymmetryFunction: TypeAlias = str | Callable[..., Any]

_KEY = "symmetry"
_ROWS_TO_CHECK = 67  # a prime, so that it is seldom also the size of another axis
_ROUNDING = 1e-5  # of an action's range


def _refuse_unsupported(info: EnvInfo, actions: Actions) -> None:
    unsupported = {
        "action masks": info.mask_source,
        "entities": any(field.kind == "entities" for field in info.fields),
        "an agent's identity or a game's state": any(
            field.origin in ("agent", "state") for field in info.fields
        ),
        "a simplex head": actions.simplex,
    }
    if found := [what for what, is_used in unsupported.items() if is_used]:
        raise SettingError(_KEY, f"cannot be combined with {found[0]}")


class Symmetry:
    """Applies `f(observations, actions) -> (observations, actions)` to stored experience.

    The function sees both as the env does: nested, and in its units.
    """

    def __init__(self, function: SymmetryFunction, info: EnvInfo, actions: Actions) -> None:
        _refuse_unsupported(info, actions)
        try:
            self._function = import_object(function) if isinstance(function, str) else function
        except InputError as error:
            raise SettingError(_KEY, str(error)) from None
        self._name, self._actions = as_plain(function), actions
        self.fields = given_fields(info.fields)
        """The function may read any of these, so all are collected."""
        self._check(torch.device(info.device or "cpu"))

    def __call__(self, observations: Tensors, raw_actions: Tensor) -> tuple[Tensors, Tensor]:
        """Mirror a flat batch. Sampled actions may lie beyond the bounds, and are not clipped."""
        scale, shift = constant(self._actions.transform, raw_actions)[:2]
        mirrored, values = self._apply(observations, raw_actions * scale + shift)
        if PREVIOUS in observations:
            choices = len(self._actions.sizes)
            previous = torch.cat([values[:, :choices], observations[PREVIOUS]], 1)
            mirrored[PREVIOUS] = self._apply(observations, previous)[1][:, choices:]
        return observations | mirrored, (values - shift) / scale.where(scale != 0, 1)

    def observations(self, observations: Tensors) -> Tensors:
        """Mirror a flat batch of observations that have no actions."""
        some = next(iter(observations.values()))
        if not len(some):
            return observations
        no_actions = torch.zeros(len(some), self._actions.width, device=some.device)
        return self(observations, no_actions)[0]

    def beside(self, rollout: Rollout) -> Rollout:
        """Return the rollout with twice the envs, of which the second half mirrors the first."""
        steps, envs = rollout.ended.shape
        actions = torch.cat([rollout.actions, rollout.actions[-1:]])  # the last is dropped again
        flat = {key: rows.flatten(0, 1) for key, rows in rollout.observations.items()}
        seen, actions = self(flat, actions.flatten(0, 1))
        finals = self.observations(rollout.final_observations)
        rows = rollout.final_rows + rollout.final_rows // envs * envs

        def twice(column: Array) -> Array:
            return None if column is None else torch.cat([column, column], 1)

        return replace(
            rollout,
            observations={
                key: torch.cat([each, seen[key].view_as(each)], 1)
                for key, each in rollout.observations.items()
            },
            actions=torch.cat([rollout.actions, actions.view(steps + 1, envs, -1)[:-1]], 1),
            final_observations={
                key: torch.cat([each, finals[key]])
                for key, each in rollout.final_observations.items()
            },
            final_rows=torch.cat([rows, rows + envs]),
            valid_count=2 * rollout.valid_count,
            memories=None,
            **{
                name: twice(getattr(rollout, name))
                for name in (
                    "rewards",
                    "terminated",
                    "truncated",
                    "ended",
                    "valid",
                    "lacks_final",
                    "durations",
                )
            },
        )

    def where(self, chosen: Tensor, observations: Tensors) -> Tensors:
        """Mirror the chosen rows of a flat batch of observations."""
        mirrored = self.observations(observations)
        return {key: _where(chosen, mirrored[key], rows) for key, rows in observations.items()}

    def actions_where(self, chosen: Tensor, observations: Tensors, actions: Tensor) -> Tensor:
        """Mirror the chosen rows of the actions that were taken at these observations."""
        return _where(chosen, self(observations, actions)[1], actions)

    def every_other(self, drawn: Transitions) -> Transitions:
        """Mirror, in place, half of some transitions that are in a random order."""
        half = slice(1, None, 2)
        seen, actions = self(select(drawn.observations, half), drawn.actions[half])
        following = self.observations(select(drawn.next_observations, half))
        drawn.actions[half] = actions
        for key in seen:
            drawn.observations[key][half] = seen[key]
            drawn.next_observations[key][half] = following[key]
        return drawn

    def _apply(self, observations: Tensors, values: Tensor) -> tuple[Tensors, Tensor]:
        """Call the function on copies, which it may change in place."""
        layout, rows = self._actions, len(values)
        given = {field.path: observations[field.key].clone() for field in self.fields}
        taken = {
            part.path: values[:, layout.columns[part.key]]
            .reshape(rows, *part.shape)
            .to(torch.int64 if part.sizes else torch.float32, copy=True)
            for part in layout.parts
        }
        result = self._function(assemble(given), layout.nest(taken))
        if not (isinstance(result, tuple | list) and len(result) == 2):
            raise self._error(f"should return (observations, actions), not {type(result).__name__}")
        mirrored = {
            field.key: self._entry(result[0], field.path, given[field.path], field.key)
            for field in self.fields
        }
        parts = sorted(layout.parts, key=lambda part: layout.columns[part.key].start)
        columns = [
            self._entry(result[1], part.path, taken[part.path].float(), part.key) for part in parts
        ]
        return mirrored, torch.cat([each.reshape(rows, -1) for each in columns], 1)

    def _entry(self, tree: object, path: KeyPath, like: Tensor, key: str) -> Tensor:
        try:
            entry = pick(tree, path)
        except (LookupError, TypeError):
            raise self._error(f"returned no {key}") from None
        if not isinstance(entry, Tensor):
            raise self._error(f"returned {type(entry).__name__} for {key}, not a tensor")
        if entry.shape != like.shape:
            shapes = f"{list(entry.shape)} for {key}, which it was given as {list(like.shape)}"
            raise self._error(f"returned the shape {shapes}")
        return entry.to(like.dtype)

    def _error(self, problem: str) -> SettingError:
        return SettingError(_KEY, f"{self._name} {problem}")

    def _check(self, device: torch.device) -> None:
        """Try it on made-up rows, with actions at and between the bounds."""
        generator, layout = torch.Generator().manual_seed(0), self._actions
        observations = {field.key: _made_up(field, generator).to(device) for field in self.fields}
        width = layout.width + layout.mask_size
        draws = torch.rand(_ROWS_TO_CHECK, width, generator=generator, device="cpu")
        draws[::2, : layout.width] = draws[::2, : layout.width].round()
        values = layout.values(layout.uniform(draws, None))
        try:
            values = self._apply(observations, values.to(device))[1].cpu()
        except SettingError:
            raise
        except Exception as error:
            cause = f"{type(error).__name__}: {first_line(error)}"
            raise self._error(f"failed on a batch of {_ROWS_TO_CHECK}: {cause}") from error
        scale, _, low, high = constant(layout.transform, values)
        slack = _ROUNDING * scale
        is_inside = (values >= low - slack) & (values <= high + slack)
        choices = values[:, : len(layout.sizes)]
        is_inside[:, : len(layout.sizes)] &= choices == choices.round()
        if not is_inside.all():
            row, column = (~is_inside).nonzero()[0].tolist()
            raise self._error(
                f"leaves the action space: it gives {values[row, column]:g} for entry {column}, "
                f"whose range is {low[column]:g} to {high[column]:g}"
            )


def _where(chosen: Tensor, mirrored: Tensor, rows: Tensor) -> Tensor:
    return mirrored.where(chosen.view(-1, *[1] * (rows.ndim - 1)), rows)


def _made_up(field: Field, generator: torch.Generator) -> Tensor:
    values = torch.rand(_ROWS_TO_CHECK, *field.shape, generator=generator, device="cpu")
    if field.kind == "discrete":
        values = torch.tensor(field.starts, device="cpu").view(field.shape).expand_as(values)
    elif field.kind == "binary":
        values = values.round()
    return values.to(getattr(torch, field.dtype))
