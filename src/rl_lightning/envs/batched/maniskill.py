"""ManiSkill's tasks, as batches that reset their envs and report success."""

from typing import Any

import gymnasium
from gymnasium.vector import VectorEnv

from rl_lightning.core.components import import_object
from rl_lightning.envs.episode_metrics import SUCCESS_KEY
from rl_lightning.envs.make import layers


class _SuccessGoesOn(gymnasium.Wrapper):
    """Each step near the goal is paid, so if success ended an episode, hovering would pay more."""

    _has_succeeded: Any = False

    def step(self, action: Any) -> Any:
        observations, rewards, terminated, truncated, info = self.env.step(action)
        if (success := info.get("success")) is not None:
            self._has_succeeded = success | ((info["elapsed_steps"] > 1) & self._has_succeeded)
            info[SUCCESS_KEY] = self._has_succeeded
            terminated = info["fail"].clone() if "fail" in info else terminated & ~success
        return observations, rewards, terminated, truncated, info


def as_batch(env: Any) -> Any:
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
