import json
import signal
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import numpy as np
import pytest

from rl_lightning.__main__ import main
from rl_lightning.config.command_line import read_config
from rl_lightning.runs.tracking.store import open_store
from tests.analysis.subclass import BETA
from tests.fitting import TINY, assert_same_weights, saved_step, steps, stored_runs
from tests.sweep.payout import PAYOUT, REWARD

pytestmark = pytest.mark.usefixtures("folder_with_store")


def runs_by_name():
    runs = stored_runs()
    assert len({run.info.run_name for run in runs}) == len(runs)
    return {run.data.tags.get("sweep.run", run.info.run_name): run for run in runs}


def test_seeds_are_scored_nested_and_extended(capsys):
    name = "it's \"=<b>"
    command = ["sweep", *TINY, "--episodes=4", "--first_seed=7", "--workers=2", "--name", name]
    assert main([*command, "--seeds=1"]) == 0
    assert main([*command, "--seeds=2"]) == 0
    assert capsys.readouterr().out.count("done before") == 1
    parent, *children = stored_runs()
    assert (parent.info.run_name, parent.info.status) == (name, "FINISHED")
    assert [run.data.params["seed"] for run in children] == ["7", "8"]
    assert {run.data.tags["mlflow.parentRunId"] for run in children} == {parent.info.run_id}

    checkpoint = f"{children[0].data.tags['run_folder']}/last.ckpt"
    main(["evaluate", "--ckpt_path", checkpoint, "--episodes=4", "--seed=1000028", "--json"])
    scores = [run.data.metrics["final/mean_return"] for run in children]
    assert json.loads(capsys.readouterr().out)["mean_return"] == scores[0]
    main(["compare", name, "--json", "--no_log"])
    [group] = json.loads(capsys.readouterr().out)[0]["groups"]
    assert [run["final_return"] for run in group["runs"]] == scores

    assert main([*command, "--model.gamma=0.5"]) == 2
    assert "exists with other settings" in capsys.readouterr().err


def test_a_grid_survives_failures_and_rescores_its_best(capsys):
    grid = ["--grid", f"{REWARD}=raise,2,crash,1", "--seeds=1", "--rescore=1", "--workers=2"]
    assert main(["sweep", *PAYOUT, *grid, "--name=g"]) == 0
    output = capsys.readouterr().out
    assert "the simulator broke" in output
    assert "died with exit code 7" in output
    runs = runs_by_name()
    statuses = [runs[f"g-point{index}-seed0"].info.status for index in range(4)]
    assert statuses == ["FAILED", "FINISHED", "FAILED", "FINISHED"]
    assert runs["g-best-seed1000"].data.metrics["final/mean_return"] == 2
    assert runs["g"].data.metrics == {"sweep/best_return": 2, "sweep/fresh_return": 2}
    assert runs["g-point1-seed0"].info.run_name == "best: reward=2 (g-point1-seed0)"
    assert "reward=2" in runs["g"].data.tags["mlflow.note.content"]
    best = read_config(Path("mlruns/Payout-v0/sweep-g/best.yaml"))
    assert best["model"]["init_args"]["env"]["kwargs"] == {"reward": 2}


def test_a_search_finds_its_best_trial():
    search = ["--search", f"{REWARD}=uniform:0:1", "model.network.hidden_sizes=[4],[4,4]"]
    assert main(["sweep", *PAYOUT, *search, "--trials=2", "--rescore=1", "--name=s"]) == 0
    runs = runs_by_name()
    rewards = [float(runs[f"s-trial{n}-seed0"].data.params["env.kwargs.reward"]) for n in (0, 1)]
    assert runs["s"].data.metrics["sweep/fresh_return"] == pytest.approx(max(rewards))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--grid", "model.gama=0.9"], "did you mean gamma"),
        (["--grid", "model.gamma=0.9,1.5"], "model.gamma"),
        (["--search", "model.gama=uniform:0:1"], "did you mean gamma"),
        (["--grid", "model.gamma=uniform:0:1"], "a search takes a range"),
        (["--grid", "seed_everything=1,2"], "cannot sweep"),
        (["--search", "model.env.id=CartPole-v1,Acrobot-v1"], "use a grid"),
        (["--seed_everything=3"], "--first_seed"),
        (["--seeds=0"], "--seeds"),
        (["--grid", "model.evaluation.metric=mean_return,mean_length"], "cannot sweep"),
        (["--model.env.max_open=1", "--workers=2"], "model.env.max_open"),
        (["--trials=3"], "needs --search"),
        (["--trainer.devices=2"], "one device"),
        (["--trainer.logger=false"], "leave them on"),
        (["--search", "model.gamma=0.9", "--storage=nonsense"], "Optuna storage"),
    ],
)
def test_bad_input_trains_nothing(arguments, message, capsys):
    assert main(["sweep", *TINY, *arguments]) == 2
    assert message in capsys.readouterr().err
    assert not list(Path("mlruns").rglob("config.yaml"))


