import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rl_lightning import InputError, Schedule
from rl_lightning.core.schedules import crossings, value_at


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        (0.3, 0.3),
        (Schedule(kind="constant", start=0.3), 0.3),
        (Schedule(start=1.0), 0.75),
        (Schedule(start=0.4, end=1.0, fraction=0.5), 0.7),
        (Schedule(start=1.0, end=0.1, steps=10), 0.1),
        (Schedule(kind="exponential", start=0.9, end=0.05, steps=1000), 0.05 + 0.85 / math.e),
    ],
)
def test_values(schedule, expected):
    assert value_at(schedule, 1000, 4000) == pytest.approx(expected)


def test_two_durations_are_refused():
    with pytest.raises(InputError, match="steps: contradicts fraction"):
        Schedule(start=1, steps=10, fraction=0.5)


@settings(derandomize=True)
@given(stride=st.integers(1, 50), interval=st.integers(1, 50))
def test_crossings_add_up(stride, interval):
    fired = sum(crossings(step, step + stride, interval) for step in range(0, 20 * stride, stride))
    assert fired == 20 * stride // interval


def test_a_cosine_falls_by_half_a_wave_and_then_stays():
    schedule = Schedule(kind="cosine", start=3, end=1, steps=300)
    values = [value_at(schedule, step, 1000) for step in (0, 100, 150, 300, 450)]
    assert values == pytest.approx([3, 2.5, 2, 1, 1])
