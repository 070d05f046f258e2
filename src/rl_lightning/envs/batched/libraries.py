"""What some libraries' batches do differently from Gymnasium's vector envs."""

import inspect
import sys
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import VectorEnv

from rl_lightning.core.components import import_object
from rl_lightning.core.errors import InputError
from rl_lightning.envs.make import layers

_POOL_RENDERING = "_render_"


def _is_from(env: Any, package: str) -> bool:
    return any(f"{base.__module__}.".startswith(f"{package}.") for base in type(env).__mro__)


def is_pool(env: Any) -> bool:
    return _is_from(env, "envpool")


def _is_ale(env: Any) -> bool:
    return _is_from(env, "ale_py.vector_env")


def as_standard_batch(env: Any) -> Any:
    *_, inner = layers(env)
    if _is_from(inner, "mani_skill") and not isinstance(inner, VectorEnv):  # it never resets an env
        return import_object("mani_skill.vector.wrappers.gymnasium.ManiSkillVectorEnv")(env)
    return SeedlessBatch(env) if SeedlessBatch.accepts(env) else env


class SeedlessBatch:
    """A batch from before Gymnasium, as Brax's and MuJoCo Playground's torch wrappers are.

    Its `reset` takes no seed and returns observations alone, and it has no spaces of one env.
    """

    def __init__(self, env: Any) -> None:
        self.env = env
        self.single_observation_space = _space_of_rows(env.reset())
        if (batched := getattr(env, "action_space", None)) is None:
            self.single_action_space = spaces.Box(-np.inf, np.inf, (env.num_actions,))
        else:
            self.single_action_space = spaces.Box(batched.low[0], batched.high[0])

    @staticmethod
    def accepts(env: Any) -> bool:
        if not hasattr(env, "num_envs") or hasattr(env, "single_observation_space"):
            return False
        has_box = hasattr(env, "num_actions") or hasattr(getattr(env, "action_space", None), "low")
        return has_box and not inspect.signature(env.reset).parameters

    def reset(self, *, seed: int) -> tuple[Any, dict[str, Any]]:
        if callable(getattr(self.env, "seed", None)):
            self.env.seed(seed)
        return self.env.reset(), {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self.env, name)


def _space_of_rows(rows: Any) -> spaces.Space[Any]:
    if isinstance(rows, Mapping):
        return spaces.Dict({key: _space_of_rows(each) for key, each in rows.items()})
    return spaces.Box(-np.inf, np.inf, tuple(rows.shape[1:]))


def jax_as_tensors(nested: Any) -> Any:
    """Tensors that share the memory of JAX's arrays, by DLPack, on any device that torch has."""
    if (jax := sys.modules.get("jax")) is None:
        return nested
    torch = sys.modules["torch"]  # an env worker must not import it, and holds no batch
    platforms = ("cpu", "gpu") if torch.cuda.is_available() else ("cpu",)

    def converted(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: converted(each) for key, each in value.items()}
        if type(value) is tuple:
            return tuple(map(converted, value))
        is_numeric = isinstance(value, jax.Array) and isinstance(value.dtype, np.dtype)
        is_shared = is_numeric and getattr(value.device, "platform", None) in platforms
        return torch.from_dlpack(value) if is_shared else value

    return converted(nested)


def tensors_as_jax(nested: Any) -> Any:
    jax = sys.modules["jax"]
    return jax.tree.map(lambda tensor: jax.numpy.from_dlpack(tensor.contiguous()), nested)


def task_of(env: Any) -> Any:
    """The simulator's own env, under Gymnasium's wrappers and under rsl_rl's."""
    *_, inner = layers(env)
    return getattr(inner, "unwrapped", inner)


def has_finite_horizon(env: Any) -> bool:
    """Whether the time limit is part of the task, as Isaac Lab's and mjlab's configs can say."""
    return getattr(getattr(task_of(env), "cfg", None), "is_finite_horizon", False) is True


def check_synchronous(env: Any) -> None:
    *_, inner = layers(env)
    if (is_pool(inner) and inner.is_async) or (
        _is_ale(inner) and inner.batch_size != inner.num_envs
    ):
        raise InputError(
            "the batch is asynchronous, but every env has to step at each step; "
            "leave out batch_size"
        )


def with_seed(env: Any, seed: int) -> Any:
    """A pool takes its seed only when it is made, so this makes it again, under its wrappers."""
    *wrappers, pool = layers(env)
    fresh = type(pool)(type(pool.spec)(pool.spec.config._replace(seed=seed, env_seed=[])))
    vars(fresh).update({k: v for k, v in vars(pool).items() if k.startswith(_POOL_RENDERING)})
    pool.close()
    if wrappers:
        wrappers[-1].env = fresh
    return env if wrappers else fresh


def unclip_rewards(env: Any) -> None:
    """ALE clips rewards unless told not to. Then its returns are no game scores."""
    *_, inner = layers(env)
    if clips_by_default(env):
        kwargs = inner.spec.kwargs | {"reward_clipping": False}
        inner.ale = gymnasium.make_vec(inner.spec, **_without_mode(kwargs)).ale  # type: ignore[attr-defined]


def _without_mode(kwargs: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in kwargs.items() if key != "vectorization_mode"}


def clips_by_default(env: Any) -> bool:
    *_, inner = layers(env)
    return _is_ale(inner) and inner.spec is not None and "reward_clipping" not in inner.spec.kwargs


def why_not_game_scores(env: Any) -> str | None:
    *_, inner = layers(env)
    if _is_ale(inner) and inner.spec is None:
        return "ALE clips rewards unless it is made with reward_clipping=False"
    settings = inner.config if is_pool(inner) else inner.spec.kwargs if _is_ale(inner) else {}
    for name in ("reward_clip", "reward_clipping", "episodic_life"):
        if settings.get(name):
            return f"{name} is on"
    return None


def own_time_limit(env: Any) -> int | None:
    """In steps, where the library states one."""
    *_, inner = layers(env)
    if is_pool(inner):
        limit = inner.config["max_episode_steps"]
        return limit if limit < 2**31 - 1 else None
    if _is_ale(inner):
        kwargs = inner.spec.kwargs if inner.spec else {}
        return kwargs.get("max_num_frames_per_episode", 108_000) // kwargs.get("frameskip", 4)
    if isinstance(limit := getattr(inner, "max_episode_length", None), int):  # Isaac Lab's
        return limit
    if (spec := getattr(inner, "spec", None)) is not None:
        return spec.kwargs.get("max_episode_steps", spec.max_episode_steps)
    return None
