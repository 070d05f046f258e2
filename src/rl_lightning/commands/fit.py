"""The `fit` command: train a policy, or resume a run."""

import contextlib
import logging
import os
import sys
import textwrap
from collections.abc import Iterator
from typing import TYPE_CHECKING

from tqdm import tqdm

from rl_lightning.config.command_line import load_config, packaged_configs
from rl_lightning.config.sections import is_auto
from rl_lightning.core.errors import InputError
from rl_lightning.core.output import format_return, tolerating_lost_output
from rl_lightning.core.startup import importing
from rl_lightning.core.tables import labelled_lines
from rl_lightning.runs.tracking.store import check_server, chosen_uri, is_server, store_name
from rl_lightning.settings.encoding import concealed
from rl_lightning.settings.syntax import dump_yaml

if TYPE_CHECKING:
    from rl_lightning.runs.training import Outcome

_HELP = """\
usage: rl-lightning fit --config FILE [--KEY VALUE ...] [--ckpt_path PATH | --init_from PATH]

Train a policy, or resume a run. It is tracked in MLflow and saved under mlruns/.

options:
  -c, --config FILE     a YAML file or a packaged config; later ones override earlier ones
  --ckpt_path PATH      resume from a checkpoint; without --config, with the settings it holds
  --ckpt_path last      resume the newest run with these settings, or start it if there is none
  --init_from PATH      start a new run from a checkpoint's weights; env and algorithm may differ
  --freeze PART         hold a pretrained part of the policy still: encoder or hidden
  --print_config        print the config with every default filled in, and exit
  --trust_code          import whatever classes the settings in a checkpoint name
  --model.help          list all settings of the config's algorithm
  --trainer.help        list all settings of Lightning's Trainer

common settings (any key of the config can be set like this):
  --model.env.id ID                       a Gymnasium id, or my_module:MyEnv-v0
  --model.env.kwargs '{{KEY: VALUE}}'       arguments for the environment
  --model.env.num_envs N                  copies of the environment
  --model.total_steps N                   budget in environment steps, such as 1e6
  --model.gamma X                         discount
  --model.optimizer.lr X                  learning rate
  --model.network.hidden_sizes '[64,64]'  layer sizes
  --model.evaluation.every N              steps between evaluations, or null for none
  --model.evaluation.baselines '[A,B]'    players to beat: random, constant, my_module.rule
  --seed_everything N                     the seed
  --trainer.devices N                     processes, with DDP if more than one
  --trainer.precision bf16-mixed          mixed precision
  --run.name NAME                         name in MLflow and of the run's folder
  --run.experiment NAME                   the MLflow experiment
  --run.checkpoint_seconds N              seconds between saves of last.ckpt

packaged configs:
{configs}

examples:
  rl-lightning fit --config auto.yaml --model.env.id Pendulum-v1 --model.total_steps 2e4
  rl-lightning fit --config ppo.yaml
  rl-lightning fit --config ppo.yaml --model.env.id Acrobot-v1 --model.total_steps 3e5
  rl-lightning fit --ckpt_path mlruns/CartPole-v1/ppo-seed0/last.ckpt --model.total_steps 1e6
  rl-lightning fit --init_from mlruns/Pendulum-v1/sac-seed0/best.ckpt --model.env.kwargs.g 15"""

_FLAGS = ("-h", "--help", "--model.help", "--trainer.help", "--print_config", "--trust_code")
_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "NODE_RANK", "SLURM_PROCID")


