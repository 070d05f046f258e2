"""What the replay and logged steps share: transitions, and their observations as inputs."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from rl_lightning.networks.normalization import ObservationNormalizer, Tensors
from rl_lightning.networks.policy import Policy, to_tensors
from rl_lightning.spaces.fields import MASK, Field

Shapes = Mapping[str, tuple[tuple[int, ...], str]]


class Transitions(NamedTuple):
    """A batch of n-step transitions, with raw observations."""

    observations: Tensors
    actions: Tensor
    rewards: Tensor
    """A column for the reward and for each cost, discounted and summed over up to n steps."""
    discounts: Tensor
    """γ to the number of steps taken, or 0 after termination."""
    next_observations: Tensors


class Inputs:
    """Normalises stored observations for the networks, and says which keys they read."""

    def __init__(
        self, policy: Policy, fields: Sequence[Field], *others: ObservationNormalizer
    ) -> None:
        """`fields` may be more than the policy's, and `others` normalise the rest."""
        self.policy, self.fields = policy, tuple(fields)
        self.shapes: Shapes = {field.key: (field.shape, field.dtype) for field in fields} | (
            {MASK: ((policy.actions.mask_size,), "bool")} if policy.masked else {}
        )
        self._others = others
        self._normalizers = [each for each in (policy.normalizer, *others) if each.keys]

    def with_fields(self, fields: Sequence[Field]) -> "Inputs":
        """Return the same normalisers for other observation keys."""
        return Inputs(self.policy, fields, *self._others)

    @property
    def are_normalized(self) -> bool:
        """Whether any key is normalised."""
        return bool(self._normalizers)

    def observe(self, observations: Tensors, mask: Tensor | None = None) -> None:
        """Update the running statistics. All ranks must call this together."""
        for normalizer in self._normalizers:
            normalizer.update(observations, mask)

    def __call__(self, observations: Mapping[str, Any]) -> Tensors:
        inputs = to_tensors(observations, self.policy.device)
        for normalizer in self._normalizers:
            inputs = normalizer(inputs)
        return inputs
