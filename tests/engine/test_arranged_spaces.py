"""The fixture is 16 steps by the first release, which read both keys as channels-last images."""

from pathlib import Path

import pytest

from rl_lightning import PPO, load_policy
from tests.algorithms.running import fit, merged
from tests.envs.boards import SETTINGS, PricesAndPlanes

OLD = Path(__file__).parents[1] / "checkpoints/formats/1-ppo-prices-planes.ckpt"
AS_TRAINED, TODAY = [(8, 12, 8), (5, 5, 6)], [(12, 8, 8), (5, 6, 5)]


def inputs(policy):
    return [field.input_shape for field in policy.fields]


def test_an_old_policy_acts_as_it_did():
    observation, _ = PricesAndPlanes().reset(seed=0)
    for policy in (load_policy(OLD), PPO.load_from_checkpoint(OLD, trust_code=True).policy):
        assert policy.act(observation) == pytest.approx([0.00141615], abs=1e-7)


def test_a_resumed_run_keeps_its_reading_for_good(tmp_path):
    path, settings = OLD, merged(SETTINGS, {"evaluation": {"every": 100, "episodes": 1}})
    for total_steps in (80, 160):
        model = PPO(total_steps=total_steps, **settings)
        assert inputs(model.policy) == TODAY
        assert fit(model, ckpt_path=path, save_to=tmp_path / "last.ckpt").curve("eval/mean_return")
        path = tmp_path / "last.ckpt"
        assert inputs(load_policy(path)) == AS_TRAINED


def test_an_old_teacher_keeps_its_reading_beside_a_new_student():
    model = PPO(total_steps=16, teacher={"checkpoint": OLD, "action_weight": 1}, **SETTINGS)
    assert fit(model).curve("loss/teacher_actions")
    assert inputs(model.policy) == TODAY
    assert inputs(model.objectives["teacher"].teacher) == AS_TRAINED
