"""A fit plays only the episodes that its decisions need."""

import gymnasium
import numpy as np
import pytest
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import EarlyStopping

import rl_lightning
from rl_lightning.evaluation.score import is_settled
from tests.fitting import saved


class Corridor(gymnasium.Env):
    """Pays the action at each step. Its subclasses each hide chance in another place."""

    observation_space = gymnasium.spaces.Box(0, 1, (1,))
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, length=500):
        self.length = length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return np.zeros(1, np.float32), {}

    def luck(self):
        return 0.0

    def step(self, action):
        self.time += 1
        is_over = self.time == self.length
        reward = float(action) + (self.luck() if is_over else 0.0)
        return np.full(1, self.time / self.length, np.float32), reward, is_over, False, {}


class RareDraw(Corridor):
    def luck(self):
        return float(self.np_random.random() < 1e-9)


class GlobalDraw(Corridor):
    def luck(self):
        return float(np.random.random() < 1e-9)


class OwnGenerator(Corridor):
    def __init__(self, length=500):
        super().__init__(length)
        self.rng = np.random.default_rng(0)


class ClassGenerator(Corridor):
    rng = np.random.default_rng(0)


class ReadsItsSeed(Corridor):
    def reset(self, *, seed=None, options=None):
        self.goal = seed
        return super().reset(seed=seed)


class HiddenNoise(Corridor):
    def luck(self):
        return np.random.default_rng().normal()


class Evaluations(Callback):
    def __init__(self):
        self.steps = []

    def on_report(self, trainer, algorithm, metrics):
        if "eval/mean_return" in metrics:
            self.steps.append(algorithm.env_steps)


def fit(env, steps=256, callbacks=(), resume=None, **evaluation):
    settings = {
        "env": {"factory": env, "num_envs": 8},
        "total_steps": steps,
        "network": {"hidden_sizes": [8]},
        "rollout": {"steps": 250 if steps > 256 else 32, "epochs": 1, "minibatch_size": None},
        "runtime": {"epoch_steps": 10_000},
        "evaluation": {"baselines": [], **evaluation},
    }
    config = {"model": {"class_path": "PPO", "init_args": settings}, "trainer": {"logger": False}}
    config |= {"ckpt_path": str(resume)} if resume else {"seed_everything": 0}
    return rl_lightning.train(config, callbacks=callbacks, quiet=True)


pytestmark = pytest.mark.usefixtures("empty_folder")


def test_a_deterministic_env_plays_an_episode_until_it_has_seen_it_repeat():
    outcome = fit(Corridor)
    # The evaluation stops after 2,000 repeated steps, and the verdict plays nothing.
    assert outcome.evaluation_steps == 10 * 2 + 5 * 500
    assert outcome.best_score == rl_lightning.evaluate(outcome.checkpoint, Corridor, 2).mean_return


@pytest.mark.parametrize(
    "env", [RareDraw, GlobalDraw, OwnGenerator, ClassGenerator, ReadsItsSeed, HiddenNoise]
)
def test_an_env_that_may_be_random_plays_every_episode(env):
    assert fit(env).evaluation_steps >= 20 * 500


def test_sampled_actions_play_every_episode():
    assert fit(Corridor, deterministic=False).evaluation_steps >= 20 * 500


@pytest.mark.parametrize(("is_slippery", "repeats"), [(False, True), (True, False)])
def test_a_table_with_one_outcome_for_each_action_is_deterministic(is_slippery, repeats):
    def cliff():
        return gymnasium.make("CliffWalking-v1", is_slippery=is_slippery, max_episode_steps=1_000)

    outcome = fit(cliff)
    assert (outcome.evaluation_steps < 10 * outcome.evaluation["mean_length"]) == repeats


def test_costly_evaluations_are_skipped_and_a_resume_skips_the_same():
    fit(RareDraw, 80_000, [whole := Evaluations()])
    # Each costs 5,000 steps, of the 15% that it may spend on 10,100 of training.
    assert whole.steps == [10_000, 70_000, 80_000]

    class Stop(Callback):
        def on_report(self, trainer, algorithm, metrics):
            trainer.should_stop |= algorithm.env_steps == 30_000

    first = fit(RareDraw, 80_000, [Stop()])
    assert saved(first.checkpoint)["rl_lightning"]["env_steps"] == 30_000
    fit(RareDraw, 80_000, [rest := Evaluations()], resume=first.checkpoint)
    assert rest.steps == whole.steps[1:]


@pytest.mark.parametrize(
    ("evaluation", "callbacks"),
    [
        ({"every": 10_000}, []),
        ({"stop_at": 1e9}, []),
        ({}, [EarlyStopping("eval/mean_return", patience=9, mode="max")]),
    ],
)
def test_evaluations_stay_regular_if_they_are_asked_or_waited_for(evaluation, callbacks):
    fit(RareDraw, 30_000, [seen := Evaluations(), *callbacks], **evaluation)
    assert seen.steps == [10_000, 20_000, 30_000]


def nothing(observation):
    return 0


class Lottery(Corridor):
    """Each sum of actions has its own prize, so luck does not cancel between two players."""

    def __init__(self, prize):
        super().__init__(5)
        self.prize = prize

    def reset(self, *, seed=None, options=None):
        self.total = 0
        return super().reset(seed=seed)

    def step(self, action):
        self.total += action
        return super().step(action)

    def luck(self):
        return self.prize * self.np_random.normal(size=6)[self.total]


@pytest.mark.parametrize(("prize", "stops"), [(0.1, True), (10, False)])
def test_a_baseline_stops_at_a_clear_lead_and_the_policy_never_does(prize, stops):
    outcome = fit(lambda: Lottery(prize), 20_000, baselines=[f"{__name__}.nothing"])
    assert "on 100 fresh episodes" in outcome.findings["Score"]
    assert ("on the first 40" in outcome.findings["Baselines"]) == stops
    assert outcome.verdict == "better" or not stops


def test_stopping_early_adds_next_to_no_false_leads():
    rng = np.random.default_rng(0)
    assert not any(is_settled(*rng.normal(size=(2, 40))) for _ in range(300))
    assert is_settled(rng.normal(3, 1, 40), rng.normal(0, 1, 40))
    # A steady small lead does not outweigh the disaster that both players are seen to risk.
    theirs = np.r_[np.zeros(39), -100]
    assert not is_settled(theirs + 1, theirs)
    # Nor one that the policy meets only in its later episodes.
    theirs = rng.normal(0, 0.1, 40)
    assert is_settled(np.ones(100), theirs)
    assert not is_settled(np.r_[np.ones(99), -100], theirs)
    # A baseline that has met no reward yet may still find a large one.
    assert not is_settled(np.ones(100), np.zeros(40))
