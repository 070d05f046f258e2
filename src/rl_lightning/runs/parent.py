"""`init_from`: a new run that starts from the weights of an earlier one."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rl_lightning.checkpoints.format import SECTION
from rl_lightning.checkpoints.overlay import SettingsFile, overlay
from rl_lightning.checkpoints.transfer import take_weights
from rl_lightning.config.assembly import HOW_TO_GIVE, algorithm_class
from rl_lightning.config.sections import POLICY_SHAPE
from rl_lightning.core.schedules import value_at
from rl_lightning.core.validation import SettingError, fields_of, flatten
from rl_lightning.engine.algorithm import Algorithm
from rl_lightning.networks.config import NetworkConfig
from rl_lightning.networks.heads import HEADS
from rl_lightning.runs.resuming import over_saved_config
from rl_lightning.settings.arguments import parameters_of
from rl_lightning.settings.history import complete
from rl_lightning.settings.merge import merge

# With other values of these, the same weights would be another policy.
_BINDING = ("activation", "normalize_observations", "unit_free")
_PARENTS_OWN = (
    "run",
    "init_from",
    "freeze",
    "trainer.max_epochs",
    "trainer.max_steps",
    "trainer.max_time",
)


@dataclasses.dataclass
class Notes:
    """What to tell the user when the run starts."""

    facts: list[str] = dataclasses.field(default_factory=list)
    warnings: list[str] = dataclasses.field(default_factory=list)


class Parent:
    """The checkpoint whose weights a new run starts from."""

    def __init__(self, path: Path, checkpoint: Mapping[str, Any], *, trust_code: bool) -> None:
        self.path = path
        self.checkpoint = checkpoint
        self.notes = Notes()
        self._file = SettingsFile(checkpoint, path, trust_code, HOW_TO_GIVE)
        self._network = complete(fields_of(NetworkConfig), checkpoint[SECTION]["policy"]["network"])
        self._keeps_std = True

    def complete(self, config: dict[str, Any]) -> dict[str, Any]:
        """Add the parent's network to a config, and all its settings if that names no algorithm."""
        if "class_path" not in config.get("model", {}):
            config = over_saved_config(config, self._file, without=_PARENTS_OWN)
        cls = algorithm_class(config["model"]["class_path"])
        arguments = config["model"].get("init_args", {})
        given = arguments.get("network", {}) if isinstance(arguments, dict) else None
        if "network" not in parameters_of(cls) or not isinstance(given, dict):
            return config
        theirs = self._network
        is_same_kind = self.checkpoint[SECTION]["algorithm"].endswith(f".{cls.__name__}")
        # A simplex or a head of the user's changes what the outputs mean. Dueling can be undone.
        has_same_head = HEADS.get(str(self.checkpoint[SECTION]["policy"]["head"])) is cls.head_class
        keeps_head = theirs["head"] == "simplex" or (has_same_head and theirs["head"] != "dueling")
        shape = list(POLICY_SHAPE)
        if keeps_head and theirs["head"] != "standard":
            shape.append("head")
        inherited = {
            key: value
            for key, value in theirs.items()
            if (is_same_kind or key in shape) and (key not in given or key in _BINDING)
        }
        for key in _BINDING:
            if given.get(key, theirs[key]) != theirs[key]:
                self.notes.warnings.append(
                    f"network.{key} is {theirs[key]}, not {given[key]}, as the weights in "
                    f"{self.path} depend on it."
                )
        self._keeps_std = given.get("initial_std", theirs["initial_std"]) == theirs["initial_std"]
        config = merge(config, {})
        own = {key: value for key, value in given.items() if key not in inherited}
        config["model"]["init_args"] = arguments | {"network": own}
        return overlay({"model": {"init_args": {"network": inherited}}}, config, self._file)

    def give_weights(self, algorithm: Algorithm) -> None:
        """Load the parent's weights into an algorithm, with its critics where their units fit."""
        saved = self.checkpoint["hyper_parameters"]
        section = self.checkpoint[SECTION]
        unit = section.get("value_unit", 1.0)
        # Format 2 lacks IQL's unit.
        if "value_unit" not in section and saved.get("scale_rewards"):
            unit = algorithm.value_unit if algorithm.settings.get("scale_rewards") else None
        transfer = take_weights(
            algorithm,
            self.checkpoint,
            self.path,
            with_std=self._keeps_std,
            with_critics=bool(unit)
            and _units_of_value(saved) == _units_of_value(algorithm.settings),
            # A running unit comes with the critics.
            value_scale=1.0 if algorithm.reward_unit else (unit or 1.0) / algorithm.value_unit,
        )
        afresh = [
            *transfer.left,
            "optimizer",
            *(["replay"] if hasattr(algorithm, "replay") else []),
            "step count",
        ]
        self.notes.facts += [
            f"Starting from {self.path}, {section['algorithm'].rpartition('.')[2]} at step "
            f"{section['env_steps']:,}",
            f"  Took: {', '.join(transfer.taken)}",
            f"  Left: {', '.join(afresh)}",
        ]
        self.notes.warnings += transfer.warnings
        if (start := value_at(algorithm.schedules.get("epsilon", 0.0), 0, 1)) > 0.5:
            self.notes.facts.append(
                f"epsilon starts at {start:g}, so most actions after the warm-up are random; "
                "a lower model.epsilon makes more use of the parent."
            )


def _units_of_value(settings: Mapping[str, Any]) -> tuple[bool, list[str]]:
    """Return what a critic's units depend on: whether rewards are scaled, and the streams."""
    return bool(flatten(settings).get("rollout.scale_rewards")), list(settings.get("streams") or [])


def prepare_fine_tuning(algorithm: Algorithm, frozen: list[str], *, has_parent: bool) -> None:
    """Freeze the parts that `freeze` names, and let a parent's policy do the warm-up."""
    network, config = algorithm.policy.each()[0].network, algorithm.policy.config
    may_be_pretrained = frozen == ["encoder"] and any(
        (config.encoder, config.encoders, config.joint_encoder)
    )
    if frozen and not (has_parent or may_be_pretrained):
        raise SettingError(
            "freeze", "needs init_from or an encoder of your own, or it would keep random weights"
        )
    if frozen and not any(list(network.get_submodule(part).parameters()) for part in frozen):
        fix = "; freeze: hidden holds its hidden layers still" if frozen == ["encoder"] else ""
        raise SettingError("freeze", f"this policy has no weights in its {frozen[0]} part{fix}")
    algorithm.warms_up_with_policy |= has_parent
    algorithm.freeze_parts(frozen)
