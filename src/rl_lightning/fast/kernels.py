"""Pieces of small MLPs in numba. Tests hold these kernels to the torch modules that they mirror."""

import math
from typing import NamedTuple

import numpy as np
from numpy import float32, ndarray

from rl_lightning.core.jit import vector_kernel
from rl_lightning.functional.tanh import DENOMINATOR, LIMIT, NUMERATOR

ACTIVATIONS = ("tanh", "relu")
_TANH, _RELU, LINEAR = range(3)
SAMPLERS = ("stochastic", "greedy", "squashed", "deterministic")
_STOCHASTIC, _GREEDY, _SQUASHED, _DETERMINISTIC = range(4)
_ROWS = 4
_LAYER_NORM_EPSILON = float32(1e-5)

_TOP = tuple(map(float32, NUMERATOR))
_BOTTOM = tuple(map(float32, DENOMINATOR))
_LIMIT = float32(LIMIT)


@vector_kernel
def _polynomial(c: tuple[float32, ...], s: float32) -> float32:
    return (((((c[0] * s + c[1]) * s + c[2]) * s + c[3]) * s + c[4]) * s + c[5]) * s + float32(1)


@vector_kernel
def activate(values: ndarray, activation: int) -> None:
    """Apply the activation to a vector, in place. NaN stays NaN."""
    if activation == _RELU:
        for i in range(len(values)):
            values[i] = float32(0) if values[i] < float32(0) else values[i]
    elif activation == _TANH:
        for i in range(len(values)):
            x = _LIMIT if values[i] > _LIMIT else values[i]
            x = -_LIMIT if x < -_LIMIT else x
            values[i] = x * _polynomial(_TOP, x * x) / _polynomial(_BOTTOM, x * x)


@vector_kernel
def add_bias_and_activate(rows: ndarray, bias: ndarray, activation: int) -> None:
    """Finish a linear layer in place: add its bias, and apply the activation."""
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
    """An MLP policy as the plain arrays and numbers that a kernel can take."""

    weights: ndarray
    """Each layer's weight matrix, then its bias, then any LayerNorm's weight and bias."""
    widths: ndarray
    """Of the input, then of each layer."""
    activation: int
    has_layer_norm: bool
    mean: ndarray
    std: ndarray
    clip: float
    choice_sizes: ndarray
    action_std: ndarray
    log_std_bounds: tuple[float, float]
    head: int


@vector_kernel
def _linear(weights: ndarray, biases: ndarray, inputs: ndarray, outputs: ndarray) -> None:
    """Four rows share each load of a weight, which is what limits a single row."""
    width = np.uint64(inputs.shape[1])  # unsigned indices need no wraparound check
    whole = len(inputs) - len(inputs) % _ROWS
    for row in range(0, whole, _ROWS):
        w = inputs[row]
        x = inputs[row + 1]
        y = inputs[row + 2]
        z = inputs[row + 3]
        for unit in range(len(biases)):
            first = np.uint64(unit) * width
            a = b = c = d = biases[unit]
            for column in range(width):
                weight = weights[first + column]
                a, b = a + weight * w[column], b + weight * x[column]
                c, d = c + weight * y[column], d + weight * z[column]
            outputs[row, unit], outputs[row + 1, unit] = a, b
            outputs[row + 2, unit], outputs[row + 3, unit] = c, d
    for row in range(whole, len(inputs)):
        x = inputs[row]
        for unit in range(len(biases)):
            first, total = np.uint64(unit) * width, biases[unit]
            for column in range(width):
                total += weights[first + column] * x[column]
            outputs[row, unit] = total


@vector_kernel
def _layer_norm(rows: ndarray, gains: ndarray, shifts: ndarray) -> None:
    width = len(gains)
    for row in rows:
        mean = variance = float32(0)
        for i in range(width):
            mean += row[i] / float32(width)
        for i in range(width):
            variance += (row[i] - mean) * (row[i] - mean) / float32(width)
        scale = float32(1) / np.sqrt(variance + _LAYER_NORM_EPSILON)
        for i in range(width):
            row[i] = (row[i] - mean) * scale * gains[i] + shifts[i]


@vector_kernel
def _outputs(policy: PackedPolicy, observations: ndarray) -> ndarray:
    rows: ndarray = np.empty(observations.shape, float32)
    for row in range(len(rows)):
        for i in range(rows.shape[1]):
            standardized = (observations[row, i] - policy.mean[i]) / policy.std[i]
            rows[row, i] = min(max(standardized, -policy.clip), policy.clip)
    rest, layers = policy.weights, len(policy.widths) - 1
    for layer in range(layers):
        width = policy.widths[layer + 1]
        size = rows.shape[1] * width
        outputs = np.empty((len(rows), width), float32)
        _linear(rest, rest[size : size + width], rows, outputs)
        rows, rest = outputs, rest[size + width :]
        if layer < layers - 1:
            if policy.has_layer_norm:
                _layer_norm(rows, rest[:width], rest[width:])
                rest = rest[2 * width :]
            activate(rows.ravel(), policy.activation)
    return rows


@vector_kernel
def _continuous(policy: PackedPolicy, outputs: ndarray, i: int, noise: float32) -> float:
    """Sample entry `i` of a continuous action. `outputs` start with the means."""
    if policy.head == _STOCHASTIC:
        return outputs[i] + policy.action_std[i] * noise
    if policy.head == _DETERMINISTIC:
        action = math.tanh(outputs[i]) + policy.action_std[i] * noise
        return -1.0 if action < -1 else 1.0 if action > 1 else action  # NaN stays NaN
    (low, high) = policy.log_std_bounds
    free = outputs[len(policy.action_std) + i]
    log_std = low + (high - low) / (1 - high / low * math.exp(-free))
    return math.tanh(outputs[i] + math.exp(log_std) * noise)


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
    choices, unmasked = len(policy.choice_sizes), masks.shape[1] == 0
    for env, outputs in enumerate(_outputs(policy, observations)):
        column = 0
        for choice in range(choices):
            best, best_score = -1, float32(0)
            for value in range(policy.choice_sizes[choice]):
                score = outputs[column]
                score = score if policy.head == _GREEDY else score + noise[env, column]
                score = noise[env, column] if at_random[env] else score
                if (unmasked or masks[env, column]) and (best < 0 or score > best_score):
                    best, best_score = value, score
                column += 1
            actions[env, choice] = best
        for i in range(len(policy.action_std)):
            draw = noise[env, column + i]
            if at_random[env]:
                actions[env, choices + i] = math.erf(draw / math.sqrt(2))
            else:
                actions[env, choices + i] = _continuous(policy, outputs[column:], i, draw)
