"""Learning from data, with the rest of the package: packaged configs, sweeps and traced updates."""

from pathlib import Path

import pytest

from examples.controllers import balance, record_datasets
from rl_lightning import PPO, load_config, load_policy, record, train
from rl_lightning.__main__ import main
from tests.algorithms import offline_runs, running
from tests.engine.graphs.test_updater import SGD, assert_parity, graphs  # noqa: F401
from tests.fitting import stored_runs

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("folder_with_store")]


def fit_briefly(name, *overrides):
    short = ["--model.total_steps=8", "--model.evaluation.every=null"]
    return train(load_config(["--config", name, *short, *overrides]), quiet=True).checkpoint


def test_each_config_trains_on_the_data_that_the_recipes_record():
    returns = record_datasets()
    assert returns["pendulum_random"] < returns["pendulum_middling"] < returns["pendulum"]
    clone = fit_briefly("recipes/cloning.yaml")
    fit_briefly("recipes/after_cloning.yaml", f"--init_from={clone}")
    for name in ("offline", "gail", "demonstrations"):
        assert load_policy(fit_briefly(f"recipes/{name}.yaml")).actions.continuous_size == 1
    for name in ("bc", "iql"):
        checkpoint = fit_briefly(f"{name}.yaml", "--model.data.source=data/cartpole.npz")
        assert checkpoint.parts[-3:] == ("cartpole", f"{name}-seed0", "last.ckpt")


def test_a_sweep_without_an_env_scores_clones_by_their_held_out_loss():
    record(balance, "CartPole-v1", episodes=1, output=Path("logs.npz"))
    settings = ["--config=bc.yaml", "--model.data.source=logs.npz", "--model.total_steps=20"]
    assert main(["sweep", *settings, "--seeds=1"]) == 0
    metrics = [run.data.metrics for run in stored_runs() if "loss/cloning" in run.data.metrics]
    (scores,) = ([x for key, x in each.items() if "minus_held_out" in key] for each in metrics)
    assert scores[0] == pytest.approx(-metrics[0]["loss/held_out"])


@pytest.mark.usefixtures("graphs")
@pytest.mark.parametrize("name", ["bc-memory-env", "iql", "gail"])
def test_a_traced_update_matches_the_eager_one(name, caplog):
    source = offline_runs.record_mixed("mixed.npz")

    def make(runtime):
        changes = {"runtime": runtime, "optimizer": SGD}
        if name == "gail":
            data = {"source": source, "cloning_weight": {"start": 1.0}}
            streams = {"imitation": {"source": "imitation"}}
            changes |= {"env": offline_runs.MIXED, "total_steps": 32}
            return running.small(PPO, data=data, streams=streams, **changes)
        algorithm, settings = offline_runs.VARIANTS[name]
        return offline_runs.small(algorithm, source, total_steps=16, **settings | changes)

    assert_parity(make, caplog, gradient_clip_val=0.5)
