"""`env.backend: mjlab`."""

from rl_lightning.core.errors import import_extra
from rl_lightning.envs.backends.task import Task, override, quietly, task_name


def make(
    task: str, num_envs: int, device: str, render_mode: str | None = None, **changes: object
) -> Task:
    """Build an mjlab task, with these changes to its config."""
    with quietly():
        registry = import_extra("mjlab.tasks.registry", "mjlab")
        warp = import_extra("warp", "mjlab")  # which would list each kernel that it loads
        warp.config.log_level = max(warp.config.log_level, warp.LOG_WARNING)
        task = task_name(task, registry.list_tasks, "mjlab")
        config = registry.load_env_cfg(task)
        override(config, changes)
        config.scene.num_envs = num_envs
        env = import_extra("mjlab.envs", "mjlab").ManagerBasedRlEnv(config, device, render_mode)
    return Task(env, registry.load_rl_cfg(task))
