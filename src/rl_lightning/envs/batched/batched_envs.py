"""A simulator's steps, whichever way it resets its envs. One step serves arrays and tensors."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium.vector import AutoresetMode

from rl_lightning.core.errors import RunError, diverged
from rl_lightning.envs.batched import access
from rl_lightning.envs.batched.readers import ALL_ROWS, ArrayReader, TaskLog, TensorReader
from rl_lightning.envs.batched.reset_check import ResetCheck
from rl_lightning.envs.batched.simulator import Simulator, SimulatorStep, is_per_env
from rl_lightning.envs.env_batch import EnvBatch, Step
from rl_lightning.envs.episode_metrics import Columns, Report, as_reports, metric_names
from rl_lightning.envs.make import env_fault, exit_fault
from rl_lightning.spaces.fields import MASK, Arrays, Field, select
from rl_lightning.spaces.layout import Layout, Original, raw_mask
from rl_lightning.spaces.values import Array, Rows, UnfitValue, read_reward_batch, rows_in


class _Unchecked(NamedTuple):
    """A step on a device, and the values that were sent for it."""

    values: torch.Tensor
    step: Step


class BatchedEnvs(EnvBatch):
    """A library's batch as an `EnvBatch`. On a GPU, checks wait for `settle`, which reads once."""

    def __init__(
        self,
        simulator: Simulator,
        layout: Layout,
        info_metrics: Sequence[str] = (),
        name: str = "env",
        first_index: int = 0,
        *,
        is_for_training: bool = True,
    ) -> None:
        """Only training needs final observations, the task's log, and its resets watched."""
        self.simulator, self.layout = simulator, layout
        self._metric_keys = metric_names(info_metrics)
        self._is_for_training = is_for_training
        self._info_metrics, self._name, self._first_index = info_metrics, name, first_index
        self.reader = self._on_host = ArrayReader(simulator.size, layout.actions)
        self.steps = 0
        self.observations: dict[str, Array] = {}
        """The latest."""
        self._resetting: Array = None
        """The envs whose next step only resets them."""
        self._reported: list[tuple[Array, Columns]] = []
        """Which envs ended in a step, and the numbers of the rows that the reader picked."""
        self._unchecked: list[_Unchecked] = []
        self._task_log = TaskLog()
        self._last_observations: Any = None
        self._last_info: Mapping[str, Any] = {}

    def reading(self, layout: Layout) -> "BatchedEnvs":
        """Return the same simulator, to be reset and read in another way."""
        return BatchedEnvs(
            self.simulator,
            layout,
            self._info_metrics,
            self._name,
            self._first_index,
            is_for_training=self._is_for_training,
        )

    @property
    def is_on_device(self) -> bool:
        """Whether its steps hold tensors that stay on the simulator's device."""
        return self.reader is not self._on_host

    @property
    def starts_whole(self) -> bool:
        return self.simulator.starts_whole

    def own(self, array: np.ndarray) -> Array:
        return self.reader.own(array)

    def reset(self, seeds: Sequence[int]) -> Arrays:
        simulator, self._resetting, self._unchecked = self.simulator, None, []
        try:
            self._last_observations, self._last_info = simulator.reset(seeds[0])
            self.observations = self.read(self._last_observations, self._last_info, self._on_host)
        except UnfitValue as error:
            raise self.fault(error) from None
        self._mode = simulator.mode
        if self._is_for_training and simulator.device is not None:
            simulator.stagger(seeds[0])
        if self.layout.keeps_tensors and simulator.can_stay_on_device:
            self.reader = TensorReader(simulator.size, self.layout.actions, simulator.device)
            self.observations = {key: self.own(rows) for key, rows in self.observations.items()}
        is_guess = self._is_for_training and simulator.declared_mode is None
        self._reset_check = ResetCheck() if is_guess else None
        return self.observations

    def step(self, values: Array) -> Step:
        self.steps += 1
        actions = self.layout.actions.unpack_batch(values)
        try:
            given = self.simulator.step(
                actions if self.is_on_device else self.simulator.as_native(actions)
            )
            step = self._translate(given, self.reader)
        except UnfitValue as error:
            raise self.fault(error) from None
        except SystemExit as error:
            raise exit_fault(error, "the batch", f"at step {self.steps}") from None
        self.observations = step.observations
        if self._is_for_training and isinstance(log := given.info.get("log"), Mapping):
            self._task_log.add(log)
        if self.is_on_device:
            self._unchecked.append(_Unchecked(values, step))
        elif (check := self._reset_check) is not None:
            check.judge(check.count((step.terminated | step.truncated)[None], step.rewards[None]))
        return step

    def settle(self) -> int | None:
        if not self._unchecked:
            return None
        unchecked, self._unchecked = self._unchecked, []
        steps: list[Any] = [each.step for each in unchecked]
        rewards = torch.stack([each.rewards for each in steps])
        terminated = torch.stack([each.terminated for each in steps])
        truncated = torch.stack([each.truncated for each in steps])
        # One sum tells whether all is finite. If it is not, the host finds the step at fault.
        total = rewards.sum() + torch.stack([each.values for each in unchecked]).sum()
        for key in (field.key for field in self.layout.fields if field.dtype == "float32"):
            total += torch.stack([each.observations[key] for each in steps]).sum()
            if self._is_for_training:
                finals = torch.stack([each.final_observations[key] for each in steps])
                is_cut = (truncated & ~terminated).view(*truncated.shape, *[1] * (finals.ndim - 2))
                total += finals.where(is_cut, 0).sum()
        is_sound = total.isfinite()
        if self.layout.mask_source is not None:
            masks = torch.stack([each.observations[MASK] for each in steps])
            is_sound &= self.layout.actions.legal_rows(masks).all()
        invalid = [(~each.valid).sum() for each in steps if each.valid is not None]
        counts = [is_sound.long(), sum(invalid, rewards.new_zeros((), dtype=torch.int64))]
        if (check := self._reset_check) is not None:
            counts += check.count(terminated | truncated, rewards)
        is_sound, invalid_rows, *of_resets = torch.stack(counts).tolist()
        if not is_sound:
            self._find_fault(unchecked)
        if check is not None:
            check.judge(of_resets)
        return terminated.numel() - invalid_rows

    def _find_fault(self, unchecked: Sequence[_Unchecked]) -> None:
        """Make the host's own checks, in their order. A sum may also just have overflowed."""
        self.steps -= len(unchecked)
        read = self._on_host
        for values, step in unchecked:
            self.steps += 1
            if not values.isfinite().all():
                raise diverged()
            is_cut = read.flags(step.truncated) & ~read.flags(step.terminated)
            try:
                read_reward_batch(step.rewards, read.size)
                for field in (replace(each, path=()) for each in self.layout.fields):
                    seen = read.field(field, step.observations[field.key])
                    if step.final_observations is not None and is_cut.any():
                        read.finals(field, step.final_observations[field.key], is_cut, is_cut, seen)
                if self.layout.mask_source is not None:
                    read.check_legal(read.masks(step.observations[MASK]))
            except UnfitValue as error:
                raise self.fault(error) from None

    def _translate(self, given: SimulatorStep, read: ArrayReader) -> Step:
        terminated = read.flags(given.terminated)
        truncated = read.flags(given.truncated)
        valid = None if self._resetting is None else ~self._resetting
        if valid is not None:
            terminated, truncated = terminated & valid, truncated & valid
        ended = terminated | truncated
        if self.simulator.has_finite_horizon:  # nothing follows its time limit
            terminated = ended
        rewards = self._rewards(given, read, ended, valid)
        self._resetting, self._last_observations = None, given.observations
        self._last_info = given.info
        if (rows := read.rows_of(ended)) is None:
            observations = self.read(given.observations, given.info, read)
            return Step(observations, rewards, terminated, truncated, None, valid)
        self._reported.append((ended, self._reports(given.final_info, read, rows)))
        if self._mode is AutoresetMode.SAME_STEP:
            observations = self.read(given.observations, given.info, read)
            if not self._is_for_training:
                return Step(observations, rewards, terminated, truncated, None)
            finals = self._finals(given, read, rows, terminated, ended)
            lacks_finals = given.final_observations is None
            return Step(observations, rewards, terminated, truncated, finals, None, lacks_finals)
        observations = self.read(given.observations, given.info, read, ~terminated)
        finals = select(observations, rows)
        if self._mode is AutoresetMode.NEXT_STEP:
            self._resetting = ended
        else:
            for key, first in self.read(*self.simulator.reset_rows(ended), read, ended).items():
                observations[key][ended] = first[ended]
        return Step(observations, rewards, terminated, truncated, finals, valid)

    def read(
        self, observations: object, info: Mapping[str, Any], read: ArrayReader, acting: Array = None
    ) -> dict[str, Array]:
        """Read the observations and masks. Only the envs that are `acting` need a legal action."""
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

    def _rewards(
        self, given: SimulatorStep, read: ArrayReader, ended: Array, valid: Array
    ) -> Array:
        layout = self.layout
        library = read.library
        rewards = read.rewards(given.rewards)
        if (count := rewards.shape[1]) != layout.reward_size:
            raise UnfitValue(f"{count} numbers instead of {layout.reward_size} in the reward")
        for key, missing in layout.info_columns:
            last, now = (read.info(info, key, missing) for info in (given.final_info, given.info))
            rewards = library.hstack([rewards, read.rewards(library.where(ended, last, now))])
        return rewards if valid is None else library.where(valid[:, None], rewards, 0.0)

    def _finals(
        self, given: SimulatorStep, read: ArrayReader, rows: Rows, terminated: Array, ended: Array
    ) -> dict[str, Array]:
        """Read the final observations of the envs that were reset within the step."""
        layout, held, last_seen = self.layout, given.final_observations, self.observations
        if held is None:
            return select(last_seen, rows)
        if is_per_env(held):
            picked = [held[row] for row in np.arange(read.size)[rows]]
            finals = {field.key: read.own(_one_by_one(field, picked)) for field in layout.fields}
        else:
            is_needed = None if self.is_on_device else ended & ~terminated
            finals = {
                field.key: read.finals(field, held, rows, is_needed, last_seen[field.key])
                for field in layout.fields
            }
        if layout.mask_source is not None:
            masks = self._final_masks(given)
            masks = read.library.ones_like(last_seen[MASK]) if masks is None else read.masks(masks)
            finals[MASK] = (layout.actions.lifted_where_stuck(masks) | terminated[:, None])[rows]
        return finals

    def _final_masks(self, given: SimulatorStep) -> Any:
        """Return every env's mask from before the reset, or None if the simulator keeps none."""
        held = given.final_observations
        if self.layout.mask_source == "observation":
            return [each and each[MASK] for each in held] if is_per_env(held) else held[MASK]
        is_kept = self.layout.mask_source == "info" and MASK in given.info.get("final_info", ())
        return given.final_info[MASK] if is_kept else None

    def _reports(self, info: Mapping[str, Any], read: ArrayReader, rows: Rows) -> Columns:
        return {name: read.info(info, key)[rows] for name, key in self._metric_keys.items()}

    def reports_so_far(self) -> Columns:
        """Return the metrics of each env's latest step, whether or not that ended an episode."""
        return self._reports(self._last_info, self.reader, ALL_ROWS)

    def take_latest_report(self) -> Columns | None:
        """Return the last step's metrics for each env, if an episode may have ended in it."""
        if not self._reported:
            return None
        ended, columns = self._reported.pop()
        if self.is_on_device:
            return columns
        dense = {name: np.full(len(ended), np.nan) for name in columns}
        for name, column in columns.items():
            dense[name][ended] = column
        return dense

    def originals(self, rows: int) -> np.ndarray:
        """Return the first envs' latest observations and infos, as single envs would give them."""
        size = self.simulator.size
        observations = rows_in(self._last_observations, slice(rows))
        info = {
            key: value
            for key, value in self._last_info.items()
            if getattr(value, "shape", ())[:1] == (size,)
        }

        def original(row: int) -> Original:
            own_info = {key: values[row] for key, values in info.items()}
            return Original(copy.deepcopy(rows_in(observations, row)), own_info)

        return np.fromiter(map(original, range(rows)), object, rows)

    def fault(self, error: UnfitValue) -> RunError:
        """Make the error for a value that does not fit, naming the env and the step."""
        name = "the batch" if error.row is None else f"{self._name} {self._first_index + error.row}"
        return env_fault(name, error.what, self.steps)

    def take_reports(self) -> list[Report]:
        return [report for block in self.take_columns() for report in as_reports(block)]

    def take_columns(self) -> list[Columns]:
        reported, self._reported = self._reported, []
        if not (reported and self.is_on_device):
            return [columns for _, columns in reported]
        ended = torch.cat([flags for flags, _ in reported])
        names = reported[0][1]
        columns = {name: torch.cat([each[name] for _, each in reported]) for name in names}  # type: ignore[misc]
        return [{name: column[ended].numpy(force=True) for name, column in columns.items()}]

    def take_task_metrics(self) -> dict[str, float]:
        return self._task_log.take_means()

    def state_dict(self) -> dict[str, int] | None:
        return self.simulator.counters() or None

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.simulator.set_counters(state)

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
        own = self._on_host.own
        state = access.batch_state(self.simulator.env)
        resetting = None if self._resetting is None else own(self._resetting)
        return [state, resetting, {k: own(x) for k, x in self.observations.items()}, self.steps]

    def restore(self, snapshots: list[Any]) -> None:
        state, resetting, observations, self.steps = snapshots
        self._resetting = None if resetting is None else self.own(resetting)
        self.observations = {key: self.own(rows) for key, rows in observations.items()}
        access.set_batch_state(self.simulator.env, state)

    def close(self) -> None:
        self.simulator.close()


def _one_by_one(field: Field, observations: Sequence[Any]) -> np.ndarray:
    """Read a field from an object for each env, which is None where the episode goes on."""
    blank = np.zeros(field.shape, field.dtype)
    return np.array([blank if each is None else field.read(each) for each in observations])
