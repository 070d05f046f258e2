"""A simulator's steps, whichever way it resets its envs. One step serves arrays and tensors."""

import copy
import logging
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector import AutoresetMode

from rl_lightning.core.errors import RunError
from rl_lightning.envs.batched import access
from rl_lightning.envs.batched.reset_check import ResetCheck
from rl_lightning.envs.batched.simulator import Simulator, SimulatorStep, info_entry, is_per_env
from rl_lightning.envs.env_batch import EnvBatch, EpisodeBatch, EpisodeResult, Step
from rl_lightning.envs.episode_metrics import Columns, Report, as_reports, metric_names
from rl_lightning.envs.make import env_fault, exit_fault
from rl_lightning.spaces.actions import Actions
from rl_lightning.spaces.fields import MASK, Arrays, Field, select
from rl_lightning.spaces.layout import ORIGINAL, Layout, Original, raw_mask
from rl_lightning.spaces.values import UnfitValue, as_numbers, read_reward_batch

ALL_ROWS = slice(None)


class ArrayReader:
    """Checked copies of what a simulator returns, since it reuses its own arrays."""

    library: Any = np

    def __init__(self, size: int, actions: Actions) -> None:
        self.size, self.actions = size, actions

    def own(self, array: Any) -> Any:
        """An array that this package made, as the kind that this reader gives."""
        return as_numbers(array, "the state")

    def rows_of(self, flags: Any) -> Any:
        """An index of the rows that may have this flag set, or None if none has."""
        return flags if np.count_nonzero(flags) else None

    def flags(self, flags: Any) -> Any:
        if type(flags) is np.ndarray and flags.shape == (self.size,):
            return flags.astype(bool)
        array = as_numbers(flags, "terminated or truncated")
        if array.size != self.size:
            raise UnfitValue(f"end flags of shape {array.shape} for {self.size} environments")
        return array.astype(bool).reshape(self.size)

    def rewards(self, rewards: Any) -> Any:
        return read_reward_batch(rewards, self.size)

    def field(self, field: Field, observations: Any, rows: Any = ALL_ROWS) -> Any:
        """The rows of other envs may hold anything."""
        if rows is ALL_ROWS:
            return field.read_batch(observations, self.size)
        return field.read_batch(_rows(observations, rows))

    def masks(self, masks: Any) -> Any:
        if is_per_env(masks):  # with None for an env that gave none
            masks = [np.zeros(self.actions.mask_size) if each is None else each for each in masks]
        return self.actions.read_masks(masks, self.size)

    def check_legal(self, masks: Any) -> Any:
        return self.actions.check_legal(masks)

    def numbers(self, value: Any, key: str, missing: float) -> Any:
        """One for each env, from an entry of `info`. One number alone stands for all of them."""
        if value is None:
            return np.full(self.size, missing)
        if getattr(value, "dtype", None) == np.dtype(object):
            value = [missing if each is None else each for each in value]
        numbers = as_numbers(value, f"info[{key!r}]").astype(np.float64)
        if numbers.size not in (1, self.size):
            raise UnfitValue(
                f"shape {numbers.shape} in info[{key!r}], instead of a number for each env"
            )
        return np.broadcast_to(numbers.ravel(), self.size)

    def info(self, info: Mapping[str, Any], key: str, missing: float = np.nan) -> Any:
        value, is_given = info_entry(info, key)
        numbers = self.numbers(value, key, missing)
        if value is None or is_given is None:
            return numbers
        return self.library.where(self.flags(is_given), numbers, missing)


def _rows(nested: Any, rows: np.ndarray | int) -> Any:
    if isinstance(nested, Mapping):
        return {key: _rows(each, rows) for key, each in nested.items()}
    if isinstance(nested, tuple):
        return tuple(_rows(each, rows) for each in nested)
    return as_numbers(nested, "the final observation")[rows]


