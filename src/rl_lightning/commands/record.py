"""The `record` command: play a checkpoint's policy into a dataset."""

import argparse
import contextlib
import shlex
import sys

from tqdm import tqdm

from rl_lightning.commands.playing import (
    add_checkpoint,
    add_playing_flags,
    given_settings,
    parse_with_env_keys,
)
from rl_lightning.core.errors import InputError
from rl_lightning.core.output import format_return
from rl_lightning.core.startup import importing
from rl_lightning.core.validation import SettingError

_OUTPUT_HELP = (
    "an .npz file, a Minari id such as cartpole/expert-v0, or a folder for a Minari dataset "
    "(default: a new id, named after the environment)"
)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="rl-lightning record",
        usage="%(prog)s CHECKPOINT --episodes N [options]",
        description="Play a checkpoint's policy into a dataset, for use as model.data.source.",
    )
    add_playing_flags(parser)
    add = parser.add_argument
    add_checkpoint(parser)
    add("--episodes", required=True, metavar="N", help="how many to play")
    add("--output", metavar="WHERE", help=_OUTPUT_HELP)
    add("--epsilon", type=float, default=0.0, metavar="P", help="the chance of a random action")
    add("--env", metavar="ID", help="play another environment with the same spaces")
    return parser


def main(argv: list[str]) -> int:
    """Run `record`, and return its exit code."""
    options = parse_with_env_keys(_parser(), argv)
    options.ckpt_path = options.checkpoint or options.ckpt_path
    given = given_settings(options)
    with importing("torch"):
        from rl_lightning.evaluation.recording import record
        from rl_lightning.evaluation.standalone import EnvChanges

    total = given["episodes"] if type(given["episodes"]) is int else None
    bar = tqdm(total=total, unit="episode", leave=False, disable=None, delay=1)
    with bar, contextlib.redirect_stdout(sys.stderr):  # an environment may print
        try:
            recording = record(
                options.ckpt_path,
                EnvChanges(options.env_settings),
                output=options.output,
                seed=options.seed,
                deterministic=not options.sample,
                epsilon=options.epsilon,
                trust_code=options.trust_code,
                on_episode=bar.update,
                **given,
            )
        except SettingError as error:
            raise InputError(f"--{error}" if error.key in vars(options) else str(error)) from None
    print(
        f"Recorded {recording.source}\n"
        f"  Episodes: {recording.episodes:,}, with {recording.steps:,} steps in all\n"
        f"  Return:   {format_return(recording.mean_return)}\n"
        f"  Clone it: rl-lightning fit --config bc.yaml "
        f"--model.data.source {shlex.quote(recording.source)}"
    )
    return 0
