"""Finding an id in Gymnasium's registry."""

import contextlib
import inspect
from collections.abc import Mapping
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec, load_env_creator, parse_env_id

from rl_lightning.core.components import import_module
from rl_lightning.core.errors import import_extra
from rl_lightning.core.settings import SettingError

# A word in the id, the module that registers such ids, and the extra that installs it.
_REGISTERED_ON_IMPORT = [
    ("ALE/", "ale_py", "atari"),
    ("NoFrameskip-", "ale_py", "atari"),
    ("MiniGrid-", "minigrid", "minigrid"),
    ("BabyAI-", "minigrid", "minigrid"),
]


def find_spec(env_id: str) -> EnvSpec:
    module, _, name = env_id.rpartition(":")
    if module:
        import_module(module)
    for word, registering_module, extra in _REGISTERED_ON_IMPORT:
        if word in name:
            import_extra(registering_module, extra)
    if name not in gymnasium.registry and not _versions(name):
        with contextlib.suppress(ImportError):  # nothing in an id such as Pong-v4 says Atari
            import ale_py  # noqa: F401
    try:
        return gymnasium.spec(name)
    except gymnasium.error.Error as error:
        versions = _versions(name)
        if len(versions) == 1:
            return versions[0]
        problem = f"needs a version; did you mean {versions[-1].id}?" if versions else error
        raise SettingError("env.id", f"{env_id}: {problem}") from None


def _versions(name: str) -> list[EnvSpec]:
    """The ids that a name without a version may mean, the likeliest last."""
    specs = [
        spec
        for spec in gymnasium.registry.values()
        if name in (spec.name, f"{spec.namespace}/{spec.name}")
    ]
    namespace = parse_env_id(name)[0] if specs else None
    return sorted(specs, key=lambda spec: (spec.namespace == namespace, spec.version or 0))


def kwargs_for_other_id(kwargs: Mapping[str, Any], old_id: str, new_id: str) -> dict[str, Any]:
    """Those that the new id takes, except where its own registration is what sets it apart."""
    new = find_spec(new_id)
    old = gymnasium.registry.get(old_id.rpartition(":")[2])
    registered = old.kwargs if old else {}
    creator = new.entry_point or new.vector_entry_point
    creator = load_env_creator(creator) if isinstance(creator, str) else creator
    parameters = inspect.signature(creator).parameters  # type: ignore[arg-type]
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())

    def is_kept(key: str) -> bool:
        if key == "max_episode_steps":
            return new.max_episode_steps in (None, old and old.max_episode_steps)
        is_shared = key not in new.kwargs or repr(new.kwargs[key]) == repr(registered.get(key))
        return is_shared and (takes_any or key in parameters)

    return {key: value for key, value in kwargs.items() if is_kept(key)}
