"""Imported once by the process from which runs are forked, so that they start at once."""

import importlib

from rl_lightning.core.startup import importing
from rl_lightning.runs.tracking.mlflow_internals import import_database_store

with importing("rl_lightning.sweep.worker"):
    import torch

    importlib.import_module("rl_lightning.sweep.config_checks")
    importlib.import_module("rl_lightning.sweep.worker")
    import_database_store()
    torch.optim.SGD([torch.zeros(1)])  # a process's first optimizer imports torch's compiler
