"""The arguments of `Policy.act` and `Policy.act_batch`, as a checked batch of arrays."""

import warnings
from collections.abc import Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from rl_lightning.core.errors import InputError
from rl_lightning.core.validation import SettingError
from rl_lightning.networks.config import NetworkConfig
from rl_lightning.networks.customization import computed_weights
from rl_lightning.networks.distributions import Distribution, to_noise
from rl_lightning.networks.encoders import in_eval_mode
from rl_lightning.networks.heads import Head, StochasticHead
from rl_lightning.networks.network import Context, Network
from rl_lightning.networks.normalization import ObservationNormalizer, Tensors
from rl_lightning.spaces.actions import Actions, Part
from rl_lightning.spaces.fields import MASK, Arrays, Field
from rl_lightning.spaces.values import UnfitValue, as_numbers

_NO_MASK = (
    "this policy was trained with action masks but was given none, so its action may be illegal; "
    "pass action_mask"
)
HeadType = TypeVar("HeadType", bound=Head, covariant=True)

_BATCH = ("act_batch",)


@dataclass(frozen=True)
class PolicyInputs:
    fields: tuple[Field, ...]
    actions: Actions
    needs_mask: bool
    takes_mask: bool

    def read_one(self, observation: Any, action_mask: Any, agent: Hashable) -> Arrays:
        try:
            arrays = {
                f.key: (f.identify(agent) if f.origin == "agent" else f.read(observation))[None]
                for f in self.fields
            }
            if (mask := self._mask_to_use(observation, action_mask)) is not None:
                arrays[MASK] = self._with_legal_actions(self.actions.read_mask(mask)[None])
        except UnfitValue as error:
            raise InputError(f"act was given {error.what}") from None
        return arrays

    def read_batch(
        self, observations: Any, action_masks: Any, agents: Sequence[Hashable] | None
    ) -> Arrays:
        arrays, rows = {}, None
        try:
            for field in self.fields:
                holder = observations
                if field.origin == "agent":
                    names = [None] if agents is None else agents
                    holder = {field.key: [field.identify(name) for name in names]}
                arrays[field.key] = field.read_batch(holder, rows)
                rows = len(arrays[field.key])
            if not rows:
                raise InputError("act_batch was given no rows")
            if (masks := self._mask_to_use(observations, action_masks)) is not None:
                arrays[MASK] = self._with_legal_actions(self.actions.read_masks(masks, rows))
        except UnfitValue as error:
            place = "each row" if error.row is None else f"row {error.row}"
            raise InputError(f"act_batch was given {error.what}, for {place}") from None
        return arrays

    def _mask_to_use(self, observation: Any, given: Any) -> Any:
        if given is not None and not self.takes_mask:
            raise InputError("this policy takes no action_mask")
        if given is None and self.needs_mask:
            given = observation.get(MASK) if isinstance(observation, Mapping) else None
            if given is None:
                warnings.warn(_NO_MASK, stacklevel=4)
        return given

    def _with_legal_actions(self, masks: np.ndarray) -> np.ndarray:
        if not (is_legal := self.actions.legal_rows(masks)).all():
            raise UnfitValue("an action mask with no legal action", int(is_legal.argmin()))
        return masks


def split_rows(tensors: Tensors, sizes: list[int]) -> list[Tensors]:
    pieces = (tensor.split_with_sizes(sizes) for tensor in tensors.values())
    return [dict(zip(tensors, piece, strict=True)) for piece in zip(*pieces, strict=True)]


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
        for field in fields:
            if field.origin == "state":
                problem = f"no agent sees {field.key}; name it in critic_observation_keys instead"
                raise SettingError("network.observation_keys", problem)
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
        takes_mask = bool(self.actions.sizes) and not self._observes_mask
        self._inputs = PolicyInputs(self.fields, self.actions, masked, takes_mask)
        self._memories: dict[Hashable, np.ndarray] = {}
        """Of `act` by agent, and of `act_batch`."""

    @property
    def device(self) -> torch.device:
        return self.transform.device

    def mask_of(self, observations: Tensors) -> Tensor | None:
        """With `env.action_masks` off, a key of this name is an input like any other."""
        return None if self._observes_mask else observations.get(MASK)

    def distribution(
        self: "Policy[StochasticHead]", outputs: Tensor, observations: Tensors
    ) -> Distribution:
        """Over the actions that are legal in these observations, from the network's outputs."""
        return self.head.distribution(outputs, self.mask_of(observations))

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

    def env_actions(self, raw_actions: Tensor, transform: Any = None) -> Tensors:
        """Each part of a batch of actions, in the environment's own range, shape and type."""
        transform = self.transform if transform is None else transform
        values = self.actions.values(raw_actions, transform, torch)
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
            index = as_numbers(rows, "rows")
            try:
                memory[index if index.size else []] = 0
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
        unless `action_mask` is given. Each `agent` has a memory of its own, and a policy
        trained with `env.agents.identity` needs to be told which one it is playing.
        """
        arrays = self._inputs.read_one(observation, action_mask, agent)
        return self.actions.unpack(self._act(arrays, deterministic, agent)[0])

    def act_batch(
        self,
        observations: Any,
        deterministic: bool = True,
        action_mask: Any = None,
        *,
        agents: Sequence[Hashable] | None = None,
    ) -> Any:
        """Like `act`, with a leading batch axis on each array, as in a Gymnasium vector env.

        Each row has a memory of its own, which `reset(rows)` clears. `agents` names each row's
        agent, for a policy trained with `env.agents.identity`.
        """
        arrays = self._inputs.read_batch(observations, action_mask, agents)
        return self.actions.unpack_batch(self._act(arrays, deterministic, _BATCH))

    def _act(self, arrays: Arrays, deterministic: bool, owner: Hashable) -> np.ndarray:
        """The environment's values for a checked batch, with the memory of `owner`."""
        rows, memory = len(next(iter(arrays.values()))), self._memories.get(owner)
        if memory is not None and len(memory) != rows:
            raise InputError(
                f"the policy remembers a batch of {len(memory)} rows, not {rows}; reset() it first"
            )
        uniform = None if deterministic else torch.rand(rows, self.actions.noise_size)
        values, memory = self.act_on_arrays(arrays, memory, uniform)
        if memory is not None:
            self._memories[owner] = memory
        return values

    @torch.no_grad()
    def act_on_arrays(
        self, arrays: Arrays, memory: np.ndarray | None, uniform: np.ndarray | Tensor | None
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """`Actions.values` and the next memory, for code without torch. Greedy without draws."""
        device, rows = self.device, len(next(iter(arrays.values())))
        state = self.blank_memory(rows) if memory is None else torch.from_numpy(memory).to(device)
        noise = None
        if uniform is not None:
            noise = to_noise(torch.as_tensor(uniform), self.actions).to(device)
        with self.acting():
            raw, state = self(to_tensors(arrays, device), state, noise)
        values = self.actions.values(raw.float().numpy(force=True))
        return values, None if state is None else state.float().numpy(force=True)

    def frozen_copy(self, weights: Mapping[str, Any] | None = None) -> "Policy[HeadType]":
        """A new policy on the CPU, with this one's weights unless others are given."""
        with torch.random.fork_rng(devices=[]):
            parts, head = self.actions.parts, type(self.head)
            copy = Policy(self.fields, parts, self.config, head, self.masked)
        if weights is None:  # pruning or a parametrisation leaves keys that the copy has not
            copy.load_state_dict(self.state_dict() | computed_weights(self), strict=False)
        else:
            copy.load_state_dict(weights)
        return copy.requires_grad_(False).eval()
