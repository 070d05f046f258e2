"""Small runs of every algorithm under a plain Trainer."""

import lightning
import torch

from rl_lightning import A2C, DQN, PPO, PQN, QRDQN, SAC, TD3, TQC
from tests import toys

ALGORITHMS = [PPO, A2C, DQN, SAC, TD3, QRDQN, PQN, TQC]
QUIET = {
    "accelerator": "cpu",
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


def merged(base, changes):
    return base | {
        key: base[key] | value
        if isinstance(base.get(key), dict) and isinstance(value, dict)
        else value
        for key, value in changes.items()
    }


def is_continuous(algorithm):
    return algorithm in (SAC, TD3, TQC)


def action_space(algorithm):
    return toys.LINE if is_continuous(algorithm) else toys.TWO


def toy(factory, num_envs=2, **kwargs):
    return {"id": None, "factory": factory, "kwargs": kwargs, "num_envs": num_envs}


def textbook(algorithm):
    """Settings with a constant rate, one-step targets and nothing rescaled, for known answers."""
    rates = {PPO: 3e-4, A2C: 7e-4, PQN: 5e-4}
    rate = next((lr for cls, lr in rates.items() if issubclass(algorithm, cls)), 1e-3)
    settings = {"network": {"unit_free": False}, "optimizer": {"lr": rate}}
    if issubclass(algorithm, PPO):
        return settings | {"rollout": {"normalize_returns": False}}
    if issubclass(algorithm, A2C):
        rollout = {"gae_lambda": 1.0, "normalize_advantages": False, "scale_rewards": False}
        return settings | {"rollout": rollout}
    if issubclass(algorithm, PQN):
        return settings | {"gamma": 0.99, "rollout": {"gae_lambda": 0.65}}
    if issubclass(algorithm, DQN):
        return settings | {"target_every": 500, "replay": {"n_steps": 1}}
    return settings | {"tau": 0.005} if issubclass(algorithm, SAC | TD3) else {}


def small(algorithm, seed=0, **changes):
    """Four epochs of 32 steps."""
    settings = {
        "env": {"id": "Pendulum-v1" if is_continuous(algorithm) else "CartPole-v1", "num_envs": 2},
        "total_steps": 128,
        "network": {"hidden_sizes": [16], "normalize_observations": True, "image_features": 8},
        "evaluation": {"every": None},
        "runtime": {"epoch_steps": 32},
    }
    if algorithm in (PPO, PQN):
        settings["rollout"] = {"steps": 8, "epochs": 2, "minibatch_size": 8, "sequence_length": 4}
    elif algorithm is A2C:
        settings["rollout"] = {"steps": 8, "sequence_length": 4}
    else:
        replay = {"capacity": 80, "batch_size": 8, "warmup_steps": 16, "steps": 4, "updates": 3}
        settings["replay"] = replay
    lightning.seed_everything(seed, verbose=False)
    return algorithm(**merged(merged(textbook(algorithm), settings), changes))


class Watch(lightning.Callback):
    """Keeps each report with its step. It leaves the choice of updater as it is."""

    def __init__(self):
        self.reports, self.steps = [], []

    def on_report(self, trainer, algorithm, metrics):
        self.reports.append(metrics)
        self.steps.append(algorithm.env_steps)

    def curve(self, name):
        return [report[name] for report in self.reports if name in report]


class WatchBatches(Watch):
    """Keeps each batch too, so Lightning makes each update."""

    def __init__(self):
        super().__init__()
        self.batches = []

    def on_train_batch_start(self, trainer, algorithm, batch, index):
        self.batches.append(batch)


def fit(model, *callbacks, ckpt_path=None, save_to=None, keep_batches=False, **options):
    watch = WatchBatches() if keep_batches else Watch()
    trainer = lightning.Trainer(callbacks=[watch, *callbacks], **QUIET | options)
    trainer.fit(model, ckpt_path=ckpt_path)
    if save_to is not None:
        trainer.save_checkpoint(save_to)
    return watch


def trained(algorithm, **changes):
    model = small(algorithm, **changes)
    fit(model)
    return model


def assert_same_weights(one, other):
    torch.testing.assert_close(one.state_dict(), other.state_dict(), rtol=0, atol=0)


def policies_differ(one, other):
    pairs = zip(one.policy.parameters(), other.policy.parameters(), strict=True)
    return not all(torch.allclose(ours, theirs, rtol=0, atol=1e-6) for ours, theirs in pairs)


PRIORITIZED = {"prioritized": True, "n_steps": 3}
PRIVILEGED = {
    "observation_keys": ["image"],
    "critic_observation_keys": ["position", "secret"],
    "critic_hidden_sizes": [8, 8],
    "layer_norm": True,
}
GRU = {"memory": "gru", "memory_size": 8}
SEQUENCES = {"sequence_length": 4, "burn_in": 2}
BITS = {"id": "examples.bit_flipping:BitFlipping-v0", "kwargs": {"bits": 3}}
DECAY = {"lr": {"start": 1e-2, "end": 1e-4}}
EFFICIENT = {"layer_norm": True, "batch_norm": True, "weight_norm": True, "atoms": 11}
SMOOTH = toy(toys.Actuator) | {"max_action_change": [0.1, 0.5]}
JOBS = {"id": "examples.scheduling:Scheduling-v0", "kwargs": {"jobs": 5, "fewest": 2}}
POINTER = {"choose_from": "observation", "entity_size": 8, "entity_layers": 1}
ATTENTION = {"memory": "attention", "memory_size": 8, "memory_window": 3}
# Its observation is constant, which a normaliser would turn into zeros.
LIMITED = {
    "env": toy(toys.Effort),
    "limits": {"cost": 0.5},
    "network": {"normalize_observations": False},
}
MIRRORED = {"symmetry": "tests.toys.mirror_everything"}
CAMERA = {"augment": "shift", "shared": True, "observation_keys": ["image", "position"]}
RESIDUAL = {"residual": True, "hidden_sizes": [8, 16], "critic_hidden_sizes": None}
CONTROLLED = {"env": {"id": "Pendulum-v1"}, "controller": {"player": "tests.toys.Integrator"}}
TIMED = toy(toys.Jobs) | {"duration": "seconds"}
# Between them, these use every option that has state.
VARIANTS = {
    "ppo": (PPO, {"optimizer": DECAY}),
    "ppo-box-python-env": (
        PPO,
        {"env": {"id": "Pendulum-v1", "compiled": False}, "rollout": {"scale_rewards": True}},
    ),
    "ppo-privileged-critic-gru": (PPO, {"env": toy(toys.Everything), "network": PRIVILEGED | GRU}),
    "ppo-window-kl": (
        PPO,
        {
            "rollout": {"window": 40, "normalize_returns": True, "epochs": 3},
            "optimizer": DECAY,
            "kl": {"weight": 0.5, "target": 1e-4, "stop_at": 1e-3},
        },
    ),
    "ppo-lstm-mixed-streams": (
        PPO,
        {
            "env": toy(toys.Everything, actions="mixed"),
            "network": {"memory": "lstm", "memory_size": 8},
            "streams": {"task": {}, "cost": {"source": "info"}, "new": {"source": "curiosity"}},
        },
    ),
    "a2c": (A2C, {"optimizer": {"name": "RMSprop", "critic_lr": 1e-2, "critic_clip": 0.5}}),
    "a2c-gru-masks": (
        A2C,
        {"env": {"id": "Taxi-v4"}, "network": {"memory": "gru", "memory_size": 8, "shared": True}},
    ),
    "dqn": (DQN, {"target_every": 10, "tau": 0.5}),
    "dqn-dueling-prioritized-masks": (
        DQN,
        {"env": toy(toys.Everything), "network": {"head": "dueling"}, "replay": PRIORITIZED},
    ),
    "sac-privileged-critic": (
        SAC,
        {"env": toy(toys.Everything, actions="box"), "network": PRIVILEGED},
    ),
    "dqn-hindsight": (DQN, {"env": BITS, "replay": PRIORITIZED | {"hindsight": 0.8}}),
    "qrdqn-dueling-lstm-masks": (
        QRDQN,
        {
            "env": toy(toys.Everything),
            "network": {"head": "dueling", "quantiles": 5, "memory": "lstm", "memory_size": 8},
            "replay": PRIORITIZED | SEQUENCES,
        },
    ),
    "pqn-gru-masks": (PQN, {"env": {"id": "Taxi-v4"}, "network": GRU}),
    "tqc-gru-pink-noise": (
        TQC,
        {"network": GRU | {"quantiles": 5}, "replay": SEQUENCES | {"noise_steps": 20}},
    ),
    "td3-three-critics": (TD3, {"network": {"critics": 3, "layer_norm": "critic"}}),
    "sac-efficient-mixed-masks": (
        SAC,
        {"env": toy(toys.Everything, actions="mixed"), "network": EFFICIENT, "actor_every": 2},
    ),
    "ppo-entities-attention": (PPO, {"env": JOBS, "network": POINTER | ATTENTION}),
    "dqn-entities-attention": (
        DQN,
        {"env": JOBS, "network": POINTER | ATTENTION, "replay": SEQUENCES},
    ),
    "sac-limits": (SAC, LIMITED | {"replay": PRIORITIZED}),
    "ppo-limits": (PPO, LIMITED),
    "sac-smooth-gru": (SAC, {"env": SMOOTH, "network": GRU, "replay": SEQUENCES}),
    "ppo-mirrored-privileged-gru": (
        PPO,
        MIRRORED
        | {
            "env": toy(toys.Everything, actions="box"),
            "network": PRIVILEGED | GRU | {"augment": "shift"},
            "kl": {"lr_target": 0.01},
        },
    ),
    "sac-mirrored-camera-residual": (
        SAC,
        MIRRORED
        | {
            "env": toy(toys.Everything, actions="box"),
            "network": CAMERA | RESIDUAL | EFFICIENT | {"critic_observation_keys": ["secret"]},
            "replay": {"noise": "held", "noise_steps": 8},
            "actor_every": 2,
        },
    ),
    "sac-controller-smooth": (
        SAC,
        CONTROLLED | {"env": {"kwargs": {"max_episode_steps": 21}, "max_action_change": 0.5}},
    ),
    "dqn-durations": (DQN, {"env": TIMED, "replay": PRIORITIZED, "network": LIMITED["network"]}),
    "sac": (SAC, {"replay": PRIORITIZED}),
    "td3": (TD3, {"env": toy(toys.Everything, actions="box"), "replay": PRIORITIZED}),
}


def variant(name, seed=0, **changes):
    algorithm, settings = VARIANTS[name]
    return small(algorithm, seed, **merged(settings, changes))
