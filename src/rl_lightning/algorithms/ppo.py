"""Proximal policy optimisation (Schulman et al., 2017)."""

from typing import cast

import torch
from torch import Tensor

from rl_lightning.algorithms.building import DECAYING_LR, UNIT_FREE_NETWORK
from rl_lightning.algorithms.objectives.distillation import Distillation, TeacherConfig
from rl_lightning.algorithms.objectives.kl import KLConfig, KLPenalty
from rl_lightning.algorithms.on_policy import OnPolicy
from rl_lightning.core.distributed import gather, mean_over_ranks
from rl_lightning.core.schedules import Schedule
from rl_lightning.core.validation import (
    Count,
    Fixed,
    FixedOnOrOff,
    Fraction,
    NonNegative,
    Positive,
    SettingError,
)
from rl_lightning.engine.config import OptimizerConfig, RuntimeConfig
from rl_lightning.envs.config import EnvLike
from rl_lightning.evaluation.config import CostLimits, EvaluationConfig
from rl_lightning.experience.logged.config import ImitationConfig
from rl_lightning.experience.rollouts.batches import RolloutBatch
from rl_lightning.experience.rollouts.config import RewardStream, RolloutConfig
from rl_lightning.experience.symmetry import SymmetryFunction
from rl_lightning.functional.losses import (
    approximate_kl,
    clip_fraction,
    clipped_surrogate_loss,
    value_loss,
)
from rl_lightning.networks.config import NetworkConfig
from rl_lightning.networks.normalization import Tensors
from rl_lightning.settings.arguments import validated
from rl_lightning.spaces.controller import ControllerConfig

_LARGEST_LOG_RATIO = 20.0  # a ratio that overflows would make every weight NaN


class PPO(OnPolicy):
    """Proximal policy optimisation: several passes over each rollout, with a clipped objective.

    Args:
        env: The `env` group, or for 8 copies just a Gymnasium id or a function that makes one.
        total_steps: The budget, in env steps over all envs and ranks.
        gamma: The discount.
        clip_range: ε: how far the probability ratio may move from 1 before it gains nothing.
        dual_clip: c > 1: where the advantage is negative, a ratio beyond this costs no more.
        value_clip: How far a value may move from its old estimate before it gains nothing.
        value_weight: Weight of the value loss.
        entropy_weight: Weight of the entropy bonus.
        streams: Named rewards, each with a value head. Empty for the environment's one reward.
        limits: By key of `info`, the most that the mean of its sum over an episode may be.
        teacher: A trained policy that supervises this one.
        controller: A controller of your own, to which the policy learns a bounded correction.
        data: Demonstrations, for a cloning term or a stream with `source: imitation`.
        symmetry: The dotted path of `f(observations, actions)`, which mirrors a batch of both.
    """

    @validated
    def __init__(
        self,
        *,
        env: EnvLike,
        total_steps: Count,
        gamma: Fraction = 0.99,
        clip_range: Positive | Schedule = 0.2,
        dual_clip: Positive | None = None,
        value_clip: Positive | None = None,
        value_weight: NonNegative = 0.5,
        entropy_weight: NonNegative | Schedule = 0.0,
        kl: KLConfig = KLConfig(),
        streams: dict[str, RewardStream] = {},  # noqa: B006
        limits: Fixed[CostLimits] = {},  # noqa: B006
        teacher: TeacherConfig | None = None,
        data: FixedOnOrOff[ImitationConfig | None] = None,
        symmetry: FixedOnOrOff[SymmetryFunction | None] = None,
        controller: Fixed[ControllerConfig | None] = None,
        rollout: RolloutConfig = RolloutConfig(epochs=10, normalize_returns=True),
        network: NetworkConfig = UNIT_FREE_NETWORK,
        optimizer: OptimizerConfig = DECAYING_LR,
        evaluation: EvaluationConfig = EvaluationConfig(),
        runtime: RuntimeConfig = RuntimeConfig(),
    ) -> None:
        if dual_clip is not None and dual_clip <= 1:
            raise SettingError("dual_clip", f"should be greater than 1, not {dual_clip}")
        super().__init__(
            env, total_steps, gamma, optimizer, evaluation, runtime, limits, controller
        )
        self.build(network, rollout, streams, data, symmetry=symmetry)
        self.schedules |= {"clip_range": clip_range, "entropy_weight": entropy_weight}
        self.dual_clip, self.value_clip, self.value_weight = dual_clip, value_clip, value_weight
        self.refuse_with_teams({"kl": kl.is_on, "teacher": teacher})
        self.refuse_with_controller({"teacher": teacher})
        self.kl = kl
        if kl.is_on:
            self.objectives["kl"] = KLPenalty(kl)
        if teacher is not None:
            self.objectives["teacher"] = Distillation(teacher, self.policy, self.env_info)

    def scheduled_values(self) -> dict[str, float]:
        values = super().scheduled_values()
        if self.kl.lr_target is not None:
            values["learning_rate"] *= float(self._kl_penalty.lr_factor)
        return values

    @property
    def _kl_penalty(self) -> KLPenalty:
        return cast(KLPenalty, self.objectives["kl"])

    def on_train_start(self) -> None:
        if self.kl.lr_target is not None and self.trainer.lr_scheduler_configs:
            raise SettingError("kl.lr_target", "cannot be combined with a torch scheduler")
        super().on_train_start()

    def actor_loss(self, ratio: Tensor, advantages: Tensor) -> Tensor:
        """Return the clipped surrogate loss. `ratio` is π(a|s) / π_old(a|s)."""
        return clipped_surrogate_loss(ratio, advantages, self.now["clip_range"], self.dual_clip)

    def loss(self, batch: RolloutBatch) -> tuple[Tensor, Tensors]:
        prediction, clip_range = self.predict(batch), self.now["clip_range"]
        log_ratio = prediction.distribution.log_prob(batch.actions) - batch.log_probs
        log_ratio = log_ratio.clamp(max=_LARGEST_LOG_RATIO)
        actor_loss = self.actor_loss(log_ratio.exp(), batch.advantages)
        critic_loss = value_loss(prediction.values, batch.targets, batch.values, self.value_clip)
        loss, metrics = self.total_loss(actor_loss, critic_loss, prediction, batch)
        if batch.ends_pass:
            metrics["policy/kl"] = approximate_kl(log_ratio.detach())
            metrics["policy/clip_fraction"] = clip_fraction(log_ratio.detach(), clip_range)
        return loss, metrics

    def after_update(self, batch: RolloutBatch) -> None:
        """Stop a rollout's passes early if the KL is too large, and adapt to it after the last."""
        may_stop = batch.ends_pass and self.kl.stop_at is not None
        if not (may_stop or (batch.ends_iteration and self.kl.is_on)):
            return
        kl = self._kl_from_old_policy()
        if batch.ends_iteration or kl > (self.kl.stop_at or torch.inf):
            self.dataset.skip_remaining_passes()
            if any(gather(bool(batch.advantages.any()))):  # with none, no step size moves it
                self._kl_penalty.adapt(kl)
            self.reporter.metrics.record({"policy/exact_kl": kl})

    def _kl_from_old_policy(self) -> float:
        """Measure the KL after the pass's last update. It is the same on every rank."""
        with self.inference():
            divergences = [
                KLPenalty.divergence(self.predict(batch).distribution, batch.columns)
                for batch in self.dataset.current_pass
            ]
        return mean_over_ranks(float(torch.stack(divergences).mean()))
