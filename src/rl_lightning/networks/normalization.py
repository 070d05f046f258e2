"""Running statistics, which agree across ranks."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rl_lightning.core.devices import is_on_host, to_tensor, widest_float
from rl_lightning.core.distributed import each_ranks, gather, is_distributed
from rl_lightning.core.errors import InputError
from rl_lightning.networks.config import NetworkConfig
from rl_lightning.spaces.entities import EntityField
from rl_lightning.spaces.fields import Field
from rl_lightning.spaces.values import Array, library_of

Tensors = dict[str, Tensor]

CLIP = 10.0
_SMALLEST_VARIANCE = 1e-8
# In any units: the share of a mean that float32 resolves, and a variance that it still holds.
_RESOLUTION, _TINY_VARIANCE = 1e-7, 1e-32
_MOST_ADDED = 0.1  # by one sample, as a share of the variance
_SMALL_SHARE = 2.0**-12  # rounding to float32 starts to swallow a batch that weighs less than this


def _merged(
    mean: Array, variance: Array, added_mean: Array, added_variance: Array, share: Array
) -> Array:
    """Return the moments of two sets, the second `share` of both (Chan et al., 1979)."""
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
        self._has_samples = False

    @property
    def has_samples(self) -> bool:
        """Whether it has seen any. From then on, asking no longer waits for the device."""
        self._has_samples = self._has_samples or bool(self.count)
        return self._has_samples

    @torch.no_grad()
    def update(self, samples: np.ndarray | Tensor, mask: Tensor | None = None) -> None:
        """Merge in every rank's samples, or those that `mask` marks. All ranks must call this.

        In one process, the host waits for nothing.
        """
        samples = to_tensor(samples, self.mean.device).reshape(-1, *self.mean.shape)
        mask = None if mask is None else mask.reshape(-1).to(samples.device)
        if is_on_host(samples):
            rows = (samples.numpy() if mask is None else samples.numpy()[mask.numpy()]).astype(
                float
            )
            self._merge_on_host((len(rows), rows.mean(0), rows.var(0)) if len(rows) else None)
        elif is_distributed():
            count, *moments = (each.numpy(force=True) for each in _moments_of(samples, mask))
            self._merge_on_host((int(count), *moments) if count else None)
        else:
            self._merge_on_device(*_moments_of(samples, mask))

    def _merge_on_host(self, ours: tuple[Any, ...] | None) -> None:
        batches = [batch for batch in gather(ours) if batch is not None]
        if not batches:
            return
        count = count_before = int(self.count)
        mean, std = self.remainder.numpy(force=True).astype(np.float64)
        mean = mean + self.mean.numpy(force=True)
        std = std + self.std.numpy(force=True)
        variance = np.where(np.isinf(std), 0, std**2)
        for added, added_mean, added_variance in batches:
            count += added
            mean, variance = _merged(mean, variance, added_mean, added_variance, added / count)
        exact = np.array([mean, self._deviation(mean, variance)])
        is_small = count - count_before < _SMALL_SHARE * count
        self.mean.copy_(torch.from_numpy(exact[0, ...]))
        self.std.copy_(torch.from_numpy(exact[1, ...]))
        kept = np.where(np.isinf(exact), 0, exact) if is_small else np.zeros_like(exact)
        self.remainder.copy_(torch.from_numpy(kept - kept.astype(np.float32)))
        self.count.fill_(count)

    def _merge_on_device(self, added: Tensor, added_mean: Tensor, added_variance: Tensor) -> None:
        dtype = widest_float(self.mean.device)
        mean, std = before = torch.stack([self.mean, self.std]).to(dtype) + self.remainder
        self.count.add_(added)
        share = added / self.count.clamp(min=1).to(dtype)
        mean, variance = _merged(
            mean, std.nan_to_num(posinf=0) ** 2, added_mean, added_variance, share
        )
        exact = torch.stack([mean, self._deviation(mean, variance)])
        exact = exact.where(added > 0, before)
        self.mean.copy_(exact[0])
        self.std.copy_(exact[1])
        self.remainder.copy_((exact - exact.float()).nan_to_num())

    def _deviation(self, mean: Array, variance: Array) -> Array:
        return library_of(mean).maximum(variance, self._least_variance(mean)) ** 0.5

    def _least_variance(self, mean: Array) -> Array:
        relative, absolute = self._floors
        return (relative * mean) ** 2 + absolute

    def forward(self, values: Tensor) -> Tensor:
        return (values - self.mean) / self.std


def _moments_of(samples: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """Return the count, mean and variance of the marked rows, in fixed shapes."""
    samples = samples.float()
    if mask is None and len(samples):
        variance, mean = torch.var_mean(samples, 0, correction=0)
        return torch.full((), len(samples), device=samples.device), mean, variance
    mask = samples.new_zeros(0, dtype=torch.bool) if mask is None else mask
    count, is_kept = mask.sum(), mask.view(-1, *[1] * (samples.ndim - 1))
    mean = samples.where(is_kept, 0).sum(0) / count.clamp(min=1)
    return count, mean, (samples - mean).where(is_kept, 0).square().sum(0) / count.clamp(min=1)


class SensorMoments(RunningMoments):
    """Running moments that no single reading can spoil, as when one env's physics blows up.

    A reading counts as at most 10 deviations from the mean, or as many more as add a tenth to the
    variance. A lasting change is followed, since each reading widens the bounds for the next.
    """

    @torch.no_grad()
    def update(self, samples: np.ndarray | Tensor, mask: Tensor | None = None) -> None:
        samples = to_tensor(samples, self.mean.device).reshape(-1, *self.mean.shape)
        if self.has_samples:
            mean, std, count = self.mean, self.std, self.count
        else:
            mean, std, count = _trimmed(
                samples if mask is None else samples[mask.reshape(-1).to(samples.device)]
            )
        reach = std * (_MOST_ADDED * count).clamp(min=CLIP**2).sqrt()
        # A sensor that has never varied has no deviation to measure by.
        reach = reach.where(std.square() > 2 * self._least_variance(mean), math.inf)
        super().update(samples.clamp(mean - reach, mean + reach), mask)

    def _deviation(self, mean: Array, variance: Array) -> Array:
        """Infinite for a sensor that has never varied. The weights that read it are untrained."""
        has_varied = variance > (_RESOLUTION * mean) ** 2 + _TINY_VARIANCE
        return library_of(mean).where(has_varied, super()._deviation(mean, variance), math.inf)


def _trimmed(samples: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the mean and deviation without a hundredth at each end, and the number of samples."""
    count = samples.new_tensor(len(samples), dtype=torch.int64)
    cut = len(samples) // 100
    if not cut:  # none of so few can be 10 deviations out
        return samples.new_zeros(()).float(), samples.new_zeros(()).float(), count
    std, mean = torch.std_mean(samples.float().sort(0).values[cut:-cut], 0)
    return mean, std, count


