import json
from contextlib import closing

import numpy as np
import pytest
import torch

from rl_lightning import DQN, PPO, EnvConfig, InputError, load_policy
from rl_lightning.__main__ import main
from rl_lightning.checkpoints.format import from_plain
from rl_lightning.envs.config import SelfPlayConfig
from rl_lightning.envs.multi_agent.lineup import Pool, expected_score
from rl_lightning.experience.source_choice import inspect_env
from rl_lightning.networks.policy import PolicyActor
from tests.algorithms.running import fit, small, toy
from tests.envs.multi_agent.toy_games import Nim, Roles, find_pool, perfect_nim

GAMES = "tests.envs.multi_agent.toy_games"


def nim(stones=4, num_envs=8, **agents):
    return toy(f"{GAMES}.Nim", num_envs, stones=stones) | {"agents": agents}


def test_the_loser_gets_the_loss_on_its_own_last_move():
    """Four stones, one at a time: the first player takes at 4 and 2, the second at 3 and 1."""
    info = inspect_env(EnvConfig(factory=Nim, kwargs={"most": 1}, num_envs=8))
    seen = set()
    with closing(info.source.open(info, info.layout(info.fields, info.actions))) as envs:
        observations = envs.reset(range(8))
        for _ in range(4):
            step = envs.step(np.ones((8, 1)))
            assert step.valid is None
            seen |= set(zip(observations["left"], step.rewards[:, 0], step.terminated, strict=True))
            observations = step.observations
    assert seen == {(4, 0, False), (2, -1, True), (3, 0, False), (1, 1, True)}


def test_a_zero_sum_game_is_scored_against_random_play_unasked():
    def opponents(factory, **agents):
        seating = inspect_env(EnvConfig(factory=factory, agents=agents)).source.seating
        return [each.name for each in seating.opponents]

    assert (opponents(Nim), opponents(Roles), opponents(Nim, opponents=[])) == (["random"], [], [])


@pytest.fixture(scope="module")
def champion(tmp_path_factory):
    path = tmp_path_factory.mktemp("nim") / "champion.ckpt"
    opponents = [f"{GAMES}.perfect_nim", "random"]
    model = small(
        PPO,
        env=nim(5, 16, self_play={"save_every": 300, "window": 3}, opponents=opponents),
        total_steps=2048,
        optimizer={"lr": 0.02},
        rollout={"minibatch_size": 128},
        runtime={"epoch_steps": 512},
        evaluation={"every": 2048, "episodes": 16},
    )
    return path, fit(model, save_to=path)


def test_self_play_solves_nim_and_its_rating_rises(champion):
    path, watch = champion
    policy = load_policy(path)
    for left in (2, 4, 5):
        observation = {"left": left, "action_mask": [1, 1]}
        assert policy.act(observation) == perfect_nim(observation)
    assert watch.curve("rollout/elo")[-1] > 1220
    assert watch.curve("eval/return/first") == [1]
    assert watch.curve("eval/return_against/0_perfect_nim") == [0]


def test_two_checkpoints_play_each_other_from_both_seats(champion, capsys):
    path = str(champion[0])
    assert main(["evaluate", "--ckpt_path", path, "--opponent", path, "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert [result["metrics"][key] for key in ("mean_return", "win_rate", "loss_rate")] == [
        0,
        0.5,
        0.5,
    ]


def test_a_checkpoint_can_hold_a_seat_in_training(champion):
    model = small(DQN, env=nim(5, 2, fixed={"first": champion[0]}))
    assert set(fit(model).curve("rollout/episode_return")) == {-1}
    with pytest.raises(
        InputError, match=r"reads left as discrete .* observation space of first has"
    ):
        small(DQN, env=nim(9, 2, fixed={"first": champion[0]}))


def test_the_pool_and_the_rating_survive_a_resume(tmp_path):
    def pool_after(total_steps, ckpt_path=None):
        env = nim(self_play={"save_every": 64, "window": 3, "newest_share": 0, "opening_moves": 2})
        model = small(PPO, env=env, total_steps=total_steps, network={"memory": "gru"})
        fit(model, ckpt_path=ckpt_path, save_to=tmp_path / f"{total_steps}.ckpt")
        ranks = torch.load(tmp_path / f"{total_steps}.ckpt")["rl_lightning"]["ranks"]
        return find_pool(from_plain(ranks[0]))

    before = pool_after(256)
    after = pool_after(320, tmp_path / "256.ckpt")
    assert [len(pool["members"]) for pool in (before, after)] == [3, 3]
    assert before["rating"] != 1200
    torch.testing.assert_close(after["members"][:2], before["members"][1:], rtol=0, atol=0)


def test_the_pool_draws_frozen_copies_and_rates_by_elos_formula():
    policy, rng = small(PPO, env=nim()).policy, np.random.default_rng(0)
    pool = Pool(SelfPlayConfig(newest_share=0.25), PolicyActor(policy), ["first"])
    draws = [pool.draw(rng) for _ in range(1000)]
    assert np.mean([draw.actors["first"].policy is policy for draw in draws]) == pytest.approx(
        0.25, abs=0.04
    )
    (member,) = pool.members
    policy.network.output.bias.data += 1
    assert not torch.equal(member.actor.policy.network.output.bias, policy.network.output.bias)
    assert expected_score(1600, 1200) == pytest.approx(10 / 11)
    for score in [1, 1, 0, 1] * 1000:
        pool.record(member, score)
    assert pool.rating == pytest.approx(1200 + 400 * np.log10(3), abs=2)


def test_self_play_works_in_a_parallel_game_and_refuses_workers():
    env = toy(Roles) | {"agents": {"self_play": {}}}
    assert fit(small(PPO, env=env)).curve("rollout/elo")
    with pytest.raises(InputError, match=r"env\.workers: should be 0: in self-play"):
        small(PPO, env=env | {"workers": 1})


@pytest.mark.parametrize(("share", "from_the_start"), [(1.0, 0.1), (0.5, 0.55)])
def test_a_share_of_games_has_no_opening(share, from_the_start):
    self_play = {"opening_moves": 9, "opening_share": share}
    config = EnvConfig(
        factory=Nim, kwargs={"stones": 40}, num_envs=400, agents={"self_play": self_play}
    )
    info = inspect_env(config)
    with closing(info.source.open(info, info.layout(info.fields, info.actions))) as envs:
        left = envs.reset(range(400))["left"]
    # Only the first seat sees all the stones.
    assert 2 * (left == 40).mean() == pytest.approx(from_the_start, abs=0.1)
