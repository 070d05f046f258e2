"""Computing returns: one batched pass adds values, advantages and log-probabilities.

Each reward stream has a value head and advantages of its own, which are then joined.
"""

import difflib
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rl_lightning.core.devices import widest_float
from rl_lightning.core.distributed import is_distributed, notify
from rl_lightning.core.validation import SettingError
from rl_lightning.envs.episode_metrics import COST
from rl_lightning.envs.source import EnvInfo
from rl_lightning.experience.collect.rollout import Rollout
from rl_lightning.experience.iterations import Graphed
from rl_lightning.experience.limits import Limits, penalized
from rl_lightning.experience.rollouts.batches import (
    Experience,
    Imitation,
    Novelty,
    Objective,
    Samples,
    carried_context,
)
from rl_lightning.experience.rollouts.config import RewardStream, RolloutConfig
from rl_lightning.functional.advantages import explained_variance, generalized_advantages
from rl_lightning.functional.by_device import rows_that_may_be_set, running_totals
from rl_lightning.networks.attention import Windows
from rl_lightning.networks.critics import ValueCritic
from rl_lightning.networks.layers import full_precision
from rl_lightning.networks.network import Context
from rl_lightning.networks.normalization import CLIP, RewardUnit, RunningMoments, Tensors
from rl_lightning.networks.policy import Policy
from rl_lightning.spaces.fields import MASK

_NEGLIGIBLE = 0.01  # of a discount: 0.99 falls to it in 459 steps


