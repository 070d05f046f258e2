"""A rollout one step at a time: any environment, any policy."""

import numpy as np

from rl_lightning.envs.batch import EnvBatch
from rl_lightning.experience.collect.actors import CompiledActor, TorchActor
from rl_lightning.experience.collect.rollout import Rollout, diverged
from rl_lightning.spaces.actions import Actions
from rl_lightning.spaces.fields import Arrays, concatenate, select, stack
from rl_lightning.spaces.values import is_finite


def stepwise_rollout(
    envs: EnvBatch,
    actor: TorchActor | CompiledActor,
    layout: Actions,
    first_observations: Arrays,
    noise: np.ndarray,
    at_random: np.ndarray,
) -> Rollout:
    observations, rows, finals, valid = [first_observations], [], [], None
    has_memory, memories = actor.memory.size > 0, []
    for t in range(len(noise)):
        if has_memory:
            memories.append(actor.memory.copy())
        actions = actor.act(observations[t], noise[t], at_random[t])
        if layout.continuous_size and not is_finite(actions):
            raise diverged()
        step = envs.step(layout.values(actions))
        if step.final_observations is not None:
            finals.append(step.final_observations)
            if has_memory:
                actor.memory[step.terminated | step.truncated] = 0
        if step.valid is not None:
            valid = np.ones(at_random.shape, bool) if valid is None else valid
            valid[t] = step.valid
            if has_memory:
                actor.memory[~step.valid] = 0
        observations.append(step.observations)
        rows.append((actions, step.rewards, step.terminated, step.truncated))
    all_actions, rewards, terminated, truncated = map(np.array, zip(*rows, strict=True))
    return Rollout(
        observations=stack(observations),
        actions=all_actions,
        rewards=rewards,
        terminated=terminated,
        truncated=truncated,
        final_observations=concatenate(finals) if finals else select(first_observations, slice(0)),
        valid=valid,
        memories=np.array(memories) if has_memory else None,
    )
