"""Gymnasium's classic control tasks at their default kwargs, from their equations of motion."""

from math import cos, pi, radians, sin

import gymnasium
import numpy as np
from numpy.random import Generator

from rl_lightning.core.jit import kernel
from rl_lightning.envs.compiled.interface import CompiledEnv


@kernel
def _clip(value: float, limit: float) -> float:
    return min(max(value, -limit), limit)


@kernel
def _wrap(angle: float) -> float:
    return (angle + pi) % (2 * pi) - pi


@kernel
def _observe_state(state: np.ndarray, observation: np.ndarray) -> None:
    for i in range(len(state)):
        observation[i] = state[i]


@kernel
def _cartpole_reset(state: np.ndarray, rng: Generator) -> None:
    for i in range(4):
        state[i] = rng.uniform(-0.05, 0.05)


@kernel
def _cartpole_step(state: np.ndarray, action: np.ndarray, rng: Generator) -> tuple[float, bool]:
    """Take one Euler step of a uniform rod hinged on a frictionless cart."""
    gravity, total_mass, rod_mass, half_length, dt = 9.8, 1.1, 0.1, 0.5, 0.02
    speed = state[1]
    angle = state[2]
    spin = state[3]
    lever = rod_mass * half_length
    # [total_mass, coupling; coupling, inertia] @ [acceleration, spin_up] = [force, torque]
    coupling = lever * cos(angle)
    inertia = 4 / 3 * lever * half_length
    force = (10.0 if action[0] == 1 else -10.0) + lever * spin**2 * sin(angle)
    torque = lever * gravity * sin(angle)
    determinant = total_mass * inertia - coupling**2
    state[0] += dt * speed
    state[1] += dt * (inertia * force - coupling * torque) / determinant
    state[2] += dt * spin
    state[3] += dt * (total_mass * torque - coupling * force) / determinant
    return 1.0, abs(state[0]) > 2.4 or abs(state[2]) > radians(12)


@kernel
def _pendulum_reset(state: np.ndarray, rng: Generator) -> None:
    state[0] = rng.uniform(-pi, pi)
    state[1] = rng.uniform(-1.0, 1.0)


@kernel
def _pendulum_step(state: np.ndarray, action: np.ndarray, rng: Generator) -> tuple[float, bool]:
    """Take one semi-implicit Euler step of a rod of unit mass and length, upright at angle 0."""
    gravity = 10.0
    inertia = 1 / 3
    dt = 0.05
    angle = state[0]
    spin = state[1]
    torque = _clip(action[0], 2.0)
    state[1] = _clip(spin + dt * (gravity / 2 * sin(angle) + torque) / inertia, 8.0)
    state[0] += dt * state[1]
    return -(_wrap(angle) ** 2 + 0.1 * spin**2 + 0.001 * torque**2), False


@kernel
def _pendulum_observe(state: np.ndarray, observation: np.ndarray) -> None:
    observation[0] = cos(state[0])
    observation[1] = sin(state[0])
    observation[2] = state[1]


@kernel
def _acrobot_reset(state: np.ndarray, rng: Generator) -> None:
    for i in range(4):
        state[i] = rng.uniform(-0.1, 0.1)


@kernel
def _acrobot_rates(
    start: np.ndarray, rates: tuple[float, float, float, float], dt: float, torque: float
) -> tuple[float, float, float, float]:
    """Return the state's time derivative at `start + dt * rates`.

    Both links have unit mass, length and inertia, and their centre of mass halfway along.
    """
    gravity = 9.8
    shoulder, elbow = start[0] + dt * rates[0], start[1] + dt * rates[1]
    shoulder_spin = start[2] + dt * rates[2]
    elbow_spin = start[3] + dt * rates[3]
    # [upper, coupling; coupling, lower] @ accelerations = [at_shoulder, at_elbow]
    upper = 3.5 + cos(elbow)
    coupling = 1.25 + cos(elbow) / 2
    lower = 1.25
    swing = sin(elbow) / 2
    lower_weight = gravity / 2 * sin(shoulder + elbow)
    weight = 1.5 * gravity * sin(shoulder) + lower_weight
    at_shoulder = swing * elbow_spin * (elbow_spin + 2 * shoulder_spin) - weight
    at_elbow = torque - swing * shoulder_spin**2 - lower_weight
    determinant = upper * lower - coupling**2
    return (
        shoulder_spin,
        elbow_spin,
        (lower * at_shoulder - coupling * at_elbow) / determinant,
        (upper * at_elbow - coupling * at_shoulder) / determinant,
    )


