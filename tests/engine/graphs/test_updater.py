"""A traced update is held to the eager. One quick test builds its graph, and the rest do not."""

import logging
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import lightning
import pytest
import torch

from rl_lightning import A2C, DQN, PPO, SAC, TD3, TQC
from rl_lightning.core.errors import InputError
from rl_lightning.engine import selection
from rl_lightning.engine.graphs import build_cache
from rl_lightning.engine.graphs.updater import TracedUpdater
from tests.algorithms.running import QUIET, VARIANTS, assert_same_weights, fit, small, variant
from tests.networks.own_parts import OWN, with_own

ON, OFF = {"compile": True}, {"compile": False}
SGD = {"name": "SGD", "lr": 1e-2}
QUICK = ["ppo", "dqn", "sac"]


@pytest.fixture
def graphs(monkeypatch):
    """The code of each graph that was traced."""
    codes = []

    def interpret(self, traced, batch, name=None):
        codes.append(traced.graph.code)
        return lambda inputs: traced.graph(*inputs)

    monkeypatch.setattr(TracedUpdater, "runnable", interpret)
    monkeypatch.setattr(selection, "why_cannot_build", lambda: None)
    return codes


def assert_parity(make, caplog, **options):
    expected = fit(eager := make(runtime=OFF), **options)
    watch = fit(traced := make(runtime=ON), **options)
    assert isinstance(traced.updater, TracedUpdater)
    assert "eagerly" not in caplog.text
    assert traced.trainer.global_step == eager.trainer.global_step
    torch.testing.assert_close(traced.state_dict(), eager.state_dict(), rtol=1e-3, atol=2e-5)
    for ours, theirs in zip(watch.reports, expected.reports, strict=True):
        times = {key: ours[key] for key in ours if key.startswith("time/")}
        assert ours == pytest.approx(theirs | times, rel=1e-3, abs=1e-4)


def with_sgd(name):
    """Adam would blow a rounding error in a gradient near zero up to a whole step."""
    return lambda **changes: variant(name, optimizer=SGD, total_steps=64, **changes)


def slow_unless_quick(names, quick=QUICK):
    return [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in names]


@pytest.mark.parametrize("name", slow_unless_quick(VARIANTS))
def test_a_traced_update_matches_the_eager_one(name, graphs, caplog):
    assert_parity(with_sgd(name), caplog, gradient_clip_val=0.5)
    assert graphs


@pytest.mark.parametrize("name", slow_unless_quick(VARIANTS, ["dqn"]))
def test_a_built_update_matches_the_eager_one(name, graph_cache, caplog):
    assert_parity(with_sgd(name), caplog, gradient_clip_val=0.5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "optimizer",
    [
        {"name": "Adam", "kwargs": {"eps": 1e-4, "weight_decay": 0.1, "betas": [0.8, 0.9]}},
        {"name": "AdamW", "kwargs": {"eps": 1e-4, "amsgrad": True}, "critic_lr": {"start": 0.01}},
        {"name": "RMSprop", "kwargs": {"eps": 1e-3, "centered": True, "momentum": 0.5}},
        {"name": "SGD", "kwargs": {"momentum": 0.9, "nesterov": True}, "actor_clip": 0.01},
    ],
    ids=lambda optimizer: optimizer["name"],
)
@pytest.mark.parametrize(("algorithm", "clip"), [(A2C, "norm"), (TD3, "value")])
def test_each_optimizer_steps_as_torchs_does(algorithm, clip, optimizer, graphs, caplog):
    def make(**changes):
        return small(algorithm, optimizer=optimizer, **changes)

    assert_parity(make, caplog, gradient_clip_val=0.05, gradient_clip_algorithm=clip)


def test_ppo_is_traced_once_and_logs_what_it_does_eagerly(graphs, caplog):
    rollout = {"steps": 8, "epochs": 2, "minibatch_size": 4}
    assert_parity(lambda **changes: small(PPO, rollout=rollout, optimizer=SGD, **changes), caplog)
    assert len(graphs) == 1


