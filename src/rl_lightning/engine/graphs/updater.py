"""The updater that runs each update as one graph."""

import time
from collections import defaultdict
from collections.abc import Hashable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, fx, nn
from torch.optim import Optimizer

from rl_lightning.core.distributed import notify
from rl_lightning.core.errors import RunError
from rl_lightning.core.torch_internals import has_step_hooks
from rl_lightning.engine.graphs.build_cache import BuildCache
from rl_lightning.engine.graphs.compiler_internals import Run
from rl_lightning.engine.graphs.tracing import (
    NotTraceableError,
    TracedUpdate,
    take_apart,
    trace_update,
)
from rl_lightning.engine.learner import Learner
from rl_lightning.engine.updaters import DirectUpdater, Fit
from rl_lightning.networks.customization import Fingerprint
from rl_lightning.networks.normalization import RunningMoments

_MOST_GRAPHS = 16
_WARM_UPS = 3


class CaptureError(RunError):
    """It leaves CUDA's stream and generator unusable, so eager updates cannot take over."""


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
        self._constants, self._switches = self._present_constants(), _attributes(learner, int, bool)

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
        """The learner's own hooks may count updates and set flags. A callback's changes tell."""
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
    """There is a graph for each kind of batch and set of resting roles, made when first needed.

    Graphs work on the optimizer's own state, so an update that none can honour is made eagerly.
    """

    def __init__(self, fit: Fit, *, takes_whole_epochs: bool) -> None:
        super().__init__(fit)
        self.seconds_preparing = 0.0
        """Spent on tracing, building and loading."""
        self._cache = BuildCache()
        self._graphs: dict[Hashable, _Ready | None] = {}
        self._values: list[float] = []
        self._scheduled = self.optimization.flat.gradients.new_zeros(0)
        self._assumed: _Assumptions | None = None
        self._applies = True
        self._is_watched = not takes_whole_epochs

    def start(self, resources: ExitStack) -> None:
        super().start(resources)
        resources.callback(self._cache.close)
        resources.callback(self._graphs.clear)
        self.optimization.zero_gradients()

    def start_epoch(self) -> None:
        super().start_epoch()
        optimization = self.optimization
        if self._assumed is None or not self._assumed.hold():
            self._assumed = _Assumptions(self.learner, optimization.optimizer)
            self._graphs.clear()
        self._stand_aside_unless(
            self._assumed.fingerprint.holds()
            and not (optimization.unfrozen or has_step_hooks(optimization.optimizer))
            and all(weight.requires_grad for weight in optimization.flat.parameters)
        )

    def _stand_aside_unless(self, applies: bool) -> None:
        if self._applies and not applies:
            notify("Updates run eagerly while the networks have hooks, or change during the fit.")
        self._applies = applies

    def before_batch(self, batch: Any) -> None:
        """A callback has just had its turn."""
        if self._is_watched and self._applies and self._assumed:
            self.optimization.flat.reclaim_weights()
            self._stand_aside_unless(self._assumed.hold())

    def training_step(self, batch: Any) -> Tensor:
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

    def update(self, batch: Any) -> Tensor:
        if not (self._applies and self.dataset.recurs(batch)):
            return super().update(batch)
        self._send_scheduled()
        tensors: list[Tensor] = []
        stand_in, left_out = self.learner.for_graph(batch)
        kind = take_apart(stand_in, tensors), self.learner.resting_roles()
        if (ready := self._graphs.get(kind)) is None:
            if kind not in self._graphs:
                began = time.perf_counter()
                ready = self._graphs[kind] = self._prepare(stand_in, tensors)
                self.seconds_preparing += time.perf_counter() - began
            if ready is None:
                return super().update(batch)
        traced = ready.traced
        for draw in traced.draws:
            draw()
        inputs = [tensors[place].contiguous() for place in traced.batch_places]
        metrics, *feedback = ready.run(inputs + traced.state)
        # On the CPU, each small tensor that is kept would pin a large hole in the heap.
        ready.metrics[left_out].append(metrics.tolist() if self._scheduled.is_cpu else metrics)
        if feedback:
            self.dataset.take_feedback(dict(zip(traced.feedback_names, feedback, strict=True)))
        return metrics[0] if self._is_watched else metrics

    def _prepare(self, batch: Any, tensors: list[Tensor]) -> _Ready | None:
        if None in self._graphs.values():
            return None
        try:
            if len(self._graphs) >= _MOST_GRAPHS:
                raise NotTraceableError(f"it has more than {_MOST_GRAPHS} kinds of batch")
            traced = trace_update(
                self.learner, self.optimization, batch, self._scheduled, self.clipping
            )
            used = [tensors[place].contiguous() for place in traced.batch_places]
            return _Ready(traced, self.runnable(traced, used), defaultdict(list))
        except CaptureError:
            raise
        except Exception as error:  # a fault of the loss itself comes again in the eager update
            cause = str(error).strip().partition("\n")[0][:200]
            notify(f"The update runs eagerly, as it cannot be made one graph: {cause}")
            return None

    def runnable(self, traced: TracedUpdate, batch: list[Tensor]) -> Run:
        if self._scheduled.is_cuda:
            return capture(traced.graph, batch, traced.state)
        return self._cache.get(traced.graph, [*batch, *traced.state])


def capture(graph: fx.GraphModule, batch: Sequence[Tensor], state: Sequence[Tensor]) -> Run:
    """`state` is used where it lies. Each batch is copied to where the first one was captured."""
    slots, captured = [tensor.clone() for tensor in batch], torch.cuda.CUDAGraph()
    # Libraries set themselves up at their first calls, which cannot be captured.
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(_WARM_UPS):
            graph(*slots, *(tensor.clone() for tensor in state))
    torch.cuda.current_stream().wait_stream(stream)
    try:
        with torch.cuda.graph(captured):
            outputs = graph(*slots, *state)
    except Exception as error:
        cause = str(error).strip().partition("\n")[0][:200]
        fix = "run it again with runtime.compile: false"
        raise CaptureError(f"the update cannot be a CUDA graph ({cause}); {fix}") from error

    def replay(inputs: list[Tensor]) -> list[Tensor]:
        for slot, tensor in zip(slots, inputs, strict=False):
            slot.copy_(tensor)
        captured.replay()
        return [output.clone() for output in outputs]

    return replay
