"""A rollout one step at a time: any environment, any policy."""

import numpy as np

from rl_lightning.envs.actions import Actions
from rl_lightning.envs.observations import Arrays, is_finite, select, stack
from rl_lightning.envs.vector import VectorEnv
from rl_lightning.experience.collect.actors import CompiledActor, TorchActor
from rl_lightning.experience.collect.rollout import Rollout, diverged


def stepwise_rollout(
    envs: VectorEnv,
    actor: TorchActor | CompiledActor,
    layout: Actions,
    first_observations: Arrays,
    noise: np.ndarray,
    at_random: np.ndarray,
) -> Rollout:
    observations, rows, finals = [first_observations], [], []
    for step_noise, step_at_random in zip(noise, at_random, strict=True):
        actions = actor.act(observations[-1], step_noise, step_at_random)
        if layout.continuous_size and not is_finite(actions):
            raise diverged()
        step = envs.step(layout.values(actions))
        if step.final_observations:
            finals += step.final_observations
            actor.memory[step.terminated | step.truncated] = 0
        observations.append(step.observations)
        rows.append((actions, step.rewards, step.terminated, step.truncated))
    all_actions, rewards, terminated, truncated = map(np.array, zip(*rows, strict=True))
    return Rollout(
        observations=stack(observations),
        actions=all_actions,
        rewards=rewards,
        terminated=terminated,
        truncated=truncated,
        final_observations=stack(finals) if finals else select(first_observations, slice(0)),
    )
