"""Running statistics, which agree across ranks."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from rl_lightning.core.distributed import gather
from rl_lightning.envs.observations import Field

Tensors = dict[str, Tensor]

CLIP = 10.0
_SMALLEST_VARIANCE = 1e-8


class RunningMoments(nn.Module):
    """The mean and standard deviation of everything seen so far."""

    mean: Tensor
    std: Tensor
    count: Tensor

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("std", torch.ones(shape))
        self.register_buffer("count", torch.zeros((), dtype=torch.int64))

    def update(self, samples: np.ndarray) -> None:
        """Merge in every rank's samples (Chan et al., 1979). All ranks must call this together."""
        samples = samples.reshape(-1, *self.mean.shape).astype(np.float64)
        count, mean = int(self.count), self.mean.numpy(force=True).astype(np.float64)
        variance = self.std.numpy(force=True).astype(np.float64) ** 2
        for added, added_mean, added_variance in gather(
            (len(samples), samples.mean(0), samples.var(0))
        ):
            count += added
            share, shift = added / count, added_mean - mean
            mean = mean + share * shift
            variance = (1 - share) * (variance + share * shift**2) + share * added_variance
        std = np.sqrt(np.maximum(variance, _SMALLEST_VARIANCE))
        self.mean.copy_(torch.from_numpy(np.asarray(mean)))
        self.std.copy_(torch.from_numpy(np.asarray(std)))
        self.count.fill_(count)

    def forward(self, values: Tensor) -> Tensor:
        return (values - self.mean) / self.std


class ObservationNormalizer(nn.Module):
    """Standardises the given fields, and passes any other key through."""

    def __init__(self, fields: Sequence[Field]) -> None:
        super().__init__()
        self.keys = [field.key for field in fields]
        self.moments = nn.ModuleList(RunningMoments(field.shape) for field in fields)

    def by_key(self) -> dict[str, RunningMoments]:
        return dict(zip(self.keys, self.moments, strict=True))  # type: ignore[arg-type]

    def update(self, observations: Mapping[str, np.ndarray]) -> None:
        for key, moments in self.by_key().items():
            moments.update(observations[key])

    def forward(self, observations: Tensors) -> Tensors:
        inputs = dict(observations)
        for key, moments in self.by_key().items():
            inputs[key] = moments(observations[key]).clamp(-CLIP, CLIP)
        return inputs
