"""Twin delayed deep deterministic policy gradient (Fujimoto et al., 2018)."""

import torch
from torch import Tensor

from rl_lightning.algorithms.building import ACTOR_CRITIC_LR, ACTOR_CRITIC_REPLAY, VALUE_NETWORK
from rl_lightning.algorithms.off_policy import ContinuousControl
from rl_lightning.core.schedules import Schedule
from rl_lightning.core.validation import (
    Count,
    Fixed,
    FixedOnOrOff,
    Fraction,
    NonNegative,
    PositiveFraction,
)
from rl_lightning.engine.config import OptimizerConfig, RuntimeConfig
from rl_lightning.envs.config import EnvLike
from rl_lightning.evaluation.config import EvaluationConfig
from rl_lightning.experience.logged.config import DemonstrationsConfig
from rl_lightning.experience.replay.batch import ReplayBatch
from rl_lightning.experience.replay.config import ReplayConfig
from rl_lightning.experience.symmetry import SymmetryFunction
from rl_lightning.networks.config import NetworkConfig
from rl_lightning.networks.freezing import frozen_copy, move_towards
from rl_lightning.networks.heads import DeterministicHead
from rl_lightning.networks.normalization import Tensors
from rl_lightning.networks.policy import Policy
from rl_lightning.settings.arguments import validated
from rl_lightning.spaces.controller import ControllerConfig


class TD3(ContinuousControl):
    """Twin delayed DDPG: a deterministic policy, trained against the lower of two critics.

    Noise is measured with the action bounds at ±1.

    Args:
        env: A Gymnasium id, a function that makes an environment, or the `env` group.
        total_steps: The budget, in env steps over all envs and ranks.
        gamma: The discount.
        exploration_noise: Standard deviation of the noise on actions in the environment.
        target_noise: Standard deviation of the noise that smooths the target's action.
        target_noise_clip: The largest size of that noise.
        actor_every: Critic updates for each update of the actor and the targets.
        tau: The share of the online weights that the targets take on at each of their updates.
        controller: A controller of your own, to which the policy learns a bounded correction.
        data: Demonstrations to replay, as a share of each batch.
        symmetry: The dotted path of `f(observations, actions)`, which mirrors a batch of both.
    """

    policy: Policy[DeterministicHead]
    head_class = DeterministicHead
    roles_may_rest = supports_memory = True
    graphs_to_build = 2  # with and without the actor

    @validated
    def __init__(
        self,
        *,
        env: EnvLike,
        total_steps: Count,
        gamma: Fraction = 0.99,
        exploration_noise: NonNegative | Schedule = 0.1,
        target_noise: NonNegative = 0.2,
        target_noise_clip: NonNegative = 0.5,
        actor_every: Count = 2,
        tau: PositiveFraction = 0.01,
        data: DemonstrationsConfig | None = None,
        symmetry: FixedOnOrOff[SymmetryFunction | None] = None,
        controller: Fixed[ControllerConfig | None] = None,
        replay: ReplayConfig = ACTOR_CRITIC_REPLAY,
        network: NetworkConfig = VALUE_NETWORK,
        optimizer: OptimizerConfig = ACTOR_CRITIC_LR,
        evaluation: EvaluationConfig = EvaluationConfig(every=2_000),
        runtime: RuntimeConfig = RuntimeConfig(epoch_steps=1_000),
    ) -> None:
        super().__init__(
            env, total_steps, gamma, optimizer, evaluation, runtime, controller=controller
        )
        self.build(network, replay, self.head_class, data, symmetry)
        self.target_actor = frozen_copy(self.policy.network)
        self.target_critics = frozen_copy(self.critics)
        self.schedules["exploration_noise"] = exploration_noise
        self.target_noise, self.target_noise_clip = target_noise, target_noise_clip
        self.actor_every, self.tau = actor_every, tau
        self.delays_actor = True

    def on_cycle_start(self) -> None:
        super().on_cycle_start()
        self.policy.head.noise_std.fill_(self.now["exploration_noise"])

    def loss(self, batch: ReplayBatch) -> tuple[Tensor, Tensors]:
        batch, act = self.encoded(batch), self.policy.head.act
        with torch.no_grad():
            noise = self.target_noise * torch.randn_like(batch.actions)
            noise = noise.clamp(-self.target_noise_clip, self.target_noise_clip)
            next_actions = act(batch.through(self.target_actor).next(), None, None) + noise
        history = self.critic_history(batch)
        q, next_q = self.q_and_target_q(batch, next_actions.clamp(-1, 1), history)
        critic_loss = self.critic_loss(q, next_q, None, batch)
        metrics = {
            "loss/value": critic_loss,
            "value/mean_q": self.critics.values(q.detach()).mean(),
        }
        if self.delays_actor:
            return critic_loss, metrics

        actions = act(batch.through(self.policy.network).now(), None, None)
        used_critics = 1 if len(q) <= 2 else len(q)  # the first of two critics, or the mean of more
        actor_loss = -self.critics.frozen(batch.inputs, actions, history, used_critics).mean()
        return critic_loss + actor_loss, metrics | {"loss/policy": actor_loss}

    def update_targets(self) -> None:
        self.constrain_weights()
        if not self.delays_actor:
            self.update_target_critics(self.tau)
            move_towards(self.target_actor, self.policy.network, self.tau)
