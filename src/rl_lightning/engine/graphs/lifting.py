"""Turning what a trace baked into a graph into inputs of it: numbers, noise and tensors.

Runs that differ only in rates and weights then have one graph, and so one build. Noise is drawn
outside the graph, by the calls that the eager loss would make, so that both see the same.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

aten = torch.ops.aten

_TAKE_NUMBERS = {
    getattr(aten, name + suffix)
    for name in ("add", "sub", "mul", "div", "lerp", "clamp", "clamp_min", "clamp_max")
    for suffix in ("", "_")
}
_DRAWS: dict[Any, Callable[[Tensor], Any]] = {
    **dict.fromkeys((aten.randn, aten.randn_like), Tensor.normal_),
    **dict.fromkeys((aten.rand, aten.rand_like), Tensor.uniform_),
}


class NotTraceableError(Exception):
    """The update does something that one graph cannot hold."""


class Lifted:
    """Rewrites a graph. `inputs` are to follow its own, and `draws` fill the noise among them."""

    def __init__(self, module: fx.GraphModule, device: torch.device) -> None:
        self._graph, self._device = module.graph, device
        self.inputs: list[Tensor] = []
        self.draws: list[Callable[[], Any]] = []
        self._numbers: list[float] = []
        self._all_numbers = self._new_input(torch.zeros(0))
        for node in list(self._graph.nodes):
            if node.op == "get_attr":
                self._replace(node, getattr(module, node.target))
            elif node.op == "call_function":
                self._lift(node)
        self.inputs[0] = torch.tensor(self._numbers, device=device)

    def _new_input(self, value: Tensor) -> fx.Node:
        self.inputs.append(value)
        with self._graph.inserting_after(self._graph.find_nodes(op="placeholder")[-1]):
            return self._graph.placeholder(f"lifted_{len(self.inputs)}")

    def _replace(self, node: fx.Node, value: Tensor) -> None:
        node.replace_all_uses_with(self._new_input(value))
        self._graph.erase_node(node)

    def _lift(self, node: fx.Node) -> None:
        operation = getattr(node.target, "overloadpacket", None)
        result: Any = node.meta.get("val")
        if draw := _DRAWS.get(operation):
            noise = torch.empty(result.shape, dtype=result.dtype, device=self._device)
            self.draws.append(partial(draw, noise))
            self._replace(node, noise)
        elif torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
            raise NotTraceableError(f"it draws random numbers with {operation}")
        elif operation in _TAKE_NUMBERS and "rounding_mode" not in node.kwargs:
            first = node.all_input_nodes[0].meta.get("val", result)
            if result.dtype == first.dtype == torch.float32:
                self._lift_numbers(node, operation)

    def _lift_numbers(self, node: fx.Node, operation: Any) -> None:
        if "alpha" not in node.kwargs and not any(type(each) is float for each in node.args):
            return
        with self._graph.inserting_before(node):
            args = [self._number(x) if isinstance(x, int | float) else x for x in node.args]
            if (alpha := node.kwargs.get("alpha")) is not None:
                args[1] = self._graph.call_function(aten.mul.Tensor, (args[1], self._number(alpha)))
        node.target, node.args, node.kwargs = operation.Tensor, tuple(args), {}

    def _number(self, value: Any) -> fx.Node:
        self._numbers.append(float(value))
        return self._graph.call_function(
            aten.select.int, (self._all_numbers, 0, len(self._numbers) - 1)
        )
