"""Attributes of the training envs that follow a schedule, or go through lessons."""

import inspect
from collections.abc import Mapping
from numbers import Real
from types import FunctionType
from typing import Any

from rl_lightning.core.schedules import value_at
from rl_lightning.core.validation import SettingError
from rl_lightning.envs.config import EnvConfig
from rl_lightning.envs.env_batch import EnvBatch
from rl_lightning.envs.source import Source


def check_settable(source: Source, copy: object) -> None:
    """Refuse a schedule or lessons for something that cannot be set."""
    for setting in ("schedules", "lessons"):
        for name in getattr(source.config, setting):
            refuse_unsettable(source.holder_of(copy, name), name, f"env.{setting}.{name}")


def refuse_unsettable(holder: object, name: str, key: str) -> None:
    """Refuse to set a read-only property, or a method, whose place a value would take."""
    found = inspect.getattr_static(type(holder), name, None)
    is_read_only = isinstance(found, property) and found.fset is None
    if is_read_only or isinstance(found, FunctionType | staticmethod | classmethod):
        what = "a read-only property" if is_read_only else "a method"
        raise SettingError(key, f"{name} is {what}; name an attribute that can be set")


class Curriculum:
    """Sets attributes of the training envs, by schedules and by lessons."""

    def __init__(self, config: EnvConfig, total_steps: int) -> None:
        self._schedules, self._lessons = config.schedules, config.lessons
        self._total_steps = total_steps
        self._progress = dict.fromkeys(config.lessons, (0, 0))
        """By attribute: the lesson's number, and the step at which it began."""
        self.applied: dict[str, Any] = {}

    def check_attributes(self, envs: EnvBatch) -> None:
        """Refuse an attribute that the envs lack, as setting it would silently change nothing."""
        for setting, names in (("schedules", self._schedules), ("lessons", self._lessons)):
            for name in names:
                try:
                    envs.call(name, (), {})
                except AttributeError:
                    problem = f"the environment has no attribute {name}"
                    raise SettingError(f"env.{setting}.{name}", problem) from None

    def apply(self, envs: EnvBatch, count: int, step: int, *, again: bool = False) -> None:
        """Set the attributes that have changed, or `again` all of them."""
        for name, value in self._values(step).items():
            if again or self.applied[name] is not value:
                envs.set_attr(name, [value] * count)
                self.applied[name] = value

    def _values(self, step: int) -> dict[str, Any]:
        scheduled = self._schedules.items()
        return {name: value_at(each, step, self._total_steps) for name, each in scheduled} | {
            name: each.values[self._progress[name][0]] for name, each in self._lessons.items()
        }

    def metrics(self) -> dict[str, float]:
        """Return the present values and lessons, by the names that they are logged as."""
        numbers = {k: float(v) for k, v in self.applied.items() if isinstance(v, Real)}
        numbers |= {f"{name}_lesson": number for name, (number, _) in self._progress.items()}
        return {f"curriculum/{name}": value for name, value in numbers.items()}

    def advance(self, metrics: Mapping[str, float], step: int) -> None:
        """Move on by one lesson at most, where an epoch's metric has reached its threshold."""
        for name, lessons in self._lessons.items():
            number, began = self._progress[name]
            if number + 1 == len(lessons.values) or step - began < lessons.min_steps:
                continue
            threshold = lessons.threshold
            needed = threshold[number] if isinstance(threshold, tuple) else threshold
            if lessons.metric in metrics and metrics[lessons.metric] >= needed:
                self._progress[name] = number + 1, step

    def state_dict(self) -> dict[str, tuple[int, int]]:
        """Return each attribute's lesson, and the step at which it began."""
        return dict(self._progress)

    def load_state_dict(self, state: Mapping[str, tuple[int, int]]) -> None:
        """Restore the progress. The lessons may have changed since it was saved."""
        for name in self._progress.keys() & state.keys():
            number, began = state[name]
            self._progress[name] = min(number, len(self._lessons[name].values) - 1), began
