"""Two ranks whose rollouts hold unequal numbers of valid rows. Run as a script, it is a rank."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from gymnasium.vector import SyncVectorEnv

from rl_lightning import DQN, PPO
from tests import toys
from tests.algorithms.running import fit, small, toy


def batch():
    """Half of rank 0's steps only reset, and hardly any of rank 1's."""
    length = 30 if int(os.environ["RANK"]) else 1
    return SyncVectorEnv([lambda: toys.Counter(length=length)] * 2)


@pytest.mark.slow
def test_ranks_make_equal_updates_and_count_the_same_steps(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [*torchrun, *loopback, "-m", "tests.experience.rollouts.test_uneven_ranks", tmp_path]
    subprocess.run(command, cwd=Path(__file__).parents[3], check=True, timeout=500)
    first, second = (torch.load(tmp_path / f"rank{rank}.pt") for rank in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert first["ppo"]["steps"][0] == 8 + 16


if __name__ == "__main__":
    results, evaluation = {}, {"every": 64, "episodes": 1}
    models = {
        "ppo": small(PPO, env=toy(batch), evaluation=evaluation),
        "memory": small(PPO, env=toy(batch), network={"memory": "gru", "memory_size": 4}),
        "dqn": small(DQN, env=toy(batch)),
    }
    for name, model in models.items():
        watch = fit(model, strategy="ddp", devices=2, keep_batches=True)
        seen = {"steps": watch.steps, "updates": len(watch.batches)}
        results[name] = seen | {"weights": model.state_dict()}
    torch.save(results, Path(sys.argv[1], f"rank{torch.distributed.get_rank()}.pt"))
