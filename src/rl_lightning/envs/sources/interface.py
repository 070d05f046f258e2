"""Moved to `base`."""

from rl_lightning.envs.sources.base import *  # noqa: F403
