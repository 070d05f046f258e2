import os
from pathlib import Path

import pytest

from rl_lightning.config.command_line import load_config
from tests.faults.processes import fit


def measure(total_steps):
    """Peak memory, the checkpoint's size, and how much the store grew."""
    store = Path("mlruns/mlflow.db")
    before = store.stat().st_size
    name = f"steps-{total_steps}"
    with fit(
        "--config=ppo.yaml", f"--model.total_steps={total_steps}", f"--run.name={name}"
    ) as job:
        _, status, usage = os.wait4(job.process.pid, 0)
        assert status == 0, job.errors
    checkpoint = Path("mlruns/CartPole-v1", name, "last.ckpt")
    sizes = usage.ru_maxrss, checkpoint.stat().st_size, store.stat().st_size - before
    print(total_steps, sizes)
    return sizes


@pytest.mark.slow
def test_a_run_ten_times_as_long_needs_no_more_memory(folder_with_store):
    default = load_config(["--config=ppo.yaml"])["model"]["init_args"]["total_steps"]
    measure(default // 10)  # compiling kernels takes memory of its own
    memory, checkpoint, store = measure(default)
    long_memory, long_checkpoint, long_store = measure(10 * default)
    assert long_memory < 1.05 * memory
    assert long_checkpoint < 1.05 * checkpoint
    assert long_store < 15 * store
