"""Tests the guess that a simulator resets an ended env within the step, against what it does."""

import logging

import numpy as np

from rl_lightning.core.errors import RunError

_DECLARE = 'set metadata["autoreset_mode"] to the gymnasium.vector.AutoresetMode that it follows'
_ENOUGH = 32  # steps that follow an end
_NEARLY_ALL = 0.9


class ResetCheck:
    """An env that is never reset ends again at once. One that is reset a step late is not paid."""

    def __init__(self, size: int) -> None:
        self._has_ended = np.zeros(size, bool)
        self._is_first_step, self._has_warned = True, False
        self._may_end_at_once = False
        self._after_end = np.zeros(3)
        """Steps that followed an end: all of them, those that ended again, and those that paid."""
        self._others = np.zeros(3)

    def watch(self, ended: np.ndarray, rewards: np.ndarray) -> None:
        """Takes [steps, envs] and [steps, envs, columns], from the first step after a reset on."""
        if self._is_first_step:
            self._is_first_step, self._may_end_at_once = False, bool(ended[0].mean() >= 0.5)
        follows_end = np.concatenate([self._has_ended[None], ended[:-1]])
        self._has_ended, paid = ended[-1], rewards.any(2)
        for counts, rows in ((self._after_end, follows_end), (self._others, ~follows_end)):
            counts += [np.count_nonzero(each) for each in (rows, rows & ended, rows & paid)]
        (steps, ends, payments), (others, other_ends, other_payments) = (
            self._after_end,
            self._others,
        )
        if steps < _ENOUGH or self._may_end_at_once:
            return
        if ends > _NEARLY_ALL * steps and other_ends <= others / 3:
            raise RunError(
                "the simulator does not reset an env whose episode has ended, so it ends again at "
                "every step; wrap it in a batch that does, as ManiSkillVectorEnv is for ManiSkill, "
                f"or {_DECLARE}"
            )
        if not payments and other_payments > _NEARLY_ALL * others and not self._has_warned:
            self._has_warned = True
            logging.getLogger("rl_lightning").warning(
                "The step after an episode's end never has a reward, so the simulator may reset in "
                f"that step, and not in the ending one as is assumed; {_DECLARE}."
            )
