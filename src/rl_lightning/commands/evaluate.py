"""The `evaluate` command: score a checkpoint, watch it or record it."""

import argparse
import contextlib
import json
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from tqdm import tqdm

from rl_lightning.commands.playing import add_playing_flags, given_settings
from rl_lightning.core.errors import InputError
from rl_lightning.core.startup import importing
from rl_lightning.core.validation import SettingError

if TYPE_CHECKING:
    from rl_lightning.evaluation.standalone import Evaluation

_DISPLAY_VARIABLES = ("DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="rl-lightning evaluate",
        usage="%(prog)s --ckpt_path PATH [options]",
        description="Score a checkpoint's policy, by default on the environment it was trained on.",
    )
    add_playing_flags(parser)
    add = parser.add_argument
    add("--env", metavar="ID", help="another environment, under the checkpoint's wrappers")
    add("--episodes", metavar="N", help="by default as many as in evaluations during training")
    add(
        "--opponent",
        action="append",
        metavar="PLAYER",
        help="in a game: a .ckpt file, random, or a function's dotted path; may be repeated",
    )
    add("--json", action="store_true", help="print the result as one JSON object")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--render", action="store_true", help="show the episodes in a window")
    add("--video", type=Path, metavar="FILE", help="record them as .mp4, .webm or .gif")
    return parser


def _play(options: argparse.Namespace) -> tuple["Evaluation", int]:
    """The result, and the cap on an episode's length."""
    given = given_settings(options)
    with importing("torch"):
        from rl_lightning.evaluation.evaluator import score_policy
        from rl_lightning.evaluation.standalone import against, prepare, summarize, with_changes

    env_kwargs = given.pop("env_kwargs", None)
    policy, env, config = prepare(
        options.ckpt_path, options.env, env_kwargs, trust_code=options.trust_code
    )
    try:
        config = with_changes(config, **given, deterministic=not options.sample)
    except SettingError as error:
        raise InputError(f"--{error}") from None
    env = against(env, options.opponent, sample=options.sample, trust_code=options.trust_code)
    if options.video:
        from rl_lightning.evaluation.clips import record_video

        score = record_video(policy, env, config, options.video, seed=options.seed)
    else:
        with tqdm(total=config.episodes, unit="episode", leave=False, disable=None, delay=1) as bar:
            mode = "human" if options.render else None
            score = score_policy(
                policy, env, config, seed=options.seed, render_mode=mode, on_episode=bar.update
            )
    return summarize(score, env, config, options.seed), score.cap


def _describe(result: "Evaluation") -> str:
    lines = [
        f"{result.env}, {'greedy' if result.deterministic else 'sampled'} actions",
        f"  Episodes: {result.episodes}",
        f"  Return:   {result.mean_return:.5g} (std {result.std_return:.3g}, "
        f"from {result.min_return:.5g} to {result.max_return:.5g})",
        f"  Length:   {result.mean_length:,.1f} steps",
    ]
    if result.success_rate is not None:
        lines.append(f"  Success:  {result.success_rate:.0%}")
    reported = sorted(result.metrics.keys() - vars(result).keys())
    return "\n".join(lines + [f"  {name + ':':9} {result.metrics[name]:.5g}" for name in reported])


def main(argv: list[str]) -> int:
    options = _parser().parse_args(argv)
    if options.seed < 0:
        raise InputError(f"--seed should not be negative, not {options.seed}")
    has_display = sys.platform != "linux" or any(map(os.environ.get, _DISPLAY_VARIABLES))
    if options.render and not has_display:
        raise InputError("--render needs a display; record with --video FILE.mp4 instead")
    with contextlib.redirect_stdout(sys.stderr):  # an environment may print
        result, cap = _play(options)
    if result.capped_episodes:
        print(
            f"warning: {result.capped_episodes} of {result.episodes} episodes were cut at "
            f"{cap:,} steps; --max_episode_steps moves that cap",
            file=sys.stderr,
        )
    text = _describe(result) + (f"\n  Video:    {options.video}" if options.video else "")
    print(json.dumps(vars(result)) if options.json else text)
    return 0
