"""An algorithm with an argument of its own, as a researcher writes one."""

from rl_lightning import PPO


class Beta(PPO):
    def __init__(self, beta=0.1, **kwargs):
        super().__init__(**kwargs)
        self.beta = beta


BETA = "--model.class_path=tests.analysis.subclass.Beta"
