"""Tracing a whole update, from an algorithm's own loss, or any other function of tensors."""

import dataclasses
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn

from rl_lightning.engine.graphs import optimizer_steps
from rl_lightning.engine.graphs.compiler_internals import trace_operations
from rl_lightning.engine.learner import Learner
from rl_lightning.engine.optimization import Optimization, clip_gradients

aten = torch.ops.aten
Clipping = tuple[float | None, bool]
"""The limit, and whether it is on each value and not on the norm."""

_TAKE_NUMBERS = {
    getattr(aten, name + suffix)
    for name in ("add", "sub", "mul", "div", "lerp", "clamp", "clamp_min", "clamp_max")
    for suffix in ("", "_")
}
_DRAWS: dict[Any, Callable[[Tensor], Any]] = {
    **dict.fromkeys((aten.randn, aten.randn_like), Tensor.normal_),
    **dict.fromkeys((aten.rand, aten.rand_like), Tensor.uniform_),
}


def flatten_tensors(value: object, tensors: list[Tensor]) -> Hashable:
    """Collect the tensors in a nested value, and return its structure.

    Values of equal structure can share a graph.
    """
    if isinstance(value, Tensor):
        tensors.append(value)
        return value.shape, value.dtype
    if isinstance(value, dict):
        return *value, *[flatten_tensors(item, tensors) for item in value.values()]
    if isinstance(value, tuple | list):
        return tuple([flatten_tensors(item, tensors) for item in value])
    if hasattr(value, "__dataclass_fields__"):
        return flatten_tensors(vars(value), tensors)
    return value


