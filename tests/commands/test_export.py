import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

from rl_lightning import load_policy
from rl_lightning.__main__ import main
from rl_lightning.config.command_line import load_config
from rl_lightning.runs.tracking.store import open_store
from rl_lightning.runs.training import train
from tests.fitting import tiny

pytestmark = pytest.mark.usefixtures("folder_with_store")

LOAD_WITH_PYFUNC = """
import json, sys
sys.modules["torch"] = sys.modules["rl_lightning"] = None
import mlflow, numpy as np
mlflow.set_tracking_uri("sqlite:///mlruns/mlflow.db")
model = mlflow.pyfunc.load_model(sys.argv[1])
observations = np.load("observations.npy")
memory = np.zeros((len(observations), 64), np.float32)
outputs = model.predict({"observation": observations, "memory": memory})
print(json.dumps([model.metadata.signature.outputs.input_names(), outputs["action"].tolist()]))
"""


def first_actions(checkpoint, observations):
    policy, actions = load_policy(checkpoint), []
    for observation in observations:
        policy.reset()
        actions.append(policy.act(observation))
    return actions


def test_names_wrappers_and_logs_a_model_that_loads_without_torch(capsys):
    wrapper = "{class_path: gymnasium.wrappers.FrameStackObservation, init_args: {stack_size: 2}}"
    settings = ["--model.env.id=Pendulum-v1", "--model.network.memory=gru"]
    outcome = train(tiny(*settings, f"--model.env.wrappers=[{wrapper}]"), quiet=True)
    assert main(["export", "--ckpt_path", str(outcome.checkpoint), "--mlflow"]) == 0
    output = capsys.readouterr().out
    assert "FrameStackObservation(stack_size=2)" in output
    assert "observation: float32 [batch, 2, 3]" in output
    metadata = onnxruntime.InferenceSession(outcome.folder / "last.onnx").get_modelmeta()
    assert "FrameStackObservation" in metadata.custom_metadata_map["wrappers"]
    [logged] = open_store().get_run(outcome.run_id).outputs.model_outputs
    [uri] = re.findall(r"models:/\S+", output)
    assert uri.endswith(logged.model_id)

    observations = np.random.default_rng(0).normal(size=(5, 2, 3)).astype(np.float32)
    np.save("observations.npy", observations)
    printed = subprocess.check_output([sys.executable, "-c", LOAD_WITH_PYFUNC, uri])
    names, actions = json.loads(printed)
    assert names == ["action", "next_memory"]
    np.testing.assert_allclose(actions, first_actions(outcome.checkpoint, observations), atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["ppo", "a2c", "dqn", "sac", "td3", "qrdqn", "pqn", "tqc"])
def test_every_algorithm(algorithm):
    config = load_config([f"--config={algorithm}.yaml", "--model.total_steps=1500"])
    checkpoint = train(config, quiet=True).checkpoint
    assert main(["export", "--ckpt_path", str(checkpoint), "--output", "out/policy.onnx"]) == 0
    session = onnxruntime.InferenceSession("out/policy.onnx")
    size = session.get_inputs()[0].shape[1]
    observations = np.random.default_rng(0).normal(size=(50, size)).astype(np.float32)
    [actions] = session.run(None, {"observation": observations})
    np.testing.assert_allclose(actions, first_actions(checkpoint, observations), rtol=0, atol=1e-4)


@pytest.mark.slow
def test_a_shared_policy_takes_an_identity_and_not_the_critics_state(capsys):
    env = "{id: null, factory: tests.envs.multi_agent.toy_games.Shifts, agents: {identity: true}}"
    config = tiny(f"--model.env={env}", "--model.network.critic_observation_keys=[state]")
    outcome = train(config, quiet=True)
    assert main(["export", "--ckpt_path", str(outcome.checkpoint)]) == 0
    assert "observation.agent_id is 0 for early, 1 for late" in capsys.readouterr().out
    inputs = onnxruntime.InferenceSession(outcome.folder / "last.onnx").get_inputs()
    assert [each.name for each in inputs] == ["observation", "observation.agent_id", "action_mask"]
    assert main(["evaluate", "--ckpt_path", str(outcome.checkpoint), "--video", "game.gif"]) == 0
    assert Path("game.gif").stat().st_size


def test_bad_input(monkeypatch, capsys):
    checkpoint = str(train(tiny(), quiet=True).checkpoint)
    assert main(["export", "--ckpt_path", "absent.ckpt"]) == 2
    assert main(["export", "--ckpt_path", checkpoint, "--output", checkpoint]) == 2
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    assert main(["export", "--ckpt_path", checkpoint]) == 2
    missing, overwriting, extra = capsys.readouterr().err.splitlines()
    assert "absent.ckpt is missing" in missing
    assert "--output" in overwriting
    assert '".[export]"' in extra
    assert not list(Path().rglob("*.onnx"))


def test_export_and_record_take_the_checkpoint_without_its_flag():
    checkpoint = str(train(tiny(), quiet=True).checkpoint)
    assert main(["export", checkpoint, "--output", "policy.onnx"]) == 0
    assert main(["record", checkpoint, "--episodes", "1", "--output", "played.npz"]) == 0
    assert Path("policy.onnx").stat().st_size > 0
    assert len(np.load("played.npz")["actions"]) > 0
