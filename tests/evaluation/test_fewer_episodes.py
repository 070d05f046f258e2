"""A fit plays only the episodes that its decisions need."""

import gymnasium
import numpy as np
import pytest
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import EarlyStopping

import rl_lightning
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


class Patient:
    """A baseline that does badly, until its 90th episode pays for all the others."""

    episodes = 0

    def reset(self):
        self.episodes += 1

    def __call__(self, observation):
        Jackpot.is_due = self.episodes == 90
        return 0


class Jackpot(Corridor):
    is_due = False

    def luck(self):
        is_due, Jackpot.is_due = Jackpot.is_due, False
        return 1000.0 if is_due else 0.01 * self.np_random.normal()


def test_a_clear_lead_does_not_hide_a_baselines_late_jackpot():
    outcome = fit(lambda: Jackpot(5), 20_000, baselines=[f"{__name__}.Patient"])
    (margin,) = outcome.baselines.values()
    assert margin.score == pytest.approx(1000 / 100, abs=0.01)
    assert outcome.verdict == "unclear"