def _save_remainder(module: RunningMoments, state: dict[str, Any], prefix: str, *_: object) -> None:
    if module.remainder.any():
        state[f"{prefix}remainder"] = module.remainder


def _load_remainder(module: RunningMoments, state: dict[str, Any], prefix: str, *_: object) -> None:
    module._has_samples = False
    module.remainder.copy_(state.pop(f"{prefix}remainder", torch.zeros(())))


class RewardUnit(RunningMoments):
    """The scale of rewards: the root mean square of those so far that were not zero."""

    def __init__(self) -> None:
        super().__init__((), unit_free=True)
        self.std[...] = 1.0

    @property
    def size(self) -> Tensor:
        """The reward that counts as 1."""
        return self.mean.hypot(self.std)

    def observe(self, rewards: Tensor) -> None:
        """Update the scale with these rewards. All ranks must call this together."""
        self.update(rewards, rewards != 0)


class ReturnUnit(RewardUnit):
    """The scale of returns for a categorical critic: a third of the largest so far.

    So atoms on ±5 leave room for better ones.
    """

    peak: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("peak", torch.zeros(()))

    @property
    def size(self) -> Tensor:
        return (self.peak / 3).where(self.peak > 0, 1.0)

    def observe(self, rewards: Tensor) -> None:
        """Update the scale with rewards, or with discounted sums of them."""
        self.peak.clamp_(min=each_ranks(rewards.abs().max().float()).max().to(self.peak.device))


