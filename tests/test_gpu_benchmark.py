import re
import subprocess
import sys

import pytest

from benchmarks import gpu, harness


@pytest.mark.slow
def test_it_rehearses_itself_on_the_cpu(graph_cache):
    command = [sys.executable, "-m", "benchmarks.gpu", "--device=cpu"]
    done = subprocess.run(command, cwd=harness.ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("| yes |") == len(gpu.TESTS) + len(gpu.trainings("cpu"))
    assert re.search(r"\| PPO, 16 envs, steps/s \| [\d,]+ \|", done.stdout)
    assert re.search(r"\| 64( \| [\d,]+){3} \|", done.stdout)


@pytest.mark.parametrize(
    ("command", "seconds", "result"),
    [(["no_such_module"], 30, "No module named"), (["timeit", "while 1: pass"], 0.2, "stopped")],
)
def test_a_check_that_fails_or_hangs_is_a_row(command, seconds, result, tmp_path):
    row = gpu.run_check("check", command, tmp_path, seconds)
    assert not row.passed
    assert result in row.result
