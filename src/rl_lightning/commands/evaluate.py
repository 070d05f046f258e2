"""The `evaluate` command: score a player, watch it, or estimate its value from logs."""

import argparse
import contextlib
import itertools
import json
import os
import sys
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

from rl_lightning.commands.playing import add_playing_flags, given_settings, parse_with_env_keys
from rl_lightning.core.errors import InputError, RunError
from rl_lightning.core.ownership import check_replaceable
from rl_lightning.core.startup import importing
from rl_lightning.core.tables import labelled_lines, printable, text_table
from rl_lightning.core.validation import SettingError, as_plain
from rl_lightning.runs.folder import folder_name
from rl_lightning.settings.syntax import parse_value

if TYPE_CHECKING:
    from rl_lightning.envs.config import EnvConfig
    from rl_lightning.evaluation.config import EvaluationConfig
    from rl_lightning.evaluation.standalone import Evaluation

_DISPLAY_VARIABLES = ("DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER")
_OF_PLAYERS = ("sample", "trust_code")
_OF_PLAYING = (
    "env",
    "episodes",
    "opponent",
    "baseline",
    "grid",
    "picture",
    "render",
    "video",
    "sample",
    "seed",
    "env_kwargs",
    "max_episode_steps",
    "config",
)
_DESCRIPTION = """\
Score a player: a checkpoint, random, constant (the best fixed action), or the dotted path of a
function from an observation to an action. A checkpoint knows the environment it was trained on."""
_EXAMPLES = """\
examples:
  rl-lightning evaluate best.ckpt --baseline random --baseline my_module.rule --episodes 100
  rl-lightning evaluate constant --env Pendulum-v1
  rl-lightning evaluate my_module.rule --env my_module:Rig-v0 --model.env.max_open 1
  rl-lightning evaluate best.ckpt --grid g=5,10,15
  rl-lightning evaluate last.ckpt --data logs.npz"""


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="rl-lightning evaluate",
        usage="%(prog)s PLAYER [options]",
        description=_DESCRIPTION,
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_mutually_exclusive_group(required=True).add_argument
    add("player", nargs="?", metavar="PLAYER")
    add("--ckpt_path", "--player", metavar="PLAYER", help="the same, as an option")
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
    add(
        "--baseline",
        action="append",
        metavar="PLAYER",
        help="another player to compare with, on the same episodes; may be repeated",
    )
    add("--picture", type=Path, metavar="FILE", help="of the grid: .png, .svg or .pdf")
    add(
        "--data",
        nargs="*",
        metavar="SOURCE",
        help="play nothing, and estimate the value from logs; by default the run's own",
    )
    add("--columns", metavar="'{KEY: NAMES}'", help="of a table, as in model.data.columns")
    add("--json", action="store_true", help="print the result as one JSON object")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--render", action="store_true", help="show the episodes in a window")
    add("--video", type=Path, metavar="FILE", help="record them as .mp4, .webm or .gif")
    add(
        "--grid",
        nargs="+",
        action="extend",
        metavar="KEY=A,B",
        help="score every combination of these kwargs or attributes of the environment",
    )
    return parser


def _as_json(result: object) -> object:
    """JSON has no infinity, which an interval of one episode has for its ends."""
    return json.loads(json.dumps(as_plain(result)), parse_constant=lambda word: None)


def _warn(text: str) -> None:
    print(f"warning: {text}", file=sys.stderr)


def _estimate(options: argparse.Namespace) -> tuple[object, str]:
    for name in _OF_PLAYING:
        if getattr(options, name):
            raise InputError(f"--{name} is for playing episodes, and --data plays none")
    if options.env_settings:
        raise InputError("--model.env is for playing episodes, and --data plays none")
    with importing("torch"):
        from rl_lightning.evaluation.estimation import estimate

    columns = options.columns and parse_value(options.columns, "--columns")
    data = {"source": options.data or None, "columns": columns}
    with warnings.catch_warnings(action="ignore"):
        result = estimate(options.player, data, trust_code=options.trust_code)
    for warning in result.warnings:
        _warn(warning)
    return result, f"Estimated from logged steps\n{labelled_lines(result.findings())}"


def _prepare(options: argparse.Namespace) -> tuple[Any, "EnvConfig", "EvaluationConfig"]:
    given = given_settings(options)
    with importing("torch"):
        from rl_lightning.evaluation.players import as_players
        from rl_lightning.evaluation.standalone import EnvChanges, against, prepare, with_changes

    env_kwargs = given.pop("env_kwargs", None)
    how = {k: vars(options)[k] for k in _OF_PLAYERS}
    player, env, config = prepare(
        options.player, EnvChanges(options.env_settings), env_kwargs, trust_code=options.trust_code
    )
    try:
        baselines = as_players(options.baseline, **how)
        config = with_changes(
            config, **given, deterministic=not options.sample, baselines=baselines
        )
    except SettingError as error:
        raise InputError(
            f"--{error.key.replace('baselines', 'baseline')}: {error.problem}"
        ) from None
    return player, against(env, options.opponent, **how), config


