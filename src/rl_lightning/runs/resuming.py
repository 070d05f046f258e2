"""What a resume starts from: its checkpoint, the run that `last` means, and the saved config."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

from rl_lightning.checkpoints.format import SECTION, read_checkpoint
from rl_lightning.checkpoints.overlay import SettingsFile, overlay
from rl_lightning.checkpoints.saved_settings import GIVEN, saved_init_args
from rl_lightning.config.assembly import algorithm_class
from rl_lightning.config.command_line import LoadedConfig, algorithm_settings, read_config
from rl_lightning.core.errors import InputError
from rl_lightning.core.validation import as_plain, flatten
from rl_lightning.engine.algorithm import Algorithm
from rl_lightning.runs.folder import CONFIG, LAST, METRICS, ROOT, last_checkpoints, run_folder_of
from rl_lightning.settings.arguments import arguments_of, parameters_of
from rl_lightning.settings.encoding import concealed
from rl_lightning.settings.history import complete, is_inherited
from rl_lightning.settings.merge import dotted_keys, merge

RUN_KEY = "run"
"""Where `fit` keeps a run's id, folder, config and latest score in a checkpoint."""
EVALUATION_KEY = "evaluation"
"""Where it keeps all metrics of the latest evaluation."""
# Settings that make a run longer or shorter, or look different, but not another run.
INCIDENTAL = (
    "model.init_args.total_steps",
    "model.init_args.runtime.compile",
    "model.init_args.env.kwargs.device",
    "trainer.max_epochs",
    "trainer.max_steps",
    "trainer.max_time",
    "trainer.enable_progress_bar",
    "run.",
)


_PACKAGED, _MODEL = "config:", "model.init_args."


@dataclasses.dataclass(frozen=True)
class Origin:
    """What a checkpoint says about the run that saved it."""

    path: Path
    env_steps: int
    run_id: str | None
    folder: str | None
    score: float | None
    evaluation: dict[str, float] = dataclasses.field(default_factory=dict)
    other_ids: tuple[str, ...] = ()
    """Of the same run in other stores, the latest first."""

    @property
    def ids(self) -> list[str]:
        """The run's ids in every store that it was logged to, the latest first."""
        return [each for each in (self.run_id, *self.other_ids) if each]

    @classmethod
    def of(cls, path: Path, checkpoint: Mapping[str, Any]) -> Self:
        """Take it from a checkpoint that has been read."""
        run = checkpoint.get(RUN_KEY, {})  # a plain Trainer's checkpoint has none
        steps = checkpoint[SECTION]["env_steps"]
        score = run.get("score")
        evaluation = checkpoint.get(EVALUATION_KEY, {})
        others = tuple(run.get("other_ids", ()))
        return cls(path, steps, run.get("id"), run.get("folder"), score, evaluation, others)

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read it from a file."""
        return cls.of(path, read_checkpoint(path, verify=False))

    def newest_in(self, folder: Path) -> "Origin | None":
        """Return the last.ckpt in `folder`, if it is of the run that saved this checkpoint."""
        if (folder / LAST).resolve() == self.path.resolve():
            return self
        try:
            newest = Origin.read(folder / LAST)
        except InputError:  # its damage may be the very reason for resuming from another file
            return None
        return newest if set(newest.ids) & set(self.ids) else None

    def newest_of_its_run(self) -> "Origin | None":
        """Return its run's last.ckpt: beside it in a run's folder, or else where it was saved."""
        if run_folder_of(self.path) or self.path.with_name(METRICS).is_file():
            return self.newest_in(self.path.parent)
        home = Path(self.folder or ROOT)
        return self.newest_in(home) if run_folder_of(home / LAST) else None

    def is_also_in(self, other: str | None, folder: Path) -> bool:
        """Return whether `other` is a second folder of this run, so that `folder` is a copy."""
        is_second = other is not None and Path(other).resolve() != folder.resolve()
        return is_second and self.newest_in(Path(str(other))) is not None


def chosen_keys(config: Mapping[str, Any]) -> set[str]:
    """Return the keys that the user chose, which leaves out those of a packaged config."""
    loaded = config if isinstance(config, LoadedConfig) else LoadedConfig()
    merged = merge({}, config)
    values, model = algorithm_settings(merged), merged.get("model", {})
    sections = (model.get(name) for name in ("init_args", "dict_kwargs"))
    keys = [key for each in sections if isinstance(each, Mapping) for key in dotted_keys(each)]
    own = {
        key for key in keys if key not in loaded.packaged or loaded.packaged[key] != values.get(key)
    }
    return own | {_PACKAGED + name for name in loaded.names}


def is_same_source(given: set[str], checkpoint: Mapping[str, Any]) -> bool:
    """Return whether a run began under the same packaged configs, as far as it says."""
    then = checkpoint[SECTION].get(GIVEN, given)
    return not any(each.startswith(_PACKAGED) for each in given.symmetric_difference(then))


def _configs_of(last: Path) -> Iterator[dict[str, Any]]:
    """Yield a run's config from config.yaml and from the checkpoint, as either may be spoilt."""
    with contextlib.suppress(InputError):
        yield read_config(last.with_name(CONFIG))
    with contextlib.suppress(InputError):
        yield read_checkpoint(last, verify=False).get(RUN_KEY, {}).get("config", {})


