"""Every variant on two gloo ranks."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from rl_lightning import InputError
from tests.algorithms.running import VARIANTS, fit, variant


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [*torchrun, *loopback, "-m", "tests.algorithms.ranks", folder]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True, timeout=500)
    return folder


def test_ranks_agree_on_all_but_their_data_and_resume_exactly(folder):
    """One test, so that parallel test workers do not each start the ranks."""
    ranks = [torch.load(folder / f"rank{rank}.pt") for rank in range(2)]
    for name in VARIANTS:
        first, second = (rank[name] for rank in ranks)
        for weights in (second["whole"], first["resumed"], second["resumed"]):
            torch.testing.assert_close(weights, first["whole"], rtol=0, atol=0, msg=name)
        assert first["steps"] == second["steps"] == [32, 64, 96, 128], name
        assert first["reports"] == second["reports"], name
        assert not torch.equal(first["seen"], second["seen"]), name
    torch.testing.assert_close(*(rank["teams"] for rank in ranks), rtol=0, atol=0)
    assert ranks[0]["ppo"]["whole"]["policy.normalizer.moments.0.count"] == 128
    with pytest.raises(InputError, match=r"trainer\.devices"):
        fit(variant("ppo"), ckpt_path=folder / "ppo.ckpt")
