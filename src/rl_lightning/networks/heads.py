"""What a network's outputs mean."""

import math
from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus
from typing_extensions import TypeVar

from rl_lightning.core.components import Component
from rl_lightning.core.errors import InputError
from rl_lightning.core.validation import SettingError
from rl_lightning.networks.config import LOG_STD_BOUNDS, NetworkConfig
from rl_lightning.networks.distributions import (
    Categorical,
    Distribution,
    Gaussian,
    Mixed,
    best_choices,
    hide_illegal,
)
from rl_lightning.spaces.actions import Actions

_NARROW_STD = 0.15


def bounded_log_std(free: Tensor, at_zero: float = 0.0) -> Tensor:
    """Map a free parameter to a log standard deviation within the bounds.

    It is a sigmoid, since a clamp has no gradient to bring a value back.
    """
    low, high = LOG_STD_BOUNDS
    return low + (high - low) * torch.sigmoid(free + math.log((at_zero - low) / (high - at_zero)))


def free_std_for(log_std: Tensor, initial_std: float) -> Tensor:
    """Invert `bounded_log_std`: return the free parameter for this log standard deviation."""
    low, high = LOG_STD_BOUNDS
    at_zero = log_std.new_tensor((math.log(initial_std) - low) / (high - low))
    return torch.logit((log_std - low) / (high - low), eps=1e-4) - torch.logit(at_zero)


class Head(nn.Module, ABC):
    """Turns `output_size` outputs into raw actions. An algorithm's loss may ask more of it."""

    output_gain = 0.01
    variants: tuple[str, ...] = ("standard",)
    """The words that `network.head` may be."""
    has_distribution = False
    kernel: str | None = None
    """How the numba actor samples for it. That actor stands aside for any subclass."""

    def __init__(self, actions: Actions, config: NetworkConfig) -> None:
        super().__init__()
        self.actions, self.config = actions, config

    @property
    def output_size(self) -> int:
        """How many outputs the network's last layer needs."""
        return self.actions.noise_size

    @abstractmethod
    def act(self, outputs: Tensor, mask: Tensor | None, noise: Tensor | None) -> Tensor:
        """Return raw actions, which are the greedy ones when `noise` is None.

        `noise` has Gumbel noise for each value of each choice, then normal noise for each
        continuous entry.
        """

    def values(self, outputs: Tensor) -> Tensor:
        """Return the logits or Q values of the discrete actions, as the first columns."""
        return outputs

    @torch.no_grad()
    def start_at_zero(self, output: nn.Linear) -> None:
        """Set the output layer so that every greedy continuous action is 0."""
        output.weight.zero_()
        output.bias.zero_()

    def kernel_output(self, weights: Tensor) -> Tensor:
        """Return the output layer's weight or bias, as the kernel is to read it."""
        return weights

    def kernel_std(self) -> Tensor | None:
        """Return the standard deviation of continuous actions, if it is the same in every state."""
        return None


class StochasticHead(Head):
    """Logits, then the means of a Gaussian whose standard deviation is the same in every state."""

    variants = ("standard", "simplex")
    has_distribution = True
    kernel = "stochastic"

    def __init__(self, actions: Actions, config: NetworkConfig) -> None:
        super().__init__(actions, config)
        if actions.continuous_size:
            self.spread = nn.Parameter(torch.zeros(actions.continuous_size))
            """The free parameter behind the log standard deviation. Checkpoints use this name."""

    def log_std(self) -> Tensor:
        """Return the learned log standard deviation of each continuous action."""
        return bounded_log_std(self.spread, math.log(self.config.initial_std))

    def kernel_std(self) -> Tensor:
        return self.log_std().exp()

    def distribution(self, outputs: Tensor, mask: Tensor | None) -> Distribution:
        """Return the distribution over actions that these outputs stand for."""
        sizes, logits = self.actions.sizes, self.actions.mask_size
        if not self.actions.continuous_size:
            return Categorical(outputs, sizes, mask)
        if not sizes:
            return Gaussian(outputs, self.log_std())
        discrete = Categorical(outputs[:, :logits], sizes, mask)
        return Mixed(discrete, Gaussian(outputs[:, logits:], self.log_std()))

    def act(self, outputs: Tensor, mask: Tensor | None, noise: Tensor | None) -> Tensor:
        return self.distribution(outputs, mask).sample(noise)


class QHead(Head):
    """A value for each action. A dueling head has advantages, then the state's value."""

    output_gain = 1.0
    variants = ("standard", "dueling")
    kernel = "greedy"

    @property
    def output_size(self) -> int:
        return self.actions.mask_size + (self.config.head == "dueling")

    def values(self, outputs: Tensor) -> Tensor:
        if self.config.head != "dueling":
            return outputs
        advantages, value = outputs[:, :-1], outputs[:, -1:]
        return value + advantages - advantages.mean(1, keepdim=True)

    def act(self, outputs: Tensor, mask: Tensor | None, noise: Tensor | None) -> Tensor:
        return best_choices(hide_illegal(self.values(outputs), mask), self.actions.sizes)


