"""What some libraries' batches do differently from Gymnasium's vector envs."""

import sys
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import VectorEnv

from rl_lightning.core.components import import_object
from rl_lightning.core.errors import InputError
from rl_lightning.core.trees import map_leaves
from rl_lightning.envs.batched.vec_env import VecEnvBatch, is_from
from rl_lightning.envs.episode_metrics import SUCCESS_KEY
from rl_lightning.envs.make import layers

_POOL_RENDERING = "_render_"


def is_pool(env: object) -> bool:
    """Return whether it is an EnvPool pool."""
    return is_from(env, "envpool")


def _is_ale(env: object) -> bool:
    return is_from(env, "ale_py.vector_env")


def as_standard_batch(env: object) -> Any:
    """Wrap ManiSkill's and rsl_rl's batches so that they follow Gymnasium's interface."""
    *_, inner = layers(env)
    if is_from(inner, "mani_skill"):
        return _maniskill_as_batch(env)
    return VecEnvBatch(env) if VecEnvBatch.accepts(env) else env


def as_gymnasium_space(space: Any) -> Any:
    """Convert one of mjlab's own spaces, and leave any other as it is."""
    if not is_from(space, "mjlab"):
        return space
    if hasattr(space, "spaces"):
        return spaces.Dict({key: as_gymnasium_space(each) for key, each in space.spaces.items()})
    low, high = (
        np.broadcast_to(x, space.shape).astype(space.dtype) for x in (space.low, space.high)
    )
    return spaces.Box(low, high, dtype=space.dtype)


def jax_as_tensors(nested: Any) -> Any:
    """Return tensors that share the memory of JAX's arrays, by DLPack."""
    if (jax := sys.modules.get("jax")) is None:
        return nested
    torch = sys.modules["torch"]  # an env worker must not import it, and holds no batch
    platforms = ("cpu", "gpu") if torch.cuda.is_available() else ("cpu",)

    def converted(value: Any) -> Any:
        is_numeric = isinstance(value, jax.Array) and isinstance(value.dtype, np.dtype)
        is_shared = is_numeric and getattr(value.device, "platform", None) in platforms
        return torch.from_dlpack(value) if is_shared else value

    return map_leaves(converted, nested)


def tensors_as_jax(nested: Any) -> Any:
    """Return JAX arrays that share the memory of these tensors."""
    jax, torch = sys.modules["jax"], sys.modules["torch"]

    def converted(tensor: Any) -> Any:
        with torch.cuda.device_of(tensor):  # torch shares only what is on its current GPU
            return jax.numpy.from_dlpack(tensor.contiguous())

    return jax.tree.map(converted, nested)


def task_of(env: object) -> Any:
    """Return the simulator's own env, under Gymnasium's wrappers and under rsl_rl's."""
    *_, inner = layers(env)
    return getattr(inner, "unwrapped", inner)


def has_finite_horizon(env: object) -> bool:
    """Return whether the task's config says that its time limit is part of the task."""
    return getattr(getattr(task_of(env), "cfg", None), "is_finite_horizon", False) is True


def check_synchronous(env: object) -> None:
    """Refuse an asynchronous batch, as every env has to step at each step."""
    *_, inner = layers(env)
    if (is_pool(inner) and inner.is_async) or (
        _is_ale(inner) and inner.batch_size != inner.num_envs
    ):
        raise InputError(
            "the batch is asynchronous, but every env has to step at each step; "
            "leave out batch_size"
        )


def with_seed(env: object, seed: int) -> Any:
    """Make a pool again under its wrappers, as it takes a seed only when it is made."""
    *wrappers, pool = layers(env)
    fresh = type(pool)(type(pool.spec)(pool.spec.config._replace(seed=seed, env_seed=[])))
    vars(fresh).update({k: v for k, v in vars(pool).items() if k.startswith(_POOL_RENDERING)})
    pool.close()
    if wrappers:
        wrappers[-1].env = fresh
    return env if wrappers else fresh


def unclip_rewards(env: object) -> None:
    """Turn off the reward clipping that ALE has by default, so that returns are game scores."""
    *_, inner = layers(env)
    if clips_by_default(env):
        kwargs = inner.spec.kwargs | {"reward_clipping": False}
        inner.ale = gymnasium.make_vec(inner.spec, **_without_mode(kwargs)).ale  # type: ignore[attr-defined]


def _without_mode(kwargs: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in kwargs.items() if key != "vectorization_mode"}


def clips_by_default(env: object) -> bool:
    """Return whether it is an ALE batch that clips rewards without being asked to."""
    *_, inner = layers(env)
    return _is_ale(inner) and inner.spec is not None and "reward_clipping" not in inner.spec.kwargs


def why_not_game_scores(env: object) -> str | None:
    """Return why an Atari batch's returns are not game scores, or None if they are."""
    *_, inner = layers(env)
    if _is_ale(inner) and inner.spec is None:
        return "ALE clips rewards unless it is made with reward_clipping=False"
    if not (is_pool(inner) or _is_ale(inner)):
        return None
    settings = inner.config if is_pool(inner) else inner.spec.kwargs
    for name in ("reward_clip", "reward_clipping", "episodic_life"):
        if settings.get(name):
            return f"{name} is on"
    return None


def own_time_limit(env: object) -> int | None:
    """Return the time limit in steps, where the library states one."""
    *_, inner = layers(env)
    if is_pool(inner):
        limit = inner.config["max_episode_steps"]
        return limit if limit < 2**31 - 1 else None
    if _is_ale(inner):
        kwargs = inner.spec.kwargs if inner.spec else {}
        return kwargs.get("max_num_frames_per_episode", 108_000) // kwargs.get("frameskip", 4)
    if (limit := getattr(inner, "max_episode_length", None)) is not None:  # rsl_rl's name
        return int(limit.max() if hasattr(limit, "max") else limit)
    if (spec := getattr(inner, "spec", None)) is not None:
        return spec.kwargs.get("max_episode_steps", spec.max_episode_steps)
    return None


class _SuccessGoesOn(gymnasium.Wrapper):
    """Each step near the goal is paid, so if success ended an episode, hovering would pay more."""

    _has_succeeded: Any = False

    def step(self, action: object) -> Any:
        observations, rewards, terminated, truncated, info = self.env.step(action)
        if (success := info.get("success")) is not None:
            self._has_succeeded = success | ((info["elapsed_steps"] > 1) & self._has_succeeded)
            info[SUCCESS_KEY] = self._has_succeeded
            terminated = info["fail"].clone() if "fail" in info else terminated & ~success
        return observations, rewards, terminated, truncated, info


def _maniskill_as_batch(env: object) -> Any:
    """Wrap a ManiSkill task as a batch that resets itself, and that success does not end."""
    *_, inner = layers(env)
    if not isinstance(inner, VectorEnv):  # it never resets an env
        env = inner = import_object("mani_skill.vector.wrappers.gymnasium.ManiSkillVectorEnv")(env)
    task = inner._env
    if not isinstance(task, _SuccessGoesOn):
        inner._env = _SuccessGoesOn(task)
    limits = (vars(layer).get("_max_episode_steps") for layer in layers(task))
    inner.max_episode_length = next(filter(None, limits), None)
    return env
