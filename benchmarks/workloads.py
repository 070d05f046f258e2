"""What is trained, in terms that every contender can follow."""

from dataclasses import dataclass, replace
from typing import Literal

GAMMA = 0.99
GAE_LAMBDA = 0.95
CLIP_RANGE = 0.2
VALUE_WEIGHT = 0.5
GRADIENT_CLIP = {"PPO": 0.5, "A2C": 0.5, "DQN": 10.0, "SAC": None}
TARGET_TAU = 0.005  # SAC; DQN copies its network once a cycle
FINAL_EPSILON = 0.04
EXPLORATION_SHARE = 0.5  # of the budget, for epsilon to fall


@dataclass(frozen=True, kw_only=True)
class Workload:
    """A cycle is `steps` steps of each env, then `updates` updates of `batch_size` samples."""

    algorithm: Literal["PPO", "A2C", "DQN", "SAC"]
    env: str = "CartPole-v1"
    compiled: bool = True
    num_envs: int = 1
    steps: int
    updates: int
    batch_size: int
    cycles: int
    lr: float = 1e-3
    hidden_sizes: tuple[int, ...] = (64, 64)
    activation: Literal["tanh", "relu"] = "tanh"
    idle_cycles: int = 0  # off-policy: cycles that only fill the replay
    capacity: int = 100_000

    @property
    def on_policy(self) -> bool:
        return self.algorithm in ("PPO", "A2C")

    @property
    def cycle_steps(self) -> int:
        return self.num_envs * self.steps

    @property
    def total_steps(self) -> int:
        return self.cycles * self.cycle_steps

    @property
    def epochs(self) -> int:
        return self.updates * self.batch_size // self.cycle_steps

    @property
    def random_steps(self) -> int:
        """Off-policy: steps before the first update."""
        return (self.idle_cycles + 1) * self.cycle_steps

    def scaled(self, factor: float) -> "Workload":
        """With `factor` times the steps, but at least one cycle that updates."""
        return replace(self, cycles=max(round(self.cycles * factor), self.idle_cycles + 1))


NARROW = Workload(algorithm="PPO", num_envs=4, steps=128, updates=16, batch_size=128, cycles=80)
WIDE = replace(NARROW, num_envs=64, batch_size=2048, cycles=30)
CHEETAH = Workload(
    algorithm="PPO",
    env="HalfCheetah-v5",
    compiled=False,
    steps=2048,
    updates=320,
    batch_size=64,
    cycles=6,
    lr=3e-4,
)
DQN = Workload(
    algorithm="DQN",
    steps=256,
    updates=128,
    batch_size=64,
    cycles=40,
    idle_cycles=4,
    lr=2.3e-3,
    hidden_sizes=(256, 256),
    activation="relu",
)
SAC = Workload(
    algorithm="SAC",
    env="Pendulum-v1",
    steps=1,
    updates=1,
    batch_size=256,
    cycles=1500,
    idle_cycles=100,
    hidden_sizes=(256, 256),
    activation="relu",
)

WORKLOADS = {
    "ppo-narrow": NARROW,
    "ppo-wide": WIDE,
    "ppo-python": replace(NARROW, compiled=False),
    "ppo-cheetah": CHEETAH,
    "a2c": Workload(algorithm="A2C", num_envs=8, steps=5, updates=1, batch_size=40, cycles=1000),
    "dqn": DQN,
    "sac": SAC,
    "sac-small": replace(SAC, hidden_sizes=(64, 64), batch_size=100, cycles=2000),
}