@pytest.mark.slow
@pytest.mark.parametrize(("metric", "best"), [("success_rate", 1), ("profit", -1)])
def test_a_sweep_optimises_the_evaluation_metric(metric, best, capsys):
    command = ["sweep", *PAYOUT, "--grid", f"{REWARD}=2,1", "--seeds=1", "--rescore=1", "--name=g"]
    command += [f"--model.evaluation.metric={metric}", "--model.env.info_metrics=[profit]"]
    for _ in range(2):
        assert main(command) == 0
        assert "Best:          env.kwargs.reward=1" in (output := capsys.readouterr().out)
    assert output.count("done before") == 3
    runs = runs_by_name()
    assert runs["g"].data.metrics == {f"sweep/best_{metric}": best, f"sweep/fresh_{metric}": best}
    finals = {"final/mean_return": 2, "final/success_rate": 0, "final/profit": -2}
    assert runs["g-point0-seed0"].data.metrics.items() >= finals.items()
    main(["compare", "g", "--json", "--no_log"])
    [comparison] = json.loads(capsys.readouterr().out)
    assert (comparison["metric"], comparison["groups"][0]["iqm"]) == (f"eval/{metric}", best)


@pytest.mark.slow
def test_workers_are_spread_over_the_visible_gpus(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "97,98")  # none that this machine could have
    options = [f"--{REWARD}=gpu", "--trainer.accelerator=auto", "--seeds=2", "--workers=2"]
    assert main(["sweep", *PAYOUT, *options]) == 0
    assert {run.data.metrics["final/mean_return"] for run in stored_runs()[1:]} == {97, 98}


@pytest.mark.slow
def test_a_sweep_belongs_to_the_chosen_experiment(monkeypatch, capsys):
    search = ["--search", f"{REWARD}=uniform:0:1", "--trials=1", "--rescore=0", "--name=s"]
    for experiment in ("mine", "yours", "mine"):
        monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", experiment)
        assert main(["sweep", *PAYOUT, *search]) == 0
        assert f"compare s --experiment={experiment}" in capsys.readouterr().out
    runs = [
        (x.info.experiment_id, x.data.tags.get("sweep.run", x.info.run_name)) for x in stored_runs()
    ]
    assert runs == [(number, name) for number in "12" for name in ("s", "s-trial0-seed0")]
    files = open_store().list_artifacts(stored_runs()[0].info.run_id)
    assert {file.path for file in files} == {"best.yaml", "study.db"}


@pytest.mark.slow
def test_an_argument_of_a_subclass_can_be_swept(capsys):
    grid = ["--grid", "model.beta=0.1,0.5", "--seeds=1", "--episodes=2", "--rescore=0"]
    assert main(["sweep", *TINY, BETA, *grid, "--name=g"]) == 0
    assert [run.data.params["beta"] for run in stored_runs()[1:]] == ["0.1", "0.5"]
    main(["compare", "g", "--no_log"])
    assert "Beta beta=0.5" in capsys.readouterr().out


@pytest.mark.slow
def test_sweeps_of_the_first_release_carry_on(capsys):
    """It stopped one in its second seed, and ran one trial of the other."""
    with zipfile.ZipFile(Path(__file__).parents[1] / "sweep/formats/1-sweeps.zip") as archive:
        archive.extractall()
    before = runs_by_name()
    assert before["seeds-seed1"].info.status == "KILLED"
    command = ["sweep", *TINY, "--episodes=2"]
    assert main([*command, "--model.total_steps=3200", "--seeds=3", "--name=seeds"]) == 0
    assert capsys.readouterr().out.count("done before") == 1
    search = ["--search", "model.gamma=uniform:0.9:1", "--trials=2", "--rescore=0"]
    assert main([*command, *search, "--name=search"]) == 0
    after = runs_by_name()
    assert after.keys() - before.keys() == {"seeds-seed2", "search-trial1-seed0"}
    assert steps(before["seeds-seed1"].info.run_id) == [*range(64, 3201, 64)]
    capsys.readouterr()
    main(["compare", "seeds", "--json", "--no_log"])
    assert [group["seeds"] for group in json.loads(capsys.readouterr().out)[0]["groups"]] == [3]


