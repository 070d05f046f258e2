"""One batched pass that adds log-probabilities, values, advantages and each objective's columns."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from rl_lightning.experience.collect.rollout import Rollout
from rl_lightning.experience.rollouts.config import RolloutConfig
from rl_lightning.experience.rollouts.minibatches import Samples
from rl_lightning.experience.rollouts.streams import Estimator, RewardStreams, like, next_rows
from rl_lightning.networks.attention import Windows
from rl_lightning.networks.critics import ValueCritic
from rl_lightning.networks.distributions import Distribution
from rl_lightning.networks.layers import full_precision
from rl_lightning.networks.network import Context
from rl_lightning.networks.normalization import RewardUnit, Tensors
from rl_lightning.networks.policy import Policy, to_tensor, to_tensors
from rl_lightning.spaces.fields import MASK, Field


@dataclass(frozen=True)
class Experience:
    """A fresh rollout, as `steps × envs` samples."""

    observations: Tensors
    """Raw, with every key that was collected."""
    distribution: Distribution
    starts: Tensor
    """[steps, envs], true at an episode's first step."""
    memories: Tensors
    """States that networks carry from one rollout to the next, by name. Checkpointed."""

    def context(self, name: str, memory_size: int) -> Context | None:
        return carried_context(self.memories, name, memory_size, self.starts)


def carried_context(memories: Tensors, name: str, size: int, starts: Tensor) -> Context | None:
    if not size:
        return None
    blank = starts.new_zeros((starts.shape[1], size)).float()
    return Context(memories.get(name, blank), starts)


@dataclass(frozen=True)
class Prediction:
    """What the current networks make of a minibatch."""

    inputs: Tensors
    features: Tensor
    distribution: Distribution
    values: Tensor


class Objective(nn.Module):
    fields: tuple[Field, ...] = ()
    """What it needs collected, beyond what the policy sees."""
    data_checksum: int | None = None
    """Of the demonstrations that it reads."""

    def annotate(self, experience: Experience) -> Tensors:
        """Tensors with a row a sample, which come back to `forward` in each minibatch."""
        return {}

    def forward(self, prediction: Prediction, stored: Tensors) -> tuple[Tensor, Tensors]:
        """The weighted term of the loss, and metrics to log."""
        raise NotImplementedError


class Novelty(Objective):
    """An objective that also gives the rewards of the curiosity stream."""

    def rewards(self, next_inputs: Tensors) -> Tensor:
        raise NotImplementedError


class Imitation(Objective):
    """An objective that also gives the rewards of the imitation stream."""

    def rewards(self, inputs: Tensors, actions: Tensor) -> Tensor:
        """One number a sample, from its normalised observation and its raw action."""
        raise NotImplementedError


class _Pass(NamedTuple):
    inputs: Tensors
    outputs: Tensor
    values: Tensor
    states: dict[str, Any]
    """By network, the memory after each sample."""


