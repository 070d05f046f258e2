"""The settings that an agent was trained with, under our names, so that training goes on alike."""

from typing import Any

from rl_lightning.conversion.archive import Agent, class_name

_COMMON = {"_total_timesteps": "total_steps", "gamma": "gamma", "learning_rate": "optimizer.lr"}
_ON_POLICY = {
    "n_steps": "rollout.steps",
    "gae_lambda": "rollout.gae_lambda",
    "normalize_advantage": "rollout.normalize_advantages",
    "ent_coef": "entropy_weight",
    "vf_coef": "value_weight",
}
_OFF_POLICY = {
    "buffer_size": "replay.capacity",
    "batch_size": "replay.batch_size",
    "learning_starts": "replay.warmup_steps",
    "train_freq": "replay.steps",
    "gradient_steps": "replay.updates",
    "n_steps": "replay.n_steps",
    "tau": "tau",
}
_OURS = {
    "A2C": _ON_POLICY,
    "PPO": _ON_POLICY
    | {
        "n_epochs": "rollout.epochs",
        "batch_size": "rollout.minibatch_size",
        "clip_range": "clip_range",
        "clip_range_vf": "value_clip",
    },
    "TRPO": {key: _ON_POLICY[key] for key in ("n_steps", "gae_lambda", "normalize_advantage")},
    "DQN": _OFF_POLICY
    | {"target_update_interval": "target_every", "exploration_final_eps": "epsilon"},
    "SAC": _OFF_POLICY | {"target_entropy": "target_entropy"},
    "TD3": _OFF_POLICY
    | {
        "policy_delay": "actor_every",
        "target_policy_noise": "target_noise",
        "target_noise_clip": "target_noise_clip",
    },
}


def _names(agent: Agent) -> dict[str, str]:
    names = _COMMON | _OURS[agent.name]
    if agent.name == "TRPO":  # its rate is the critic's alone
        del names["learning_rate"]
    if not agent.number("_total_timesteps"):  # it was never trained
        del names["_total_timesteps"]
    return {theirs: ours for theirs, ours in names.items() if agent.data.get(theirs) is not None}


def training_settings(agent: Agent, num_envs: int) -> dict[str, Any]:
    """Return our settings by dotted key. With other envs, an iteration keeps its samples."""
    numbers = {ours: agent.number(theirs) for theirs, ours in _names(agent).items()}
    settings: dict[str, Any] = {key: x for key, x in numbers.items() if x is not None}
    their_envs = int(agent.number("n_envs") or 1)
    if settings.get("replay.updates") == -1:  # one for each sample
        settings["replay.updates"] = settings.get("replay.steps", 1) * their_envs
    for key in settings.keys() & {"rollout.steps", "replay.steps"}:
        samples = settings[key] * their_envs
        settings[key] = max(1, round(samples / num_envs))
        if "replay.updates" in settings:
            share = settings[key] * num_envs / samples
            settings["replay.updates"] = max(1, round(settings["replay.updates"] * share))
    if agent.algorithm == "SAC" and (fixed := agent.number("ent_coef")) is not None:
        settings |= {"learn_temperature": False, "temperature": max(fixed, 1e-8)}
    if class_name(agent.policy_kwargs.get("optimizer_class")).endswith(".RMSprop"):
        settings["optimizer.name"] = "RMSprop"
    return settings


def trainer_settings(agent: Agent) -> dict[str, Any]:
    """Return the Trainer's settings, which are its gradient clipping."""
    limit = agent.number("max_grad_norm")
    return {"gradient_clip_val": limit} if limit and agent.name != "TRPO" else {}


def not_carried(agent: Agent, settings: dict[str, Any]) -> list[str]:
    """Return the names of what was left out: schedules, which are code, and refused values."""
    return [theirs for theirs, ours in _names(agent).items() if ours not in settings]
