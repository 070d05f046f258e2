"""A policy that rsl_rl saved, as one of our algorithms."""

import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import yaml
from torch import Tensor

from rl_lightning.algorithms.ppo import PPO
from rl_lightning.algorithms.sac import SAC
from rl_lightning.checkpoints.transfer import free_std_for
from rl_lightning.conversion.weights import Layer
from rl_lightning.core.errors import InputError
from rl_lightning.engine.algorithm import Algorithm
from rl_lightning.envs.config import EnvConfig
from rl_lightning.envs.source import EnvInfo
from rl_lightning.experience.source_choice import inspect_env
from rl_lightning.networks.network import Network
from rl_lightning.networks.normalization import RunningMoments
from rl_lightning.spaces.fields import Field

_EPSILON = 1e-2  # which rsl_rl adds to each standard deviation
_KNOWN = re.compile(
    r"mlp\.\d+\.(weight|bias)|obs_normalizer\.(_mean|_var|_std|count)"
    r"|(distribution\.)?((log_)?std(_param)?|range_scale|range_offset)"
)
_ACTIVATIONS = {"swish": "silu"}
_ITERATIONS = 1000
# Our setting, and rsl_rl's with its default.
_SETTINGS = {
    "gamma": ("gamma", 0.99),
    "clip_range": ("clip_param", 0.2),
    "value_weight": ("value_loss_coef", 1.0),
    "entropy_weight": ("entropy_coef", 0.005),
}

Weights = dict[str, Tensor]


class Model(NamedTuple):
    """An actor or a critic, under the names of rsl_rl 5."""

    weights: Weights

    @property
    def layers(self) -> list[Layer]:
        """Its linear layers, with the output last."""
        names = [key.removesuffix("weight") for key in self.weights if key.endswith(".weight")]
        return [Layer(self.weights[f"{x}weight"], self.weights[f"{x}bias"]) for x in names]

    @property
    def hidden_sizes(self) -> list[int]:
        """The width of each hidden layer."""
        return [len(layer.bias) for layer in self.layers[:-1]]

    @property
    def width(self) -> int:
        """The number of its inputs."""
        return self.layers[0].weight.shape[1]

    @property
    def is_normalized(self) -> bool:
        """Whether it has an observation normaliser."""
        return "obs_normalizer._mean" in self.weights

    @property
    def samples(self) -> int:
        """How many observations its normaliser has seen."""
        return int(self.weights.get("obs_normalizer.count", 0))

    def moments(self) -> tuple[Tensor, Tensor]:
        """Return what its inputs are shifted and divided by."""
        if not self.is_normalized:
            return torch.zeros(self.width), torch.ones(self.width)
        mean, std = (self.weights[f"obs_normalizer._{x}"].flatten() for x in ("mean", "std"))
        return mean, std + _EPSILON

    def entry(self, name: str) -> Tensor | None:
        """Return a parameter of its distribution, which releases name differently."""
        keys = (name, f"distribution.{name}", f"distribution.{name}_param")
        return next((self.weights[key] for key in keys if key in self.weights), None)