@kernel
def _acrobot_step(state: np.ndarray, action: np.ndarray, rng: Generator) -> tuple[float, bool]:
    """Take one fourth-order Runge-Kutta step of a double pendulum driven at the elbow."""
    dt, torque = 0.2, action[0] - 1.0
    k1 = _acrobot_rates(state, (0.0, 0.0, 0.0, 0.0), 0.0, torque)
    k2 = _acrobot_rates(state, k1, dt / 2, torque)
    k3 = _acrobot_rates(state, k2, dt / 2, torque)
    k4 = _acrobot_rates(state, k3, dt, torque)
    for i in range(4):
        state[i] += dt / 6 * (k1[i] + 2 * k2[i] + 2 * k3[i] + k4[i])
    state[0], state[1] = _wrap(state[0]), _wrap(state[1])
    state[2], state[3] = _clip(state[2], 4 * pi), _clip(state[3], 9 * pi)
    tip_is_up = -cos(state[0]) - cos(state[0] + state[1]) > 1.0
    return 0.0 if tip_is_up else -1.0, tip_is_up


@kernel
def _acrobot_observe(state: np.ndarray, observation: np.ndarray) -> None:
    for joint in range(2):
        observation[2 * joint] = cos(state[joint])
        observation[2 * joint + 1] = sin(state[joint])
        observation[4 + joint] = state[2 + joint]


@kernel
def _car_reset(state: np.ndarray, rng: Generator) -> None:
    state[0] = rng.uniform(-0.6, -0.4)
    state[1] = 0.0


@kernel
def _drive(state: np.ndarray, thrust: float, goal: float) -> bool:
    """Move a car along the hill sin(3x), and tell whether it has reached the goal."""
    wall, far_end = -1.2, 0.6
    speed = _clip(state[1] + thrust - 0.0025 * cos(3 * state[0]), 0.07)
    position = min(max(state[0] + speed, wall), far_end)
    state[0] = position
    state[1] = max(speed, 0.0) if position == wall else speed
    return position >= goal and speed >= 0.0


@kernel
def _car_step(state: np.ndarray, action: np.ndarray, rng: Generator) -> tuple[float, bool]:
    return -1.0, _drive(state, 0.001 * (action[0] - 1.0), 0.5)


@kernel
def _throttled_car_step(
    state: np.ndarray, action: np.ndarray, rng: Generator
) -> tuple[float, bool]:
    arrived = _drive(state, 0.0015 * _clip(action[0], 1.0), 0.45)
    return 100.0 * arrived - 0.1 * action[0] ** 2, arrived


def _read_state(env: gymnasium.Env) -> np.ndarray:
    return np.array(env.get_wrapper_attr("state"), dtype=np.float64)


CLASSIC_CONTROL: dict[str, CompiledEnv] = {
    env_id: CompiledEnv(
        state_size=size, reset=reset, step=step, observe=observe, read_state=_read_state
    )
    for env_id, size, reset, step, observe in [
        ("CartPole-v1", 4, _cartpole_reset, _cartpole_step, _observe_state),
        ("Pendulum-v1", 2, _pendulum_reset, _pendulum_step, _pendulum_observe),
        ("Acrobot-v1", 4, _acrobot_reset, _acrobot_step, _acrobot_observe),
        ("MountainCar-v0", 2, _car_reset, _car_step, _observe_state),
        ("MountainCarContinuous-v0", 2, _car_reset, _throttled_car_step, _observe_state),
    ]
}