def latest_where(holds: Callable[[dict[str, Any]], bool]) -> Path | None:
    """Return the newest last.ckpt of a run whose config passes a test."""
    for path in last_checkpoints():
        for config in _configs_of(path):
            with contextlib.suppress(AttributeError, TypeError):  # someone has edited it
                if holds(config):
                    return path
    return None


def latest_named(name: str | None) -> Path | None:
    """Return the newest last.ckpt of a run with this name, or of any run without a name."""
    if name is None:
        return next(iter(last_checkpoints()), None)
    return latest_where(lambda config: config.get("run", {}).get("name") == name)


def latest_like(config: Mapping[str, Any], algorithm: Algorithm, *, any_seed: bool) -> Path | None:
    """Return the newest last.ckpt of a run with this config's name, or else its settings."""
    if name := config["run"]["name"]:
        return latest_named(name)
    arguments = arguments_of(algorithm)
    taken = {key: each for key, each in arguments.parameters.items() if key in arguments.init_args}
    ignored = (*INCIDENTAL, "seed_everything") if any_seed else INCIDENTAL

    def identity(config: Mapping[str, Any], init_args: Mapping[str, Any]) -> dict[str, Any]:
        model = config["model"] | {"init_args": complete(taken, init_args)}
        flat = flatten(concealed({**config, "model": model})).items()
        return {key: value for key, value in flat if not key.startswith(ignored)}

    # The first release saved a tuple or an array as a list.
    ours = [identity(config, each) for each in (algorithm.init_args, as_plain(arguments.init_args))]

    def differences(theirs: dict[str, Any]) -> dict[str, Any] | None:
        """Return their values that differ from ours, or None for a run that cannot be meant."""
        init_args = theirs.get("model", {}).get("init_args")
        if init_args is None or theirs.get("run", {}).get("name"):
            return None
        return min((_differing(identity(theirs, init_args), each) for each in ours), key=len)

    exact = latest_where(lambda theirs: differences(theirs) == {})
    return exact or _begun_under_other_defaults(differences, arguments.given)


def _differing(theirs: Mapping[str, Any], ours: Mapping[str, Any]) -> dict[str, Any]:
    def text(value: object) -> str:  # since NaN is unequal to itself, and YAML reads 1e6 as an int
        return repr(float(value) if type(value) is int and abs(value) < 2**53 else value)

    return {x: theirs.get(x) for x in {*theirs, *ours} if text(theirs.get(x)) != text(ours.get(x))}


def _begun_under_other_defaults(
    differences: Callable[[dict[str, Any]], dict[str, Any] | None], given: set[str]
) -> Path | None:
    """Return the run that differs only in settings which the user chose neither then nor now."""
    found: dict[str, Path] = {}
    for path in last_checkpoints():
        with contextlib.suppress(InputError, AttributeError, TypeError):
            checkpoint = read_checkpoint(path, verify=False)
            differing = differences(saved_config(checkpoint))
            chosen = given | set(checkpoint[SECTION].get(GIVEN, ()))
            if (
                differing
                and is_same_source(given, checkpoint)
                and all(
                    key.startswith(_MODEL) and is_inherited(key.removeprefix(_MODEL), value, chosen)
                    for key, value in differing.items()
                )
            ):
                found.setdefault(repr(sorted(differing.items())), path)
    if len(found) > 1:
        paths = ", ".join(map(str, found.values()))
        raise InputError(f"--ckpt_path last could mean any of {paths}; give one of them instead")
    return next(iter(found.values()), None)


def saved_config(checkpoint: Mapping[str, Any], cls: type = object) -> dict[str, Any]:
    """Return a checkpoint's config. Given its class, that has the settings added since, too."""
    model = {
        "class_path": checkpoint[SECTION]["algorithm"],
        "init_args": saved_init_args(checkpoint, parameters_of(cls)),
    }
    return {**checkpoint.get(RUN_KEY, {}).get("config", {}), "model": model}


def over_saved_config(
    config: Mapping[str, Any], file: SettingsFile, without: tuple[str, ...] = ()
) -> dict[str, Any]:
    """Lay `config` over a checkpoint's own, less the dotted keys in `without`."""
    named = overlay({"class_path": file.checkpoint[SECTION]["algorithm"]}, {}, file)  # if trusted
    saved = merge(saved_config(file.checkpoint, algorithm_class(named["class_path"])), {})
    for key in without:
        section, _, name = key.rpartition(".")
        (saved.get(section, {}) if section else saved).pop(name, None)
    return overlay(saved, config, file)
