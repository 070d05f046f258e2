"""What a GPU run does. Without a GPU, all but the capture itself is rehearsed on the CPU."""

import pytest
import torch

from rl_lightning.engine import selection
from rl_lightning.engine.graphs import cuda_graphs
from rl_lightning.engine.graphs.cuda_graphs import CudaGraphs
from rl_lightning.engine.graphs.updater import TracedUpdater
from rl_lightning.experience.collect import collector, rollout
from rl_lightning.networks.policy import PolicyActor
from tests.algorithms.running import assert_same_weights, fit, merged, small
from tests.experience.test_on_device import CASES, POINT_MASS

SGD = {"name": "SGD", "lr": 1e-2}
ALL_THREE = {"the update", "acting", "computing returns"}


def model_of(name, device="cpu", **runtime):
    algorithm, settings = CASES[name]
    settings = merged({"env": POINT_MASS}, settings)
    settings["env"] = merged(settings["env"], {"kwargs": {"device": device}})
    return small(algorithm, **settings, optimizer=SGD, total_steps=192, runtime=runtime)


@pytest.fixture
def built(monkeypatch):
    """Takes a GPU's paths on the CPU, and gives the names of the graphs that were built."""
    names, build = set(), CudaGraphs.build

    def noted(self, graph, batch, state, name):
        run = build(self, graph, batch, state, name)
        names.add(name)
        return run

    monkeypatch.setattr(CudaGraphs, "build", noted)
    monkeypatch.setattr(CudaGraphs, "capture", lambda self, work: (work(), work)[1])
    monkeypatch.setattr(TracedUpdater, "captures", True)
    monkeypatch.setattr(selection, "why_cannot_build", lambda: None)
    monkeypatch.setattr(collector, "make_actor", lambda policy, info: PolicyActor(policy))
    monkeypatch.setattr(rollout, "rows_that_may_be_set", lambda flags: torch.arange(len(flags)))
    return names


@pytest.fixture
def unfused(monkeypatch):
    monkeypatch.setattr(cuda_graphs, "fuse", lambda graph: graph)


def assert_parity(name, caplog, device="cpu", tolerance=2e-5, **options):
    fit(eager := model_of(name, device, compile=False), **options)
    fit(graphed := model_of(name, device, compile=True), **options)
    assert "eagerly" not in caplog.text
    assert "not fused" not in caplog.text
    ours, theirs = (
        {key: x for key, x in model.state_dict().items() if not key.endswith("remainder")}
        for model in (graphed, eager)
    )
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=tolerance)


@pytest.mark.parametrize("name", CASES)
def test_acting_returns_and_updates_as_graphs_learn_what_eager_steps_do(
    name, built, unfused, caplog
):
    assert_parity(name, caplog)
    # The number of valid rows varies, so their returns have no graph.
    has_returns = CASES[name][0].__name__ in ("PPO", "A2C", "PQN") and "invalid" not in name
    assert built == ALL_THREE - (set() if has_returns else {"computing returns"})


@pytest.mark.parametrize("name", ["ppo", "sac-atoms"])
def test_they_do_under_bf16_too(name, built, unfused, caplog):
    assert_parity(name, caplog, tolerance=2e-3, precision="bf16-mixed")
    assert "acting" in built


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.parametrize("name", ["ppo", "sac-atoms"])
def test_torchs_compiler_fuses_them(name, precision, built, caplog):
    assert_parity(
        name, caplog, tolerance=2e-5 if precision == "32-true" else 1e-2, precision=precision
    )


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("name", ["ppo", "ppo-limits-smooth", "sac-atoms", "dqn-prioritized"])
def test_cuda_graphs_learn_what_eager_steps_do(name, caplog):
    assert_parity(name, caplog, "cuda", tolerance=2e-3, accelerator="cuda", devices=1)


def failing(graph):
    raise RuntimeError("no C compiler")


def wrong(graph):
    return lambda *inputs: [
        each + 1 if each.is_floating_point() else each for each in graph(*inputs)
    ]


@pytest.mark.parametrize(("fuse", "cause"), [(failing, "no C compiler"), (wrong, "differ")])
def test_a_fused_graph_that_fails_or_differs_gives_way(fuse, cause, built, monkeypatch, caplog):
    monkeypatch.setattr(cuda_graphs, "fuse", lambda graph: graph)
    fit(expected := model_of("ppo", compile=True))
    monkeypatch.setattr(cuda_graphs, "fuse", fuse)
    fit(model := model_of("ppo", compile=True))
    assert all(f"The graph for {name} is not fused" in caplog.text for name in ALL_THREE)
    assert cause in caplog.text
    assert_same_weights(model, expected)


@pytest.mark.parametrize("name", ["ppo", "sac-atoms"])
def test_a_capture_that_fails_leaves_the_run_as_an_eager_one(
    name, built, unfused, monkeypatch, caplog
):
    def capture(self, work):
        work()
        raise RuntimeError("operation not permitted when stream is capturing")

    monkeypatch.setattr(CudaGraphs, "capture", capture)
    fit(eager := model_of(name, compile=False))
    fit(model := model_of(name, compile=True))
    assert "Acting runs eagerly" in caplog.text
    assert "The update runs eagerly" in caplog.text
    assert_same_weights(model, eager)
