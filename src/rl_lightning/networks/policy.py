"""A policy, the arguments that it takes from a user, and the actor that runs it."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, Generic, cast

import numpy as np
import torch
from torch import Tensor, nn

from rl_lightning.actors import (
    BatchDraws,
    Generators,
    LearningActor,
    Noise,
    uniform_draws,
)
from rl_lightning.core.devices import to_tensor
from rl_lightning.core.errors import InputError
from rl_lightning.core.validation import SettingError
from rl_lightning.gate import Gate
from rl_lightning.networks.config import NetworkConfig
from rl_lightning.networks.customization import computed_weights
from rl_lightning.networks.distributions import Distribution, draw_noise, to_noise, uniform_actions
from rl_lightning.networks.encoders import in_eval_mode
from rl_lightning.networks.heads import HEADS, HeadType, StochasticHead, make_head
from rl_lightning.networks.network import Context, Network
from rl_lightning.networks.normalization import Tensors, normalizer_for
from rl_lightning.spaces.actions import Actions, Part
from rl_lightning.spaces.description import Spaces
from rl_lightning.spaces.entities import EntityField
from rl_lightning.spaces.fields import MASK, Arrays, Field, given_fields
from rl_lightning.spaces.layout import ORIGINAL, Original
from rl_lightning.spaces.values import Array, UnfitValue, as_numbers, rows_in

_BATCH = ("act_batch",)


@dataclass(frozen=True)
class _Arguments:
    """Turns the arguments of `act` and `act_batch` into a checked batch of arrays."""

    fields: tuple[Field, ...]
    actions: Actions
    needs_mask: bool
    takes_mask: bool

    def sized_for(self, observation: Any, mask: Any, is_batch: bool) -> "_Arguments":
        """Return a copy with capacity for the given entities, however many training had."""
        if not (tables := [field for field in self.fields if isinstance(field, EntityField)]):
            return self
        try:
            capacities = {field.key: field.capacity_for(observation, is_batch) for field in tables}
        except UnfitValue as error:
            raise InputError(f"the policy was given {error.what}") from None
        if mask is None and self.needs_mask and isinstance(observation, Mapping):
            mask = observation.get(MASK)
        if self.actions.choose_from and mask is not None:
            capacities[self.actions.choose_from] = np.shape(mask)[-1]
        spaces = Spaces(self.fields, self.actions.parts).resized(capacities)
        return replace(
            self, fields=spaces.fields, actions=Actions(spaces.parts, self.actions.simplex)
        )

    def read_one(self, observation: object, action_mask: object, agent: Hashable) -> Arrays:
        try:
            arrays = {
                f.key: (f.identify(agent) if f.origin == "agent" else f.read(observation))[None]
                for f in self.fields
            }
            if (mask := self._mask_to_use(observation, action_mask)) is not None:
                arrays[MASK] = self.actions.check_legal(self.actions.read_mask(mask))[None]
        except UnfitValue as error:
            raise InputError(f"act was given {error.what}") from None
        return arrays

    def read_batch(
        self, observations: object, action_masks: object, agents: Sequence[Hashable] | None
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
                arrays[MASK] = self.actions.check_legal(self.actions.read_masks(masks, rows))
        except UnfitValue as error:
            place = "each row" if error.row is None else f"row {error.row}"
            raise InputError(f"act_batch was given {error.what}, for {place}") from None
        return arrays

    def _mask_to_use(self, observation: object, given: object) -> Any:
        if given is not None and not self.takes_mask:
            raise InputError("this policy takes no action_mask")
        if given is None and self.needs_mask:
            given = observation.get(MASK) if isinstance(observation, Mapping) else None
            if given is None:
                raise InputError("this policy was trained with action masks, so pass action_mask")
        return given


def split_rows(tensors: Tensors, sizes: list[int]) -> list[Tensors]:
    """Split a batch of observations into batches of these sizes."""
    pieces = (tensor.split_with_sizes(sizes) for tensor in tensors.values())
    return [dict(zip(tensors, piece, strict=True)) for piece in zip(*pieces, strict=True)]


def to_tensors(arrays: Mapping[str, Any], device: torch.device) -> Tensors:
    """Move a dict of arrays or tensors to a device."""
    return {key: to_tensor(rows, device) for key, rows in arrays.items()}


class Policy(nn.Module, Generic[HeadType]):
    """A trained policy, which turns an environment's observations into actions that it accepts.

    `load_policy` returns one. It is a plain `nn.Module`, and includes the observation normaliser,
    any hidden state, and the action bounds.
    """

    transform: Tensor
    has_inferred_spaces = False
    """Whether it learned from logged steps, with no environment to ask."""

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
        self.fields = tuple(fields)
        self.config = config
        self.masked = masked
        self.actions = Actions(
            parts, simplex=config.head == "simplex" and "simplex" in head.variants
        )
        self.normalizer = normalizer_for(fields, config)
        self.head_kind, self.head = head, make_head(head, self.actions, config)
        self.has_own_parts = bool(config.own_parts) or head not in HEADS.values()
        size, gain = self.head.output_size, self.head.output_gain
        if (chosen := self.actions.choose_from) != (config.choose_from or ""):
            raise SettingError(
                "network.choose_from", "needs the `network` that the algorithm was given"
            )
        size //= self.actions.mask_size if chosen else 1
        self.network = Network(fields, config, size, output_gain=gain, choose_from=chosen)
        if self.actions.controller is not None:  # the correction starts at none
            self.head.start_at_zero(self.network.output)
        self.memory_size = self.network.memory_size
        transform = torch.from_numpy(self.actions.transform).float()
        self.register_buffer("transform", transform, persistent=False)
        self._observes_mask = any(field.key == MASK for field in fields)
        takes_mask = bool(self.actions.sizes) and not self._observes_mask
        self._arguments = _Arguments(given_fields(fields), self.actions, masked, takes_mask)
        self._hidden_states: dict[Hashable, tuple[np.ndarray, Gate]] = {}
        """Of `act` by agent, and of `act_batch`: the hidden state, and the gate with its own."""

    @property
    def device(self) -> torch.device:
        """The device that its weights are on."""
        return self.transform.device

    @property
    def spaces(self) -> Spaces:
        """The observations and actions that it was made for."""
        return Spaces(self.fields, self.actions.parts, self.masked, self.has_inferred_spaces)

    def each(self) -> "list[Policy]":
        """Return a list of itself, or where there are teams, of each team's policy."""
        return [self]

    def playing(self, agent: Hashable) -> "Policy":
        """Return itself, or where there are teams, the policy of this agent's team."""
        return self

    def mask_of(self, observations: Tensors) -> Tensor | None:
        """Return which discrete actions are legal in these observations, or None for all."""
        return self.actions.legal(
            None if self._observes_mask else observations.get(MASK), observations
        )

    def distribution(
        self: "Policy[StochasticHead]", outputs: Tensor, observations: Tensors
    ) -> Distribution:
        """Return the distribution over the legal actions, from the network's outputs."""
        return self.head.distribution(outputs, self.mask_of(observations))

    def acting(self) -> AbstractContextManager[None]:
        """Return a context with eval mode, which matters only to a user's own modules."""
        return in_eval_mode(self) if self.has_own_parts else nullcontext()

    def forward(
        self, observations: Tensors, memory: Tensor | None = None, noise: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Return raw actions, greedy without `noise`, and the next hidden state."""
        context = None if memory is None else Context(memory)
        outputs, _, memory = self.network(self.normalizer(observations), context)
        return self.head.act(outputs, self.mask_of(observations), noise), memory

    def in_parts(self, values: Tensor) -> Tensors:
        """Split a batch of `Actions.values` into parts of the env's own shapes and types."""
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

    def reset(self, rows: object = None, *, agent: Hashable = None) -> None:
        """Clear the hidden state, or a part of it. Call this at the start of an episode.

        Args:
            rows: Rows of `act_batch`, as indices or as one flag a row, such as
                `terminated | truncated`.
            agent: An agent that `act` was given.
        """
        if rows is None and agent is None:
            self._hidden_states.clear()
        if agent is not None:
            self._hidden_states.pop(agent, None)
        if rows is not None and _BATCH in self._hidden_states:
            (memory, gate) = self._hidden_states[_BATCH]
            index = as_numbers(rows, "rows")
            starts = np.zeros(len(memory), bool)
            try:
                starts[index if index.size else []] = True
            except IndexError as error:
                raise InputError(
                    f"rows should pick from a batch of {len(memory)}: {error}"
                ) from None
            memory[starts] = 0
            gate.start_episodes(starts)

    def act(
        self,
        observation: Any,
        deterministic: bool = True,
        action_mask: Any = None,
        *,
        agent: Hashable = None,
    ) -> Any:
        """Return the action for one observation, ready for `env.step`.

        Sampling draws from torch's global generator. A mask inside the observation is used
        unless `action_mask` is given. Each `agent` has a memory of its own, and a policy
        trained with `env.agents.identity` needs to be told which one it is playing.
        """
        given = self._arguments.sized_for(observation, action_mask, is_batch=False)
        arrays = given.read_one(observation, action_mask, agent)
        if self.actions.controller is not None:
            arrays[ORIGINAL] = np.array([Original(observation, {})])
        return self.actions.unpack(self._act(arrays, given.actions, deterministic, agent)[0])

    def act_batch(
        self,
        observations: Any,
        deterministic: bool = True,
        action_mask: Any = None,
        *,
        agents: Sequence[Hashable] | None = None,
    ) -> Any:
        """Return the actions for a batch of observations, as a Gymnasium vector env gives them.

        Each row has a memory of its own, which `reset(rows)` clears. `agents` names each row's
        agent, for a policy trained with `env.agents.identity`.
        """
        given = self._arguments.sized_for(observations, action_mask, is_batch=True)
        arrays = given.read_batch(observations, action_mask, agents)
        if self.actions.controller is not None:
            rows = range(len(next(iter(arrays.values()))))
            arrays[ORIGINAL] = np.array([Original(rows_in(observations, x), {}) for x in rows])
        return self.actions.unpack_batch(self._act(arrays, given.actions, deterministic, _BATCH))

    def _act(
        self, arrays: Arrays, actions: Actions, deterministic: bool, owner: Hashable
    ) -> np.ndarray:
        """Return the environment's values for a checked batch, with the memory of `owner`."""
        actor = PolicyActor(self, sample=not deterministic)
        rows = len(next(iter(arrays.values())))
        actor.actions = actions
        memory, gate = self._hidden_states.get(owner) or (
            actor.initial_state(rows),
            Gate(actions, rows),
        )
        if len(memory) != rows:
            raise InputError(
                f"the policy remembers a batch of {len(memory)} rows, not {rows}; reset() it first"
            )
        _, values, memory = gate.act(actor, gate.show(arrays), memory, actor.global_noise(rows))
        if actor.memory_size or not gate.is_open:
            self._hidden_states[owner] = memory, gate
        return values

    def frozen_copy(self, weights: Mapping[str, Any] | None = None) -> "Policy[HeadType]":
        """Return a new policy on the CPU, with this one's weights unless others are given."""
        with torch.random.fork_rng(devices=[]):
            copy = Policy(self.fields, self.actions.parts, self.config, self.head_kind, self.masked)
        if weights is None:  # pruning or a parametrisation leaves keys that the copy has not
            copy.load_state_dict(self.state_dict() | computed_weights(self), strict=False)
        else:
            copy.load_state_dict(weights)
        return copy.requires_grad_(False).eval()


class PolicyActor(LearningActor):
    """Runs a policy in torch. Given its state as a tensor, it answers in tensors."""

    takes_tensors = True

    def __init__(self, policy: Policy, *, sample: bool = True) -> None:
        self.policy, self.samples = policy, sample
        self.fields, self.actions = policy.fields, policy.actions
        self.reads_masks, self.memory_size = policy.masked, policy.memory_size
        self.keeps_states = not policy.config.window
        self._members: dict[Policy, PolicyActor] = {}
        self.graph: Callable[..., tuple[Tensor, Tensor | None]] | None = None
        """Stands in for `choose`, where a graph has been made of that."""

    def playing(self, agent: Hashable) -> "PolicyActor":
        if (member := self.policy.playing(agent)) is self.policy:
            return self
        if member not in self._members:
            self._members[member] = PolicyActor(member, sample=self.samples)
        return self._members[member]

    @property
    def spaces(self) -> Spaces:
        return self.policy.spaces

    def fit_to(self, offered: Spaces) -> Spaces:
        """Resize to as many entities as these spaces hold, and return the policy's new spaces."""
        spaces = self.policy.spaces.resized_like(offered)
        self.fields, self.actions = spaces.fields, Actions(spaces.parts, self.actions.simplex)
        return spaces

    def noise(self, generators: Generators) -> Noise | None:
        if not self.samples:
            return None
        if isinstance(generators, BatchDraws):
            return Noise(draw_noise((generators.rows,), self.actions, generators.rng))
        uniform = uniform_draws(generators, self.actions.noise_size, np.float32)
        return Noise(to_noise(torch.from_numpy(uniform), self.actions))

    def fingerprint(self) -> Hashable | None:
        return None if self.samples else self.checksum()

    def global_noise(self, rows: int) -> Noise | None:
        """Draw one step's noise from torch's global generator."""
        size = self.actions.noise_size
        return Noise(to_noise(torch.rand(rows, size), self.actions)) if self.samples else None

    @torch.no_grad()
    def act(self, observations: Arrays, state: Array, noise: Noise | None) -> tuple[Array, Array]:
        device, (draws, explores) = self.policy.device, noise or Noise(None)
        if isinstance(explores, np.ndarray) and not explores.any():
            explores = None
        given = state if self.memory_size else None, draws, explores
        raw, memory = (self.graph or self.choose)(
            to_tensors(observations, device),
            *[None if each is None else to_tensor(each, device) for each in given],
        )
        if isinstance(state, np.ndarray):
            return raw.numpy(force=True), state if memory is None else memory.numpy(force=True)
        return raw.to(state.device), state if memory is None else memory.to(state.device)

    def choose(
        self,
        observations: Tensors,
        memory: Tensor | None,
        draws: Tensor | None,
        explores: Tensor | None,
    ) -> tuple[Tensor, Tensor | None]:
        """Return raw actions and the next hidden state, on the policy's device."""
        with self.policy.acting():
            raw, memory = self.policy(observations, memory, draws)
        if explores is not None:
            mask = self.policy.mask_of(observations)
            uniform = uniform_actions(cast(Tensor, draws), mask, self.actions)
            raw = torch.where(explores[:, None], uniform, raw)
        return raw.float(), memory

    def refresh(self) -> None:
        """Take up the policy's present weights, for a subclass that acts from a copy of them."""

    def frozen_copy(self, weights: Mapping[str, Any] | None = None) -> "PolicyActor":
        return PolicyActor(self.policy.frozen_copy(weights), sample=self.samples)

    def state_dict(self) -> Mapping[str, Any]:
        return self.policy.state_dict()