class _EntityMoments(SensorMoments):
    """Of each feature, over all entities and whatever their place; and likewise over all edges."""

    def __init__(self, field: EntityField, unit_free: bool) -> None:
        super().__init__((field.width,), unit_free)
        self._field = field
        self.edges = (
            RunningMoments((field.edge_width - 1,), unit_free) if field.edge_features else None
        )

    def update(self, samples: np.ndarray | Tensor, mask: Tensor | None = None) -> None:
        flags, features, edges = self._field.split(to_tensor(samples, self.mean.device))
        is_there = flags > 0 if mask is None else (flags > 0) & mask[..., None].to(flags.device)
        super().update(features, is_there)
        if self.edges is not None:
            counts = edges[..., :1]
            is_edge = (counts[..., 0] > 0) & is_there[..., None]
            self.edges.update(edges[..., 1:] / counts.clamp(min=1), is_edge)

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

    def __init__(
        self,
        fields: Sequence[Field],
        unit_free: bool = False,
        kind: type[RunningMoments] = SensorMoments,
        clip: float | None = CLIP,
    ) -> None:
        super().__init__()
        self.clip = clip
        self.keys = [field.key for field in fields]
        self._is_unit_free = unit_free
        self.moments = nn.ModuleList(
            _EntityMoments(f, unit_free) if isinstance(f, EntityField) else kind(f.shape, unit_free)
            for f in fields
        )

    @property
    def has_samples(self) -> bool:
        """Whether there are statistics for every key."""
        return all(each.has_samples for each in self.by_key().values())

    @property
    def is_blind(self) -> bool:
        """Whether it gives zeros, for want of any statistics."""
        return self._is_unit_free and not self.has_samples

    def by_key(self) -> dict[str, RunningMoments]:
        """Return the running moments of each normalised key."""
        return dict(zip(self.keys, self.moments, strict=True))  # type: ignore[arg-type]

    def update(
        self, observations: Mapping[str, np.ndarray | Tensor], mask: Tensor | None = None
    ) -> None:
        """Merge these observations, or the rows that `mask` marks, into the statistics."""
        for key, moments in self.by_key().items():
            if key in observations:
                moments.update(observations[key], mask)

    def forward(self, observations: Tensors) -> Tensors:
        inputs = dict(observations)
        for key, moments in self.by_key().items():
            scaled = moments(observations[key])
            inputs[key] = scaled if self.clip is None else scaled.clamp(-self.clip, self.clip)
        return inputs

    def inverse(self, inputs: Tensors) -> Tensors:
        """Return the observations that give these inputs, under the present statistics."""
        observations = dict(inputs)
        for key, moments in self.by_key().items():
            if isinstance(moments, _EntityMoments):
                raise InputError(f"the entities of {key} cannot be turned back into observations")
            # A sensor that has never varied has an infinite deviation, and reads as its mean.
            observations[key] = moments.mean + inputs[key] * moments.std.nan_to_num(posinf=0.0)
        return observations


def normalizer_for(fields: Sequence[Field], config: NetworkConfig) -> ObservationNormalizer:
    """Build the normaliser that the settings ask for, which may do nothing."""
    vectors = [field for field in fields if field.kind in ("vector", "entities")]
    normalized = vectors if config.normalize_observations else []
    return ObservationNormalizer(normalized, config.unit_free, clip=config.observation_clip)
