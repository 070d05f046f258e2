"""`replay.early_episode_steps`."""

import torch

from rl_lightning import SAC
from tests.algorithms.running import assert_same_weights, fit, small


def model():
    replay = {"early_episode_steps": 20, "capacity": 2_000, "updates": 1}
    env = {"num_envs": 1}
    return small(SAC, env=env, total_steps=1_000, replay=replay, runtime={"epoch_steps": 100})


def test_episodes_grow_with_the_steps_so_far_and_are_whole_in_the_second_half():
    fit(sac := model())
    buffer = sac.dataset.buffer
    filled = int(buffer.index.filled)
    lengths = buffer.ages[:filled][~buffer.is_transition[:filled]].tolist()[:-1]
    assert lengths[:10] == [20] * 10
    assert lengths == sorted(lengths)
    assert 40 <= lengths[-3] <= 52
    assert lengths[-2:] == [200, 200]
    assert not torch.any(buffer.terminated)


def test_a_resume_restarts_them_at_the_same_steps(tmp_path):
    fit(whole := model())
    fit(model(), max_epochs=2, save_to=tmp_path / "half.ckpt")
    fit(resumed := model(), ckpt_path=tmp_path / "half.ckpt")
    assert_same_weights(whole, resumed)
