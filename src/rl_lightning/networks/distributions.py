"""Distributions over raw actions. Each method returns one number a sample, for the whole action.

They sample by transforming noise that the caller supplies, so every collector draws alike.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from rl_lightning.core.randomness import DeviceRng
from rl_lightning.spaces.actions import Actions

_HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)
_LEAST_DRAW = 2**-25
_ILLEGAL = -1e9  # finite, so that a probability of 0 times its logarithm is 0


def to_noise(uniform: Tensor, actions: Actions) -> Tensor:
    """Turn uniform draws into Gumbel noise for discrete values, then normal noise for the rest."""
    noise = uniform.clamp(min=_LEAST_DRAW)
    if not actions.mask_size:
        return torch.special.ndtri(noise)
    choices = noise[..., : actions.mask_size] if actions.continuous_size else noise
    _gumbel_(choices)
    if actions.continuous_size:
        noise[..., actions.mask_size :] = torch.special.ndtri(noise[..., actions.mask_size :])
    return noise


def draw_noise(
    shape: tuple[int, ...], actions: Actions, source: torch.device | DeviceRng
) -> Tensor:
    """Draw noise as `to_noise` makes it, from a rank's generator or a device's global one.

    A graph can hold the second.
    """
    uniform: Callable[..., Tensor]
    normal: Callable[..., Tensor]
    if isinstance(source, DeviceRng):
        uniform, normal = source.uniform, source.normal
    else:
        uniform = partial(torch.rand, device=source)
        normal = partial(torch.randn, device=source)
    pieces = []
    if actions.mask_size:
        pieces.append(_gumbel_(uniform(*shape, actions.mask_size).clamp(min=_LEAST_DRAW)))
    if actions.continuous_size:
        pieces.append(normal(*shape, actions.continuous_size))
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces, -1)


def _gumbel_(uniform: Tensor) -> Tensor:
    return uniform.log_().neg_().log_().neg_()


def hide_illegal(scores: Tensor, mask: Tensor | None) -> Tensor:
    """Mask logits or Q values, so that an action whose `mask` is false is never chosen."""
    return scores if mask is None else torch.where(mask, scores, _ILLEGAL)


def best_choices(scores: Tensor, sizes: tuple[int, ...]) -> Tensor:
    """Return the index of the highest score in each discrete part of the action."""
    # A single choice may be among any number of entities, whatever its size in training.
    groups = scores.split(list(sizes), 1) if len(sizes) > 1 else [scores]
    return torch.stack([group.argmax(1) for group in groups], 1).float()


def uniform_actions(noise: Tensor, mask: Tensor | None, actions: Actions) -> Tensor:
    """Turn noise into actions that are uniform over the legal choices and the bounds."""
    gumbel, normal = noise.tensor_split([actions.mask_size], 1)
    choices = [best_choices(hide_illegal(gumbel, mask), actions.sizes)] if actions.sizes else []
    return torch.cat([*choices, torch.erf(normal / math.sqrt(2))], 1)


class Distribution(Protocol):
    """A distribution over raw actions, for each sample of a batch."""

    def sample(self, noise: Tensor | None) -> Tensor:
        """Turn noise into actions. Without noise, return the most likely action."""

    def log_prob(self, actions: Tensor) -> Tensor:
        """Return the log-probability of each whole action."""

    def entropy(self) -> Tensor:
        """Return each sample's entropy, summed over the parts of the action."""

    def parameters(self) -> Tensor:
        """Return one row for each sample, to store for `kl_from`."""

    def kl_from(self, parameters: Tensor) -> Tensor:
        """Return the exact KL(other ‖ self), given the other's `parameters()`."""


class Categorical(Distribution):
    """Independent discrete choices, whose logits lie side by side."""

    def __init__(self, logits: Tensor, sizes: tuple[int, ...], mask: Tensor | None = None) -> None:
        logits, self.sizes = hide_illegal(logits, mask), sizes
        if len(sizes) == 1:
            self.log_probs = logits.log_softmax(1)
            self.groups = [self.log_probs]
        else:
            self.groups = [group.log_softmax(1) for group in logits.split(list(sizes), 1)]
            self.log_probs = torch.cat(self.groups, 1)

    def sample(self, noise: Tensor | None) -> Tensor:
        return best_choices(self.log_probs if noise is None else self.log_probs + noise, self.sizes)

    def log_prob(self, actions: Tensor) -> Tensor:
        choices = actions.long()
        if len(self.groups) == 1:
            return self.log_probs.gather(1, choices).squeeze(1)
        pairs = zip(self.groups, choices.split(1, 1), strict=True)
        return torch.cat([group.gather(1, choice) for group, choice in pairs], 1).sum(1)

    def entropy(self) -> Tensor:
        return -(self.log_probs.exp() * self.log_probs).sum(1)

    def parameters(self) -> Tensor:
        return self.log_probs

    def kl_from(self, parameters: Tensor) -> Tensor:
        return (parameters.exp() * (parameters - self.log_probs)).sum(1)


class Gaussian(Distribution):
    """Independent normal values, with the attributes `mean` and `log_std`, each [batch, entries].

    `log_std` may be one row for the whole batch. It has the methods of a `Distribution`.
    """

    def __init__(self, mean: Tensor, log_std: Tensor) -> None:
        self.mean, self.log_std = mean, log_std

    def sample(self, noise: Tensor | None) -> Tensor:
        return self.mean if noise is None else self.mean + self.log_std.exp() * noise

    def log_prob(self, actions: Tensor) -> Tensor:
        return self.log_prob_of_noise((actions - self.mean) / self.log_std.exp())

    def log_prob_of_noise(self, noise: Tensor) -> Tensor:
        """Return the log-probability of the actions that `sample` makes of this noise."""
        return (-0.5 * noise.square() - (self.log_std + _HALF_LOG_TWO_PI)).sum(1)

    def entropy(self) -> Tensor:
        return (self.log_std + (0.5 + _HALF_LOG_TWO_PI)).sum(-1).expand(len(self.mean))

    def parameters(self) -> Tensor:
        return torch.cat([self.mean, self.log_std.expand_as(self.mean)], 1)

    def kl_from(self, parameters: Tensor) -> Tensor:
        mean, log_std = parameters.chunk(2, 1)
        log_ratio = log_std - self.log_std
        distance = (mean - self.mean) / self.log_std.exp()
        return (0.5 * ((2 * log_ratio).expm1() + distance.square()) - log_ratio).sum(1)


class Mixed(Distribution):
    """Discrete choices and continuous values, independent of each other."""

    def __init__(self, discrete: Categorical, continuous: Gaussian) -> None:
        self.discrete, self.continuous = discrete, continuous
        self._logits = sum(discrete.sizes)

    def sample(self, noise: Tensor | None) -> Tensor:
        gumbel, normal = (None, None) if noise is None else noise.tensor_split([self._logits], 1)
        return torch.cat([self.discrete.sample(gumbel), self.continuous.sample(normal)], 1)

    def log_prob(self, actions: Tensor) -> Tensor:
        choices, values = actions.tensor_split([len(self.discrete.sizes)], 1)
        return self.discrete.log_prob(choices) + self.continuous.log_prob(values)

    def entropy(self) -> Tensor:
        return self.discrete.entropy() + self.continuous.entropy()

    def parameters(self) -> Tensor:
        return torch.cat([self.discrete.parameters(), self.continuous.parameters()], 1)

    def kl_from(self, parameters: Tensor) -> Tensor:
        log_probs, moments = parameters.tensor_split([self._logits], 1)
        return self.discrete.kl_from(log_probs) + self.continuous.kl_from(moments)
