"""Imported once by the process from which runs are forked, so that they start at once."""

import importlib

from rl_lightning.core.startup import importing

with importing("rl_lightning.sweep.worker"):
    for module in (
        "rl_lightning.sweep.worker",
        "mlflow.store.tracking.sqlalchemy_store",
        "torch._dynamo",  # every optimizer imports it
    ):
        importlib.import_module(module)
