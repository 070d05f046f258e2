import json

import numpy as np
import pytest

from rl_lightning.analysis import as_json, as_text, compare
from rl_lightning.analysis.comparison import across_environments
from rl_lightning.analysis.logged_run import Curve
from rl_lightning.analysis.plots import as_pdf
from rl_lightning.analysis.reports import as_latex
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


def test_greedy_scores_are_not_ranked_against_those_of_training():
    runs = [make_run(10, 0), make_run(10, 1)]
    for run, trained in zip(runs, (4.0, 6.0), strict=True):
        run.curves["rollout/episode_return"] = Curve(np.array([1000]), np.array([trained]))
    del runs[1].curves["eval/mean_return"]
    [comparison] = compare(runs)
    assert comparison.groups[0].returns.tolist() == [4, 6]
    assert "Scores are of training episodes" in comparison.warnings[-1]


def test_groups_are_ranked_by_the_metric_that_was_asked_for_or_that_the_runs_chose():
    def ranking(metric=None, **params):
        runs = [
            make_run(100, success=0.2, gamma=1, **params),
            make_run(1, success=0.8, gamma=2, **params),
            make_run(5, success=0.8, gamma=3, **params),
        ]
        [comparison] = compare(runs, metric=metric)
        return comparison.metric, [group.settings["gamma"] for group in comparison.groups]

    chosen = {"evaluation.metric": "success_rate"}
    assert ranking() == ranking("mean_return", **chosen) == ("eval/mean_return", ["1", "3", "2"])
    assert ranking("success_rate") == ranking(**chosen) == ("eval/success_rate", ["3", "2", "1"])


def test_a_run_without_the_metric_is_left_out():
    runs = [make_run(1, 0, success=0.5), make_run(2, 1, name="older")]
    [comparison] = compare(runs, metric="success_rate")
    assert comparison.groups[0].score.value == 0.5
    assert comparison.warnings[0] == "Left out, without success_rate: older."


def test_a_limit_counts_only_where_it_cut_a_run_short():
    def group_sizes(*runs):
        return sorted(len(group.runs) for group in compare(runs)[0].groups)

    limit = {"trainer.max_time": "00:01:00:00"}
    free, in_time = make_run(1, 0), make_run(1, 1, **limit)
    cut = make_run(1, 2, steps=800, total_steps=1000, **limit)
    assert group_sizes(free, in_time) == [2]
    assert group_sizes(in_time, cut) == [2]
    assert group_sizes(free, cut) == [1, 1]


def test_a_setting_that_was_changed_and_changed_back_is_not_the_same():
    resumes = {
        "resumed.at_step_500": "from a.ckpt; gamma: 0.9 -> 0.99; evaluation.episodes: 5 -> 9",
        "resumed.at_step_90": "from a.ckpt; gamma: 0.99 -> 0.9",
    }
    [comparison] = compare([make_run(2, 0, gamma=0.99, tags=resumes), make_run(1, 1, gamma=0.99)])
    gammas = [group.settings["gamma"] for group in comparison.groups]
    assert gammas == ["0.99 then 0.9 at 90 then 0.99 at 500", "0.99"]
    assert comparison.differences == ("gamma",)


def test_a_longer_budget_is_flagged_where_a_schedule_follows_it():
    resumed = {"resumed.at_step_500": "from a.ckpt; total_steps: 500 -> 1000"}
    schedule = {"lr.kind": "linear", "lr.steps": None}
    for params, is_flagged in (({}, False), (schedule, True)):
        [comparison] = compare([make_run(1, 0, tags=resumed, **params), make_run(1, 1, **params)])
        assert len(comparison.groups) == 1
        assert any("schedules" in text for text in comparison.warnings) == is_flagged


def test_fine_tuned_seeds_pool_if_their_parents_differ_only_in_seed():
    runs = [
        make_run(1, seed, init_from=f"{parent}-seed{seed}/last.ckpt")
        for parent in ("bc", "ppo")
        for seed in range(2)
    ]
    assert [len(group.runs) for group in compare(runs)[0].groups] == [2, 2]


def test_a_schedule_is_one_setting():
    parts = {"kind": "linear", "start": 0.001, "end": 0.0, "steps": None, "fraction": None}
    scheduled = make_run(2, **{f"lr.{part}": value for part, value in parts.items()})
    [comparison] = compare([scheduled, make_run(1, lr=0.00123456789)])
    labels = [group.label for group in comparison.groups]
    assert labels == ["PPO lr=linear 0.001 to 0.0", "PPO lr=0.001235"]
    assert comparison.differences == ("lr",)


def on_two_envs(unit=1.0, name="b"):
    """Normalised, `a` scores 1, 1 and 0.5, 0; the other 0, 0.5 and 1, 1 with a seed to spare."""
    large = {"env.id": "Large-v0", "total_steps": 999}
    return compare(
        [
            *make_seeds([10, 10], kind="a"),
            *make_seeds([0, 5], kind=name),
            *make_seeds([-50 * unit, -100 * unit], kind="a", **large),
            *make_seeds([0, 0, -100 * unit], kind=name, **large),
            *make_seeds([1, 1], kind="on one env only"),
        ]
    )


@pytest.mark.parametrize("unit", [1e-3, 1e6])
def test_each_env_weighs_the_same_whatever_its_unit_and_seeds(unit):
    comparisons = on_two_envs(unit)
    scores = {x.label: (x.seeds, x.score.value) for x in across_environments(comparisons)}
    assert scores == {"PPO kind=a": (2, 0.75), "PPO kind=b": (2, 0.75)}
    assert "Across environments" in as_text(comparisons)
    groups = json.loads(as_json(comparisons))[1]["groups"]
    assert [group["normalized_iqm"] for group in groups] == [0.75, 0.75, None]


def test_one_env_has_no_such_score():
    assert across_environments(compare(make_seeds([1, 2]))) == []


def test_a_label_stays_text_in_latex_and_pdf():
    comparisons = on_two_envs(name=r"\input{x}$_&%")
    latex = as_latex(comparisons)
    assert latex.count(r"\begin{table}") == 3
    assert r"kind=\textbackslash{}input\{x\}\$\_\&\%" in latex
    assert b"/Count 3" in as_pdf(comparisons)
