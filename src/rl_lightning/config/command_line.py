"""Config files and a command line of dotted overrides, as one plain dict."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any

import yaml

from rl_lightning.config.sections import check_config, check_section, without_network
from rl_lightning.core.atomic import write_file
from rl_lightning.core.errors import InputError
from rl_lightning.core.validation import flatten, suggestion
from rl_lightning.settings.encoding import decode_stored, encode_config
from rl_lightning.settings.merge import merge, overlaps
from rl_lightning.settings.notation import PREFIX
from rl_lightning.settings.syntax import MAX_BYTES, dump_yaml, parse_value, parse_yaml

_TEXT_OPTIONS = ("ckpt_path", "init_from", "run.name")


def packaged_configs() -> dict[str, Path]:
    """Return the configs that ship with the package, by names such as `ppo.yaml`."""
    package = Path(__file__).resolve().parents[1]
    in_wheel = package / "configs"
    in_checkout = package.parents[1] / "configs"
    folder = in_wheel if in_wheel.is_dir() else in_checkout
    paths = sorted(folder.rglob("*.yaml"), key=lambda path: (len(path.parts), path))
    return {path.relative_to(folder).as_posix(): path for path in paths}


def find_config(name: str) -> Path:
    """Return the file at `name`, or else the packaged config of that name."""
    path = Path(name).expanduser()
    try:
        if path.exists() and not path.is_dir():
            return path
    except OSError as error:
        raise InputError(f"cannot read {name:.200}: {error.strerror}") from None
    packaged = packaged_configs()
    short = path.as_posix().removeprefix("configs/")
    if found := packaged.get(short) or packaged.get(f"{short}.yaml"):
        return found
    nearby = [file.name for file in Path().glob("*.y*ml")]
    hint = suggestion(name, [*nearby, *packaged])
    raise InputError(f"{name} is neither a file nor a packaged config; {hint}")


def _decode(content: bytes, source: str) -> str:
    encoding = json.detect_encoding(content)  # YAML tells UTF-8, 16 and 32 apart as JSON does
    try:
        return content.decode(encoding)
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(f"{source}, line {line}: not Unicode text; save it as UTF-8") from None


def read_config(path: Path) -> dict[str, Any]:
    """Read the settings in one YAML file."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if len(content) > MAX_BYTES:
        raise InputError(f"{path} is larger than the limit of {MAX_BYTES:,} bytes for a config")
    config = parse_yaml(_decode(content, str(path)), str(path))
    if config is None or config == {}:
        raise InputError(f"{path} is empty; a config needs at least a model section")
    if not isinstance(config, dict):
        raise InputError(f"{path} should hold keys such as model: and trainer:")
    return config


def write_config(path: Path, config: Mapping[str, Any]) -> None:
    """Write a config as YAML that `read_config` reads back, with Python values encoded."""
    write_file(path, dump_yaml(encode_config(config)))


def _options(argv: Sequence[str]) -> Iterator[tuple[str, str]]:
    words = iter(argv)
    for word in words:
        option, has_value, value = word.partition("=")
        if option == "-c":
            option = "--config"
        if not option.startswith("--") or not all(option[2:].split(".")):
            raise InputError(f"unexpected {word!r:.200}; write --config FILE or --model.KEY VALUE")
        key = option[2:]
        check_section(key.split(".")[0], "--", ("config", "print_config", "trust_code"))
        if not has_value:
            value = next(words, "--")
            if value.startswith("--"):
                raise InputError(f"{option} needs a value")
        yield key, value


def _with_stored_values(config: dict[str, Any], path: Path) -> dict[str, Any]:
    """Fill in the large values that a run's config.yaml leaves to the checkpoint beside it."""
    last = path.with_name("last.ckpt")
    if PREFIX not in (text := repr(config)) or "stored" not in text or not last.is_file():
        return config
    from rl_lightning.checkpoints.format import read_checkpoint
    from rl_lightning.checkpoints.saved_settings import StoredValues

    return decode_stored(config, StoredValues(read_checkpoint(last)))


class LoadedConfig(dict[str, Any]):
    """A config that knows which of its algorithm's settings came from packaged files."""

    names: Sequence[str] = ()
    """Of those files."""
    packaged: Mapping[str, Any] = MappingProxyType({})
    """Their values by dotted key, where no override has replaced them."""


# It is documented as a plain dict, so it should be dumped as one.
for _dumper in (yaml.SafeDumper, yaml.Dumper):
    _dumper.add_representer(LoadedConfig, yaml.SafeDumper.represent_dict)


def algorithm_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return a config's `model.init_args` by dotted key."""
    model = config.get("model")
    settings = model.get("init_args") if isinstance(model, Mapping) else None
    return flatten(settings) if isinstance(settings, Mapping) else {}


def load_config(argv: Sequence[str]) -> dict[str, Any]:
    """Merge files and overrides from left to right. The algorithm's go under `init_args`."""
    layers: list[tuple[dict[str, Any], str | None]] = []
    names = {path: name for name, path in packaged_configs().items()}
    for key, text in _options(argv):
        if key == "config":
            path = find_config(text)
            layers.append((_with_stored_values(read_config(path), path), names.get(path.resolve())))
        else:
            value = text if key in _TEXT_OPTIONS and text else parse_value(text, f"--{key}")
            layers.append(({key: value}, None))
    parents = [layer["init_from"] for layer, _ in layers if "init_from" in layer]
    has_parent = bool(parents and parents[-1])
    config: dict[str, Any] = {}
    packaged: dict[str, Any] = {}
    for layer, name in layers:
        config = merge(config, without_network(layer) if has_parent and name else layer)
        own = algorithm_settings(merge({}, layer))
        if name:
            packaged |= own
        else:
            packaged = {key: value for key, value in packaged.items() if not overlaps(key, own)}
    seed = config.get("seed_everything")
    if isinstance(seed, str) and seed.isdecimal() and len(seed) < 99:
        config["seed_everything"] = int(seed)  # in quotes, which the other sections forgive too
    check_config(config)
    loaded = LoadedConfig(config)
    loaded.names = [name for _, name in layers if name]
    loaded.packaged = packaged
    return loaded
