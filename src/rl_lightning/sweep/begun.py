"""What a sweep or `auto.yaml` began with, as its runs stored it, where defaults have changed."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from rl_lightning.config.assembly import algorithm_class
from rl_lightning.config.command_line import packaged_configs, read_config
from rl_lightning.core.errors import InputError
from rl_lightning.core.validation import as_plain, flatten
from rl_lightning.runs.folder import CONFIG
from rl_lightning.runs.plan import make_plan
from rl_lightning.settings.arguments import parameters_of
from rl_lightning.settings.history import complete
from rl_lightning.settings.merge import KWARGS, merge
from rl_lightning.settings.syntax import parse_yaml
from rl_lightning.sweep.executor import Ask
from rl_lightning.sweep.runner import StoredRun

_MODEL = "model.init_args."
_OF_THE_TASK = (
    *(
        _MODEL + key
        for key in ("total_steps", "env.id", "env.factory", "env.fmu", "env.kwargs", "data.source")
    ),
    "model.class_path",
    "init_from",
    "freeze",
    "trainer.max_",
)
_OF_ONE_RUN = ("seed_everything", "run")


class Kept(NamedTuple):
    """The settings that a sweep keeps from its beginning."""

    stored: dict[str, Any]
    """By dotted key, the stored values of the settings that the config would now give others."""
    is_same_command: bool
    """Whether a default or a packaged config accounts for every difference."""


def _differences(now: object, then: object, key: str = "") -> Iterator[tuple[str, Any]]:
    if type(now) is type(then) is dict and not key.endswith(KWARGS):
        for name in sorted((now.keys() | then.keys()) - {*_OF_ONE_RUN}):
            yield from _differences(now.get(name), then.get(name), f"{key}.{name}".lstrip("."))
    elif now != then:
        yield key, then


def _is_within(key: str, group: str) -> bool:
    return f"{key}.".replace(_MODEL, "model.").startswith(f"{group}.".replace(_MODEL, "model."))


def _chosen(config: Mapping[str, Any]) -> list[str]:
    """Return the keys whose values are from no packaged config."""
    packaged = [flatten(merge({}, read_config(path))) for path in packaged_configs().values()]
    given = flatten(as_plain(config)).items()
    return [key for key, x in given if not any(key in one and one[key] == x for one in packaged)]


def kept_settings(
    task: tuple[Mapping[str, Any], Sequence[StoredRun], Sequence[str]], ask: Ask | None = None
) -> Kept | None:
    """Compare a config with the runs that it began, but for its swept keys. None without files."""
    config, runs, swept = task
    plan = make_plan(config)
    plan.algorithm.close()
    now = parse_yaml(plan.yaml, CONFIG)
    for checkpoint in filter(None, (run.checkpoint() for run in runs)):
        with contextlib.suppress(InputError, KeyError):
            then = read_config(checkpoint.with_name(CONFIG))
            model = then["model"]
            cls = algorithm_class(now["model"]["class_path"])
            if model["class_path"] != now["model"]["class_path"]:
                continue
            model["init_args"] = complete(parameters_of(cls), model["init_args"])
            differing = {
                key: value
                for key, value in _differences(now, then)
                if not any(_is_within(key, each) for each in swept)
            }
            kept = {key: x for key, x in differing.items() if not key.startswith(_OF_THE_TASK)}
            chosen = [x for x in _chosen(config) if not any(_is_within(x, each) for each in swept)]
            is_chosen = any(_is_within(each, key) for each in chosen for key in kept)
            return Kept(kept, kept == differing and not is_chosen)
    return None
