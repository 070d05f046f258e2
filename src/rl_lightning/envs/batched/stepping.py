"""A simulator's steps as checked arrays, whichever way it resets its envs."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from rl_lightning.core.errors import RunError
from rl_lightning.envs.batch import EnvBatch, Step
from rl_lightning.envs.batched import access
from rl_lightning.envs.batched.simulator import Simulator, SimulatorStep, info_entry, is_per_env
from rl_lightning.envs.episode_metrics import Columns, Report, as_reports, metric_names
from rl_lightning.envs.faults import env_fault, exit_fault
from rl_lightning.spaces.actions import Actions
from rl_lightning.spaces.fields import MASK, Arrays, select, stack
from rl_lightning.spaces.layout import Layout
from rl_lightning.spaces.values import UnfitValue, as_numbers, first_row, read_reward_batch


class BatchedEnvs(EnvBatch):
    def __init__(
        self,
        simulator: Simulator,
        layout: Layout,
        info_metrics: Sequence[str] = (),
        name: str = "env",
        first_index: int = 0,
    ) -> None:
        self.simulator, self.layout = simulator, layout
        self.metric_keys = metric_names(info_metrics)
        self._name, self._first_index = name, first_index
        self.steps = 0
        self.resetting: np.ndarray | None = None
        """The envs whose next step only resets them."""
        self.reported: list[Columns] = []
        self.last_info: Mapping[str, Any] = {}
        self.says_guesses = True
        self._observations: Arrays = {}

    def reset(self, seeds: Sequence[int]) -> Arrays:
        self.resetting = None
        try:
            self._observations = self._read(*self.simulator.reset(seeds[0]))
        except UnfitValue as error:
            raise self.fault(error) from None
        self._mode = self.simulator.mode
        return self._observations

    def step(self, values: np.ndarray) -> Step:
        simulator = self.simulator
        self.steps += 1
        try:
            actions = simulator.as_native(self.layout.actions.unpack_batch(values))
            step = self._translate(simulator.step(actions))
        except UnfitValue as error:
            raise self.fault(error) from None
        except SystemExit as error:
            raise exit_fault(error, "the batch", f"at step {self.steps}") from None
        self._observations = step.observations
        return step

    def _translate(self, outcome: SimulatorStep) -> Step:
        size, resetting = self.simulator.size, self.resetting
        terminated = read_flags(outcome.terminated, size)
        truncated = read_flags(outcome.truncated, size)
        ended = terminated | truncated
        rewards = self._rewards(outcome, ended)
        self.resetting, self.last_info, valid = None, outcome.info, None
        if resetting is not None:
            valid, rewards[resetting] = ~resetting, 0.0
            terminated, truncated, ended = terminated & valid, truncated & valid, ended & valid
        if not np.count_nonzero(ended):
            observations = self._read(outcome.observations, outcome.info)
            return Step(observations, rewards, terminated, truncated, None, valid)

        self.reported.append(self.read_columns(outcome.final_info, ended))
        if self._mode is AutoresetMode.SAME_STEP:
            finals = self._finals(outcome, ended, terminated)
            observations = self._read(outcome.observations, outcome.info)
            return Step(observations, rewards, terminated, truncated, finals)
        observations = self._read(outcome.observations, outcome.info, ~terminated)
        finals = select(observations, ended)
        if self._mode is AutoresetMode.NEXT_STEP:
            self.resetting = ended
        else:
            for key, first in self._read(*self.simulator.reset_rows(ended), ended).items():
                observations[key][ended] = first[ended]
        return Step(observations, rewards, terminated, truncated, finals, valid)

    def _read(
        self, observations: Any, info: Mapping[str, Any], acting: np.ndarray | None = None
    ) -> Arrays:
        return read_observations(self.simulator, self.layout, observations, info, acting)

    def _rewards(self, outcome: SimulatorStep, ended: np.ndarray) -> np.ndarray:
        layout, size = self.layout, self.simulator.size
        rewards = read_reward_batch(outcome.rewards, size)
        if rewards.shape[1] != layout.reward_size:
            raise UnfitValue(
                f"{rewards.shape[1]} numbers instead of {layout.reward_size} in the reward"
            )
        for key in layout.info_rewards:
            last, now = (
                read_info(each, key, size, 0.0) for each in (outcome.final_info, outcome.info)
            )
            rewards = np.hstack([rewards, read_reward_batch(np.where(ended, last, now), size)])
        return rewards

    def _finals(self, outcome: SimulatorStep, ended: np.ndarray, terminated: np.ndarray) -> Arrays:
        given, fields, size = outcome.final_observations, self.layout.fields, self.simulator.size
        if given is None:
            if (ended & ~terminated).any():
                self.say_finals_are_missing()
            return select(self._observations, ended)
        is_listed = is_per_env(given)
        if is_listed:
            given = [given[row] for row in np.flatnonzero(ended)]
            finals = stack([{field.key: field.read(each) for field in fields} for each in given])
        else:  # the rows of other envs may hold anything
            finals = {field.key: field.read_batch(_rows(given, ended)) for field in fields}
        if (source := self.layout.mask_source) is not None:
            actions, count = self.layout.actions, np.count_nonzero(ended)
            masks = np.ones((count, actions.mask_size), bool)
            if source == "observation":
                held = [each[MASK] for each in given] if is_listed else _rows(given[MASK], ended)
                masks = actions.read_masks(held, int(count))
            elif source == "info" and MASK in outcome.info.get("final_info", ()):
                masks = read_masks(outcome.final_info, actions, size)[ended]
            finals[MASK] = masks | ~actions.legal_rows(masks)[:, None] | terminated[ended, None]
        return finals

    def say_finals_are_missing(self) -> None:
        if self.says_guesses:
            self.says_guesses = False
            logging.getLogger("rl_lightning").warning(
                'The simulator gives no info["final_obs"], so at a time limit the value is '
                "bootstrapped from the last observation that was seen."
            )

    def read_columns(self, info: Mapping[str, Any], rows: np.ndarray) -> Columns:
        size = self.simulator.size
        return {name: read_info(info, key, size)[rows] for name, key in self.metric_keys.items()}

    def fault(self, error: UnfitValue) -> RunError:
        name = "the batch" if error.row is None else f"{self._name} {self._first_index + error.row}"
        return env_fault(name, error.what, self.steps)

    def take_reports(self) -> list[Report]:
        return [report for block in self.take_columns() for report in as_reports(block)]

    def take_columns(self) -> list[Columns]:
        reported, self.reported = self.reported, []
        return reported

    def call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        return access.call(self.simulator, name, args, kwargs)

    def call_one(self, name: str, args: tuple[Any, ...]) -> Any:
        if (holder := self.simulator.holder_of(name)) is not None:
            return getattr(holder, name)(*args)
        if singles := getattr(self.simulator.unwrapped, "envs", None):
            return singles[0].get_wrapper_attr(name)(*args)
        return super().call_one(name, args)

    def set_attr(self, name: str, values: Sequence[Any]) -> None:
        access.set_attr(self.simulator, name, values)

    def snapshot(self) -> list[Any]:
        state = access.batch_state(self.simulator.env)
        return [state, self.resetting, self._observations, self.steps]

    def restore(self, snapshots: list[Any]) -> None:
        state, self.resetting, self._observations, self.steps = snapshots
        access.set_batch_state(self.simulator.env, state)

    def close(self) -> None:
        self.simulator.close()


def _rows(nested: Any, rows: np.ndarray) -> Any:
    if isinstance(nested, Mapping):
        return {key: _rows(each, rows) for key, each in nested.items()}
    if isinstance(nested, tuple):
        return tuple(_rows(each, rows) for each in nested)
    return as_numbers(nested, "the final observation")[rows]


def read_flags(flags: Any, size: int) -> np.ndarray:
    if type(flags) is np.ndarray and flags.shape == (size,):
        return flags.astype(bool)
    array = as_numbers(flags, "terminated or truncated")
    if array.size != size:
        raise UnfitValue(f"end flags of shape {array.shape} for {size} environments")
    return array.astype(bool).reshape(size)


def read_observations(
    simulator: Simulator,
    layout: Layout,
    observations: Any,
    info: Mapping[str, Any],
    acting: np.ndarray | None = None,
) -> Arrays:
    """Only the envs that are `acting` need a legal action; by default all of them."""
    size, actions = simulator.size, layout.actions
    arrays = {field.key: field.read_batch(observations, size) for field in layout.fields}
    if layout.mask_source is None:
        return arrays
    if layout.mask_source == "method":
        masks = actions.read_masks(access.action_masks(simulator), size)
    elif layout.mask_source == "info" and acting is not None and not acting.any():
        masks = np.ones((size, actions.mask_size), bool)
    else:
        masks = read_masks(info if layout.mask_source == "info" else observations, actions, size)
    if acting is not None:
        masks[~acting] = True
    if not actions.has_legal_action(masks):
        raise UnfitValue(
            "an action mask with no legal action", first_row(~actions.legal_rows(masks))
        )
    return arrays | {MASK: masks}


def read_masks(holder: Mapping[str, Any], actions: Actions, size: int) -> np.ndarray:
    if (masks := holder.get(MASK)) is None:
        raise UnfitValue(f"no {MASK}, though it did at first")
    if getattr(masks, "dtype", None) == np.dtype(object):  # None for an env that gave no mask
        masks = [np.zeros(actions.mask_size, bool) if each is None else each for each in masks]
    return actions.read_masks(masks, size)


def read_info(info: Mapping[str, Any], key: str, size: int, missing: float = np.nan) -> np.ndarray:
    """A number for each env. One number alone stands for all of them."""
    value, is_given = info_entry(info, key)
    if value is None:
        return np.full(size, missing)
    if getattr(value, "dtype", None) == np.dtype(object):
        value = [missing if each is None else each for each in value]
    numbers = as_numbers(value, f"info[{key!r}]").astype(np.float64)
    if numbers.size not in (1, size):
        raise UnfitValue(
            f"shape {numbers.shape} in info[{key!r}], instead of a number for each env"
        )
    numbers = np.broadcast_to(numbers.ravel(), size)
    return numbers if is_given is None else np.where(read_flags(is_given, size), numbers, missing)
