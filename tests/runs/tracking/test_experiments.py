from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from mlflow.exceptions import MlflowException
from mlflow.store.entities import PagedList

from rl_lightning.analysis import compare, find_runs
from rl_lightning.core.errors import InputError, RunError
from rl_lightning.runs.tracking.experiments import (
    chosen_experiment,
    experiment_id,
    last_active_run,
    search_runs,
)
from rl_lightning.runs.tracking.store import open_store, store_errors
from rl_lightning.runs.training import train
from tests.fitting import steps, stored_runs, tiny


def experiment_of(outcome):
    client = open_store()
    return client.get_experiment(client.get_run(outcome.run_id).info.experiment_id).name


def test_the_user_chooses_the_experiment_and_compare_the_environment(
    folder_with_store, monkeypatch
):
    short = "--model.total_steps=64"
    assert experiment_of(train(tiny(short))) == "CartPole-v1"
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "team's")
    assert experiment_of(train(tiny(short, "--seed_everything=1"))) == "team's"
    assert experiment_of(train(tiny(short, "--model.env.id=Acrobot-v1"))) == "team's"
    assert experiment_of(train(tiny(short, "--seed_everything=2", "--run.experiment=a"))) == "a"

    def seeds(**filters):
        comparisons = compare(find_runs(open_store(), **filters))
        return {c.environment: [len(group.runs) for group in c.groups] for c in comparisons}

    assert seeds() == {"Acrobot-v1": [1], "CartPole-v1": [3]}
    assert seeds(envs=["CartPole-v1"]) == {"CartPole-v1": [3]}
    assert seeds(experiments=["team's"]) == {"Acrobot-v1": [1], "CartPole-v1": [1]}
    with pytest.raises(InputError, match="no experiment named 'teams'; did you mean"):
        seeds(experiments=["teams"])


def test_an_experiment_can_be_chosen_by_id(folder_with_store, monkeypatch):
    client = open_store()
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", experiment_id(client, "by id"))
    assert (chosen_experiment(client), chosen_experiment(client, "set")) == ("by id", "set")
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", "404")
    with pytest.raises(InputError, match="MLFLOW_EXPERIMENT_ID"):
        chosen_experiment(client)


def test_only_the_setting_takes_a_resumed_run_to_another_experiment(folder_with_store, monkeypatch):
    first = train(tiny("--trainer.max_epochs=1"))
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "for new runs")
    assert train(tiny("--ckpt_path=last", "--trainer.max_epochs=4")).run_id == first.run_id
    moved, again = (train(tiny("--ckpt_path=last", "--run.experiment=b")) for _ in range(2))
    assert (experiment_of(moved), again.run_id, len(stored_runs())) == ("b", moved.run_id, 2)
    assert steps(moved.run_id) == steps(first.run_id) == [64, 128, 192, 256]


@pytest.mark.parametrize("uri", ["databricks", "databricks://profile", "arn:aws:x", "azureml://x"])
def test_a_service_chooses_where_artifacts_go(monkeypatch, uri):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    client = Mock(**{"get_experiment_by_name.return_value": None})
    experiment_id(client, "/Users/me/rl")
    assert client.create_experiment.call_args.args[:2] == ("/Users/me/rl", None)


def test_a_name_that_databricks_refuses_leads_to_the_setting(monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "databricks")
    with pytest.raises(RunError, match=r"set run\.experiment"), store_errors():
        raise MlflowException("Got an invalid experiment name 'CartPole-v1'")


class LargeStore:
    """2,500 experiments with one run each, which it gives out in small pages."""

    @staticmethod
    def page(items, token, size):
        end = (token or 0) + size
        return PagedList(items[token or 0 : end], end if end < len(items) else None)

    def search_experiments(self, filter_string, page_token):
        experiments = [SimpleNamespace(experiment_id=number) for number in range(2500)]
        return self.page(experiments, page_token, 1000)

    def search_runs(self, ids, where, order_by, page_token):
        assert len(ids) <= 100
        runs = [SimpleNamespace(info=SimpleNamespace(start_time=2500 - number)) for number in ids]
        return self.page(runs, page_token, 30)


def test_searches_read_every_page():
    assert [run.info.start_time for run in search_runs(LargeStore(), "")] == [*range(1, 2501)]


def test_the_last_active_run_may_be_an_older_one_that_was_resumed():
    older = train(tiny("--trainer.max_epochs=1", "--run.experiment=older"))
    newer = train(tiny("--trainer.max_epochs=1", "--run.experiment=newer"))
    assert last_active_run(open_store()).info.run_id == newer.run_id
    train({"ckpt_path": older.checkpoint, "trainer.max_epochs": 2})
    assert last_active_run(open_store()).info.run_id == older.run_id
