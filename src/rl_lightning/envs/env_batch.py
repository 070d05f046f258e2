"""What actors act in: rows that play one episode after another, or one episode each."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from rl_lightning.actors import Generators
from rl_lightning.core.errors import InputError
from rl_lightning.core.signals import Halted
from rl_lightning.envs.episode_metrics import Columns, Report, as_columns
from rl_lightning.envs.make import layers
from rl_lightning.gate import Gate
from rl_lightning.spaces.fields import Arrays
from rl_lightning.spaces.layout import Layout
from rl_lightning.spaces.values import Array


class Step(NamedTuple):
    """The result of stepping a batch: arrays, or tensors if its layout `keeps_tensors`."""

    observations: Arrays
    """[rows, ...]. Where an episode ended, the next one's first, unless an invalid step follows."""
    rewards: np.ndarray
    """[rows, columns]"""
    terminated: np.ndarray
    truncated: np.ndarray
    final_observations: Arrays | None
    """[episodes, ...]: the last observation of each episode that ended, or None if none did.

    Tensors have a row for every env, as picking some would make the host wait.
    """
    valid: np.ndarray | None = None
    """False where the action was ignored, as in a reset step or for an absent agent.

    Such steps lie only between episodes, with no end flag and no reward, and the last of them
    returns the new episode's first observation. None means that all rows are valid.
    """
    lacks_finals: bool = False
    """Whether the observations that were acted on stand in for final ones that were not given."""


class Playable(ABC):
    """A batch of rows that `play` can step. The arrays that it returns are the caller's to keep."""

    is_real_time = False
    """Whether it is one plant, which keeps running on the last action that it was sent."""

    @abstractmethod
    def reset(self, seeds: Sequence[int]) -> Arrays:
        """Start an episode for each seed, and return the first observations."""

    @abstractmethod
    def due(self, allowed: np.ndarray) -> np.ndarray | slice:
        """Return the rows that act next, given those that may.

        With an empty array, play is over.
        """

    @abstractmethod
    def step_rows(self, rows: Any, values: np.ndarray) -> Step:
        """Step the rows that are due with these `Actions.values`, and answer for all rows."""

    @abstractmethod
    def close(self) -> None:
        """Close the envs."""

    def row_seeds(self, seeds: Sequence[int]) -> Sequence[int]:
        """Return a seed for each row that `reset(seeds)` gives."""
        return seeds

    def generators(self, seeds: Sequence[int]) -> Generators:
        """Return generators for the actor's noise, apart from those that the envs seed."""
        return [np.random.default_rng([seed, 1]) for seed in self.row_seeds(seeds)]

    def goes_on(self, step: Step) -> Array:
        """Return the rows whose actor keeps its state after the step just taken."""
        return ~(step.terminated | step.truncated)

    def hand_back(self, gate: Gate) -> None:
        """Leave a plant whose episode is under way on its controller's action, or at rest."""
        if not self.is_real_time:
            return
        for values in gate.way_back():
            with suppress(Exception, Halted):  # a failed sensor must not stop the actuator
                rows: Any = self.due(np.ones(1, bool))
                if not (len(rows) and self.goes_on(self.step_rows(rows, values)).all()):
                    return

    @contextmanager
    def handing_back(self, gate: Gate) -> Iterator[None]:
        """Hand a plant back after any error or stop in here."""
        try:
            yield
        except BaseException:
            self.hand_back(gate)
            raise

    def own(self, array: np.ndarray) -> Array:
        """Convert an array to the kind that its steps hold. Call it after `reset`."""
        return array


class EnvBatch(Playable):
    """The envs of training, in which each row plays one episode after another."""

    @property
    def starts_whole(self) -> bool:
        """Whether the episodes that `reset` began are whole ones, as far as is known."""
        return True

    @abstractmethod
    def step(self, values: np.ndarray) -> Step:
        """Step every row with these `Actions.values`, and reset those whose episode ends."""

    @abstractmethod
    def snapshot(self) -> list[Any]:
        """Return the episodes in progress. It is asked only where the source resumes exactly."""

    @abstractmethod
    def restore(self, snapshots: list[Any]) -> None:
        """Restore what `snapshot` gave."""

    @abstractmethod
    def call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        """Call a method of each env, or read any other attribute."""

    @abstractmethod
    def set_attr(self, name: str, values: Sequence[Any]) -> None:
        """Set an attribute, with a value for each env."""

    def due(self, allowed: np.ndarray) -> np.ndarray:
        return np.arange(len(allowed) if allowed.all() else 0)

    def step_rows(self, rows: np.ndarray, values: np.ndarray) -> Step:
        return self.step(values)

    def call_one(self, name: str, args: tuple[Any, ...]) -> Any:
        """Return the result of any one env."""
        return self.call(name, args, {})[0]

    def settle(self) -> int | None:
        """Make the checks that wait for a device, of all steps since the last call.

        Returns how many of their rows were valid, if the steps hold tensors.
        """
        return None

    def take_task_metrics(self) -> dict[str, float]:
        """Return the means of what a simulator has logged itself since the last call."""
        return {}

    def take_reports(self) -> list[Report]:
        """Return the metrics of the episodes that ended since the last call, for `rollout/`."""
        return []

    def take_columns(self) -> list[Columns]:
        """Return the same numbers as blocks of columns, which is quicker for thousands of envs."""
        return [as_columns(self.take_reports())]

    def state_dict(self) -> Any:
        """Return what outlives episodes, such as a pool of opponents. It is always saved."""
        return None

    def load_state_dict(self, state: Any) -> None:
        """Restore what `state_dict` gave, unless that was None. It comes before `reset`."""
        raise NotImplementedError