class SavedRun:
    """`model_N.pt`, with any settings that mjlab or Isaac Lab wrote beside it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.settings_path = path.parent / "params" / "agent.yaml"
        try:
            saved = torch.load(path, "cpu", weights_only=True)
            actor, critic = _models(saved)
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror or error}") from None
        except Exception:  # an archive can fail in any way
            raise InputError(f"{path} is not a model that rsl_rl saved") from None
        for key in actor:
            if not _KNOWN.fullmatch(key):
                raise InputError(
                    f"cannot convert {path}: only a plain MLP can, and it has {key:.80}"
                )
        self.actor = Model(actor)
        if not self.actor.layers:
            raise InputError(f"{path} is not a model that rsl_rl saved")
        self.is_squashed = self.actor.entry("range_scale") is not None
        is_plain = critic and all(map(_KNOWN.fullmatch, critic)) and not self.is_squashed
        self.critic = Model(critic) if is_plain else None
        self.rate = saved.get("optimizer_state_dict", {}).get("param_groups", [{}])[0].get("lr")
        self.settings = self._read_settings()

    def _read_settings(self) -> dict[str, Any]:
        if not self.settings_path.is_file():
            return {}
        try:  # this loader reads all as text, and ignores the tags for Python's tuples
            return dict(yaml.load(self.settings_path.read_bytes(), yaml.BaseLoader))
        except (yaml.YAMLError, TypeError, ValueError):
            raise InputError(f"{self.settings_path} holds no settings of rsl_rl") from None

    @property
    def activation(self) -> str | None:
        """The activation that its settings name, as the weights do not tell it."""
        network = self.settings.get("actor") or self.settings.get("policy") or {}
        return network.get("activation")

    def groups(self, role: str) -> list[str] | None:
        """Return the observation groups that the actor or the critic reads, if its settings say."""
        groups = self.settings.get("obs_groups")
        names = ("actor", "student", "policy") if role == "actor" else (role,)
        return next((groups[x] for x in names if isinstance(groups, dict) and x in groups), None)

    @property
    def rollout_steps(self) -> int:
        """Its `num_steps_per_env`."""
        return int(self.number("num_steps_per_env", 24))

    def number(self, name: str, default: float) -> float:
        """Return one of its settings, or the default."""
        return float(self.settings.get("algorithm", {}).get(name, self.settings.get(name, default)))


def _models(saved: Mapping[str, Any]) -> tuple[Weights, Weights]:
    if "model_state_dict" not in saved:
        actor = saved.get("actor_state_dict") or saved["student_state_dict"]
        return dict(actor), dict(saved.get("critic_state_dict", {}))
    # Before version 4 one module held both, and before 3 the normalisers were apart.
    whole = dict(saved["model_state_dict"])
    for role, names in {"actor": ["obs"], "critic": ["critic_obs", "privileged_obs"]}.items():
        for name in names:
            statistics = saved.get(f"{name}_norm_state_dict", {})
            whole |= {f"{role}_obs_normalizer.{key}": x for key, x in statistics.items()}
    actor, critic = Weights(), Weights()
    for key, value in whole.items():
        if not key.startswith("teacher"):
            renamed = re.sub(r"^(actor|critic|student)_", "", key)
            renamed = re.sub(r"^(actor|critic|student)\.", "mlp.", renamed)
            (critic if key.startswith("critic") else actor)[renamed] = value
    return actor, critic


def _inputs(run: SavedRun, model: Model, role: str, info: EnvInfo) -> list[Field]:
    """Return the fields that a network read, in the order of its columns."""

    def size(fields: Sequence[Field]) -> int:
        return sum(math.prod(field.shape) for field in fields)

    known = {field.key: field for field in info.fields if field.kind == "vector"}
    keys = run.groups(role) or []
    if set(keys) <= known.keys() and size(fields := [known[key] for key in keys]) == model.width:
        return fields
    found = [field for field in known.values() if size([field]) == model.width]
    if len(found) > 1 and info.groups:  # as large as each other, so their names decide
        found = [field for field in found if (field.key in info.groups.actor) == (role == "actor")]
    if len(found) == 1:
        return found
    sizes = ", ".join(f"{key} has {size([field])}" for key, field in known.items())
    raise InputError(
        f"the {role} in {run.path} reads {model.width} numbers, and of the env's groups {sizes}; "
        f"if this is its env, name its obs_groups in {run.settings_path}"
    )


def _by_key(columns: Tensor, fields: Sequence[Field]) -> dict[str, Tensor]:
    parts = columns.split([math.prod(field.shape) for field in fields], -1)
    return {field.key: part for field, part in zip(fields, parts, strict=True)}


def _fill(
    network: Network,
    model: Model,
    layers: Sequence[Layer],
    theirs: Sequence[Field],
    moments: Mapping[str, RunningMoments],
    count: int,
) -> None:
    """Statistics that are not set yet become the model's. The first layer makes up for the rest."""
    first, *others = layers
    means, stds, weights = (_by_key(each, theirs) for each in (*model.moments(), first.weight))
    bias, columns = first.bias.double(), []
    encoders: list[Any] = list(network.encoder)
    for key in (encoder.field.key for encoder in encoders):
        mean, std = torch.zeros(()), torch.ones(())
        if (ours := moments.get(key)) is not None:
            if not ours.count:
                ours.mean.copy_(means[key].view_as(ours.mean))
                ours.std.copy_(stds[key].view_as(ours.std))
                ours.count.fill_(count)
            mean, std = ours.mean.flatten(), ours.std.flatten()
        columns.append(weights[key] * (std / stds[key]))
        bias = bias + weights[key].double() @ ((mean - means[key]) / stds[key]).double()
    layers = [Layer(torch.cat(columns, 1), bias), *others]
    for module, layer in zip([*network.hidden, network.output], layers, strict=True):
        module.load_state_dict(layer._asdict())


