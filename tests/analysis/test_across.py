import json

import pytest

from rl_lightning.analysis import as_json, as_text, compare
from rl_lightning.analysis.across import across_environments
from rl_lightning.analysis.plots import as_pdf
from rl_lightning.analysis.reports import as_latex
from tests.analysis.runs import make_seeds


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
