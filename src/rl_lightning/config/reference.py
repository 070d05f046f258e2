"""Help on every setting, taken from the code that defines it."""

import dataclasses
import textwrap
from collections.abc import Iterator, Mapping
from typing import Any

import docstring_parser
import yaml
from lightning.pytorch import Trainer

from rl_lightning.config.assembly import DEFAULTS, algorithm_class
from rl_lightning.config.sections import AUTO
from rl_lightning.core.components import Component
from rl_lightning.core.schedules import Schedule
from rl_lightning.core.validation import as_plain, fields_of, group_of
from rl_lightning.settings.arguments import parameters_of

_AUTO_HELP = """\
auto.yaml needs model.env and model.total_steps. Any other setting of PPO, DQN or SAC holds for
every config that it tries, and leaves out those that cannot take it. To list those settings, give
--model.help with ppo.yaml, dqn.yaml or sac.yaml."""


def descriptions_of(cls: type) -> dict[str, str]:
    """Return each setting's description, from `Args:` and from the docstrings of fields."""
    found: dict[str, str] = {}
    for base in reversed(cls.__mro__[:-1]):
        if dataclasses.is_dataclass(base):
            parsed = [docstring_parser.parse_from_object(base)]
        else:
            texts = (base.__doc__, getattr(vars(base).get("__init__"), "__doc__", None))
            parsed = [docstring_parser.parse(text) for text in texts if text]
        found |= {each.arg_name: each.description or "" for doc in parsed for each in doc.params}
    return found


def _entry(option: str, default: object, description: str) -> str:
    shown = yaml.safe_dump([as_plain(default)], default_flow_style=True, width=1000).strip()[1:-1]
    text = textwrap.indent(textwrap.fill(" ".join(description.split()), 92), " " * 6)
    return f"  --{option} {shown}\n{text}".rstrip()


def _entries(cls: type, prefix: str, values: Mapping[str, Any]) -> Iterator[str]:
    descriptions = descriptions_of(cls)
    for name, parameter in parameters_of(cls).items():
        default = values.get(name, parameter.default)
        group = group_of(parameter.annotation)
        shown = "REQUIRED" if default is parameter.empty else default
        if dataclasses.is_dataclass(default) and group:
            yield from _entries(group, f"{prefix}{name}.", vars(default))
        elif group and group not in (Schedule, Component):  # off, or required, unless it is given
            defaults = {key: field.default for key, field in fields_of(group).items()}
            yield _entry(f"{prefix}{name}", shown, descriptions.get(name, ""))
            yield from _entries(group, f"{prefix}{name}.", defaults)
        else:
            yield _entry(f"{prefix}{name}", shown, descriptions.get(name, ""))


def model_help(section: Mapping[str, Any]) -> str:
    """Return the text of `--model.help`."""
    if section.get("class_path") == AUTO:
        return _AUTO_HELP
    cls = algorithm_class(section.get("class_path", "PPO"))
    heading = f"Settings of {cls.__name__}, with their defaults where no config sets them:\n"
    return "\n".join([heading, *_entries(cls, "model.", {})])


def trainer_help() -> str:
    """Return the text of `--trainer.help`."""
    heading = "Settings of Lightning's Trainer, with their defaults where no config sets them:\n"
    return "\n".join([heading, *_entries(Trainer, "trainer.", DEFAULTS)])