def with_tensors(value: Any, tensors: Iterator[Tensor]) -> Any:
    """Return a copy that holds other tensors, given in the order of `flatten_tensors`."""
    if isinstance(value, Tensor):
        return next(tensors)
    if isinstance(value, dict):
        return {key: with_tensors(item, tensors) for key, item in value.items()}
    if isinstance(value, tuple | list):
        items = [with_tensors(item, tensors) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if hasattr(value, "__dataclass_fields__"):
        return dataclasses.replace(value, **with_tensors(vars(value), tensors))
    return value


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
                self._replace(node, getattr(module, node.target).detach().to(device))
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
            noise = torch.zeros(result.shape, dtype=result.dtype, device=self._device)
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
        node.target = operation.Tensor
        node.args = tuple(args)
        node.kwargs = {}

    def _number(self, value: Any) -> fx.Node:
        self._numbers.append(float(value))
        return self._graph.call_function(
            aten.select.int, (self._all_numbers, 0, len(self._numbers) - 1)
        )


@dataclasses.dataclass(frozen=True)
class Traced:
    """A traced graph, which is called as `graph(*batch tensors at batch_places, *state)`."""

    graph: fx.GraphModule
    batch_places: list[int]
    state: list[Tensor]
    """The run's own tensors, which the graph reads and changes in place."""
    draws: list[Callable[[], Any]]
    """To call before the graph: they fill the noise in `state`."""

    def used(self, batch: list[Tensor]) -> list[Tensor]:
        """Return those tensors of a batch that the graph reads."""
        return [batch[place].contiguous() for place in self.batch_places]

    def inputs(self, batch: list[Tensor]) -> list[Tensor]:
        """Return the arguments for one call, with fresh noise."""
        for draw in self.draws:
            draw()
        return self.used(batch) + self.state


@dataclasses.dataclass(frozen=True)
class TracedUpdate(Traced):
    """A traced update, whose graph returns the metrics and then any feedback."""

    metric_names: list[str]
    feedback_names: list[str]


class _Update(nn.Module):
    """A module, so that `functional_call` can put traced tensors in the algorithm's place."""

    def __init__(
        self, learner: Learner[Any], optimization: Optimization, clipping: Clipping
    ) -> None:
        super().__init__()
        self.learner, self._optimization, self._clipping = learner, optimization, clipping
        self.metric_names: list[str] = []
        self.feedback_names: list[str] = []

    def forward(self, batch: object, trained: list[Tensor], own: dict[str, Any]) -> list[Tensor]:
        learner, optimization = self.learner, self._optimization
        with learner.trainer.precision_plugin.forward_context():
            loss, metrics = learner.loss(batch)
        gradients = optimization.flat.laid_out(
            torch.autograd.grad(loss, trained, materialize_grads=True)
        )
        with torch.no_grad():
            norm = clip_gradients([gradients], optimization.role_clips, *self._clipping)
            metrics = {
                "loss/total": loss,
                **learner.to_log(metrics),
                "optimizer/gradient_norm": norm,
            }
            values = [
                torch.as_tensor(x, device=norm.device).float().reshape(()) for x in metrics.values()
            ]
            outputs = [torch.stack(values), *(x.clone() for x in learner.feedback.values())]
            self._step(own["gradients"].copy_(gradients), own)
            learner.update_targets()
        self.metric_names = list(metrics)
        self.feedback_names = list(learner.feedback)
        return outputs

    def _step(self, gradients: Tensor, own: dict[str, Any]) -> None:
        optimizer = self._optimization.optimizer
        resting = self.learner.resting_roles()
        for index, (role, span) in enumerate(self._optimization.group_spans.items()):
            if role not in resting:
                group = optimizer.param_groups[index] | {"lr": own["scheduled"][index]}
                weights, state = own["weights"][index], own["states"][index]
                optimizer_steps.step(type(optimizer), weights, gradients[span], state, group)


def trace_update(
    learner: Learner[Any],
    optimization: Optimization,
    batch: object,
    scheduled: Tensor,
    clipping: Clipping,
) -> TracedUpdate:
    """Trace loss, backward, clipping, optimizer step and target update as one graph.

    `scheduled` holds each parameter group's rate, then the values of `learner.now`.
    """
    update = _Update(learner, optimization, clipping)
    optimizer, groups = optimization.optimizer, optimization.optimizer.param_groups
    names: dict[Tensor, str] = {weight: name for name, weight in update.named_parameters()}
    frozen = {name: x.detach() for x, name in names.items() if not x.requires_grad}
    own: dict[str, Any] = {
        "scheduled": scheduled,
        "gradients": optimization.flat.gradients,
        "weights": [group["params"][0].detach() for group in groups],
        "states": [dict(sorted(optimizer_steps.state_of(optimizer, g).items())) for g in groups],
        "others": frozen | dict(update.named_buffers()),
    }
    in_batch: list[Tensor] = []
    state: list[Tensor] = []
    flatten_tensors(batch, in_batch)
    flatten_tensors(own, state)

    def run(*tensors: Tensor) -> list[Tensor]:
        traced_batch, traced = with_tensors((batch, own), iter(tensors))
        trained = optimization.views_of(traced["weights"])
        weights = {names[weight]: x.detach().requires_grad_() for weight, x in trained.items()}
        learner.now = {key: traced["scheduled"][len(groups) + i] for i, key in enumerate(now)}
        arguments = traced_batch, list(weights.values()), traced
        return torch.func.functional_call(update, weights | traced["others"], arguments)

    now = learner.now
    try:
        # Copies, as two columns of a batch may be one tensor today and two tomorrow.
        copies = [x.clone(memory_format=torch.contiguous_format) for x in in_batch]
        graph = trace_operations(run, [*copies, *state])
    finally:
        learner.now = now
        learner.feedback.clear()
    finished = _finished(graph, len(in_batch), state, scheduled.device)
    return TracedUpdate(*finished, update.metric_names, update.feedback_names)


class _Call(nn.Module):
    def __init__(self, owner: nn.Module, function: Callable[..., Any]) -> None:
        super().__init__()
        self.owner, self._function = owner, function

    def forward(self, *arguments: object) -> Any:
        return self._function(*arguments)


def trace_call(
    owner: nn.Module, function: Callable[..., Any], arguments: object, device: torch.device
) -> tuple[Traced, Any]:
    """Trace a function without gradients, which may use the weights and buffers of `owner`.

    The second result is a pattern of what it returns, for `with_tensors`.
    """
    call = _Call(owner, function)
    given = list[Tensor]()
    results = list[Any]()
    own = {name: x.detach() for name, x in (*call.named_parameters(), *call.named_buffers())}
    flatten_tensors(arguments, given)

    def run(*tensors: Tensor) -> list[Tensor]:
        traced_arguments, traced = with_tensors((arguments, own), iter(tensors))
        results.append(torch.func.functional_call(call, traced, traced_arguments))
        flatten_tensors(results[0], outputs := list[Tensor]())
        return outputs

    copies = [x.clone(memory_format=torch.contiguous_format) for x in given]
    graph = trace_operations(run, [*copies, *own.values()])
    return Traced(*_finished(graph, len(given), [*own.values()], device)), results[0]


def _finished(
    graph: fx.GraphModule, batch_size: int, state: list[Tensor], device: torch.device
) -> tuple[fx.GraphModule, list[int], list[Tensor], list[Callable[[], Any]]]:
    """Return the fields of `Traced`. `batch_size` counts the tensors of the batch."""
    lifted = Lifted(graph, device)
    used, state = _drop_unused_inputs(graph), state + lifted.inputs
    return (
        graph,
        [place for place in used if place < batch_size],
        [state[place - batch_size] for place in used if place >= batch_size],
        lifted.draws,
    )


def _drop_unused_inputs(module: fx.GraphModule) -> list[int]:
    """Returns the places of those that remain."""
    graph, used = module.graph, []
    graph.set_codegen(fx.graph.CodeGen())
    graph.eliminate_dead_code()
    for place, node in enumerate(graph.find_nodes(op="placeholder")):
        if node.users:
            used.append(place)
        else:
            graph.erase_node(node)
    module.recompile()
    return used