class Advance(NamedTuple):
    """A step, with a final observation and a report for each row that the reader picked."""

    step: Step
    reports: Columns | None = None
    guesses_finals: bool = False
    """Whether the last observation that was seen stands in for the final one."""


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
        self._metric_keys = metric_names(info_metrics)
        self._name, self._first_index = name, first_index
        self._on_host = ArrayReader(simulator.size, layout.actions)
        self.steps = 0
        self.observations: dict[str, Any] = {}
        """The latest."""
        self._resetting: Any = None
        """The envs whose next step only resets them."""
        self._reported: list[Columns] = []
        self._last_observations: Any = None
        self._last_info: Mapping[str, Any] = {}
        self.warns_of_guesses = True

    def reset(self, seeds: Sequence[int]) -> Arrays:
        self._resetting = None
        try:
            self._last_observations, self._last_info = self.simulator.reset(seeds[0])
            self.observations = self.read(self._last_observations, self._last_info, self._on_host)
        except UnfitValue as error:
            raise self.fault(error) from None
        self._mode = self.simulator.mode
        is_guess = self.warns_of_guesses and self.simulator.declared_mode is None
        self.reset_check = ResetCheck(self.simulator.size) if is_guess else None
        return self.observations

    def step(self, values: np.ndarray) -> Step:
        actions = self.simulator.as_native(self.layout.actions.unpack_batch(values))
        step, reports, guesses_finals = self.advance(actions, self._on_host)
        if reports is not None:
            self.note_ends(reports, guesses_finals & step.truncated & ~step.terminated)
        if self.reset_check is not None:
            self.reset_check.watch((step.terminated | step.truncated)[None], step.rewards[None])
        return step

    def advance(self, actions: Any, read: ArrayReader) -> Advance:
        """Takes the simulator's own actions. Unless `read` looks at values, this looks at none."""
        self.steps += 1
        try:
            advance = self._translate(self.simulator.step(actions), read)
        except UnfitValue as error:
            raise self.fault(error) from None
        except SystemExit as error:
            raise exit_fault(error, "the batch", f"at step {self.steps}") from None
        self.observations = advance.step.observations
        return advance

    def _translate(self, given: SimulatorStep, read: ArrayReader) -> Advance:
        terminated, truncated = read.flags(given.terminated), read.flags(given.truncated)
        valid = None if self._resetting is None else ~read.own(self._resetting)
        if valid is not None:
            terminated, truncated = terminated & valid, truncated & valid
        ended = terminated | truncated
        rewards = self._rewards(given, read, ended, valid)
        self._resetting, self._last_observations = None, given.observations
        self._last_info = given.info
        if (rows := read.rows_of(ended)) is None:
            observations = self.read(given.observations, given.info, read)
            return Advance(Step(observations, rewards, terminated, truncated, None, valid))
        reports = self._reports(given.final_info, read, rows)
        if self._mode is AutoresetMode.SAME_STEP:
            finals = self._finals(given, read, rows, terminated)
            observations = self.read(given.observations, given.info, read)
            step = Step(observations, rewards, terminated, truncated, finals)
            return Advance(step, reports, given.final_observations is None)
        observations = self.read(given.observations, given.info, read, ~terminated)
        finals = select(observations, rows)
        if self._mode is AutoresetMode.NEXT_STEP:
            self._resetting = ended
        else:
            for key, first in self.read(*self.simulator.reset_rows(ended), read, ended).items():
                observations[key][ended] = first[ended]
        return Advance(Step(observations, rewards, terminated, truncated, finals, valid), reports)

    def read(
        self, observations: Any, info: Mapping[str, Any], read: ArrayReader, acting: Any = None
    ) -> dict[str, Any]:
        """Only the envs that are `acting` need a legal action; by default all of them."""
        arrays = {field.key: read.field(field, observations) for field in self.layout.fields}
        if (source := self.layout.mask_source) is None:
            return arrays
        if source == "method":
            masks = read.masks(access.action_masks(self.simulator))
        elif source == "info" and MASK not in info and acting is not None and not acting.any():
            masks = read.masks([None] * read.size)
        else:
            masks = read.masks(raw_mask(None, source, observations, info))
        masks = masks if acting is None else masks | ~acting[:, None]
        return arrays | {MASK: read.check_legal(masks)}

    def _rewards(self, given: SimulatorStep, read: ArrayReader, ended: Any, valid: Any) -> Any:
        layout, library, rewards = self.layout, read.library, read.rewards(given.rewards)
        if (count := rewards.shape[1]) != layout.reward_size:
            raise UnfitValue(f"{count} numbers instead of {layout.reward_size} in the reward")
        for key in layout.info_rewards:
            last, now = (read.info(info, key, 0.0) for info in (given.final_info, given.info))
            rewards = library.hstack([rewards, read.rewards(library.where(ended, last, now))])
        return rewards if valid is None else library.where(valid[:, None], rewards, 0.0)

    def _finals(
        self, given: SimulatorStep, read: ArrayReader, rows: Any, terminated: Any
    ) -> dict[str, Any]:
        """Of envs that were reset within the step."""
        layout, held = self.layout, given.final_observations
        last_seen = {key: read.own(array) for key, array in self.observations.items()}
        if held is None:
            return select(last_seen, rows)
        if is_per_env(held):
            picked = [held[row] for row in np.arange(read.size)[rows]]
            finals = {field.key: read.own(_one_by_one(field, picked)) for field in layout.fields}
        else:
            finals = {field.key: read.field(field, held, rows) for field in layout.fields}
        if layout.mask_source is not None:
            masks = self._final_masks(given)
            masks = read.library.ones_like(last_seen[MASK]) if masks is None else read.masks(masks)
            finals[MASK] = (layout.actions.lifted_where_stuck(masks) | terminated[:, None])[rows]
        return finals

    def _final_masks(self, given: SimulatorStep) -> Any:
        """For all envs, or None if the simulator keeps none from before the reset."""
        held = given.final_observations
        if self.layout.mask_source == "observation":
            return [each and each[MASK] for each in held] if is_per_env(held) else held[MASK]
        is_kept = self.layout.mask_source == "info" and MASK in given.info.get("final_info", ())
        return given.final_info[MASK] if is_kept else None

    def _reports(self, info: Mapping[str, Any], read: ArrayReader, rows: Any) -> Columns:
        return {name: read.info(info, key)[rows] for name, key in self._metric_keys.items()}

    def reports_so_far(self, rows: np.ndarray) -> list[Report]:
        """Of episodes that have not ended."""
        return as_reports(self._reports(self._last_info, self._on_host, rows))

    def original(self, row: int) -> Original:
        """One env's latest observation and info, as that env alone would have given them."""
        info = {
            key: value[row]
            for key, value in self._last_info.items()
            if getattr(value, "shape", ())[:1] == (self.simulator.size,)
        }
        return Original(copy.deepcopy(_rows(self._last_observations, row)), info)

    def note_ends(self, reports: Columns, cut_without_final: np.ndarray) -> None:
        self._reported.append(reports)
        if self.warns_of_guesses and cut_without_final.any():
            self.warns_of_guesses = False
            logging.getLogger("rl_lightning").warning(
                'The simulator gives no info["final_obs"], so at a time limit the value is '
                "bootstrapped from the last observation that was seen. In Isaac Lab, set "
                "compute_final_obs in the env's config."
            )

    def fault(self, error: UnfitValue) -> RunError:
        name = "the batch" if error.row is None else f"{self._name} {self._first_index + error.row}"
        return env_fault(name, error.what, self.steps)

    def take_reports(self) -> list[Report]:
        return [report for block in self.take_columns() for report in as_reports(block)]

    def take_columns(self) -> list[Columns]:
        reported, self._reported = self._reported, []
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
        own, state = self._on_host.own, access.batch_state(self.simulator.env)
        resetting = None if self._resetting is None else own(self._resetting)
        return [state, resetting, {k: own(x) for k, x in self.observations.items()}, self.steps]

    def restore(self, snapshots: list[Any]) -> None:
        state, self._resetting, self.observations, self.steps = snapshots
        access.set_batch_state(self.simulator.env, state)

    def close(self) -> None:
        self.simulator.close()


