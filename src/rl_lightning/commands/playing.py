"""The flags of the commands that play a checkpoint's policy: `evaluate` and `record`."""

import argparse
from typing import Any

from rl_lightning.core.errors import InputError
from rl_lightning.settings.encoding import decode
from rl_lightning.settings.syntax import parse_value


def add_playing_flags(parser: argparse.ArgumentParser) -> None:
    """Each command adds its own player, `--episodes` and `--env`."""
    add = parser.add_argument
    add("--sample", action="store_true", help="sample actions instead of taking the greedy one")
    add("--seed", type=int, default=0, metavar="N", help="of the first episode (default: 0)")
    add("--env_kwargs", metavar="'{KEY: VALUE}'", help="change arguments of the environment")
    add("--max_episode_steps", metavar="N", help="cut episodes here")
    add("--trust_code", action="store_true", help="import any code that the checkpoint names")


def given_settings(options: argparse.Namespace) -> dict[str, Any]:
    """Those that the command line names, read as a config file's would be."""
    given = {
        name: decode(parse_value(text, f"--{name}"), {})
        for name in ("episodes", "max_episode_steps", "env_kwargs")
        if (text := getattr(options, name)) is not None
    }
    if not isinstance(env_kwargs := given.get("env_kwargs"), dict | None):
        raise InputError(f"--env_kwargs: should be a mapping, not {env_kwargs!r:.60}")
    return given
