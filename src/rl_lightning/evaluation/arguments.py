"""Moved to `preparation`."""

from rl_lightning.evaluation.preparation import *  # noqa: F403
