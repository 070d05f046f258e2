"""Returns, lengths and reported numbers of the episodes played in training."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rl_lightning.envs.episode_metrics import COST, SUCCESS_RATE, Columns, joined
from rl_lightning.experience.collect.rollout import Rollout
from rl_lightning.functional.returns import running_totals

_MOST_UNREAD_ROWS = 10_000


class EpisodeLog:
    def __init__(
        self, envs: int, reward_size: int = 1, has_success: bool = False, costs: Sequence[str] = ()
    ) -> None:
        """`costs` name the last columns of the rewards."""
        self._running = np.zeros((envs, 2 + len(costs)))
        self._unread: list[tuple[Any, ...]] = []
        self.has_success = has_success
        self._reward_size = reward_size
        self._summed = {f"rollout/{COST}{key}": n - len(costs) for n, key in enumerate(costs)}
        self._costs = slice(2, 2 + len(costs))
        self._finished: list[np.ndarray] = []
        self._reports: list[Columns] = []

    def follow_streams(self, columns: Mapping[str, int]) -> None:
        """Also sum these columns of the rewards, by the stream's name."""
        self._summed |= {f"stream/{name}/episode_return": at for name, at in columns.items()}
        self._running = np.zeros((len(self._running), 2 + len(self._summed)))

    @property
    def running(self) -> np.ndarray:
        """Of each episode in progress: its return, length and costs, and each stream's return."""
        self._add_up()
        return self._running

    def add(self, rollout: Rollout) -> None:
        """The sums wait until they are needed, as some algorithms collect one step at a time."""
        self._unread.append((rollout.rewards, rollout.terminated, rollout.truncated, rollout.valid))
        if len(self._unread) * rollout.terminated.size > _MOST_UNREAD_ROWS:
            self._add_up()

    def _add_up(self) -> None:
        if not self._unread:
            return
        *parts, valid = zip(*self._unread, strict=True)
        rewards, terminated, truncated = map(np.concatenate, parts)
        ended, width, self._unread = terminated | truncated, self._running.shape[1], []
        terms, ends = np.empty((*ended.shape, width)), np.empty((*ended.shape, width), bool)
        own = rewards[..., : self._reward_size]
        terms[..., 0] = own[..., 0] if self._reward_size == 1 else own.sum(2)
        terms[..., 1] = 1 if valid[0] is None else np.concatenate(valid)
        for index, column in enumerate(self._summed.values(), 2):
            terms[..., index] = rewards[..., column]
        for index in range(width):
            ends[..., index] = ended
        totals = running_totals(terms, ends, np.ones(width), self._running)
        self._finished.append(totals.reshape(-1, width)[np.flatnonzero(ended)])

    def latest_costs(self) -> np.ndarray:
        """[episodes, costs], of those that ended since the last call. Call it after each `add`."""
        self._add_up()
        return self._finished[-1][:, self._costs]

    def add_reports(self, reports: Sequence[Columns]) -> None:
        self._reports += reports

    def take_metrics(self) -> dict[str, np.ndarray]:
        """Under the names that they are logged by, a value for each episode since the last call."""
        names = ["rollout/episode_return", "rollout/episode_length", *self._summed]
        reported, self._reports = joined(self._reports, self.has_success), []
        self.has_success |= SUCCESS_RATE in reported
        totals = np.concatenate([self.running[:0], *self._finished])
        self._finished = []
        return dict(zip(names, totals.T, strict=True)) | {
            f"rollout/{name}": values for name, values in reported.items()
        }
