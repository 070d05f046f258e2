"""`env.duration`: a step of length τ discounts what follows by γ to the τ."""

import gymnasium
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rl_lightning import A2C, DQN, IQL, PPO, PQN, SAC, InputError, RunError, estimate, record, train
from rl_lightning.experience.logged.formats import open_log
from rl_lightning.experience.logged.reading import read_steps
from rl_lightning.functional import by_device
from rl_lightning.functional.advantages import generalized_advantages
from tests import toys
from tests.algorithms.running import BITS, TIMED, assert_same_weights, fit, small, toy, trained

pytestmark = pytest.mark.usefixtures("empty_folder")

LENGTHS = st.lists(st.floats(0, 4, width=32), min_size=3, max_size=8)
SEEN = np.ones(1, np.float32)


class UnitSteps(gymnasium.Wrapper):
    def step(self, action):
        *outcome, info = self.env.step(action)
        return *outcome, info | {"seconds": 1}


@pytest.mark.parametrize(
    ("algorithm", "changes"),
    [
        (PPO, {"rollout": {"scale_rewards": True}}),
        (A2C, {}),
        (PQN, {}),
        (DQN, {"replay": {"n_steps": 3, "hindsight": 0.5}, "env": BITS}),
        (SAC, {"replay": {"n_steps": 2}, "network": {"atoms": 11}}),
    ],
)
def test_steps_of_length_one_give_the_same_weights(algorithm, changes):
    env = changes.get("env", {}) | {"wrappers": [UnitSteps]}
    timed = trained(algorithm, **changes | {"env": env | {"duration": "seconds"}})
    assert_same_weights(timed, trained(algorithm, **changes | {"env": env}))


@pytest.mark.parametrize("algorithm", [DQN, PQN])
def test_the_quick_job_is_learned_with_its_value(algorithm):
    """At γ 0.9 it is worth 10. Step by step, the slow one would be better, and worth 20."""
    own = (
        {"target_every": 20, "replay": {"n_steps": 2, "capacity": 300}} if algorithm is DQN else {}
    )
    model = trained(
        algorithm,
        env=TIMED,
        gamma=0.9,
        total_steps=2_500,
        epsilon={"start": 0.5, "end": 0.0, "fraction": 0.5},
        optimizer={"lr": {"start": 3e-2, "end": 1e-3}},
        network={"normalize_observations": False},
        runtime={"epoch_steps": 2_500},
        **own,
    )
    values = model.policy.network({"observation": torch.ones(1, 1)}).outputs[0]
    assert model.policy.act(SEEN) == 0
    assert values[0].item() == pytest.approx(10, rel=0.05)


def test_ppo_learns_the_quick_job_from_a_batch_of_envs():
    env = toy(lambda: gymnasium.vector.SyncVectorEnv([toys.Jobs] * 2)) | {"duration": "seconds"}
    model = trained(
        PPO,
        env=env,
        gamma=0.9,
        total_steps=1_500,
        optimizer={"lr": 1e-2},
        runtime={"epoch_steps": 1_500},
    )
    assert model.policy.act(SEEN) == 0


@given(LENGTHS)
def test_advantages_and_n_step_targets_follow_the_elapsed_time(lengths):
    count, durations = len(lengths), torch.tensor(lengths)
    expected = sum(0.8 ** sum(lengths[:step]) for step in range(count))
    zeros, ones = torch.zeros(count, 1, 1), torch.ones(count, 1, 1)
    advantages = generalized_advantages(
        rewards=ones,
        values=zeros,
        next_values=zeros,
        terminated=zeros.bool(),
        ended=zeros.bool(),
        gamma=0.8 ** durations.view_as(ones),
        gae_lambda=1.0,
    )
    assert advantages[0].item() == pytest.approx(expected, rel=1e-5)
    columns = ones[:, 0], zeros.flatten().bool(), ones.flatten().bool(), durations
    for is_on_host in (True, False):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(by_device, "is_on_host", lambda _, answer=is_on_host: answer)
            sums, discounts, _ = by_device.n_step_returns(
                torch.tensor([0]), *columns, 1, 0.8, count
            )
        assert sums.item() == pytest.approx(expected, rel=1e-5)
        assert discounts.item() == pytest.approx(0.8 ** sum(lengths), rel=1e-4)


def test_a_length_is_no_cost_and_no_reward():
    watch = fit(
        small(
            PPO,
            env=toy(toys.Jobs, lengths=(7.0, 7.0)) | {"duration": "seconds"},
            limits={"seconds": 500},
        )
    )
    assert watch.curve("rollout/cost/seconds")[-1] == 175
    assert 25 <= watch.curve("rollout/episode_return")[-1] <= 50


@pytest.mark.parametrize(
    ("lengths", "message"),
    [
        ((1, None), "has no seconds"),
        ((1, -2), "negative seconds, -2"),
        ((1, np.nan), "duration info"),
    ],
)
def test_a_missing_or_negative_length_is_named(lengths, message):
    with pytest.raises(RunError, match=message):
        trained(DQN, env=toy(toys.Jobs, lengths=lengths) | {"duration": "seconds"})


def test_settings_that_cannot_work_are_refused():
    with pytest.raises(InputError, match=r"env\.duration: .* no second; did you mean seconds"):
        small(PPO, env=TIMED | {"duration": "second"})
    with pytest.raises(InputError, match="gamma: should be a number"):
        small(SAC, env=TIMED, gamma="auto")
    with pytest.raises(InputError, match=r"gamma: is required with env\.duration"):
        train({"model": {"class_path": "auto", "init_args": {"env": TIMED, "total_steps": 99}}})


@pytest.mark.parametrize("output", ["jobs.npz", "jobs"])
def test_recorded_lengths_discount_logged_steps(output):
    record(lambda observation: 0, TIMED, episodes=2, epsilon=1.0, output=output)
    policy = small(DQN, env=TIMED).policy
    steps = read_steps([open_log(output, None, "seconds")], policy, transitions=True)
    drawn = steps.transitions(np.arange(50), 0.9)
    assert drawn.discounts.tolist() == pytest.approx(
        (0.9 ** (1 + 9 * drawn.actions[:, 0])).tolist()
    )


def test_a_table_has_them_in_a_column_and_an_estimate_counts_them(tmp_path):
    rows = [f"{episode},1,0,1,2" for episode in range(4) for _ in range(10)]
    (tmp_path / "logs.csv").write_text("\n".join(["run,x,u,r,seconds", *rows]))
    columns = {"observations": "x", "actions": "u", "reward": "r", "episode": "run"}
    settings = {"data": {"source": "logs.csv", "columns": columns}, "total_steps": 5, "gamma": 0.5}
    result = estimate(IQL(env={"duration": "seconds"}, **settings))
    assert result.logged_value == pytest.approx(4 / 3, rel=1e-4)
    assert result.value == pytest.approx(4 / 3, rel=0.05)
    with pytest.raises(InputError, match="no column minutes"):
        IQL(env={"duration": "minutes"}, **settings)
    (tmp_path / "logs.csv").write_text("\n".join(["run,x,u,r,seconds", "0,1,0,1,-1", *rows]))
    with pytest.raises(InputError, match="column seconds, row 2: -1, which is a negative length"):
        IQL(env={"duration": "seconds"}, **settings)
