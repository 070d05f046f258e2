"""Small runs of BC and IQL. Under torchrun, trains each variant whole and in two halves."""

import sys
from pathlib import Path

import lightning
import torch

from rl_lightning import BC, IQL, record
from tests import toys
from tests.algorithms.running import fit, merged, toy

MIXED = toy(toys.Everything, 1, actions="mixed")
MEMORY = {"memory": "lstm", "memory_size": 8}
VARIANTS = {
    "bc": (BC, {"optimizer": {"lr": {"start": 1e-2}}, "entropy_weight": {"start": 0.1}}),
    "bc-memory-env": (BC, {"env": MIXED, "network": MEMORY}),
    "iql": (IQL, {}),
    "iql-privileged-env": (
        IQL,
        {
            "env": MIXED,
            "network": {"observation_keys": ["image"], "critic_observation_keys": ["position"]},
        },
    ),
}


def record_mixed(path):
    """Random legal actions, with Dict observations and actions, an image and masks."""
    return record(lambda _: None, MIXED, episodes=20, epsilon=1.0, output=path).source


def small(algorithm, source, seed=0, **changes):
    """Four epochs of 8 updates."""
    settings = {
        "data": {"source": source, "batch_size": 8, "sequence_length": 4},
        "total_steps": 32,
        "network": {"hidden_sizes": [16], "image_features": 8},
        "runtime": {"epoch_steps": 8},
    }
    if "env" in changes:
        settings["evaluation"] = {"every": 16, "episodes": 2}
    lightning.seed_everything(seed, verbose=False)
    return algorithm(**merged(settings, changes))


def variant(name, source, seed=0):
    algorithm, settings = VARIANTS[name]
    return small(algorithm, source, seed, **settings)


if __name__ == "__main__":
    folder, results, ddp = Path(sys.argv[1]), {}, {"strategy": "ddp", "devices": 2}
    source = folder / "mixed.npz"
    for name in VARIANTS:
        whole, resumed = variant(name, source), variant(name, source, seed=99)
        watch = fit(whole, keep_batches=True, **ddp)
        fit(variant(name, source), max_epochs=2, save_to=folder / f"{name}.ckpt", **ddp)
        fit(resumed, ckpt_path=folder / f"{name}.ckpt", **ddp)
        results[name] = {
            "whole": whole.state_dict(),
            "resumed": resumed.state_dict(),
            "steps": watch.steps,
            "seen": watch.batches[-1].actions,
        }
    torch.save(results, folder / f"rank{torch.distributed.get_rank()}.pt")
