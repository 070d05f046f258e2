"""Attention among the entities of an observation, and over the last steps of an episode."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from rl_lightning.core.validation import check_memory
from rl_lightning.networks.config import NetworkConfig
from rl_lightning.networks.layers import BYTES_PER_WEIGHT
from rl_lightning.spaces.entities import EntityField

_HEADS = 4
_HIDDEN = -1e9  # as a bias; finite, so that no row of a softmax is all −∞
_BYTES_OF_A_LAYER = 30_000  # as Python objects, however narrow it is
_STEPS_AT_ONCE = 64
_DISTANCE_GAIN = 10.0  # a bias has to reach several units, where Adam moves it by its rate


class Attention(nn.Module):
    """Multi-head scaled dot-product attention, with an additive bias."""

    def __init__(self, width: int, setting: str) -> None:
        super().__init__()
        check_memory(setting, BYTES_PER_WEIGHT * 8 * width**2)
        self.heads = math.gcd(width, _HEADS)
        self.query, self.key, self.value = (nn.Linear(width, width) for _ in range(3))

    def forward(self, queries: Tensor, sources: Tensor, bias: Tensor) -> Tensor:
        """Return [batch, queries, width]. `bias` broadcasts to [batch, heads, queries, sources]."""
        parts = self.query(queries), self.key(sources), self.value(sources)
        query, key, value = (x.unflatten(2, (self.heads, -1)).transpose(1, 2) for x in parts)
        attended = functional.scaled_dot_product_attention(query, key, value, bias.to(query.dtype))
        return torch.cat(attended.unbind(1), 2)


def _two_layers(inputs: int, width: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, 2 * width), nn.ReLU(), nn.Linear(2 * width, width))


class _EntityBlock(nn.Module):
    """A transformer block. In a graph, edges bias all heads, and half see only neighbours."""

    def __init__(self, width: int, edge_width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.attention = Attention(width, "network.entity_size")
        self.mix = _two_layers(2 * width, width)
        self.of_edges = nn.Linear(2 * edge_width, self.attention.heads) if edge_width else None

    def forward(self, tokens: Tensor, bias: Tensor, edges: Tensor | None) -> Tensor:
        if edges is not None and self.of_edges is not None:
            heads, places = (
                torch.arange(n, device=bias.device) for n in (self.attention.heads, tokens.shape[1])
            )
            links = edges[..., 0] + edges[..., edges.shape[-1] // 2]
            is_apart = (links == 0) & (places[:, None] != places) & (places[:, None] > 0)
            is_hidden = is_apart[:, None] & (heads % 2 == 1)[:, None, None]
            bias = bias + self.of_edges(edges).permute(0, 3, 1, 2) + _HIDDEN * is_hidden
        seen = self.norm(tokens)
        return tokens + self.mix(torch.cat([seen, self.attention(seen, seen, bias)], 2))


class EntityEncoder(nn.Module):
    """A transformer over a set of entities, blind to their order and padding (Lee et al., 2019).

    One more token stands for the other keys and the count, so that a set may be empty.
    """

    def __init__(self, field: EntityField, context: int, config: NetworkConfig) -> None:
        super().__init__()
        self.field, size, edge_width = field, config.entity_size, field.edge_width
        check_memory("network.entity_size", BYTES_PER_WEIGHT * 8 * size**2)
        check_memory(
            "network.entity_layers", config.entity_layers * (_BYTES_OF_A_LAYER + 8 * size**2)
        )
        self.embed = _two_layers(field.width + context + 2 * edge_width, size)
        self.summary = nn.Linear(context + 1, size)
        self.rounds = nn.ModuleList(
            _EntityBlock(size, edge_width) for _ in range(config.entity_layers)
        )
        self.width = 2 * size

    def forward(self, tables: Tensor, context: Tensor) -> tuple[Tensor, Tensor]:
        """Return the features of the whole set, and [batch, capacity, size] for its entities."""
        (flags, features, edges) = self.field.split(tables)
        capacity = tables.shape[1]
        padding = 0
        if type(tables) is Tensor and tables.is_cpu and not torch.compiler.is_compiling():
            # The padding after the last entity would only cost time.
            used = int(flags.any(0).nonzero().numpy().max(initial=0)) + 1
            flags = flags[:, :used]
            features = features[:, :used]
            edges = edges[:, :used, :used]
            padding = capacity - used
        inputs = [features, context[:, None].expand(-1, flags.shape[1], -1)]
        pairs = None
        if self.field.edge_width:
            pairs = torch.cat([edges, edges.transpose(1, 2)], 3)  # from each, and to each
            inputs.append(pairs.sum(2).asinh())
            pairs = functional.pad(pairs, (0, 0, 1, 0, 1, 0))
        count = flags.sum(1, keepdim=True)
        summary = self.summary(torch.cat([context, count.log1p()], 1))
        tokens = torch.cat([summary[:, None], self.embed(torch.cat(inputs, 2))], 1)
        bias = functional.pad(_HIDDEN * (1 - flags), (1, 0))[:, None, None]
        for each in self.rounds:
            tokens = each(tokens, bias, pairs)
        entities = tokens[:, 1:] * flags[..., None]
        whole = torch.cat([tokens[:, 0], entities.sum(1) / count.clamp(min=1)], 1)
        return whole, functional.pad(entities, (0, 0, 0, padding)) if padding else entities


class Windows:
    """The hidden state after each sample of `steps × sequences`, made only on request."""

    def __init__(self, slots: Tensor, window: int) -> None:
        self._slots, self._window = slots, window
        """[window + steps, sequences, slot size]"""

    def __getitem__(self, rows: slice | Tensor) -> Tensor:
        slots, sequences = self._slots, self._slots.shape[1]
        samples = (len(slots) - self._window) * sequences
        index = torch.arange(samples, device=slots.device)[rows, None]
        steps = index // sequences + torch.arange(1, self._window + 1, device=slots.device)
        return slots[steps, index % sequences].flatten(1)

    def delayed(self, steps: int) -> Tensor:
        """Return, for each sample, the slot of `steps` before, which is at least the window.

        A sequence of that many samples then holds the state that it starts from, one slot each.
        """
        padded = functional.pad(self._slots, (0, 0, 0, 0, steps - self._window, 0))
        return padded[:-steps].flatten(0, 1)


class AttentionMemory(nn.Module):
    """Attention over the last steps of an episode, with a learned bias for their distance.

    The state has a slot for each past step: its features, and its number in the episode, which is
    0 before the first. No gradient reaches a slot that was carried in (Dai et al., 2019).
    """

    def __init__(self, inputs: int, config: NetworkConfig) -> None:
        super().__init__()
        self.width, self.window = config.memory_size, config.memory_window
        self.state_size = self.window * (self.width + 1)
        check_memory("network.memory_window", BYTES_PER_WEIGHT * _STEPS_AT_ONCE * self.state_size)
        self.embed = nn.Linear(inputs, self.width)
        self.attention = Attention(self.width, "network.memory_size")
        self.mix = nn.Linear(2 * self.width, self.width)
        # Heads start out reaching back by different amounts (Press et al., 2022).
        slopes = 4.0 ** -torch.arange(self.attention.heads)
        self.of_distance = nn.Parameter(
            -slopes[:, None] * torch.arange(self.window + 1) / _DISTANCE_GAIN
        )

    def forward(
        self, features: Tensor, state: Tensor, starts: Tensor | None, resumed: None = None
    ) -> tuple[Tensor, Tensor | Windows]:
        """Return the outputs and the next states. Rollouts with invalid rows are refused."""
        past = state.unflatten(1, (-1, self.width + 1))[:, -self.window :]
        new, numbers = self.embed(features).float(), past[:, -1:, -1] + 1
        if starts is None:
            new = new[:, None]
        else:
            new = new.unflatten(0, starts.shape).transpose(0, 1)
            steps = torch.arange(len(starts), device=new.device)
            latest = torch.where(starts.T, steps, -1).cummax(1).values
            numbers = torch.where(latest < 0, numbers + steps, steps - latest + 1)
        numbers = numbers.clamp(max=self.window + 1)
        slots = torch.cat([past, torch.cat([new, numbers[..., None]], 2)], 1)
        pieces = range(0, new.shape[1], _STEPS_AT_ONCE)
        attended = [
            self._attend(slots[:, first : first + self.window + _STEPS_AT_ONCE]) for first in pieces
        ]
        outputs = (
            self.mix(torch.cat([new, torch.cat(attended, 1)], 2))
            .tanh()
            .transpose(0, 1)
            .flatten(0, 1)
        )
        if starts is None:
            return outputs, slots[:, 1:].flatten(1)
        return outputs, Windows(slots.detach().transpose(0, 1), self.window)

    def _attend(self, slots: Tensor) -> Tensor:
        """Attend from each slot after the first `window`."""
        places = torch.arange(slots.shape[1], device=slots.device)
        distances = places[self.window :, None] - places
        is_hidden = (distances < 0) | (distances >= slots[:, self.window :, -1:])
        bias = _DISTANCE_GAIN * self.of_distance[:, distances.clamp(0, self.window)]
        bias = bias + _HIDDEN * is_hidden[:, None]
        return self.attention(slots[:, self.window :, :-1], slots[..., :-1], bias)
