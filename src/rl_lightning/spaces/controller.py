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


@group
class ControllerConfig:
    """Your own controller, such as a PID. The policy learns a bounded correction to its action."""

    player: Fixed[Component]
    """`f(observation)`, or a class whose instances are called so. Or a dotted path to either."""
    authority: Fixed[PositiveFraction] = 0.2
    """The largest correction, as a share of each action's range."""

    @staticmethod
    def from_shorthand(value: Any) -> Any:
        return {"player": value} if isinstance(value, str) or callable(value) else value

    def new_rule(self) -> Rule:
        """Build a copy of the controller with a state of its own."""
        name = self.player.name
        try:
            named = self.player.resolve(None)
            if isinstance(named, type):
                rule: Any = self.player.build(None)
            elif inspect.isfunction(named) and hasattr(named, "reset"):
                raise InputError(f"{name} keeps a state, of which each env needs its own: a class")
            else:
                rule = copy.deepcopy(named)
                if self.player.init_args:
                    rule = functools.partial(rule, **self.player.init_args)
            if not callable(rule):
                raise InputError(f"{name} needs a method __call__(self, observation)")
            check_call(f"{name} is given only an observation", rule, None)
        except InputError as error:
            raise SettingError(_PLAYER, str(error)) from None
        return rule
