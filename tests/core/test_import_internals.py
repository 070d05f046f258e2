import subprocess
import sys

import pytest

START = """
import sys
from rl_lightning.core.startup import importing
with importing("lightning"):
    import lightning, torch
"""
DEFERRED = {"scipy.signal", "scipy.stats", "matplotlib", "pandas", "sympy", "torch._dynamo.utils"}


def run(code):
    subprocess.run([sys.executable, "-c", START + code], check=True)


def test_a_whole_fit_loads_none_of_them_and_each_still_works_afterwards(folder_with_store):
    run(f"""
from rl_lightning.__main__ import main
assert main(["fit", "--config=ppo.yaml", "--model.total_steps=1024"]) == 0
assert not (loaded := {DEFERRED} & sys.modules.keys()), loaded

from scipy.signal.windows import hann
import scipy.signal
assert list(scipy.signal.convolve([1, 1], [1, 1])) == [1, 2, 1] and hann(3)[1] == 1

import mlflow, pandas
table = pandas.DataFrame(dict(a=[1.0]))
assert mlflow.models.infer_signature(table).inputs.input_names() == ["a"]
assert mlflow.data.from_pandas(table).df is table

import torchmetrics
figure, axes = torchmetrics.MeanMetric().plot(torch.tensor(1.0))
assert type(figure).__name__ == "Figure"

from lightning.fabric.wrappers import OptimizedModule
layer = torch.nn.Linear(1, 1)
assert not isinstance(layer, OptimizedModule)
hidden = torch.compiler.disable(lambda: torch.compiler.is_dynamo_compiling())
assert hidden() is False
assert isinstance(torch.compile(layer, backend="eager"), OptimizedModule)
assert torch.compile(lambda x: x + hidden(), backend="eager")(torch.zeros(())) == 0
""")


@pytest.mark.parametrize("first", ["import torch._dynamo.utils", "from torch._dynamo import utils"])
def test_a_submodule_that_comes_first_is_loaded_once(first):
    run(f"""{first}
from torch._dynamo import convert_frame, utils
assert utils is sys.modules["torch._dynamo.utils"] and convert_frame.counters is utils.counters
""")
