"""The body that every policy and critic has: encoders, hidden layers, memory and an output."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from rl_lightning.core.components import Component
from rl_lightning.core.errors import InputError
from rl_lightning.core.validation import SettingError, check_memory
from rl_lightning.networks.attention import AttentionMemory, Windows
from rl_lightning.networks.config import NetworkConfig
from rl_lightning.networks.encoders import Encoder, output_width
from rl_lightning.networks.layers import BYTES_PER_WEIGHT, HiddenLayers, OutputLayer, ResidualLayers
from rl_lightning.networks.normalization import Tensors
from rl_lightning.spaces.fields import Field


class Context(NamedTuple):
    """The hidden state and episode starts that make a flat batch into sequences.

    The batch has `steps × sequences` samples, in that order.
    """

    state: Tensor
    """[sequences, state size], before the first step."""
    starts: Tensor | None = None
    """[steps, sequences], true at an episode's first step. None for a single step."""
    resumed: Tensor | None = None
    """[steps, sequences, state size]: where `starts` is true, the state to go on from, if not 0."""


class _LSTMCell(nn.LSTMCell):
    """With its hidden and cell states side by side."""

    @property
    def state_size(self) -> int:
        return 2 * self.hidden_size

    def forward(self, inputs: Tensor, state: Tensor) -> Tensor:  # type: ignore[override]
        halves = state[:, : self.hidden_size], state[:, self.hidden_size :]
        return torch.cat(super().forward(inputs, halves), 1)


_CELLS = {"lstm": _LSTMCell, "gru": nn.GRUCell}


class Memory(nn.Module):
    """A recurrent layer, which runs `cell(inputs, state)` along sequences.

    A state is zeros at an episode's start, and its first `width` entries are the output.
    """

    def __init__(self, kind: str | Component, inputs: int, width: int) -> None:
        super().__init__()
        check_memory("network.memory_size", BYTES_PER_WEIGHT * 3 * width * (inputs + width))
        named = Component(class_path=_CELLS[kind]) if isinstance(kind, str) else kind
        self.cell = named.build(nn.Module, inputs, width)
        self.width, self.state_size = width, int(getattr(self.cell, "state_size", width))
        self._check_cell(named.name, inputs)

    def _check_cell(self, name: str, inputs: int) -> None:
        example = torch.zeros(2, inputs), torch.zeros(2, self.state_size)
        if self.state_size < self.width:
            problem = f"has a state_size of {self.state_size}, below memory_size, {self.width}"
        elif (size := output_width(self.cell, name, *example)) != self.state_size:
            problem = f"should return the next state, of {self.state_size} entries, not {size}"
        else:
            return
        raise SettingError("network.memory", f"{name} {problem}")

    def _step(self, inputs: Tensor, state: Tensor) -> Tensor:
        return self.cell(inputs.float(), state).float()

    def forward(
        self, features: Tensor, state: Tensor, starts: Tensor | None, resumed: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Return each sample's output and the state after it, given the parts of a `Context`."""
        if starts is None:
            state = self._step(features, state)
            return state[:, : self.width], state
        steps, states = features.unflatten(0, starts.shape), []
        for step, (inputs, continues) in enumerate(zip(steps, ~starts[..., None], strict=True)):
            state = state * continues if resumed is None else state.where(continues, resumed[step])
            states.append(state := self._step(inputs, state))
        joined = torch.cat(states)
        return joined[:, : self.width], joined


class Pointer(nn.Module):
    """Features for choosing an entity, given the whole observation (Vinyals et al., 2015)."""

    def __init__(self, features: int, size: int) -> None:
        super().__init__()
        self.of_whole = nn.Linear(features, size)
        self.of_entity = nn.Linear(size, size)

    def forward(self, features: Tensor, entities: Tensor) -> Tensor:
        return entities + (self.of_whole(features)[:, None] + self.of_entity(entities)).relu()


class Activations(NamedTuple):
    """What a network computes for a batch."""

    outputs: Tensor
    features: Tensor
    """What the last layer read."""
    states: Tensor | Windows | None
    """The memory after each sample."""


class Network(nn.Module):
    """Encoders, hidden layers, optional memory and a linear output."""

    def __init__(
        self,
        fields: Sequence[Field],
        config: NetworkConfig,
        outputs: int,
        *,
        output_gain: float = 1.0,
        action_inputs: int = 0,
        choose_from: str = "",
    ) -> None:
        """With `choose_from`, there are `outputs` for each row of that key's table."""
        super().__init__()
        self.encoder = Encoder(fields, config)
        layers = ResidualLayers if config.residual else HiddenLayers
        self.hidden = layers(self.encoder.width + action_inputs, config)
        self.memory: Memory | AttentionMemory | None = None
        self.feature_size, self.memory_size = self.hidden.width, 0
        if config.memory == "attention":
            self.memory = AttentionMemory(self.hidden.width, config)
        elif config.memory is not None:
            self.memory = Memory(config.memory, self.hidden.width, config.memory_size)
        if self.memory is not None:
            self.feature_size, self.memory_size = self.memory.width, self.memory.state_size
        self.choose_from, last = choose_from, self.feature_size
        if choose_from:
            if choose_from not in self.encoder.set_keys:
                problem = f"the policy has to read {choose_from}, and with no encoder of your own"
                raise SettingError("network.choose_from", problem)
            self.pointer = Pointer(self.feature_size, last := config.entity_size)
        self.output = OutputLayer(last, outputs, config, output_gain)
        self.fast_mlp: Callable[[Tensor], tuple[Tensor, Tensor]] | None = None
        """Stands in for the hidden and output layers during a fit, where one applies."""

    def forward(
        self, inputs: Tensors, context: Context | None = None, actions: Tensor | None = None
    ) -> Activations:
        encoded, entities = (
            self.encoder.with_entities(inputs) if self.choose_from else (self.encoder(inputs), None)
        )
        if actions is not None:
            if (times := len(actions) // len(encoded)) > 1:  # several for each observation
                encoded = encoded.repeat(times, 1)
            encoded = torch.cat([encoded, actions], 1)
        if self.fast_mlp is not None:
            return Activations(*self.fast_mlp(encoded), None)
        features, states = self.hidden(encoded), None
        if self.memory is not None:
            if context is None:
                raise InputError(
                    "network.memory: the loss runs a network without the steps before; use "
                    "batch.through(network) off-policy, and self.predict(batch) on-policy"
                )
            features, states = self.memory(features, *context)
        return Activations(self.outputs_from(features, inputs, entities), features, states)

    def outputs_from(
        self, features: Tensor, inputs: Tensors, entities: Tensors | None = None
    ) -> Tensor:
        """Apply the last layer to the features, or with `choose_from`, to each entity."""
        if not self.choose_from:
            return self.output(features)
        entities = entities or self.encoder.with_entities(inputs)[1]
        return self.output(self.pointer(features, entities[self.choose_from])).flatten(1)
