"""A command line of `--config` files and dotted overrides, as one plain dict."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any

from rl_lightning.config.files import find_config, packaged_configs, read_config
from rl_lightning.config.fine_tuning import frozen_parts, without_network
from rl_lightning.config.merge import merge
from rl_lightning.config.run import RunConfig
from rl_lightning.config.syntax import parse_value
from rl_lightning.core.errors import InputError
from rl_lightning.core.literals import PREFIX
from rl_lightning.core.settings import SettingError, suggestion

SECTIONS = ("seed_everything", "model", "trainer", "run", "ckpt_path", "init_from", "freeze")
_TEXT_OPTIONS = ("ckpt_path", "init_from", "run.name")


def _options(argv: Sequence[str]) -> Iterator[tuple[str, str]]:
    words = iter(argv)
    for word in words:
        option, has_value, value = word.partition("=")
        if option == "-c":
            option = "--config"
        if not option.startswith("--") or not all(option[2:].split(".")):
            raise InputError(f"unexpected {word!r:.200}; write --config FILE or --model.KEY VALUE")
        key = option[2:]
        _check_section(key.split(".")[0], "--", ("config", "print_config", "trust_code"))
        if not has_value:
            value = next(words, "--")
            if value.startswith("--"):
                raise InputError(f"{option} needs a value")
        yield key, value


def _check_section(name: str, prefix: str, others: Sequence[str] = ()) -> None:
    if name not in (*SECTIONS, *others):
        known = [*SECTIONS, *others, "model.env.id", "model.total_steps", "model.gamma"]
        hint = suggestion(name, known)
        if name == "seed":
            hint = "did you mean seed_everything?"
        raise InputError(f"{prefix}{name}: unknown setting; {hint}")


def check_config(config: Mapping[str, Any]) -> None:
    """Refuse what can be seen to be wrong without importing the algorithm or the Trainer."""
    for name in config:
        _check_section(name, "")
    for name in ("model", "trainer", "run"):
        if not isinstance(config.get(name, {}), Mapping):
            raise SettingError(name, f"should be a mapping of settings, not {config[name]!r:.200}")
    seed = config.get("seed_everything")
    if seed is not None and not (isinstance(seed, int) and 0 <= seed < 2**32):
        problem = f"should be a whole number from 0 to {2**32 - 1}, or true, not {seed!r:.200}"
        raise SettingError("seed_everything", problem)
    for key, kind in (("ckpt_path", "a path or last"), ("init_from", "a checkpoint's path")):
        if not isinstance(config.get(key), str | PurePath | None):
            raise SettingError(key, f"should be {kind}, not {config[key]!r:.200}")
    frozen_parts(config)
    RunConfig.of(config)


def _with_stored_values(config: dict[str, Any], path: Path) -> dict[str, Any]:
    """A run's config.yaml leaves its large values to the checkpoint beside it."""
    last = path.with_name("last.ckpt")
    if PREFIX not in (text := repr(config)) or "stored" not in text or not last.is_file():
        return config
    from rl_lightning.checkpoints.format import read_checkpoint
    from rl_lightning.checkpoints.saved_arguments import StoredValues
    from rl_lightning.core.literals.decoding import decode_stored

    return decode_stored(config, StoredValues(read_checkpoint(last)))


def load_config(argv: Sequence[str]) -> dict[str, Any]:
    """Merge files and overrides from left to right. The algorithm's go under `init_args`."""
    layers: list[tuple[dict[str, Any], bool]] = []
    for key, text in _options(argv):
        if key == "config":
            path = find_config(text)
            is_packaged = path.resolve() in packaged_configs().values()
            layers.append((_with_stored_values(read_config(path), path), is_packaged))
        else:
            value = text if key in _TEXT_OPTIONS and text else parse_value(text, f"--{key}")
            layers.append(({key: value}, False))
    parents = [layer["init_from"] for layer, _ in layers if "init_from" in layer]
    has_parent = bool(parents and parents[-1])
    config: dict[str, Any] = {}
    for layer, is_packaged in layers:
        config = merge(config, without_network(layer) if has_parent and is_packaged else layer)
    if (
        isinstance(seed := config.get("seed_everything"), str)
        and seed.isdecimal()
        and len(seed) < 99
    ):
        config["seed_everything"] = int(seed)  # in quotes, which the other sections forgive too
    check_config(config)
    return config
