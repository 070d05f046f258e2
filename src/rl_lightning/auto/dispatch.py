"""`train`: one run, or for `auto.yaml` successive halving over several."""

from collections.abc import Mapping, Sequence
from typing import Any

from lightning.pytorch import Callback

from rl_lightning.config.sections import check_config, is_auto
from rl_lightning.envs.reuse import reusing_simulators
from rl_lightning.runs import training
from rl_lightning.runs.training import Outcome
from rl_lightning.settings.merge import merge


def train(
    config: Mapping[str, Any],
    *,
    callbacks: Sequence[Callback] = (),
    quiet: bool = False,
    trust_code: bool = False,
) -> Outcome:
    """Train, or resume from the config's `ckpt_path`.

    Args:
        config: As in a YAML file. Its top-level keys may be dotted, as in `"run.name"`.
        callbacks: More callbacks, which are not recorded in the config.
        quiet: Show no progress.
        trust_code: Run whatever classes the config inside a checkpoint names.
    """
    if not is_auto(merge({}, config)):
        return training.train(config, callbacks=callbacks, quiet=quiet, trust_code=trust_code)
    from rl_lightning.auto.halving import train_auto

    check_config(config := merge({}, config))
    with reusing_simulators():
        return train_auto(config, callbacks, quiet=quiet)
