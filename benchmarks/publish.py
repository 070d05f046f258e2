"""Runs the benchmarks behind blocks of docs/results.md, and puts the tables that they print there.

python -m benchmarks.publish NAME ... FOLDER

Those that keep their scores in FOLDER carry on from them.
"""

import argparse
import re
import subprocess
import sys
from pathlib import Path

DOCS = Path(__file__).resolve().parents[1] / "docs"
COMMANDS = {
    **{x: f"untuned FOLDER --studies {x}" for x in ("known", "applied", "held_out", "units")},
    **{x: f"{x} FOLDER" for x in ("reach", "limits", "multi_agent", "targets")},
    **{
        x: x for x in ("recipes", "logged_data", "fine_tuning", "speed", "fast_paths", "simulators")
    },
    **{
        x: f"robots FOLDER --studies {x}"
        for x in ("many_envs", "symmetry", "pixels", "walkers", "gait")
    },
    **{x: f"plants FOLDER --studies {x}" for x in ("control", "lateness", "attach")},
    "table": "results FOLDER",
    "compiled": "results FOLDER --compile",
    "teacher": "recipes teacher --seeds 20 --first_seed 100",
    "advice": "advice --seeds 3 --first_seed 100",
    "estimates": "estimates --seeds 1",
    "startup": "startup --rounds 3",
    **{x: x for x in ("default_run", "interfaces")},
    "evaluation": "evaluation --first_seed 1000",
}


def replace_block(name: str, printed: str) -> None:
    tables = "\n".join(re.findall(r"(?:^\|.*\n)+", f"{printed}\n", re.MULTILINE))
    start, end = f"<!-- {name} -->\n", f"<!-- end of {name} -->"
    before, _, rest = (DOCS / "results.md").read_text("utf-8").partition(start)
    (DOCS / "results.md").write_text(before + start + tables + rest[rest.index(end) :], "utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="+", choices=COMMANDS)
    parser.add_argument("folder", type=Path)
    options = parser.parse_args()
    for name in options.names:
        module, *words = COMMANDS[name].split()
        words = [str(options.folder) if word == "FOLDER" else word for word in words]
        command = [sys.executable, "-m", f"benchmarks.{module}", *words]
        replace_block(name, subprocess.check_output(command, text=True))


if __name__ == "__main__":
    main()
