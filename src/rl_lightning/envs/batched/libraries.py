"""What EnvPool and ALE's vector env do differently from other batches."""

from typing import Any

import gymnasium

from rl_lightning.core.errors import InputError
from rl_lightning.envs.make import layers

_POOL_RENDERING = "_render_"


def is_pool(env: Any) -> bool:
    return any(base.__module__.startswith("envpool.") for base in type(env).__mro__)


def _is_ale(env: Any) -> bool:
    return any(base.__module__ == "ale_py.vector_env" for base in type(env).__mro__)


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
    if (spec := getattr(inner, "spec", None)) is not None:
        return spec.kwargs.get("max_episode_steps", spec.max_episode_steps)
    return None
