"""Single environments, checked and translated to a batch of arrays."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np

from rl_lightning.core.errors import InputError, RunError
from rl_lightning.envs.env_batch import (
    EnvBatch,
    EpisodeBatch,
    EpisodeResult,
    Step,
    called,
    set_attribute,
)
from rl_lightning.envs.episode_metrics import Report, read_report
from rl_lightning.envs.make import EnvMaker, env_fault, exit_fault, open_copies
from rl_lightning.envs.single.determinism import are_in_one_state, has_used_np_random
from rl_lightning.envs.single.pacing import RealTime
from rl_lightning.envs.single.state import env_state, set_env_state
from rl_lightning.spaces.fields import Arrays, stack
from rl_lightning.spaces.layout import SCALARS, Layout
from rl_lightning.spaces.values import UnfitValue

_OLD_GYM = "as in old Gym; port the environment to Gymnasium's API or wrap it with shimmy"

_IF_NOTHING_IS_LEGAL = "; end the episode there, or set env.action_masks false"


def _unfit_info(method: str, info: object) -> UnfitValue:
    return UnfitValue(
        f"{info!r:.40} as the info of {method}(), which should be a dict, even if empty"
    )


def checked_reset(env: gymnasium.Env, seed: int | None) -> tuple[Any, dict[str, Any]]:
    """Reset an env, with a clear error if it follows old Gym's interface."""
    try:
        result = env.reset(seed=seed)
    except TypeError as error:
        if any(f"unexpected keyword argument '{n}'" in str(error) for n in ("seed", "options")):
            raise InputError(f"reset() takes no seed or options, {_OLD_GYM}") from None
        raise
    except SystemExit as error:
        raise exit_fault(error, where="in reset()") from None
    is_pair = isinstance(result, tuple) and len(result) == 2
    if is_pair and result[1] is None:
        raise _unfit_info("reset", None)
    if not (is_pair and isinstance(result[1], dict)):
        raise InputError(f"reset() returned no (observation, info) pair, {_OLD_GYM}")
    return result


def checked_step(env: gymnasium.Env, action: object) -> tuple[Any, Any, bool, bool, Any]:
    """Step an env, with a clear error if it does not return Gymnasium's five values."""
    try:
        result: tuple[Any, ...] = env.step(action)
        if len(result) == 6 and isinstance(result[5], Mapping):  # as in Safety-Gymnasium
            result = *result[:2], *result[3:5], {**result[5], "cost": result[2]}
        observation, reward, terminated, truncated, info = result
    except ValueError as error:
        # A wrapper may be the first to unpack the result.
        if "too many values to unpack (expected 5" in str(error):
            raise InputError(
                "step() returned more than five values, which Gymnasium's wrappers cannot pass on; "
                "give the env as a factory with no wrappers, or put its cost into info"
            ) from None
        if "expected 5, got 4" in str(error):
            raise InputError(
                f"step() returned four values, not five with terminated and truncated, {_OLD_GYM}"
            ) from None
        raise
    except SystemExit as error:
        raise exit_fault(error, where="in step()") from None
    if type(info) is not dict and not isinstance(info, Mapping):
        raise _unfit_info("step", info)
    try:
        return observation, reward, bool(terminated), bool(truncated), info
    except (ValueError, RuntimeError):
        raise UnfitValue("an array as terminated or truncated, where one flag belongs") from None


class EnvAdapter:
    """One Gymnasium env that takes flat values, and gives checked arrays."""

    def __init__(self, env: gymnasium.Env, layout: Layout, name: str) -> None:
        self.env, self.layout, self.name = env, layout, name
        self.info: dict[str, Any] = {}
        """Of the last step or reset."""
        self._steps = self._episode_steps = 0
        self._is_plain_reward = layout.reward_columns == 1

    def reset(self, seed: int | None = None) -> Arrays:
        """Reset the env, and return its first observation."""
        self._episode_steps = 0
        try:
            observation, self.info = checked_reset(self.env, seed)
            return self.layout.read_observation(observation, self.info, self.env)
        except (UnfitValue, RunError, SystemExit) as error:
            raise self._located(error) from None

    def step(self, values: np.ndarray) -> tuple[Arrays, list[float], bool, bool]:
        """Take one row of `Actions.values`. Returns observation, rewards and both end flags."""
        self._steps += 1
        self._episode_steps += 1
        layout, env = self.layout, self.env
        try:
            action = layout.actions.unpack(values)
            observation, reward, terminated, truncated, info = checked_step(env, action)
            self.info = info
            if self._is_plain_reward and isinstance(reward, SCALARS) and math.isfinite(reward):
                rewards = [float(reward)]
            else:
                rewards = layout.read_rewards(reward, info)
            arrays = layout.read_observation(observation, info, env, not terminated)
        except (UnfitValue, RunError, SystemExit) as error:
            raise self._located(error) from None
        return arrays, rewards, terminated, truncated

    def _located(self, error: BaseException) -> BaseException:
        if isinstance(error, UnfitValue):
            fault = env_fault(self.name, error.what, self._steps, self._episode_steps)
            return RunError(f"{fault}{_IF_NOTHING_IS_LEGAL}") if "no legal" in error.what else fault
        if isinstance(error, SystemExit):
            return exit_fault(error, self.name, f"at step {self._steps}")
        return RunError(f"{self.name} stopped at step {self._steps}: {error}")

    def snapshot(self) -> dict[str, Any]:
        """Return the env's state in the middle of an episode."""
        return {"env": env_state(self.env), "steps": (self._steps, self._episode_steps)}

    def restore(self, snapshot: dict[str, Any]) -> None:
        """Restore what `snapshot` gave."""
        set_env_state(self.env, snapshot["env"])
        self._steps, self._episode_steps = snapshot["steps"]


