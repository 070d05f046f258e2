import re
import sys

import pytest

from rl_lightning.runs.training import train
from tests.fitting import tiny

pytestmark = pytest.mark.usefixtures("folder_with_store")

STATUS = r"return [\d.]+, eval [\d.]+, [\d,]+ steps/s, 00:00 left"


def test_a_pipe_gets_plain_lines(capsys):
    train(tiny())
    output = capsys.readouterr().out
    assert output.startswith(" 25% 64/256 steps, ")
    assert re.fullmatch(f"100% 256/256 steps, {STATUS}", output.splitlines()[-1])
    assert not set(output) & set("\r\x1b")


def test_a_terminal_gets_one_bar(capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    train(tiny())
    output = capsys.readouterr().out
    assert output.count("\n") == 1
    assert re.fullmatch(rf"100%\|.+\| 256/256, {STATUS}\s*", output.split("\r")[-1])


def test_quiet_prints_nothing(capsys):
    train(tiny(), quiet=True)
    assert capsys.readouterr() == ("", "")
