import math

import pytest

from rl_lightning.runs.advice import History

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
