"""The one module that is evaluated, saved for use and exported."""

import warnings
from collections.abc import Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from rl_lightning.core.errors import InputError
from rl_lightning.envs.actions import Actions, Part
from rl_lightning.envs.observations import MASK, Arrays, Field
from rl_lightning.envs.values import UnfitValue
from rl_lightning.networks.config import NetworkConfig
from rl_lightning.networks.distributions import to_noise
from rl_lightning.networks.encoders import in_eval_mode
from rl_lightning.networks.heads import Head
from rl_lightning.networks.memory import Context
from rl_lightning.networks.network import Network
from rl_lightning.networks.normalization import ObservationNormalizer, Tensors

HeadType = TypeVar("HeadType", bound=Head, covariant=True)

_BATCH = ("act_batch",)
_NO_MASK = (
    "this policy was trained with action masks but was given none, so its action may be illegal; "
    "pass action_mask"
)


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
        self._memories: dict[Hashable, Tensor] = {}
        """Of `act` by agent, and of `act_batch`."""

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

    def reset(self, rows: Any = None, *, agent: Hashable = None) -> None:
        """Call at the start of an episode. Clears all memory, or only a part of it.

        Args:
            rows: Rows of `act_batch`, as indices or as one flag a row, such as
                `terminated | truncated`.
            agent: An agent that `act` was given.
        """
        if rows is None and agent is None:
            self._memories.clear()
        if agent is not None:
            self._memories.pop(agent, None)
        if rows is not None and (memory := self._memories.get(_BATCH)) is not None:
            memory = self._memories[_BATCH] = memory.clone()
            index = torch.as_tensor(rows, device=memory.device)
            try:
                memory[index if index.numel() else []] = 0
            except IndexError as error:
                raise InputError(
                    f"rows should pick from a batch of {len(memory)}: {error}"
                ) from None

    def act(
        self,
        observation: Any,
        deterministic: bool = True,
        action_mask: Any = None,
        *,
        agent: Hashable = None,
    ) -> Any:
        """The action for one observation, ready for `env.step`.

        Sampling draws from torch's global generator. A mask inside the observation is used
        unless `action_mask` is given. Each `agent` has a memory of its own.
        """
        try:
            arrays = {field.key: field.read(observation)[None] for field in self.fields}
            if (mask := self._mask_to_use(observation, action_mask)) is not None:
                arrays[MASK] = self.actions.read_mask(mask)[None]
        except UnfitValue as error:
            raise InputError(f"act was given {error.what}") from None
        return self.actions.unpack(self._act(arrays, deterministic, agent)[0])

    def act_batch(
        self, observations: Any, deterministic: bool = True, action_mask: Any = None
    ) -> Any:
        """Like `act`, with a leading batch axis on each array, as in a Gymnasium vector env.

        Each row has a memory of its own, which `reset(rows)` clears.
        """
        arrays, rows = {}, None
        try:
            for field in self.fields:
                arrays[field.key] = field.read_batch(observations, rows)
                rows = len(arrays[field.key])
            if not rows:
                raise UnfitValue("no rows")
            if (masks := self._mask_to_use(observations, action_mask)) is not None:
                arrays[MASK] = self.actions.read_masks(masks, rows)
        except UnfitValue as error:
            place = "each row" if error.row is None else f"row {error.row}"
            raise InputError(f"act_batch was given {error.what}, for {place}") from None
        return self.actions.unpack_batch(self._act(arrays, deterministic, _BATCH))

    def _mask_to_use(self, observation: Any, given: Any) -> Any:
        if given is not None and (self._observes_mask or not self.actions.sizes):
            raise InputError("this policy takes no action_mask")
        if given is None and self.masked:
            given = observation.get(MASK) if isinstance(observation, Mapping) else None
            if given is None:
                warnings.warn(_NO_MASK, stacklevel=3)
        return given

    @torch.no_grad()
    def _act(self, arrays: Arrays, deterministic: bool, owner: Hashable) -> np.ndarray:
        """The environment's values for a checked batch, with the memory of `owner`."""
        rows, noise = len(next(iter(arrays.values()))), None
        has_mask = MASK in arrays and not self._observes_mask
        if has_mask and not self.actions.has_legal_action(arrays[MASK]):
            raise InputError("the action mask has no legal action")
        if not deterministic:
            uniform = torch.rand(rows, self.actions.noise_size, device=self.device)
            noise = to_noise(uniform, self.actions)
        memory = self._memories[owner] if owner in self._memories else self.blank_memory(rows)
        if memory is not None and len(memory) != rows:
            raise InputError(
                f"the policy remembers a batch of {len(memory)} rows, not {rows}; reset() it first"
            )
        with self.acting():
            raw, memory = self(to_tensors(arrays, self.device), memory, noise)
        if memory is not None:
            self._memories[owner] = memory
        return self.actions.values(raw.numpy(force=True))
