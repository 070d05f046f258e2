"""What a callback sees of the training environments."""

from collections.abc import Callable
from typing import Any

from rl_lightning.core.errors import InputError
from rl_lightning.envs.env_batch import EnvBatch


class TrainingEnvs:
    """This process's training environments, with the methods of Gymnasium's vector envs."""

    def __init__(self, batch: Callable[[], EnvBatch], num_envs: int) -> None:
        self._batch, self.num_envs = batch, num_envs
        self.assigned: dict[str, list[Any]] = {}

    def call(self, name: str, *args: object, **kwargs: object) -> tuple[Any, ...]:
        """Call a method of each environment, and return the results."""
        return tuple(self._batch().call(name, args, kwargs))

    def call_first(self, name: str, *args: object) -> Any:
        """Call a method that any of the environments would answer alike, on one of them."""
        return self._batch().call_one(name, args)

    def get_attr(self, name: str) -> tuple[Any, ...]:
        """Return an attribute of each env. As in Gymnasium, one that can be called is called."""
        return self.call(name)

    def set_attr(self, name: str, values: object) -> None:
        """Set an attribute. A list or tuple has a value for each env, and any other goes to all."""
        each = list(values) if isinstance(values, list | tuple) else [values] * self.num_envs
        if len(each) != self.num_envs:
            raise InputError(
                f"set_attr got {len(each)} values of {name} for {self.num_envs} environments; "
                "to give all of them one list, repeat it for each"
            )
        self._batch().set_attr(name, each)
        self.assigned[name] = each

    def assign_again(self) -> None:
        """Repeat every `set_attr`, after the environments were closed for another's turn."""
        for name, values in self.assigned.items():
            self._batch().set_attr(name, values)
