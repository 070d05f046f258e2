"""How a run ended, as MLflow shows it: its description in Markdown, and its scores."""

import shlex
import sys
import textwrap
from pathlib import Path

from rl_lightning.checkpoints.trust import trust_flag
from rl_lightning.core.errors import InputError, RunError
from rl_lightning.core.tables import printable
from rl_lightning.envs.episode_metrics import COST, EXCESS, OF_A_RESPONSE, SUCCESS_RATE
from rl_lightning.evaluation.judgement import Judgement
from rl_lightning.evaluation.score import RETURN
from rl_lightning.runs.folder import CONFIG, LAST, TRACEBACK
from rl_lightning.runs.tracking.tags import BASELINE_PREFIX, BEST_PREFIX

_LONGEST_CAUSE = 1000


def program() -> str:
    """Return the command that started this process, for messages to quote."""
    return "rl-lightning" if Path(sys.argv[0]).stem == "rl-lightning" else "python -m rl_lightning"


def command_on(command: str, checkpoint: Path) -> str:
    """Return a command line that works on a checkpoint which this process has just written."""
    path, trust = shlex.quote(str(checkpoint)), trust_flag(checkpoint)
    return f"{program()} {command} --ckpt_path {path}{trust}"


def _as_code(text: str) -> str:
    """Indented, so that nothing in it can end the block."""
    return textwrap.indent("\n".join(map(printable, text.splitlines())), "    ", lambda _: True)


def describe_failure(error: BaseException, step: int, folder: Path, resume: str = "") -> str:
    """Describe a failure in Markdown, with the command that resumes the run."""
    is_ours = isinstance(error, InputError | RunError)
    cause = str(error) if is_ours else f"{type(error).__name__}: {error}"
    cause = "\n".join([cause[:_LONGEST_CAUSE], *getattr(error, "__notes__", ())[:3]])
    try:
        lead = "resume with"
        command = resume or command_on("fit", folder / LAST)
    except InputError:  # nothing was saved
        lead = "start again, as there is nothing to resume, with"
        command = f"{program()} fit --config {shlex.quote(str(folder / CONFIG))}"
    return "\n\n".join(
        [
            f"**Failed** at step {step:,}:",
            _as_code(cause),
            f"{TRACEBACK} is under Artifacts. Once the cause is mended, {lead}:",
            _as_code(command),
        ]
    )


def scores_to_log(judgement: Judgement) -> dict[str, float]:
    """Return the verdict's scores, by the names that they are logged as."""
    scores = {BEST_PREFIX: judgement.best} | {
        f"{BASELINE_PREFIX}{name.replace('/', '_')}/": score
        for name, score in judgement.baselines.items()
        if score is not None
    }
    return {
        prefix + metric: value
        for prefix, score in scores.items()
        for metric, value in score.metrics.items()
        if metric in (judgement.metric, RETURN, SUCCESS_RATE, EXCESS)
        or metric.startswith((COST, *OF_A_RESPONSE))
    }