def test_adam_matches_and_a_resume_is_exact_with_or_without_batch_callbacks(
    graphs, caplog, tmp_path
):
    def make(runtime=ON, **changes):
        return small(DQN, runtime=runtime, optimizer={"kwargs": {"eps": 1e-4}}, **changes)

    assert_parity(make, caplog)
    lightning.Trainer(**QUIET).fit(whole := make())
    assert whole.trainer.num_training_batches == 1
    fit(make(), max_epochs=2, save_to=tmp_path / "half.ckpt", keep_batches=True)
    fit(resumed := make({"compile": "auto"}, seed=1), ckpt_path=tmp_path / "half.ckpt")
    assert isinstance(resumed.updater, TracedUpdater)
    assert_same_weights(resumed, whole)


@pytest.mark.parametrize(
    ("algorithm", "key"),
    [
        (A2C, "value_weight"),
        *(
            pytest.param(*each, marks=pytest.mark.slow)
            for each in [(SAC, "tau"), (TD3, "target_noise"), (PPO, "clip_range")]
        ),
    ],
)
def test_rates_and_weights_do_not_change_the_graph(algorithm, key, graphs):
    counts = []
    for value in (0.25, 0.125):
        settings = {key: value, "gamma": value, "optimizer": {"lr": value / 100}}
        fit(small(algorithm, runtime=ON, total_steps=32, **settings), gradient_clip_val=value)
        counts.append(len(set(graphs)))
    assert counts[0] == counts[1] > 0


class Change(lightning.Callback):
    def __init__(self, change):
        self.change = change

    def on_train_epoch_start(self, trainer, model):
        if trainer.current_epoch == 1:
            self.change(model)


CHANGES = {
    "float": (A2C, lambda model: setattr(model, "value_weight", 3.0)),
    "hook": (
        A2C,
        lambda model: model.critic.body.output.register_forward_hook(lambda *call: -call[2]),
    ),
    "frozen": (A2C, lambda model: model.critic.requires_grad_(False)),
    "term": (A2C, lambda model: model.schedules.update(entropy_weight=5.0)),
    "flag": (DQN, lambda model: setattr(model, "uses_double", False)),
    "count": (TQC, lambda model: setattr(model, "dropped_quantiles", 20)),
}


@pytest.mark.parametrize("name", CHANGES)
def test_what_a_callback_changes_is_honoured(name, graphs):
    algorithm, change = CHANGES[name]
    settings = {"optimizer": SGD | {"lr": 0.1}, "total_steps": 64}
    eager, traced = (small(algorithm, runtime=each, **settings) for each in (OFF, ON))
    for model in (eager, traced):
        torch.manual_seed(0)
        fit(model, Change(change))
    torch.testing.assert_close(traced.state_dict(), eager.state_dict(), rtol=1e-3, atol=2e-5)


def test_a_subclass_may_count_its_updates_without_being_traced_again(graphs):
    class Counting(A2C):
        updates = 0

        def after_update(self, batch):
            self.updates += 1

    fit(model := Counting(**small(A2C, runtime=ON).init_args))
    assert (model.updates, len(graphs)) == (8, 1)


@pytest.mark.parametrize("part", slow_unless_quick(OWN, ["head"]))
def test_a_part_of_the_users_is_traced_with_the_loss(part, graphs, caplog):
    assert_parity(
        lambda **changes: with_own(part, optimizer=SGD, total_steps=64, **changes), caplog
    )


def test_a_loss_that_reads_a_value_runs_eagerly_and_says_so(graphs, caplog):
    class Reading(A2C):
        def loss(self, batch):
            loss, metrics = super().loss(batch)
            return loss * (2 if loss > 0 else 1), metrics

    models = []
    for runtime in (OFF, ON):
        arguments = small(A2C, runtime=runtime).init_args
        fit(model := Reading(**arguments))
        models.append(model)
    assert caplog.text.count("cannot be made one graph") == 1
    assert_same_weights(*models)


class Own(A2C):
    pass


