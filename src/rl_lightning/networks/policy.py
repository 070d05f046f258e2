"""The one module that is evaluated, saved for use and exported."""

import warnings
from collections.abc import Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from rl_lightning.core.errors import InputError
from rl_lightning.core.settings import SettingError
from rl_lightning.envs.actions import Actions, Part
from rl_lightning.envs.observations import MASK, Arrays, Field
from rl_lightning.envs.values import UnfitValue, as_numbers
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
        self._memories: dict[Hashable, np.ndarray] = {}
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
        try:
            arrays = {
                f.key: (f.identify(agent) if f.origin == "agent" else f.read(observation))[None]
                for f in self.fields
            }
            if (mask := self._mask_to_use(observation, action_mask)) is not None:
                arrays[MASK] = self.actions.read_mask(mask)[None]
        except UnfitValue as error:
            raise InputError(f"act was given {error.what}") from None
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
        arrays, rows = {}, None
        try:
            for field in self.fields:
                holder = observations
                if field.origin == "agent":
                    holder = {field.key: [field.identify(agent) for agent in agents or [None]]}
                arrays[field.key] = field.read_batch(holder, rows)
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

    def _act(self, arrays: Arrays, deterministic: bool, owner: Hashable) -> np.ndarray:
        """The environment's values for a checked batch, with the memory of `owner`."""
        rows, memory = len(next(iter(arrays.values()))), self._memories.get(owner)
        has_mask = MASK in arrays and not self._observes_mask
        if has_mask and not self.actions.has_legal_action(arrays[MASK]):
            raise InputError("the action mask has no legal action")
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
        copy.load_state_dict(self.state_dict() if weights is None else weights)
        return copy.requires_grad_(False).eval()
