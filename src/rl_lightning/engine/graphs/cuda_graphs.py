"""Replaying a traced update as a CUDA graph, which launches all of its kernels in one call."""

from collections.abc import Sequence

import torch
from torch import Tensor, fx

from rl_lightning.core.compiler_internals import Run

_WARM_UPS = 3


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
    with torch.cuda.graph(captured):
        outputs = graph(*slots, *state)

    def replay(inputs: list[Tensor]) -> list[Tensor]:
        for slot, tensor in zip(slots, inputs, strict=False):
            slot.copy_(tensor)
        captured.replay()
        return [output.clone() for output in outputs]

    return replay
