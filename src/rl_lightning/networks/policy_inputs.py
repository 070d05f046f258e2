"""The arguments of `Policy.act` and `Policy.act_batch`, as a checked batch of arrays."""

import warnings
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rl_lightning.core.errors import InputError
from rl_lightning.envs.actions import Actions
from rl_lightning.envs.observations import MASK, Arrays, Field
from rl_lightning.envs.values import UnfitValue

_NO_MASK = (
    "this policy was trained with action masks but was given none, so its action may be illegal; "
    "pass action_mask"
)


@dataclass(frozen=True)
class PolicyInputs:
    fields: tuple[Field, ...]
    actions: Actions
    needs_mask: bool
    takes_mask: bool

    def read_one(self, observation: Any, action_mask: Any, agent: Hashable) -> Arrays:
        try:
            arrays = {
                f.key: (f.identify(agent) if f.origin == "agent" else f.read(observation))[None]
                for f in self.fields
            }
            if (mask := self._mask_to_use(observation, action_mask)) is not None:
                arrays[MASK] = self._with_legal_actions(self.actions.read_mask(mask)[None])
        except UnfitValue as error:
            raise InputError(f"act was given {error.what}") from None
        return arrays

    def read_batch(
        self, observations: Any, action_masks: Any, agents: Sequence[Hashable] | None
    ) -> Arrays:
        arrays, rows = {}, None
        try:
            for field in self.fields:
                holder = observations
                if field.origin == "agent":
                    names = [None] if agents is None else agents
                    holder = {field.key: [field.identify(name) for name in names]}
                arrays[field.key] = field.read_batch(holder, rows)
                rows = len(arrays[field.key])
            if not rows:
                raise InputError("act_batch was given no rows")
            if (masks := self._mask_to_use(observations, action_masks)) is not None:
                arrays[MASK] = self._with_legal_actions(self.actions.read_masks(masks, rows))
        except UnfitValue as error:
            place = "each row" if error.row is None else f"row {error.row}"
            raise InputError(f"act_batch was given {error.what}, for {place}") from None
        return arrays

    def _mask_to_use(self, observation: Any, given: Any) -> Any:
        if given is not None and not self.takes_mask:
            raise InputError("this policy takes no action_mask")
        if given is None and self.needs_mask:
            given = observation.get(MASK) if isinstance(observation, Mapping) else None
            if given is None:
                warnings.warn(_NO_MASK, stacklevel=4)
        return given

    def _with_legal_actions(self, masks: np.ndarray) -> np.ndarray:
        if not (is_legal := self.actions.legal_rows(masks)).all():
            raise UnfitValue("an action mask with no legal action", int(is_legal.argmin()))
        return masks
