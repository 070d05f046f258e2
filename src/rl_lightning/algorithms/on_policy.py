"""An actor and a critic that learn from fresh rollouts."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from types import MappingProxyType
from typing import Self, cast

import torch
from torch import Tensor, nn

from rl_lightning.algorithms.building import (
    collected,
    refuse_non_default,
    refuse_q_critic_settings,
    set_initial_action,
    split_actor_critic,
)
from rl_lightning.algorithms.objectives.curiosity import Curiosity
from rl_lightning.algorithms.objectives.imitation import imitation_objectives
from rl_lightning.core.errors import InputError
from rl_lightning.core.validation import SettingError
from rl_lightning.engine.algorithm import Algorithm
from rl_lightning.experience.augmentation import images_to_shift
from rl_lightning.experience.limits import settled_share
from rl_lightning.experience.logged.config import ImitationConfig
from rl_lightning.experience.rollouts.batches import Objective, Prediction, RolloutBatch
from rl_lightning.experience.rollouts.config import RewardStream, RolloutConfig
from rl_lightning.experience.rollouts.dataset import RolloutDataset, check_sizes
from rl_lightning.experience.rollouts.returns import Returns, RewardStreams
from rl_lightning.experience.symmetry import Symmetry, SymmetryFunction
from rl_lightning.networks.config import LOG_STD_BOUNDS, NetworkConfig
from rl_lightning.networks.critics import ValueCritic
from rl_lightning.networks.distributions import Distribution
from rl_lightning.networks.encoders import in_eval_mode
from rl_lightning.networks.heads import StochasticHead, free_std_for
from rl_lightning.networks.normalization import RewardUnit, Tensors
from rl_lightning.networks.policy import Policy
from rl_lightning.networks.team_policies import TeamPolicies
from rl_lightning.spaces.fields import Field
from rl_lightning.spaces.layout import Layout
from rl_lightning.spaces.teams import joined_fields

_NARROWEST_LOG_STD = LOG_STD_BOUNDS[0] + 0.1
_LAST_STD_SHARE = 0.04  # of the first standard deviation, under limits


@contextmanager
def inference(algorithm: Algorithm[RolloutBatch], *critics: ValueCritic) -> Iterator[None]:
    """Run the networks without gradients, in the precision of `training_step`.

    In any other precision, the first probability ratio would not be 1.
    """
    policy = algorithm.policy
    has_modes = policy.has_own_parts or any(critic.config.own_parts for critic in critics)
    with (
        torch.no_grad(),
        algorithm.trainer.precision_plugin.train_step_context(),
        in_eval_mode(policy, *critics) if has_modes else nullcontext(),
    ):
        yield


def _also_by_team(metrics: Tensors, team: str) -> Tensors:
    return metrics | {f"team/{team}/{name}": x for name, x in metrics.items()} if team else metrics


class Team(nn.Module):
    """One team's policy, critic and reward streams, in a game with a policy for each team."""

    policy: Policy[StochasticHead]

    def __init__(
        self,
        policy: Policy[StochasticHead],
        critic: ValueCritic,
        streams: RewardStreams,
        reward_unit: RewardUnit | None,
    ) -> None:
        super().__init__()
        vars(self)["policy"] = policy  # no submodule, or its weights would be saved twice
        self.critic, self.streams, self.reward_unit = critic, streams, reward_unit


