"""The updater that runs each update as one graph, and on a GPU acting and returns too."""

import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sized
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from rl_lightning.core.distributed import notify
from rl_lightning.core.errors import first_line
from rl_lightning.core.torch_internals import has_step_hooks
from rl_lightning.engine.graphs.build_cache import BuildCache
from rl_lightning.engine.graphs.compiler_internals import Run
from rl_lightning.engine.graphs.cuda_graphs import CaptureError, CudaGraphs
from rl_lightning.engine.graphs.tracing import (
    NotTraceableError,
    Traced,
    TracedUpdate,
    flatten_tensors,
    trace_call,
    trace_update,
    with_tensors,
)
from rl_lightning.engine.learner import Learner
from rl_lightning.engine.updaters import DirectUpdater, Fit
from rl_lightning.networks.customization import Fingerprint
from rl_lightning.networks.layers import full_precision
from rl_lightning.networks.normalization import RunningMoments

_MOST_GRAPHS, _MOST_REBUILDS = 16, 4


class _Ready(NamedTuple):
    traced: TracedUpdate
    run: Run
    metrics: defaultdict[tuple[str, ...], list[Any]]
    """A row for each update of this epoch, by the metrics to leave out of it."""


class _Assumptions:
    """What a trace takes for granted. A graph holds whatever the loss read as a constant."""

    def __init__(self, learner: Learner[Any], optimizer: Optimizer) -> None:
        self._learner, self._optimizer = learner, optimizer
        self.fingerprint = Fingerprint(learner)
        self._constants = self._present_constants()
        self._switches = _attributes(learner, int, bool)

    def _present_constants(self) -> list[Any]:
        learner, optimizer = self._learner, self._optimizer
        return [
            _attributes(learner, float),
            [schedule == 0 for schedule in learner.schedules.values()],  # a loss may skip a term
            [weight.requires_grad for weight in learner.parameters()],
            [buffer.data_ptr() for buffer in learner.buffers()],
            [group | {"lr": None, "params": None} for group in optimizer.param_groups],
            id(optimizer.state),
        ]

    def allow_counting(self) -> None:
        """Accept the counters and flags that the learner's own hooks have just changed."""
        self._switches = _attributes(self._learner, int, bool)

    def hold(self) -> bool:
        return (
            self.fingerprint.holds()
            and self._constants == self._present_constants()
            and self._switches == _attributes(self._learner, int, bool)
        )


def _attributes(module: nn.Module, *kinds: type) -> list[Any]:
    # Running statistics are read from their buffers. What else they hold is a cache.
    parts = (part for part in module.modules() if not isinstance(part, RunningMoments))
    return [x for part in parts for x in vars(part).values() if type(x) in kinds]


