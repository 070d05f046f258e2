"""Checking that an export acts as its policy does."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from rl_lightning.core.errors import RunError
from rl_lightning.export.graph import (
    MEMORY,
    NEXT_MEMORY,
    action_ports,
    observation_ports,
    state_size,
)
from rl_lightning.networks.network import Context
from rl_lightning.networks.policy import Policy, to_tensors
from rl_lightning.spaces.actions import Actions
from rl_lightning.spaces.entities import EntityField
from rl_lightning.spaces.fields import CONTROLLER, MASK, PREVIOUS, Arrays, Field

TOLERANCE = 1e-4
_BATCH_SIZES, _STEPS = (1, 63), 4
OBSERVATIONS = sum(_BATCH_SIZES) * _STEPS


def _sample_field(policy: Policy, field: Field, size: int, rng: np.random.Generator) -> Any:
    shape = (size, *field.shape)
    if isinstance(field, EntityField):
        flags, features, edges = field.split(tables := np.zeros(shape))
        flags[:] = np.arange(field.capacity) < rng.integers(field.capacity + 1, size=(size, 1))
        features[:] = _sample_vectors(policy, field, features.shape, rng) * flags[..., None]
        if field.edge_width:
            is_edge = (rng.random(edges.shape[:-1]) < 0.3) * flags[:, None] * flags[..., None]
            edges[..., 0] = is_edge
            edges[..., 1:] = is_edge[..., None] * rng.random(edges[..., 1:].shape)
        return tables
    if field.kind == "discrete":
        indices = rng.integers(field.sizes, size=(size, len(field.sizes)))
        return (indices + field.starts).reshape(shape)
    if field.kind == "binary":
        return rng.integers(2, size=shape)
    if field.kind == "image":
        # Noise of one brightness would look the same to a CNN every time.
        darkness = rng.lognormal(size=(size, *[1] * len(field.shape)))
        decimals = 0 if field.dtype == "uint8" else 3
        return (rng.random(shape) ** darkness * field.brightest).round(decimals)
    return _sample_vectors(policy, field, shape, rng)


def _sample_vectors(
    policy: Policy, field: Field, shape: tuple[int, ...], rng: np.random.Generator
) -> Any:
    values = rng.standard_t(3, shape)  # its tails reach the normaliser's clip
    moments = policy.normalizer.by_key().get(field.key)
    if moments is None:
        return values
    std = moments.std.nan_to_num(posinf=1)  # of a sensor that has never varied
    return moments.mean.numpy(force=True) + std.numpy(force=True) * values


def sample_observations(policy: Policy, size: int, rng: np.random.Generator) -> Arrays:
    """Make up a batch like those that the policy was trained on, without its environment."""
    batch = {f.key: _sample_field(policy, f, size, rng).astype(f.dtype) for f in policy.fields}
    if policy.actions.controller is not None:
        raw = rng.uniform(-1.1, 1.1, batch[CONTROLLER].shape)
        batch[CONTROLLER] = policy.actions.values(raw).astype(np.float32)
    if policy.masked:
        draws = [rng.random((size, values)) for values in policy.actions.sizes]
        legal = [(draw > 0.5) | (draw == draw.max(1, keepdims=True)) for draw in draws]
        batch[MASK] = np.concatenate(legal, 1)
    return batch


def _relative(got: np.ndarray, expected: np.ndarray, scale: Any = 1.0, slack: Any = 0.0) -> float:
    size = np.maximum(np.abs(expected), np.maximum(scale, 1))
    return float(np.max(np.maximum(np.abs(got - expected) - slack, 0) / size, initial=0))


def _choice_errors(
    actions: Actions, chosen: np.ndarray, expected: np.ndarray, scores: np.ndarray
) -> list[float]:
    """Return how far apart two choices' scores are. Rounding may settle a near tie either way."""
    errors = []
    for column, of_choice in enumerate(actions.by_choice(scores[:, : actions.mask_size])):
        rows = np.flatnonzero(chosen[:, column] != expected[:, column])
        got, wanted = (
            _scores_of(each[rows, column], of_choice[rows]) for each in (chosen, expected)
        )
        errors.append(_relative(got, wanted) if np.isfinite(wanted).all() else np.inf)
    return errors


