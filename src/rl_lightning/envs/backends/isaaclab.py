"""`env.backend: isaaclab`. A process has one Isaac Sim, and that has one scene at a time."""

import atexit
import importlib
import sys

import gymnasium

from rl_lightning.core.errors import InputError
from rl_lightning.envs.backends.task import Task, override, quietly, task_name

_RUNNER = "rsl_rl_cfg_entry_point"


class _OpenTask(Task):
    def close(self) -> None:
        """Training and evaluation take turns in it, and a scene takes long to build."""


_scene: dict[str, _OpenTask] = {}
"""The task that is open, by its arguments."""


def _launch(device: str, has_cameras: bool) -> None:
    """Nothing else of Isaac Lab can be imported before this."""
    try:
        launcher = importlib.import_module("isaaclab.app").AppLauncher
    except ModuleNotFoundError as error:
        raise InputError(f"{error.name} is missing; install Isaac Lab as its docs say") from None
    atexit.register(launcher(headless=True, device=device, enable_cameras=has_cameras).app.close)
    atexit.register(_close_scene)


def _close_scene() -> None:
    while _scene:
        _scene.popitem()[1].env.close()


def make(
    task: str,
    num_envs: int,
    device: str,
    render_mode: str | None = None,
    enable_cameras: bool = False,
    **changes: object,
) -> Task:
    """Build an Isaac Lab task, and start Isaac Sim first if it is not running."""
    if (key := repr((task, num_envs, device, render_mode, changes))) in _scene:
        return _scene[key]
    if others := {each.device for each in _scene.values()} - {device}:
        raise InputError(
            f"Isaac Sim has started on {min(others)}; set env.kwargs.device to {device}"
        )
    with quietly():
        if _scene:
            _close_scene()
            importlib.import_module("omni.usd").get_context().new_stage()
        elif "omni.usd" not in sys.modules:  # a script may have launched it already
            _launch(device, enable_cameras or render_mode is not None)
        configs = importlib.import_module("isaaclab_tasks.utils")  # which registers the tasks
        task = task_name(task, gymnasium.registry.keys, "Isaac Lab")
        config = configs.parse_env_cfg(task, device=device, num_envs=num_envs)
        if hasattr(config, "compute_final_obs"):
            config.compute_final_obs = True
        override(config, changes)
        has_runner = _RUNNER in gymnasium.spec(task).kwargs
        runner = configs.load_cfg_from_registry(task, _RUNNER) if has_runner else None
        env = gymnasium.make(task, cfg=config, render_mode=render_mode).unwrapped
    return _scene.setdefault(key, _OpenTask(env, runner))
