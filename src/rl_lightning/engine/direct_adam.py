"""Adam's own fused kernel, without the bookkeeping that is a tenth of a small update."""

from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Adam


def step_directly(optimizer: Adam) -> None:
    """For a fused Adam or AdamW with one flat parameter a group. The results are the same bits."""
    ordinary_step = optimizer.step
    hooks = optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks

    def step(closure: Callable[[], Any] | None = None) -> Any:
        groups = optimizer.param_groups
        # Torch makes the state at a group's first step, and runs any hooks.
        if any(hooks) or len(optimizer.state) < len(groups):
            return ordinary_step(closure)
        loss = None if closure is None else closure()
        for group in groups:
            (weights,) = group["params"]
            if weights.grad is not None:
                _update(weights, optimizer.state[weights], group)
        return loss

    optimizer.step = step  # type: ignore[method-assign]


def _update(weights: torch.Tensor, state: dict[str, Any], group: dict[str, Any]) -> None:
    kernel = torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_
    kernel(
        [weights.data],
        [weights.grad],  # type: ignore[list-item]
        [state["exp_avg"]],
        [state["exp_avg_sq"]],
        [state["max_exp_avg_sq"]] if group["amsgrad"] else [],
        [state["step"].add_(1)],
        lr=group["lr"],
        beta1=group["betas"][0],
        beta2=group["betas"][1],
        weight_decay=group["weight_decay"],
        eps=group["eps"],
        amsgrad=group["amsgrad"],
        maximize=group["maximize"],
    )
