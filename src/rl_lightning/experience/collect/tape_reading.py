"""A finished tape as a checked rollout. Only here does the host wait for the device."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from rl_lightning.experience.collect.rollout import Rollout, diverged
from rl_lightning.experience.collect.tape import Tape
from rl_lightning.networks.normalization import Tensors
from rl_lightning.spaces.fields import MASK
from rl_lightning.spaces.values import UnfitValue, first_row, read_reward_batch


def read_rollout(tape: Tape, actions: Tensor) -> Rollout:
    envs, valid = tape.envs, None
    terminated, truncated = (t.whole.numpy(force=True) for t in (tape.terminated, tape.truncated))
    if tape.resets_later:
        valid = ~np.concatenate([tape.resetting[None], (terminated | truncated)[:-1]])
        terminated, truncated = terminated & valid, truncated & valid
        envs.resetting = terminated[-1] | truncated[-1]
    ended = terminated | truncated
    ends = np.flatnonzero(ended)
    entries = {name: track.whole.numpy(force=True) for name, track in tape.entries.items()}
    absent = np.broadcast_to(np.float32(np.nan), ended.shape)

    rewards = tape.rewards.whole.numpy(force=True).astype(np.float64).reshape(*ended.shape, -1)
    for key in envs.layout.info_rewards:
        column = np.where(ended, *(entries.get((key, final), absent) for final in (True, False)))
        rewards = np.dstack([rewards, np.where(np.isnan(column), 0.0, column)])
    if valid is not None:
        rewards[~valid] = 0.0
    observations = {key: track.whole for key, track in tape.observations.items()}
    _check(tape, observations, actions, rewards)
    envs.reported.append(
        {
            name: entries.get((key, True), absent).flat[ends]
            for name, key in envs.metric_keys.items()
        }
    )
    if not tape.resets_later and (truncated & ~terminated)[~tape.has_finals].any():
        envs.say_finals_are_missing()
    finals = _final_observations(tape, observations, ends)
    return Rollout(observations, actions, rewards, terminated, truncated, finals, valid)  # type: ignore[arg-type]


def _final_observations(tape: Tape, observations: Tensors, ends: np.ndarray) -> Tensors:
    """Where the simulator gave none, the last observation that was seen."""
    size, device = tape.envs.simulator.size, tape.rewards.whole.device
    index = torch.from_numpy(ends).to(device)
    seen = index + size if tape.resets_later else index
    finals = {key: rows.flatten(0, 1).index_select(0, seen) for key, rows in observations.items()}
    if tape.finals:
        is_given = torch.from_numpy(tape.has_finals[ends // size]).to(device)
        for key, track in tape.finals.items():
            given = track.whole.flatten(0, 1).index_select(0, index)
            finals[key] = torch.where(
                is_given.view(-1, *[1] * (given.ndim - 1)), given, finals[key]
            )
    return finals


def _check(tape: Tape, observations: Tensors, actions: Tensor, rewards: np.ndarray) -> None:
    """One sum tells whether all is finite. If not, the host finds the step at fault."""
    envs, layout = tape.envs, tape.envs.layout
    floats = [rows for rows in observations.values() if rows.is_floating_point()]
    total = float(sum(rows.sum() for rows in (actions, *floats))) + rewards.sum()
    legal = np.ones((len(rewards), 1), bool)
    if layout.mask_source is not None:
        legal = layout.actions.legal_rows(observations[MASK][1:].numpy(force=True))
    if np.isfinite(total) and legal.all():
        return
    envs.steps -= len(rewards)
    for t in range(len(rewards)):
        envs.steps += 1
        if not actions[t].isfinite().all():
            raise diverged()
        for field in layout.fields:
            replace(field, path=()).read_batch(observations[field.key][t + 1])
        read_reward_batch(rewards[t], envs.simulator.size)
        if not legal[t].all():
            raise UnfitValue("an action mask with no legal action", first_row(~legal[t]))
