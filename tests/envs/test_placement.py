import pytest
import torch

import rl_lightning
from rl_lightning import PPO, InputError
from rl_lightning.envs.placement import device_for, placed, simulators_on
from tests.algorithms.running import fit, small, toy
from tests.envs.batched.simulators import TensorWalks
from tests.pretend_accelerator import DEVICE, PretendAccelerator

POINT_MASS = {"id": "examples.point_mass:PointMass-v0", "num_envs": 4}


@pytest.mark.parametrize(
    ("gpus", "rank", "run", "asked", "expected"),
    [
        (0, None, None, "cuda", "cpu"),
        (2, None, None, None, "cuda:0"),
        (2, None, None, "cuda:1", "cuda:1"),
        (1, None, None, "cuda:1", "cuda:0"),
        (2, "1", None, "cuda", "cuda:1"),
        (2, None, "cuda:1", "cuda", "cuda:1"),
        (2, None, "cpu", "cuda", "cpu"),
        (2, None, "cuda:1", "cpu", "cpu"),
        (0, None, "mps:0", None, "cpu"),
    ],
)
def test_a_simulator_follows_the_run(gpus, rank, run, asked, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: gpus > 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    if rank:
        monkeypatch.setenv("LOCAL_RANK", rank)
    with simulators_on(run):
        assert device_for(asked) == expected


def test_only_a_torch_device_is_replaced():
    with simulators_on("cuda:1"):
        assert placed(lambda device="cpu": None, {}) == {"device": "cuda:1"}
        assert placed(None, {"device": torch.device("cuda")}) == {"device": torch.device("cuda:1")}
        assert placed(lambda device="/dev/ttyUSB0": None, {}) == {}
        assert placed(lambda device="cpu": None, {"device": 0}) == {"device": 0}


def test_a_run_that_was_given_cuda_trains_scores_and_resumes_without_one(tmp_path):
    on_gpu, path = POINT_MASS | {"kwargs": {"device": "cuda"}}, tmp_path / "last.ckpt"
    fit(small(PPO, env=on_gpu), max_epochs=1, save_to=path)
    assert rl_lightning.evaluate(path, trust_code=True).mean_length == 50
    assert fit(small(PPO, env=POINT_MASS | {"kwargs": {"device": "cpu"}}), ckpt_path=path).reports


def test_a_simulator_moves_when_the_trainer_turns_out_to_be_elsewhere():
    with PretendAccelerator() as device:
        model = small(PPO, env=toy(TensorWalks, device=str(DEVICE)))
        assert model.env_info.device == "cpu"
        fit(model, **device.trainer_options())
    assert model.dataset.collector.device == DEVICE


@pytest.mark.parametrize(("every", "builds"), [(None, 1), (32, 2)])
def test_it_is_built_once_to_train_and_once_to_evaluate(every, builds):
    events = []

    class Counted(TensorWalks):
        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            events.append("open")

        def close(self):
            events.append("close")

    evaluation = {"every": every, "env_kwargs": {"gives_finals": False}}
    settings = {"env": {"factory": Counted}, "total_steps": 96, "evaluation": evaluation}
    model = {"class_path": "rl_lightning.PPO", "init_args": settings | {"rollout": {"steps": 8}}}
    rl_lightning.train({"model": model, "trainer": {"logger": False}}, quiet=True)
    assert events == ["open"] * builds + ["close"] * builds


def test_a_factory_that_gives_the_same_simulator_twice_is_refused():
    only = TensorWalks()
    with pytest.raises(InputError, match="should make a new environment on each call"):
        fit(small(PPO, env=toy(lambda: only), evaluation={"every": 32}))
