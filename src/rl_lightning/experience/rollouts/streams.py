"""Each stream's rewards, and from those and the values its advantages and targets."""

import difflib
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rl_lightning.core.distributed import notify
from rl_lightning.core.validation import SettingError
from rl_lightning.envs.episode_metrics import COST
from rl_lightning.envs.source import EnvInfo
from rl_lightning.experience.collect.rollout import Rollout
from rl_lightning.experience.limits import Limits
from rl_lightning.experience.rollouts.config import RewardStream, RolloutConfig
from rl_lightning.functional.returns import (
    explained_variance,
    generalized_advantages,
    running_totals,
)
from rl_lightning.networks.critics import ValueCritic
from rl_lightning.networks.normalization import CLIP, RewardUnit, RunningMoments


class RewardStreams(nn.Module):
    weights: Tensor
    """Of each of `names` in the advantage. As an `nn.Parameter`, it is learned and saved."""

    def __init__(
        self,
        streams: Mapping[str, RewardStream],
        gamma: float,
        scale: bool,
        info: EnvInfo,
        limits: Limits | None = None,
    ) -> None:
        super().__init__()
        if not streams and info.reward_size > 1:
            raise SettingError(
                "streams",
                f"the reward has {info.reward_size} entries; name a stream for each index, "
                "or if each is an agent's, set env.agents.from_tuples",
            )
        # Sorted, since the value heads must not depend on the order of keys in a file.
        named = dict(sorted(streams.items())) or {"reward": RewardStream()}
        self.limits, costs = limits, limits.keys if limits else ()
        self.info_keys = tuple(s.key or name for name, s in named.items() if s.source == "info")
        self._columns = [self._column(name, stream, info) for name, stream in named.items()]
        self._sources: list[str] = [stream.source for stream in named.values()]
        # A cost is one more stream, and its multiplier stands in for a weight.
        self._columns += range(-len(costs), 0)
        self._sources += ["cost"] * len(costs)
        self.costs = slice(len(named), None)
        named |= {COST + key: RewardStream(weight=0.0) for key in costs}
        self.names, self.are_named = list(named), bool(streams or costs)
        self.is_of_env = np.isin(self._sources, ("reward", "info"))
        self._scaled = np.array([scale or source == "curiosity" for source in self._sources])
        self._scales_any = bool(self._scaled.any())
        self.gammas = np.array([gamma if s.gamma is None else s.gamma for s in named.values()])
        weights = np.array([stream.weight for stream in named.values()])
        self.register_buffer("weights", torch.from_numpy(weights).float(), persistent=False)
        self._rounding = weights - weights.astype(np.float32)  # the host joins in float64
        self.episodic = np.array(
            [s.source != "curiosity" if s.episodic is None else s.episodic for s in named.values()]
        )
        self.spread = RunningMoments((len(named),))

    def _column(self, name: str, stream: RewardStream, info: EnvInfo) -> int:
        if not re.fullmatch(r"[\w-]+", name, re.ASCII):
            raise SettingError(f"streams.{name}", "a name may have letters, digits, _ and -")
        if stream.source in ("curiosity", "imitation"):
            return 0  # overwritten with the objective's reward
        if stream.source == "info":
            if (key := stream.key or name) not in info.info_keys:
                lacks = f"the first step's info has no {key}"
                for near in difflib.get_close_matches(key, map(str, info.info_keys), 1, 0.8):
                    raise SettingError(f"streams.{name}.key", f"{lacks}; did you mean {near}?")
                notify(f"streams.{name}: {lacks}. Steps that lack it count as 0.")
            return info.reward_size + self.info_keys.index(key)
        if (stream.index is None and info.reward_size > 1) or (
            stream.index or 0
        ) >= info.reward_size:
            raise SettingError(
                f"streams.{name}.index",
                f"should be from 0 to {info.reward_size - 1} for this reward",
            )
        return stream.index or 0

    @property
    def has_curiosity(self) -> bool:
        return "curiosity" in self._sources

    @property
    def has_imitation(self) -> bool:
        return "imitation" in self._sources

    @property
    def columns_by_name(self) -> dict[str, int]:
        """Of the environment's own streams, if there are several rewards."""
        streams = zip(self.names, self.is_of_env, self._columns, strict=True)
        own = {name: column for name, is_own, column in streams if is_own}
        return own if len(self.names[: self.costs.start]) > 1 else {}

    def rewards(
        self,
        columns: np.ndarray,
        intrinsic: Mapping[str, np.ndarray],
        valid: np.ndarray | None = None,
    ) -> np.ndarray:
        """[steps, envs, streams]. `intrinsic` has, by source, a reward for each valid row."""
        rewards = columns.take(self._columns, 2)
        for index, source in enumerate(self._sources):
            if source in intrinsic:
                rewards[..., index] = 0.0
                rewards[..., index][
                    np.ones(columns.shape[:2], bool) if valid is None else valid
                ] = intrinsic[source]
        return rewards

    def join(self, advantages: Any) -> Any:
        """Σ weightₖ Aₖ, over the last axis of an array or a tensor."""
        if isinstance(advantages, np.ndarray):
            joined = advantages @ (self.weights.numpy(force=True) + self._rounding)
        else:
            joined = advantages @ self.weights
        if self.limits is None:
            return joined
        multipliers = like(self.limits.multipliers, advantages)
        return self.limits.penalized(joined, advantages[..., self.costs], multipliers)

    def scale(
        self,
        rewards: np.ndarray,
        ended: np.ndarray,
        carried: np.ndarray,
        valid: np.ndarray | None = None,
    ) -> np.ndarray:
        """Subtracting a mean would change which policy is best, so this only divides."""
        if not self._scales_any:
            return rewards
        totals = running_totals(rewards, ended, self.gammas, carried)
        self.spread.update(totals if valid is None else totals[valid])
        # Without the floor, rewards that are large and nearly constant would all be clipped alike.
        spread = self.spread.std.maximum(self.spread.mean.abs() * (2 / CLIP))
        scaled = (rewards / spread.numpy(force=True)).clip(-CLIP, CLIP)
        return np.where(self._scaled, scaled, rewards)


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
        unit: RewardUnit | None,
    ) -> None:
        self._unit = unit
        self._critic, self._streams, self._config, self._record = critic, streams, config, record
        self.discounted_sums = np.zeros((envs, len(streams.names)))

    def __call__(
        self, rollout: Rollout, intrinsic: Mapping[str, np.ndarray], values: Any, next_values: Any
    ) -> dict[str, Any]:
        """Columns for each row. The values are flat, and decide where the work is done."""
        streams, valid, count = self._streams, rollout.valid, len(values)
        rewards = streams.rewards(rollout.rewards, intrinsic, valid)
        # A stream that termination does not end runs on into the next episode.
        terminated = rollout.terminated[..., None] & streams.episodic
        ended = terminated | (rollout.truncated & ~rollout.terminated)[..., None]
        units = self._units(rewards, valid)
        scaled = streams.scale(
            rewards / units if self._unit or streams.limits else rewards,
            ended,
            self.discounted_sums,
            valid,
        )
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
        self._report(rewards.reshape(count, -1)[rows], values[chosen], targets[chosen], units)
        weighted = streams.join(advantages).reshape(count)
        if isinstance(values, np.ndarray):
            weighted, targets = weighted.astype(np.float32), targets.astype(np.float32)
        return {"advantages": weighted, "values": values, "targets": targets}

    def _units(self, rewards: np.ndarray, valid: np.ndarray | None) -> np.ndarray:
        """Of each stream. The environment's own share one, so that their weights still hold."""
        streams, size = self._streams, 1.0
        if self._unit is not None:
            self._unit.follow(
                (rewards if valid is None else rewards[valid])[..., streams.is_of_env]
            )
            size = self._unit.size
        units = np.where(streams.is_of_env, size, 1.0)
        if streams.limits:
            units[streams.costs] = size * streams.limits.cost_per_reward
        return units.astype(rewards.dtype)

    def _report(self, rewards: np.ndarray, values: Any, targets: Any, units: np.ndarray) -> None:
        for index, name in enumerate(self._streams.names if len(values) else ()):
            fit = (
                explained_variance(values[:, index], targets[:, index]) if len(values) > 1 else None
            )
            metrics = {"value/explained_variance": fit}
            if self._streams.are_named:
                metrics[f"stream/{name}/reward"] = rewards[:, index].mean()
                metrics[f"stream/{name}/value"] = float(values[:, index].mean()) * units[index]
                metrics[f"stream/{name}/explained_variance"] = fit
            self._record({key: value for key, value in metrics.items() if value is not None})
