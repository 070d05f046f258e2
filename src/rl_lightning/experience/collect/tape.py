"""Copies of a tensor simulator's steps, kept on the device, since it reuses its tensors."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from gymnasium.vector import AutoresetMode
from torch import Tensor

from rl_lightning.envs.batched import access
from rl_lightning.envs.batched.simulator import SimulatorStep, info_entry, is_per_env
from rl_lightning.envs.batched.stepping import BatchedEnvs, read_flags, read_info
from rl_lightning.networks.normalization import Tensors
from rl_lightning.spaces.fields import MASK, Field
from rl_lightning.spaces.layout import raw_mask
from rl_lightning.spaces.nesting import pick
from rl_lightning.spaces.values import read_reward_batch


class Track:
    """One tensor with a row for each step."""

    def __init__(self, whole: Tensor) -> None:
        self.whole, self.rows, self._shape = whole, whole.unbind(), whole.shape[1:]

    def write(self, t: int, value: Any, read_on_host: Callable[[Any], np.ndarray]) -> None:
        """Anything but a tensor of the right size takes the slow way, which also checks it."""
        if not (isinstance(value, Tensor) and value.shape == self._shape):
            fits = isinstance(value, Tensor) and value.shape[:1] == self._shape[:1]
            if not (fits and value.numel() == self._shape.numel()):
                value = torch.from_numpy(np.ascontiguousarray(read_on_host(value)))
            value = value.reshape(self._shape)
        self.rows[t].copy_(value)

    def write_field(self, t: int, field: Field, observations: Any) -> None:
        try:
            value = pick(observations, field.path)
        except (LookupError, TypeError):
            value = None
        fits = isinstance(value, Tensor) and value.shape == self._shape
        if not (
            fits
            and (
                field.dtype == "float32" or value.dtype == self.whole.dtype or _widens(value, field)
            )
        ):
            value = torch.from_numpy(field.read_batch(observations, self._shape[0]))
        self.rows[t].copy_(value)


def _widens(value: Tensor, field: Field) -> bool:
    return field.dtype == "int64" and not value.is_floating_point()


class Tape:
    def __init__(
        self, envs: BatchedEnvs, first: Mapping[str, Any], steps: int, device: torch.device
    ) -> None:
        self.envs, self._layout, size = envs, envs.layout, envs.simulator.size
        self._shape, self._device = (steps, size), device
        self.resets_later = envs.simulator.mode is AutoresetMode.NEXT_STEP
        self.observations: dict[str, Track] = {}
        for key, rows in first.items():
            rows = torch.as_tensor(rows).to(device)
            self.observations[key] = Track(rows.new_empty((steps + 1, *rows.shape)))
            self.observations[key].rows[0].copy_(rows)
        self.terminated, self.truncated = (
            Track(torch.empty(self._shape, dtype=torch.bool, device=device)) for _ in range(2)
        )
        columns = (self._layout.reward_size,) if self._layout.reward_size > 1 else ()
        self.rewards = Track(torch.empty((*self._shape, *columns), device=device))
        self.finals: dict[str, Track] = {}
        self.has_finals = np.zeros(steps, bool)
        self.entries: dict[tuple[str, bool], Track] = {}
        """By key of `info`, and whether it is from before a reset. NaN where it was not given."""
        self.resetting = np.zeros(size, bool) if envs.resetting is None else envs.resetting
        """The envs whose first step only reset them."""
        self._ended_before = torch.from_numpy(self.resetting).to(device)
        self._final_keys = dict.fromkeys((*envs.metric_keys.values(), *self._layout.info_rewards))

    def observations_at(self, t: int) -> Tensors:
        return {key: track.rows[t] for key, track in self.observations.items()}

    def starts_after(self, t: int) -> Tensor:
        """The envs whose memory has to be blank after this step. Call for each step in order."""
        ended = self.terminated.rows[t] | self.truncated.rows[t]
        before, self._ended_before = self._ended_before, ended
        return ended | before if self.resets_later else ended

    def write(self, t: int, outcome: SimulatorStep) -> None:
        layout, size = self._layout, self._shape[1]
        for field in layout.fields:
            self.observations[field.key].write_field(t + 1, field, outcome.observations)
        self.terminated.write(t, outcome.terminated, lambda flags: read_flags(flags, size))
        self.truncated.write(t, outcome.truncated, lambda flags: read_flags(flags, size))
        self.rewards.write(t, outcome.rewards, lambda rewards: read_reward_batch(rewards, size))
        if layout.mask_source is not None:
            self._write_masks(t, outcome)
        if not outcome.info:
            return
        if not self.resets_later and (given := outcome.final_observations) is not None:
            self._write_finals(t, given)
        final_info = outcome.final_info
        for key in self._final_keys:
            self._write_entry(t, final_info, key, True)
        for key in layout.info_rewards:
            self._write_entry(t, outcome.info, key, False)

    def _write_masks(self, t: int, outcome: SimulatorStep) -> None:
        source, actions, size = self._layout.mask_source, self._layout.actions, self._shape[1]
        if source in ("info", "observation"):
            given = raw_mask(None, source, outcome.observations, outcome.info)
        else:
            given = access.action_masks(self.envs.simulator)
        self.observations[MASK].write(t + 1, given, lambda masks: actions.read_masks(masks, size))
        if self.resets_later:  # after a termination nothing need be legal
            self.observations[MASK].rows[t + 1].logical_or_(self.terminated.rows[t][:, None])

    def _write_finals(self, t: int, given: Any) -> None:
        self.has_finals[t] = True
        for field in self._layout.fields:
            if field.key not in self.finals:
                self.finals[field.key] = Track(
                    torch.empty_like(self.observations[field.key].whole[1:])
                )
            track = self.finals[field.key]
            if not is_per_env(given):
                track.write_field(t, field, given)
                continue
            for row, each in enumerate(given):
                if each is not None:
                    track.rows[t][row].copy_(torch.from_numpy(field.read(each)))

    def _write_entry(self, t: int, info: Mapping[str, Any], key: str, is_final: bool) -> None:
        value, is_given = info_entry(info, key)
        if value is None:
            return
        if (track := self.entries.get((key, is_final))) is None:
            blank = torch.full(self._shape, torch.nan, device=self._device)
            track = self.entries[key, is_final] = Track(blank)
        size = self._shape[1]
        if isinstance(value, Tensor) and not value.ndim:
            value = value.expand(size)
        track.write(t, value, lambda _: read_info(info, key, size).astype(np.float32))
        if is_given is not None:
            track.rows[t].masked_fill_(~torch.as_tensor(is_given).to(self._device), torch.nan)
