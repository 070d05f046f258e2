"""What the simulators' tasks share: a registry, a nested config, and often one for rsl_rl."""

import contextlib
import io
from collections.abc import Callable, Collection, Mapping
from typing import Any

from gymnasium.vector import AutoresetMode

from rl_lightning.core.components import import_module
from rl_lightning.core.validation import SettingError, flatten, suggestion
from rl_lightning.envs.batched.vec_env import Proxy, action_box


def quietly() -> contextlib.AbstractContextManager[Any]:
    """Hide the tables that these simulators print, which would spoil `--json`."""
    return contextlib.redirect_stdout(io.StringIO())


def task_name(env_id: str, list_tasks: Callable[[], Collection[str]], library: str) -> str:
    """Check a task's name. `my_module:MyTask` first imports the module that registers it."""
    module, _, task = env_id.rpartition(":")
    if module:
        import_module(module)
    if task not in (known := list_tasks()):
        raise SettingError("env.id", f"{library} has no {task}; {suggestion(task, known)}")
    return task


def override(config: object, changes: Mapping[str, Any]) -> None:
    """Set entries of a task's config, by nested or dotted names."""
    for path, value in flatten(changes).items():
        entries: Any = None
        owner = config
        for name in path.split("."):
            entries = owner if isinstance(owner, dict) else getattr(owner, "__dict__", {})
            if name not in entries:
                problem = f"the task's config has no {name}; {suggestion(name, entries)}"
                raise SettingError(f"env.kwargs.{path}", problem)
            owner = entries[name]
        entries[name] = tuple(value) if isinstance(owner, tuple) and value is not None else value


class Task(Proxy):
    """A task, with the action range and observation groups that its config for rsl_rl gives."""

    has_inferred_bounds = starts_whole = True
    autoreset_mode = AutoresetMode.SAME_STEP

    def __init__(self, env: Any, runner: Any) -> None:
        clip = getattr(runner, "clip_actions", None)
        actions = env.single_action_space
        groups = getattr(runner, "obs_groups", None)
        super().__init__(
            env,
            clip_actions=clip,
            single_action_space=actions if clip is None else action_box(actions.shape[0], clip),
            observation_groups=groups if isinstance(groups, Mapping) else None,
        )

    def reset(self, **arguments: object) -> Any:
        """Reset all envs, quietly."""
        with quietly():
            return self.env.reset(**arguments)

    def step(self, actions: Any) -> Any:
        """Clip the actions as rsl_rl would, and step."""
        clip = self.clip_actions
        return self.env.step(actions if clip is None else actions.clamp(-clip, clip))
