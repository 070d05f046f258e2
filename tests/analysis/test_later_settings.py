"""Runs of each release, and runs of a subclass, among today's."""

import zipfile
from pathlib import Path

import pytest

from rl_lightning import load_config
from rl_lightning.analysis import compare, find_runs
from rl_lightning.checkpoints.format import FORMAT_VERSION
from rl_lightning.config.command_line import read_config
from rl_lightning.runs.tracking.store import open_store
from rl_lightning.runs.training import train
from tests.analysis.runs import make_run
from tests.analysis.subclass import BETA
from tests.fitting import steps, stored_runs, tiny

TESTS = Path(__file__).parents[1]


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def released_store(request, empty_folder):
    """Three runs of `tiny` with the seeds 0 to 2, the last stopped by max_epochs: 2."""
    with zipfile.ZipFile(TESTS / f"checkpoints/formats/{request.param}-mlruns.zip") as archive:
        archive.extractall()
    return request.param


def seeds_by_label(runs=None):
    [comparison] = compare(runs or find_runs(open_store()))
    return {group.label: sorted(run.seed for run in group.runs) for group in comparison.groups}


def test_a_released_store_opens_whole(released_store):
    client = open_store()
    runs = stored_runs()
    assert [steps(run.info.run_id)[-1] for run in runs] == [256, 256, 128]
    for run in runs:
        files = {file.path for file in client.list_artifacts(run.info.run_id)}
        assert files >= {"config.yaml", "last.ckpt", "best.ckpt", "metrics.jsonl"}
    location = client.get_experiment_by_name("CartPole-v1").artifact_location
    assert location == Path("mlruns/CartPole-v1").resolve().as_uri()
    assert len(find_runs(client, envs=["CartPole-v1"])) == 3


def test_released_runs_resume_in_place_and_pool_with_new_ones(released_store):
    as_released = ["--model.network.unit_free=false"] * (released_store < 3)
    *_, stopped = ids = [run.info.run_id for run in stored_runs()]
    # A released run's own config holds the defaults of its time.
    released = open_store().download_artifacts(ids[0], "config.yaml", ".")
    train(load_config([f"--config={released}", "--seed_everything=3", *as_released]))
    assert seeds_by_label() == {"PPO": ["0", "1", "3"], "PPO trainer.max_epochs=2": ["2"]}
    resumed = [train(tiny("--ckpt_path=last", f"--seed_everything={seed}")) for seed in (0, 2)]
    assert [outcome.run_id for outcome in resumed] == [ids[0], stopped]
    assert (len(stored_runs()), steps(stopped)) == (4, [64, 128, 192, 256])
    assert seeds_by_label() == {"PPO": ["0", "1", "2", "3"]}


def test_a_later_setting_pools_only_at_its_default():
    old = make_run(1, 0)
    same = make_run(1, 1, tags={"non_default": ""}, norm=False)
    other = make_run(1, 2, tags={"non_default": "norm"}, norm=True)
    assert seeds_by_label([old, same, other]) == {
        "PPO norm=False": ["0", "1"],
        "PPO norm=True": ["2"],
    }


def test_the_kwargs_of_one_run_are_not_defaults_for_another(folder_with_store):
    for seed, kwarg in enumerate(["sutton_barto_reward=true", "max_episode_steps=20"]):
        train(tiny(f"--seed_everything={seed}", f"--model.env.kwargs.{kwarg}"))
    assert sorted(seeds_by_label().values()) == [["0"], ["1"]]


def test_an_argument_of_a_subclass_is_a_setting(folder_with_store):
    outcomes = [train(tiny(BETA, *beta)) for beta in ([], ["--model.beta=0.5"])]
    configs = [read_config(outcome.folder / "config.yaml") for outcome in outcomes]
    assert [config["model"]["init_args"]["beta"] for config in configs] == [0.1, 0.5]
    assert [run.data.params["beta"] for run in stored_runs()] == ["0.1", "0.5"]
    assert seeds_by_label().keys() == {"Beta beta=0.1", "Beta beta=0.5"}
