import pytest

from rl_lightning import PPO, TD3
from rl_lightning.engine import optimization
from tests.algorithms.running import assert_same_weights, trained


@pytest.mark.parametrize("algorithm", [PPO, TD3])
@pytest.mark.parametrize("name", ["Adam", "AdamW"])
@pytest.mark.parametrize("amsgrad", [False, True])
def test_it_gives_the_same_bits_as_torchs_step(algorithm, name, amsgrad, monkeypatch):
    kwargs = {"amsgrad": amsgrad, "weight_decay": 0.1, "betas": [0.8, 0.9], "eps": 1e-5}
    direct = trained(algorithm, optimizer={"name": name, "kwargs": kwargs})
    assert "step" in vars(direct.trainer.optimizers[0])
    monkeypatch.setattr(optimization, "step_directly", lambda optimizer: None)
    assert_same_weights(trained(algorithm, optimizer={"name": name, "kwargs": kwargs}), direct)