def _scores_of(choices: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """−∞ for a choice that has no score."""
    is_chosen = np.arange(scores.shape[1]) == choices[:, None]
    return np.where(is_chosen, scores, -np.inf).max(1, initial=-np.inf)


def _errors(policy: Policy, batch: Arrays, memory: Any, got: Arrays) -> tuple[list[float], Any]:
    """Return the differences at one step, and the policy's next memory."""
    actions = policy.actions
    observations = to_tensors(batch, policy.device)
    raw, next_memory = policy(observations, memory)
    expected = actions.values(raw.numpy(force=True))
    size = policy.memory_size
    expected = actions.gated(expected, batch, corrects=True)
    values, rounding = np.empty_like(expected), np.zeros(actions.width)
    for port, part in zip(action_ports(policy), actions.parts, strict=True):
        values[:, actions.columns[part.key]] = got[port.name].reshape(len(raw), -1)
        rounding[actions.columns[part.key]] = 0.5 if part.is_integer else 0.0
    (scale, shift, _, _) = actions.transform
    discrete = len(actions.sizes)
    box = np.s_[..., discrete:]
    errors = [_relative(values[box], expected[box], scale[box], rounding[box])]
    if discrete:
        context = None if memory is None else Context(memory)
        outputs = policy.network(policy.normalizer(observations), context).outputs
        scores = policy.head.values(outputs).numpy(force=True)
        if policy.masked and scores.shape[1] >= actions.mask_size:
            scores = np.where(batch[MASK], scores[:, : actions.mask_size], -np.inf)
        errors += _choice_errors(actions, values - shift, expected - shift, scores)
    if next_memory is not None:
        errors.append(_relative(got[NEXT_MEMORY][:, :size], next_memory.numpy(force=True)))
    if actions.max_change is not None:
        errors.append(
            _relative(got[NEXT_MEMORY][:, size:] + actions.rest(1), values[box], scale[box])
        )
    return errors, next_memory


def verify(policy: Policy, model: bytes) -> float:
    """Run an ONNX model in onnxruntime, and return its largest difference from the policy."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]

    def run(feed: Arrays) -> Arrays:
        return dict(zip(names, session.run(names, feed), strict=True))

    return largest_difference(policy, run, "the ONNX model")


@torch.no_grad()
def largest_difference(policy: Policy, run: Callable[[Arrays], Arrays], what: str) -> float:
    """Return how far an export's actions are from the policy's.

    On random sequences, relative where values exceed 1. `run` has arrays by their ports' names.

    Raises `RunError` if that is above the tolerance.
    """
    rng, errors = np.random.default_rng(0), list[float]()
    with policy.acting():
        for size in _BATCH_SIZES:
            memory = torch.zeros(size, policy.memory_size) if policy.memory_size else None
            state = np.zeros((size, state_size(policy)), np.float32)
            for _ in range(_STEPS):
                batch = sample_observations(policy, size, rng)
                if policy.actions.max_change is not None:
                    batch[PREVIOUS] = state[:, policy.memory_size :] + policy.actions.rest(1)
                feed = {port.name: batch[port.key] for port in observation_ports(policy)}
                got = run(feed | ({MEMORY: state} if state.size else {}))
                step_errors, memory = _errors(policy, batch, memory, got)
                errors, state = errors + step_errors, got.get(NEXT_MEMORY, state)
    worst = float(np.max(errors))
    if not worst <= TOLERANCE:
        raise RunError(f"{what} differs from the policy by {worst:.2g}, over {TOLERANCE:g}")
    return worst