def _warn_of_cuts(result: "Evaluation") -> None:
    if result.capped_episodes:
        _warn(
            f"{result.capped_episodes} of {result.episodes} episodes were cut at "
            f"{result.max_episode_steps:,} steps; --max_episode_steps moves that cap"
        )


def _play(options: argparse.Namespace) -> tuple[object, str]:
    player, env, config = _prepare(options)
    from rl_lightning.evaluation.clips import record_video
    from rl_lightning.evaluation.standalone import assess

    if options.video:
        result = record_video(player, env, config, options.video, seed=options.seed)
    else:
        with tqdm(total=config.episodes, unit="episode", leave=False, disable=None, delay=1) as bar:
            mode = "human" if options.render else None
            result = assess(
                player, env, config, options.seed, render_mode=mode, on_episode=bar.update
            )
    _warn_of_cuts(result)
    rows = _findings(result) | ({"Video": str(options.video)} if options.video else {})
    how = options.player
    if hasattr(player, "network"):  # a policy
        how = "greedy actions" if result.deterministic else "sampled actions"
    against = f", against {' and '.join(result.opponents)}" if result.opponents else ""
    return result, f"{printable(f'{result.env}, {how}{against}')}\n{labelled_lines(rows)}"


def _findings(result: "Evaluation") -> dict[str, str]:
    from rl_lightning.evaluation.score import describe_interval, describe_margin, describe_verdict

    rows = {
        "Episodes": str(result.episodes),
        "Return": f"{result.mean_return:.5g} ({describe_interval(result.interval)}; "
        f"std {result.std_return:.3g}, from {result.min_return:.5g} to {result.max_return:.5g})",
        "Worst": f"{result.worst_tenth:.5g} in the worst tenth",
        "Length": f"{result.mean_length:,.1f} steps",
    }
    if result.worst_seeds:
        rows["Worst"] += f"; seeds {', '.join(map(str, result.worst_seeds))}"
    if result.success_rate is not None:
        rows["Success"] = f"{result.success_rate:.0%}"
    for name in sorted(result.metrics.keys() - vars(result).keys()):
        rows[name] = f"{result.metrics[name]:.5g}"
    if result.baselines:
        rows["Baselines"] = "\n".join(itertools.starmap(describe_margin, result.baselines.items()))
        rows["Verdict"] = describe_verdict(result.baselines)
    return rows


def _play_grid(options: argparse.Namespace) -> tuple[object, str]:
    from rl_lightning.sweep.definition import Range, grid_points, parse_space

    grid: Any = parse_space("--grid", options.grid)
    for key, values in grid.items():
        if isinstance(values, Range) or not values:
            raise InputError(f"--grid {key}: should be a list of values, as in {key}=1,2")
    if options.picture and options.picture.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise InputError(f"--picture {options.picture} should end in .png, .svg or .pdf")
    player, env, config = _prepare(options)
    from rl_lightning.evaluation.grid import draw_grid, grid_rows, score_grid

    folder = Path(options.player).parent if Path(options.player).is_file() else Path()
    picture = options.picture or folder / f"grid-{folder_name('-'.join(grid))}.png"
    if options.picture:
        check_replaceable(picture)
    scored = score_grid(player, env, config, grid_points(grid), options.seed)
    _warn_of_cuts(max((result for _, result in scored), key=lambda each: each.capped_episodes))
    try:
        draw_grid(scored, picture)
    except (InputError, RunError) as error:  # the table is worth having without it
        picture = None
        _warn(str(error))
    rows = [{"point": point} | vars(result) for point, result in scored]
    text = text_table(grid_rows(scored)) + (f"\n\nPicture: {picture}" if picture else "")
    return {"grid": rows, "picture": picture}, text


def main(argv: list[str]) -> int:
    """Run `evaluate`, and return its exit code."""
    options = parse_with_env_keys(_parser(), argv)
    options.player = options.player or options.ckpt_path
    if options.seed < 0:
        raise InputError(f"--seed should not be negative, not {options.seed}")
    has_display = sys.platform != "linux" or any(map(os.environ.get, _DISPLAY_VARIABLES))
    if options.render and not has_display:
        raise InputError("--render needs a display; record with --video FILE.mp4 instead")
    for name, needed in (("picture", "grid"), ("columns", "data")):
        if vars(options)[name] and vars(options)[needed] is None:
            raise InputError(f"--{name} needs --{needed}")
    play = _play_grid if options.grid else _play
    with contextlib.redirect_stdout(sys.stderr):  # an environment may print
        result, text = play(options) if options.data is None else _estimate(options)
    print(json.dumps(_as_json(result)) if options.json else text)
    return 0
