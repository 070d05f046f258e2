"""Adapters for batches, among them those in rsl_rl's style and others from before Gymnasium."""

import inspect
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

_PRIVILEGED = "critic"
_WIDEST_RANGE = 10.0


class Proxy:
    """A wrapper that reads and sets on its env any attribute that it lacks itself."""

    env: Any

    def __init__(self, env: object, **own: object) -> None:
        vars(self).update(own, env=env)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("env"), name)

    def __setattr__(self, name: str, value: object) -> None:
        if name in vars(self):
            vars(self)[name] = value
        else:
            setattr(self.env, name, value)


def action_box(size: int, clip: float | None) -> spaces.Box:
    """Return a task's action space. A clip at 100 only guards its physics, and is no range."""
    bound = clip if clip is not None and clip <= _WIDEST_RANGE else np.inf
    return spaces.Box(-bound, bound, (size,))


def is_from(env: object, package: str) -> bool:
    """Return whether an object's class, or a base of it, comes from this package."""
    return any(f"{base.__module__}.".startswith(f"{package}.") for base in type(env).__mro__)


class VecEnvBatch(Proxy):
    """Adapts a batch in rsl_rl's style, which has `num_actions` and no spaces of one env.

    Its `step` gives (observations, rewards, dones, extras), with any privileged observations in
    second place or in the extras. Its `reset` may lack a seed, or be missing.
    """

    has_inferred_bounds = True

    def __init__(self, env: object) -> None:
        super().__init__(
            env,
            single_observation_space=None,
            single_action_space=_action_space(env),
            starts_whole=None if hasattr(env, "reset") else False,
        )
        self.single_observation_space = space_of_rows(self._first())

    @staticmethod
    def accepts(env: Any) -> bool:
        """Return whether a batch is in that style."""
        if not hasattr(env, "num_envs") or hasattr(env, "single_observation_space"):
            return False
        if hasattr(env, "num_actions"):
            return hasattr(env, "reset") or hasattr(env, "get_observations")
        has_box = hasattr(getattr(env, "action_space", None), "low")
        return has_box and not inspect.signature(env.reset).parameters

    def reset(self, *, seed: int) -> tuple[Any, dict[str, Any]]:
        """Seed it in whichever way it offers, and return its first observations."""
        env = self.env
        if callable(getattr(env, "seed", None)):
            env.seed(seed)
        elif hasattr(env, "key_reset"):  # Playground's wrapper would start alike at every reset
            jax = sys.modules["jax"]
            keys = jax.random.split(jax.random.PRNGKey(seed), env.num_envs)
            env.key_reset = jax.device_put(keys, env.key_reset.device)
        return self._first(), {}

    def _first(self) -> Any:
        given = self.env.reset() if hasattr(self.env, "reset") else None
        given = self.env.get_observations() if given is None else given
        return _grouped(*given) if isinstance(given, tuple) else _grouped(given, None)

    def step(self, actions: object) -> Any:
        """Step, and group any privileged observations with the others."""
        result = self.env.step(actions)
        if not (isinstance(result, tuple) and result and isinstance(result[-1], Mapping)):
            return result  # for the caller to refuse
        observations, *middle, extras = result
        has_privileged = len(middle) == 3 and (middle[0] is None or middle[0].ndim > 1)
        observations = _grouped(observations, middle.pop(0) if has_privileged else extras)
        if len(middle) == 2 and "truncation" not in extras:
            extras = {"time_outs": middle[1] * 0, **extras}  # without it, every end is final
        if "log" not in extras and isinstance(extras.get("episode"), Mapping):
            extras = {**extras, "log": extras["episode"]}
        return observations, *middle, extras

    def close(self) -> None:
        """Close the batch, if it can be closed."""
        # Brax's wrapper never ran the constructor that its `close` relies on.
        if hasattr(self.env, "close") and not is_from(self.env, "brax"):
            self.env.close()


def _grouped(observations: object, beside: object) -> Any:
    """Group observations with any privileged ones.

    `beside` is the extras, privileged observations or None.
    """
    if isinstance(observations, Mapping):
        return {key: _grouped(each, None) for key, each in observations.items()}
    if isinstance(beside, Mapping):
        beside = beside.get("observations", {}).get(_PRIVILEGED)
    return observations if beside is None else {"policy": observations, _PRIVILEGED: beside}


def _action_space(env: Any) -> spaces.Box:
    size = getattr(env, "num_actions", None)
    if is_from(env, "brax") or is_from(env, "mujoco_playground"):  # whatever they declare
        return action_box(size or env.action_space.shape[1], 1.0)
    batched = getattr(env, "action_space", None)
    if hasattr(env, "clip_actions") or getattr(getattr(batched, "low", None), "ndim", 0) != 2:
        return action_box(env.num_actions, getattr(env, "clip_actions", None))
    return spaces.Box(env.action_space.low[0], env.action_space.high[0])


def space_of_rows(rows: Any) -> spaces.Space[Any]:
    """Return an unbounded space for one row of a batch of observations."""
    if isinstance(rows, Mapping):
        return spaces.Dict({key: space_of_rows(each) for key, each in rows.items()})
    return spaces.Box(-np.inf, np.inf, tuple(rows.shape[1:]))
