"""A whole rollout in one kernel: an MLP policy in compiled environments."""

from collections.abc import Callable

import numba
import numpy as np
from numba import types
from numpy import ndarray

from rl_lightning.actors import Noise
from rl_lightning.core.jit import address_of, kernel, with_signature
from rl_lightning.envs.compiled.compiled_envs import CompiledEnvs, EnvStates, StepArrays
from rl_lightning.experience.collect.rollout import Rollout, diverged, stepwise_rollout
from rl_lightning.fast.actors import CompiledActor
from rl_lightning.fast.kernels import PackedPolicy, act
from rl_lightning.spaces.fields import Arrays
from rl_lightning.spaces.values import is_finite


@kernel
def _rollout(
    act: Callable[..., None],
    step_all: Callable[..., None],
    reset: Callable[..., None],
    step: Callable[..., tuple[float, bool]],
    observe: Callable[..., None],
    rng: np.random.Generator,
    batch: EnvStates,
    out: StepArrays,
    policy: PackedPolicy,
    transform: ndarray,
    noise: ndarray,
    at_random: ndarray,
    actions: ndarray,
) -> None:
    steps, envs, width = actions.shape
    no_masks, values = np.empty((envs, 0), np.bool_), np.empty((envs, width))
    for t in range(steps):
        act(policy, out.observations[t], no_masks, noise[t], at_random[t], actions[t])
        for env in range(envs):
            for i in range(width):
                value = actions[t, env, i] * transform[0, i] + transform[1, i]
                values[env, i] = min(max(value, transform[2, i]), transform[3, i])
        step_all(reset, step, observe, rng, batch, values, out, t)


def _came_first(actions: ndarray, observations: ndarray) -> bool:
    """Whether the first actions that are not finite were chosen on finite observations."""
    step = np.isfinite(actions).all((1, 2)).argmin()
    return is_finite(observations[: step + 1])


class FusedRollout:
    def __init__(self, envs: CompiledEnvs, actor: CompiledActor) -> None:
        self._envs, self._actor, self._layout = envs, actor, actor.actions
        policy, rows, flags = numba.typeof(actor.packed), types.float32[:, ::1], types.boolean
        acting = types.none(policy, rows, flags[:, ::1], rows, flags[::1], rows)
        stepping = types.none(*envs.step_types)
        self._functions = address_of(act, acting), address_of(envs.step_all, stepping)
        *env_types, _, outcomes, _ = envs.step_types
        argument_types = (
            *(types.FunctionType(acting), types.FunctionType(stepping), *env_types, outcomes),
            *(policy, types.float64[:, ::1], types.float32[:, :, ::1], flags[:, ::1]),
            types.float32[:, :, ::1],
        )
        # Working out the arguments' types at each call takes longer than a few steps do.
        self._kernel = with_signature(_rollout, *argument_types).get_overload(argument_types)

    def __call__(self, first: Arrays, state: ndarray, drawn: Noise) -> Rollout:
        if not self._actor.runs_in_kernel:  # a hook may appear in the middle of a fit
            return stepwise_rollout(self._envs, self._actor, first, state, drawn)
        noise, at_random = drawn
        envs, out = self._envs, self._envs.blank_arrays(len(noise))
        out.observations[0] = first[envs.field.key].reshape(at_random.shape[1], -1)
        actions = np.empty((*at_random.shape, self._layout.width), np.float32)
        noise, at_random = np.ascontiguousarray(noise, np.float32), np.ascontiguousarray(at_random)
        self._kernel(
            *(*self._functions, *envs.functions, envs.rng, envs.batch, out),
            *(self._actor.packed, self._layout.transform, noise, at_random, actions),
        )
        if not is_finite(actions) and _came_first(actions, out.observations):
            raise diverged()
        envs.check_finite(out)
        return Rollout(
            observations=envs.as_arrays(out.observations),
            actions=actions,
            rewards=out.rewards[..., None],
            terminated=out.terminated,
            truncated=out.truncated,
            final_observations=envs.as_arrays(out.finals[out.terminated | out.truncated]),
        )
