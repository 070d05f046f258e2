"""The two tanks as a real FMU, which PythonFMU builds."""

import subprocess
import sys
from pathlib import Path

SOURCE = """
from pythonfmu import Fmi2Causality, Fmi2Slave, Fmi2Variability, Real


class Tanks(Fmi2Slave):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.pump, self.upper, self.lower = 0.0, 0.0, 0.0
        self.start_level, self.bursts_at = 0.3, 2.0
        self.register_variable(Real("pump", causality=Fmi2Causality.input))
        for name in ("upper", "lower"):
            self.register_variable(Real(name, causality=Fmi2Causality.output))
        for name in ("start_level", "bursts_at"):
            fixed = {"causality": Fmi2Causality.parameter, "variability": Fmi2Variability.fixed}
            self.register_variable(Real(name, **fixed))

    def exit_initialization_mode(self):
        self.upper = self.lower = self.start_level

    def do_step(self, time, seconds):
        between, out = 0.04 * self.upper**0.5, 0.04 * self.lower**0.5
        self.upper = min(max(self.upper + seconds * (0.04 * self.pump - between), 0.0), 1.0)
        self.lower = min(max(self.lower + seconds * (between - out), 0.0), 1.0)
        return self.upper < self.bursts_at
"""


def reward(outputs, references):
    return -abs(references["lower"] - outputs["lower"])


def rewritten(source, target, change):
    """A copy of an FMU in which `change(name, content)` gives each file, or None to drop it."""
    import zipfile

    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w") as new:
        for name in old.namelist():
            if (content := change(name, old.read(name))) is not None:
                new.writestr(name, content)
    return target


def build(folder):
    script = Path(folder, "tanks_model.py")
    script.write_text(SOURCE)
    command = [sys.executable, "-m", "pythonfmu", "build", "-f", script, "-d", Path(folder, "bare")]
    subprocess.run(command, check=True, capture_output=True)

    def with_bounds(name, content):  # which PythonFMU cannot declare
        is_description = name == "modelDescription.xml"
        return (
            content.replace(b"<Real ", b'<Real min="0" max="1" ', 1) if is_description else content
        )

    return rewritten(Path(folder, "bare", "Tanks.fmu"), Path(folder, "Tanks.fmu"), with_bounds)


def settings(path, **changes):
    return {
        "path": str(path),
        "step": 4,
        "stop": 400,
        "substeps": 4,
        "reward": f"{__name__}.reward",
        "start": {"start_level": [0.1, 0.6]},
        "references": {"lower": [0.1, 0.6]},
    } | changes
