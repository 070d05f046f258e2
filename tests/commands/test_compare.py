import csv
import json
from pathlib import Path

import pytest
from mlflow.entities import Metric, Param

from rl_lightning.__main__ import main
from rl_lightning.analysis import find_runs
from rl_lightning.runs.tracking.experiments import experiment_id
from rl_lightning.runs.tracking.store import open_store
from tests.fitting import stored_runs

AWKWARD = "=1+1 it's \"<b>|`%"


def add_run(name, seed, final, env="Task-v0", tags=None, **params):
    client = open_store()
    run_id = client.create_run(experiment_id(client, env), tags=tags, run_name=name).info.run_id
    settings = {"algorithm": "PPO", "env.id": env, "seed": seed, "total_steps": 200} | params
    history = [(100, 0), (200, -99), (200, final)]  # step 200 was logged again after a crash
    metrics = [Metric("eval/mean_return", v, time, step) for time, (step, v) in enumerate(history)]
    metrics += [Metric("time/elapsed", step / 10, 0, step) for step in (100, 200)]
    client.log_batch(run_id, metrics, [Param(key, str(value)) for key, value in settings.items()])
    client.set_terminated(run_id)
    return run_id


def groups(capsys, *arguments):
    assert main(["compare", "--json", "--no_log", *arguments]) == 0
    return [group for each in json.loads(capsys.readouterr().out) for group in each["groups"]]


def test_selects_and_groups_runs(folder_with_store, capsys):
    first = add_run(AWKWARD, 0, 10)
    add_run("resumed", 1, 30, total_steps=100, tags={"changed.total_steps": "200"})
    add_run("elsewhere", 0, 5, env="Other-v0")
    assert [(group["seeds"], group["iqm"]) for group in groups(capsys)] == [(1, 5), (2, 20)]
    assert [group["iqm"] for group in groups(capsys, "--env", "Task-v0")] == [20]
    assert [group["iqm"] for group in groups(capsys, AWKWARD)] == [10]
    assert [group["iqm"] for group in groups(capsys, first, "resumed")] == [20]
    assert main(["compare", "resumd"]) == 2
    assert "did you mean 'resumed'" in capsys.readouterr().err


def test_writes_files_and_logs_curves(folder_with_store, capsys):
    add_run(AWKWARD, 0, 10)
    outputs = [f"--output=out/result.{kind}" for kind in ("md", "csv", "json")]
    assert main(["compare", "--threshold=-1", *outputs]) == 0
    assert "Too few seeds" in capsys.readouterr().out
    [row] = csv.DictReader(Path("out/result.csv").read_text().splitlines())
    assert (row["runs"], row["steps_to_threshold"]) == (f"'{AWKWARD}", "100.0")
    assert "&lt;b&gt;\\|" in Path("out/result.md").read_text()
    assert json.loads(Path("out/result.json").read_text())[0]["groups"][0]["seconds"] == 20
    logged = open_store().list_artifacts(stored_runs()[-1].info.run_id)
    assert {"curves.png", "report.md", "report.csv"} <= {file.path for file in logged}
    assert len(groups(capsys)) == 1  # a comparison is no training run
    training, comparison = (run.info.experiment_id for run in stored_runs())
    assert open_store().get_experiment(comparison).name == "Task-v0 comparisons"
    assert len(open_store().search_runs([training])) == 1


def test_ranks_by_a_metric_of_the_environment(folder_with_store, capsys):
    for gamma, (final, profit) in enumerate([(10, 1.0), (5, 3.0)]):
        open_store().log_metric(
            add_run("a", 0, final, gamma=gamma), "eval/profit", profit, step=200
        )
    assert [group["iqm"] for group in groups(capsys)] == [10, 5]
    assert [group["iqm"] for group in groups(capsys, "--metric=eval/profit")] == [3, 1]
    assert main(["compare", "--metric=proft"]) == 2
    assert "did you mean profit" in capsys.readouterr().err


def test_the_store_filters_the_runs(folder_with_store, monkeypatch):
    add_run(AWKWARD, 0, 10)
    add_run("elsewhere", 0, 5, env="Other-v0")
    client, sent = open_store(), set()
    client.create_run("0", run_name="someone else's work")
    search = client.search_runs

    def spy(*arguments, **options):
        sent.update(run.info.run_name for run in search(*arguments, **options))
        return search(*arguments, **options)

    monkeypatch.setattr(client, "search_runs", spy)
    assert len(find_runs(client, [AWKWARD]) + find_runs(client, envs=["Task-v0"])) == 2
    assert sent == {AWKWARD}
    find_runs(client)
    assert sent == {AWKWARD, "elsewhere"}


@pytest.mark.parametrize("folder", ["empty_folder", "folder_with_store"])
def test_an_empty_store(folder, request, capsys):
    request.getfixturevalue(folder)
    before = set(Path().rglob("*"))
    assert main(["compare"]) == 2
    assert "start one with fit" in capsys.readouterr().err
    assert set(Path().rglob("*")) == before


def test_an_unknown_format(empty_folder, capsys):
    assert main(["compare", "--output", "result.xlsx"]) == 2
    assert ".md, .csv, .json" in capsys.readouterr().err


def test_baselines_are_in_the_table_and_the_place_in_mlflow_is_told(folder_with_store, capsys):
    for seed, score in enumerate([4, 6]):
        run_id = add_run(f"run-{seed}", seed, 10)
        open_store().log_metric(run_id, "verdict/baseline/random/mean_return", score, step=200)
    assert main(["compare"]) == 0
    output = capsys.readouterr().out
    [row] = (line for line in output.splitlines() if "random" in line)
    assert " 5" in row
    assert "Task-v0 comparisons" in output
