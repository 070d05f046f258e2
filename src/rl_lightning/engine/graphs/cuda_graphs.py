"""Traced operations on a GPU: fused by torch's compiler, captured, and checked."""

import gc
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, fx

from rl_lightning.core.distributed import notify
from rl_lightning.core.errors import RunError, first_line
from rl_lightning.engine.graphs.compiler_internals import Run

# Of the size of a result, or of a change in the state. It lets through the rounding of bf16, which
# Adam's first step turns into whole steps of a few weights.
_TOLERANCE, _NEGLIGIBLE = 0.25, 1e-5


class CaptureError(RunError):
    """A failed capture that leaves CUDA unusable, so eager steps cannot take over."""


class CudaGraphs:
    """Builds a run's graphs. They share their memory, as each result is copied out at once."""

    def __init__(self, rounding_errors: Sequence[Tensor]) -> None:
        """`rounding_errors` are parts of the state in which any two ways of computing differ."""
        self._rounding_errors = rounding_errors
        self._pool: _Pool | None = None

    def build(
        self, graph: fx.GraphModule, batch: Sequence[Tensor], state: Sequence[Tensor], name: str
    ) -> Run:
        """Capture a graph, and check it against eager steps.

        `state` is used where it lies, and is left as it is. It raises if no graph gives the same
        results.
        """
        slots = [tensor.clone() for tensor in batch]
        trial = _Trial(state, self._rounding_errors)
        expected = trial.of(lambda: graph(*slots, *state))

        def checked(function: Callable[..., Any]) -> Callable[[], list[Tensor]]:
            try:
                replay = self.capture(lambda: function(*slots, *state))
            finally:
                trial.undo()
            trial.check(trial.of(replay), expected)
            return replay

        try:
            with warnings.catch_warnings(action="ignore"):  # advice on the compiler's settings
                replay = checked(fuse(graph))
        except CaptureError:
            raise
        except Exception as error:  # such as a host with no C compiler, which Triton needs
            notify(f"The graph for {name} is not fused: {first_line(error)}")
            replay = checked(graph)

        def run(inputs: list[Tensor]) -> list[Tensor]:
            for slot, tensor in zip(slots, inputs, strict=False):
                slot.copy_(tensor)
            return [output.clone() for output in replay()]

        return run

    def capture(self, work: Callable[[], list[Tensor]]) -> Callable[[], list[Tensor]]:
        """Record some work as a CUDA graph, and return the function that replays it."""
        self._pool = pool = self._pool or _Pool()
        _warm_up(work, pool.stream)
        captured = torch.cuda.CUDAGraph()
        try:
            with pool.capturing(captured):
                outputs = work()
        except Exception as error:
            self._recover_from(error)
            raise

        def replay() -> list[Tensor]:
            captured.replay()
            return outputs

        return replay

    def _recover_from(self, error: Exception) -> None:
        """Make CUDA's generator usable again after a failed capture, or else raise."""
        try:
            self._pool = _Pool()
            torch.rand(1, device="cuda").item()
        except Exception:
            fix = "run it again with runtime.compile: false"
            raise CaptureError(f"a CUDA graph failed ({first_line(error)}); {fix}") from error


class _Pool:
    """Memory and a stream for graphs, on the present GPU. Torch's own stream is on the first."""

    def __init__(self) -> None:
        self.stream = torch.cuda.Stream()
        self._handle = torch.cuda.graph_pool_handle()
        self._graph = torch.cuda.CUDAGraph()  # as torch drops a pool with its last graph
        with self.capturing(self._graph):
            self._zero = torch.zeros(1, device="cuda")

    @contextmanager
    def capturing(self, graph: torch.cuda.CUDAGraph) -> Iterator[None]:
        """Other threads, such as a simulator's, may go on using the GPU."""
        with ExitStack() as stack:
            if gc.isenabled():  # freeing an old graph or simulator would spoil the capture
                gc.disable()
                stack.callback(gc.enable)
            # A capture that fails does not restore the stream.
            stack.enter_context(torch.cuda.stream(torch.cuda.current_stream()))
            with torch.cuda.graph(graph, self._handle, self.stream, "thread_local"):
                yield


def fuse(graph: fx.GraphModule) -> Callable[..., Any]:
    """Fuse a graph's operations with torch's compiler."""
    return torch.compile(graph, fullgraph=True, dynamic=False)


def _warm_up(work: Callable[[], Any], stream: torch.cuda.Stream) -> None:
    """Libraries set themselves up at their first calls. A wait after that would spoil a capture."""
    mode = torch.cuda.get_sync_debug_mode()
    stream.wait_stream(torch.cuda.current_stream())
    try:
        with torch.cuda.stream(stream), warnings.catch_warnings(action="ignore"):
            work()
            work()
            torch.cuda.set_sync_debug_mode("error")
            work()
    finally:
        torch.cuda.set_sync_debug_mode(mode)
        torch.cuda.current_stream().wait_stream(stream)


class _Trial:
    """Runs work on the real state, and puts that back."""

    def __init__(self, state: Sequence[Tensor], unchecked: Sequence[Tensor]) -> None:
        self._unchecked = {tensor.data_ptr() for tensor in unchecked}
        self._state = state
        self._before = [tensor.clone() for tensor in state]

    def undo(self) -> None:
        for tensor, before in zip(self._state, self._before, strict=True):
            if not tensor.equal(before):
                tensor.copy_(before)

    def of(self, work: Callable[[], list[Tensor]]) -> list[Tensor]:
        """Run a function, and return its results and how it changes each part of the state."""
        try:
            results = [_finite(each) for each in work()]
            pairs = zip(self._state, self._before, strict=True)
            return results + [
                _finite(now) - _finite(before)
                for now, before in pairs
                if now.data_ptr() not in self._unchecked
            ]
        finally:
            self.undo()

    @staticmethod
    def check(found: Sequence[Tensor], expected: Sequence[Tensor]) -> None:
        for ours, theirs in zip(found, expected, strict=True):
            allowed = _TOLERANCE * theirs.norm() + _NEGLIGIBLE * theirs.numel() ** 0.5
            if not (ours - theirs).norm() <= allowed:
                raise RunError("its results differ from those of eager steps")


def _finite(tensor: Tensor) -> Tensor:
    return tensor.to(torch.float32, copy=True).nan_to_num_(0, 0, 0)
