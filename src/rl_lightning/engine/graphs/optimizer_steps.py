"""Torch's optimizers as plain tensor operations, on the state that torch itself keeps.

Torch's own steps read their step count as a Python number, which a graph cannot do.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Optimizer, RMSprop

State = dict[str, Tensor]
Group = dict[str, Any]


def _bias_correction(beta: float, step: Tensor) -> Tensor:
    """1 − βᵗ, in a form that float32 holds well."""
    return -torch.expm1(step * math.log(beta)) if beta else torch.ones_like(step)


def _adam(gradient: Tensor, state: State, group: Group) -> Tensor:
    (beta1, beta2), step = group["betas"], state["step"].add_(1)
    mean = state["exp_avg"].lerp_(gradient, 1 - beta1)
    square = state["exp_avg_sq"].lerp_(gradient * gradient, 1 - beta2)
    if group["amsgrad"]:
        square = state["max_exp_avg_sq"].copy_(state["max_exp_avg_sq"].maximum(square))
    # Stacked, so that the compiler works them out once and not for each weight.
    corrections = torch.stack([_bias_correction(beta1, step), _bias_correction(beta2, step)])
    first, second = corrections.reciprocal()
    return mean * first / ((square * second).sqrt() + group["eps"])


def _rmsprop(gradient: Tensor, state: State, group: Group) -> Tensor:
    state["step"].add_(1)
    variance = state["square_avg"].lerp_(gradient * gradient, 1 - group["alpha"])
    if group["centered"]:
        variance = variance - state["grad_avg"].lerp_(gradient, 1 - group["alpha"]).square()
    direction = gradient / (variance.sqrt() + group["eps"])
    return _with_momentum(direction, state, group)


def _with_momentum(direction: Tensor, state: State, group: Group) -> Tensor:
    if not group["momentum"]:
        return direction
    velocity = state["momentum_buffer"].mul_(group["momentum"]).add_(direction)
    return direction + group["momentum"] * velocity if group.get("nesterov") else velocity


_DIRECTIONS: dict[type, Callable[[Tensor, State, Group], Tensor]] = {
    Adam: _adam,
    AdamW: _adam,
    RMSprop: _rmsprop,
    SGD: _with_momentum,
}


def can_trace(cls: type, options: Group) -> bool:
    """Return whether a graph can step this optimizer with these options."""
    return cls in _DIRECTIONS and not options.get("dampening") and not options.get("differentiable")


def state_of(optimizer: Optimizer, group: Group) -> State:
    """Return the state of a group's one flat parameter, started as torch would start it."""
    (weights,), cls = group["params"], type(optimizer)
    is_adam = cls in (Adam, AdamW)
    wanted = {
        "exp_avg": is_adam,
        "exp_avg_sq": is_adam,
        "max_exp_avg_sq": group.get("amsgrad"),
        "square_avg": cls is RMSprop,
        "grad_avg": group.get("centered"),
        "momentum_buffer": group.get("momentum"),
    }
    state = optimizer.state[weights]
    for name in (name for name, is_wanted in wanted.items() if is_wanted and name not in state):
        state[name] = torch.zeros_like(weights)
    if cls is not SGD:
        state["step"] = state.get("step", weights.new_zeros(())).to(weights.device)
    return state


def step(cls: type, weights: Tensor, gradient: Tensor, state: State, group: Group) -> None:
    """Update `weights` and `state` in place. The group's `lr` may be a tensor."""
    gradient = -gradient if group["maximize"] else gradient
    if (decay := group["weight_decay"]) and group.get("decoupled_weight_decay"):
        weights.mul_(1 - group["lr"] * decay)
    elif decay:
        gradient = gradient + decay * weights
    weights.sub_(group["lr"] * _DIRECTIONS[cls](gradient, state, group))
