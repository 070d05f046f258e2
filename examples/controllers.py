"""Hand-written controllers, and the data that the recipes for logged data record from them.

python -m rl_lightning.examples.controllers    # writes the recipes' .npz files into data/
"""

import math
from pathlib import Path

import numpy as np

import rl_lightning


def balance(observation: np.ndarray) -> int:
    """CartPole: push the cart under the pole, and lean towards the middle of the track."""
    position, speed, angle, spin = observation
    return int(0.1 * position + 0.5 * speed + 10 * angle + 2 * spin > 0)


def swing_up(observation: np.ndarray) -> float:
    """Pendulum: pump in just the energy that reaches the top, then hold it there."""
    cos, sin, spin = map(float, observation)
    if cos > 0.85:
        torque = -10 * math.atan2(sin, cos) - 2 * spin
    else:
        lacking_energy = 15 * (1 - cos) - spin**2 / 2
        torque = lacking_energy * math.copysign(1, spin)
    return min(max(torque, -2.0), 2.0)


def rock(observation: np.ndarray) -> float:
    """MountainCarContinuous: push the way the car is rolling."""
    return math.copysign(0.7, observation[1])


# By name: the controller, the env, the episodes, and the chance of a random action.
DATASETS = {
    "cartpole": (balance, "CartPole-v1", 10, 0.0),
    "pendulum": (swing_up, "Pendulum-v1", 20, 0.0),
    "pendulum_middling": (swing_up, "Pendulum-v1", 100, 0.6),
    "pendulum_random": (swing_up, "Pendulum-v1", 100, 1.0),
    "mountain_car": (rock, "MountainCarContinuous-v0", 5, 0.0),
}


def record_datasets(seed: int = 0) -> dict[str, float]:
    """Record those that data/ lacks, and return the mean return of each."""
    returns = {}
    for index, (name, (controller, env, episodes, epsilon)) in enumerate(DATASETS.items()):
        if not (path := Path("data", f"{name}.npz")).exists():
            first = 1_000 * (len(DATASETS) * seed + index)
            returns[name] = rl_lightning.record(
                controller, env, episodes=episodes, epsilon=epsilon, seed=first, output=path
            ).mean_return
    return returns


if __name__ == "__main__":
    for name, mean_return in record_datasets().items():
        print(f"Recorded data/{name}.npz, with a mean return of {mean_return:.1f}")
