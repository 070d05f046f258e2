"""The `evaluate` command: score a checkpoint, watch it or record it."""

import argparse
import contextlib
import json
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

from rl_lightning.config.syntax import parse_value
from rl_lightning.config.trust import check_trusted
from rl_lightning.core.errors import InputError
from rl_lightning.core.saved_settings import saved_group
from rl_lightning.core.settings import SettingError
from rl_lightning.core.startup import importing

if TYPE_CHECKING:
    from rl_lightning.envs.config import EnvConfig
    from rl_lightning.evaluation.config import EvaluationConfig
    from rl_lightning.evaluation.evaluator import Score

_DISPLAY_VARIABLES = ("DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="rl-lightning evaluate",
        usage="%(prog)s --ckpt_path PATH [options]",
        description="Score a checkpoint's policy on the environment that it was trained on.",
    )
    add = parser.add_argument
    add("--ckpt_path", type=Path, required=True, metavar="PATH", help="a last.ckpt or best.ckpt")
    add("--episodes", metavar="N", help="by default as many as in evaluations during training")
    add("--sample", action="store_true", help="sample actions instead of taking the greedy one")
    add("--seed", type=int, default=0, metavar="N", help="of the first episode (default: 0)")
    add("--env_kwargs", metavar="'{KEY: VALUE}'", help="change arguments of the environment")
    add("--max_episode_steps", metavar="N", help="cut episodes here")
    add("--json", action="store_true", help="print the result as one JSON object")
    add("--trust_code", action="store_true", help="import any code that the checkpoint names")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--render", action="store_true", help="show the episodes in a window")
    add("--video", type=Path, metavar="FILE", help="record them as .mp4, .webm or .gif")
    return parser


def _configs(
    saved: Mapping[str, Any], options: argparse.Namespace
) -> tuple["EnvConfig", "EvaluationConfig"]:
    from rl_lightning.envs.config import EnvConfig
    from rl_lightning.evaluation.config import EvaluationConfig

    if not options.trust_code:
        check_trusted(saved["env"], options.ckpt_path)
    given = {
        name: parse_value(text, f"--{name}")
        for name in ("episodes", "max_episode_steps", "env_kwargs")
        if (text := getattr(options, name)) is not None
    }
    if isinstance(given.get("env_kwargs"), dict):
        given["env_kwargs"] = saved["evaluation"]["env_kwargs"] | given["env_kwargs"]
    try:
        config = EvaluationConfig(
            **saved["evaluation"] | given | {"deterministic": not options.sample}
        )
    except SettingError as error:
        raise InputError(f"--{error}") from None
    return saved_group(EnvConfig, saved["env"]), config


def _play(options: argparse.Namespace) -> tuple[str, "Score"]:
    with importing("torch"):
        from rl_lightning.checkpoints.format import read_checkpoint
        from rl_lightning.checkpoints.loading import load_policy
        from rl_lightning.evaluation.evaluator import evaluate

    policy = load_policy(options.ckpt_path, trust_code=options.trust_code)
    env, config = _configs(read_checkpoint(options.ckpt_path)["hyper_parameters"], options)
    if options.video:
        from rl_lightning.evaluation.recording import record

        return env.name, record(policy, env, config, options.video, seed=options.seed)
    with tqdm(total=config.episodes, unit="episode", leave=False, disable=None, delay=1) as bar:

        def count_episode(total: float, length: int) -> None:
            bar.update()

        mode = "human" if options.render else None
        score = evaluate(
            policy, env, config, seed=options.seed, render_mode=mode, on_episode=count_episode
        )
    return env.name, score


def main(argv: list[str]) -> int:
    options = _parser().parse_args(argv)
    if options.seed < 0:
        raise InputError(f"--seed should not be negative, not {options.seed}")
    has_display = sys.platform != "linux" or any(map(os.environ.get, _DISPLAY_VARIABLES))
    if options.render and not has_display:
        raise InputError("--render needs a display; record with --video FILE.mp4 instead")
    with contextlib.redirect_stdout(sys.stderr):  # an environment may print
        name, score = _play(options)
    result = {
        "mean_return": score.mean_return,
        "std_return": score.std_return,
        "episodes": len(score.returns),
        "min_return": float(score.returns.min()),
        "max_return": float(score.returns.max()),
        "mean_length": float(score.lengths.mean()),
        "capped_episodes": score.capped,
        "deterministic": not options.sample,
        "seed": options.seed,
        "env": name,
    }
    if score.capped:
        print(
            f"warning: {score.capped} of {len(score.returns)} episodes were cut at "
            f"{score.cap:,} steps; --max_episode_steps moves that cap",
            file=sys.stderr,
        )
    text = (
        "{env}, {actions} actions\n  Episodes: {episodes}\n"
        "  Return:   {mean_return:.5g} (std {std_return:.3g}, from {min_return:.5g} to "
        "{max_return:.5g})\n  Length:   {mean_length:,.1f} steps"
    ).format(**result, actions="sampled" if options.sample else "greedy")
    text += f"\n  Video:    {options.video}" if options.video else ""
    print(json.dumps(result) if options.json else text)
    return 0
