"""`check_trusted` under its former path."""

from rl_lightning.checkpoints.trust import check_trusted

__all__ = ["check_trusted"]
