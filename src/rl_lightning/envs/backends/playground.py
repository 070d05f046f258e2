"""`env.backend: playground`: MuJoCo Playground, whose tasks are functions in JAX."""

import functools
from typing import Any, ClassVar

import numpy as np
from gymnasium.vector import AutoresetMode

from rl_lightning.core.errors import InputError, import_extra
from rl_lightning.core.validation import SettingError, flatten, suggestion
from rl_lightning.envs.backends.task import quietly, task_name
from rl_lightning.envs.batched.libraries import jax_as_tensors, tensors_as_jax
from rl_lightning.envs.batched.vec_env import Proxy, action_box, space_of_rows
from rl_lightning.spaces.values import Array

_FINAL, _PRIVILEGED = "final_obs", "privileged_state"


class _KeepsFinals(Proxy):
    """Puts each observation into the info too, which an automatic reset leaves as it is."""

    @property
    def unwrapped(self) -> Any:
        """Which is what domain randomisation steps."""
        return self

    def reset(self, key: object) -> Any:
        return _with_final(self.env.reset(key))

    def step(self, state: object, action: object) -> Any:
        return _with_final(self.env.step(state, action))


def _with_final(state: Any) -> Any:
    return state.replace(info={**state.info, _FINAL: state.obs})


class PlaygroundBatch:
    """A task under Playground's own wrappers for training. A step is one compiled call."""

    metadata: ClassVar[dict[str, Any]] = {
        "autoreset_mode": AutoresetMode.SAME_STEP,
        "render_modes": ["rgb_array"],
    }
    has_inferred_bounds = starts_whole = True

    def __init__(self, task: Any, config: Any, num_envs: int, device: Any, randomize: Any) -> None:
        self._jax = jax = import_extra("jax", "playground")
        self.task, self.num_envs, self._device = task, num_envs, device
        self._repeats = config.action_repeat
        self.max_episode_length = -(-config.episode_length // self._repeats)
        if randomize is not None:
            task._mjx_model = jax.device_put(task.mjx_model, device)  # MJX puts it on the first
            randomize = functools.partial(randomize, rng=self._keys(np.random.randint(2**31)))
        batch = import_extra("mujoco_playground", "playground").wrapper.wrap_for_brax_training(
            _KeepsFinals(task), config.episode_length, self._repeats, randomize
        )

        def reset(keys: object) -> Any:  # with weak types, the step would be compiled twice
            return jax.tree.map(lambda leaf: leaf.astype(leaf.dtype), batch.reset(keys))

        def step(state: Any, actions: Any) -> tuple[Any, ...]:
            state = batch.step(state, actions.clip(-1, 1))
            cut = state.info["truncation"] > 0
            means = jax.numpy.array([state.metrics[name].mean() for name in self._metric_names])
            return state, state.reward, (state.done > 0) & ~cut, cut, means

        self._reset, self._step = jax.jit(reset), jax.jit(step)
        first = jax.eval_shape(self._reset, self._keys(0))
        self._metric_names = sorted(first.metrics)
        self.single_observation_space = space_of_rows(first.obs)
        self.single_action_space = action_box(task.action_size, 1.0)
        if isinstance(first.obs, dict) and first.obs.keys() == {"state", _PRIVILEGED}:
            self.observation_groups = {"actor": ["state"], "critic": [_PRIVILEGED]}

    def _keys(self, seed: int) -> Any:
        random = self._jax.random
        return self._jax.device_put(random.split(random.PRNGKey(seed), self.num_envs), self._device)

    def reset(self, *, seed: int) -> tuple[Any, dict[str, Any]]:
        """Reset all envs."""
        self._state = self._reset(self._keys(seed))
        return jax_as_tensors(self._state.obs), {}

    def step(self, actions: object) -> tuple[Any, ...]:
        """Step all envs, and put their final observations and the task's metrics into the info."""
        self._state, *results = self._step(self._state, tensors_as_jax(actions))
        *outcome, means, finals = jax_as_tensors(
            (self._state.obs, *results, self._state.info[_FINAL])
        )
        return *outcome, {_FINAL: finals, "log": dict(zip(self._metric_names, means, strict=True))}

    @property
    def episode_length_buf(self) -> Array:
        """The steps of each env's episode so far, under rsl_rl's name."""
        return jax_as_tensors(self._state.info["steps"] // self._repeats)

    @episode_length_buf.setter
    def episode_length_buf(self, steps: Array) -> None:
        self._state.info["steps"] = tensors_as_jax(steps * self._repeats)

    def render(self) -> np.ndarray:
        """Draw the first env."""

        def of_first(leaf: Any) -> Any:  # Warp shares some among all envs
            return leaf[0] if leaf.shape[:1] == (self.num_envs,) else leaf

        return self.task.render(self._jax.tree.map(of_first, self._state.replace(info={})))


def _tasks(registry: Any) -> list[str]:
    """List Playground's tasks.

    `registry.ALL_ENVS` lacks those that were registered after its import.
    """
    suites = registry.dm_control_suite, registry.locomotion, registry.manipulation
    return [name for suite in suites for name in suite.ALL_ENVS]


def make(
    task: str,
    num_envs: int,
    device: str,
    render_mode: str | None = None,
    domain_randomization: bool = False,
    **changes: object,
) -> PlaygroundBatch:
    """Build a Playground task, with these changes to its config."""
    with quietly():
        registry = import_extra("mujoco_playground", "playground").registry
        jax = import_extra("jax", "playground")
        task = task_name(task, lambda: _tasks(registry), "MuJoCo Playground")
        config, changes = registry.get_default_config(task), flatten(changes)
        known = flatten(config.to_dict())
        if unknown := changes.keys() - known.keys():
            name = min(unknown)
            problem = f"the task's config has no {name}; {suggestion(name, known)}"
            raise SettingError(f"env.kwargs.{name}", problem)
        kind, _, index = device.partition(":")
        if kind == "cpu" and "impl" in config:  # Warp's physics is for GPUs
            config.impl = "jax"
        config.update_from_flattened_dict(changes)
        randomize = registry.get_domain_randomizer(task) if domain_randomization else None
        if domain_randomization and randomize is None:
            raise SettingError("env.kwargs.domain_randomization", f"{task} has none")
        try:
            place = jax.devices(kind)[int(index or 0)]
        except RuntimeError:
            fix = 'pip install "jax[cuda12]", or use --trainer.accelerator cpu'
            raise InputError(f"JAX cannot use the GPU; {fix}") from None
        with jax.default_device(place):
            return PlaygroundBatch(registry.load(task, config), config, num_envs, place, randomize)
