"""From a rollout's rewards and values to advantages and targets, as arrays or on a device."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from rl_lightning.experience.collect.rollout import Rollout
from rl_lightning.experience.rollouts.config import RolloutConfig
from rl_lightning.experience.rollouts.streams import RewardStreams
from rl_lightning.functional.returns import explained_variance, generalized_advantages
from rl_lightning.networks.critics import ValueCritic


def like(array: np.ndarray, other: Any) -> Any:
    """The array itself, or a tensor of it on the device of `other` if that is a tensor."""
    if isinstance(other, np.ndarray):
        return array
    array = array.astype(np.float32) if array.dtype == np.float64 else array
    return torch.from_numpy(array).to(other.device)


def next_rows(shape: tuple[int, ...], valid: np.ndarray | None) -> np.ndarray:
    """For each row of a flat rollout, that of its env's next valid observation or else its last."""
    steps, envs = shape
    if valid is None:
        return np.arange(envs, (steps + 1) * envs)
    following = np.full(shape, steps)
    following[:-1] = np.where(valid[1:], np.arange(1, steps)[:, None], steps)
    following = np.minimum.accumulate(following[::-1])[::-1]
    return (following * envs + np.arange(envs)).ravel()


class Estimator:
    def __init__(
        self,
        critic: ValueCritic,
        streams: RewardStreams,
        config: RolloutConfig,
        envs: int,
        record: Callable[[dict[str, Any]], None],
    ) -> None:
        self._critic, self._streams, self._config, self._record = critic, streams, config, record
        self.discounted_sums = np.zeros((envs, len(streams.names)))

    def __call__(
        self, rollout: Rollout, paid: Mapping[str, np.ndarray], values: Any, next_values: Any
    ) -> dict[str, Any]:
        """Columns for each row. The values are flat, and decide where the work is done."""
        streams, valid, count = self._streams, rollout.valid, len(values)
        rewards = streams.rewards(rollout.rewards, paid, valid)
        # A stream that termination does not end runs on into the next episode.
        terminated = rollout.terminated[..., None] & streams.episodic
        ended = terminated | (rollout.truncated & ~rollout.terminated)[..., None]
        scaled = streams.scale(rewards, ended, self.discounted_sums, valid)
        if valid is not None:  # such a stream bootstraps across invalid rows
            ended[:-1] |= ~valid[1:, :, None]
        advantages = generalized_advantages(
            rewards=like(scaled, values),
            values=values.reshape(rewards.shape),
            next_values=next_values.reshape(rewards.shape),
            terminated=like(terminated, values),
            ended=like(ended, values),
            gamma=like(streams.gammas, values),
            gae_lambda=self._config.gae_lambda,
            horizon=self._config.n_steps,
        )
        targets = advantages.reshape(count, -1) + values
        rows: Any = slice(None) if valid is None else np.flatnonzero(valid)
        chosen = rows if valid is None else like(rows, values)
        if self._config.normalize_returns:
            self._critic.follow_returns(targets[chosen])
        self._report(rewards.reshape(count, -1)[rows], values[chosen], targets[chosen])
        weighted = (advantages @ like(streams.weights, values)).reshape(count)
        if isinstance(values, np.ndarray):
            weighted, targets = weighted.astype(np.float32), targets.astype(np.float32)
        return {"advantages": weighted, "values": values, "targets": targets}

    def _report(self, rewards: np.ndarray, values: Any, targets: Any) -> None:
        for index, name in enumerate(self._streams.names):
            fit = (
                explained_variance(values[:, index], targets[:, index]) if len(values) > 1 else None
            )
            metrics = {"value/explained_variance": fit}
            if self._streams.are_named:
                metrics[f"stream/{name}/reward"] = rewards[:, index].mean()
                metrics[f"stream/{name}/value"] = float(values[:, index].mean())
                metrics[f"stream/{name}/explained_variance"] = fit
            self._record({key: value for key, value in metrics.items() if value is not None})
