"""Training one config over seeds, a grid or a search."""

from rl_lightning.sweep.definition import Range, Sweep
from rl_lightning.sweep.executor import Stopped
from rl_lightning.sweep.stages import Summary, run_sweep

__all__ = ["Range", "Stopped", "Summary", "Sweep", "run_sweep"]
