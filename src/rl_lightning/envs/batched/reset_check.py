"""Tests the guess that a simulator resets an ended env within the step, against what it does."""

from collections.abc import Sequence

import numpy as np

from rl_lightning.core.errors import RunError
from rl_lightning.spaces.values import Array, library_of

_DECLARE = 'set metadata["autoreset_mode"] to the gymnasium.vector.AutoresetMode that it follows'
_ENOUGH = 32  # steps that follow an end
_NEARLY_ALL = 0.9


class ResetCheck:
    """Checks how a simulator resets.

    An env that is never reset ends again at once, and one that is reset a step late is not paid.
    """

    def __init__(self) -> None:
        self._has_ended: Array = None
        self._may_end_at_once: bool | None = None
        self._after_end = np.zeros(3)
        """Steps that followed an end: all of them, those that ended again, and those that paid."""
        self._others = np.zeros(3)

    def count(self, ended: Array, rewards: Array) -> list[Array]:
        """Count what `judge` needs, in arrays or tensors, from the first step after a reset on.

        Takes [steps, envs] and [steps, envs, columns].
        """
        before = ended[:1] & False if self._has_ended is None else self._has_ended
        follows_end = library_of(ended).concatenate([before, ended[:-1]])
        self._has_ended, paid = ended[-1:], rewards.any(2)
        counts = [
            each.sum()
            for rows in (follows_end, ~follows_end)
            for each in (rows, rows & ended, rows & paid)
        ]
        return [*counts, 2 * ended[0].sum() // ended.shape[1]]

    def judge(self, counts: Sequence[int]) -> None:
        """Stop the run if the counts show that the simulator does not reset within the step."""
        if self._may_end_at_once is None:
            self._may_end_at_once = bool(counts[6])
        self._after_end += counts[:3]
        self._others += counts[3:6]
        steps, ends, payments = self._after_end
        others, other_ends, other_payments = self._others
        if steps < _ENOUGH or self._may_end_at_once:
            return
        if ends > _NEARLY_ALL * steps and other_ends <= others / 3:
            raise RunError(
                "the simulator does not reset an env whose episode has ended, so it ends again at "
                "every step; wrap it in a batch that does, as ManiSkillVectorEnv is for ManiSkill, "
                f"or {_DECLARE}"
            )
        if not payments and other_payments > _NEARLY_ALL * others:
            raise RunError(
                "the step after an episode's end never has a reward, so the simulator may reset in "
                f"that step, and not in the ending one; {_DECLARE}"
            )
