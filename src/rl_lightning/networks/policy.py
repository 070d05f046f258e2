"""The one module that is evaluated, saved for use and exported."""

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
from rl_lightning.envs.values import as_numbers
from rl_lightning.networks.config import NetworkConfig
from rl_lightning.networks.customization import computed_weights
from rl_lightning.networks.distributions import Distribution, to_noise
from rl_lightning.networks.encoders import in_eval_mode
from rl_lightning.networks.heads import Head, StochasticHead
from rl_lightning.networks.memory import Context
from rl_lightning.networks.network import Network
from rl_lightning.networks.normalization import ObservationNormalizer, Tensors
from rl_lightning.networks.policy_inputs import PolicyInputs

HeadType = TypeVar("HeadType", bound=Head, covariant=True)

_BATCH = ("act_batch",)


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
