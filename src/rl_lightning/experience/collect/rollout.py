"""A rollout, and the loop that collects one a step at a time: any environment, any policy."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from rl_lightning.actors import Actor, Noise
from rl_lightning.core.errors import RunError
from rl_lightning.envs.env_batch import EnvBatch, Step
from rl_lightning.spaces.actions import Actions
from rl_lightning.spaces.fields import PREVIOUS, Arrays, concatenate, select, stack
from rl_lightning.spaces.teams import TEAM, Place
from rl_lightning.spaces.values import is_finite


@dataclass(frozen=True)
class Rollout:
    """Arrays are [steps, envs, ...].

    From `Collector.collect_on_policy`, a tensor simulator's observations and actions are tensors.
    """

    observations: Arrays
    """One step longer than the rest. After an episode's end comes the next one's first."""
    actions: np.ndarray
    """Raw actions, before clipping and rescaling."""
    rewards: np.ndarray
    """The last axis has the environment's reward, then any entries of `info`."""
    terminated: np.ndarray
    truncated: np.ndarray
    final_observations: Arrays
    """[episodes, ...]: the last observation of each episode, in the order of `ended.nonzero()`."""
    valid: np.ndarray | None = None
    """False for a row that is no transition; None where the source has no such rows.

    They lie only between episodes, with no end flag and no reward. The observation of the first
    valid row after them is the episode's first.
    """
    memories: np.ndarray | None = None
    """From a policy with memory that acted on the host: its state before each step."""
    restarted: bool = False
    """Whether the episodes of the rollout before were abandoned, and these are new ones."""

    @property
    def ended(self) -> np.ndarray:
        return self.terminated | self.truncated


def rollout_of_team(rollout: Rollout, index: int, place: Place) -> Rollout:
    """In that team's own spaces. The rows of the others are invalid."""
    is_own = rollout.observations[TEAM][:-1] == index
    valid = is_own if rollout.valid is None else is_own & rollout.valid
    return replace(
        rollout,
        observations=place.observations(rollout.observations),
        actions=rollout.actions[..., place.columns],
        rewards=rollout.rewards * valid[..., None],
        terminated=rollout.terminated & valid,
        truncated=rollout.truncated & valid,
        final_observations=place.observations(
            select(rollout.final_observations, valid[rollout.ended])
        ),
        valid=valid,
    )


def diverged() -> RunError:
    return RunError("the policy's actions are not finite: training diverged; try a lower rate")


class Trajectory(NamedTuple):
    """An entry for each step, as arrays or as tensors."""

    states: list[Any]
    """The actor's after the last step, and before each if it `keeps_states`."""
    actions: list[Any]
    steps: list[Step]

    def valid(self, stack: Callable[[list[Any]], Any]) -> Any:
        if all(step.valid is None for step in self.steps):
            return None
        every_row = self.steps[0].terminated | True
        return stack([every_row if step.valid is None else step.valid for step in self.steps])


def act_and_step(
    actor: Actor,
    step_with: Callable[[Any], Step],
    observations: dict[str, Any],
    state: Any,
    noises: Iterable[Noise],
) -> Trajectory:
    """It looks at no value, so on a device it waits for nothing."""
    states, actions, steps = trajectory = Trajectory([state], [], [])
    for noise in noises:
        chosen, state = actor.act(observations, state, noise)
        step = step_with(chosen)
        if actor.memory_size:
            goes_on = ~(step.terminated | step.truncated)
            state = state * (goes_on if step.valid is None else goes_on & step.valid)[:, None]
        observations = step.observations
        states[-1:] = [states[-1], state] if actor.keeps_states else [state]
        actions.append(chosen)
        steps.append(step)
    return trajectory


def _showing_previous(step: Step, values: np.ndarray, actions: Actions) -> Step:
    """The policy's own action is what it learns from, and the bound is part of its environment."""
    sent, ended = (
        values[:, len(actions.sizes) :].astype(np.float32),
        step.terminated | step.truncated,
    )
    starts = ended if step.valid is None else ended | ~step.valid
    finals = step.final_observations
    return step._replace(
        observations=step.observations
        | {PREVIOUS: np.where(starts[:, None], actions.rest(1), sent)},
        final_observations=finals and finals | {PREVIOUS: sent[ended]},
    )


def stepwise_rollout(
    envs: EnvBatch, actor: Actor, first: Arrays, state: np.ndarray, noise: Noise
) -> Rollout:
    """`noise` has a leading axis of steps. `state` is updated in place."""

    actions, previous = actor.actions, first.get(PREVIOUS)

    def step_with(chosen: np.ndarray) -> Step:
        nonlocal previous
        if actions.continuous_size and not is_finite(chosen):
            raise diverged()
        if actions.max_change is None:
            return envs.step(actor.values(chosen))
        values = actions.limited(actor.values(chosen), previous)
        step = _showing_previous(envs.step(values), values, actions)
        previous = step.observations[PREVIOUS]
        return step

    trajectory = act_and_step(actor, step_with, first, state.copy(), map(Noise, *noise))
    observations, rewards, terminated, truncated, finals, _ = zip(*trajectory.steps, strict=True)
    ends = [each for each in finals if each is not None]
    state[:] = trajectory.states[-1]
    return Rollout(
        observations=stack([first, *observations]),
        actions=np.array(trajectory.actions),
        rewards=np.array(rewards),
        terminated=np.array(terminated),
        truncated=np.array(truncated),
        final_observations=concatenate(ends) if ends else select(first, slice(0)),
        valid=trajectory.valid(np.array),
        memories=np.array(trajectory.states[:-1])
        if actor.memory_size and actor.keeps_states
        else None,
    )