def open_adapters(make: EnvMaker, layout: Layout, names: Sequence[str]) -> list[EnvAdapter]:
    """Open an env for each name."""
    envs = open_copies(make, len(names))
    return [EnvAdapter(env, layout, name) for env, name in zip(envs, names, strict=True)]


class LocalEnvs(EnvBatch):
    """Single environments, stepped one after another and reset within the step that ends them."""

    def __init__(
        self,
        make: EnvMaker,
        layout: Layout,
        indices: Sequence[int],
        info_metrics: Sequence[str] = (),
    ) -> None:
        self._info_metrics = info_metrics
        self._reports: list[Report] = []
        self._envs = open_adapters(make, layout, [f"env {index}" for index in indices])
        self.is_real_time = isinstance(self._envs[0].env, RealTime)
        if len({id(adapter.env.unwrapped) for adapter in self._envs}) < len(indices):
            self.close()
            raise InputError("env.factory: should make a new environment on each call")

    def reset(self, seeds: Sequence[int]) -> Arrays:
        return stack([env.reset(seed) for env, seed in zip(self._envs, seeds, strict=True)])

    def step(self, values: np.ndarray) -> Step:
        rows, finals = [], []
        for env, action in zip(self._envs, values, strict=True):
            try:
                row = env.step(action)
                if row[2] or row[3]:
                    finals.append(row[0])
                    self._reports.append(read_report(env.info, self._info_metrics))
                    row = (env.reset(), *row[1:])
            except Exception as error:
                error.add_note(f"raised in {env.name}")
                raise
            rows.append(row)
        observations, rewards, terminated, truncated = zip(*rows, strict=True)
        return Step(
            stack(observations),
            np.array(rewards),
            np.array(terminated),
            np.array(truncated),
            stack(finals) if finals else None,
        )

    def take_reports(self) -> list[Report]:
        reports, self._reports = self._reports, []
        return reports

    def call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        return [called(each.env.get_wrapper_attr(name), args, kwargs) for each in self._envs]

    def call_one(self, name: str, args: tuple[Any, ...]) -> Any:
        return called(self._envs[0].env.get_wrapper_attr(name), args, {})

    def set_attr(self, name: str, values: Sequence[Any]) -> None:
        for each, value in zip(self._envs, values, strict=True):
            set_attribute(each.env, name, value)

    def snapshot(self) -> list[Any]:
        return [env.snapshot() for env in self._envs]

    def restore(self, snapshots: list[Any]) -> None:
        for env, snapshot in zip(self._envs, snapshots, strict=True):
            env.restore(snapshot)

    def close(self) -> None:
        while self._envs:
            self._envs.pop().env.close()


class SingleEpisodes(EpisodeBatch):
    """Episodes that each have a copy of the env, and so depend on their seed alone."""

    def __init__(
        self, envs: list[EnvAdapter], info_metrics: Sequence[str], render_mode: str | None = None
    ) -> None:
        super().__init__(len(envs), render_mode)
        self._envs, self._info_metrics = envs, info_metrics
        self.is_real_time = isinstance(envs[0].env, RealTime)

    def reset(self, seeds: Sequence[int]) -> Arrays:
        self._latest = [env.reset(seed) for env, seed in zip(self._envs, seeds, strict=False)]
        self._running = np.ones(len(seeds), bool)
        return stack(self._latest)

    def due(self, allowed: np.ndarray) -> np.ndarray:
        return np.flatnonzero(self._running & allowed)

    def step_rows(self, rows: np.ndarray, values: np.ndarray) -> Step:
        self.draw()
        rewards = np.zeros((len(self._running), self._envs[0].layout.reward_columns))
        terminated, truncated, acted = np.zeros((3, len(rewards)), bool)
        for row, action in zip(rows.tolist(), values, strict=True):
            outcome = self._envs[row].step(action)
            self._latest[row], rewards[row], terminated[row], truncated[row] = outcome
        acted[rows] = True
        self._running &= ~(terminated | truncated)
        return Step(stack(self._latest), rewards, terminated, truncated, None, acted)

    def results(self, totals: np.ndarray, lengths: np.ndarray) -> list[EpisodeResult]:
        reports = (read_report(env.info, self._info_metrics) for env in self._envs)
        ended = (~self._running).tolist()
        return list(map(EpisodeResult, totals.tolist(), lengths.tolist(), ended, reports))

    def has_used_seeds(self, seeds: Sequence[int]) -> bool:
        return any(map(has_used_np_random, (each.env for each in self._envs), seeds))

    def are_in_one_state(self) -> bool:
        return self.size > 1 and are_in_one_state([each.env for each in self._envs])

    def render(self) -> Any:
        return self._envs[0].env.render()

    def close(self) -> None:
        while self._envs:
            self._envs.pop().env.close()
