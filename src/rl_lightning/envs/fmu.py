"""A co-simulation FMU as a Gymnasium environment, by way of FMPy."""

import inspect
import math
import shutil
import tempfile
import weakref
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from rl_lightning.core.components import check_call, import_object
from rl_lightning.core.errors import InputError, RunError, first_line, import_extra
from rl_lightning.core.validation import SettingError, as_plain, suggestion
from rl_lightning.envs.config import SOLVER_FAILED, FmuConfig

_OF_A_REWARD = ("outputs", "inputs", "references", "time")
_FLOATS = ("Real", "Float64", "Float32")
_LARGEST = float(np.finfo(np.float32).max) ** 0.5  # beyond this, a solver has diverged


def reference_key(output: str) -> str:
    """Return the key of `info` that holds an output's reference."""
    return f"{output}_reference"


def make_fmu(config: FmuConfig) -> gymnasium.Env:
    """Open an FMU as a Gymnasium env with a time limit."""
    env = FmuEnv(config)
    return gymnasium.wrappers.TimeLimit(env, env.episode_steps)


class _SolverFailed(Exception):
    pass


class _Model:
    """One running instance of an FMU, whose variables go by their names."""

    def __init__(self, path: Path) -> None:
        self._fmpy = fmpy = import_extra("fmpy", "fmu")
        if not path.is_file():
            raise SettingError("env.fmu.path", f"there is no file {path}")
        try:
            about = fmpy.read_model_description(path)
            platforms = fmpy.supported_platforms(path)
        except Exception as error:  # FMPy raises plain exceptions
            raise SettingError("env.fmu.path", f"{path} is no FMU: {first_line(error)}") from None
        if about.coSimulation is None or about.fmiVersion == "1.0":
            raise SettingError("env.fmu.path", f"{path} is not for co-simulation under FMI 2 or 3")
        if fmpy.platform not in platforms:
            has = ", ".join(platforms) or "none"
            problem = f"{path} has no binary for {fmpy.platform}; it has {has}"
            raise SettingError("env.fmu.path", problem)
        self.name = path.name
        self.variables = {x.name: x for x in about.modelVariables}
        self._is_fmi_2, self._is_used = about.fmiVersion == "2.0", False
        folder = tempfile.mkdtemp(prefix="fmu-")
        self._remove = weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        try:
            self._fmu = fmpy.instantiate_fmu(fmpy.extract(path, folder), about, "CoSimulation")
        except Exception as error:
            self._remove()
            raise SettingError(
                "env.fmu.path", f"{path} does not load: {first_line(error)}"
            ) from None

    def with_causality(self, causality: str) -> list[str]:
        return [name for name, each in self.variables.items() if each.causality == causality]

    def check_names(self, key: str, names: Iterable[str]) -> None:
        for name in names:
            if name not in self.variables:
                problem = f"{self.name} has no variable {name}; {suggestion(name, self.variables)}"
                raise SettingError(f"env.fmu.{key}", f"{problem:.300}")
            variable = self.variables[name]
            if variable.type in ("String", "Binary", "Clock") or variable.dimensions:
                raise SettingError(f"env.fmu.{key}", f"{name} is not one number")

    def bounds(self, name: str) -> tuple[float, float]:
        """Return a variable's bounds, as it or else its type declares them."""
        variable = self.variables[name]
        low, high = (
            next(
                filter(None, (getattr(x, end, None) for x in (variable, variable.declaredType))), no
            )
            for end, no in (("min", -math.inf), ("max", math.inf))
        )
        return float(low), float(high)

    def _accessor(self, verb: str, name: str) -> Any:
        kind = self.variables[name].type
        if kind == "Enumeration":
            kind = "Integer" if self._is_fmi_2 else "Int64"
        return getattr(self._fmu, verb + kind)

    def _write(self, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            variable = self.variables[name]
            number = value if variable.type in _FLOATS else round(value)
            self._accessor("set", name)([variable.valueReference], [number])

    def read(self, names: Iterable[str]) -> dict[str, float]:
        return {
            name: float(self._accessor("get", name)([self.variables[name].valueReference])[0])
            for name in names
        }

    def start(self, values: Mapping[str, float]) -> None:
        """Begin at time 0, with these start values."""
        fmu = self._fmu
        try:
            if self._is_used:
                fmu.reset()
            self._is_used = True
            if self._is_fmi_2:
                fmu.setupExperiment(startTime=0.0)
            self._write(values)
            fmu.enterInitializationMode()
            fmu.exitInitializationMode()
        except self._fmpy.fmi1.FMICallException as error:
            raise RunError(f"{self.name} cannot start from {dict(values)}: {error}") from None

    def advance(self, inputs: Mapping[str, float], time: float, seconds: float) -> None:
        try:
            self._write(inputs)
            outcome = self._fmu.doStep(time, seconds)
        except self._fmpy.fmi1.FMICallException:
            raise _SolverFailed from None
        if not self._is_fmi_2 and outcome[1]:  # the model asks to terminate
            raise _SolverFailed

    def close(self) -> None:
        if self._remove.alive:
            self._fmu.freeInstance()
            self._remove()


class FmuEnv(gymnasium.Env):
    """An FMU as an env. It observes the outputs, the references, and then each one's error.

    `info` has each output and reference by name.
    """

    def __init__(self, config: FmuConfig) -> None:
        self._config, self._reward = config, _reward_function(config)
        self._reward_takes = _OF_A_REWARD & inspect.signature(self._reward).parameters.keys()
        self._model = _Model(Path(config.path).expanduser())
        try:
            self._choose_variables()
        except InputError:
            self.close()
            raise
        self.episode_steps = round(config.stop / config.step)
        size = len(self._outputs) + 2 * len(config.references)
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (size,), np.float32)
        self._low, self._high = np.array([*self._inputs.values()], np.float32).T
        self.action_space = gymnasium.spaces.Box(self._low, self._high)

    def _choose_variables(self) -> None:
        config, model = self._config, self._model
        free = [name for name in model.with_causality("input") if name not in config.start]
        inputs = config.inputs or free
        self._outputs = config.outputs or model.with_causality("output")
        for key, names in {
            "inputs": inputs,
            "outputs": self._outputs,
            "start": config.start,
        }.items():
            model.check_names(key, names)
            if not names and key != "start":
                raise SettingError(f"env.fmu.{key}", f"{model.name} declares none, so name them")
        for name in inputs:
            variable = model.variables[name]
            is_settable = variable.causality == "input" or variable.variability == "tunable"
            if not (is_settable and variable.type in _FLOATS):
                raise SettingError("env.fmu.inputs", f"{name} is no real input of {model.name}")
        for name in config.start:
            if model.variables[name].start is None:
                raise SettingError("env.fmu.start", f"{model.name} works out {name} by itself")
        for name in config.references:
            if name not in self._outputs:
                problem = f"{name} is no output; {suggestion(name, self._outputs)}"
                raise SettingError("env.fmu.references", f"{problem:.300}")
        if isinstance(inputs, dict):  # in the model's order, as that of a mapping means nothing
            self._inputs = {name: inputs[name] for name in model.variables if name in inputs}
        else:
            self._inputs = {name: model.bounds(name) for name in inputs}

    def reset(
        self, *, seed: int | None = None, options: object = None
    ) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._start, self._references = map(
            self._draw, (self._config.start, self._config.references)
        )
        self._begin()
        return self._observation(), self._info(failed=False)

    def _draw(self, ranges: Mapping[str, Any]) -> dict[str, float]:
        return {
            name: self.np_random.uniform(*ends) if isinstance(ends, tuple) else ends
            for name, ends in sorted(ranges.items())
        }

    def _begin(self) -> None:
        self._model.start(self._start)
        self._values = self._model.read(self._outputs)
        self._actions = list[list[float]]()
        self._worst_reward = math.inf

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        try:
            reward = self._advance(np.ravel(action).tolist())
        except _SolverFailed:
            last_good = self._observation(), self._info(failed=True)
            return last_good[0], self._cost_of_failing(), True, False, last_good[1]
        return self._observation(), reward, False, False, self._info(failed=False)

    def _advance(self, action: list[float]) -> float:
        config = self._config
        inputs = dict(zip(self._inputs, action, strict=True))
        began = len(self._actions) * config.step
        substep = config.step / config.substeps
        try:
            for index in range(config.substeps):
                self._model.advance(inputs, began + index * substep, substep)
            values = self._model.read(self._outputs)
            if not all(abs(value) < _LARGEST for value in values.values()):
                raise _SolverFailed
            self._values = values
            self._actions.append(action)
        finally:  # a step that fails is scored where it began, in case it is the first
            given = dict(self._values), inputs, dict(self._references), began + config.step
            offered = dict(zip(_OF_A_REWARD, given, strict=True))
            reward = self._reward(**{name: offered[name] for name in self._reward_takes})
            self._worst_reward = min(self._worst_reward, float(np.min(reward)))
        return reward

    def _cost_of_failing(self) -> float:
        """Return the worst reward, or 0, for each step left, so that ending early never pays.

        That is the worst of this episode, and of the same with the inputs held at each bound.
        """
        steps_left = self.episode_steps - len(self._actions)
        worst = min(self._worst_reward, 0.0)
        for bounds in (self._low, self._high):
            self._begin()
            held = np.where(np.abs(bounds) < _LARGEST, bounds, 0.0).tolist()
            with suppress(_SolverFailed):
                for _ in range(self.episode_steps):
                    self._advance(held)
            worst = min(worst, self._worst_reward)
        return worst * steps_left

    def _observation(self) -> np.ndarray:
        followed = [name for name in self._outputs if name in self._references]
        references = [self._references[name] for name in followed]
        errors = [self._references[name] - self._values[name] for name in followed]
        return np.array([*self._values.values(), *references, *errors], np.float32)

    def _info(self, *, failed: bool) -> dict[str, Any]:
        references = {reference_key(name): value for name, value in self._references.items()}
        return self._values | references | {SOLVER_FAILED: float(failed)}

    def state_dict(self) -> dict[str, Any]:
        """Return the episode's start and actions to replay, as few FMUs can save their state."""
        return {"start": self._start, "references": self._references, "actions": self._actions}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the episode by playing its actions again."""
        self._start, self._references = state["start"], state["references"]
        self._begin()
        for action in state["actions"]:
            self._advance(action)

    def close(self) -> None:
        self._model.close()


def _reward_function(config: FmuConfig) -> Any:
    try:
        function = import_object(config.reward) if isinstance(config.reward, str) else config.reward
        taken = _OF_A_REWARD & inspect.signature(function).parameters.keys()
        what = f"{as_plain(config.reward)} may take {', '.join(_OF_A_REWARD)}"
        check_call(what, function, **dict.fromkeys(taken))
    except (InputError, TypeError) as error:
        raise SettingError("env.fmu.reward", str(error)) from None
    return function
