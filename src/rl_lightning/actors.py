"""The one interface of whoever acts, and the actors that need no torch: a function, and chance."""

import inspect
import itertools
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rl_lightning.core.components import check_call
from rl_lightning.core.errors import InputError
from rl_lightning.spaces.actions import Actions
from rl_lightning.spaces.description import Spaces
from rl_lightning.spaces.fields import MASK, Arrays, Field, select
from rl_lightning.spaces.layout import ORIGINAL, Original
from rl_lightning.spaces.values import Array, library_of


class BatchDraws(NamedTuple):
    """One generator for all the rows of a tensor simulator."""

    rng: Any
    """A `DeviceRng`."""
    rows: int


Generators = Sequence[np.random.Generator] | BatchDraws
"""Or else one for each row. Rows may share one, and then draw from it in order."""


class Noise(NamedTuple):
    """The random numbers behind an actor's choice. They are drawn apart, so actors act alike."""

    draws: Any
    """A row for each row of the batch. Their meaning is the actor's."""
    explores: Array | None = None
    """In training, the rows that take a uniformly random action instead of a policy's."""


class Actor(ABC):
    """Chooses actions for a batch of rows. Whoever calls it keeps the state of each row."""

    actions: Actions
    fields: tuple[Field, ...] = ()
    reads_masks = False
    reads_original = False
    memory_size = 0
    takes_tensors = False
    """Whether it also acts on tensors. It does so when its state is one."""
    keeps_states = True
    """Whether learning needs the state that it acted from at each step."""
    corrects = True
    """Beside a controller: whether it chooses a correction, and not the whole action."""

    def initial_state(self, rows: int) -> np.ndarray:
        """Return the state at the start of an episode."""
        return np.zeros((rows, self.memory_size), np.float32)

    @abstractmethod
    def noise(self, generators: Generators) -> Noise | None:
        """Draw the noise for one step, or return None if it needs none."""

    @abstractmethod
    def act(self, observations: Arrays, state: Array, noise: Noise | None) -> tuple[Array, Array]:
        """Return an action for each row, raw unless `values` says otherwise, and the next state."""

    def fingerprint(self) -> Hashable | None:
        """Return a value that tells it from other actors, or None if it may act at random."""
        return None

    def values(self, chosen: np.ndarray) -> np.ndarray:
        """Turn what `act` chose into the values that a batch of environments takes."""
        return self.actions.values(chosen)

    def env_actions(self, chosen: np.ndarray) -> list[Any]:
        """Turn what `act` chose into elements of the action space."""
        return [self.actions.unpack(row) for row in self.values(chosen)]


class LearningActor(Actor):
    """An actor with weights, of which self-play keeps past copies."""

    @abstractmethod
    def playing(self, agent: Hashable) -> "LearningActor":
        """Return the actor that reads and acts in this agent's own spaces."""

    @property
    @abstractmethod
    def spaces(self) -> Spaces:
        """The observations and actions that it was trained for."""

    @abstractmethod
    def frozen_copy(self, weights: Mapping[str, Array] | None = None) -> "LearningActor":
        """Return a copy that does not learn, with this one's weights unless others are given."""

    @abstractmethod
    def state_dict(self) -> Mapping[str, Array]:
        """Return its weights."""

    def checksum(self) -> int:
        """Return a checksum of its weights."""
        return zlib.crc32(
            b"".join(x.numpy(force=True).tobytes() for x in self.state_dict().values())
        )


class SideBySide(Actor):
    """Several actors in one batch of tensors, each with `rows` rows of its own."""

    takes_tensors = True

    def __init__(self, actors: Sequence[Actor], rows: int) -> None:
        self._actors, self._rows, self.actions = actors, rows, actors[0].actions
        self.fields = tuple(dict.fromkeys(field for each in actors for field in each.fields))
        self.memory_size = max(each.memory_size for each in actors)

    def noise(self, generators: Generators) -> Noise:
        assert isinstance(generators, BatchDraws)
        return Noise([each.noise(generators._replace(rows=self._rows)) for each in self._actors])

    def act(self, observations: Arrays, state: Array, noise: Noise | None) -> tuple[Array, Array]:
        assert noise is not None
        values, state = [], state.clone()
        for index, (actor, own_noise) in enumerate(zip(self._actors, noise.draws, strict=True)):
            rows = slice(index * self._rows, (index + 1) * self._rows)
            memory = state[rows, : actor.memory_size]
            chosen, memory[:] = actor.act(select(observations, rows), memory, own_noise)
            values.append(actor.values(chosen))
        return library_of(state).concatenate(values), state

    def values(self, chosen: np.ndarray) -> np.ndarray:
        return chosen


def uniform_draws(generators: Generators, size: int, dtype: Any = np.float64) -> Array:
    """Draw [rows, size] numbers from [0, 1)."""
    if isinstance(generators, BatchDraws):
        return generators.rng.uniform(generators.rows, size)
    runs = itertools.groupby(generators)
    return np.concatenate([rng.random((len(list(rows)), size), dtype) for rng, rows in runs])


class RandomActor(Actor):
    """Acts uniformly at random, over the legal choices and within the bounds."""

    takes_tensors = True

    def __init__(self, actions: Actions) -> None:
        self.actions, self.reads_masks = actions, bool(actions.sizes)

    def noise(self, generators: Generators) -> Noise:
        return Noise(uniform_draws(generators, self.actions.width + self.actions.mask_size))

    def act(self, observations: Arrays, state: Array, noise: Noise | None) -> tuple[Array, Array]:
        assert noise is not None
        legal = self.actions.legal(observations.get(MASK), observations)
        return self.actions.uniform(noise.draws, legal), state


class FunctionActor(Actor):
    """Acts by `function(observation)`, which also gets `agent`, `info` and `rng` if it names them.

    It chooses elements of the action space, so it needs `actions` only to step a batch.
    """

    reads_original, corrects = True, False

    def __init__(
        self,
        function: Callable[..., Any],
        actions: Actions | None = None,
        *,
        name: str = "the function",
        offered: Sequence[str] = ("agent", "info", "rng"),
    ) -> None:
        if not callable(function):
            raise InputError(f"{name} is no function")
        self._function = function
        self._extras = [each for each in offered if each in inspect.signature(function).parameters]
        check_call(f"{name} as a player", function, None, **dict.fromkeys(self._extras))
        if actions is not None:
            self.actions = actions

    def noise(self, generators: Generators) -> Noise:
        return Noise(generators)

    def act(self, observations: Arrays, state: Array, noise: Noise | None) -> tuple[Array, Array]:
        assert noise is not None
        chosen = map(self._choose, observations[ORIGINAL], noise.draws)
        return np.fromiter(chosen, object, len(state)), state

    def _choose(self, seen: Original, rng: np.random.Generator) -> object:
        extras = {"agent": seen.agent, "info": seen.info, "rng": rng}
        return self._function(seen.observation, **{name: extras[name] for name in self._extras})

    def values(self, chosen: np.ndarray) -> np.ndarray:
        return np.array([self.actions.pack(action) for action in chosen])

    def env_actions(self, chosen: np.ndarray) -> list[Any]:
        return list(chosen)
