"""Running statistics, which agree across ranks."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rl_lightning.core.distributed import gather
from rl_lightning.networks.config import NetworkConfig
from rl_lightning.spaces.entities import EntityField
from rl_lightning.spaces.fields import Field

Tensors = dict[str, Tensor]

CLIP = 10.0
_SMALLEST_VARIANCE = 1e-8
# In any units: the share of a mean that float32 resolves, and a variance that it still holds.
_RESOLUTION, _TINY_VARIANCE = 1e-7, 1e-32
_SMALL_SHARE = 2.0**-12  # rounding to float32 starts to swallow a batch that weighs less than this


def _merged(mean: Any, variance: Any, added_mean: Any, added_variance: Any, share: Any) -> Any:
    """The moments of two sets, the second `share` of both (Chan et al., 1979)."""
    shift = added_mean - mean
    variance = (1 - share) * (variance + share * shift**2) + share * added_variance
    return mean + share * shift, variance


class RunningMoments(nn.Module):
    """The mean and standard deviation of everything seen so far."""

    mean: Tensor
    std: Tensor
    count: Tensor
    remainder: Tensor
    """What `mean` and `std` lost to rounding. A state dict has it only once it is in use."""

    def __init__(self, shape: tuple[int, ...], unit_free: bool = False) -> None:
        """If `unit_free`, it assumes no size, and turns everything into 0 until it has a sample."""
        super().__init__()
        self._floors = (_RESOLUTION, _TINY_VARIANCE) if unit_free else (0.0, _SMALLEST_VARIANCE)
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("std", torch.full(shape, math.inf if unit_free else 1.0))
        self.register_buffer("count", torch.zeros((), dtype=torch.int64))
        self.register_buffer("remainder", torch.zeros(2, *shape), persistent=False)
        self.register_state_dict_post_hook(_save_remainder)
        self.register_load_state_dict_pre_hook(_load_remainder)

    @torch.no_grad()
    def update(self, samples: np.ndarray | Tensor) -> None:
        """Merge in every rank's samples. All ranks must call this together.

        In one process, a tensor is merged on this module's device, and the host waits for nothing.
        """
        samples = samples.reshape(-1, *self.mean.shape)
        if isinstance(samples, np.ndarray):
            self._update_on_host(samples)
        elif torch.distributed.is_available() and torch.distributed.is_initialized():
            self._update_on_host(samples.float().numpy(force=True))
        elif len(samples):
            self._update_on_device(samples)

    def _update_on_host(self, samples: np.ndarray) -> None:
        samples = samples.astype(np.float64)
        ours = (len(samples), samples.mean(0), samples.var(0)) if len(samples) else None
        batches = [batch for batch in gather(ours) if batch is not None]
        if not batches:
            return
        count = count_before = int(self.count)
        mean, std = self.remainder.numpy(force=True).astype(np.float64)
        mean = mean + self.mean.numpy(force=True)
        variance = (std + self.std.numpy(force=True)) ** 2 if count else 0.0
        for added, added_mean, added_variance in batches:
            count += added
            mean, variance = _merged(mean, variance, added_mean, added_variance, added / count)
        exact = np.array([mean, np.sqrt(np.maximum(variance, self._least_variance(mean)))])
        is_small = count - count_before < _SMALL_SHARE * count
        self.mean.copy_(torch.from_numpy(exact[0, ...]))
        self.std.copy_(torch.from_numpy(exact[1, ...]))
        self.remainder.copy_(torch.from_numpy((exact - exact.astype(np.float32)) * is_small))
        self.count.fill_(count)

    def _update_on_device(self, samples: Tensor) -> None:
        dtype = torch.float32 if self.mean.device.type == "mps" else torch.float64
        added_variance, added_mean = torch.var_mean(
            samples.to(self.mean.device, dtype), 0, correction=0
        )
        mean, std = torch.stack([self.mean, self.std]).to(dtype) + self.remainder
        self.count += len(samples)
        share = len(samples) / self.count.to(dtype)
        mean, variance = _merged(
            mean, std.nan_to_num(posinf=0) ** 2, added_mean, added_variance, share
        )
        exact = torch.stack([mean, variance.maximum(self._least_variance(mean)).sqrt()])
        self.mean.copy_(exact[0])
        self.std.copy_(exact[1])
        self.remainder.copy_(exact - torch.stack([self.mean, self.std]))

    def _least_variance(self, mean: Any) -> Any:
        relative, absolute = self._floors
        return (relative * mean) ** 2 + absolute

    def forward(self, values: Tensor) -> Tensor:
        return (values - self.mean) / self.std


def _save_remainder(module: RunningMoments, state: dict[str, Any], prefix: str, *_: Any) -> None:
    if module.remainder.any():
        state[f"{prefix}remainder"] = module.remainder


def _load_remainder(module: RunningMoments, state: dict[str, Any], prefix: str, *_: Any) -> None:
    module.remainder.copy_(state.pop(f"{prefix}remainder", torch.zeros(())))


class RewardUnit(RunningMoments):
    """The root mean square of the rewards so far, but for zeros, so that a rare one counts as 1."""

    def __init__(self) -> None:
        super().__init__((), unit_free=True)
        self.size, self.std[...] = 1.0, 1.0
        self.register_load_state_dict_post_hook(type(self)._measure)

    def follow(self, rewards: np.ndarray) -> None:
        """All ranks must call this together."""
        self.update(rewards[rewards != 0])
        self._measure()

    def _measure(self, *_: Any) -> None:
        self.size = math.hypot(self.mean, self.std) if self.count else 1.0


class ReturnUnit(RewardUnit):
    """A third of the largest return so far, so that atoms on ±5 leave room for better ones."""

    peak: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("peak", torch.zeros(()))

    def follow(self, rewards: np.ndarray) -> None:
        """Takes rewards, or discounted sums of them."""
        self.peak.clamp_(min=max(gather(float(np.abs(rewards).max(initial=0)))))
        self._measure()

    def _measure(self, *_: Any) -> None:
        self.size = float(self.peak) / 3 or 1.0


class _EntityMoments(RunningMoments):
    """Of each feature, over all entities and whatever their place; and likewise over all edges."""

    def __init__(self, field: EntityField, unit_free: bool) -> None:
        super().__init__((field.width,), unit_free)
        self._field = field
        self.edges = (
            RunningMoments((field.edge_width - 1,), unit_free) if field.edge_features else None
        )

    def update(self, samples: Any) -> None:
        flags, features, edges = self._field.split(samples)
        super().update(features[flags > 0])
        if self.edges is not None:
            edges = edges[edges[..., 0] > 0]
            self.edges.update(edges[:, 1:] / edges[:, :1])

    def forward(self, values: Tensor) -> Tensor:
        flags, features, edges = self._field.split(values)
        if self.edges is not None:
            counts = edges[..., :1]
            edges = torch.cat(
                [counts, (edges[..., 1:] - counts * self.edges.mean) / self.edges.std], -1
            )
        columns = [flags[..., None], super().forward(features) * flags[..., None]]
        return torch.cat([*columns, edges.flatten(-2)] if self._field.edge_width else columns, -1)


class ObservationNormalizer(nn.Module):
    """Standardises the given fields, and passes any other key through."""

    def __init__(self, fields: Sequence[Field], unit_free: bool = False) -> None:
        super().__init__()
        self.keys, self._is_unit_free = [field.key for field in fields], unit_free
        self.moments = nn.ModuleList(
            _EntityMoments(f, unit_free)
            if isinstance(f, EntityField)
            else RunningMoments(f.shape, unit_free)
            for f in fields
        )

    @property
    def is_blind(self) -> bool:
        """Whether it gives zeros, for want of any statistics."""
        return self._is_unit_free and not all(each.count for each in self.by_key().values())

    def by_key(self) -> dict[str, RunningMoments]:
        return dict(zip(self.keys, self.moments, strict=True))  # type: ignore[arg-type]

    def update(self, observations: Mapping[str, np.ndarray | Tensor]) -> None:
        for key, moments in self.by_key().items():
            moments.update(observations[key])

    def forward(self, observations: Tensors) -> Tensors:
        inputs = dict(observations)
        for key, moments in self.by_key().items():
            inputs[key] = moments(observations[key]).clamp(-CLIP, CLIP)
        return inputs


def normalizer_for(fields: Sequence[Field], config: NetworkConfig) -> ObservationNormalizer:
    vectors = [field for field in fields if field.kind in ("vector", "entities")]
    return ObservationNormalizer(vectors if config.normalize_observations else [], config.unit_free)
