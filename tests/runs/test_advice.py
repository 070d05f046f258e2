import pytest

from benchmarks.advice import FAULTS, fit, try_advice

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
