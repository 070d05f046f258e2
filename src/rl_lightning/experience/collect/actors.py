"""Two ways to run a policy on a batch of observations. Given the same noise, they act alike."""

import copy
import math
from typing import Any

import numpy as np
import torch

from rl_lightning.fast import kernels
from rl_lightning.networks import heads
from rl_lightning.networks.config import LOG_STD_BOUNDS
from rl_lightning.networks.customization import Fingerprint, is_plain_mlp, is_stock
from rl_lightning.networks.distributions import uniform_actions
from rl_lightning.networks.normalization import CLIP
from rl_lightning.networks.policy import Policy, to_tensors
from rl_lightning.spaces.fields import MASK, Arrays

# Beyond this many weights, batched matrix products or a GPU beat the saving in overhead.
_SMALL = 300_000


def is_small(policy: Policy[Any]) -> bool:
    has_images = any(field.kind == "image" for field in policy.fields)
    return not has_images and sum(weight.numel() for weight in policy.parameters()) <= _SMALL


def why_not_compiled(policy: Policy[Any]) -> str | None:
    """What keeps `CompiledActor` from running this policy, if anything does."""
    config = policy.config
    reasons = {
        "has memory": config.memory is not None,
        "has a custom encoder": bool(config.custom_encoders),
        "reads images or discrete observations": any(
            field.kind in ("image", "discrete") for field in policy.fields
        ),
        f"uses {config.activation}": config.activation not in kernels.ACTIVATIONS,
        "has layers of other kinds": not (
            is_plain_mlp(policy.network, with_layer_norm=config.layer_norm is True)
            and is_stock(policy)
        ),
        "has hooks": not Fingerprint(policy).holds(),
        "has a head that no kernel runs": policy.head.kernel not in kernels.HEADS,
        "is large": not is_small(policy),
    }
    return next((f"the policy {reason}" for reason, holds in reasons.items() if holds), None)


class TorchActor:
    """Any policy. A small one on a GPU acts from a CPU copy, which saves two transfers a step."""

    def __init__(self, policy: Policy[Any], envs: int) -> None:
        self._learner = self._policy = policy
        self.memory = np.zeros((envs, policy.memory_size), np.float32)
        self._small, self._fingerprint = is_small(policy), Fingerprint(policy)

    def refresh(self) -> None:
        if self._learner.device.type == "cpu" or not self._small:
            return
        if not self._fingerprint.holds():  # a copy would miss hooks and new layers
            self._policy = self._learner
            return
        if self._policy is self._learner:
            self._policy = copy.deepcopy(self._learner).cpu()
        self._policy.load_state_dict(self._learner.state_dict())

    @torch.no_grad()
    def act(self, observations: Arrays, noise: np.ndarray, at_random: np.ndarray) -> np.ndarray:
        policy, device = self._policy, self._policy.device
        tensors, draws = to_tensors(observations, device), torch.from_numpy(noise).to(device)
        memory = torch.from_numpy(self.memory).to(device) if policy.memory_size else None
        with policy.acting():
            actions, memory = policy(tensors, memory, draws)
        if memory is not None:
            self.memory = memory.numpy(force=True)
        if at_random.any():
            uniform = uniform_actions(draws, policy.mask_of(tensors), policy.actions)
            actions = torch.where(torch.from_numpy(at_random).to(device)[:, None], uniform, actions)
        return actions.numpy(force=True)


class CompiledActor:
    """An MLP on vectors, run by numba on a copy of the weights."""

    packed: kernels.PackedPolicy

    def __init__(self, policy: Policy[Any], envs: int) -> None:
        self._policy = policy
        self.memory = np.zeros((envs, 0), np.float32)
        self.no_masks = np.zeros((envs, 0), bool)
        self._fingerprint = Fingerprint(policy)
        self._stand_in: TorchActor | None = None
        self._weights = [*policy.network.hidden.parameters(), *policy.network.output.parameters()]
        self._is_shared = (
            policy.device.type == "cpu" and type(policy.head) is not heads.QuantileHead
        )
        self._arrays = self._weight_arrays()
        widths: list[Any] = [
            policy.network.encoder.width,
            *(x.out_features for x in policy.network.hidden),
        ]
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
            clip=CLIP if normalized else np.inf,
            choice_sizes=np.array(policy.actions.sizes, np.int64),
            action_std=np.zeros(policy.actions.continuous_size, np.float32),
            log_std_bounds=LOG_STD_BOUNDS,
            head=kernels.HEADS.index(policy.head.kernel),
        )
        self._head = policy.head
        self.refresh()

    def _weight_arrays(self) -> list[np.ndarray]:
        """On the CPU, these share the weights' memory."""
        weights = [weight.detach() for weight in self._weights]
        if isinstance(head := self._policy.head, heads.QuantileHead):
            weights[-2:] = map(head.mean_over_quantiles, weights[-2:])
        return [weight.view(-1).numpy(force=True) for weight in weights]

    @property
    def runs_in_kernel(self) -> bool:
        """False from a `refresh` that finds the policy hooked or rebuilt, when torch takes over."""
        return self._stand_in is None

    def refresh(self) -> None:
        if not self._fingerprint.holds():
            self._stand_in = self._stand_in or TorchActor(self._policy, len(self.memory))
            return self._stand_in.refresh()
        self._stand_in, packed, head = None, self.packed, self._head
        np.concatenate(
            self._arrays if self._is_shared else self._weight_arrays(), out=packed.weights
        )
        for columns, moments in self._moments:
            packed.mean[columns] = moments.mean.numpy(force=True).ravel()
            packed.std[columns] = moments.std.numpy(force=True).ravel()
        if isinstance(head, heads.DeterministicHead):
            packed.action_std[:] = head.noise_std.numpy(force=True)
        elif isinstance(head, heads.StochasticHead) and len(packed.action_std):
            packed.action_std[:] = head.log_std().exp().numpy(force=True)

    def act(self, observations: Arrays, noise: np.ndarray, at_random: np.ndarray) -> np.ndarray:
        if self._stand_in is not None:
            return self._stand_in.act(observations, noise, at_random)
        policy, envs = self._policy, len(noise)
        rows = [observations[field.key].reshape(envs, -1) for field in policy.fields]
        masks = observations[MASK] if policy.masked else self.no_masks
        actions = np.empty((envs, policy.actions.width), np.float32)
        inputs = rows[0] if len(rows) == 1 else np.concatenate(rows, 1)
        kernels.act(self.packed, inputs, masks, noise, at_random, actions)
        return actions
