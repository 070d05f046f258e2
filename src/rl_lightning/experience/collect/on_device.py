"""A rollout in a tensor simulator, during which the host waits for nothing."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, TypeGuard

import numpy as np
import torch
from gymnasium.vector import AutoresetMode
from torch import Tensor

from rl_lightning.envs.batched import access
from rl_lightning.envs.batched.batch import BatchedEnvs
from rl_lightning.envs.batched.reading import read_flags, read_info
from rl_lightning.envs.batched.simulator import Outcome, info_entry
from rl_lightning.envs.episode_metrics import reports_from
from rl_lightning.envs.masks import raw_mask
from rl_lightning.envs.observations import MASK, Field
from rl_lightning.envs.spaces import assemble, pick
from rl_lightning.envs.values import UnfitValue, first_row, read_rewards
from rl_lightning.envs.vector import EnvBatch
from rl_lightning.experience.collect.rollout import Rollout, diverged
from rl_lightning.networks.distributions import to_noise
from rl_lightning.networks.normalization import Tensors
from rl_lightning.networks.policy import Policy


def stays_on_device(envs: EnvBatch) -> TypeGuard[BatchedEnvs]:
    """Without autoreset, the host has to learn at each step which envs have ended."""
    if not isinstance(envs, BatchedEnvs) or envs.simulator.device is None:
        return False
    return envs.simulator.mode is not AutoresetMode.DISABLED


@torch.no_grad()
def device_rollout(
    envs: BatchedEnvs, policy: Policy[Any], first: Mapping[str, Any], memory: np.ndarray, steps: int
) -> Rollout:
    """`memory` is updated in place. Rewards and end flags go to the host once, at the end."""
    simulator, actions, device = envs.simulator, policy.actions, policy.device
    tape = _Tape(envs, first, steps, device)
    shape = steps, simulator.size, actions.noise_size
    if actions.mask_size:
        noise = to_noise(torch.rand(shape, device=device), actions)
    else:
        noise = torch.randn(shape, device=device)
    state = torch.from_numpy(memory).to(device) if policy.memory_size else None
    taken = []
    try:
        with policy.acting():
            for t in range(steps):
                raw, state = policy(tape.observations_at(t), state, noise[t])
                parts = policy.env_actions(raw)
                nested = {part.path: parts[part.key].to(simulator.device) for part in actions.parts}
                envs.steps += 1
                tape.write(t, simulator.step(assemble(nested)))
                taken.append(raw)
                if state is not None:
                    state = state * ~tape.starts_after(t)[:, None]
        if state is not None:
            memory[:] = state.numpy(force=True)
        return tape.finish(torch.stack(taken))
    except UnfitValue as error:
        raise envs.fault(error) from None


class _Tape:
    """Copies of what each step returned, since a simulator reuses its tensors."""

    def __init__(
        self, envs: BatchedEnvs, first: Mapping[str, Any], steps: int, device: torch.device
    ) -> None:
        self._envs, self._layout, self._size = envs, envs.layout, envs.simulator.size
        self._resets_later = envs.simulator.mode is AutoresetMode.NEXT_STEP
        self._observations: Tensors = {}
        for key, rows in first.items():
            rows = torch.as_tensor(rows).to(device)
            self._observations[key] = rows.new_empty((steps + 1, *rows.shape))
            self._observations[key][0] = rows
        self._finals: dict[int, Tensors] = {}
        self._new = lambda *shape, **kind: torch.empty((*shape, self._size), device=device, **kind)
        self._flags = self._new(steps, 2, dtype=torch.bool)
        self._rewards = torch.empty(steps, self._size, self._layout.reward_size, device=device)
        self._entries: dict[tuple[str, bool], Tensor] = {}
        """By key of `info`, and whether it is from before a reset. NaN where it was not given."""
        self._resetting = np.zeros(self._size, bool) if envs.resetting is None else envs.resetting
        self._first_resetting = torch.from_numpy(self._resetting).to(device)

    def observations_at(self, t: int) -> Tensors:
        return {key: rows[t] for key, rows in self._observations.items()}

    def starts_after(self, t: int) -> Tensor:
        if not self._resets_later:
            return self._flags[t].any(0)
        return self._flags[t].any(0) | (self._flags[t - 1].any(0) if t else self._first_resetting)

    def write(self, t: int, outcome: Outcome) -> None:
        layout, size = self._layout, self._size
        for field in layout.fields:
            _copy_field(self._observations[field.key][t + 1], field, outcome.observations)
        _copy(self._flags[t, 0], outcome.terminated, lambda flags: read_flags(flags, size))
        _copy(self._flags[t, 1], outcome.truncated, lambda flags: read_flags(flags, size))
        _copy(self._rewards[t], outcome.rewards, lambda rewards: read_rewards(rewards, size))
        if layout.mask_source is not None:
            self._write_masks(t, outcome)
        if not outcome.info:
            return
        if not self._resets_later and (given := outcome.final_observations) is not None:
            self._write_finals(t, given)
        for key in (*self._envs.metric_keys.values(), *layout.info_rewards):
            self._write_entry(t, outcome.final_info, key, True)
        for key in layout.info_rewards:
            self._write_entry(t, outcome.info, key, False)

    def _write_masks(self, t: int, outcome: Outcome) -> None:
        layout, masks = self._layout, self._observations[MASK][t + 1]
        if layout.mask_source == "method":
            given = access.action_masks(self._envs.simulator)
        else:
            given = raw_mask(None, layout.mask_source, outcome.observations, outcome.info)  # type: ignore[arg-type]
        _copy(masks, given, lambda masks: layout.actions.read_masks(masks, self._size))
        if self._resets_later:  # after a termination nothing need be legal
            masks |= self._flags[t, 0][:, None]

    def _write_finals(self, t: int, given: Any) -> None:
        finals = {
            f.key: torch.empty_like(self._observations[f.key][0]) for f in self._layout.fields
        }
        for field in self._layout.fields:
            if isinstance(given, list) or getattr(given, "dtype", None) == np.dtype(object):
                for row in (row for row, each in enumerate(given) if each is not None):
                    finals[field.key][row].copy_(torch.from_numpy(field.read(given[row])))
            else:
                _copy_field(finals[field.key], field, given)
        self._finals[t] = finals

    def _write_entry(self, t: int, info: Mapping[str, Any], key: str, is_final: bool) -> None:
        value, is_given = info_entry(info, key)
        if value is None:
            return
        if (key, is_final) not in self._entries:
            self._entries[key, is_final] = self._new(len(self._flags)).fill_(torch.nan)
        row = self._entries[key, is_final][t]
        if torch.is_tensor(value) and value.numel() == 1:
            value = value.reshape(1).expand(self._size)
        _copy(row, value, lambda _: read_info(info, key, self._size).astype(np.float32))
        if is_given is not None:
            row.masked_fill_(~torch.as_tensor(is_given).to(row.device), torch.nan)

    def finish(self, actions: Tensor) -> Rollout:
        envs = self._envs
        terminated, truncated = self._flags.numpy(force=True).swapaxes(0, 1).copy()
        valid = None
        if self._resets_later:
            valid = ~np.concatenate([self._resetting[None], (terminated | truncated)[:-1]])
            terminated, truncated = terminated & valid, truncated & valid
            envs.resetting = terminated[-1] | truncated[-1]
        ended = terminated | truncated
        entries = {name: rows.numpy(force=True) for name, rows in self._entries.items()}
        absent = np.full(ended.shape, np.nan, np.float32) if entries else None
        rewards = self._rewards.numpy(force=True).astype(np.float64)
        for key in self._layout.info_rewards:
            last, now = (entries.get((key, is_final), absent) for is_final in (True, False))
            column = np.zeros(ended.shape) if absent is None else np.where(ended, last, now)
            rewards = np.dstack([rewards, np.where(np.isnan(column), 0.0, column)])
        if valid is not None:
            rewards[~valid] = 0.0
        self._check(rewards, actions)
        given = {
            n: entries[k, True][ended] for n, k in envs.metric_keys.items() if (k, True) in entries
        }
        envs.reports += reports_from(given) if given else [{}] * np.count_nonzero(ended)
        finals = self._final_observations(ended, truncated & ~terminated)
        return Rollout(self._observations, actions, rewards, terminated, truncated, finals, valid)  # type: ignore[arg-type]

    def _final_observations(self, ended: np.ndarray, cut: np.ndarray) -> Tensors:
        steps, envs = ended.nonzero()
        if not self._resets_later and set(cut.any(1).nonzero()[0].tolist()) - self._finals.keys():
            self._envs.say_finals_are_missing()
        index = torch.from_numpy(np.stack([steps, envs])).to(self._flags.device)
        at = index[0] + self._resets_later, index[1]
        finals = {key: rows[at] for key, rows in self._observations.items()}
        bounds = np.searchsorted(steps, np.arange(len(ended) + 1))
        for t, given in self._finals.items():
            if bounds[t] < bounds[t + 1]:
                episodes = slice(bounds[t], bounds[t + 1])
                for key, rows in given.items():
                    finals[key][episodes] = rows.index_select(0, index[1, episodes])
        return finals

    def _check(self, rewards: np.ndarray, actions: Tensor) -> None:
        """One sum tells whether all is finite. If not, the host finds the step at fault."""
        floats = [rows for rows in self._observations.values() if rows.is_floating_point()]
        total = float(sum(rows.sum() for rows in (actions, *floats))) + rewards.sum()
        layout, masks = self._layout, self._observations.get(MASK)
        legal = np.ones(rewards.shape[:2], bool)
        if layout.mask_source is not None and masks is not None:
            legal = layout.actions.legal_rows(masks[1:].numpy(force=True))
        if np.isfinite(total) and legal.all():
            return
        last_step = self._envs.steps
        for t in range(len(rewards)):
            self._envs.steps = last_step - len(rewards) + t + 1
            if not actions[t].isfinite().all():
                raise diverged()
            for field in layout.fields:
                replace(field, path=()).read_batch(self._observations[field.key][t + 1])
            read_rewards(rewards[t], self._size)
            if not legal[t].all():
                raise UnfitValue("an action mask with no legal action", first_row(~legal[t]))


def _copy(target: Tensor, value: Any, read_on_host: Callable[[Any], np.ndarray]) -> None:
    """Anything but a tensor of the right size takes the slow way, which also checks it."""
    if not (
        torch.is_tensor(value) and value.numel() == target.numel() and len(value) == len(target)
    ):
        value = torch.from_numpy(np.ascontiguousarray(read_on_host(value)))
    target.copy_(value.reshape(target.shape))


def _copy_field(target: Tensor, field: Field, observations: Any) -> None:
    try:
        value = pick(observations, field.path)
    except (LookupError, TypeError):
        value = None
    is_lossless = torch.is_tensor(value) and (
        target.is_floating_point() or value.dtype == target.dtype
    )
    if not (is_lossless and value.shape == target.shape):
        value = torch.from_numpy(field.read_batch(observations, len(target)))
    target.copy_(value)
