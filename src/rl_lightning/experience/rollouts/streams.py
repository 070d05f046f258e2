"""Reward streams: the rewards that each value head learns, and how their advantages join."""

import difflib
import re
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from rl_lightning.core.distributed import notify
from rl_lightning.core.validation import SettingError
from rl_lightning.envs.episode_metrics import COST
from rl_lightning.envs.source import EnvInfo
from rl_lightning.experience.collect.rollout import Rollout
from rl_lightning.experience.limits import Limits, penalized
from rl_lightning.experience.rollouts.config import RewardStream
from rl_lightning.functional.by_device import running_totals
from rl_lightning.networks.normalization import CLIP, RewardUnit, RunningMoments


class RewardStreams(nn.Module):
    """The rewards that an on-policy algorithm learns from, each with its own discount and unit."""

    gammas: Tensor
    _episodic: Tensor
    _is_of_env: Tensor
    _is_scaled: Tensor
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
        self._of_env = [source in ("reward", "info") for source in self._sources]
        scaled = [scale or source == "curiosity" for source in self._sources]
        episodic = [
            each.source != "curiosity" if each.episodic is None else each.episodic
            for each in named.values()
        ]
        self._scales_any, self._all_episodic = any(scaled), all(episodic)
        constants = {
            "weights": [float(each.weight) for each in named.values()],
            "gammas": [float(gamma if x.gamma is None else x.gamma) for x in named.values()],
            "_episodic": episodic,
            "_is_of_env": self._of_env,
            "_is_scaled": scaled,
        }
        for name, values in constants.items():  # floats, as weight averaging takes every buffer
            self.register_buffer(name, torch.tensor(values).float(), persistent=False)
        self.spread = RunningMoments((len(named),))

    def _column(self, name: str, stream: RewardStream, info: EnvInfo) -> int:
        if not re.fullmatch(r"[\w-]+", name, re.ASCII):
            raise SettingError(f"streams.{name}", "a name may have letters, digits, _ and -")
        if stream.source in ("curiosity", "imitation"):
            return 0  # overwritten with the objective's reward
        if stream.source == "info":
            if (key := stream.key or name) not in info.info_keys and not info.is_attached:
                lacks = f"the first step's info has no {key}"
                if near := difflib.get_close_matches(key, map(str, info.info_keys), 1, 0.8):
                    raise SettingError(f"streams.{name}.key", f"{lacks}; did you mean {near[0]}?")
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
        """Whether a stream is paid by curiosity."""
        return "curiosity" in self._sources

    @property
    def has_imitation(self) -> bool:
        """Whether a stream is paid by GAIL's discriminator."""
        return "imitation" in self._sources

    @property
    def columns_by_name(self) -> dict[str, int]:
        """The reward column of each of the env's own streams, if there are several."""
        streams = zip(self.names, self._of_env, self._columns, strict=True)
        own = {name: column for name, is_own, column in streams if is_own}
        return own if len(self.names[: self.costs.start]) > 1 else {}

    def rewards(self, rollout: Rollout, intrinsic: Mapping[str, Tensor]) -> Tensor:
        """Return [steps, envs, streams].

        `intrinsic` has, by source, a reward for each valid row.
        """
        given, rows = rollout.rewards, rollout.valid_rows() if intrinsic else None
        if not intrinsic and self._columns == list(range(given.shape[2])):
            return given
        columns = []
        for column, source in zip(self._columns, self._sources, strict=True):
            own = intrinsic[source].float() if source in intrinsic else given[..., column]
            if source in intrinsic and rows is not None:
                own = own.new_zeros(rollout.ended.numel()).index_copy(0, rows, own)
            columns.append(own.view_as(rollout.ended))
        return torch.stack(columns, 2)

    def ends(self, rollout: Rollout) -> tuple[Tensor, Tensor]:
        """Return where each stream's return terminates, and where it ends in any way."""
        terminated, ended = rollout.terminated.unsqueeze(2), rollout.ended.unsqueeze(2)
        if self._all_episodic and len(self.names) == 1:
            return terminated, ended
        # A stream that termination does not end runs on into the next episode.
        episodic = self._episodic > 0
        return terminated & episodic, ended & (episodic | ~terminated)

    def units(self, rewards: Tensor, unit: RewardUnit | None) -> Tensor | None:
        """Update `unit`, and give that of each stream, or None if all are 1.

        The environment's own streams share one, so that their weights still hold.
        """
        if unit is None and self.limits is None:
            return None
        size = rewards.new_ones(())
        if unit is not None:
            unit.observe(rewards if all(self._of_env) else rewards * self._is_of_env)
            size = unit.size
        units = size.where(self._is_of_env > 0, 1.0)
        if self.limits:
            units = torch.cat([units[: self.costs.start], size * self.limits.cost_per_reward])
        return units

    def join(self, advantages: Tensor) -> Tensor:
        """Return Σ weightₖ Aₖ over the last axis, less any costs."""
        joined = advantages @ self.weights
        if self.limits is None:
            return joined
        return penalized(joined, advantages[..., self.costs], self.limits.multipliers)

    def scale(
        self,
        rewards: Tensor,
        ended: Tensor,
        discounts: Tensor,
        carried: Tensor,
        valid: Tensor | None,
    ) -> Tensor:
        """Divide the streams that ask for it by the deviation of their discounted sums.

        Subtracting a mean would change which policy is best.
        """
        if not self._scales_any:
            return rewards
        self.spread.update(running_totals(rewards, ended, discounts, carried), valid)
        # Without the floor, rewards that are large and nearly constant would all be clipped alike.
        spread = self.spread.std.maximum(self.spread.mean.abs() * (2 / CLIP))
        return (rewards / spread).clamp(-CLIP, CLIP).where(self._is_scaled > 0, rewards)
