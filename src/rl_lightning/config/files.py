"""Finding and reading config files."""

import json
from pathlib import Path
from typing import Any

from rl_lightning.config.limits import MAX_BYTES
from rl_lightning.config.syntax import dump_yaml, parse_yaml
from rl_lightning.core.errors import InputError
from rl_lightning.core.settings import suggestion

__all__ = ["dump_yaml", "find_config", "packaged_configs", "read_config"]


def packaged_configs() -> dict[str, Path]:
    """The configs that ship with the package, by names such as `ppo.yaml`."""
    package = Path(__file__).resolve().parents[1]
    in_wheel, in_checkout = package / "configs", package.parents[1] / "configs"
    folder = in_wheel if in_wheel.is_dir() else in_checkout
    paths = sorted(folder.rglob("*.yaml"), key=lambda path: (len(path.parts), path))
    return {path.relative_to(folder).as_posix(): path for path in paths}


def find_config(name: str) -> Path:
    """The file at `name`, or else the packaged config of that name."""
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
    """The settings in one YAML file."""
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
