"""An algorithm's part of a checkpoint, and the state that each rank carries between fits."""

import dataclasses
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

import fsspec
import numpy as np
import torch
from lightning.pytorch.core.saving import load_hparams_from_tags_csv, load_hparams_from_yaml

from rl_lightning.checkpoints.format import (
    FORMAT_VERSION,
    SECTION,
    check_if_local,
    from_plain,
    read_checkpoint,
    read_stream,
    to_plain,
)
from rl_lightning.checkpoints.loading import describe_policy, saved_weights
from rl_lightning.checkpoints.overlay import (
    StoredValues,
    check_resume,
    restored_init_args,
    save_arguments,
)
from rl_lightning.core.distributed import gather_on_first, notify
from rl_lightning.core.errors import InputError
from rl_lightning.core.randomness import global_states, seed_globals, set_global_states
from rl_lightning.envs.source import EnvInfo
from rl_lightning.experience.cycles import CycleDataset
from rl_lightning.networks.customization import computed_weights
from rl_lightning.settings.arguments import arguments_of, parameters_of
from rl_lightning.settings.encoding import decode, saved_arguments
from rl_lightning.spaces.fields import Field

if TYPE_CHECKING:
    from rl_lightning.engine.algorithm import Algorithm

_ATTRIBUTE = "_saved_fields"


class RankState:
    """One rank's place in a run: live in a dataset during a fit, and plain data between fits."""

    def __init__(self, seed: int) -> None:
        self.seed = seed
        self.elapsed = 0.0
        self.is_sound = False
        self.compiles: bool | None = None
        """Whether the update is compiled, once that is decided. A resume keeps the choice."""
        self.frozen_parts: tuple[str, ...] = ()
        self._saves_replay = True
        self.dataset: CycleDataset[Any] | None = None
        self._saved: dict[str, Any] | None = None

    @property
    def env_steps(self) -> int:
        if self.dataset is not None:
            return self.dataset.collector.env_steps
        return 0 if self._saved is None else self._saved["env_steps"]

    def load(self, ranks: list[Any], rank: int, world_size: int) -> None:
        if len(ranks) != world_size:
            raise InputError(
                f"trainer.devices and trainer.num_nodes cannot change on resume: the checkpoint "
                f"is of {len(ranks)} processes, and this run has {world_size}"
            )
        self._saved = saved = from_plain(ranks[rank])
        self.seed, self.elapsed = saved["seed"], saved["elapsed"]
        self.compiles = saved.get("compiles", False)

    def begin(self, rank: int, world_size: int) -> int:
        """The run's seed. `seed_everything` gives all ranks one stream, so this parts them."""
        if world_size > 1:
            seed_globals(int(np.random.SeedSequence([self.seed, rank, 1]).generate_state(1)[0]))
        return self.seed

    def attach(self, dataset: CycleDataset[Any]) -> None:
        self.dataset, saved, self._saved = dataset, self._saved, None
        if saved is None:
            return
        dataset.collector.env_steps = saved["env_steps"]
        if reason := dataset.collector.restore(saved["collector"]):
            notify(f"Episodes restart, and all else is kept: {reason}.")
        dataset.restore(saved["dataset"], episodes_continue=reason is None)
        set_global_states(saved["generators"])

    def _capture(self, with_replay: bool) -> dict[str, Any] | None:
        if self.dataset is None:
            return self._saved
        return {
            "seed": self.seed,
            "elapsed": self.elapsed,
            "compiles": self.compiles,
            "env_steps": self.env_steps,
            "collector": self.dataset.collector.snapshot(),
            "dataset": self.dataset.snapshot(with_replay),
            "generators": global_states(),
        }

    @contextmanager
    def without_replay(self) -> Iterator[None]:
        self._saves_replay = False
        try:
            yield
        finally:
            self._saves_replay = True

    def snapshots(self) -> list[Any]:
        """All ranks must call this together. Only rank 0, which writes, gets the others' too."""
        return gather_on_first(to_plain(self._capture(self._saves_replay)))

    def capture(self) -> None:
        """Keep the state, so that a checkpoint can be saved once the environments are closed."""
        self._saved = self._capture(with_replay=True)

    def detach(self) -> None:
        dataset, self.dataset = self.dataset, None
        if dataset is not None:
            dataset.collector.close()


def save(algorithm: "Algorithm[Any]", checkpoint: dict[str, Any]) -> None:
    checkpoint[SECTION] = section = {
        "format": FORMAT_VERSION,
        "algorithm": algorithm.class_path,
        "env_steps": algorithm.env_steps,
        "policy": describe_policy(algorithm.policy),
        "ranks": algorithm.rank_state.snapshots() if "optimizer_states" in checkpoint else [],
    }
    save_arguments(checkpoint, saved_arguments(arguments_of(algorithm)))
    if weights := computed_weights(algorithm.policy):
        section["computed_weights"] = weights
    if algorithm.rank_state.frozen_parts:
        section["frozen_parts"] = list(algorithm.rank_state.frozen_parts)
    if vars(algorithm).get("warms_up_with_policy"):
        section["has_parent"] = True


