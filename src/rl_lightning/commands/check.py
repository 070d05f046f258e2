"""The `check` command: diagnose an environment before training on it."""

import argparse
import json
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rl_lightning.config.command_line import load_config, write_config
from rl_lightning.config.sections import AUTO, is_auto
from rl_lightning.core.errors import InputError
from rl_lightning.core.startup import importing
from rl_lightning.core.validation import SettingError, flatten
from rl_lightning.envs.config import EnvConfig, beside_controller
from rl_lightning.settings.encoding import decode, encode_config
from rl_lightning.settings.merge import merge, names_an_env

with importing("lightning"):
    from rl_lightning.auto.planning import described_task
    from rl_lightning.diagnosis.findings import ALGORITHMS, USUAL_SECONDS, USUAL_STEPS, diagnose
    from rl_lightning.diagnosis.report import describe, starting_config
    from rl_lightning.runs.training import resolve

_DESCRIPTION = """\
Run Gymnasium's checker and a short random run on an environment, and report what training would
meet. Name it by id, or with --config and --model.env.* as in fit. The exit code is 1 if there is
a problem that would stop training."""

_EXAMPLES = """\
examples:
  rl-lightning check CartPole-v1
  rl-lightning check my_module:MyEnv-v0 --model.env.kwargs '{size: 5}' --output my_env.yaml
  rl-lightning check --config my_env.yaml"""


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="rl-lightning check",
        usage="%(prog)s ENV_ID [--model.env.KEY VALUE ...] [options]",
        description=_DESCRIPTION,
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add(
        "--steps",
        type=int,
        metavar="N",
        help=f"random steps (default: {USUAL_STEPS}, or as many as fit in {USUAL_SECONDS} s)",
    )
    add("--seed", type=int, default=0, metavar="N", help="of the random run (default: 0)")
    add("--output", type=Path, metavar="FILE.yaml", help="write a starting config for fit")
    add(
        "--algorithm",
        type=str.upper,
        choices=[*ALGORITHMS, AUTO.upper()],
        default="PPO",
        help="of that config (default: PPO); AUTO leaves the choice to fit",
    )
    return parser


def _given(words: list[str]) -> dict[str, Any]:
    if not words or words[0].startswith("-"):
        return load_config(words)
    return merge(load_config(words[1:]), {"model.env.id": words[0]})


def _env(config: Mapping[str, Any]) -> EnvConfig:
    arguments = config.get("model", {}).get("init_args", {})
    settings = arguments.get("env")
    if not isinstance(settings, dict) or not names_an_env(settings):
        raise InputError("name an environment, as in: rl-lightning check CartPole-v1")
    try:
        env = EnvConfig(**decode(settings, {}))
    except SettingError as error:
        raise SettingError(f"model.env.{error.key}", error.problem) from None
    return beside_controller(env, decode(arguments.get("controller"), {}))


def _auto_command(config: Mapping[str, Any]) -> str:
    """Return a command that runs `auto.yaml` on this config's task."""
    arguments = encode_config(decode(config, {}))["model"]["init_args"]
    words = []
    settings = {f"env.{key}": value for key, value in arguments["env"].items()}
    settings |= {
        key: arguments[key]
        for key in ("total_steps", "streams", "limits", "controller")
        if key in arguments
    }
    network = arguments.get("network", {})
    settings |= {
        f"network.{key}": network[key]
        for key in ("observation_keys", "choose_from")
        if network.get(key)
    }
    for key, value in settings.items():
        words += [f"--model.{key}", value if isinstance(value, str) else json.dumps(value)]
    return shlex.join(["rl-lightning", "fit", "--config", "auto.yaml", *words])


def main(argv: list[str]) -> int:
    """Run `check`, and return its exit code."""
    options, words = _parser().parse_known_args(argv)
    if (options.steps is not None and options.steps < 1) or options.seed < 0:
        raise InputError("--steps should be at least 1, and --seed at least 0")
    if options.output and options.output.exists():
        raise InputError(f"{options.output} exists; remove it, or choose another --output")
    given = _given(words)
    env = _env(given)
    chosen = flatten(given).get("model.init_args.network.choose_from")
    diagnosis = diagnose(env, steps=options.steps, seed=options.seed, choose_from=chosen)
    print(describe(diagnosis), flush=True)
    if diagnosis.problems:
        return 1
    if options.output:
        config = starting_config(diagnosis, options.algorithm, given)
        if is_auto(config):  # what is written has to train
            described_task(config).close()
        else:
            resolve(config)
        write_config(options.output, decode(config, {}))
        print(f"\nTrain with: rl-lightning fit --config {shlex.quote(str(options.output))}")
        if not is_auto(config):
            print(
                f"Or with nothing to tune: {_auto_command(starting_config(diagnosis, AUTO, given))}"
            )
    return 0
