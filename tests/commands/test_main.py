import subprocess
import sys

import pytest

from rl_lightning.__main__ import COMMANDS, main


@pytest.mark.parametrize("command", [[], ["fit"], ["evaluate"], ["ui"]])
def test_help_imports_nothing_heavy(command):
    line = [sys.executable, "-X", "importtime", "-m", "rl_lightning", *command, "--help"]
    result = subprocess.run(line, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "rl_lightning.core.errors" in imported
    assert not imported & {"torch", "lightning", "mlflow", "numba"}
    assert result.stdout.startswith(" ".join(["usage: rl-lightning", *command]))


def test_no_command_lists_them_all(capsys):
    assert main([]) == 2
    listed = capsys.readouterr().err.split()
    assert set(COMMANDS) <= set(listed)


def test_a_misspelt_command_gets_the_nearest(capsys):
    assert main(["evalute"]) == 2
    assert capsys.readouterr().err == "error: evalute is not a command; did you mean evaluate?\n"
