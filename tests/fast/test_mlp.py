import lightning
import numpy as np
import pytest
import torch

from rl_lightning import PPO, SAC, NetworkConfig
from rl_lightning.fast.kernels import activate
from rl_lightning.fast.mlp import FastMLP, use_fast_mlps
from rl_lightning.networks.network import Network
from rl_lightning.spaces.fields import Field
from tests.algorithms.running import QUIET, small


def test_tanh_is_accurate_and_keeps_nan():
    values = np.append(np.linspace(-30, 30, 100_001), [1e-20, np.inf, np.nan]).astype(np.float32)
    expected = np.tanh(values.astype(np.float64))
    activate(values, 0)
    np.testing.assert_allclose(values, expected, rtol=5e-7)


@pytest.mark.parametrize("activation", ["tanh", "relu"])
@pytest.mark.parametrize("hidden_sizes", [(7,), (16, 5, 9)])
@pytest.mark.parametrize("used", [("outputs",), ("features",), ("outputs", "features")])
def test_outputs_and_gradients_are_torchs(activation, hidden_sizes, used):
    torch.manual_seed(0)
    config = NetworkConfig(hidden_sizes=hidden_sizes, activation=activation, initialization="torch")
    network = Network([Field("x", (), "vector", (3,), "float32")], config, 2)
    inputs, results = torch.randn(11, 3, requires_grad=True), []
    for on in (False, True):
        use_fast_mlps(network, on)
        activations = network({"x": inputs})
        loss = sum(getattr(activations, name).sin().sum() for name in used)
        gradients = torch.autograd.grad(
            loss, [inputs, *network.parameters()], materialize_grads=True
        )
        with torch.no_grad():
            results.append((activations[:2], gradients, network({"x": inputs})[:2]))
    assert "_Node" in type(activations.outputs.grad_fn).__name__
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("algorithm", [PPO, SAC])
def test_a_fit_learns_the_same_with_it_as_without(algorithm, monkeypatch):
    threads, models, calls, backward = torch.get_num_threads(), [], [], FastMLP.backward
    monkeypatch.setattr(
        FastMLP, "backward", lambda *args: calls.append(len(models)) or backward(*args)
    )
    try:
        for count in (2, 1):
            model = small(
                algorithm, optimizer={"name": "SGD", "lr": 1e-3}, runtime={"threads": count}
            )
            lightning.Trainer(**QUIET).fit(model)
            models.append(model)
    finally:
        torch.set_num_threads(threads)
    plain, fast = models
    assert set(calls) == {1}, "it should have run in the second fit alone"
    torch.testing.assert_close(fast.state_dict(), plain.state_dict(), atol=1e-5, rtol=1e-4)
    assert fast.policy.network.fast_mlp is None
