"""A policy as one function of named arrays, and that function as an ONNX model."""

import contextlib
import copy
import functools
import logging
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from rl_lightning.core.errors import RunError, first_line
from rl_lightning.networks.policy import Policy
from rl_lightning.spaces.entities import EntityField
from rl_lightning.spaces.fields import CONTROLLER, MASK, PREVIOUS, Field, given_fields
from rl_lightning.spaces.nesting import KeyPath

if TYPE_CHECKING:
    import onnx

MEMORY, NEXT_MEMORY = "memory", "next_memory"
OPSET = 18
_LARGEST = torch.finfo(torch.float32).max


class Port(NamedTuple):
    """An input or output. `key` is the policy's name for it, and `shape` leaves out the batch."""

    name: str
    key: str
    shape: tuple[int, ...]
    dtype: str


def _name(root: str, path: KeyPath) -> str:
    # The prefix keeps an observation called "memory" or "action" apart from those.
    return ".".join(map(str, (root, *path)))


def _input_fields(policy: Policy) -> tuple[Field, ...]:
    """Return an export's inputs.

    An export cannot run a controller, so it is given that one's action.
    """
    added = (x for x in policy.fields if x.origin == "action" and x.key == CONTROLLER)
    return *given_fields(policy.fields), *added


def observation_ports(policy: Policy) -> list[Port]:
    """Return the inputs for the observation, the controller's action, and the mask."""
    ports = [
        Port(
            f.key if f.origin == "action" else _name("observation", f.path), f.key, f.shape, f.dtype
        )
        for f in _input_fields(policy)
    ]
    return ports + (
        [Port(MASK, MASK, (policy.actions.mask_size,), "bool")] if policy.masked else []
    )


def action_ports(policy: Policy) -> list[Port]:
    """Return an output for each part of the action."""
    return [Port(_name("action", p.path), p.key, p.shape, p.dtype) for p in policy.actions.parts]


def state_size(policy: Policy) -> int:
    """Return the size of the state: the hidden state, then any previous rate-limited action."""
    actions = policy.actions
    return policy.memory_size + (0 if actions.max_change is None else actions.continuous_size)


def _memory_ports(policy: Policy, name: str) -> list[Port]:
    return [Port(name, name, (size,), "float32")] if (size := state_size(policy)) else []


def input_ports(policy: Policy) -> list[Port]:
    """Return all inputs of the exported function."""
    return observation_ports(policy) + _memory_ports(policy, MEMORY)


def output_ports(policy: Policy) -> list[Port]:
    """Return all outputs of the exported function."""
    return action_ports(policy) + _memory_ports(policy, NEXT_MEMORY)


class Greedy(nn.Module):
    """The greedy policy as a module, from a tensor for each input to one for each output."""

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.policy = copy.deepcopy(policy).cpu()
        if policy.actions.choose_from:
            self.policy.transform[-1] = 2**24  # there may be more entities than in training
        self.inputs, self.outputs = input_ports(policy), output_ports(policy)
        self._keys = [port.key for port in observation_ports(policy)]

    def forward(self, inputs: list[Tensor]) -> list[Tensor]:
        return self.act(inputs, self.accepts(inputs))

    def accepts(self, inputs: list[Tensor]) -> Tensor:
        """Return whether `Policy.act` would take each row, as [batch, 1].

        Any input may be floats.
        """
        fields, policy = _input_fields(self.policy), self.policy
        checks = [_is_readable(field, x.float()) for field, x in zip(fields, inputs, strict=False)]
        if policy.masked:
            masks = inputs[len(fields)]
            choices = policy.actions.by_choice(masks)
            checks += [choice.float().sum(1, keepdim=True) > 0 for choice in choices]
        if state_size(policy):
            checks.append(inputs[-1].abs() <= _LARGEST)
        faults = ((~each)[..., None].float().flatten(1).sum(1, keepdim=True) for each in checks)
        return functools.reduce(torch.add, faults) < 0.5

    def act(self, inputs: list[Tensor], accepted: Tensor) -> list[Tensor]:
        """Act.

        A row that is not accepted keeps its state, and moves to the controller's or to rest.
        """
        policy, actions, size = self.policy, self.policy.actions, self.policy.memory_size
        observations = dict(zip(self._keys, inputs, strict=False))
        for field in given_fields(policy.fields):
            if field.kind == "discrete":  # an index out of range would stop the runtime
                starts = torch.tensor(field.starts).reshape(field.shape)
                is_kept = accepted.reshape(-1, *[1] * len(field.shape))
                observations[field.key] = observations[field.key].where(is_kept, starts)
        rest = torch.tensor(actions.rest(1).tolist())
        if actions.max_change is not None:
            moved = inputs[-1][:, size:]
            observations[PREVIOUS] = torch.where(moved.abs() <= _LARGEST, moved, 0.0) + rest
        fallback = torch.tensor(actions.resting(None).tolist()).expand(accepted.shape[0], -1)
        if actions.controller is not None:
            given, (low, high) = observations[CONTROLLER], policy.transform[2:]
            is_finite = (~(given.abs() <= _LARGEST)).float().sum(1, keepdim=True) < 0.5
            fallback = torch.minimum(torch.maximum(given, low), high).where(is_finite, fallback)
            observations[CONTROLLER] = fallback
        raw, memory = policy(observations, inputs[-1][:, :size] if size else None)
        values = actions.gated(actions.values(raw, policy.transform), observations, corrects=True)
        values = values.where(accepted, actions.gated(fallback, observations, corrects=False))
        state = [] if memory is None else [memory.where(accepted, inputs[-1][:, :size])]
        if actions.max_change is not None:
            state.append(values[:, len(actions.sizes) :] - rest)
        return [*policy.in_parts(values).values(), *([torch.cat(state, 1)] if state else [])]