class TracedUpdater(DirectUpdater):
    """Makes each update as one graph, of which there is one for each kind of batch.

    Graphs work on the optimizer's own state, so an update that none can honour is made eagerly.
    """

    def __init__(self, fit: Fit, *, takes_whole_epochs: bool) -> None:
        super().__init__(fit)
        self.seconds_preparing = 0.0
        """Spent on tracing, building and loading."""
        moments = [each for each in self.learner.modules() if isinstance(each, RunningMoments)]
        self._cache = BuildCache()
        self._cuda = CudaGraphs([each.remainder for each in moments])
        self._rebuilds = -1
        self._other_graphs: list[dict[Hashable, Any]] = []
        self._graphs: dict[Hashable, _Ready | None] = {}
        self._values: list[float] = []
        self._scheduled = self.optimization.flat.gradients.new_zeros(0)
        self._assumed: _Assumptions | None = None
        self._applies = True
        self._is_watched = not takes_whole_epochs

    def start(self, resources: ExitStack) -> None:
        super().start(resources)
        resources.callback(self._cache.close)
        resources.callback(self._drop_graphs)
        self.optimization.zero_gradients()
        if self.captures:
            self.dataset.use_graphs(self.graphed)

    def start_epoch(self) -> None:
        super().start_epoch()
        optimization = self.optimization
        if self._assumed is None or not self._assumed.hold():
            self._assumed = _Assumptions(self.learner, optimization.optimizer)
            self._drop_graphs()
            self._rebuilds += 1
        self._stand_aside_unless(
            # On a CPU the numbers are inputs of a cached build, but a GPU captures each anew.
            not (self.captures and self._rebuilds > _MOST_REBUILDS)
            and self._assumed.fingerprint.holds()
            and not (optimization.unfrozen or has_step_hooks(optimization.optimizer))
            and all(weight.requires_grad for weight in optimization.flat.parameters)
        )

    def _stand_aside_unless(self, applies: bool) -> None:
        if self._applies and not applies:
            notify("Updates run eagerly while the networks have hooks, or change during the fit.")
        self._applies = applies

    def before_batch(self, batch: object) -> None:
        """Go back to eager updates if a callback has changed what the graphs assume."""
        if self._is_watched and self._applies and self._assumed:
            self.optimization.flat.reclaim_weights()
            self._stand_aside_unless(self._assumed.hold())

    def training_step(self, batch: object) -> Tensor:
        loss = super().training_step(batch)
        if self._assumed is not None:
            self._assumed.allow_counting()
        return loss

    def end_epoch(self) -> None:
        self._cache.close()
        for ready in filter(None, self._graphs.values()):
            for left_out, rows in ready.metrics.items():
                columns = np.array(rows if self._scheduled.is_cpu else torch.stack(rows).tolist()).T
                for name, values in zip(ready.traced.metric_names, columns, strict=True):
                    if not name.endswith(left_out):  # a team's own have a prefix
                        self.metrics.record_all(name, values)
            ready.metrics.clear()

    def _send_scheduled(self) -> None:
        groups = self.optimization.optimizer.param_groups
        values = [*[group["lr"] for group in groups], *self.learner.now.values()]
        if values != self._values:
            self._values = values
            if len(values) != len(self._scheduled):
                self.end_epoch()
                self._graphs.clear()
                self._scheduled = self._scheduled.new_zeros(len(values))
            self._scheduled.copy_(torch.tensor(values, device="cpu"), non_blocking=True)

    def update(self, batch: object) -> Tensor:
        if not (self._applies and self.dataset.recurs(batch)):
            return super().update(batch)
        self._send_scheduled()
        tensors: list[Tensor] = []
        stand_in, left_out = self.learner.for_graph(batch)
        kind = flatten_tensors(stand_in, tensors), self.learner.resting_roles()
        if (ready := self._graphs.get(kind)) is None:
            if kind not in self._graphs:
                began = time.perf_counter()
                ready = self._graphs[kind] = self._prepare(stand_in, tensors)
                self.seconds_preparing += time.perf_counter() - began
            if ready is None:
                return super().update(batch)
        traced = ready.traced
        metrics, *feedback = ready.run(traced.inputs(tensors))
        # On the CPU, each small tensor that is kept would pin a large hole in the heap.
        ready.metrics[left_out].append(metrics.tolist() if self._scheduled.is_cpu else metrics)
        if feedback:
            self.dataset.take_feedback(dict(zip(traced.feedback_names, feedback, strict=True)))
        return metrics[0] if self._is_watched else metrics

    def _prepare(self, batch: object, tensors: list[Tensor]) -> _Ready | None:
        if None in self._graphs.values():
            return None
        with _or_eagerly("The update"):
            _check_room(self._graphs)
            traced = trace_update(
                self.learner, self.optimization, batch, self._scheduled, self.clipping
            )
            return _Ready(traced, self.runnable(traced, traced.used(tensors)), defaultdict(list))
        return None

    def runnable(self, traced: Traced, batch: list[Tensor], name: str = "the update") -> Run:
        """Build a trace for the CPU, or capture it on a GPU."""
        if not self.captures:
            return self._cache.get(traced.graph, [*batch, *traced.state])
        with torch.no_grad(), full_precision(self.learner.device.type):  # the trace has its casts
            return self._cuda.build(traced.graph, batch, traced.state, name)

    @property
    def captures(self) -> bool:
        """Whether its graphs are CUDA graphs."""
        return self._scheduled.is_cuda

    def graphed(self, function: Callable[..., Any], name: str) -> Callable[..., Any]:
        """Wrap a function so that it runs as a graph, from the second call with like arguments."""
        seen: set[Hashable] = set()
        graphs: dict[Hashable, tuple[Traced, Run, Any] | None] = {}
        self._other_graphs.append(graphs)

        def prepare(arguments: object, tensors: list[Tensor]) -> tuple[Traced, Run, Any] | None:
            with _or_eagerly(name.capitalize()):
                _check_room(graphs)
                traced, result = trace_call(self.learner, function, arguments, self.learner.device)
                return traced, self.runnable(traced, traced.used(tensors), name), result
            return None

        def call(*arguments: object) -> Any:
            kind = flatten_tensors(arguments, tensors := list[Tensor]())
            if self._applies and kind in seen and not (kind in graphs or None in graphs.values()):
                began = time.perf_counter()
                graphs[kind] = prepare(arguments, tensors)
                self.seconds_preparing += time.perf_counter() - began
            if not self._applies or (ready := graphs.get(kind)) is None:
                seen.add(kind)
                return function(*arguments)
            traced, run, result = ready
            return with_tensors(result, iter(run(traced.inputs(tensors))))

        return call

    def _drop_graphs(self) -> None:
        self._graphs.clear()
        for graphs in self._other_graphs:
            graphs.clear()


def _check_room(graphs: Sized) -> None:
    if len(graphs) >= _MOST_GRAPHS:
        raise NotTraceableError(f"it has more than {_MOST_GRAPHS} kinds of batch")


@contextmanager
def _or_eagerly(name: str) -> Iterator[None]:
    try:
        yield
    except CaptureError:
        raise
    except Exception as error:  # a fault of the code itself comes again in the eager step
        notify(f"{name} runs eagerly, as it cannot be made one graph: {first_line(error)}")
