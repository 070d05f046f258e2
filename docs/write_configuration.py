"""Write configuration.md from the docstrings: `python -m docs.write_configuration`."""

import dataclasses
import inspect
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

import rl_lightning as rl
from rl_lightning.config.reference import descriptions_of
from rl_lightning.config.sections import RunConfig
from rl_lightning.core.validation import OnResume, alternatives, as_plain, fields_of, marks
from rl_lightning.envs.config import AgentsConfig, PlayerConfig, SelfPlayConfig
from rl_lightning.settings import arguments

PAGE = Path(__file__).with_name("configuration.md")
ALGORITHMS = (rl.PPO, rl.A2C, rl.DQN, rl.QRDQN, rl.PQN, rl.SAC, rl.TD3, rl.TQC, rl.BC, rl.IQL)
GROUPS = {
    "env": rl.EnvConfig,
    "network": rl.NetworkConfig,
    "optimizer": rl.OptimizerConfig,
    "rollout": rl.RolloutConfig,
    "replay": rl.ReplayConfig,
    "evaluation": rl.EvaluationConfig,
    "runtime": rl.RuntimeConfig,
    "kl": rl.KLConfig,
    "teacher": rl.TeacherConfig,
    "controller": rl.ControllerConfig,
    "fmu": rl.FmuConfig,
    "streams": rl.RewardStream,
    "data": rl.DataConfig,
    "columns": rl.ColumnsConfig,
    "demonstrations": rl.DemonstrationsConfig,
    "imitation": rl.ImitationConfig,
    "agents": AgentsConfig,
    "player": PlayerConfig,
    "self_play": SelfPlayConfig,
    "lessons": rl.Lessons,
    "schedule": rl.Schedule,
    "component": rl.Component,
    "run": RunConfig,
}
RESUME_NOTES = {
    OnResume.FIXED: " Fixed on resume.",
    OnResume.FIXED_ON_OR_OFF: " A resume cannot switch it on or off.",
}
INTRODUCTION = """\
# Configuration

<!-- Written by `python -m docs.write_configuration`; edit the settings' docstrings. -->

A config has `seed_everything`, `model`, Lightning's own `trainer`, and [`run`](#run).
[Commands](commands.md) covers files and overrides.
Here is every key under `model.init_args`.

```yaml
model:
  class_path: rl_lightning.PPO
  init_args:
    env: {id: Acrobot-v1, num_envs: 8}
    total_steps: 200_000
    optimizer:
      lr: {kind: linear, start: 1.0e-3, end: 0.0}
```

In Python the same keys are the constructor's arguments. Pass a group as a dict, as in
`PPO(..., network={"hidden_sizes": [32, 32]})`, and its other keys keep the algorithm's defaults.
You can also pass an object, such as a `NetworkConfig`. That replaces the whole group, so its other
keys get the first default in the tables below, and not the one listed for your algorithm.

The shipped configs, such as `ppo.yaml`, set some keys to other values than the defaults here.
"""


def parameters_of(cls: type) -> list[inspect.Parameter]:
    return list(
        (fields_of(cls) if dataclasses.is_dataclass(cls) else arguments.parameters_of(cls)).values()
    )


def shown(value: Any) -> str:
    if value is inspect.Parameter.empty:
        return "required"
    plain = as_plain(value)
    if isinstance(plain, dict):
        plain = {key: item for key, item in plain.items() if item is not None}
    return f"`{yaml.safe_dump([plain], default_flow_style=True, sort_keys=False).strip()[1:-1]}`"


def other_defaults(group: type, key: str, usual: Any) -> Iterator[str]:
    for algorithm in ALGORITHMS:
        for parameter in parameters_of(algorithm):
            if type(parameter.default) is group and getattr(parameter.default, key) != usual:
                yield f"{algorithm.__name__}: {shown(getattr(parameter.default, key))}"


def meaning(cls: type, parameter: inspect.Parameter) -> str:
    text = " ".join(descriptions_of(cls).get(parameter.name, "").split())
    kinds = list(alternatives(parameter.annotation))
    parts = [*kinds, *(part for kind in kinds for part in typing.get_args(kind))]
    for part in kinds:
        choices = typing.get_args(part) if typing.get_origin(part) is typing.Literal else ()
        if len(choices) > 1 and not all(f"`{choice}`" in text for choice in choices):
            text += f" One of {', '.join(f'`{choice}`' for choice in choices)}."
    if rl.Schedule in parts:
        text += " May be a [schedule](#schedule)."
    for name, group in GROUPS.items():
        if group is not rl.Schedule and group in parts:
            text += f" See [{name}](#{name})."
    for mark, note in RESUME_NOTES.items():
        text += note if mark in marks(parameter.annotation) else ""
    return text.strip()


def section(title: str, cls: type) -> Iterator[str]:
    name = f" In Python, `rl_lightning.{cls.__name__}`." if cls.__name__ in rl.__all__ else ""
    yield f"## {title}\n\n{inspect.getdoc(cls).splitlines()[0]}{name}\n"
    yield "| Key | Default | Meaning |\n|---|---|---|"
    groups = []
    for parameter in parameters_of(cls):
        if meaning(cls, parameter) == f"See {(link := f'[{parameter.name}](#{parameter.name})')}.":
            groups.append(link)
            continue
        default = parameter.default
        cell = "" if dataclasses.is_dataclass(parameter.annotation) else shown(default)
        if cls is not rl.Schedule:
            cell = "; ".join([cell, *other_defaults(cls, parameter.name, default)])
        cells = f"`{parameter.name}`", cell, meaning(cls, parameter)
        yield "| " + " | ".join(each.replace("|", "\\|") for each in cells) + " |"
    yield f"\nIts groups are {', '.join(groups)}.\n" if groups else ""


def page() -> str:
    sections = {algorithm.__name__: algorithm for algorithm in ALGORITHMS} | GROUPS
    lines = (line for title, cls in sections.items() for line in section(title, cls))
    return "\n".join([INTRODUCTION, *lines])


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
