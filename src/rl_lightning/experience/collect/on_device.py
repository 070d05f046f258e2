"""A rollout in a tensor simulator, during which the host waits for nothing."""

from collections.abc import Mapping
from typing import Any, TypeGuard

import numpy as np
import torch
from gymnasium.vector import AutoresetMode

from rl_lightning.envs.batch import EnvBatch
from rl_lightning.envs.batched.stepping import BatchedEnvs
from rl_lightning.experience.collect.rollout import Rollout
from rl_lightning.experience.collect.tape import Tape
from rl_lightning.experience.collect.tape_reading import read_rollout
from rl_lightning.networks.distributions import to_noise
from rl_lightning.networks.policy import Policy
from rl_lightning.spaces.nesting import assemble
from rl_lightning.spaces.values import UnfitValue


def stays_on_device(envs: EnvBatch) -> TypeGuard[BatchedEnvs]:
    """Without autoreset, the host has to learn at each step which envs have ended."""
    if not isinstance(envs, BatchedEnvs) or envs.simulator.device is None:
        return False
    return envs.simulator.mode is not AutoresetMode.DISABLED


@torch.no_grad()
def device_rollout(
    envs: BatchedEnvs, policy: Policy[Any], first: Mapping[str, Any], memory: np.ndarray, steps: int
) -> Rollout:
    """`memory` is updated in place. Rewards and end flags go to the host once, at the end."""
    simulator, actions, device = envs.simulator, policy.actions, policy.device
    tape = Tape(envs, first, steps, device)
    shape = steps, simulator.size, actions.noise_size
    if actions.mask_size:
        noise = to_noise(torch.rand(shape, device=device), actions)
    else:
        noise = torch.randn(shape, device=device)
    # Broadcasting over a short last axis is several times slower.
    transform = policy.transform[:, None].repeat(1, simulator.size, 1).unbind()
    state = torch.from_numpy(memory).to(device) if policy.memory_size else None
    taken = []
    try:
        with policy.acting():
            for t, draws in enumerate(noise.unbind()):
                raw, state = policy(tape.observations_at(t), state, draws)
                parts = policy.env_actions(raw, transform)
                nested = {part.path: parts[part.key].to(simulator.device) for part in actions.parts}
                envs.steps += 1
                tape.write(t, simulator.step(assemble(nested)))
                taken.append(raw)
                if state is not None:
                    state = state * ~tape.starts_after(t)[:, None]
        if state is not None:
            memory[:] = state.numpy(force=True)
        return read_rollout(tape, torch.stack(taken))
    except UnfitValue as error:
        raise envs.fault(error) from None
