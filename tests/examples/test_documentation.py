"""Runs every example in docs/environments.md, in order, as a reader would."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

PAGE = Path(__file__).parents[2] / "docs" / "environments.md"


@pytest.mark.slow
def test_every_example_runs(folder_with_store):
    commands = []
    for language, text in re.findall(r"^```(\w+)\n(.*?)^```", PAGE.read_text(), re.M | re.S):
        if file := re.match(r"# (\w+\.\w+)\n", text):
            Path(file[1]).write_text(text)
        elif language == "python":
            commands.append(["-c", text])
        else:
            commands += [["-m", "rl_lightning", *line.split()[1:]] for line in text.splitlines()]
    assert commands
    for command in commands:
        result = subprocess.run([sys.executable, *command], capture_output=True, text=True)
        assert result.returncode == 0, f"{command}\n{result.stderr}"