class OnPolicy(Algorithm[RolloutBatch]):
    """The base of PPO and A2C: a stochastic policy, a value critic, and any extra loss terms."""

    policy: Policy[StochasticHead]
    dataset: RolloutDataset
    value_weight: float
    _keeps_means_inside = False
    _symmetry: Symmetry | None = None
    _images: Sequence[Field] = ()
    trains_teams, _updated = True, ""
    teams: Mapping[str, Team] = MappingProxyType({})
    """Where there are several policies, these have what is otherwise the algorithm's own."""
    head_class, default_num_envs = StochasticHead, 8

    def build(
        self,
        network: NetworkConfig,
        rollout: RolloutConfig,
        streams: Mapping[str, RewardStream],
        data: ImitationConfig | None = None,
        head: type[StochasticHead] | None = None,
        symmetry: SymmetryFunction | None = None,
    ) -> None:
        """Make the policy and the critic."""
        refuse_non_default("network", network, ("quantiles",), "is for QRDQN and TQC")
        refuse_non_default("network", network, ("critics",), "is for SAC, TD3 and TQC")
        refuse_q_critic_settings(network)
        if network.shared:
            problem = "contradicts shared, which leaves the critic no layers"
            own = "critic_hidden_sizes", "critic_observation_keys"
            refuse_non_default("network", network, own, problem)
            if network.layer_norm == "critic":
                raise SettingError("network.layer_norm", problem)
        if not (head := head or self.head_class).has_distribution:
            raise InputError(f"{head.__name__} gives no distribution; subclass StochasticHead")
        info, self.rollout = self.env_info, rollout
        envs = self._envs_per_rollout = info.rows * (1 if symmetry is None else 2)
        check_sizes(rollout.for_envs(envs), info, network, envs)
        self.refuse_with_controller(
            {"data": data, "symmetry": symmetry, "network.initial_action": network.initial_action}
        )
        self.refuse_with_teams({"symmetry": symmetry, "network.augment": network.augment})
        if info.teams:
            return self._build_teams(network, streams, head, has_data=data is not None)
        actor, critic = split_actor_critic(network, info)
        self.policy = self.make_policy(actor, head)
        if network.initial_action is not None:
            set_initial_action(self.policy, network.initial_action)
        self.streams = RewardStreams(streams, self.gamma, rollout.scale_rewards, info, self.limits)
        if self.streams.info_keys:
            self.rule_out_compiled("the compiled version has no info for the streams to read")
        self.critic = ValueCritic(self.policy, len(self.streams.names), critic)
        self._images = images_to_shift(network, [*self.policy.fields, *self.critic.fields])
        if symmetry is not None:
            self._symmetry = Symmetry(symmetry, info, self.policy.actions)
        actions = self.policy.actions
        has_bounds = actions.continuous_size and actions.is_bounded and not actions.simplex
        self._keeps_means_inside = bool(self.limits and has_bounds)
        self.objectives = nn.ModuleDict()
        if self.streams.has_curiosity:
            self.objectives["curiosity"] = Curiosity(self.policy.fields)
        self.objectives.update(imitation_objectives(data, self.policy, self.streams.has_imitation))
        if data is not None and "cloning" in self.objectives:
            self.schedules["cloning_weight"] = data.cloning_weight

    def _build_teams(
        self,
        network: NetworkConfig,
        streams: Mapping[str, RewardStream],
        head: type[StochasticHead],
        *,
        has_data: bool,
    ) -> None:
        self.refuse_with_teams(
            {
                "data": has_data,
                "limits": self.limits,
                "network.initial_action": network.initial_action,
                "streams": any(
                    each.source in ("curiosity", "imitation") for each in streams.values()
                ),
            }
        )
        teams = {}
        for name, (_, info) in self.env_info.teams.items():
            actor, critic = split_actor_critic(network, info)
            policy = self.make_policy(actor, head, info)
            own = RewardStreams(streams, self.gamma, self.rollout.scale_rewards, self.env_info)
            teams[name] = Team(
                policy, ValueCritic(policy, len(own.names), critic), own, self.reward_unit
            )
        agents = {name: team.agents for name, team in self.env_info.teams.items()}
        self.policy = TeamPolicies({name: team.policy for name, team in teams.items()}, agents)
        self.teams, self._teams = teams, nn.ModuleList(teams.values())
        self.objectives, self.reward_unit = nn.ModuleDict(), None
        self.roles_may_rest, self.graphs_to_build = True, len(teams)

    def refuse_with_teams(self, settings: Mapping[str, object]) -> None:
        """Refuse any of these settings that is on, if each team has its own policy."""
        key = next(filter(settings.get, settings), None)
        if key and self.env_info.teams:
            what = "curiosity and imitation " if key == "streams" else ""
            raise SettingError(key, f"{what}cannot be combined with a policy for each team")

    def _learners(self) -> Mapping[str, Team | Self]:
        """Return what has a policy, a critic and streams: each team, or under "" the algorithm."""
        return self.teams or {"": self}

    # An update is of one team's samples, and the other teams rest.

    def before_update(self, batch: RolloutBatch) -> None:
        if batch.team:
            self._updated = batch.team

    def resting_roles(self) -> tuple[str, ...]:
        others = (team for team in self.teams if team != self._updated)
        return tuple(f"{role}/{team}" for team in others for role in ("actor", "critic"))

    def to_log(self, metrics: Tensors) -> Tensors:
        return _also_by_team(metrics, self._updated)

    def for_graph(self, batch: RolloutBatch) -> tuple[RolloutBatch, tuple[str, ...]]:
        if not self.is_built_in:  # its loss may do more at the end of a pass
            return batch, ()
        entropy = ("policy/entropy",) if self.schedules["entropy_weight"] == 0 else ()
        occasional = ("policy/kl", "policy/clip_fraction", *entropy)
        last = RolloutBatch(batch.inputs, batch.columns, batch.length, True, False, batch.team)
        return last, () if batch.ends_pass else occasional

    def predict(self, batch: RolloutBatch) -> Prediction:
        """Run the actor and the critic on a minibatch."""
        own = self.teams[batch.team] if batch.team else self
        outputs, features, _ = own.policy.network(batch.inputs, batch.context("policy"))
        values, _ = own.critic(batch.inputs, features, batch.context("critic"))
        distribution = own.policy.distribution(outputs, batch.inputs)
        return Prediction(batch.inputs, features, distribution, values)

    def total_loss(
        self, actor_loss: Tensor, critic_loss: Tensor, prediction: Prediction, batch: RolloutBatch
    ) -> tuple[Tensor, Tensors]:
        """Return actor loss + value weight × critic loss − entropy weight × entropy, and metrics.

        Each objective that is on adds its own term.
        """
        loss = actor_loss.add(critic_loss, alpha=self.value_weight)
        metrics = {"loss/policy": actor_loss, "loss/value": critic_loss}
        rewards_entropy = self.schedules["entropy_weight"] != 0
        if rewards_entropy or batch.ends_pass:
            metrics["policy/entropy"] = prediction.distribution.entropy().mean()
        if rewards_entropy:
            loss = loss - self.now["entropy_weight"] * metrics["policy/entropy"]
        if self._keeps_means_inside:
            loss = loss + self._bound_loss(prediction.distribution)
        for name, objective in self.objectives.items():
            term, its_metrics = objective(prediction, batch.columns)
            if name == "cloning":
                term = self.now["cloning_weight"] * term
            loss, metrics = loss + term, metrics | its_metrics
        return loss, metrics

    def _bound_loss(self, distribution: Distribution) -> Tensor:
        """Penalise Gaussian means that lie outside the action bounds.

        A mean that ran past a bound before the multiplier rose would get no gradient back.
        """
        actions = self.policy.actions
        means = distribution.parameters()[:, actions.mask_size : actions.noise_size]
        return (means.abs() - 1).relu().square().sum(1).mean()

    def on_cycle_start(self) -> None:
        super().on_cycle_start()
        if self.limits and isinstance(std := getattr(self.policy.head, "spread", None), Tensor):
            initial = self.policy.config.initial_std
            share = _LAST_STD_SHARE ** settled_share(self.env_steps, self.total_steps)
            widest = max(math.log(initial * share), _NARROWEST_LOG_STD)
            std.data.clamp_(max=float(free_std_for(torch.tensor(widest, device="cpu"), initial)))

    def inference(self) -> AbstractContextManager[None]:
        """Return a context that runs the policy and its critics without gradients."""
        return inference(self, *(each.critic for each in self._learners().values()))

    def parameters_by_role(self) -> dict[str, Iterable[nn.Parameter]]:
        roles: dict[str, Iterable[nn.Parameter]] = {}
        for team, each in self._learners().items():
            of_team = f"/{team}" if team else ""
            roles |= {
                f"actor{of_team}": each.policy.parameters(),
                f"critic{of_team}": each.critic.parameters(),
            }
        return roles | {"other": self.objectives.parameters()}

    def _objectives(self) -> list[Objective]:
        return cast(list[Objective], list(self.objectives.values()))

    def outside_files(self) -> dict[str, int]:
        checksums = [x.data_checksum for x in self._objectives() if x.data_checksum is not None]
        return super().outside_files() | ({"data.source": checksums[0]} if checksums else {})

    def env_layout(self) -> Layout:
        learners, layout = self._learners(), super().env_layout()
        by_team = {team: (*x.policy.fields, *x.critic.fields) for team, x in learners.items()}
        wanted = joined_fields(by_team) if self.teams else by_team[""]
        others: list[Objective | Symmetry] = [
            *self._objectives(),
            *([self._symmetry] if self._symmetry else []),
        ]
        fields = collected(self.env_info, [*wanted, *(f for x in others for f in x.fields)])
        info_keys = next(iter(learners.values())).streams.info_keys
        return replace(layout, fields=fields, info_rewards=info_keys + layout.info_rewards)

    def make_dataset(self) -> RolloutDataset:
        self.refuse_with_teams(
            {"trainer.accumulate_grad_batches": self.trainer.accumulate_grad_batches > 1}
        )
        collector, metrics = self.open_collector(), self.reporter.metrics

        def returns_of(team: str, own: "Team | OnPolicy") -> Returns:
            return Returns(
                own.policy,
                own.critic,
                own.streams,
                self._objectives(),
                self.rollout,
                envs=self._envs_per_rollout,
                record=lambda values: metrics.record(_also_by_team(values, team)),
                unit=own.reward_unit,
            )

        returns = {team: returns_of(team, own) for team, own in self._learners().items()}
        return RolloutDataset(
            collector,
            returns,
            self.rollout,
            self.total_steps,
            self.inference,
            symmetry=self._symmetry,
            images=self._images,
        )
