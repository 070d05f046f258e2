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
from rl_lightning.spaces.fields import MASK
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
    ports = [Port(_name("observation", f.path), f.key, f.shape, f.dtype) for f in policy.fields]
    return ports + [Port(MASK, MASK, (policy.actions.mask_size,), "bool")] * policy.masked


def action_ports(policy: Policy[Any]) -> list[Port]:
    return [Port(_name("action", p.path), p.key, p.shape, p.dtype) for p in policy.actions.parts]


def _memory_ports(policy: Policy[Any], name: str) -> list[Port]:
    return [Port(name, name, (policy.memory_size,), "float32")] if policy.memory_size else []


def input_ports(policy: Policy[Any]) -> list[Port]:
    return observation_ports(policy) + _memory_ports(policy, MEMORY)


def output_ports(policy: Policy[Any]) -> list[Port]:
    return action_ports(policy) + _memory_ports(policy, NEXT_MEMORY)


class _Greedy(nn.Module):
    def __init__(self, policy: Policy[Any]) -> None:
        super().__init__()
        self.policy = policy
        self.keys = [port.key for port in observation_ports(policy)]

    def forward(self, inputs: list[Tensor]) -> list[Tensor]:
        memory = inputs[-1] if self.policy.memory_size else None
        raw, memory = self.policy(dict(zip(self.keys, inputs, strict=False)), memory)
        return [*self.policy.env_actions(raw).values(), *([] if memory is None else [memory])]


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


def to_onnx(policy: Policy[Any]) -> "onnx.ModelProto":
    """The greedy policy, for batches of any size."""
    ports = input_ports(policy)
    # A batch of 1 would be taken for a constant.
    examples = [torch.zeros(2, *port.shape, dtype=getattr(torch, port.dtype)) for port in ports]
    batch = torch.export.Dim("batch")
    try:
        with _quietly():
            program = torch.onnx.export(
                _Greedy(copy.deepcopy(policy).cpu()).eval(),
                (examples,),
                input_names=[port.name for port in ports],
                output_names=[port.name for port in output_ports(policy)],
                dynamic_shapes=([{0: batch} for _ in ports],),
                opset_version=OPSET,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        if not policy.has_own_parts:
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
