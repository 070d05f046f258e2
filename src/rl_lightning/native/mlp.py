"""Pieces of small MLPs in numba. Tests hold these kernels to the torch modules that they mirror."""

from typing import NamedTuple

import numpy as np
from numpy import float32, ndarray

from rl_lightning.core.jit import vector_kernel

ACTIVATIONS = ("tanh", "relu")
_TANH, _RELU, LINEAR = range(3)

# Lambert's continued fraction for tanh x / x, cut at depth 12, as polynomials in x². It is exact
# to float32 up to 9, where tanh rounds to 1, and unlike a call to libm it vectorises.
_SCALE = 7905853580625
_TOP = tuple(float32(c / _SCALE) for c in (1, 4095, 2552550, 523783260, 41247931725, 1159525191825))
_BOTTOM = tuple(
    float32(c / _SCALE) for c in (91, 120120, 41351310, 5237832600, 252070693875, 3794809718700)
)


@vector_kernel
def _polynomial(c: tuple[float32, ...], s: float32) -> float32:
    return (((((c[0] * s + c[1]) * s + c[2]) * s + c[3]) * s + c[4]) * s + c[5]) * s + float32(1)


@vector_kernel
def activate(values: ndarray, activation: int) -> None:
    """In place, on a vector. NaN stays NaN."""
    if activation == _RELU:
        for i in range(len(values)):
            values[i] = float32(0) if values[i] < float32(0) else values[i]
    elif activation == _TANH:
        for i in range(len(values)):
            x = float32(9) if values[i] > float32(9) else values[i]
            x = float32(-9) if x < float32(-9) else x
            values[i] = x * _polynomial(_TOP, x * x) / _polynomial(_BOTTOM, x * x)


@vector_kernel
def add_bias_and_activate(rows: ndarray, bias: ndarray, activation: int) -> None:
    for row in range(len(rows)):
        for unit in range(len(bias)):
            rows[row, unit] += bias[unit]
    activate(rows.ravel(), activation)


@vector_kernel
def through_activation(gradient: ndarray, activated: ndarray, activation: int) -> ndarray:
    """Multiply `gradient` by the activation's slope, in place. Returns the bias's gradient."""
    flat, outputs = gradient.ravel(), activated.ravel()
    if activation == _RELU:
        for i in range(len(flat)):
            flat[i] = flat[i] if outputs[i] > float32(0) else float32(0)
    elif activation == _TANH:
        for i in range(len(flat)):
            flat[i] *= float32(1) - outputs[i] * outputs[i]
    of_bias = np.zeros(gradient.shape[1], float32)
    for row in range(len(gradient)):
        for unit in range(len(of_bias)):
            of_bias[unit] += gradient[row, unit]
    return of_bias


class PackedPolicy(NamedTuple):
    weights: ndarray
    """Each layer's weight matrix, then its bias."""
    widths: ndarray
    """Of the input, then of each layer."""
    activation: int
    mean: ndarray
    std: ndarray
    clip: float
    choice_sizes: ndarray
    action_std: ndarray
    greedy: bool
    """The outputs are action values, which noise does not perturb."""


@vector_kernel
def _outputs(policy: PackedPolicy, observation: ndarray, here: ndarray, there: ndarray) -> ndarray:
    for i in range(len(observation)):
        standardized = (observation[i] - policy.mean[i]) / policy.std[i]
        here[i] = min(max(standardized, -policy.clip), policy.clip)
    offset, layers = 0, len(policy.widths) - 1
    for layer in range(layers):
        inputs, outputs = policy.widths[layer], policy.widths[layer + 1]
        biases = offset + inputs * outputs
        for unit in range(outputs):
            row, total = np.uint64(offset + unit * inputs), policy.weights[biases + unit]
            for column in range(np.uint64(inputs)):  # unsigned indices need no wraparound check
                total += policy.weights[row + column] * here[column]
            there[unit] = total
        if layer < layers - 1:
            activate(there[:outputs], policy.activation)
        here, there, offset = there, here, biases + outputs
    return here


@vector_kernel
def act(
    policy: PackedPolicy,
    observations: ndarray,
    masks: ndarray,
    noise: ndarray,
    at_random: ndarray,
    actions: ndarray,
) -> None:
    """Fill `actions` for a batch. `masks` has no columns when every action is legal."""
    scratch = np.empty((2, policy.widths.max()), float32)
    choices, unmasked = len(policy.choice_sizes), masks.shape[1] == 0
    for env in range(len(observations)):
        outputs = _outputs(policy, observations[env], scratch[0], scratch[1])
        column = 0
        for choice in range(choices):
            best, best_score = -1, float32(0)
            for value in range(policy.choice_sizes[choice]):
                score = outputs[column] if policy.greedy else outputs[column] + noise[env, column]
                score = noise[env, column] if at_random[env] else score
                if (unmasked or masks[env, column]) and (best < 0 or score > best_score):
                    best, best_score = value, score
                column += 1
            actions[env, choice] = best
        for i in range(len(policy.action_std)):
            spread = policy.action_std[i] * noise[env, column + i]
            actions[env, choices + i] = outputs[column + i] + spread
