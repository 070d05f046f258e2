import sys
from pathlib import Path

import nbclient
import nbformat
import pytest

from rl_lightning.callbacks.live_plot import LivePlot
from rl_lightning.core.errors import InputError
from rl_lightning.runs.training import train
from tests.fitting import curve, tiny

NOTEBOOK = Path(__file__).parents[2] / "examples/live_plot.ipynb"


def test_draws_what_was_logged(folder_with_store):
    plot = LivePlot()
    outcome = train(tiny(), callbacks=[plot], quiet=True)
    lines = [line for axes in plot.figure().axes for line in axes.lines]
    assert len(lines) == 3
    for line in lines:
        assert list(zip(*line.get_data(), strict=True)) == curve(outcome.run_id, line.get_label())


def test_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "IPython.display", None)
    with pytest.raises(InputError, match=r"\[notebook\]"):
        LivePlot()


@pytest.mark.slow
def test_the_notebook_shows_one_plot_and_a_trained_policy(empty_folder):
    notebook = nbclient.execute(nbformat.read(NOTEBOOK, 4), timeout=300)
    training, playing = (cell.outputs for cell in notebook.cells if cell.cell_type == "code")
    assert sum("image/png" in output.get("data", {}) for output in training) == 1
    assert float(playing[-1].data["text/plain"]) > 100
    assert not list(Path().iterdir())
