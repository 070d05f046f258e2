"""Returns, lengths and reported numbers of the episodes played in training."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rl_lightning.core.devices import widest_float
from rl_lightning.envs.episode_metrics import COST, SUCCESS_RATE, Columns, joined
from rl_lightning.envs.source import EnvInfo
from rl_lightning.experience.collect.rollout import Rollout
from rl_lightning.experience.iterations import Mean
from rl_lightning.functional.by_device import running_totals

_MOST_UNREAD_ROWS = 10_000


class EpisodeStats:
    """Running sums on the simulator's device, which the host reads at an epoch's end."""

    def __init__(self, info: EnvInfo, device: torch.device, costs: Sequence[str] = ()) -> None:
        """`costs` name the last columns of the rewards."""
        self._info, self._device, self.has_success = info, device, info.reports_success
        self._summed = {f"rollout/{COST}{key}": n - len(costs) for n, key in enumerate(costs)}
        self._costs = slice(3, 3 + len(costs))
        self._unread: list[tuple[Tensor, Tensor, Tensor, Tensor | None]] = []
        self._reports: list[Columns] = []
        self.follow_streams({})
        self._is_first: Tensor | None = None
        """Which envs are in the episode that a reset began, if that may be a part of one."""

    def follow_streams(self, columns: Mapping[str, int]) -> None:
        """Keep a return for each of these columns of the rewards, by the stream's name."""
        self._summed |= {f"stream/{name}/episode_return": at for name, at in columns.items()}
        width, dtype = 2 + len(self._summed), widest_float(self._device)
        self._running = torch.zeros(self._info.rows, width, dtype=dtype, device=self._device)
        self._undiscounted = torch.ones(width, device=self._device)
        self._sums = self._latest = self._running.new_zeros(1 + width)
        """The number of finished episodes, and the sum of each of their totals."""

    @property
    def running(self) -> Tensor:
        """The return, length, costs and stream returns of each episode in progress."""
        self._add_up()
        return self._running

    def longest_running(self) -> int:
        """Return the length of the longest episode in progress."""
        return int(self.running[:, 1].max())

    def start_episodes(self, *, are_whole: bool) -> None:
        """Zero the running sums, for episodes that have just been reset."""
        self.running.zero_()
        self._starts_whole, self._is_first = are_whole, None
        if self._info.device is not None and (self._info.max_episode_steps or not are_whole):
            self._is_first = torch.ones(self._info.rows, dtype=torch.bool, device=self._device)

    def restore(self, totals: np.ndarray, is_first: np.ndarray | None) -> None:
        """Restore the running sums from a snapshot."""
        self.running[:, : totals.shape[1]] = (
            torch.tensor(totals).to(self._running.dtype).to(self._device)
        )
        self._is_first = None if is_first is None else torch.tensor(is_first).to(self._device)

    def snapshot(self) -> dict[str, Any]:
        """Return the running sums, for a checkpoint."""
        totals = self.running.numpy(force=True).copy()
        is_first = None if self._is_first is None else self._is_first.numpy(force=True).copy()
        return {"totals": totals, "is_first": is_first}

    def add(self, rollout: Rollout) -> None:
        """Take a rollout.

        It is summed only when needed, as some algorithms collect single steps.
        """
        self._unread.append((rollout.rewards, rollout.terminated, rollout.ended, rollout.valid))
        if len(self._unread) * rollout.ended.numel() > _MOST_UNREAD_ROWS:
            self._add_up()

    def _add_up(self) -> None:
        if not self._unread:
            return
        (*parts, valid), self._unread = zip(*self._unread, strict=True), []
        rewards, terminated, ended = map(torch.cat, parts)
        steps = torch.ones_like(ended) if valid[0] is None else torch.cat(valid)
        own = rewards[..., : self._info.reward_size].sum(2)
        terms = torch.stack([own, steps, *(rewards[..., at] for at in self._summed.values())], 2)
        totals = running_totals(terms, ended[..., None], self._undiscounted, self._running)
        counted = ended & ~self._are_parts(totals[..., 1], terminated, ended)
        weights = counted.flatten().to(totals.dtype)
        self._latest = torch.cat([weights.sum(0, keepdim=True), weights @ totals.flatten(0, 1)])
        self._sums = self._sums + self._latest

    def _are_parts(self, lengths: Tensor, terminated: Tensor, ended: Tensor) -> Tensor:
        """Flag the partial first episodes of a simulator that starts each env's clock at random."""
        if self._is_first is None:
            return ended & False
        ends_so_far = ended.cumsum(0)
        is_first = self._is_first & (ends_so_far == 1)
        self._is_first = self._is_first & (ends_so_far[-1] == 0)
        if not self._starts_whole:
            return is_first
        return is_first & ~terminated & (lengths < (self._info.max_episode_steps or 0))

    def latest_costs(self) -> tuple[Tensor, Tensor]:
        """Return how many episodes the last `add` ended, and the sum of each of their costs."""
        self._add_up()
        return self._latest[0], self._latest[self._costs]

    def add_reports(self, reports: Sequence[Columns]) -> None:
        """Keep the numbers that finished episodes reported in their `info`."""
        self._reports += reports

    def take_metrics(self) -> dict[str, Mean]:
        """Return the means over the episodes since the last call, by their logged names."""
        self._add_up()
        (count, *sums), self._sums = self._sums.tolist(), torch.zeros_like(self._sums)
        reported, self._reports = joined(self._reports, self.has_success), []
        self.has_success |= SUCCESS_RATE in reported
        names = ["rollout/episode_return", "rollout/episode_length", *self._summed]
        totals = zip(names, sums, strict=True) if count else ()
        return {name: Mean(total / count, count) for name, total in totals} | {
            f"rollout/{name}": Mean(float(each.mean()), len(each))
            for name, each in reported.items()
        }
