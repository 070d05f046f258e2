"""The flags of the commands that take a checkpoint's policy: `evaluate`, `record` and `export`."""

import argparse
import itertools
from pathlib import Path
from typing import Any

from rl_lightning.config.command_line import load_config
from rl_lightning.core.errors import InputError
from rl_lightning.settings.encoding import decode
from rl_lightning.settings.merge import ENV_KEYS, as_env_keys
from rl_lightning.settings.syntax import parse_value


def add_checkpoint(parser: argparse.ArgumentParser) -> None:
    """Add the checkpoint, with or without its flag. It is `checkpoint`, or else `ckpt_path`."""
    add = parser.add_mutually_exclusive_group(required=True).add_argument
    add("checkpoint", nargs="?", type=Path, metavar="CHECKPOINT")
    add("--ckpt_path", type=Path, metavar="CHECKPOINT", help="the same: a last.ckpt or best.ckpt")


def add_playing_flags(parser: argparse.ArgumentParser) -> None:
    """Add the flags for playing episodes. A command adds its player, `--episodes` and `--env`."""
    add = parser.add_argument
    add("--sample", action="store_true", help="sample actions instead of taking the greedy one")
    add("--seed", type=int, default=0, metavar="N", help="of the first episode (default: 0)")
    add("--env_kwargs", metavar="'{KEY: VALUE}'", help="change arguments of the environment")
    add(
        "--config", metavar="FILE", help="take the env from this file; --model.env.KEY sets one key"
    )
    add("--max_episode_steps", metavar="N", help="cut episodes here")
    add("--trust_code", action="store_true", help="import any code that the checkpoint names")


def parse_with_env_keys(parser: argparse.ArgumentParser, argv: list[str]) -> argparse.Namespace:
    """Parse the options, with `--config`, `--model.env.KEY` and `--env` as `env_settings`."""
    words = iter(argv)
    of_env = []
    rest = []
    for word in words:
        if word.startswith(("--model.env", "--model.controller")):
            of_env += [word] if "=" in word else [word, *itertools.islice(words, 1)]
        else:
            rest.append(word)
    options = parser.parse_args(rest)
    config = load_config(["--config", options.config, *of_env] if options.config else of_env)
    arguments = config.get("model", {}).get("init_args", {})
    settings, controller = (decode(arguments.get(key), {}) for key in ("env", "controller"))
    settings = as_env_keys(settings) or {}
    # Those of training would change what is scored.
    settings = {k: x for k, x in settings.items() if k not in ("training_wrappers", "randomize")}
    if options.env:
        settings |= dict.fromkeys(ENV_KEYS) | {"id": options.env}
    if controller:
        settings["controller"] = controller
    options.env_settings = settings
    return options


def given_settings(options: argparse.Namespace) -> dict[str, Any]:
    """Return the evaluation settings on the command line, read as a config's would be."""
    given = {
        name: decode(parse_value(text, f"--{name}"), {})
        for name in ("episodes", "max_episode_steps", "env_kwargs")
        if (text := getattr(options, name)) is not None
    }
    if not isinstance(env_kwargs := given.get("env_kwargs"), dict | None):
        raise InputError(f"--env_kwargs: should be a mapping, not {env_kwargs!r:.60}")
    return given
