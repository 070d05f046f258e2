"""Curiosity by random network distillation (Burda et al., 2019)."""

from collections.abc import Sequence

from torch import Tensor, nn

from rl_lightning.experience.rollouts.batches import Novelty, Prediction
from rl_lightning.networks.config import NetworkConfig
from rl_lightning.networks.encoders import Preparation
from rl_lightning.networks.network import Network
from rl_lightning.networks.normalization import ObservationNormalizer, RunningMoments, Tensors
from rl_lightning.spaces.fields import Field

_FEATURES = 64
_NETWORK = NetworkConfig(hidden_sizes=(64, 64), activation="relu")


class Curiosity(Novelty):
    """An intrinsic reward: the error of a predictor that learns a fixed random network.

    The error is largest in the states that it has seen least.
    """

    def __init__(self, fields: Sequence[Field]) -> None:
        super().__init__()
        self.preparations = nn.ModuleList(Preparation(field) for field in fields)
        prepared = [_as_floats(field) for field in fields]
        # A random network cannot adapt to the scale of its inputs, so even pixels are whitened.
        self.whitening = ObservationNormalizer(prepared, kind=RunningMoments)
        self.target = Network(prepared, _NETWORK, _FEATURES).requires_grad_(False)
        self.predictor = Network(prepared, _NETWORK, _FEATURES)

    def _prepare(self, inputs: Tensors) -> Tensors:
        pairs = zip(self.whitening.keys, self.preparations, strict=True)
        return {key: prepare(inputs[key]) for key, prepare in pairs}

    def _errors(self, prepared: Tensors) -> Tensor:
        white = self.whitening(prepared)
        return (self.predictor(white).outputs - self.target(white).outputs).square().mean(1)

    def rewards(self, next_inputs: Tensors) -> Tensor:
        prepared = self._prepare(next_inputs)
        self.whitening.update(prepared)
        return self._errors(prepared)

    def forward(self, prediction: Prediction, stored: Tensors) -> tuple[Tensor, Tensors]:
        loss = self._errors(self._prepare(prediction.inputs)).mean()
        return loss, {"loss/curiosity": loss}


def _as_floats(field: Field) -> Field:
    if field.kind == "image":
        return Field(field.key, field.path, "image", field.input_shape, "float32", axes=(0, 1, 2))
    return Field(field.key, field.path, "vector", field.input_shape, "float32")
