import io

import numpy as np

from rl_lightning.analysis import compare, plot_comparison
from rl_lightning.analysis.plots import curve_band
from tests.analysis.runs import make_seeds


def test_a_band_ends_at_the_final_estimate():
    [comparison] = compare(make_seeds([0, 10, 20, 30, 100]))
    [group] = comparison.groups
    by_steps = curve_band(group, comparison.metric, "steps")
    by_time = curve_band(group, comparison.metric, "seconds")
    assert (by_steps.x[-1], by_time.x[-1], by_steps.middle[-1]) == (1000, 10, 20)
    assert (by_steps.low < by_steps.middle).all()
    assert (by_steps.middle < by_steps.high).all()
    np.testing.assert_allclose(by_time.middle, by_steps.middle)


def test_labels_are_not_read_as_formulas():
    [comparison] = compare(make_seeds([1, 2], note=r"$\oops$") + make_seeds([3], note="b"))
    figure = plot_comparison(comparison)
    figure.savefig(io.BytesIO(), format="png")
    assert len(figure.legends[0].get_texts()) == 2
