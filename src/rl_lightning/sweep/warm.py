"""Imported once by the process from which runs are forked, so that they start at once."""

import importlib

from rl_lightning.core.jit import load_numba
from rl_lightning.core.startup import importing
from rl_lightning.runs.tracking.mlflow_internals import import_database_store

with importing("lightning"):
    importlib.import_module("rl_lightning.sweep.config_checks")
    importlib.import_module("rl_lightning.sweep.worker")
    importlib.import_module("scipy.special")
    import_database_store()
    load_numba()