@pytest.mark.parametrize(
    ("cls", "steps", "variables", "options", "said"),
    [
        (A2C, 10**7, {}, {}, "compiled updates (the budget repays the build)"),
        (A2C, 128, {}, {}, "eager updates (8 would not repay a build)"),
        (Own, 10**7, {}, {}, "eager updates (runtime.compile: true would trace this subclass)"),
        (A2C, 10**7, {"CXX": "no-such"}, {}, "eager updates (there is no C++ compiler, no-such)"),
        (A2C, 10**7, {"RL_LIGHTNING_CACHE_DIR": os.devnull}, {}, "cache folder is not writable"),
        (A2C, 10**7, {}, {"accumulate_grad_batches": 2}, "eager updates (gradient accumulation"),
    ],
)
def test_a_run_says_which_path_it_took(
    cls, steps, variables, options, said, monkeypatch, caplog, tmp_path
):
    for name, value in (
        {"CXX": sys.executable, "RL_LIGHTNING_CACHE_DIR": str(tmp_path)} | variables
    ).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(TracedUpdater, "_prepare", lambda *arguments: None)
    with caplog.at_level(logging.INFO, "rl_lightning"):
        fit(cls(**small(A2C, total_steps=steps).init_args), max_epochs=1, **options)
    assert said in caplog.text


def test_a_run_that_began_eagerly_stays_so_with_a_larger_budget(tmp_path):
    fit(small(A2C), save_to=tmp_path / "short.ckpt")
    fit(longer := small(A2C, total_steps=10**7), ckpt_path=tmp_path / "short.ckpt", max_epochs=5)
    assert longer.update_path.description == "eager updates (the run began with them)"


PROGRAM = """
from tests.algorithms.running import *
fit(model := small(DQN, runtime={"compile": True}), save_to=__import__("sys").argv[1])
"""


@pytest.mark.slow
def test_the_cache_survives_a_kill_concurrent_runs_and_damage(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("RL_LIGHTNING_CACHE_DIR", str(cache := tmp_path / "cache"))

    def start(name):
        return subprocess.Popen([sys.executable, "-c", PROGRAM, tmp_path / name])

    killed = start("killed.ckpt")
    while not list(cache.glob("building-*/*")):
        with pytest.raises(subprocess.TimeoutExpired):
            killed.wait(0.2)
    killed.kill()
    assert [run.wait() for run in [start("one.ckpt"), start("two.ckpt")]] == [0, 0]
    (package,) = cache.glob("*.pt2")
    package.write_bytes(package.read_bytes()[:1000])
    fit(model := small(DQN, runtime=ON))
    assert "eagerly" not in caplog.text
    for name in ("one.ckpt", "two.ckpt"):
        saved = torch.load(tmp_path / name)["state_dict"]
        torch.testing.assert_close(saved, model.state_dict(), rtol=0, atol=0)
    monkeypatch.setattr(build_cache.BuildCache, "_build", None)
    fit(small(DQN, runtime=ON, optimizer={"lr": 0.5}))
    assert "eagerly" not in caplog.text


@pytest.mark.slow
def test_true_compiles_the_loss_where_lightning_has_to_step():
    eager, compiled = (small(PPO, optimizer=SGD, runtime=each) for each in (OFF, ON))
    for model in (eager, compiled):
        fit(model, accumulate_grad_batches=2)
    assert compiled.update_path.description.startswith("a compiled loss")
    torch.testing.assert_close(compiled.state_dict(), eager.state_dict(), rtol=1e-3, atol=1e-5)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("name", VARIANTS)
def test_a_cuda_graph_matches_the_eager_update(name, caplog):
    assert_parity(with_sgd(name), caplog, accelerator="cuda", devices=1, gradient_clip_val=0.5)


def test_compile_true_without_a_compiler_is_refused(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(InputError, match=r"runtime\.compile: is true, but there is no C\+\+"):
        fit(small(PPO, runtime=ON))


@pytest.mark.slow
def test_a_cache_with_a_space_builds_is_mended_and_leaves_no_scratch(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("RL_LIGHTNING_CACHE_DIR", str(cache := tmp_path / "my cache"))
    before = set(Path(tempfile.gettempdir()).glob("aotinductor_*"))
    assert_parity(with_sgd("dqn"), caplog)
    (package,) = cache.glob("*.pt2")
    assert build_cache._is_whole(package)
    content = bytearray(package.read_bytes())
    content[-30] ^= 1  # in the zip's directory
    package.write_bytes(content)
    assert not build_cache._is_whole(package)
    assert set(Path(tempfile.gettempdir()).glob("aotinductor_*")) <= before