def fine_tune(algorithm: "Algorithm[Any]", frozen_parts: Sequence[str]) -> None:
    """What holds for the whole of a run that starts from another's weights."""
    vars(algorithm)["warms_up_with_policy"] = True
    algorithm.rank_state.frozen_parts = tuple(frozen_parts)
    for part in frozen_parts:
        # In eval mode, so that a custom encoder's batch statistics stand still too.
        algorithm.policy.network.get_submodule(part).requires_grad_(False).eval()


def load(algorithm: "Algorithm[Any]", checkpoint: dict[str, Any]) -> None:
    trainer = None
    with suppress(RuntimeError):  # it has none
        trainer = algorithm.trainer
    if trainer is not None:
        check_if_local(trainer.ckpt_path)
    if adopt_saved_readings(algorithm, checkpoint) and trainer is not None:
        algorithm.setup(trainer.state.fn or "fit")
    if trainer is None or trainer.state.fn != "fit":  # `validate` and `test` take the weights alone
        return
    changes = check_resume(checkpoint, algorithm.class_path, arguments_of(algorithm))
    for key, (old, new) in changes.items():
        notify(f"{key} changes from {old} to {new}.", logging.INFO)
    if checkpoint[SECTION].get("has_parent"):
        fine_tune(algorithm, checkpoint[SECTION].get("frozen_parts", ()))
    algorithm.close()
    algorithm.rank_state.load(checkpoint[SECTION]["ranks"], trainer.global_rank, trainer.world_size)


def rebuild(
    cls: Any,
    path: Any,
    map_location: Any = None,
    hparams_file: Any = None,
    strict: bool | None = None,
    weights_only: bool | None = None,
    *,
    trust_code: bool = False,
    **given: Any,
) -> Any:
    """`load_from_checkpoint`, with Lightning's arguments. `weights_only` is always in force."""
    if map_location is None and not torch.cuda.is_available():
        map_location = "cpu"
    if hasattr(path, "read"):
        checkpoint = read_stream(path, "the checkpoint", map_location)
    elif "://" in str(path):
        with fsspec.open(str(path), "rb") as file:
            checkpoint = read_stream(file, path, map_location)
    else:
        checkpoint = read_checkpoint(path, map_location=map_location)
    if hparams_file is not None:
        is_csv = str(hparams_file).lower().endswith(".csv")
        read = load_hparams_from_tags_csv if is_csv else load_hparams_from_yaml
        given = decode(read(hparams_file), StoredValues(checkpoint)) | given
    name = "the checkpoint" if hasattr(path, "read") else path
    algorithm = cls(
        **restored_init_args(checkpoint, name, parameters_of(cls), given, trust_code=trust_code)
    )
    algorithm.on_load_checkpoint(checkpoint)
    weights = checkpoint["state_dict"]
    is_customized = weights.keys() != algorithm.state_dict().keys()
    algorithm.load_state_dict(
        saved_weights(checkpoint) if is_customized else weights, strict=strict is not False
    )
    return algorithm.to(next(iter(weights.values())).device)


def with_saved_readings(algorithm: object, info: EnvInfo) -> EnvInfo:
    """`info`, with the fields that `adopt_saved_readings` found, if it built the algorithm."""
    saved = vars(algorithm).get(_ATTRIBUTE, {})
    return dataclasses.replace(info, fields=tuple(saved.get(f.key, f) for f in info.fields))


def adopt_saved_readings(algorithm: Any, checkpoint: Mapping[str, Any]) -> bool:
    """Build the algorithm again if its networks would not fit the saved weights. True if it did.

    The first release took any Box of three axes for an image, with its channels on the shorter
    side. A checkpoint records how it read each key, so this serves any change of the guess.
    """
    ours = {field.key: field for field in algorithm.env_info.fields}
    differing = {}
    for saved in (Field(**field) for field in checkpoint[SECTION]["policy"]["fields"]):
        field = ours.get(saved.key)
        if field is None or saved.key in algorithm.env.read_as:
            continue
        if saved.fits(field) and (saved.kind, saved.axes) != (field.kind, field.axes):
            differing[saved.key] = dataclasses.replace(saved, path=field.path)
    if not differing:
        return False
    init_args, trainer = arguments_of(algorithm).init_args, None
    with suppress(RuntimeError):  # it has none
        trainer = algorithm.trainer
    algorithm.close()
    vars(algorithm).clear()
    vars(algorithm)[_ATTRIBUTE] = differing
    algorithm.__init__(**init_args)
    algorithm.trainer = trainer
    return True
