import subprocess
import sys

import pytest

START = "import sys\nfrom rl_lightning.core.startup import importing\n"


def run(code):
    subprocess.run([sys.executable, "-c", START + code], check=True)


def test_lightning_loads_without_scipys_statistics_which_still_load_afterwards():
    run(
        "with importing('lightning'):\n"
        "    import lightning\n"
        "assert not {'scipy.signal', 'scipy.stats'} & sys.modules.keys()\n"
        "import scipy.signal\n"
        "assert list(scipy.signal.convolve([1, 1], [1, 1])) == [1, 2, 1]"
    )


@pytest.mark.parametrize(
    "name", ["scipy.signal import lfilter", "scipy.signal.windows import hann"]
)
def test_a_library_that_uses_scipy_signal_while_it_loads_gets_the_real_one(name):
    run(f"with importing('a_library'):\n    from {name} as function\nassert callable(function)")
