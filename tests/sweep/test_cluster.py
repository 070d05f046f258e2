"""Sweeps on a real Ray cluster of two nodes, which is bound to 127.0.0.1 and contacts nothing."""

import contextlib
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from rl_lightning import InputError, RunError, load_policy
from rl_lightning.runs.tracking.experiments import IS_TRAINING_RUN, search_runs
from rl_lightning.runs.tracking.store import open_store
from rl_lightning.sweep.cluster import Cluster
from tests.algorithms.running import assert_same_weights

pytestmark = pytest.mark.usefixtures("folder_with_store")

# `ray start` refuses to join a cluster that is kept to the loopback address.
SECOND_NODE = """
import signal, sys
from ray._private.node import Node
from ray._private.parameter import RayParams

sizes = {"num_cpus": 1, "object_store_memory": 80_000_000}
node = Node(RayParams(gcs_address=sys.argv[1], node_ip_address="127.0.0.1", **sizes), head=False)
print("Ray runtime started")
signal.pause()
"""
OWN_ENV = """
import os, time, pathlib
from gymnasium.envs.classic_control import CartPoleEnv

class Pole(CartPoleEnv):
    def step(self, action):
        if pathlib.Path("{folder}/slowly").exists() and (node := os.environ.get("NODE")):
            pathlib.Path("{folder}", node).touch()
            time.sleep(0.01)
        return super().step(action)

    def state_dict(self):
        return {{"state": self.state, "over": self.steps_beyond_terminated}}

    def load_state_dict(self, state):
        self.state, self.steps_beyond_terminated = state["state"], state["over"]
"""
TASK = [
    "--model.env.id=null",
    "--model.env.factory=own_env.Pole",
    "--model.evaluation.baselines=[]",
]
SWEEP = [
    "sweep",
    "--config=ppo.yaml",
    *TASK,
    "--seeds=2",
    "--episodes=2",
    "--run.checkpoint_seconds=0",
]
SWEEP += ["--model.total_steps=4096", "--model.runtime.epoch_steps=512", "--model.rollout.steps=32"]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def wait_until(holds, seconds=300):
    end = time.monotonic() + seconds
    while not holds():
        assert time.monotonic() < end
        time.sleep(0.2)


@pytest.fixture
def cluster(monkeypatch):
    """Its address, and the process group of its second node."""
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_USAGE_STATS_REPORT_URL", "")  # or the head reports that they are off
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # as Ray has it; orthogonal weights round by it
    monkeypatch.setenv("RAY_AUTH_MODE", "token")
    monkeypatch.setenv("RAY_AUTH_TOKEN", secrets.token_hex())
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # on any system: loopback only
    Path("own_env.py").write_text(OWN_ENV.format(folder=Path.cwd()))
    address = f"127.0.0.1:{(port := free_port())}"
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home,
        contextlib.ExitStack() as stack,
    ):
        # Without this file the head asks the clouds' metadata servers, even with statistics off.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")

        def start(name, *words):
            with (log := Path(home, name)).open("w") as output:
                node = subprocess.Popen(
                    [sys.executable, "-u", *words],
                    env=os.environ | {"HOME": home, "NODE": name, "RAY_TMPDIR": home},
                    cwd=home,
                    stdout=output,
                    stderr=output,
                    start_new_session=True,
                )
            stack.callback(kill, node)
            wait_until(lambda: node.poll() is not None or "Ray runtime started" in log.read_text())
            assert node.poll() is None, log.read_text()
            return node

        head = "--head --block --node-ip-address=127.0.0.1 --num-cpus=1 --include-dashboard=false"
        head += f" --port={port} --object-store-memory=80000000 --disable-usage-stats"
        start("head", "-m", "ray.scripts.scripts", "start", *head.split())
        yield address, start("second", "-c", SECOND_NODE, address)


def kill(node):
    with contextlib.suppress(ProcessLookupError):
        os.killpg(node.pid, signal.SIGKILL)
    node.wait()


def command(*words):
    return subprocess.Popen(
        [sys.executable, "-m", "rl_lightning", *words],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def finished(process):
    output = process.communicate(timeout=900)[0]
    assert process.returncode == 0, output
    return output


@pytest.mark.slow
def test_a_lost_nodes_run_ends_elsewhere_as_it_would_have_here(cluster):
    address, second = cluster
    Path("slowly").touch()
    sweep = command(*SWEEP, "--name=there", f"--cluster={address}")
    try:
        wait_until(
            lambda: (
                sweep.poll() is not None or len([*Path().glob("mlruns/*/there-*/last.ckpt")]) == 2
            )
        )
        kill(second)
        Path("slowly").unlink()
        assert "its node was lost" in finished(sweep)
    finally:
        sweep.kill()
    assert Path("second").exists()
    finished(command(*SWEEP, "--name=here"))
    for seed in range(2):
        there, here = (
            load_policy(f"mlruns/Pole/{name}-seed{seed}/last.ckpt") for name in ("there", "here")
        )
        assert_same_weights(there, here)
    client = open_store()
    runs = search_runs(client, IS_TRAINING_RUN)
    assert [run.info.status for run in runs] == ["FINISHED"] * 4
    assert all(
        "last.ckpt" in [x.path for x in client.list_artifacts(run.info.run_id)] for run in runs
    )


@pytest.mark.slow
def test_auto_runs_there_and_a_run_that_fits_no_node_waits_for_one(cluster):
    address, _ = cluster
    output = finished(
        command(
            "fit",
            "--config=auto.yaml",
            *TASK,
            "--model.total_steps=30000",
            f"--run.cluster={address}",
        )
    )
    assert "Round 1: 2 configs" in output
    assert Path("mlruns/Pole/auto-seed0/best.ckpt").is_file()
    with command(*SWEEP, f"--cluster={address}", "--gpus=1") as waiting:
        try:
            said = next(line for line in waiting.stdout if "No node" in line)
        finally:
            waiting.terminate()
        waiting.communicate(timeout=120)
    assert "has 1 CPUs and 1 GPUs for a run, so this waits" in said
    assert waiting.returncode == 128 + signal.SIGTERM


def test_an_address_that_is_dead_or_malformed_is_one_line():
    with pytest.raises(RunError, match=r"^the Ray cluster at 127.0.0.1:\d+ does not answer: .*$"):
        Cluster(f"127.0.0.1:{free_port()}", 1, 0)
    with pytest.raises(InputError, match="HOST:PORT"):
        Cluster("127.0.0.1", 1, 0)
