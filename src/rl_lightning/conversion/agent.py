"""A whole agent as one of our algorithms, and that as a checkpoint."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import lightning
import torch

from rl_lightning.checkpoints.format import SECTION
from rl_lightning.config.assembly import algorithm_class
from rl_lightning.conversion.archive import Agent, Statistics
from rl_lightning.conversion.matching import check_agent_fits, has_channels_last
from rl_lightning.conversion.settings import not_carried, training_settings
from rl_lightning.conversion.weights import (
    Tower,
    action_layer,
    action_std_parameter,
    cnn_of,
    fill,
    towers,
)
from rl_lightning.core.errors import InputError
from rl_lightning.core.validation import SettingError
from rl_lightning.engine.algorithm import Algorithm
from rl_lightning.engine.env_checks import inspect_and_check
from rl_lightning.envs.config import EnvConfig
from rl_lightning.evaluation.config import EvaluationConfig
from rl_lightning.networks.freezing import reset_targets
from rl_lightning.runs.callbacks.saving import AtomicCheckpointIO
from rl_lightning.runs.resuming import RUN_KEY
from rl_lightning.settings.merge import merge
from rl_lightning.spaces.description import Spaces
from rl_lightning.spaces.fields import Field

_DEFAULT_STEPS = 100_000


def _network(agent: Agent, actor: Tower, critics: list[Tower], cnns: list[Any]) -> dict[str, Any]:
    network: dict[str, Any] = {"hidden_sizes": actor.hidden_sizes, "activation": agent.activation}
    if critics and critics[0].hidden_sizes != actor.hidden_sizes:
        network["critic_hidden_sizes"] = critics[0].hidden_sizes
    elif agent.is_on_policy and cnns and not actor.hidden_sizes:
        network["shared"] = agent.policy_kwargs.get("share_features_extractor", True)
    return network | ({"image_features": len(cnns[0][-1].bias)} if cnns else {})


def _reading(field: Field, has_cnn: bool) -> Any:
    if not has_cnn:
        return "vector"
    return "channels_last" if has_channels_last(field) else "channels_first"


class Converted(NamedTuple):
    """An algorithm that was made from another library's agent."""

    algorithm: Algorithm
    not_carried: list[str]
    """The agent's settings that the algorithm does not have."""


def _built(agent: Agent, env: EnvConfig, network: dict[str, Any]) -> Converted:
    """Build our algorithm with the agent's settings.

    A setting that is refused here, such as a replay beyond the memory, keeps its default.
    """
    cls: Any = algorithm_class(agent.algorithm)
    settings = training_settings(agent, env.num_envs)
    # Its critics are in the env's own units, and its targets of one step.
    network = network | {"unit_free": False}
    of_rollout = {"rollout.normalize_returns": False, "rollout.scale_rewards": False}
    plain = of_rollout if agent.is_on_policy else {"replay.n_steps": 1}
    while True:
        arguments = merge(merge({"total_steps": _DEFAULT_STEPS}, plain), settings)
        try:
            return Converted(
                cls(env=env, network=network, **arguments), not_carried(agent, settings)
            )
        except SettingError as error:
            if settings.pop(error.key, None) is None:
                raise


@torch.no_grad()
def as_algorithm(agent: Agent, env: Mapping[str, Any], statistics: Statistics | None) -> Converted:
    """Build an algorithm with the agent's greedy actions, and with its critics for `init_from`."""
    actor, critics = towers(agent)
    if not all(tower.layers for tower in (actor, *critics)):
        raise InputError(f"{agent.path} is damaged: it lacks the weights of a network")
    # The agent knows no masks: one in the observation is an input like any other.
    copies = {} if env.get("max_open") else {"num_envs": int(agent.number("n_envs") or 1)}
    config = EnvConfig(**{**copies, **env, "action_masks": False, "read_as": {}})
    info = inspect_and_check(config, EvaluationConfig())
    fields = info.select_fields(None)
    check_agent_fits(agent, Spaces(fields, info.actions.parts), config.name)
    cnns = {field.key: cnn for field in fields if (cnn := cnn_of(agent, actor, field))}
    read_as = {
        field.key: _reading(field, field.key in cnns)
        for field in fields
        if field.kind == "image" or field.key in cnns
    }
    network = _network(agent, actor, critics, list(cnns.values()))
    network["normalize_observations"] = statistics is not None and statistics.has_observations
    if statistics and statistics.has_observations:
        network["observation_clip"] = statistics.clip
    converted = _built(agent, replace(config, read_as=read_as), network)
    algorithm: Any = converted.algorithm
    policy = algorithm.policy

    def in_reward_units(tower: Tower) -> Tower:
        output = tower.layers[-1].mapped(statistics.reward_scale if statistics else 1.0)
        return Tower(tower.extractor, [*tower.layers[:-1], output])

    actor.layers[-1] = action_layer(agent, actor.layers[-1], policy)
    fill(agent, policy.network, in_reward_units(actor) if not critics else actor, fields)
    if statistics and statistics.has_observations:
        statistics.fill(policy.normalizer)
    if "log_std" in agent.weights and agent.weights["log_std"].ndim == 1:  # gSDE's is a matrix
        policy.head.spread.copy_(action_std_parameter(agent, policy))
    if policy.config.shared:
        algorithm.critic.body.load_state_dict(in_reward_units(critics[0]).layers[-1]._asdict())
    elif critics:
        ours = [algorithm.critic.body] if agent.is_on_policy else algorithm.critics
        for critic, tower in zip(ours, critics, strict=True):
            fill(agent, critic, in_reward_units(tower), fields)
    if "log_ent_coef" in agent.variables and agent.algorithm == "SAC":
        scale = torch.tensor(statistics.reward_scale if statistics else 1.0)
        algorithm.log_temperature.copy_(agent.variables["log_ent_coef"].sum() + scale.log())
    reset_targets(algorithm)
    return converted


def save_weights(
    algorithm: Algorithm, path: Path, env_steps: int, trainer: Mapping[str, Any] = {}
) -> None:
    """Save an algorithm that no Trainer has held, as a Trainer does with `weights_only`."""
    checkpoint: dict[str, Any] = {
        "epoch": 0,
        "global_step": 0,
        "pytorch-lightning_version": lightning.__version__,
        "state_dict": algorithm.state_dict(),
    }
    if trainer:
        checkpoint[RUN_KEY] = {"config": {"trainer": dict(trainer)}}
    algorithm.on_save_checkpoint(checkpoint)
    checkpoint[SECTION]["env_steps"] = env_steps
    AtomicCheckpointIO().save_checkpoint(checkpoint, path)
