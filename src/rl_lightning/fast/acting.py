"""Quicker actors for a fit. Given the same noise, they act as `PolicyActor` does."""

import copy
import math
from typing import Any

import numpy as np

from rl_lightning.actors import Noise
from rl_lightning.fast import kernels
from rl_lightning.networks.config import LOG_STD_BOUNDS
from rl_lightning.networks.customization import Fingerprint, is_plain_mlp, is_stock
from rl_lightning.networks.policy import Policy, PolicyActor
from rl_lightning.spaces.fields import MASK, Arrays
from rl_lightning.spaces.values import Array

# Beyond this many weights, batched matrix products or a GPU beat the saving in overhead.
_SMALL = 300_000


def is_small(policy: Policy) -> bool:
    """Return whether a policy is so small that overhead costs more than its arithmetic."""
    has_images = any(field.kind == "image" for field in policy.fields)
    return not has_images and sum(weight.numel() for weight in policy.parameters()) <= _SMALL


def why_not_compiled(policy: Policy) -> str | None:
    """Return what keeps `CompiledActor` from running this policy, if anything does."""
    if len(policy.each()) > 1:
        return "each team has a policy"
    config = policy.config
    reasons = {
        "has memory": config.memory is not None,
        "has a custom encoder or head": policy.has_own_parts,
        "reads images or discrete observations": any(
            field.kind in ("image", "discrete") for field in policy.fields
        ),
        "reads entities": any(field.kind == "entities" for field in policy.fields),
        f"uses {config.activation}": config.activation not in kernels.ACTIVATIONS,
        "has layers of other kinds": not (
            is_plain_mlp(policy.network, with_layer_norm=config.layer_norm is True)
            and is_stock(policy)
        ),
        "has hooks": not Fingerprint(policy).holds(),
        "is large": not is_small(policy),
    }
    return next((f"the policy {reason}" for reason, holds in reasons.items() if holds), None)


class HostActor(PolicyActor):
    """Acts from a CPU copy of a small policy on a GPU, which saves two transfers a step."""

    def __init__(self, policy: Policy) -> None:
        super().__init__(policy)
        self._live = policy
        self._is_small = is_small(policy)
        self._fingerprint = Fingerprint(policy)

    def refresh(self) -> None:
        if self._live.device.type == "cpu" or not self._is_small:
            return
        if not self._fingerprint.holds():  # a copy would miss hooks and new layers
            self.policy = self._live
            return
        if self.policy is self._live:
            self.policy = copy.deepcopy(self._live).cpu()
        self.policy.load_state_dict(self._live.state_dict())


class CompiledActor(PolicyActor):
    """An MLP on vectors, run by numba on a copy of the weights."""

    takes_tensors = False

    def __init__(self, policy: Policy, *, sample: bool = True) -> None:
        super().__init__(policy, sample=sample)
        network = policy.network
        head = policy.head
        self._fingerprint = Fingerprint(policy)
        self.runs_in_kernel = True
        """False from a `refresh` that finds the policy hooked or rebuilt, when torch takes over."""
        self._weights = [*network.hidden.parameters(), *network.output.parameters()]
        is_output_as_is = head.kernel_output(network.output.bias) is network.output.bias
        self._is_shared = policy.device.type == "cpu" and is_output_as_is
        self._arrays, self._head = self._weight_arrays(), head
        widths: list[Any] = [network.encoder.width, *(x.out_features for x in network.hidden)]
        normalized, first = policy.normalizer.by_key(), 0
        self._moments = []
        for field in policy.fields:
            columns = slice(first, first := first + math.prod(field.shape))
            self._moments += [(columns, normalized[field.key])] if field.key in normalized else []
        self.packed = kernels.PackedPolicy(
            weights=np.concatenate(self._arrays),
            widths=np.array([*widths, len(self._arrays[-1])]),
            activation=kernels.ACTIVATIONS.index(policy.config.activation),
            has_layer_norm=policy.config.layer_norm is True,
            mean=np.zeros(widths[0], np.float32),
            std=np.ones(widths[0], np.float32),
            clip=(policy.normalizer.clip or np.inf) if normalized else np.inf,
            choice_sizes=np.array(policy.actions.sizes, np.int64),
            action_std=np.zeros(policy.actions.continuous_size, np.float32),
            log_std_bounds=LOG_STD_BOUNDS,
            head=kernels.SAMPLERS.index(head.kernel),
        )
        self.refresh()

    def _weight_arrays(self) -> list[np.ndarray]:
        """Return the weights as arrays, which on the CPU share their memory."""
        weights = [weight.detach() for weight in self._weights]
        weights[-2:] = map(self.policy.head.kernel_output, weights[-2:])
        return [weight.view(-1).numpy(force=True) for weight in weights]

    def refresh(self) -> None:
        self.runs_in_kernel, packed = self._fingerprint.holds(), self.packed
        if not self.runs_in_kernel:
            return
        np.concatenate(
            self._arrays if self._is_shared else self._weight_arrays(), out=packed.weights
        )
        for columns, moments in self._moments:
            packed.mean[columns] = moments.mean.numpy(force=True).ravel()
            packed.std[columns] = moments.std.numpy(force=True).ravel()
        if len(packed.action_std) and (std := self._head.kernel_std()) is not None:
            packed.action_std[:] = std.numpy(force=True)

    def act(self, observations: Arrays, state: Array, noise: Noise | None) -> tuple[Array, Array]:
        if not self.runs_in_kernel:
            return super().act(observations, state, noise)
        envs = len(state)
        draws, explores = noise or Noise(np.zeros((envs, self.actions.noise_size), np.float32))
        explores = np.zeros(envs, bool) if explores is None else explores
        rows = [observations[field.key].reshape(envs, -1) for field in self.fields]
        masks = observations[MASK] if self.reads_masks else np.empty((envs, 0), bool)
        actions = np.empty((envs, self.actions.width), np.float32)
        inputs = rows[0] if len(rows) == 1 else np.concatenate(rows, 1)
        kernels.act(self.packed, inputs, masks, np.asarray(draws), explores, actions)
        return actions, state