def _one_by_one(field: Field, observations: Sequence[Any]) -> np.ndarray:
    """From an object for each env, which is None where the episode goes on."""
    blank = np.zeros(field.shape, field.dtype)
    return np.array([blank if each is None else field.read(each) for each in observations])


class BatchedEpisodes(EpisodeBatch):
    """Counts the first episode of each env. The others have to step too, with legal actions."""

    has_copies = False

    def __init__(self, envs: BatchedEnvs, render_mode: str | None) -> None:
        super().__init__(1 if render_mode else envs.simulator.size, render_mode)
        self._envs, envs.warns_of_guesses = envs, False

    def reset(self, seeds: Sequence[int]) -> Arrays:
        self._counted = slice(len(seeds))
        self._running = np.arange(self._envs.simulator.size) < len(seeds)
        self._reports: dict[int, Report] = {}
        return self._of_counted(self._envs.reset(seeds))

    def _of_counted(self, observations: Arrays) -> Arrays:
        arrays = select(observations, self._counted)
        if self._envs.layout.keeps_original:
            arrays[ORIGINAL] = np.array([*map(self._envs.original, range(self._counted.stop))])
        return arrays

    def due(self, allowed: np.ndarray) -> np.ndarray:
        return np.flatnonzero(self._running[self._counted] & allowed)

    def step_rows(self, rows: np.ndarray, values: np.ndarray) -> Step:
        self.draw()
        envs, counted = self._envs, self._counted
        masks = None if envs.layout.mask_source is None else envs.observations[MASK]
        for_all = envs.layout.actions.resting(masks, len(self._running))
        for_all[rows] = values
        observations, rewards, terminated, truncated, *_ = envs.step(for_all)
        ended = np.flatnonzero(terminated | truncated)
        self._reports = dict(zip(ended.tolist(), envs.take_reports(), strict=True)) | self._reports
        acted, self._running[ended] = self._running[counted].copy(), False
        flags = terminated[counted] & acted, truncated[counted] & acted
        return Step(
            self._of_counted(observations), rewards[counted] * acted[:, None], *flags, None, acted
        )

    def results(self, totals: np.ndarray, lengths: np.ndarray) -> list[EpisodeResult]:
        cut = np.flatnonzero(self._running)
        reports = self._reports | dict(
            zip(cut.tolist(), self._envs.reports_so_far(cut), strict=True)
        )
        return [
            EpisodeResult(float(totals[row]), int(length), not self._running[row], reports[row])
            for row, length in enumerate(lengths)
        ]

    def render(self) -> Any:
        return self._envs.simulator.render()

    def close(self) -> None:
        self._envs.close()