class Annotator:
    def __init__(
        self,
        policy: Policy[Any],
        critic: ValueCritic,
        streams: RewardStreams,
        objectives: Sequence[Objective],
        config: RolloutConfig,
        envs: int,
        record: Callable[[dict[str, Any]], None],
        unit: RewardUnit | None = None,
    ) -> None:
        self.policy, self.critic, self.streams = policy, critic, streams
        self._objectives = objectives
        self._length = config.length_for(policy.config)
        self._estimator = Estimator(critic, streams, config, envs, record, unit)
        self._curiosity = next((each for each in objectives if isinstance(each, Novelty)), None)
        self._imitation = next((each for each in objectives if isinstance(each, Imitation)), None)
        self._memory_sizes = {"policy": policy.memory_size, "critic": critic.memory_size}
        keys = [field.key for field in (*policy.fields, *critic.fields)]
        self._input_keys = list(dict.fromkeys(keys + [MASK] * policy.masked))
        self._memories: Tensors = {}
        self._starting = np.ones(envs, bool)

    def __call__(self, rollout: Rollout) -> Samples:
        """A sample for each row, valid or not, as `steps × envs`. Call without gradients."""
        (steps, envs), valid = rollout.terminated.shape, rollout.valid
        self._device, count, ended = self.policy.device, steps * envs, rollout.ended
        if rollout.restarted:
            self._starting = np.ones(envs, bool)
            self._estimator.discounted_sums[:] = 0
        flat = {key: a.reshape(-1, *a.shape[2:]) for key, a in rollout.observations.items()}
        observations = self._tensors(flat)
        starting = np.concatenate(
            [self._starting[None], ended if valid is None else ended | ~valid]
        )
        starts = self._tensor(starting)
        contexts = {
            name: context
            for name, size in self._memory_sizes.items()
            if (context := carried_context(self._memories, name, size, starts)) is not None
        }
        # A first rollout that was played blind is learned from with its own statistics.
        if was_blind := self.policy.normalizer.is_blind or self.critic.normalizer.is_blind:
            self._update_normalizers(flat, rollout)
        seen = self._run(observations, contexts)

        inputs = {key: rows[:count] for key, rows in seen.inputs.items()}
        columns = {"actions": self._tensor(rollout.actions.reshape(count, -1))}
        intrinsic = self._intrinsic_rewards(rollout, seen, columns["actions"])
        values: Any = seen.values
        if isinstance(rollout.actions, np.ndarray):  # for a few samples, NumPy is quicker
            values = values.numpy(force=True)
        next_values = self._next_values(rollout, ended, seen, values)
        with full_precision(self._device.type):
            estimates = self._estimator(rollout, intrinsic, values[:count], next_values)
        columns |= self._tensors(estimates)
        for name, states in seen.states.items():
            if isinstance(states, Windows):
                columns[f"{name}_past"] = states.delayed(self._length)[:count]
            else:
                columns[f"{name}_memory"] = torch.cat(
                    [contexts[name].state, states[: count - envs]]
                )
            columns["starts"] = starts[:-1].flatten()
            self._memories[name] = states[count - envs : count]
        if self.policy.head.has_distribution:
            distribution = self.policy.distribution(seen.outputs[:count], inputs)
            columns["log_probs"] = distribution.log_prob(columns["actions"])
            for objective in self._objectives:
                raw = {key: rows[:count] for key, rows in observations.items()}
                experience = Experience(raw, distribution, starts[:-1], self._memories)
                columns |= objective.annotate(experience)

        if not was_blind:  # samples keep the inputs that were acted on, so the first ratio is 1
            self._update_normalizers(flat, rollout)
        self._starting = starting[-1]
        return Samples(inputs, columns)

    def _update_normalizers(self, flat: Mapping[str, Any], rollout: Rollout) -> None:
        for normalizer in (self.policy.normalizer, self.critic.normalizer):
            if normalizer.keys:
                normalizer.update(_valid_rows({key: flat[key] for key in normalizer.keys}, rollout))

    def _tensor(self, rows: Any) -> Tensor:
        return to_tensor(rows, self._device)

    def _tensors(self, arrays: Mapping[str, Any]) -> Tensors:
        return to_tensors(arrays, self._device)

    def _normalized(self, observations: Tensors) -> Tensors:
        inputs = self.policy.normalizer({key: observations[key] for key in self._input_keys})
        return self.critic.normalizer(inputs) if self.critic.normalizer.keys else inputs

    def _run(self, observations: Tensors, contexts: dict[str, Context]) -> _Pass:
        inputs = self._normalized(observations)
        outputs, features, policy_states = self.policy.network(inputs, contexts.get("policy"))
        values, critic_states = self.critic(inputs, features, contexts.get("critic"))
        states = {"policy": policy_states, "critic": critic_states}
        return _Pass(
            inputs,
            outputs,
            self.critic.unnormalize(values),
            {name: state for name, state in states.items() if state is not None},
        )

    def _next_values(self, rollout: Rollout, ended: np.ndarray, seen: _Pass, values: Any) -> Any:
        """At a time limit: the last observation's value, with the memory from before the reset."""
        next_values = values[like(next_rows(ended.shape, rollout.valid), values)]
        cut = rollout.truncated & ~rollout.terminated
        if np.count_nonzero(cut):
            episodes, rows = np.flatnonzero(cut[ended]), np.flatnonzero(cut)
            finals = {key: a[like(episodes, a)] for key, a in rollout.final_observations.items()}
            contexts = {n: Context(states[self._tensor(rows)]) for n, states in seen.states.items()}
            last = self._run(self._tensors(finals), contexts).values
            is_array = isinstance(values, np.ndarray)
            next_values[like(rows, values)] = last.numpy(force=True) if is_array else last
        return next_values

    def _intrinsic_rewards(
        self, rollout: Rollout, seen: _Pass, actions: Tensor
    ) -> dict[str, np.ndarray]:
        """By source, the rewards that objectives give each valid row."""
        intrinsic, envs = {}, rollout.terminated.shape[1]
        if self._curiosity is not None:
            following = {key: rows[envs:].clone() for key, rows in seen.inputs.items()}
            if (ends := np.flatnonzero(rollout.ended)).size:  # not the next episode's first
                finals = self._normalized(self._tensors(rollout.final_observations))
                for key, rows in following.items():
                    rows[self._tensor(ends)] = finals[key]
            intrinsic["curiosity"] = self._curiosity.rewards(_valid_rows(following, rollout))
        if self._imitation is not None:
            inputs = _valid_rows(seen.inputs, rollout)
            intrinsic["imitation"] = self._imitation.rewards(
                inputs, _valid_rows({"": actions}, rollout)[""]
            )
        return {source: rewards.float().numpy(force=True) for source, rewards in intrinsic.items()}

    def snapshot(self) -> dict[str, Any]:
        return {
            "memories": {
                name: state.to("cpu", copy=True) for name, state in self._memories.items()
            },
            "starting": self._starting,
            "discounted_sums": self._estimator.discounted_sums.copy(),
        }

    def restore(self, state: dict[str, Any]) -> None:
        self._memories = {name: s.to(self.policy.device) for name, s in state["memories"].items()}
        self._starting = state["starting"]
        self._estimator.discounted_sums[:] = state["discounted_sums"]


def _valid_rows(flat: Mapping[str, Any], rollout: Rollout) -> dict[str, Any]:
    if rollout.valid is None:
        return {key: rows[: rollout.terminated.size] for key, rows in flat.items()}
    index = np.flatnonzero(rollout.valid)
    return {key: rows[like(index, rows)] for key, rows in flat.items()}
