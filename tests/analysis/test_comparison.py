import numpy as np

from rl_lightning.analysis import compare
from rl_lightning.analysis.reading import Curve
from tests.analysis.runs import make_run, make_seeds


def test_groups_by_settings_and_ranks_by_interquartile_mean():
    lucky_once = make_seeds([1, 2, 3, 4, 1000], gamma=0.9)
    steady = make_seeds([3, 10, 20, 30, 40], gamma=0.99)
    [comparison] = compare(lucky_once + steady)
    best, other = comparison.groups
    assert (best.label, best.final_return.value) == ("PPO gamma=0.99", 20)
    assert (other.label, other.final_return.value) == ("PPO gamma=0.9", 3)
    assert best.improvement_over(other).value == 18.5 / 25
    assert comparison.differences == ("gamma",)
    assert comparison.warnings == ()


def test_settings_that_only_one_algorithm_has_are_no_difference():
    runs = [make_run(1, clip=0.2, gamma=0.9), make_run(2, algorithm="DQN", tau=1, gamma=0.8)]
    [comparison] = compare(runs)
    assert [group.label for group in comparison.groups] == ["DQN", "PPO"]
    assert comparison.differences == ("algorithm", "gamma")


def test_steps_to_a_threshold():
    [comparison] = compare(make_seeds([100, 200, 10]))
    steps = comparison.groups[0].steps_to(50, comparison.metric)
    assert steps.tolist() == [500, 250, np.inf]


def test_warns_of_failures_budgets_and_few_seeds():
    runs = [make_run(1), make_run(2, steps=2000), make_run(9, 1, status="FAILED", name="broken")]
    [comparison] = compare(runs)
    assert [len(group.runs) for group in comparison.groups] == [1, 1]
    failed, budgets, seeds = comparison.warnings
    assert "failed: broken" in failed
    assert "1,000 to 2,000" in budgets
    assert "Too few seeds" in seeds


def test_a_repeated_seed_counts_once():
    [comparison] = compare([make_run(1, name="first"), make_run(2, name="second")])
    assert comparison.groups[0].returns.tolist() == [2]
    assert "first" in comparison.warnings[0]


def test_fresh_seeds_are_not_pooled_with_the_runs_they_were_chosen_on():
    [comparison] = compare([make_run(9, 0), make_run(5, 1, tags={"sweep.stage": "best"})])
    assert [group.label for group in comparison.groups] == ["PPO", "PPO (fresh seeds)"]


def test_a_sweeps_score_is_the_final_return_until_the_run_trains_on():
    scored, outdated = make_run(10, 0), make_run(10, 1)
    scored.curves["final/mean_return"] = Curve(np.array([1000]), np.array([7.0]))
    outdated.curves["final/mean_return"] = Curve(np.array([500]), np.array([7.0]))
    [comparison] = compare([scored, outdated])
    assert comparison.groups[0].returns.tolist() == [7, 10]
    assert "measured in different ways" in comparison.warnings[-1]


def test_a_schedule_is_one_setting():
    parts = {"kind": "linear", "start": 0.001, "end": 0.0, "steps": None, "fraction": None}
    scheduled = make_run(2, **{f"lr.{part}": value for part, value in parts.items()})
    [comparison] = compare([scheduled, make_run(1, lr=0.00123456789)])
    labels = [group.label for group in comparison.groups]
    assert labels == ["PPO lr=linear 0.001 to 0.0", "PPO lr=0.001235"]
    assert comparison.differences == ("lr",)
