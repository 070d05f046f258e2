"""Two ways to run a policy on a batch of observations. Given the same noise, they act alike."""

import copy
import math
from typing import Any

import numpy as np
import torch

from rl_lightning.envs.observations import MASK, Arrays
from rl_lightning.native import mlp
from rl_lightning.networks.customization import Seal, is_plain_mlp, is_stock
from rl_lightning.networks.distributions import uniform_actions
from rl_lightning.networks.heads import QHead, StochasticHead
from rl_lightning.networks.normalization import CLIP
from rl_lightning.networks.policy import Policy, to_tensors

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
        f"uses {config.activation}": config.activation not in mlp.ACTIVATIONS,
        "has layers of other kinds": not (is_plain_mlp(policy.network) and is_stock(policy)),
        "has hooks": not Seal(policy).holds(),
        "has a squashed head": not isinstance(policy.head, StochasticHead | QHead),
        "is large": not is_small(policy),
    }
    return next((f"the policy {reason}" for reason, holds in reasons.items() if holds), None)


class TorchActor:
    """Any policy. A small one on a GPU acts from a CPU copy, which saves two transfers a step."""

    def __init__(self, policy: Policy[Any], envs: int) -> None:
        self._learner = self._policy = policy
        self.memory = np.zeros((envs, policy.memory_size), np.float32)
        self._small, self._seal = is_small(policy), Seal(policy)

    def refresh(self) -> None:
        if self._learner.device.type == "cpu" or not self._small:
            return
        if not self._seal.holds():  # a copy would miss hooks and new layers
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

    packed: mlp.PackedPolicy

    def __init__(self, policy: Policy[Any], envs: int) -> None:
        self._policy = policy
        self.memory = np.zeros((envs, 0), np.float32)
        self.no_masks = np.zeros((envs, 0), bool)
        layers = [*policy.network.hidden, policy.network.output]
        self._weights = [weight for layer in layers for weight in layer.parameters()]
        widths = [policy.network.encoder.width, *(layer.out_features for layer in layers)]
        self._widths = np.array(widths)
        self._choice_sizes = np.array(policy.actions.sizes, np.int64)
        self._seal = Seal(policy)
        self._stand_in: TorchActor | None = None
        self.refresh()

    @property
    def runs_in_kernel(self) -> bool:
        """False from a `refresh` that finds the policy hooked or rebuilt, when torch takes over."""
        return self._stand_in is None

    @torch.no_grad()
    def refresh(self) -> None:
        if not self._seal.holds():
            self._stand_in = self._stand_in or TorchActor(self._policy, len(self.memory))
            return self._stand_in.refresh()
        self._stand_in = None
        policy, normalized = self._policy, self._policy.normalizer.by_key()
        mean, std = np.zeros(self._widths[0], np.float32), np.ones(self._widths[0], np.float32)
        first = 0
        for field in policy.fields:
            columns = slice(first, first := first + math.prod(field.shape))
            if moments := normalized.get(field.key):
                mean[columns] = moments.mean.numpy(force=True).ravel()
                std[columns] = moments.std.numpy(force=True).ravel()
        action_std = np.zeros(0, np.float32)
        if policy.actions.continuous_size:
            action_std = policy.head.log_std().exp().numpy(force=True)
        self.packed = mlp.PackedPolicy(
            weights=torch.cat([weight.view(-1) for weight in self._weights]).numpy(force=True),
            widths=self._widths,
            activation=mlp.ACTIVATIONS.index(policy.config.activation),
            mean=mean,
            std=std,
            clip=CLIP if normalized else np.inf,
            choice_sizes=self._choice_sizes,
            action_std=action_std,
            greedy=isinstance(policy.head, QHead),
        )

    def act(self, observations: Arrays, noise: np.ndarray, at_random: np.ndarray) -> np.ndarray:
        if self._stand_in is not None:
            return self._stand_in.act(observations, noise, at_random)
        policy, envs = self._policy, len(noise)
        rows = [observations[field.key].reshape(envs, -1) for field in policy.fields]
        masks = observations[MASK] if policy.masked else self.no_masks
        actions = np.empty((envs, policy.actions.width), np.float32)
        inputs = rows[0] if len(rows) == 1 else np.concatenate(rows, 1)
        mlp.act(self.packed, inputs, masks, noise, at_random, actions)
        return actions
