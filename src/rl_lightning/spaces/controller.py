"""The `controller` group of settings: a rule of the user's, which a policy learns to correct."""

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any

from rl_lightning.core.components import Component, check_call
from rl_lightning.core.errors import InputError
from rl_lightning.core.validation import Fixed, PositiveFraction, SettingError, group

Rule = Callable[[Any], Any]
"""From an observation to an action, both as the environment has them."""

_PLAYER = "controller.player"


def is_plain_function(value: object) -> bool:
    """Return whether it is callable, and yet has no place for a state."""
    return inspect.isfunction(value) or inspect.isbuiltin(value) or type(value) is functools.partial


@group
class ControllerConfig:
    """Your own controller, such as a PID. The policy learns a bounded correction to its action."""

    player: Fixed[Component]
    """`f(observation)`, or a class whose instances are called so. Or a dotted path to either."""
    authority: Fixed[PositiveFraction] = 0.2
    """The largest correction, as a share of each action's range."""

    @staticmethod
    def from_shorthand(value: object) -> Any:
        """Read a bare function or path as the `player`."""
        return {"player": value} if isinstance(value, str) or callable(value) else value

    def new_rule(self) -> Rule:
        """Build a copy of the controller with a state of its own."""
        name = self.player.name
        try:
            named = self.player.resolve(None)
            if isinstance(named, type):
                rule: Any = self.player.build(None)
            elif is_plain_function(named):
                rule = functools.partial(named, **self.player.init_args)
            elif self.player.init_args:
                raise InputError(f"{name} is built already, so it takes no init_args")
            else:
                rule = copy.deepcopy(named)
            if not callable(rule):
                raise InputError(f"{name} needs a method __call__(self, observation)")
            check_call(f"{name} is given only an observation", rule, None)
        except InputError as error:
            raise SettingError(_PLAYER, str(error)) from None
        if is_plain_function(named) and hasattr(named, "reset"):
            raise self.hidden_state_error()
        return rule

    def hidden_state_error(self) -> SettingError:
        """Return the error for a function with a state, which could be neither reset nor saved."""
        return SettingError(_PLAYER, f"{self.player.name} keeps a state, so make it a class")
