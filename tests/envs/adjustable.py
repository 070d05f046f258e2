"""Environments for workers, which start quickly only if their module imports no torch."""

import os

from tests import toys


class Levels(toys.Constant):
    """Pays its level, and succeeds below level 3."""

    level = 0

    def __init__(self):
        super().__init__(length=2)

    def step(self, action):
        observation, _, *ends, _ = super().step(action)
        success = {"is_success": True} if self.level < 3 else {}
        return observation, float(self.level), *ends, {"stats": {"level": self.level}} | success

    def doubled(self, plus=0):
        return 2 * self.level + plus

    def state_dict(self):
        return {"time": self.time}

    def load_state_dict(self, state):
        vars(self).update(state)


class Placed(toys.Counter):
    def __init__(self, lock=None):
        super().__init__()

    def process(self):
        return os.getpid()
