import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

from rl_lightning import DQN, SAC, InputError, RunError
from tests import toys
from tests.algorithms.running import BITS, action_space, fit, small, toy

GAMMA, FALLS_AT = 0.5, 3


class Walk(gymnasium.Env):
    """A goal is (episode, step). In turn, episodes reach their goal, fall and run out of time."""

    def __init__(self, action_space=toys.TWO, ends_at_goal=True):
        self.action_space, self.ends_at_goal, self.episode = action_space, ends_at_goal, 0
        box = spaces.Box(0, np.inf, (2,))
        self.observation_space = spaces.Dict(achieved_goal=box, desired_goal=box)

    def reset(self, *, seed=None, options=None):
        self.episode, self.time = self.episode + 1, 0
        return self.observe(), {}

    def observe(self):
        goal = self.episode, 2 if self.episode % 3 == 1 else 99
        return {
            "achieved_goal": np.float32([self.episode, self.time]),
            "desired_goal": np.float32(goal),
        }

    def step(self, action):
        self.time += 1
        reward = self.compute_reward(*self.observe().values(), {})
        falls = self.episode % 3 == 2 and self.time == FALLS_AT
        ends = falls or (reward == 0 and self.ends_at_goal)
        return self.observe(), reward, bool(ends), self.time == 5, {}

    def compute_reward(self, achieved, desired, info):
        return (achieved == desired).all(-1) - 1.0


class OnePairAtATime(Walk):
    """Given a batch, these return one number for all of it."""

    def compute_reward(self, achieved, desired, info):
        return float(np.array_equal(achieved, desired)) - 1

    def compute_terminated(self, achieved, desired, info):
        return self.ends_at_goal and np.array_equal(achieved, desired)


class Abstract(Walk):
    def compute_terminated(self, achieved, desired, info):
        raise NotImplementedError


def run(algorithm, env, **replay):
    replay = {"hindsight": 0.8, "capacity": 40, "batch_size": 32} | replay
    settings = {"gamma": GAMMA, "network": {"normalize_observations": False}}
    return fit(small(algorithm, env=env, replay=replay, **settings), keep_batches=True).batches


@pytest.mark.parametrize(
    ("algorithm", "walk", "ends_at_goal", "n_steps"),
    [
        (DQN, Walk, True, 1),
        (DQN, Abstract, False, 1),
        (DQN, OnePairAtATime, False, 3),
        (SAC, OnePairAtATime, True, 3),
    ],
)
def test_goals_come_from_later_in_the_episode_and_the_outcome_is_recomputed(
    algorithm, walk, ends_at_goal, n_steps
):
    """The ring wraps several times."""
    env = toy(walk, action_space=action_space(algorithm), ends_at_goal=ends_at_goal)
    relabelled, offsets = [], set()
    for batch in run(algorithm, env, n_steps=n_steps):
        assert torch.equal(
            *(x["desired_goal"][batch.discounts > 0] for x in (batch.inputs, batch.next_inputs))
        )
        for row, (episode, time) in enumerate(batch.inputs["achieved_goal"].tolist()):
            goal_episode, goal = batch.inputs["desired_goal"][row].tolist()
            next_episode, reached = batch.next_inputs["achieved_goal"][row].tolist()
            assert episode == goal_episode == next_episode
            assert time < reached <= time + n_steps
            assert goal > time or (goal == 2 and episode % 3 == 1)
            times = np.arange(time, reached) + 1
            assert batch.rewards[row] == ((times == goal) - 1) @ GAMMA ** np.arange(len(times))
            ends = (ends_at_goal and reached == goal) or (episode % 3 == 2 and reached == FALLS_AT)
            assert batch.discounts[row] == (0 if ends else GAMMA ** len(times))
            assert not (ends_at_goal and reached > goal)
            if episode % 3 == 0:
                relabelled.append(goal != 99)
                offsets.add(goal - time if goal != 99 else 1)
    assert np.mean(relabelled) == pytest.approx(0.8, abs=0.06)
    assert offsets == {1, 2, 3, 4, 5}


def test_the_policy_need_not_see_the_achieved_goal_but_must_see_the_desired():
    settings = {"env": BITS, "replay": {"hindsight": 0.8}, "total_steps": 32}
    assert fit(
        small(DQN, network={"observation_keys": ["desired_goal"]}, **settings), keep_batches=True
    ).batches
    with pytest.raises(InputError, match="hindsight: needs desired_goal among"):
        small(DQN, network={"observation_keys": ["achieved_goal"]}, **settings)
    with pytest.raises(InputError, match=r"hindsight: cannot be combined with network\.memory"):
        small(DQN, network={"memory": "gru"}, **settings)


def test_a_wrapper_that_changes_the_reward_is_refused():
    def doubled():
        return gymnasium.wrappers.TransformReward(Walk(), lambda reward: 2 * reward)

    with pytest.raises(RunError, match="a step paid -2 where compute_reward gives -1"):
        run(DQN, toy(doubled))


def test_a_reward_that_needs_its_info_stops_the_run_with_the_cause():
    class Needy(Walk):
        def step(self, action):
            return self.observe(), 0.0, False, False, {}

        def compute_reward(self, achieved, desired, info):
            return info["speed"]

    with pytest.raises(RunError, match=r"compute_reward should give .* empty info.*speed"):
        run(DQN, toy(Needy))


class Restless(Walk):
    """As AntMaze's, its `compute_terminated` moves on from a goal that it sees reached."""

    was_asked = False

    def compute_terminated(self, achieved, desired, info):
        self.was_asked = True
        return (achieved == desired).all(-1)

    def step(self, action):
        assert not self.was_asked, "the goal of an env in play has moved"
        return super().step(action)


def test_compute_terminated_is_asked_of_a_copy_that_does_not_play():
    assert fit(small(DQN, env=toy(Restless), replay={"hindsight": 0.8})).steps[-1] == 128


def test_nested_goals_are_refused_as_such():
    class Nested(toys.Spaces):
        compute_reward = None

    goal = spaces.Dict(x=toys.LINE)
    env = toy(Nested, observation_space=spaces.Dict(achieved_goal=goal, desired_goal=goal))
    with pytest.raises(InputError, match=r"nested, as in achieved_goal\.x"):
        small(DQN, env=env, replay={"hindsight": 0.8})