class RewardStreams(nn.Module):
    """The rewards that an on-policy algorithm learns from, each with its own discount and unit."""

    gammas: Tensor
    _episodic: Tensor
    _is_of_env: Tensor
    _is_scaled: Tensor
    weights: Tensor
    """Of each of `names` in the advantage. As an `nn.Parameter`, it is learned and saved."""

    def __init__(
        self,
        streams: Mapping[str, RewardStream],
        gamma: float,
        scale: bool,
        info: EnvInfo,
        limits: Limits | None = None,
    ) -> None:
        super().__init__()
        if not streams and info.reward_size > 1:
            raise SettingError(
                "streams",
                f"the reward has {info.reward_size} entries; name a stream for each index, "
                "or if each is an agent's, set env.agents.from_tuples",
            )
        # Sorted, since the value heads must not depend on the order of keys in a file.
        named = dict(sorted(streams.items())) or {"reward": RewardStream()}
        self.limits, costs = limits, limits.keys if limits else ()
        self.info_keys = tuple(s.key or name for name, s in named.items() if s.source == "info")
        self._columns = [self._column(name, stream, info) for name, stream in named.items()]
        self._sources: list[str] = [stream.source for stream in named.values()]
        # A cost is one more stream, and its multiplier stands in for a weight.
        self._columns += range(-len(costs), 0)
        self._sources += ["cost"] * len(costs)
        self.costs = slice(len(named), None)
        named |= {COST + key: RewardStream(weight=0.0) for key in costs}
        self.names, self.are_named = list(named), bool(streams or costs)
        self._of_env = [source in ("reward", "info") for source in self._sources]
        scaled = [scale or source == "curiosity" for source in self._sources]
        episodic = [
            each.source != "curiosity" if each.episodic is None else each.episodic
            for each in named.values()
        ]
        self._scales_any, self._all_episodic = any(scaled), all(episodic)
        constants = {
            "weights": [float(each.weight) for each in named.values()],
            "gammas": [float(gamma if x.gamma is None else x.gamma) for x in named.values()],
            "_episodic": episodic,
            "_is_of_env": self._of_env,
            "_is_scaled": scaled,
        }
        for name, values in constants.items():  # floats, as weight averaging takes every buffer
            self.register_buffer(name, torch.tensor(values).float(), persistent=False)
        self.spread = RunningMoments((len(named),))
        """Of each stream's discounted sums. Checkpoints use this name."""

    def _column(self, name: str, stream: RewardStream, info: EnvInfo) -> int:
        if not re.fullmatch(r"[\w-]+", name, re.ASCII):
            raise SettingError(f"streams.{name}", "a name may have letters, digits, _ and -")
        if stream.source in ("curiosity", "imitation"):
            return 0  # overwritten with the objective's reward
        if stream.source == "info":
            if (key := stream.key or name) not in info.info_keys and not info.is_attached:
                lacks = f"the first step's info has no {key}"
                if near := difflib.get_close_matches(key, map(str, info.info_keys), 1, 0.8):
                    raise SettingError(f"streams.{name}.key", f"{lacks}; did you mean {near[0]}?")
                notify(f"streams.{name}: {lacks}. Steps that lack it count as 0.")
            return info.reward_size + self.info_keys.index(key)
        if (stream.index is None and info.reward_size > 1) or (
            stream.index or 0
        ) >= info.reward_size:
            raise SettingError(
                f"streams.{name}.index",
                f"should be from 0 to {info.reward_size - 1} for this reward",
            )
        return stream.index or 0

    @property
    def has_curiosity(self) -> bool:
        """Whether a stream is paid by curiosity."""
        return "curiosity" in self._sources

    @property
    def has_imitation(self) -> bool:
        """Whether a stream is paid by GAIL's discriminator."""
        return "imitation" in self._sources

    @property
    def columns_by_name(self) -> dict[str, int]:
        """The reward column of each of the env's own streams, if there are several."""
        streams = zip(self.names, self._of_env, self._columns, strict=True)
        own = {name: column for name, is_own, column in streams if is_own}
        return own if len(self.names[: self.costs.start]) > 1 else {}

    def rewards(self, rollout: Rollout, intrinsic: Mapping[str, Tensor]) -> Tensor:
        """Return [steps, envs, streams].

        `intrinsic` has, by source, a reward for each valid row.
        """
        given = rollout.rewards
        rows = rollout.valid_rows() if intrinsic else None
        if not intrinsic and self._columns == list(range(given.shape[2])):
            return given
        columns = []
        for column, source in zip(self._columns, self._sources, strict=True):
            own = intrinsic[source].float() if source in intrinsic else given[..., column]
            if source in intrinsic and rows is not None:
                own = own.new_zeros(rollout.ended.numel()).index_copy(0, rows, own)
            columns.append(own.view_as(rollout.ended))
        return torch.stack(columns, 2)

    def ends(self, rollout: Rollout) -> tuple[Tensor, Tensor]:
        """Return where each stream's return terminates, and where it ends in any way."""
        terminated = rollout.terminated.unsqueeze(2)
        ended = rollout.ended.unsqueeze(2)
        if self._all_episodic and len(self.names) == 1:
            return terminated, ended
        # A stream that termination does not end runs on into the next episode.
        episodic = self._episodic > 0
        return terminated & episodic, ended & (episodic | ~terminated)

    def units(self, rewards: Tensor, unit: RewardUnit | None) -> Tensor | None:
        """Update `unit`, and give that of each stream, or None if all are 1.

        The environment's own streams share one, so that their weights still hold.
        """
        if unit is None and self.limits is None:
            return None
        size = rewards.new_ones(())
        if unit is not None:
            unit.observe(rewards if all(self._of_env) else rewards * self._is_of_env)
            size = unit.size
        units = size.where(self._is_of_env > 0, 1.0)
        if self.limits:
            units = torch.cat([units[: self.costs.start], size * self.limits.cost_per_reward])
        return units

    def join(self, advantages: Tensor) -> Tensor:
        """Return Σ weightₖ Aₖ over the last axis, less any costs."""
        joined = advantages @ self.weights
        if self.limits is None:
            return joined
        return penalized(joined, advantages[..., self.costs], self.limits.multipliers)

    def scale(
        self,
        rewards: Tensor,
        ended: Tensor,
        discounts: Tensor,
        carried: Tensor,
        valid: Tensor | None,
    ) -> Tensor:
        """Divide the streams that ask for it by the deviation of their discounted sums.

        Subtracting a mean would change which policy is best.
        """
        if not self._scales_any:
            return rewards
        self.spread.update(running_totals(rewards, ended, discounts, carried), valid)
        # Without the floor, rewards that are large and nearly constant would all be clipped alike.
        std = self.spread.std.maximum(self.spread.mean.abs() * (2 / CLIP))
        return (rewards / std).clamp(-CLIP, CLIP).where(self._is_scaled > 0, rewards)


