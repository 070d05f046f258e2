import math

import pytest

from benchmarks.advice import FAULTS, fit, try_advice
from rl_lightning.runs.advice import History

pytestmark = pytest.mark.usefixtures("folder_with_store")

QUICK = ("The updates are too large", "Greedy actions score far below")


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(x, id=x.alarm, marks=() if x.alarm in QUICK else pytest.mark.slow)
        for x in FAULTS
    ],
)
def test_a_fault_is_named_and_the_suggested_fix_helps(case):
    faulty, mended = try_advice(case, seed=0)
    assert mended is not None, faulty.advice
    assert mended.score > faulty.score


def test_a_healthy_run_gets_no_advice():
    outcomes = [fit("ppo.yaml", seed=seed) for seed in range(5)]
    healthy = [(each.verdict, each.advice) for each in outcomes if each.score >= 475]
    assert len(healthy) >= 4  # about one run in ten ends in a dip
    assert all(each == ("better", []) for each in healthy)


NAME = "policy/entropy"


def ramp(reports, history=None, first=0):
    history = history or History()
    for step in range(first, reports):
        history.add(100 * step, {NAME: step})
    return history


@pytest.mark.parametrize("reports", [40, 300, 5_000])
def test_a_curve_stays_short_and_keeps_every_part_of_the_run(reports):
    history = ramp(reports)
    assert len(history.values(NAME)) == min(reports, 50)
    assert history.values(NAME)[0] == 0
    assert history.total(NAME) == pytest.approx(sum(range(reports)))
    for start in (0, 0.25, 0.5, 0.75):
        mean = history.mean(NAME, start, start + 0.25)
        assert mean / reports == pytest.approx(start + 0.125, abs=0.03)


def test_a_saved_curve_carries_on_as_it_would_have():
    assert ramp(300, History(ramp(120).points), first=120).points == ramp(300).points


def test_a_value_that_is_not_finite_spoils_no_other():
    history = History()
    for step in range(200):
        history.add(step, {NAME: math.nan if step % 2 else 1.0})
    assert history.values(NAME).tolist() == [1.0] * 50