@pytest.mark.slow
def test_without_an_environment_the_held_out_loss_is_the_score(capsys):
    observations = np.random.default_rng(0).normal(size=(400, 2)).astype(np.float32)
    np.savez("steps.npz", observations=observations, actions=(observations[:, 0] > 0).astype(int))
    command = ["sweep", "--model=BC", "--model.data.source=steps.npz", "--model.total_steps=100"]
    command += ["--grid", "model.optimizer.lr=1e-7,1e-2", "--seeds=1", "--rescore=0", "--name=g"]
    assert main([*command, "--model.data.held_out=0"]) == 2
    assert "something to score" in capsys.readouterr().err
    assert main([*command, "--model.data.held_out=0.2"]) == 0
    assert "Best:          optimizer.lr=0.01" in capsys.readouterr().out
    loss = runs_by_name()["g-point1-seed0"].data.metrics["loss/held_out"]
    assert main(["compare"]) == 2
    assert "--metric minus_held_out_loss" in capsys.readouterr().err
    assert main(["compare", "--json", "--metric=minus_held_out_loss"]) == 0
    assert json.loads(capsys.readouterr().out)[0]["groups"][0]["iqm"] == -loss


def test_a_search_names_its_extra(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "optuna", None)
    assert main(["sweep", *TINY, "--search", "model.gamma=0.9"]) == 2
    assert '".[sweep]"' in capsys.readouterr().err


@pytest.fixture
def start(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    processes = []

    def start(*arguments, **options):
        command = [sys.executable, "-m", "rl_lightning", "sweep", *arguments]
        processes.append(subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options))
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.communicate()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stop", "code", "space"),
    [
        (signal.SIGINT, 130, "--search"),
        (signal.SIGTERM, 143, "--grid"),
        (signal.SIGKILL, -9, "--grid"),
    ],
)
def test_an_interrupted_sweep_carries_on_exactly(start, stop, code, space):
    arguments = [*TINY, "--model.total_steps=6400", space, "model.gamma=0.9", "--seeds=1"]
    arguments += ["--episodes=2", "--rescore=0", *["--trials=1"] * (space == "--search")]
    process, deadline = start(*arguments, "--name=cut"), time.monotonic() + 120
    while not (saved := list(Path("mlruns").rglob("last.ckpt"))):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    process.send_signal(stop)
    process.communicate(timeout=60)  # the pipe closes only when no process of the sweep is left
    assert process.returncode == code
    assert saved_step(saved[0]) < 6400

    assert main(["sweep", *arguments, "--name=cut"]) == 0
    assert main(["sweep", *arguments, "--name=whole"]) == 0
    _, cut, _, whole = stored_runs()
    assert steps(cut.info.run_id) == steps(whole.info.run_id)
    assert_same_weights(saved[0], Path(whole.data.tags["run_folder"], "last.ckpt"))


@pytest.mark.slow
def test_two_machines_share_a_search(start, tmp_path, monkeypatch):
    """Each has a working folder of its own. They have only the two databases in common."""
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlruns/mlflow.db")
    arguments = [*PAYOUT, "--model.env.kwargs.delay=0.002", "--model.total_steps=640"]
    arguments += ["--search", f"{REWARD}=uniform:0:1", "--trials=12", "--rescore=3", "--name=s"]
    machines = [tmp_path / "one", tmp_path / "other"]
    for machine in machines:
        machine.mkdir()
    storage = f"--storage=sqlite:///{tmp_path}/study.db"
    workers = [start(*arguments, storage, cwd=machine) for machine in machines]
    outputs = [worker.communicate(timeout=400)[0] for worker in workers]
    assert [worker.returncode for worker in workers] == [0, 0]
    assert all("\ntrial" in output for output in outputs)
    one, other = (read_config(m / "mlruns/Payout-v0/sweep-s/best.yaml") for m in machines)
    assert one == other

    runs = [run for run in stored_runs() if "env.id" in run.data.params]
    trials = [run for run in runs if run.data.tags["sweep.stage"] == "trial"]
    assert len({run.info.run_name for run in runs}) == len(runs)
    # Two machines that ask at the same moment may each take the last place.
    assert len(trials) in (12, 13)
    assert len(runs) - len(trials) in (3, 4)
    best = max(float(run.data.params["env.kwargs.reward"]) for run in trials)
    assert one["model"]["init_args"]["env"]["kwargs"]["reward"] == best


