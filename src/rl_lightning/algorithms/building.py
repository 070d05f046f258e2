"""What algorithms share as they are built: default settings, and the `network` group's checks."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from rl_lightning.core.schedules import Schedule
from rl_lightning.core.validation import SettingError, suggestion
from rl_lightning.engine.config import OptimizerConfig
from rl_lightning.envs.source import EnvInfo
from rl_lightning.experience.replay.config import ReplayConfig
from rl_lightning.networks.config import NetworkConfig
from rl_lightning.networks.critics import CriticSpec
from rl_lightning.networks.policy import Policy
from rl_lightning.spaces.fields import Field

UNIT_FREE_NETWORK = NetworkConfig(normalize_observations=True, unit_free=True)
VALUE_NETWORK = replace(
    UNIT_FREE_NETWORK, hidden_sizes=(128, 128), activation="relu", initialization="torch"
)
DECAYING_LR = OptimizerConfig(lr=Schedule(start=1e-3, end=0.0))
ACTOR_CRITIC_LR = OptimizerConfig(lr=Schedule(start=1e-3, end=1e-4))
ACTOR_CRITIC_REPLAY = ReplayConfig(batch_size=128, steps=8, updates=8)
OF_POLICY_GRADIENTS = ("initial_action", "initial_std")
"""Keys of `network`."""


def refuse_non_default(name: str, settings: object, keys: Sequence[str], problem: str) -> None:
    """Refuse any of these keys of a group that is not at the group's default."""
    standard = type(settings)()
    for key in keys:
        if getattr(settings, key) != getattr(standard, key):
            raise SettingError(f"{name}.{key}", problem)


def refuse_q_critic_settings(network: NetworkConfig) -> None:
    """Refuse the keys of `network` that only Q critics have."""
    refuse_non_default("network", network, ("batch_norm", "weight_norm"), "is for SAC, TD3 and TQC")
    refuse_non_default("network", network, ("atoms",), "is for SAC and TD3")


def refuse_critic_settings(
    who: str, network: NetworkConfig, optimizer: OptimizerConfig = OptimizerConfig()
) -> None:
    """Refuse the keys for a critic, in an algorithm that has only one network."""
    refuse_q_critic_settings(network)
    problem = f"needs an actor and a critic; {who} has one network"
    refuse_non_default("optimizer", optimizer, ("critic_lr", "critic_clip", "actor_clip"), problem)
    keys = "critic_observation_keys", "critic_hidden_sizes", "critics", "shared"
    refuse_non_default("network", network, keys, problem)
    if network.layer_norm == "critic":
        raise SettingError("network.layer_norm", f"critic {problem}, so use true")


def split_actor_critic(network: NetworkConfig, info: EnvInfo) -> tuple[NetworkConfig, CriticSpec]:
    """Split `network` into the actor's settings and the critic's.

    Each gets the encoders of its own keys only.
    """
    actor_fields = critic_fields = info.select_fields(network.observation_keys)
    if network.critic_observation_keys is not None:
        try:
            critic_fields = info.select_fields(network.critic_observation_keys)
        except SettingError as error:
            problem = error.problem.replace("the policy", "the critic")
            raise SettingError("network.critic_observation_keys", problem) from None
    elif info.groups and network.observation_keys is None and not network.shared:
        critic_fields = info.select_fields(info.groups.critic)
    known = [field.key for field in (*actor_fields, *critic_fields)]
    if unknown := network.encoders.keys() - known:
        key = min(unknown)
        raise SettingError("network.encoders", f"no key {key}; {suggestion(key, known)}")

    def for_fields(fields: Sequence[Field]) -> NetworkConfig:
        keys = {field.key for field in fields}
        return replace(network, encoders={k: e for k, e in network.encoders.items() if k in keys})

    actor = replace(for_fields(actor_fields), batch_norm=False)
    return actor, CriticSpec(critic_fields, for_fields(critic_fields))


def collected(info: EnvInfo, wanted: Sequence[Field]) -> tuple[Field, ...]:
    """Return each wanted field once, in the environment's order."""
    keys = {field.key for field in wanted}
    return tuple(field for field in info.fields if field.key in keys)


def why_not_one_choice(info: EnvInfo) -> str | None:
    """Return why the actions are not a single Discrete one, or None if they are."""
    if info.actions.continuous_size:
        return "it needs a Discrete action; SAC and TD3 take Box actions, and PPO and A2C any"
    if len(info.actions.sizes) > 1:
        return "it needs a single Discrete action; PPO, A2C and SAC take several"
    return None


def check_epsilon(epsilon: float | Schedule) -> None:
    """Refuse a schedule of ε that leaves the range of a probability."""
    if isinstance(epsilon, Schedule) and max(epsilon.start, epsilon.end) > 1:
        raise SettingError("epsilon", "is a probability, so it should stay from 0 to 1")


def set_initial_action(policy: Policy, values: Sequence[float]) -> None:
    """Set the output layer's bias so that the Gaussian's means start at these actions."""
    actions, key = policy.actions, "network.initial_action"
    if actions.simplex or len(values) != actions.continuous_size:
        wanted = 0 if actions.simplex else actions.continuous_size
        raise SettingError(key, f"has {len(values)} entries, for {wanted} free Box entries")
    scale, shift, low, high = actions.transform[:, len(actions.sizes) :]
    if ((values < low) | (values > high)).any():
        raise SettingError(key, f"should be within the bounds, {low} to {high}")
    raw = (values - shift) / np.where(scale == 0, 1, scale)
    policy.network.output.bias.data[actions.mask_size :][: len(raw)] = torch.from_numpy(raw)
