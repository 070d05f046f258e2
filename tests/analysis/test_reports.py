import csv
import io
import json

import pytest

from rl_lightning.analysis import as_csv, as_json, as_markdown, as_text, compare
from tests.analysis.runs import make_run, make_seeds

RUNS = make_seeds([100, 200, 300], gamma=0.9) + make_seeds([-10, 20, 200], gamma=0.5)


def test_every_format_holds_the_same_figures():
    comparisons = compare(RUNS, threshold=100)
    best, other = json.loads(as_json(comparisons))[0]["groups"]
    assert (best["iqm"], best["steps_to_threshold"], best["seconds"]) == (200, 500, 10)
    assert (other["steps_to_threshold"], other["reached_threshold"]) == (None, 1)
    assert other["p_best"] == pytest.approx(7.5 / 9)
    rows = list(csv.DictReader(io.StringIO(as_csv(comparisons))))
    assert [(row["iqm"], row["setting.gamma"]) for row in rows] == [
        ("200.0", "0.9"),
        ("70.0", "0.5"),
    ]
    for text in (as_text(comparisons), as_markdown(comparisons)):
        for figure in ("200.0 (100.0 to 300.0)", "500 (3/3)", "- (1/3)", "0.83 ("):
            assert figure in text


def test_success_rate_is_shown_where_runs_have_it():
    assert "success" not in as_text(compare(RUNS))
    runs = [make_run(30, 0, success=0.25), make_run(50, 1, success=1), make_run(9, gamma=1)]
    header, best, _ = as_text(compare(runs)).split("\n\n")[1].splitlines()
    assert best[header.index("success rate") :].startswith("0.625 ")
    ranked = compare(runs, metric="success_rate", threshold=0.5)
    assert "IQM success rate" in as_markdown(ranked)
    [group] = json.loads(as_json(ranked))[0]["groups"]
    figures = [group[key] for key in ("iqm", "success_rate", "mean_return", "reached_threshold")]
    assert figures == [0.625, 0.625, 40, 1]


def test_names_stay_text():
    name = '=HYPERLINK("x") <b>|*a*\n\x1b[31m'
    comparisons = compare([make_run(-1, name=name, note="@x"), make_run(-2, note=-5)])
    first, second = csv.DictReader(io.StringIO(as_csv(comparisons)))
    assert first["runs"].startswith('\'=HYPERLINK("x")')
    assert (first["setting.note"], second["setting.note"], first["iqm"]) == ("'@x", "-5", "-1.0")
    assert r'| =HYPERLINK("x") &lt;b&gt;\|\*a\*\\n\\x1b\[31m |' in as_markdown(comparisons)
    assert json.loads(as_json(comparisons))[0]["groups"][0]["runs"][0]["name"] == name
    assert "\x1b" not in as_text(compare([make_run(1, name=name, status="FAILED")]))
