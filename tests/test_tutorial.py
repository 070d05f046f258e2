"""The files and commands of docs/tutorial.md, as written."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

TUTORIAL = (Path(__file__).parents[1] / "docs/tutorial.md").read_text("utf-8")
UNINSTALLED = 'hash rl-lightning 2>&- || rl-lightning() { python -m rl_lightning "$@"; }\n'


@pytest.mark.slow
def test_tutorial(tmp_path):
    for name, code in re.findall(r"as `(\w+\.py)`:\n\n```python\n(.*?)```", TUTORIAL, re.DOTALL):
        (tmp_path / name).write_text(code, "utf-8")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    for commands in re.findall(r"```bash\n(.*?)```", TUTORIAL, re.DOTALL):
        environment = os.environ | {"PATH": path}
        if commands.startswith("python"):  # the last step promises to need neither
            for module in ("torch", "rl_lightning"):
                (tmp_path / f"{module}.py").write_text("raise ImportError")
        result = subprocess.run(
            ["bash", "-ec", UNINSTALLED + commands],
            cwd=tmp_path,
            env=environment,
            text=True,
            capture_output=True,
        )
        print(commands, result.stdout, result.stderr, sep="")
        assert result.returncode == 0

    cold, right, warm = map(float, re.findall(r"([\d.]+) kW", result.stdout))
    assert 5 >= cold > right > warm >= 0
    assert "(fresh seeds) | 5 |" in (tmp_path / "results.md").read_text()
    assert (tmp_path / "first.mp4").stat().st_size > 0
