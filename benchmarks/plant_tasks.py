"""Four plants, each of which ends its observation with its errors, and a PI controller for any."""

import functools
import importlib
import warnings
from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np


class PI:
    """One loop for each action. `gains` has a row each of Kp, Ki by the step, and the bias."""

    def __init__(self, gains: Sequence[Sequence[float]], low: float, high: float) -> None:
        (self.kp, self.ki, self.bias), self.low, self.high = np.array(gains), low, high
        self.reset()

    def reset(self) -> None:
        self.integral = self.bias.copy()

    def __call__(self, observation: np.ndarray) -> np.ndarray:
        errors = observation[-len(self.kp) :]
        wanted = self.kp * errors + self.integral
        action = wanted.clip(self.low, self.high)
        self.integral += self.ki * errors * (action == wanted)
        return action


def _pcgym() -> Any:
    warnings.filterwarnings("ignore", module="casadi|do_mpc")
    return importlib.import_module("pcgym")


class Reactor(gymnasium.Env):
    """A model of pcgym, with two random setpoints an episode. It pays minus the error's size."""

    action_space = gymnasium.spaces.Box(-1.0, 1.0, (1,))
    steps = 60

    def __init__(
        self,
        model: Any,
        output: str,
        setpoints: tuple[float, float],
        start: list[float],
        inputs: tuple[list[float], list[float]],
        seconds: float,
    ) -> None:
        self._setpoints, self._width = setpoints, setpoints[1] - setpoints[0]
        x0, (low, high) = np.array([*start, setpoints[0]], float), np.array(inputs, float)
        self._env = _pcgym().make_env(
            {
                "model" if isinstance(model, str) else "custom_model": model,
                "N": self.steps + 1,
                "tsim": seconds * (self.steps + 1),
                "SP": {output: [setpoints[0]] * (self.steps + 1)},
                "x0": x0,
                "o_space": {"low": np.float32(0 * x0), "high": np.float32(2 * x0)},
                "a_space": {"low": low, "high": high},
                "normalise_a": True,
                "normalise_o": False,
            }
        )
        self._output, self._index = output, self._env.model.info()["states"].index(output)
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (len(x0) + 1,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        first, second = self.np_random.uniform(*self._setpoints, 2)
        half = self.steps // 2
        self._env.SP[self._output] = [first] * (half + 1) + [second] * half
        state, engine = self._env.reset()[0], self._env.int_eng
        engine.discretise_model = functools.cache(engine.discretise_model)  # else built each step
        return self._observation(state), {}

    def step(self, action: np.ndarray) -> Any:
        state = self._env.step(np.asarray(action, float))[0]
        error = self._env.SP[self._output][self._env.t] - state[self._index]
        return self._observation(state), -abs(error) / self._width, False, False, {}

    def _observation(self, state: np.ndarray) -> np.ndarray:
        """With the setpoint that the next step is paid by."""
        wanted = self._env.SP[self._output][min(self._env.t + 1, self.steps)]
        error = (wanted - state[self._index]) / self._width
        return np.array([*state[:-1], wanted, error], np.float32)


def cstr() -> gymnasium.Env:
    """The concentration in a stirred tank, by the temperature of its coolant."""
    env = Reactor("cstr", "Ca", (0.85, 0.91), [0.8, 330], ([295], [302]), 25 / 60)
    return gymnasium.wrappers.TimeLimit(env, env.steps)


def cstr_series() -> gymnasium.Env:
    """The concentration that leaves two tanks with a recycle, by the heating of both."""

    class Series(_pcgym().model_classes.cstr_series_recycle):
        """pcgym 0.1.8 cannot make this model by its name, or unpack CasADi's vectors in it."""

        def __call__(self, x: Any, u: Any) -> Any:
            return super().__call__([x[i] for i in range(4)], [u[i] for i in range(4)])

    inputs = [2e-5, 1e-5, 305, 305], [2e-5, 1e-5, 345, 345]
    env = Reactor(Series(), "C2", (30, 60), [66, 316, 43, 321], inputs, 10)
    return gymnasium.wrappers.TimeLimit(env, env.steps)


def pmsm() -> gymnasium.Env:
    """Current control of gym-electric-motor's synchronous motor, in the rotor's frame."""
    import gym_electric_motor as gem
    from gym_electric_motor.physical_system_wrappers import DqToAbcActionProcessor

    rotor_frame = [DqToAbcActionProcessor.make("PMSM")]
    env = gem.make("Cont-CC-PMSM-v0", visualization=(), physical_system_wrappers=rotor_frame)
    currents = [env.unwrapped.state_names.index(name) for name in ("i_sd", "i_sq")]

    def observed(given: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
        now, wanted = given[0][currents], given[1]
        return np.array([*now, *wanted, *(wanted - now)], np.float32)

    space = gymnasium.spaces.Box(-np.inf, np.inf, (6,))
    env = gymnasium.wrappers.TransformObservation(env, observed, space)
    return gymnasium.wrappers.TimeLimit(env, 200)
