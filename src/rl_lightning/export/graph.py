"""A policy as one function of named arrays, and that function as an ONNX model."""

import contextlib
import copy
import logging
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from rl_lightning.core.errors import RunError
from rl_lightning.networks.policy import Policy
from rl_lightning.spaces.entities import EntityField
from rl_lightning.spaces.fields import MASK, PREVIOUS, given_fields
from rl_lightning.spaces.nesting import KeyPath

if TYPE_CHECKING:
    import onnx

MEMORY, NEXT_MEMORY = "memory", "next_memory"
OPSET = 18


class Port(NamedTuple):
    """An input or output. `key` is the policy's name for it, and `shape` leaves out the batch."""

    name: str
    key: str
    shape: tuple[int, ...]
    dtype: str


def _name(root: str, path: KeyPath) -> str:
    # The prefix keeps an observation called "memory" or "action" apart from those.
    return ".".join(map(str, (root, *path)))


def observation_ports(policy: Policy[Any]) -> list[Port]:
    given = given_fields(policy.fields)
    ports = [Port(_name("observation", f.path), f.key, f.shape, f.dtype) for f in given]
    return ports + [Port(MASK, MASK, (policy.actions.mask_size,), "bool")] * policy.masked


def action_ports(policy: Policy[Any]) -> list[Port]:
    return [Port(_name("action", p.path), p.key, p.shape, p.dtype) for p in policy.actions.parts]


def state_size(policy: Policy[Any]) -> int:
    """The policy's memory, then with `max_change` the last Box values less those at rest."""
    actions = policy.actions
    return policy.memory_size + actions.continuous_size * (actions.max_change is not None)


def _memory_ports(policy: Policy[Any], name: str) -> list[Port]:
    return [Port(name, name, (size,), "float32")] if (size := state_size(policy)) else []


def input_ports(policy: Policy[Any]) -> list[Port]:
    return observation_ports(policy) + _memory_ports(policy, MEMORY)


def output_ports(policy: Policy[Any]) -> list[Port]:
    return action_ports(policy) + _memory_ports(policy, NEXT_MEMORY)


class Greedy(nn.Module):
    """From a tensor for each of `inputs` to one for each of `outputs`."""

    def __init__(self, policy: Policy[Any]) -> None:
        super().__init__()
        self.policy = copy.deepcopy(policy).cpu()
        if policy.actions.choose_from:
            self.policy.transform[-1] = 2**24  # there may be more entities than in training
        self.inputs, self.outputs = input_ports(policy), output_ports(policy)
        self._keys = [port.key for port in observation_ports(policy)]

    def forward(self, inputs: list[Tensor]) -> list[Tensor]:
        policy, actions = self.policy, self.policy.actions
        observations = dict(zip(self._keys, inputs, strict=False))
        if actions.max_change is None:
            raw, memory = policy(observations, inputs[-1] if policy.memory_size else None)
            return [*policy.env_actions(raw).values(), *([] if memory is None else [memory])]
        size, rest = policy.memory_size, torch.tensor(actions.rest(1).tolist())
        previous = observations[PREVIOUS] = inputs[-1][:, size:] + rest
        raw, memory = policy(observations, inputs[-1][:, :size] if size else None)
        values = actions.limited(actions.values(raw, policy.transform, torch), previous, torch)
        moved = values[:, len(actions.sizes) :] - rest
        state = moved if memory is None else torch.cat([memory, moved], 1)
        return [*policy.in_parts(values).values(), state]


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The exporter warns of its own internals, and of torchvision being absent."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)


def _entity_axes(policy: Policy[Any]) -> dict[str, dict[int, Any]]:
    """By key, the axes whose size follows the number of entities."""
    axes: dict[str, dict[int, Any]] = {}
    for index, field in enumerate(policy.fields):
        if isinstance(field, EntityField) and field.room > 1:
            room = torch.export.Dim(f"entities_{index}")
            axes[field.key] = {1: room}
            if field.edge_width:
                axes[field.key][2] = field.edge_width * room + 1 + field.width
            if field.key == policy.actions.choose_from:
                axes[MASK] = {1: room}
    return axes


def to_onnx(policy: Policy[Any]) -> "onnx.ModelProto":
    """The greedy policy, for batches of any size."""
    return as_model(Greedy(policy), rows=None)


def as_model(function: Greedy, rows: int | None) -> "onnx.ModelProto":
    """For batches of so many rows, or of any."""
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
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise RunError(
            f"torch cannot express your own part of the network in ONNX: {cause}"
        ) from None
    assert program is not None
    model = program.model_proto
    for node in model.graph.node:
        del node.metadata_props[:]  # stack traces, with the paths of the machine that exported
    return model
