"""The one module that is evaluated, saved for use and exported."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from rl_lightning.core.errors import InputError
from rl_lightning.envs.actions import Actions, Part
from rl_lightning.envs.observations import MASK, Arrays, Field, is_finite
from rl_lightning.networks.config import NetworkConfig
from rl_lightning.networks.distributions import to_noise
from rl_lightning.networks.encoders import in_eval_mode
from rl_lightning.networks.heads import Head
from rl_lightning.networks.memory import Context
from rl_lightning.networks.network import Network
from rl_lightning.networks.normalization import ObservationNormalizer, Tensors

HeadType = TypeVar("HeadType", bound=Head, covariant=True)


def to_tensors(arrays: Arrays, device: torch.device) -> Tensors:
    return {key: torch.from_numpy(array).to(device) for key, array in arrays.items()}


class Policy(nn.Module, Generic[HeadType]):
    """From an environment's raw observations to actions that it accepts."""

    transform: Tensor

    def __init__(
        self,
        fields: Sequence[Field],
        parts: Sequence[Part],
        config: NetworkConfig,
        head: type[HeadType],
        masked: bool = False,
    ) -> None:
        super().__init__()
        self.fields, self.config, self.masked = tuple(fields), config, masked
        self.actions = Actions(parts, simplex=config.head == "simplex")
        vectors = [field for field in fields if field.kind == "vector"]
        self.normalizer = ObservationNormalizer(vectors if config.normalize_observations else [])
        self.head = head(self.actions, config)
        self.network = Network(fields, config, self.head.output_size, output_gain=head.output_gain)
        self.memory_size = self.network.memory_size
        transform = torch.from_numpy(self.actions.transform).float()
        self.register_buffer("transform", transform, persistent=False)
        self._observes_mask = any(field.key == MASK for field in fields)
        self._memory: Tensor | None = None

    @property
    def device(self) -> torch.device:
        return self.transform.device

    def mask_of(self, observations: Tensors) -> Tensor | None:
        """With `env.action_masks` off, a key of this name is an input like any other."""
        return None if self._observes_mask else observations.get(MASK)

    def acting(self, *others: nn.Module) -> AbstractContextManager[None]:
        """Eval mode for this and the other modules. Only a custom encoder could tell."""
        return in_eval_mode(self, *others) if self.config.custom_encoders else nullcontext()

    def blank_memory(self, batch_size: int) -> Tensor | None:
        return self.transform.new_zeros(batch_size, self.memory_size) if self.memory_size else None

    def forward(
        self, observations: Tensors, memory: Tensor | None = None, noise: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Raw actions, greedy without `noise`, and the next memory for a batch of observations."""
        context = None if memory is None else Context(memory)
        outputs, _, memory = self.network(self.normalizer(observations), context)
        return self.head.act(outputs, self.mask_of(observations), noise), memory

    def env_actions(self, raw_actions: Tensor) -> Tensors:
        """Each part of a batch of actions, in the environment's own range, shape and type."""
        values = self.actions.values(raw_actions, self.transform, torch)
        tensors = {}
        for part in self.actions.parts:
            entries = values[:, self.actions.columns[part.key]]
            entries = (entries.round() if part.is_integer else entries).to(
                getattr(torch, part.dtype)
            )
            if part.dtype == "float64":  # float32 may have rounded a bound outwards
                entries = entries.clamp(entries.new_tensor(part.low), entries.new_tensor(part.high))
            tensors[part.key] = entries.reshape(-1, *part.shape)
        return tensors

    def reset(self) -> None:
        """Call at the start of an episode. Clears the memory."""
        self._memory = None

    @torch.no_grad()
    def act(self, observation: Any, deterministic: bool = True, action_mask: Any = None) -> Any:
        """The action for one observation, ready for `env.step`.

        Sampling draws from torch's global generator. A mask inside the observation is used
        unless `action_mask` is given.
        """
        arrays = {field.key: field.read(observation)[None] for field in self.fields}
        for key, array in arrays.items():
            if array.dtype == np.float32 and not is_finite(array):
                raise InputError(f"{key} holds NaN or infinity")
        if action_mask is None and self.masked and isinstance(observation, Mapping):
            action_mask = observation.get(MASK)
        if action_mask is not None:
            arrays[MASK] = self._read_mask(action_mask)[None]
        noise = None
        if not deterministic:
            noise = to_noise(
                torch.rand(1, self.actions.noise_size, device=self.device), self.actions
            )
        memory = self.blank_memory(1) if self._memory is None else self._memory
        with self.acting():
            raw, self._memory = self(to_tensors(arrays, self.device), memory, noise)
        return self.actions.unpack(self.actions.values(raw.numpy(force=True))[0])

    def _read_mask(self, action_mask: Any) -> np.ndarray:
        if self._observes_mask or not self.actions.sizes:
            raise InputError("this policy takes no action_mask")
        mask = self.actions.read_mask(action_mask)
        if not self.actions.has_legal_action(mask):
            raise InputError("the action mask has no legal action")
        return mask
