from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from rl_lightning import load_config
from rl_lightning.auto.planning import described_task, plan_halving
from rl_lightning.settings.merge import merge
from tests import toys
from tests.evaluation.markets import Weather


def plan(env, folder, steps=200_000, **settings):
    env = {"id": env} if isinstance(env, str) else {"id": None, "factory": env}
    settings = {"env": env, "total_steps": steps} | settings
    config = merge(
        load_config(["--config=auto.yaml"]), {f"model.{k}": x for k, x in settings.items()}
    )
    return plan_halving(config, described_task(config), folder)


class Windfall(toys.Spaces):
    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward * (1e5 if self.np_random.random() < 0.05 else 1), *rest


@pytest.mark.parametrize(
    ("env", "names"),
    [
        ("Pendulum-v1", ["sac", "ppo"]),
        ("MountainCar-v0", ["ppo", "dqn", "ppo-curious"]),
        ("examples.bit_flipping:BitFlipping-v0", ["dqn-hindsight", "ppo"]),
        (partial(toys.Everything, "mixed"), ["ppo"]),
        (partial(Weather, cost=1, best=0.5), ["ppo-paired", "sac", "ppo"]),
        (Windfall, ["ppo", "ppo-clipped", "dqn"]),
    ],
)
def test_the_candidates_follow_from_the_environment(env, names, tmp_path):
    assert [each.name for each in plan(env, tmp_path).candidates] == names


class Orders(toys.Constant):
    """An order near 20 earns 100, and any more is thrown away at a rising cost."""

    def __init__(self, most, unit=1.0):
        super().__init__(length=5, action_space=spaces.Box(0, most, (1,)))
        self.unit = unit

    def step(self, action):
        self.reward = self.unit * (100 - float(action[0] - 20) ** 2 / 4)
        return super().step(action)


@pytest.mark.parametrize("most", [500, 5_000])
@pytest.mark.parametrize("unit", [1e-6, 1e6])
def test_where_random_actions_are_ruinous_it_starts_near_the_best_fixed_one(most, unit, tmp_path):
    first = plan(partial(Orders, most, unit), tmp_path).candidates[0]
    settings = first.config["model"]["init_args"]
    low, high = settings["env"].get("action_bounds", (0, most))
    deviation = settings["network"]["initial_std"] * (min(high, most) - max(low, 0)) / 2
    assert settings["network"]["initial_action"] == pytest.approx([20], abs=2)
    assert 1 < deviation < 15


def test_the_users_settings_hold_for_every_candidate_and_a_rule_adds_one(tmp_path):
    evaluation = {"baselines": "examples.controllers.balance", "episodes": 7}
    candidates = plan("CartPole-v1", tmp_path, gamma=0.9, evaluation=evaluation).candidates
    assert [each.name for each in candidates] == ["ppo", "ppo-taught", "ppo-long", "dqn"]
    settings = [each.config["model"]["init_args"] for each in candidates]
    assert {(each["gamma"], each["evaluation"]["episodes"]) for each in settings} == {(0.9, 7)}


def test_a_machine_is_probed_by_doing_nothing(tmp_path):
    actions = []

    class Machine(Orders):
        def step(self, action):
            actions.append(float(action[0]))
            return super().step(action)

    result = plan(partial(Machine, 500), tmp_path, **{"env.max_open": 1})
    assert result.probed_steps == 5
    assert set(actions) == {0}


class Motor(gymnasium.Env):
    """Every step costs, and an overload ends the episode."""

    observation_space, action_space = spaces.Box(-9, 9, (1,)), spaces.Box(-1, 1, (1,))

    def __init__(self, reward=lambda current: -1 - current**2):
        self.reward = reward

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.current, self.steps = self.np_random.uniform(-0.2, 0.2), 0
        return np.float32([self.current]), {}

    def step(self, action):
        self.current, self.steps = 0.8 * self.current + 0.5 * float(action[0]), self.steps + 1
        ends = abs(self.current) > 1, self.steps == 100
        return np.float32([self.current]), self.reward(self.current), *ends, {}


@pytest.mark.parametrize(
    ("reward", "is_a_failure"),
    [
        (lambda x: -1 - x**2, True),
        (lambda x: -1e4 * (abs(x) + 5 * (abs(x) > 1)), True),
        (lambda x: -1.0, False),  # as in Acrobot, where the end is the goal
        (lambda x: abs(x) - 2, False),
        (lambda x: -(x**2) - 1e3 * (abs(x) > 1), False),  # it fails, but that does not pay
    ],
)
def test_where_it_pays_to_fail_early_lasting_ranks_first(reward, is_a_failure, tmp_path):
    result = plan(partial(Motor, reward), tmp_path, steps=60_000)
    assert (result.metric == "mean_length") == is_a_failure
    assert (result.candidates[0].name == "ppo-lasting") == is_a_failure


@pytest.mark.parametrize(("length", "steps"), [(400, 1_200), (40, 1_200), (400, 30_000)])
def test_an_undeclared_limit_gives_the_same_candidates_as_a_declared_one(length, steps, tmp_path):
    def candidates(env, name):
        (folder := tmp_path / name).mkdir()
        found = plan(env, folder, steps).candidates
        return [(each.name, each.config["model"]["init_args"]["gamma"]) for each in found]

    own = partial(toys.Constant, length=length)
    gymnasium.register(name := f"Declared{length}x{steps}-v0", own, max_episode_steps=length)
    assert candidates(own, "own") == candidates(name, "declared")


def test_a_small_budget_says_what_a_larger_one_would_try(tmp_path):
    untried = plan("Pendulum-v1", tmp_path, steps=2_000).untried
    assert untried == "ppo; a new run tries them from about 30,000 steps"
    (tmp_path / "survey.json").unlink()
    assert [x.name for x in plan("Pendulum-v1", tmp_path, steps=30_000).candidates] == [
        "sac",
        "ppo",
    ]


def test_a_body_that_has_to_keep_its_balance_is_not_raced_against_standing_still(tmp_path):
    (candidate,) = plan("InvertedPendulum-v5", tmp_path, steps=30_000).candidates
    assert candidate.config["model"]["init_args"]["gamma"] == pytest.approx(1 - 1 / 140, abs=1e-4)
