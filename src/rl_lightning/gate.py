"""What stands between an actor and an environment: the controller, and the rate limit."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from rl_lightning.actors import Actor, Noise
from rl_lightning.core.errors import RunError
from rl_lightning.spaces.actions import ActionOutsideSpace, Actions
from rl_lightning.spaces.controller import Rule, is_plain_function
from rl_lightning.spaces.fields import CONTROLLER, MASK, PREVIOUS, Arrays
from rl_lightning.spaces.layout import ORIGINAL
from rl_lightning.spaces.values import Array, Rows, constant, library_of

_ALL_ROWS = slice(None)


class Gate:
    """Keeps the actions of a batch of rows within the controller's band and the rate limit.

    Each observation goes through `show` once, and the action that is chosen on it through `send`.
    """

    def __init__(
        self, actions: Actions, rows: int, own: Callable[[np.ndarray], Array] = np.asarray
    ) -> None:
        """`own` turns an array into the kind that the steps hold."""
        self.actions = actions
        self.is_open = actions.max_change is None and actions.controller is None
        """Whether every action passes as it is."""
        self._rules: list[Rule | None] = [None] * rows
        self._is_starting = np.ones(rows, bool)
        self._previous: Array = None if actions.max_change is None else own(actions.rest(rows))
        self._shown: Arrays = {}

    def start_episodes(self, starts: Array) -> None:
        """Reset the rows whose flag is set."""
        if self.actions.max_change is not None:
            rest = constant(self.actions.rest(1), starts)
            self._previous = library_of(starts).where(starts[:, None], rest, self._previous)
        if self.actions.controller is not None:
            self._is_starting |= starts

    def show(self, observations: Arrays, rows: Rows = _ALL_ROWS) -> Arrays:
        """Add the previous action and the controller's to the observations of these rows."""
        self._shown = shown = observations if self.is_open else dict(observations)
        if self.actions.max_change is not None:
            shown[PREVIOUS] = self._previous[rows]
        if self.actions.controller is not None:
            numbers = np.arange(len(self._rules))[rows]
            seen = (each.observation for each in observations[ORIGINAL])
            shown[CONTROLLER] = np.array([*map(self._ask_controller, numbers, seen)], np.float32)
        return shown

    def send(
        self, values: Array, shown: Arrays, rows: Rows = _ALL_ROWS, *, corrects: bool
    ) -> Array:
        """Return the values to step with.

        If the actor `corrects`, its own add to the controller's.
        """
        if self.is_open:
            return values
        values = self.actions.gated(values, shown, corrects=corrects)
        if self.actions.max_change is not None:
            library = library_of(values)
            self._previous = self._previous + 0  # what has been shown stays as it is
            sent = values[:, len(self.actions.sizes) :]
            self._previous[rows] = library.asarray(sent, dtype=library.float32)
        return values

    def act(
        self, actor: Actor, shown: Arrays, state: Array, noise: Noise | None, rows: Rows = _ALL_ROWS
    ) -> tuple[Array, Array, Array]:
        """Let an actor choose. Returns its choice, the values to step with, and its next state."""
        seen = shown if actor.reads_original else without_originals(shown)
        chosen, state = actor.act(seen, state, noise)
        return chosen, self.send(actor.values(chosen), shown, rows, corrects=actor.corrects), state

    def way_back(self) -> Iterator[np.ndarray]:
        """Yield values that lead one row to the controller's last action, or else to rest."""
        actions, shown = self.actions, self._shown
        goal = shown[CONTROLLER] if CONTROLLER in shown else actions.resting(shown.get(MASK))
        if actions.max_change is not None and PREVIOUS in shown:
            # Back to the previous values first, as the last ones may or may not have been applied.
            values = np.hstack([goal[:, : len(actions.sizes)], shown[PREVIOUS]])
            while not np.array_equal(values, goal):
                yield values
                values = actions.limited(goal, values[:, len(actions.sizes) :])
        yield goal

    def _ask_controller(self, row: int, observation: object) -> np.ndarray:
        controller, rule = self.actions.controller, self._rules[row]
        assert controller is not None
        if rule is None or (self._is_starting[row] and not hasattr(rule, "reset")):
            rule = self._rules[row] = controller.new_rule()
        try:
            if self._is_starting[row] and hasattr(rule, "reset"):
                rule.reset()
            values = self.actions.pack(action := rule(copy.deepcopy(observation)), clip=True)
            if self._is_starting[row] and is_plain_function(rule):
                again = self.actions.pack(rule(copy.deepcopy(observation)), clip=True)
                if not np.array_equal(values, again):
                    raise controller.hidden_state_error()
            self._is_starting[row] = False
            return values
        except ActionOutsideSpace:
            problem = f"gave {action!r:.80}, which is no action of this environment"
            raise RunError(f"the controller {controller.player.name} {problem}") from None
        except Exception as error:
            error.add_note(f"raised by the controller {controller.player.name}")
            raise

    def state_dict(self) -> list[Any]:
        """Return each row's controller state: its own `state_dict()`, or else its attributes."""
        return copy.deepcopy([_state_of(rule) for rule in self._rules])

    def load_state_dict(self, states: list[Any]) -> None:
        """Restore each row's controller. The rows must have been shown an observation."""
        for rule, state in zip(self._rules, copy.deepcopy(states), strict=True):
            if hasattr(rule, "load_state_dict"):
                rule.load_state_dict(state)  # type: ignore[union-attr]
            else:
                for name, value in state.items():
                    object.__setattr__(_owner_of(rule), name, value)


def without_originals(observations: Arrays) -> Arrays:
    """Return the observations without the copy that is kept for functions to read."""
    if ORIGINAL not in observations:
        return observations
    return {key: rows for key, rows in observations.items() if key != ORIGINAL}


def _owner_of(rule: object) -> object:
    return getattr(rule, "__self__", rule)


def _state_of(rule: object) -> object:
    if hasattr(rule, "state_dict"):
        return rule.state_dict()
    if is_plain_function(rule):
        return {}
    state: Any = object.__getstate__(_owner_of(rule))  # a pair, where it has slots
    parts = filter(None, state if isinstance(state, tuple) else [state])
    return {k: x for part in parts for k, x in part.items() if not is_plain_function(x)}
