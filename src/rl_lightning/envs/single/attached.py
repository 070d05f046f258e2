"""A simulator that owns the loop, as an environment whose steps come through a queue."""

import math
import queue
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

import gymnasium

from rl_lightning.core.errors import InputError, RunError
from rl_lightning.core.signals import Halted
from rl_lightning.core.validation import suggestion
from rl_lightning.envs.single.pacing import RealTime
from rl_lightning.envs.single.source import SingleSource
from rl_lightning.envs.source import ActorLoader, EnvInfo, describe_spaces
from rl_lightning.spaces.fields import MASK

CURRENT: ContextVar["AttachedEnv"] = ContextVar("attached")
"""Set in the thread that trains."""
READY = object()
"""The reply that says that the env waits for its first observation."""


class AttachedEnv(gymnasium.Env):
    """An env whose `step` hands its action to `reply`, and waits for the result in `inbox`.

    The inbox takes a first observation in a tuple, the five values of a step, or None to stop.
    """

    def __init__(
        self,
        observation_space: gymnasium.Space[Any],
        action_space: gymnasium.Space[Any],
        reply: Callable[[Any], None],
    ) -> None:
        self.observation_space, self.action_space = observation_space, action_space
        self.inbox: queue.SimpleQueue[tuple[Any, ...] | None] = queue.SimpleQueue()
        self.wanted_keys: tuple[str, ...] = ()
        """The next step's `info` has to have these."""
        self.steps_left: float = math.inf
        self.is_between_episodes = True
        self._reply, self._has_stepped = reply, False
        self._latest: tuple[Any, ...] | None = None

    def reset(
        self, *, seed: int | None = None, options: object = None
    ) -> tuple[Any, dict[str, Any]]:
        if self.is_between_episodes:
            if self._latest is None:
                self._reply(READY)
            # A run's last rollout needs no further episode, so its last observation stands in.
            if self.steps_left != 0 and (first := self._receive()) is not None:
                self._latest, self.is_between_episodes, self._has_stepped = first, False, False
        elif self._has_stepped:
            raise RunError("under attach, only the simulator can end an episode")
        if self._latest is None:
            raise Halted
        return self._latest[0], {}

    def step(self, action: object) -> Any:
        if self.is_between_episodes:
            raise Halted
        self._reply((action,))
        if (outcome := self._receive()) is None:
            raise Halted
        _, _, terminated, truncated, info = self._latest = outcome
        self.is_between_episodes = bool(terminated or truncated)
        self._has_stepped = True
        self.steps_left -= 1
        if self.wanted_keys:
            self._check_keys(info)
        return outcome

    def _receive(self) -> tuple[Any, ...] | None:
        if (message := self.inbox.get()) is None:
            self.inbox.put(None)  # a stop holds for every later call
        return message

    def _check_keys(self, info: Mapping[str, Any]) -> None:
        """Refuse a first `info` without a wanted key, as a misspelt cost would count as 0."""
        wanted, self.wanted_keys = self.wanted_keys, ()
        if missing := [key for key in wanted if key not in info]:
            hint = suggestion(missing[0], map(str, info)) if info else "give it, even as 0"
            raise InputError(f"the first step's info has no {missing[0]}; {hint}")


def attached() -> AttachedEnv:
    """Return the env that was given to `attach`. It is the `env.factory` of such a run."""
    if (env := CURRENT.get(None)) is None:
        raise InputError("this run's env was given to attach; use attach again, or name an env")
    return env


class AttachedSource(SingleSource):
    """Describes the env by its spaces, as only its owner can step it."""

    @staticmethod
    def accepts(made: object) -> bool:
        return isinstance(getattr(made, "unwrapped", None), AttachedEnv)

    def adopt(self, made: Any) -> Any:
        period = self.config.step_seconds
        return made if period is None else RealTime(made, period, waits=False)

    def describe(self, copy: gymnasium.Env, load_actor: ActorLoader) -> EnvInfo:
        space = copy.observation_space
        has_masks = isinstance(space, gymnasium.spaces.Dict) and MASK in space.spaces
        about = describe_spaces(
            space, copy.action_space, self.config, "observation" if has_masks else None
        )
        reason = "the simulator owns the loop"
        return replace(about, is_attached=True, inexact_because=reason, not_compiled_because=reason)

    def describe_path(self, info: EnvInfo) -> str:
        return "attached"
