"""Parameters and their gradients as views of two flat tensors.

Zeroing, measuring, clipping and stepping then each cost one operation, not one a parameter.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn


class FlatParameters:
    """The gradients are always flat. With `move_weights`, so are the weights."""

    def __init__(self, roles: Mapping[str, Sequence[nn.Parameter]], *, move_weights: bool) -> None:
        self.parameters = parameters = [
            parameter for members in roles.values() for parameter in members
        ]
        size = sum(map(_padded_size, parameters))
        self.gradients = parameters[0].new_zeros(size)
        self.spans: dict[str, slice] = {}
        """Where each role that has parameters lies."""
        self.weights = parameters[0].new_zeros(size if move_weights else 0)
        self.starts: dict[Tensor, int] = {}
        self._homes: list[tuple[Tensor, Tensor, int]] = []
        self._views: list[tuple[Tensor, Tensor]] = []
        end = 0
        for role, members in roles.items():
            start = end
            for parameter in members:
                span, end = slice(end, end + parameter.numel()), end + _padded_size(parameter)
                if move_weights:
                    parameter.data = self.weights[span].view_as(parameter).copy_(parameter.data)
                    self._homes.append((parameter, parameter.data, parameter.data_ptr()))
                self.starts[parameter] = span.start
                self._views.append((parameter, self.gradients[span].view_as(parameter)))
            if members:
                self.spans[role] = slice(start, end)

    def parameter_over(self, span: slice) -> nn.Parameter:
        parameter = nn.Parameter(self.weights[span])
        self._views.append((parameter, self.gradients[span]))
        return parameter

    def join(self, parameters: Sequence[Tensor]) -> Tensor | None:
        """One parameter over all of these, if they lie one after another in the flat tensors."""
        if not self._homes:
            return None
        start = end = self.starts.get(parameters[0], 0)
        for parameter in parameters:
            if self.starts.get(parameter) != end:
                return None
            end += _padded_size(parameter)
        return self.parameter_over(slice(start, end))

    def laid_out(self, tensors: Sequence[Tensor]) -> Tensor:
        """One tensor for each parameter, as a new flat one with the same padding."""
        parts = []
        for tensor in tensors:
            parts.append(tensor.flatten())
            if padding := _padded_size(tensor) - tensor.numel():
                parts.append(tensor.new_zeros(padding))
        return torch.cat(parts)

    def reclaim_weights(self) -> None:
        """Take back any parameter whose `data` was replaced, with its new values."""
        for parameter, home, address in self._homes:
            if parameter.data_ptr() != address:
                parameter.data = home.copy_(parameter.data)

    def zero_gradients(self) -> None:
        self.gradients.zero_()
        for parameter, view in self._views:
            if parameter.grad is not view:
                parameter.grad = view

    def gather_gradients(self) -> None:
        """Backward adds into the views, unless DDP or a callback has replaced one."""
        for parameter, view in self._views:
            if parameter.grad is not view:
                if parameter.grad is not None:
                    view.copy_(parameter.grad)
                parameter.grad = view


def _padded_size(parameter: Tensor) -> int:
    """Keeps each view aligned as a tensor of its own is, so that products round alike in both."""
    return -(-parameter.numel() // 16) * 16
