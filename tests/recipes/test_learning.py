"""Every recipe learns, at its shipped settings and seed, through what `fit` runs."""

import numpy as np
import pytest

from benchmarks.recipes import STUDIES, Recipe

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("folder_with_store")]


def study(name):
    return {row: score for row, (score,) in STUDIES[name]([0])}


def test_minimal_ppo_balances_the_pole():
    scores = study("minimal_ppo")
    assert scores["trained"] > 10 * scores["random"]


def test_dqn_balances_the_pole():
    scores = study("dqn")
    assert scores["trained"] > 10 * scores["random"]


def test_reward_streams_catch_most_balls():
    scores = study("reward_streams")
    assert scores["trained"] > 0 > -0.5 > scores["random"]


def test_curiosity_finds_the_goal():
    scores = study("curiosity")
    assert scores["with curiosity"] > 0.9 > 0.1 > scores["random"]


def test_the_student_gains_from_a_teacher_that_sees_the_drift():
    scores = {row: np.mean(each) for row, each in STUDIES["teacher"](range(4))}
    assert scores["teacher"] > scores["student with teacher"] > scores["even selling"] + 1
    assert scores["gain"] > 0.2


def test_the_portfolio_beats_equal_weights_on_held_out_prices():
    scores = study("portfolio")
    assert scores["trained"] > max(scores["equal weights"], scores["random"]) + 3


def test_cue_recall_needs_memory():
    scores = study("memory")
    assert scores["memory: gru"] > 0.99
    assert scores["memory: null"] == pytest.approx(0.25, abs=0.05)


def test_dqn_with_memory_recalls_the_cue():
    assert Recipe("dqn/cue_recall.yaml", 200).scores([0])[0] > 0.98


def test_sac_with_memory_swings_up_without_seeing_the_velocity():
    """With sequences that start from a blank memory, it scores about −1,100."""
    assert Recipe("sac/blind_pendulum.yaml", 30).scores([0])[0] > -500


def test_hindsight_flips_ten_bits_in_few_steps():
    """The best possible is about −4, and never reaching the goal scores −10."""
    assert Recipe("her.yaml", 100).scores([0])[0] > -5


def test_taxi_is_learned_without_an_illegal_action():
    """The study's wrapper raises at the first one, in training or in evaluation."""
    scores = study("masks")
    assert scores["trained"] > 6  # one stuck episode in the hundred would cost 2
    assert scores["random"] < -100
