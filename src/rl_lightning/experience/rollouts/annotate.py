"""One batched pass that adds log-probabilities, values and advantages to a rollout."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rl_lightning.envs.observations import MASK, Arrays, select
from rl_lightning.experience.collect.rollout import Rollout
from rl_lightning.experience.rollouts.config import RolloutConfig
from rl_lightning.experience.rollouts.minibatches import Samples
from rl_lightning.experience.rollouts.objective import (
    Experience,
    Novelty,
    Objective,
    carried_context,
)
from rl_lightning.experience.rollouts.streams import RewardStreams
from rl_lightning.functional.returns import explained_variance, generalized_advantages
from rl_lightning.networks.critics import ValueCritic
from rl_lightning.networks.heads import StochasticHead
from rl_lightning.networks.memory import Context
from rl_lightning.networks.normalization import Tensors
from rl_lightning.networks.policy import Policy, to_tensors


class _Pass(NamedTuple):
    inputs: Tensors
    outputs: Tensor
    values: np.ndarray
    states: Tensors
    """By network, the memory after each sample."""


class Annotator:
    def __init__(
        self,
        policy: Policy[StochasticHead],
        critic: ValueCritic,
        streams: RewardStreams,
        objectives: Sequence[Objective],
        config: RolloutConfig,
        envs: int,
        record: Callable[[dict[str, Any]], None],
    ) -> None:
        self.policy, self.critic, self._streams = policy, critic, streams
        self._objectives, self._config, self._record = objectives, config, record
        self._curiosity = next((each for each in objectives if isinstance(each, Novelty)), None)
        self._memory_sizes = {"policy": policy.memory_size, "critic": critic.memory_size}
        self._input_keys = [field.key for field in policy.fields] + [MASK] * policy.masked
        self._memories: Tensors = {}
        self._starting = np.ones(envs, bool)
        self._discounted_sums = np.zeros((envs, len(streams.names)))

    def __call__(self, rollout: Rollout) -> Samples:
        """Samples in the order `steps × envs`. Call without gradients."""
        device, (steps, envs) = self.policy.device, rollout.terminated.shape
        count, ended = steps * envs, rollout.ended
        flat = {key: a.reshape(-1, *a.shape[2:]) for key, a in rollout.observations.items()}
        observations = to_tensors(flat, device)
        starts = torch.from_numpy(np.concatenate([self._starting[None], ended])).to(device)
        contexts = {
            name: context
            for name, size in self._memory_sizes.items()
            if (context := carried_context(self._memories, name, size, starts)) is not None
        }
        seen = self._run(observations, contexts)

        inputs = {key: rows[:count] for key, rows in seen.inputs.items()}
        distribution = self.policy.head.distribution(
            seen.outputs[:count], self.policy.mask_of(inputs)
        )
        actions = torch.from_numpy(rollout.actions.reshape(count, -1)).to(device)
        columns = {"actions": actions, "log_probs": distribution.log_prob(actions)}
        columns |= to_tensors(self._estimates(rollout, seen), device)
        for name, states in seen.states.items():
            columns[f"{name}_memory"] = torch.cat([contexts[name].state, states[: count - envs]])
            columns["starts"] = starts[:-1].flatten()
            self._memories[name] = states[count - envs : count]
        raw = {key: rows[:count] for key, rows in observations.items()}
        for objective in self._objectives:
            columns |= objective.annotate(
                Experience(raw, distribution, starts[:-1], self._memories)
            )

        # Samples keep the inputs that were acted on, so that the first ratio is 1.
        self.policy.normalizer.update(select(flat, slice(count)))
        self._starting = ended[-1]
        return Samples(inputs, columns)

    def _run(self, observations: Tensors, contexts: dict[str, Context]) -> _Pass:
        inputs = self.policy.normalizer({key: observations[key] for key in self._input_keys})
        outputs, features, policy_states = self.policy.network(inputs, contexts.get("policy"))
        values, critic_states = self.critic(inputs, features, contexts.get("critic"))
        states = {"policy": policy_states, "critic": critic_states}
        return _Pass(
            inputs,
            outputs,
            self.critic.unnormalize(values).numpy(force=True),
            {name: state for name, state in states.items() if state is not None},
        )

    def _next_values(self, rollout: Rollout, seen: _Pass, cut: np.ndarray) -> np.ndarray:
        """At a time limit: the last observation's value, with the memory from before the reset."""
        next_values = seen.values[cut.shape[1] :].reshape(*cut.shape, -1).copy()
        if cut.any():
            finals = select(rollout.final_observations, cut[rollout.ended])
            rows = torch.from_numpy(np.flatnonzero(cut)).to(self.policy.device)
            contexts = {name: Context(states[rows]) for name, states in seen.states.items()}
            next_values[cut] = self._run(to_tensors(finals, self.policy.device), contexts).values
        return next_values

    def _estimates(self, rollout: Rollout, seen: _Pass) -> Arrays:
        streams, cut = self._streams, rollout.truncated & ~rollout.terminated
        novelty = None
        if self._curiosity is not None:
            following = {key: rows[cut.shape[1] :] for key, rows in seen.inputs.items()}
            novelty = self._curiosity.rewards(following).numpy(force=True).reshape(cut.shape)
        rewards = streams.rewards(rollout.rewards, novelty)
        # A stream that termination does not end runs on into the next episode.
        terminated = rollout.terminated[..., None] & streams.episodic
        ended = terminated | cut[..., None]
        values = seen.values[: cut.size].reshape(rewards.shape)
        advantages = generalized_advantages(
            rewards=streams.scale(rewards, ended, self._discounted_sums),
            values=values,
            next_values=self._next_values(rollout, seen, cut),
            terminated=terminated,
            ended=ended,
            gamma=streams.gammas,
            gae_lambda=self._config.gae_lambda,
            horizon=self._config.n_steps,
        )
        targets = advantages + values
        if self._config.normalize_returns:
            self.critic.follow_returns(targets)
        self._report(rewards, values, targets)
        return {
            "advantages": (advantages @ streams.weights).astype(np.float32).ravel(),
            "values": values.reshape(cut.size, -1),
            "targets": targets.astype(np.float32).reshape(cut.size, -1),
        }

    def _report(self, rewards: np.ndarray, values: np.ndarray, targets: np.ndarray) -> None:
        for index, name in enumerate(self._streams.names):
            fit = explained_variance(values[..., index], targets[..., index])
            metrics = {"value/explained_variance": fit}
            if self._streams.are_named:
                metrics[f"stream/{name}/reward"] = rewards[..., index].mean()
                metrics[f"stream/{name}/value"] = values[..., index].mean()
                metrics[f"stream/{name}/explained_variance"] = fit
            self._record({key: value for key, value in metrics.items() if value is not None})

    def snapshot(self) -> dict[str, Any]:
        return {
            "memories": {
                name: state.to("cpu", copy=True) for name, state in self._memories.items()
            },
            "starting": self._starting,
            "discounted_sums": self._discounted_sums.copy(),
        }

    def restore(self, state: dict[str, Any]) -> None:
        self._memories = {name: s.to(self.policy.device) for name, s in state["memories"].items()}
        self._starting, self._discounted_sums[:] = state["starting"], state["discounted_sums"]
