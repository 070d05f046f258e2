"""Learning from a frozen teacher, which may see more than the student."""

from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.nn.functional import mse_loss

from rl_lightning.checkpoints.loading import load_policy
from rl_lightning.core.errors import InputError
from rl_lightning.core.validation import Fixed, NonNegative, SettingError, group
from rl_lightning.envs.source import EnvInfo
from rl_lightning.experience.rollouts.batches import Experience, Objective, Prediction
from rl_lightning.networks.normalization import Tensors
from rl_lightning.networks.policy import Policy
from rl_lightning.spaces.description import TO_TEACH


@group
class TeacherConfig:
    """A trained policy that supervises the student."""

    checkpoint: Fixed[str | Path]
    """A checkpoint of any algorithm, trained on the same environment."""
    feature_weight: NonNegative = 0.0
    """Weight of the squared error between the student's last features and the teacher's."""
    action_weight: NonNegative = 0.0
    """Weight of KL(teacher ‖ student); with another head, of −log π(the teacher's action)."""
    trust_code: bool = False
    """Import any encoder, memory or head that the checkpoint names."""

    def __post_init__(self) -> None:
        if self.feature_weight == self.action_weight == 0:
            raise SettingError("feature_weight", "or action_weight should be above 0")


class Distillation(Objective):
    """A loss that pulls the policy's actions or features towards a frozen teacher's."""

    def __init__(self, config: TeacherConfig, student: Policy[Any], info: EnvInfo) -> None:
        super().__init__()
        self.config = config
        try:
            teacher: Policy[Any] = load_policy(config.checkpoint, trust_code=config.trust_code)
            teacher.spaces.check_fit(info.spaces, TO_TEACH, "the teacher")
        except InputError as error:
            raise SettingError("teacher.checkpoint", str(error)) from None
        if config.action_weight and teacher.actions.simplex != student.actions.simplex:
            raise SettingError(
                "teacher.action_weight", "needs a simplex head in both or in neither"
            )
        # Lightning warns of modules in eval mode, so `annotate` switches to it instead.
        self.teacher = teacher.requires_grad_(False).train()
        self.fields = teacher.fields
        self._has_exact_kl = type(teacher.head) is type(student.head)
        ours, theirs = student.network.feature_size, teacher.network.feature_size
        self.projection = nn.Identity() if ours == theirs else nn.Linear(ours, theirs)

    def annotate(self, experience: Experience) -> Tensors:
        teacher, observations = self.teacher, experience.observations
        context = experience.context("teacher", teacher.memory_size)
        with teacher.acting():
            outputs, features, states = teacher.network(teacher.normalizer(observations), context)
        if states is not None:
            experience.memories["teacher"] = states[-experience.starts.shape[1] :]
        mask = teacher.mask_of(observations)
        if self._has_exact_kl:
            advice = teacher.head.distribution(outputs, mask).parameters()
        else:
            advice = teacher.head.act(outputs, mask, None)
        return {"teacher_features": features.float(), "teacher_advice": advice}

    def forward(self, prediction: Prediction, stored: Tensors) -> tuple[Tensor, Tensors]:
        metrics, loss = {}, prediction.values.new_zeros(())
        if self.config.feature_weight:
            projected = self.projection(prediction.features).float()
            metrics["loss/teacher_features"] = mse_loss(projected, stored["teacher_features"])
            loss = loss + self.config.feature_weight * metrics["loss/teacher_features"]
        if self.config.action_weight:
            student, advice = prediction.distribution, stored["teacher_advice"]
            errors = student.kl_from(advice) if self._has_exact_kl else -student.log_prob(advice)
            metrics["loss/teacher_actions"] = errors.mean()
            loss = loss + self.config.action_weight * metrics["loss/teacher_actions"]
        return loss, metrics
