"""Metrics gathered cheaply during an epoch, and averaged over it and over ranks at its end."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torchmetrics import MeanMetric

from rl_lightning.core.distributed import gather


class EpochMetrics:
    def __init__(self) -> None:
        self._values: dict[str, list[Any]] = defaultdict(list)
        self._mean = MeanMetric(nan_strategy="disable", sync_on_compute=False).cpu()

    def record(self, metrics: Mapping[str, Any]) -> None:
        """Keep numbers or scalar tensors. Nothing is computed, and no device is waited for."""
        for name, value in metrics.items():
            self._values[name].append(value.detach() if torch.is_tensor(value) else value)

    def record_all(self, name: str, values: np.ndarray) -> None:
        self._values[name].extend(values.tolist())

    def take_means(self) -> dict[str, float]:
        """All ranks must call this together."""
        ours = {name: _as_array(values) for name, values in self._values.items() if values}
        self._values.clear()
        ranks, means = gather(ours), {}
        for name in sorted({name for rank in ranks for name in rank}):
            values = np.concatenate([rank[name] for rank in ranks if name in rank])
            if name == "optimizer/gradient_norm":  # a float16 scaler overflows on purpose
                values = values[np.isfinite(values)]
            if len(values) == 1:
                means[name] = float(values[0])
            elif len(values):
                self._mean.reset()
                self._mean.update(torch.from_numpy(values))
                means[name] = float(self._mean.compute())
        return means


def _as_array(values: list[Any]) -> np.ndarray:
    if torch.is_tensor(values[0]):
        return torch.stack(values).float().numpy(force=True)
    return np.array(values, np.float32)