@pytest.mark.slow
def test_a_trial_below_the_median_is_pruned(capsys):
    import optuna

    Path("mlruns/Payout-v0/sweep-s").mkdir(parents=True)
    storage = "sqlite:///mlruns/Payout-v0/sweep-s/study.db"
    study = optuna.create_study(storage=storage, study_name="s", direction="maximize")
    for reward in (0.5, 0.5, 0.5, 0.5, 0.5, 0.1, 0.9):
        study.enqueue_trial({REWARD: reward})
    search = ["--search", f"{REWARD}=uniform:0:1", "--trials=7", "--rescore=0", "--name=s"]
    assert main(["sweep", *PAYOUT, "--model.total_steps=640", *search]) == 0
    worse, better = (runs_by_name()[f"s-trial{index}-seed0"] for index in (5, 6))
    assert (worse.info.status, steps(worse.info.run_id)[-1]) == ("FINISHED", 192)
    assert worse.info.run_name.startswith("pruned: ")
    assert (better.info.status, steps(better.info.run_id)[-1]) == ("FINISHED", 640)
    main(["compare", "s", "--no_log"])
    assert "Left out, pruned: reward=0.1 (s-trial5-seed0)" in capsys.readouterr().out


@pytest.mark.slow
def test_each_env_of_a_grid_has_its_own_best(capsys):
    grid = ["--grid", "model.env.id=CartPole-v1,Acrobot-v1", "model.gamma=0.9,0.99"]
    assert main(["sweep", *TINY, *grid, "--seeds=1", "--episodes=1", "--rescore=0"]) == 0
    output = capsys.readouterr().out
    winners = [line.split()[1] for line in output.splitlines() if line.startswith("Best:")]
    assert winners == ["env.id=Acrobot-v1", "env.id=CartPole-v1"]
    assert "Across environments" in output
    assert len([*Path("mlruns").rglob("best-*.yaml")]) == 2


@pytest.mark.slow
def test_scores_of_other_code_are_not_done_before(capsys):
    def sweep(reward, *options, comment=""):
        Path("prices.py").write_text(f"REWARD = {reward}{comment}")
        code = main(
            [
                "sweep",
                *TINY,
                "--model.env.id=null",
                "--model.env.factory=pay.make",
                "--seeds=1",
                "--episodes=1",
                *options,
            ]
        )
        return code, "".join(capsys.readouterr())

    Path("pay.py").write_text(
        "import prices\nfrom tests.sweep.payout import Payout\nmake = lambda: Payout(prices.REWARD)"
    )
    assert "seed0: 1" in sweep(1)[1]
    assert "done before" in sweep(1, comment="  # in euros")[1]
    assert "seed0: 700" in sweep(700)[1]
    sweep(700, "--name=named")
    assert sweep(10, "--name=named") == (
        2,
        "error: prices changed after the sweep 'named' began; choose another name\n",
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", [["--name=s"], []])
def test_a_sweep_keeps_its_settings_when_a_packaged_config_changes(name, monkeypatch, capsys):
    command = ["sweep", "--config=ppo.yaml", *TINY[1:], "--episodes=1", *name]
    assert main([*command, "--seeds=1", "--trainer.gradient_clip_val=0.77"]) == 0  # as it was then
    open_store().set_terminated(stored_runs()[0].info.run_id, "KILLED")
    monkeypatch.setattr("rl_lightning.sweep.parent_run._defaults", lambda: "others")
    assert main([*command, "--seeds=2"]) == 0
    assert capsys.readouterr().out.count("done before") == 1
    assert [x.data.params["trainer.gradient_clip_val"] for x in stored_runs()[1:]] == ["0.77"] * 2
    if name:
        assert main([*command, "--model.gamma=0.123"]) == 2