class QuantileHead(Head):
    """`QHead`'s outputs, each as a row of quantiles. An action's value is their mean."""

    output_gain = 1.0
    variants = ("standard", "dueling")
    kernel = "greedy"

    def __init__(self, actions: Actions, config: NetworkConfig) -> None:
        super().__init__(actions, config)
        self.scalar = QHead(actions, config)

    @property
    def output_size(self) -> int:
        return self.scalar.output_size * self.config.quantiles

    def kernel_output(self, weights: Tensor) -> Tensor:
        """Return the weights of a `QHead` with the same values."""
        return weights.unflatten(0, (-1, self.config.quantiles)).mean(1)

    def _rows(self, outputs: Tensor) -> Tensor:
        return outputs.unflatten(1, (-1, self.config.quantiles))

    def quantiles_of(self, outputs: Tensor, choices: Tensor) -> Tensor:
        """Return [batch, quantiles] for the chosen actions, which are [batch, 1]."""
        index = choices[..., None].expand(-1, 1, self.config.quantiles)
        return self.scalar.values(self._rows(outputs)).gather(1, index).squeeze(1)

    def values(self, outputs: Tensor) -> Tensor:
        return self.scalar.values(self._rows(outputs).mean(2))

    def act(self, outputs: Tensor, mask: Tensor | None, noise: Tensor | None) -> Tensor:
        return self.scalar.act(self._rows(outputs).mean(2), mask, noise)


class SquashedHead(Head):
    """Logits, then the tanh of a Gaussian whose mean and deviation both depend on the state."""

    kernel = "squashed"

    @property
    def output_size(self) -> int:
        return self.actions.mask_size + 2 * self.actions.continuous_size

    @torch.no_grad()
    def start_at_zero(self, output: nn.Linear) -> None:
        """Start with greedy actions of 0, and with samples near 0."""
        super().start_at_zero(output)
        free_std = free_std_for(torch.tensor(math.log(_NARROW_STD)), 1.0)
        output.bias[-self.actions.continuous_size :] = free_std

    def choices(self, outputs: Tensor, mask: Tensor | None) -> Categorical:
        """Return the distribution over the discrete parts of the action."""
        return Categorical(outputs[:, : self.actions.mask_size], self.actions.sizes, mask)

    def _gaussian(self, outputs: Tensor) -> Gaussian:
        mean, free_std = self._continuous(outputs).chunk(2, 1)
        return Gaussian(mean, bounded_log_std(free_std))

    def _continuous(self, columns: Tensor) -> Tensor:
        return columns[:, self.actions.mask_size :] if self.actions.sizes else columns

    def act(self, outputs: Tensor, mask: Tensor | None, noise: Tensor | None) -> Tensor:
        pieces = []
        if self.actions.sizes:
            gumbel = None if noise is None else noise[:, : self.actions.mask_size]
            pieces.append(self.choices(outputs, mask).sample(gumbel))
        if self.actions.continuous_size:
            normal = None if noise is None else self._continuous(noise)
            pieces.append(self._gaussian(outputs).sample(normal).tanh())
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces, 1)

    def sample_with_log_prob(self, outputs: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Sample the continuous actions by reparametrisation, with their log-probability."""
        gaussian, noise = self._gaussian(outputs), self._continuous(noise)
        unsquashed = gaussian.sample(noise)
        # log(1 − tanh² u), in a form that stays finite when tanh saturates
        log_slope = 2 * (math.log(2) - unsquashed - softplus(-2 * unsquashed))
        return unsquashed.tanh(), gaussian.log_prob_of_noise(noise) - log_slope.sum(1)


class DeterministicHead(Head):
    """The tanh of the outputs. Sampling adds Gaussian noise with a deviation of `noise_std`."""

    kernel = "deterministic"
    noise_std: Tensor

    def __init__(self, actions: Actions, config: NetworkConfig) -> None:
        super().__init__(actions, config)
        self.register_buffer("noise_std", torch.zeros(()))

    def kernel_std(self) -> Tensor:
        return self.noise_std

    def act(self, outputs: Tensor, mask: Tensor | None, noise: Tensor | None) -> Tensor:
        actions = outputs.tanh()
        return actions if noise is None else (actions + self.noise_std * noise).clamp(-1, 1)


HEADS: dict[str, type[Head]] = {
    "stochastic": StochasticHead,
    "q": QHead,
    "quantile": QuantileHead,
    "squashed": SquashedHead,
    "deterministic": DeterministicHead,
}
"""A checkpoint names these by a word, and any other head as code to import."""


_USERS_OF_VARIANT = {"dueling": "DQN, QRDQN and PQN", "simplex": "PPO and A2C"}
HeadType = TypeVar("HeadType", bound=Head, default=Head, covariant=True)


def make_head(kind: type[HeadType], actions: Actions, config: NetworkConfig) -> HeadType:
    """Build the kind of head that the loss needs, or the subclass that `network.head` names."""
    if not (isinstance(kind, type) and issubclass(kind, Head)):
        raise InputError(f"a head should be a subclass of Head, not {kind!r:.60}")
    if isinstance(config.head, Component):
        try:
            return config.head.build(kind, actions, config)
        except InputError as error:
            raise SettingError("network.head", str(error)) from None
    if config.head not in kind.variants:
        raise SettingError("network.head", f"{config.head} is for {_USERS_OF_VARIANT[config.head]}")
    return kind(actions, config)
