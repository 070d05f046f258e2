"""Clipping flat gradients in place."""

import torch
from torch import Tensor


def clip_gradients(
    gradients: list[Tensor], roles: list[tuple[slice, float]], limit: float | None, by_value: bool
) -> Tensor:
    """Clip each role, a span of the first tensor, then the whole. Returns the norm before any."""
    unclipped = norm = _norm(gradients)
    if roles:
        for span, role_limit in roles:
            _clip_norm(gradients[0][span], _norm([gradients[0][span]]), role_limit)
        norm = _norm(gradients)
    for gradient in gradients:
        if limit and by_value:
            gradient.clamp_(-limit, limit)
        elif limit:
            _clip_norm(gradient, norm, limit)
    return unclipped


def _norm(gradients: list[Tensor]) -> Tensor:
    norms = [torch.linalg.vector_norm(gradient) for gradient in gradients]
    return norms[0] if len(norms) == 1 else torch.linalg.vector_norm(torch.stack(norms))


def _clip_norm(gradients: Tensor, norm: Tensor, limit: float) -> None:
    # Only on the CPU, and outside a trace, is the norm there to be read without waiting.
    if not norm.is_cpu or type(norm) is not Tensor:
        gradients.div_((norm / limit).clamp(min=1))
    elif (length := norm.item()) > limit:
        gradients.mul_(limit / length)