@dataclass(frozen=True)
class EpisodeResult:
    """The return, length and reported numbers of one episode."""

    total: float
    length: int
    ended: bool
    """False if it was cut at the cap."""
    report: Report
    responses: Mapping[str, np.ndarray] = field(default_factory=dict, compare=False)
    """By the name of a variable that has a reference: rows of time, value and reference."""


class EpisodeBatch(Playable):
    """The envs of an evaluation: one episode for each seed, so short ones are not favoured.

    In its steps, the valid rows are those that acted, and a row keeps its last observation.
    """

    has_copies = True
    """Whether each episode has a copy to itself, and so is the same if it is played alone."""
    replays_seeds = True
    """Whether an episode's seed gives that episode again, whichever others are played with it."""
    simulated_steps: int | None = None
    """Since the last reset, with those of rows that do not count, if any such had to step."""

    def __init__(self, size: int, render_mode: str | None) -> None:
        self.size = size
        """The most seeds that it takes at once."""
        self._keeps_frames = render_mode == "rgb_array"
        self._frames: list[Any] = []

    def reading(self, layout: Layout) -> "EpisodeBatch | None":
        """Return the same envs under another layout, where that spares opening them again."""
        return None

    def moves_for(self, cap: int) -> int:
        """Return how many moves a row needs for an episode of at most `cap` steps."""
        return cap

    def has_used_seeds(self, seeds: Sequence[int]) -> bool:
        """Return whether the episodes just played on these seeds may have depended on them."""
        return True

    def are_in_one_state(self) -> bool:
        """Return whether all copies are known to be in the same state."""
        return False

    def must_play_again(self) -> bool:
        """Return whether the episodes just played turned out not to be whole.

        The next ones will be.
        """
        return False

    @abstractmethod
    def results(self, totals: np.ndarray, lengths: np.ndarray) -> list[EpisodeResult]:
        """Return each episode's result, given each row's sum of rewards and its number of steps."""

    @abstractmethod
    def render(self) -> Any:
        """Return a frame of the first episode."""

    def draw(self) -> None:
        """Call before each step of the environment."""
        if self._keeps_frames:
            self._frames.append(copy.copy(self.render()))

    def take_frames(self, *, is_over: bool = False) -> list[Any]:
        """Return the frames that were drawn since the last call."""
        frames, self._frames = self._frames, []
        return frames


def called(attribute: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call an attribute if it is a method, and else return it."""
    return attribute(*args, **kwargs) if callable(attribute) else attribute


def attribute_holder(env: object, name: str) -> Any:
    """Return the layer that has an attribute. A new one belongs on the innermost env."""
    *wrappers, inner = layers(env)
    return next((layer for layer in wrappers if hasattr(layer, name)), inner)


def set_attribute(env: object, name: str, value: object) -> None:
    """Set an attribute on the layer that has it."""
    setattr(attribute_holder(env, name), name, value)


class TrainingEnvs:
    """This process's training environments, with the methods of Gymnasium's vector envs."""

    def __init__(self, batch: Callable[[], EnvBatch], num_envs: int) -> None:
        self._batch, self.num_envs = batch, num_envs
        self.assigned: dict[str, list[Any]] = {}

    def call(self, name: str, *args: object, **kwargs: object) -> tuple[Any, ...]:
        """Call a method of each environment, and return the results."""
        return tuple(self._batch().call(name, args, kwargs))

    def call_first(self, name: str, *args: object) -> Any:
        """Call a method that any of the environments would answer alike, on one of them."""
        return self._batch().call_one(name, args)

    def get_attr(self, name: str) -> tuple[Any, ...]:
        """Return an attribute of each env. As in Gymnasium, one that can be called is called."""
        return self.call(name)

    def set_attr(self, name: str, values: object) -> None:
        """Set an attribute. A list or tuple has a value for each env, and any other goes to all."""
        each = list(values) if isinstance(values, list | tuple) else [values] * self.num_envs
        if len(each) != self.num_envs:
            raise InputError(
                f"set_attr got {len(each)} values of {name} for {self.num_envs} environments; "
                "to give all of them one list, repeat it for each"
            )
        self._batch().set_attr(name, each)
        self.assigned[name] = each

    def assign_again(self) -> None:
        """Repeat every `set_attr`, after the environments were closed for another's turn."""
        for name, values in self.assigned.items():
            self._batch().set_attr(name, values)