class Raising(Greedy):
    """Fails on an input that is not accepted, so that a server answers with an error."""

    def forward(self, inputs: list[Tensor]) -> list[Tensor]:
        accepted = self.accepts(inputs)
        # ONNX has no assertion, but its runtime refuses an index that is out of range.
        checked = torch.tensor([1.0, 0.0]).index_select(0, 2 * (~accepted[:, 0]).long())
        return self.act(inputs, checked[:, None] > 0)


def _is_readable(field: Field, values: Tensor) -> Tensor:
    """Flag the entries that `Field.read` takes. NaN fails every comparison."""
    if field.kind == "discrete":
        first = torch.tensor(field.starts, dtype=torch.float32).reshape(field.shape)
        last = first + torch.tensor(field.sizes, dtype=torch.float32).reshape(field.shape) - 1
        return (values >= first) & (values <= last) & (values == values.floor())
    if field.kind == "binary":
        return (values == 0) | (values == 1)
    if (dtype := np.dtype(field.box_dtype or field.dtype)).kind in "iu":
        low, high = float(np.iinfo(dtype).min), float(np.iinfo(dtype).max)
        return (values >= low) & (values <= high) & (values == values.floor())
    return values.abs() <= _LARGEST


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Silence the exporter, which warns of its own internals and of torchvision being absent."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)


def _entity_axes(policy: Policy) -> dict[str, dict[int, Any]]:
    """Return, by key, the axes whose size follows the number of entities."""
    axes: dict[str, dict[int, Any]] = {}
    for index, field in enumerate(policy.fields):
        if isinstance(field, EntityField) and field.capacity > 1:
            room = torch.export.Dim(f"entities_{index}")
            axes[field.key] = {1: room}
            if field.edge_width:
                axes[field.key][2] = field.edge_width * room + 1 + field.width
            if field.key == policy.actions.choose_from:
                axes[MASK] = {1: room}
    return axes


def to_onnx(policy: Policy, *, raises: bool = False) -> "onnx.ModelProto":
    """Export the greedy policy, for batches of any size. On a bad input it `raises`, or rests."""
    return as_model((Raising if raises else Greedy)(policy), rows=None)


def as_model(function: Greedy, rows: int | None) -> "onnx.ModelProto":
    """Export a function as an ONNX model, for batches of so many rows, or of any."""
    ports, batch = function.inputs, torch.export.Dim("batch")
    axes = _entity_axes(function.policy)
    # A batch of 1 would be taken for a constant.
    examples = [torch.zeros(rows or 2, *p.shape, dtype=getattr(torch, p.dtype)) for p in ports]
    try:
        with _quietly():
            program = torch.onnx.export(
                function.eval(),
                (examples,),
                input_names=[port.name for port in ports],
                output_names=[port.name for port in function.outputs],
                dynamic_shapes=None
                if rows
                else ([{0: batch} | axes.get(port.key, {}) for port in ports],),
                opset_version=OPSET,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        if not function.policy.has_own_parts:
            raise
        cause = first_line(error.__cause__ or error)
        raise RunError(
            f"torch cannot express your own part of the network in ONNX: {cause}"
        ) from None
    assert program is not None
    model = program.model_proto
    for node in model.graph.node:
        del node.metadata_props[:]  # stack traces, with the paths of the machine that exported
    return model