class _Notes(logging.Handler):
    """Prints the package's log messages without breaking the progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        is_warning = record.levelno >= logging.WARNING
        stream = sys.stderr if is_warning else sys.stdout
        tqdm.write(("warning: " if is_warning else "") + record.getMessage(), file=stream)
        stream.flush()


@contextlib.contextmanager
def _showing_notes() -> Iterator[None]:
    logger, handler = logging.getLogger("rl_lightning"), _Notes()
    level, propagate = logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate


def _summary(outcome: "Outcome") -> str:
    from rl_lightning.runs.ending import command_on, program

    cause = outcome.stopped_by.name if outcome.stopped_by else "a limit or callback of the Trainer"
    place = f"at step {outcome.env_steps:,} of {outcome.total_steps:,}"
    heading = f"Finished at step {outcome.env_steps:,}."
    if not outcome.is_finished:
        is_reached = outcome.reached_target and not outcome.stopped_by
        heading = (
            f"Reached evaluation.stop_at {place}." if is_reached else f"Stopped by {cause} {place}."
        )
    rows = dict(outcome.findings) or _unconfirmed_scores(outcome)
    if outcome.advice:
        rows["Advice"] = "\n".join(outcome.advice)
    if outcome.evaluation_steps:
        rows["Steps"] = (
            f"{outcome.env_steps:,} to train, and {outcome.evaluation_steps:,} more to evaluate"
        )
    if outcome.checkpoint:
        rows["Checkpoint"] = str(outcome.checkpoint)
    if outcome.best_checkpoint and outcome.best_score is not None:
        metric = "" if outcome.metric == "mean_return" else f" {outcome.metric}"
        rows["Best"] = f"{outcome.best_checkpoint} ({format_return(outcome.best_score)}{metric})"
    if outcome.checkpoint:
        if outcome.stopped_by:
            rows["Resume"] = command_on("fit", outcome.checkpoint)
        else:
            command = "evaluate" if outcome.has_env else "export"
            confirmed = outcome.best_checkpoint if outcome.interval else None
            rows[command.capitalize()] = command_on(command, confirmed or outcome.checkpoint)
    if outcome.run_id:
        rows["Curves"] = store_name() if is_server(chosen_uri()) else f"{program()} ui"
    return f"{heading}\n{labelled_lines(rows)}"


def _unconfirmed_scores(outcome: "Outcome") -> dict[str, str]:
    if outcome.score is None:
        return {}
    scores = f"{format_return(outcome.score)} mean return"
    if outcome.metric != "mean_return" and outcome.metric in outcome.evaluation:
        scores = (
            f"{format_return(outcome.evaluation[outcome.metric])} {outcome.metric} and {scores}"
        )
    return {"Score": f"{scores} in the last evaluation"}


@tolerating_lost_output()
def main(argv: list[str]) -> int:
    """Run `fit`, and return its exit code."""
    flags = {word for word in argv if word in _FLAGS}
    if flags & {"-h", "--help"}:
        names = ", ".join(packaged_configs())
        configs = textwrap.fill(names, 96, break_on_hyphens=False)
        print(_HELP.format(configs=textwrap.indent(configs, "  ")))
        return 0
    config = load_config([word for word in argv if word not in _FLAGS])
    if flags & {"--model.help", "--trainer.help"}:
        from rl_lightning.config.reference import model_help, trainer_help

        text = model_help(config.get("model", {})) if "--model.help" in flags else trainer_help()
        print(text)
        return 0
    has_checkpoint = config.get("ckpt_path") or config.get("init_from")
    if "class_path" not in config.get("model", {}) and not has_checkpoint:
        raise InputError("model.class_path is required; start from --config ppo.yaml")
    is_first_rank = all(os.environ.get(name, "0") == "0" for name in _RANK_VARIABLES)
    is_tracked = config.get("trainer", {}).get("logger") is not False
    if is_first_rank and is_tracked and "--print_config" not in flags:
        check_server()  # ahead of the slow imports
    with importing("lightning"):
        from rl_lightning.auto.dispatch import train
        from rl_lightning.runs.training import resolve

    trust_code = "--trust_code" in flags
    if "--print_config" in flags:
        resolved = config if is_auto(config) else resolve(config, trust_code=trust_code)
        print(dump_yaml(concealed(resolved)), end="")
        return 0
    with _showing_notes():
        outcome = train(config, trust_code=trust_code)
    if outcome.rank == 0:
        print(_summary(outcome), flush=True)
    return 128 + outcome.stopped_by if outcome.stopped_by else 0
