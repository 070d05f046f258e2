"""The `network` group of settings."""

import dataclasses
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import BeforeValidator

from rl_lightning.core.components import Component
from rl_lightning.core.validation import Count, Fixed, Formerly, Positive, Real, SettingError, group

LOG_STD_BOUNDS = (-5.0, 2.0)


def _not_a_word(value: object) -> Any:
    if isinstance(value, str) and "." not in value:
        raise ValueError("should be a dotted path")
    return value


_OwnClass: TypeAlias = Annotated[Component, BeforeValidator(_not_a_word)]


@group
class NetworkConfig:
    """Encoders, then hidden layers, then memory, then a head that follows from the actions.

    An instance replaces all of an algorithm's defaults for its network, such as PPO's normalised
    observations. To change only some keys, pass a dict.
    """

    hidden_sizes: Fixed[tuple[Count, ...]] = (64, 64)
    """Widths of the hidden layers."""
    critic_hidden_sizes: Fixed[tuple[Count, ...] | None] = None
    """Widths of the critic's hidden layers; null for `hidden_sizes`."""
    residual: Fixed[bool] = False
    """The first hidden size is the network's width, and each other one a residual block's own."""
    layer_norm: Fixed[bool | Literal["critic"]] = False
    """LayerNorm before the activation of each hidden layer; `critic` for the critic's only."""
    batch_norm: Fixed[bool] = False
    """SAC, TD3, TQC: BatchNorm in the critics' hidden layers, in place of any LayerNorm."""
    weight_norm: Fixed[bool] = False
    """SAC, TD3, TQC: keep each unit's weights at length 1, in the layers that are normalised."""
    activation: Fixed[Literal["tanh", "relu", "elu", "gelu", "silu"]] = "tanh"
    """Follows each hidden layer."""
    initialization: Fixed[Literal["orthogonal", "torch"]] = "orthogonal"
    """Orthogonal weights with a small last layer, or torch's defaults."""
    normalize_observations: Fixed[bool] = False
    """Standardise Box vectors by their running mean and standard deviation, and clip them."""
    observation_clip: Fixed[Positive | None] = 10.0
    """Where standardised observations are clipped; null for nowhere."""
    unit_free: Fixed[Annotated[bool, Formerly(False)]] = False
    """Measure rewards by their running size, and let no statistic assume a size near 1."""
    observation_keys: Fixed[tuple[str, ...] | None] = None
    """The keys of a Dict or Tuple observation that the policy sees; null for all but privileged."""
    critic_observation_keys: Fixed[tuple[str, ...] | None] = None
    """The keys that the critic sees, which a saved policy does not need; null for the policy's."""
    encoder: Fixed[Component | None] = None
    """Your own `nn.Module`, built as `cls(shape, **init_args)` for each key."""
    encoders: Fixed[dict[str, Component]] = dataclasses.field(default_factory=dict)
    """Your own encoders by observation key. They take precedence over `encoder`."""
    joint_encoder: Fixed[Component | None] = None
    """Your own `nn.Module` over all keys at once, built as `cls(shapes, **init_args)`."""
    image_features: Fixed[Count] = 256
    """Output width of the built-in CNN."""
    augment: Literal["shift"] | None = None
    """`shift` moves each image of a training batch at random, by up to a twentieth of its side."""
    entity_size: Fixed[Count] = 32
    """Width of each entity in the attention encoder."""
    entity_layers: Fixed[Count] = 2
    """Transformer layers in which entities attend to each other."""
    choose_from: Fixed[str | None] = None
    """The observation key whose entities a Discrete action picks from."""
    head: Fixed[Literal["standard", "simplex", "dueling"] | _OwnClass] = "standard"
    """`simplex` (PPO, A2C) makes Box actions sum to 1, `dueling` is for Q heads; or your class."""
    quantiles: Fixed[Count] = 25
    """QRDQN, TQC: how many quantiles stand for the distribution of a return."""
    atoms: Fixed[Count | None] = None
    """SAC, TD3: the critics give a probability to each of this many returns; 101 is usual."""
    critics: Fixed[Count] = 2
    """SAC, TD3, TQC: how many critics there are."""
    initial_action: Fixed[tuple[Real, ...] | None] = None
    """PPO, A2C: the mean of the Box entries at the start, in the env's units; null for midway."""
    initial_std: Fixed[Positive] = 1.0
    """PPO, A2C: the Gaussian's standard deviation at the start, with the bounds at ±1."""
    memory: Fixed[Literal["lstm", "gru", "attention"] | _OwnClass | None] = None
    """For a recurrent policy: `lstm`, `gru`, `attention` over past steps, or your own cell."""
    memory_size: Fixed[Count] = 64
    """Width of the recurrent or attention layer."""
    memory_window: Fixed[Count] = 16
    """How many past steps `attention` sees."""
    shared: Fixed[bool] = False
    """PPO, A2C: the critic reads the actor's last features. SAC, TD3, TQC: its encoders'."""

    def __post_init__(self) -> None:
        if not 0.01 <= self.initial_std <= 7:
            raise SettingError("initial_std", f"should be from 0.01 to 7, not {self.initial_std}")
        if self.memory_window != 16 and self.memory != "attention":
            raise SettingError("memory_window", "is for memory: attention")
        if self.choose_from is not None and self.head == "dueling":
            raise SettingError("head", "dueling cannot be combined with choose_from")
        critic_sizes = self.critic_hidden_sizes or self.hidden_sizes
        if self.residual and min(len(self.hidden_sizes), len(critic_sizes)) < 2:
            raise SettingError("residual", "needs two hidden sizes or more: a width, and a block's")
        if self.atoms == 1:
            raise SettingError("atoms", "should be at least 2")
        if self.weight_norm and not (self.layer_norm or self.batch_norm):
            raise SettingError("weight_norm", "needs layer_norm or batch_norm")

    @property
    def window(self) -> int:
        """How many past steps an attention memory holds, or 0 for any other kind."""
        return self.memory_window if self.memory == "attention" else 0

    @property
    def own_parts(self) -> list[Component]:
        """The user's classes that these settings name."""
        named = *self.encoders.values(), self.encoder, self.joint_encoder, self.memory, self.head
        return [each for each in named if isinstance(each, Component)]
