"""Two ways for PPO and A2C to learn from demonstrations: a cloning term, and GAIL."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import softplus

from rl_lightning.core.validation import SettingError
from rl_lightning.experience.logged.config import ImitationConfig
from rl_lightning.experience.logged.formats import open_logs
from rl_lightning.experience.logged.reading import read_steps
from rl_lightning.experience.logged.steps import LoggedSteps
from rl_lightning.experience.rollouts.batches import Experience, Imitation, Objective, Prediction
from rl_lightning.networks.config import NetworkConfig
from rl_lightning.networks.critics import action_features
from rl_lightning.networks.network import Network
from rl_lightning.networks.normalization import Tensors
from rl_lightning.networks.policy import Policy, to_tensors

_DISCRIMINATOR = NetworkConfig(hidden_sizes=(64, 64), activation="tanh")


class _Demonstrated(Objective):
    """Stores a random demonstration beside each sample of a rollout."""

    policy: Policy[Any]
    uses_host = True

    def __init__(self, steps: LoggedSteps, policy: Policy, name: str) -> None:
        super().__init__()
        vars(self)["policy"] = policy  # no submodule, or its weights would be saved twice
        self._steps = steps
        self._name = name
        self.data_checksum = steps.checksum()

    def annotate(self, experience: Experience) -> Tensors:
        count = len(next(iter(experience.observations.values())))
        policy = self.policy
        rows = torch.randint(len(self._steps), (count,), device="cpu").numpy()
        inputs = policy.normalizer(to_tensors(self._steps.observations(rows), policy.device))
        columns = {f"{self._name}/{key}": values for key, values in inputs.items()}
        return columns | to_tensors({self._name: self._steps.actions[rows]}, policy.device)

    def demonstrated(self, stored: Tensors) -> tuple[Tensors, Tensor]:
        """Return a minibatch's demonstrations: their normalised observations and raw actions."""
        inputs = {key: stored[f"{self._name}/{key}"] for key in self._steps.stored}
        return inputs, stored[self._name]


class Cloning(_Demonstrated):
    """The behaviour cloning loss, −log π(a | s), on demonstrations."""

    def forward(self, prediction: Prediction, stored: Tensors) -> tuple[Tensor, Tensors]:
        (inputs, actions), policy = self.demonstrated(stored), self.policy
        outputs = policy.network(inputs).outputs
        loss = -policy.distribution(outputs, inputs).log_prob(actions).mean()
        return loss, {"loss/cloning": loss}


class Discriminator(_Demonstrated, Imitation):
    """GAIL (Ho and Ermon, 2016). D(s, a) is the chance that a step is a demonstration.

    The imitation stream's reward is −log(1 − D).
    """

    def __init__(self, steps: LoggedSteps, policy: Policy, name: str) -> None:
        super().__init__(steps, policy, name)
        width = policy.actions.noise_size
        self.network = Network(policy.fields, _DISCRIMINATOR, 1, action_inputs=width)

    def _logits(self, inputs: Tensors, actions: Tensor) -> Tensor:
        features = action_features(actions, self.policy)
        return self.network(inputs, actions=features).outputs.squeeze(1)

    def rewards(self, inputs: Tensors, actions: Tensor) -> Tensor:
        return softplus(self._logits(inputs, actions))

    def forward(self, prediction: Prediction, stored: Tensors) -> tuple[Tensor, Tensors]:
        inputs, actions = self.demonstrated(stored)
        both = {key: torch.cat([prediction.inputs[key], rows]) for key, rows in inputs.items()}
        own, demonstrated = self._logits(both, torch.cat([stored["actions"], actions])).chunk(2)
        loss = softplus(own).mean() + softplus(-demonstrated).mean()
        accuracy = torch.cat([own < 0, demonstrated > 0]).float().mean()
        return loss, {"loss/discriminator": loss, "imitation/discriminator_accuracy": accuracy}


def imitation_objectives(
    data: ImitationConfig | None, policy: Policy, has_stream: bool
) -> dict[str, Objective]:
    """Build the cloning loss and the GAIL discriminator, as far as `data` asks for them.

    `has_stream` says whether any reward stream has `source: imitation`.
    """
    if data is None:
        if has_stream:
            raise SettingError("data.source", "is required by a stream with source: imitation")
        return {}
    clones = data.cloning_weight != 0
    if not (clones or has_stream):
        raise SettingError(
            "data", "has no use; set data.cloning_weight, or add a stream with source: imitation"
        )
    if clones and policy.memory_size:
        raise SettingError(
            "data.cloning_weight",
            "cannot be used with network.memory; train BC, and start from it with --init_from",
        )
    steps = read_steps(open_logs(data), policy, transitions=False)
    kinds = {"cloning": (clones, Cloning), "discriminator": (has_stream, Discriminator)}
    return {name: kind(steps, policy, name) for name, (is_on, kind) in kinds.items() if is_on}