class _Pass(NamedTuple):
    inputs: Tensors
    outputs: Tensor
    values: Tensor
    states: dict[str, Any]
    """By network, the memory after each sample."""


class _Carried(NamedTuple):
    """What one rollout leaves for the next."""

    starting: Tensor
    """The envs whose next observation is an episode's first."""
    memories: Tensors


class Returns:
    """Turns one policy's rollouts into samples, and keeps its running statistics up to date."""

    def __init__(
        self,
        policy: Policy[Any],
        critic: ValueCritic,
        streams: RewardStreams,
        objectives: Sequence[Objective],
        config: RolloutConfig,
        *,
        envs: int,
        record: Callable[[dict[str, Any]], None],
        unit: RewardUnit | None = None,
    ) -> None:
        self.policy, self.critic, self.streams, self.envs = policy, critic, streams, envs
        self._objectives, self._config, self._record, self._unit = objectives, config, record, unit
        self._length = config.length_for(policy.config)
        self._device = policy.device
        self._curiosity = next((each for each in objectives if isinstance(each, Novelty)), None)
        self._imitation = next((each for each in objectives if isinstance(each, Imitation)), None)
        self._memory_sizes = {"policy": policy.memory_size, "critic": critic.memory_size}
        self._normalizers = [each for each in (policy.normalizer, critic.normalizer) if each.keys]
        keys = [field.key for field in (*policy.fields, *critic.fields)]
        self._input_keys = list(dict.fromkeys([*keys, MASK] if policy.masked else keys))
        self._carried = _Carried(torch.ones(envs, dtype=torch.bool, device=self._device), {})
        self._discounted_sums = torch.zeros(
            envs, len(streams.names), dtype=widest_float(self._device), device=self._device
        )
        self._highest_reward = torch.tensor(-math.inf, device=self._device)
        self._flawless_steps = torch.zeros((), device=self._device)
        self._graph: Callable[..., Any] | None = None

    def use_graphs(self, graphed: Graphed) -> None:
        """Compute returns through a CUDA graph, where nothing needs the host."""
        if not (is_distributed() or any(each.uses_host for each in self._objectives)):
            self._graph = graphed(self._compute, "computing returns")

    def compute(self, rollout: Rollout) -> Samples:
        """Compute values, advantages and targets for each row, valid or not.

        Call without gradients.
        """
        if rollout.restarted:
            self._carried.starting.fill_(True)
            self._discounted_sums.zero_()
        rollout, rollout.restarted = rollout.to(self._device), False
        compute = self._compute
        if self._graph and rollout.valid is None and all(x.has_samples for x in self._normalizers):
            compute = self._graph
        samples, metrics, self._carried = compute(rollout, self._carried)
        self._record(metrics)
        return samples

    def _compute(self, rollout: Rollout, carried: _Carried) -> tuple[Samples, Tensors, _Carried]:
        envs = rollout.ended.shape[1]
        count = rollout.ended.numel()
        valid = rollout.valid
        observations = {key: rows.flatten(0, 1) for key, rows in rollout.observations.items()}
        acted_on = {key: rows[:count] for key, rows in observations.items()}
        begins = rollout.ended if valid is None else rollout.ended | ~valid
        starts, memories = None, dict(carried.memories)
        contexts = {}
        if self._objectives or self.policy.memory_size:
            starts = torch.cat([carried.starting[None], begins])
            for name, size in self._memory_sizes.items():
                if (context := carried_context(memories, name, size, starts)) is not None:
                    contexts[name] = context
        # A first rollout that was played blind is learned from with its own statistics.
        if was_blind := any(each.is_blind for each in self._normalizers):
            self._update_normalizers(acted_on, valid)
        seen = self._run(observations, contexts)

        inputs = {key: rows[:count] for key, rows in seen.inputs.items()}
        columns = {"actions": rollout.actions.flatten(0, 1), "values": seen.values[:count]}
        rewards = self.streams.rewards(rollout, self._intrinsic_rewards(rollout, seen))
        next_values = self._next_values(rollout, seen)
        with full_precision(self._device.type):
            estimates, metrics = self._estimate(rollout, rewards, columns["values"], next_values)
        columns |= estimates
        for name, states in seen.states.items():
            assert starts is not None
            if isinstance(states, Windows):
                columns[f"{name}_past"] = states.delayed(self._length)[:count]
            else:
                before = [contexts[name].state, states[: count - envs]]
                columns[f"{name}_memory"] = torch.cat(before)
            columns["starts"] = starts[:-1].flatten()
            memories[name] = states[count - envs : count]
        if self.policy.head.has_distribution:
            distribution = self.policy.distribution(seen.outputs[:count], inputs)
            columns["log_probs"] = distribution.log_prob(columns["actions"])
            for objective in self._objectives:
                assert starts is not None
                experience = Experience(acted_on, distribution, starts[:-1], memories)
                columns |= objective.annotate(experience)

        if not was_blind:  # samples keep the inputs that were acted on, so the first ratio is 1
            self._update_normalizers(acted_on, valid)
        return Samples(inputs, columns), metrics, _Carried(begins[-1], memories)

    def _update_normalizers(self, observations: Tensors, valid: Tensor | None) -> None:
        for normalizer in self._normalizers:
            normalizer.update(observations, None if valid is None else valid.flatten())

    def _normalized(self, observations: Tensors) -> Tensors:
        inputs = {key: observations[key] for key in self._input_keys}
        for normalizer in self._normalizers:
            inputs = normalizer(inputs)
        return inputs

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

    def _values(self, observations: Tensors, contexts: dict[str, Context]) -> Tensor:
        if self.critic.reads_features:
            return self._run(observations, contexts).values
        no_features: Any = None
        values, _ = self.critic(self._normalized(observations), no_features, contexts.get("critic"))
        return self.critic.unnormalize(values)

    def _next_values(self, rollout: Rollout, seen: _Pass) -> Tensor:
        """Return the value of each row's next observation.

        At a time limit that is the last observation, with the memory from before the reset.
        """
        valid, rows, finals = rollout.valid, rollout.final_rows, rollout.final_observations
        envs = rollout.ended.shape[1]
        next_values = seen.values[envs:] if valid is None else seen.values[next_valid_rows(valid)]
        if not rows.numel():
            return next_values
        is_cut = ~rollout.terminated.view(-1)[rows] & rollout.ended.view(-1)[rows]
        if len(kept := rows_that_may_be_set(is_cut)) < len(rows):
            rows, is_cut = rows[kept], is_cut[kept]
            finals = {key: each[kept] for key, each in finals.items()}
        if not len(rows):
            return next_values
        last = self._values(finals, {name: Context(x[rows]) for name, x in seen.states.items()})
        return next_values.index_copy(0, rows, last.where(is_cut[:, None], next_values[rows]))

    def _intrinsic_rewards(self, rollout: Rollout, seen: _Pass) -> Tensors:
        """Return, by source, the rewards that objectives give each valid row."""
        if self._curiosity is None and self._imitation is None:
            return {}
        intrinsic = {}
        envs = rollout.ended.shape[1]
        rows = rollout.valid_rows()
        valid: Any = slice(rollout.ended.numel()) if rows is None else rows
        if self._curiosity is not None:
            finals = self._normalized(rollout.final_observations)  # not the next episode's first
            following = {
                key: each[envs:].index_copy(0, rollout.final_rows, finals[key])[valid]
                for key, each in seen.inputs.items()
            }
            intrinsic["curiosity"] = self._curiosity.rewards(following)
        if self._imitation is not None:
            inputs = {key: each[valid] for key, each in seen.inputs.items()}
            actions = rollout.actions.flatten(0, 1)[valid]
            intrinsic["imitation"] = self._imitation.rewards(inputs, actions)
        return intrinsic

    def _estimate(
        self, rollout: Rollout, rewards: Tensor, values: Tensor, next_values: Tensor
    ) -> tuple[Tensors, Tensors]:
        """Return the advantages and targets of each row, and metrics. The values are flat."""
        streams, valid = self.streams, rollout.valid
        terminated, ended = streams.ends(rollout)
        units = streams.units(rewards, self._unit)
        scaled = rewards if units is None else rewards / units
        discounts = rollout.discounts(streams.gammas)
        scaled = streams.scale(scaled, ended, discounts, self._discounted_sums, valid)
        if valid is not None:  # a stream that termination does not end bootstraps across these
            ended = torch.cat([ended[:-1] | ~valid[1:, :, None], ended[-1:]])
        advantages = generalized_advantages(
            rewards=scaled,
            values=values.view_as(rewards),
            next_values=next_values.view_as(rewards),
            terminated=terminated,
            ended=ended,
            gamma=discounts,
            gae_lambda=self._config.gae_lambda,
            horizon=self._config.n_steps,
        ).view_as(values)
        targets = advantages + values
        columns = {"advantages": streams.join(advantages), "targets": targets}
        if self._config.reusing_key and not streams.are_named:
            # All that is left is the critic's error, and many steps along it lose a solved task.
            columns["advantages"] *= ~self._has_nothing_to_gain(rollout, rewards)
        rewards = rewards.view_as(values)
        if (rows := rollout.valid_rows()) is not None:
            rewards, values, advantages, targets = (
                each[rows] for each in (rewards, values, advantages, targets)
            )
        if self._config.normalize_returns:
            self.critic.update_units(targets)
        if not len(values):  # a team that sat out
            return columns, {}
        fits = explained_variance(advantages, targets)
        metrics = {"value/explained_variance": fits.nanmean() if streams.are_named else fits}
        if streams.are_named:
            mean_values = values.mean(0) if units is None else values.mean(0) * units
            by_kind = {"reward": rewards.mean(0), "value": mean_values, "explained_variance": fits}
            for kind, column in by_kind.items():
                names = (f"stream/{name}/{kind}" for name in streams.names)
                metrics |= dict(zip(names, column, strict=True))
        return columns, metrics

    def _has_nothing_to_gain(self, rollout: Rollout, rewards: Tensor) -> Tensor:
        """Return whether the policy has long been earning the highest return that is known.

        For as long as the discount looks ahead, no episode has terminated, and every step has paid
        the highest reward seen so far. That has to be positive, or an end would be worth as much.
        """
        highest = self._highest_reward.clamp_(min=rewards.amax())
        falls_short = (rewards[..., 0] < highest) | rollout.terminated
        if rollout.durations is not None:
            falls_short |= rollout.durations != 1
        if rollout.valid is not None:
            falls_short &= rollout.valid
        self._flawless_steps.add_(len(rewards)).mul_(~falls_short.any())
        return (highest > 0) & (self.streams.gammas[0] ** self._flawless_steps < _NEGLIGIBLE)

    def snapshot(self) -> dict[str, Any]:
        """Return what it carries between rollouts, for a checkpoint."""
        starting, memories = self._carried
        return {
            "memories": {name: state.to("cpu", copy=True) for name, state in memories.items()},
            "starting": starting.numpy(force=True).copy(),
            "discounted_sums": self._discounted_sums.numpy(force=True).copy(),
            "highest_reward": float(self._highest_reward),
            "flawless_steps": float(self._flawless_steps),
        }

    def restore(self, state: dict[str, Any], episodes_continue: bool) -> None:
        """Restore a snapshot, with what it holds of the episodes if those were restored too."""
        self._highest_reward.fill_(state["highest_reward"])
        self._flawless_steps.fill_(state["flawless_steps"])
        if episodes_continue:
            memories = {name: each.to(self._device) for name, each in state["memories"].items()}
            self._carried = _Carried(torch.tensor(state["starting"]).to(self._device), memories)
            self._discounted_sums.copy_(torch.tensor(state["discounted_sums"]))


def next_valid_rows(valid: Tensor) -> Tensor:
    """Return, for each row, that of its env's next valid observation, or else its last."""
    steps, envs = valid.shape
    later = torch.arange(1, steps + 1, device=valid.device)[:, None]
    is_usable = torch.cat([valid[1:], valid[:1] | True])
    following = later.where(is_usable, steps).flip(0).cummin(0).values.flip(0)
    return (following * envs + torch.arange(envs, device=valid.device)).flatten()
