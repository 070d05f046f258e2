import gymnasium
import pandas as pd
import pytest

from rl_lightning import PPO, InputError
from tests.algorithms.running import fit, small, toy


def market(data):
    return gymnasium.make("CartPole-v1")


def test_a_resume_takes_the_same_dataframe_and_refuses_a_changed_one(tmp_path):
    def model(last, steps):
        prices = pd.DataFrame({"close": [1.0, last], "tags": [["a"], []]})
        return small(PPO, env=toy(market, data={"prices": prices}), total_steps=steps)

    fit(model(2.0, 32), save_to=(path := tmp_path / "run.ckpt"))
    fit(resumed := model(2.0, 64), ckpt_path=path)
    assert resumed.env_steps == 64
    with pytest.raises(InputError, match=r"env.kwargs.data.prices \(DataFrame\) holds other"):
        fit(model(2.5, 64), ckpt_path=path)
