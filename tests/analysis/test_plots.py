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


def test_the_title_promises_an_interval_only_where_there_is_one():
    def title(runs):
        return plot_comparison(compare(runs)[0]).get_suptitle()

    assert title(make_seeds([1])) == "Task-v0: one seed"
    assert title(make_seeds([1, 2])) == "Task-v0: interquartile mean and 95% interval"
    assert title(make_seeds([1, 2]) + make_seeds([1], gamma=1)).endswith("several seeds")


def test_success_rate_is_drawn_where_runs_have_it():
    figure = plot_comparison(compare(make_seeds([1], success=0.5))[0])
    labels = [axes.get_ylabel() for axes in figure.axes[::2]]
    assert labels == ["eval/mean_return", "eval/success_rate"]


def test_labels_are_not_read_as_formulas():
    [comparison] = compare(make_seeds([1, 2], note=r"$\oops$") + make_seeds([3], note="b"))
    figure = plot_comparison(comparison)
    figure.savefig(io.BytesIO(), format="png")
    assert len(figure.legends[0].get_texts()) == 2
