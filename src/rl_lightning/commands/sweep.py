"""The `sweep` command: train over seeds, a grid or a search."""

import argparse
import shlex
import sys
from typing import Any

from rl_lightning.analysis import compare, find_runs
from rl_lightning.analysis.reports import as_text
from rl_lightning.config.command_line import load_config
from rl_lightning.core.errors import InputError
from rl_lightning.core.tables import printable
from rl_lightning.core.validation import SettingError
from rl_lightning.runs.tracking.store import open_store, store_errors
from rl_lightning.sweep import Stopped, Summary, Sweep, run_sweep
from rl_lightning.sweep.definition import parse_space

_DESCRIPTION = """\
Train a config over seeds, a grid or an Optuna search, as nested MLflow runs. Overrides such as
--model.total_steps work as in fit. Run the same command again to carry on after an interruption,
or with more --seeds or --trials to extend it. Configs are ranked by --model.evaluation.metric,
which is the mean return unless you choose another, such as success_rate."""

_EXAMPLES = """\
examples:
  rl-lightning sweep --config ppo.yaml --seeds 5 --workers 2
  rl-lightning sweep --config ppo.yaml --seeds 3 --grid model.gamma=0.98,0.99
  rl-lightning sweep --config ppo.yaml --trials 30 \\
      --search model.optimizer.lr=log:1e-5:1e-2 'model.network.hidden_sizes=[64],[64,64]'"""


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="rl-lightning sweep",
        usage="%(prog)s --config FILE [--KEY VALUE ...] [options]",
        description=_DESCRIPTION,
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
        argument_default=argparse.SUPPRESS,
    )
    add = parser.add_argument
    add("--seeds", metavar="N", help=f"for each config (default: {Sweep.seeds}, in a search 1)")
    add("--first_seed", metavar="N", help="the others count up from it (default: 0)")
    add(
        "--episodes", metavar="N", help=f"to score each last checkpoint (default: {Sweep.episodes})"
    )
    add("--workers", metavar="N", help="runs at a time, spread over the visible GPUs (default: 1)")
    add("--name", help="for compare and MLflow; by default made from the settings")
    add = parser.add_argument_group("tuning").add_argument
    space: dict[str, Any] = {
        "nargs": "+",
        "action": "extend",
        "default": [],
        "metavar": "KEY=VALUES",
    }
    add("--grid", **space, help="train every combination of lists such as 0.98,0.99")
    add(
        "--search",
        **space,
        help="sample from lists, uniform:LOW:HIGH, log:LOW:HIGH or int:LOW:HIGH",
    )
    add("--trials", metavar="N", help=f"of a search, over all workers (default: {Sweep.trials})")
    add("--no_prune", dest="prune", action="store_false", help="train every trial to the end")
    add(
        "--rescore", metavar="N", help=f"fresh seeds for the best config (default: {Sweep.rescore})"
    )
    add("--storage", metavar="URL", help="a database in which several machines share the search")
    add = parser.add_argument_group("a Ray cluster").add_argument
    add("--cluster", metavar="ADDRESS", help="train there, as many runs at a time as fit")
    add("--cpus", metavar="N", help="that each run asks for (default: 1)")
    add("--gpus", metavar="N", help="that each run asks for; 0.5 shares one (default: 0)")
    return parser


def _parse(argv: list[str]) -> Sweep:
    namespace, overrides = _parser().parse_known_args(argv)
    options = vars(namespace)
    if any(word.partition("=")[0] == "--seed_everything" for word in overrides):
        raise InputError("a sweep sets the seed of each run; use --first_seed")
    config = load_config(overrides)
    if "class_path" not in config.get("model", {}):
        raise InputError("model.class_path is required; start from --config ppo.yaml")
    if "trials" in options and not options["search"]:
        raise InputError("--trials needs --search")
    for kind in ("grid", "search"):
        options[kind] = parse_space(f"--{kind}", options[kind])
    if options["search"]:
        options.setdefault("seeds", 1)
    try:
        return Sweep(config=config, **options)
    except SettingError as error:
        raise InputError(f"--{error}") from None


def _findings(summary: Summary) -> str:
    rows = summary.findings().items()
    return "\n".join(f"{label + ':':<15}{printable(text)}" for label, text in rows)


def _describe(summary: Summary) -> str:
    experiments = [summary.experiment] if summary.experiment else []
    if summary.best_config is None:
        with store_errors():
            runs = find_runs(open_store(), [summary.name], experiments=experiments)
        tables = as_text(compare(runs, metric=summary.metric)).rstrip()
        winners = (_findings(each) for each in summary.by_environment.values() if each.best_config)
        return "\n\n".join([tables, *winners])
    command = ["rl-lightning", "compare", summary.name, *(f"--experiment={x}" for x in experiments)]
    return f"{_findings(summary)}\n{'All runs:':<15}{printable(shlex.join(command))}"


def main(argv: list[str]) -> int:
    """Run `sweep`, and return its exit code."""
    try:
        summary = run_sweep(_parse(argv))
    except Stopped as stopped:
        print("Stopped. Run the same command again to carry on.", file=sys.stderr)
        return 128 + stopped.by
    print(f"\n{_describe(summary)}")
    return 0
