"""Checking with onnxruntime that an exported model acts as its policy does."""

import itertools
from typing import Any

import numpy as np
import torch

from rl_lightning.core.errors import RunError
from rl_lightning.export.graph import MEMORY, NEXT_MEMORY, action_ports, observation_ports
from rl_lightning.networks.heads import QHead, QuantileHead
from rl_lightning.networks.network import Context
from rl_lightning.networks.policy import Policy, to_tensors
from rl_lightning.spaces.fields import MASK, Arrays, Field

TOLERANCE = 1e-4
_BATCH_SIZES, _STEPS = (1, 63), 4
OBSERVATIONS = sum(_BATCH_SIZES) * _STEPS


def _sample_field(policy: Policy[Any], field: Field, size: int, rng: np.random.Generator) -> Any:
    shape = (size, *field.shape)
    if field.kind == "discrete":
        return (rng.integers(field.sizes, size=(size, len(field.sizes))) + field.starts).reshape(
            shape
        )
    if field.kind == "binary":
        return rng.integers(2, size=shape)
    if field.kind == "image":
        # Noise of one brightness would look the same to a CNN every time.
        darkness = rng.lognormal(size=(size, *[1] * len(field.shape)))
        return (rng.random(shape) ** darkness * field.brightest).round(3 * (field.dtype != "uint8"))
    values = rng.standard_t(3, shape)  # its tails reach the normaliser's clip
    moments = policy.normalizer.by_key().get(field.key)
    if moments is None:
        return values
    return moments.mean.numpy(force=True) + moments.std.numpy(force=True) * values


def sample_observations(policy: Policy[Any], size: int, rng: np.random.Generator) -> Arrays:
    """A batch like those the policy was trained on, made without its environment."""
    batch = {f.key: _sample_field(policy, f, size, rng).astype(f.dtype) for f in policy.fields}
    if policy.masked:
        draws = [rng.random((size, values)) for values in policy.actions.sizes]
        legal = [(draw > 0.5) | (draw == draw.max(1, keepdims=True)) for draw in draws]
        batch[MASK] = np.concatenate(legal, 1)
    return batch


def _relative(got: np.ndarray, expected: np.ndarray, scale: Any = 1.0, slack: Any = 0.0) -> float:
    size = np.maximum(np.abs(expected), np.maximum(scale, 1))
    return float(np.max(np.maximum(np.abs(got - expected) - slack, 0) / size, initial=0))


def _choice_errors(policy: Policy[Any], chosen: np.ndarray, scores: np.ndarray) -> list[float]:
    """How far each choice's score is below the best. Rounding may settle a near tie either way."""
    ends = itertools.pairwise(np.cumsum([0, *policy.actions.sizes]))
    errors = []
    for column, (start, end) in enumerate(ends):
        group, choices = scores[:, start:end], chosen[:, column, None]
        taken = np.where(np.arange(end - start) == choices, group, -np.inf).max(1)
        errors.append(_relative(taken, group.max(1)))
    return errors


def _errors(
    policy: Policy[Any], batch: Arrays, memory: Any, got: Arrays
) -> tuple[list[float], Any]:
    """The differences at one step, and the policy's next memory."""
    actions, observations = policy.actions, to_tensors(batch, policy.device)
    raw, next_memory = policy(observations, memory)
    expected = actions.values(raw.numpy(force=True))
    values, rounding = np.empty_like(expected), np.zeros(actions.width)
    for port, part in zip(action_ports(policy), actions.parts, strict=True):
        values[:, actions.columns[part.key]] = got[port.name].reshape(len(raw), -1)
        rounding[actions.columns[part.key]] = 0.5 * part.is_integer
    (scale, shift, _, _), discrete = actions.transform, len(actions.sizes)
    box = np.s_[..., discrete:]
    errors = [_relative(values[box], expected[box], scale[box], rounding[box])]
    if discrete:
        context = None if memory is None else Context(memory)
        outputs = policy.network(policy.normalizer(observations), context).outputs
        if isinstance(policy.head, QHead | QuantileHead):
            outputs = policy.head.values(outputs)
        scores = outputs[:, : actions.mask_size].numpy(force=True)
        scores = np.where(batch[MASK], scores, -np.inf) if policy.masked else scores
        errors += _choice_errors(policy, values - shift, scores)
    if next_memory is not None:
        errors.append(_relative(got[NEXT_MEMORY], next_memory.numpy(force=True)))
    return errors, next_memory


@torch.no_grad()
def verify(policy: Policy[Any], model: bytes) -> float:
    """The largest difference on random sequences, relative where values exceed 1.

    Raises `RunError` if that is above the tolerance.
    """
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    rng, errors = np.random.default_rng(0), []
    with policy.acting():
        for size in _BATCH_SIZES:
            memory = policy.blank_memory(size)
            carried = {} if memory is None else {MEMORY: memory.numpy(force=True)}
            for _ in range(_STEPS):
                batch = sample_observations(policy, size, rng)
                feed = {port.name: batch[port.key] for port in observation_ports(policy)}
                got = dict(zip(names, session.run(names, feed | carried), strict=True))
                step_errors, memory = _errors(policy, batch, memory, got)
                errors += step_errors
                carried = {MEMORY: got[NEXT_MEMORY]} if carried else {}
    worst = float(np.max(errors))
    if not worst <= TOLERANCE:
        raise RunError(f"the ONNX model differs from the policy by {worst:.2g}, over {TOLERANCE:g}")
    return worst
