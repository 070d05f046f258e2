"""What the replay stores of an observation, and how that becomes the networks' input."""

from collections.abc import Sequence
from typing import Any

import torch

from rl_lightning.envs.observations import MASK, Arrays, Field
from rl_lightning.experience.replay.ring import Shapes
from rl_lightning.networks.normalization import ObservationNormalizer, Tensors
from rl_lightning.networks.policy import Policy, to_tensors


class Inputs:
    def __init__(
        self, policy: Policy[Any], fields: Sequence[Field], *others: ObservationNormalizer
    ) -> None:
        """`fields` may be more than the policy's, and `others` normalise the rest."""
        self.policy, self.fields = policy, tuple(fields)
        self.shapes: Shapes = {field.key: (field.shape, field.dtype) for field in fields} | (
            {MASK: ((policy.actions.mask_size,), "bool")} if policy.masked else {}
        )
        self._others = others
        self._normalizers = [each for each in (policy.normalizer, *others) if each.keys]

    def with_fields(self, fields: Sequence[Field]) -> "Inputs":
        return Inputs(self.policy, fields, *self._others)

    @property
    def are_normalized(self) -> bool:
        return bool(self._normalizers)

    def observe(self, observations: Arrays) -> None:
        """Update the running statistics. All ranks must call this together."""
        for normalizer in self._normalizers:
            normalizer.update(observations)

    def __call__(self, observations: Arrays) -> Tensors:
        inputs: dict[str, Any] = observations
        if not all(map(torch.is_tensor, observations.values())):
            inputs = to_tensors(observations, self.policy.device)
        for normalizer in self._normalizers:
            inputs = normalizer(inputs)
        return inputs
