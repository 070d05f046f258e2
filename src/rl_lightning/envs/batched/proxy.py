"""The base of adapters that change a few things about a batch, and leave the rest to it."""

from typing import Any


class Proxy:
    """A wrapper that reads and sets on its env any attribute that it lacks itself."""

    env: Any

    def __init__(self, env: Any, **own: Any) -> None:
        vars(self).update(own, env=env)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("env"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self):
            vars(self)[name] = value
        else:
            setattr(self.env, name, value)