def _ppo_settings(run: SavedRun, rows: int) -> dict[str, Any]:
    steps, batches = run.rollout_steps, run.number("num_mini_batches", 4)
    rollout = {
        "steps": steps,
        "epochs": int(run.number("num_learning_epochs", 5)),
        "minibatch_size": math.ceil(rows * steps / batches),
        "gae_lambda": run.number("lam", 0.95),
        "normalize_returns": False,
    }
    settings = {ours: run.number(*theirs) for ours, theirs in _SETTINGS.items()}
    optimizer = {"lr": float(run.rate or run.number("learning_rate", 1e-3))}
    return settings | {"rollout": rollout, "optimizer": optimizer}


def _squashed_bounds(run: SavedRun) -> Any:
    scale, shift = (run.actor.weights[f"distribution.range_{x}"] for x in ("scale", "offset"))
    return shift - scale, shift + scale


@torch.no_grad()
def as_algorithm(run: SavedRun, env: Mapping[str, Any], activation: str) -> Algorithm[Any]:
    """Build an algorithm with the run's greedy actions, and with PPO's critic for `init_from`."""
    actor, critic, changes = run.actor, run.critic, {}
    if run.is_squashed and not env.get("action_bounds"):
        low, high = _squashed_bounds(run)
        changes = {"action_bounds": (float(low.min()), float(high.max()))}
    config = EnvConfig(**{**env, **changes})
    info = inspect_env(config)
    assert info.source is not None
    info.source.close()
    *hidden, last = actor.layers
    per_entry = 2 if run.is_squashed else 1  # a mean, and then also a deviation
    if info.actions.sizes or len(last.bias) != per_entry * info.actions.continuous_size:
        raise InputError(
            f"{run.path} gives {len(last.bias)} numbers, which are not the means of the "
            f"{info.actions.continuous_size} Box actions of {config.name}"
        )
    seen = _inputs(run, actor, "actor", info)
    network = {
        "hidden_sizes": actor.hidden_sizes,
        "activation": _ACTIVATIONS.get(activation, activation),
        "normalize_observations": actor.is_normalized,
        "observation_clip": None,
        "unit_free": run.is_squashed,  # PPO's critic is in the env's own units
        "observation_keys": [field.key for field in seen],
    }
    if critic is not None:
        valued = _inputs(run, critic, "critic", info)
        network["critic_hidden_sizes"] = critic.hidden_sizes
        network["critic_observation_keys"] = [field.key for field in valued]
    settings = {} if run.is_squashed else _ppo_settings(run, info.rows)
    cls: Any = SAC if run.is_squashed else PPO
    steps = _ITERATIONS * info.rows * run.rollout_steps
    algorithm = cls(env=config, network=network, total_steps=steps, **settings)
    policy, count = algorithm.policy, max(actor.samples, 1)
    scale, shift, *bounds = policy.transform
    if run.is_squashed:
        if not all(map(torch.allclose, _squashed_bounds(run), bounds)):
            raise InputError(f"{run.path} has another action range than {config.name}")
    else:
        last = last.mapped(1 / scale, -shift / scale)
        std, log_std = actor.entry("std"), actor.entry("log_std")
        if (log_std := log_std if std is None else std.log()) is not None:
            policy.head.spread.copy_(free_std_for(log_std - scale.log(), policy.config.initial_std))
    moments = policy.normalizer.by_key()
    _fill(policy.network, actor, [*hidden, last], seen, moments, count)
    if critic is not None:
        moments |= algorithm.critic.normalizer.by_key()
        _fill(algorithm.critic.body, critic, critic.layers, valued, moments, count)
    return algorithm
