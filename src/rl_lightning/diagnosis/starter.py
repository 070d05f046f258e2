"""A first config for a diagnosed environment."""

from collections.abc import Mapping
from typing import Any

from rl_lightning.config.files import packaged_configs, read_config
from rl_lightning.config.merge import merge
from rl_lightning.core.errors import InputError
from rl_lightning.diagnosis.findings import Diagnosis


def starting_config(
    diagnosis: Diagnosis, algorithm: str, given: Mapping[str, Any]
) -> dict[str, Any]:
    """The algorithm's packaged defaults, fitted to the environment, under the given settings."""
    if why := diagnosis.unfit[algorithm]:
        raise InputError(f"{algorithm} cannot train on {diagnosis.env.name}: {why}")
    info = diagnosis.info
    fitted: dict[str, Any] = {"model.env.id": diagnosis.env.id}
    seen = [field for field in info.fields if field.origin != "state"]
    if info.unsupported:
        fitted["model.network.observation_keys"] = [field.key for field in seen]
    scales = [diagnosis.play.scales[field.key] for field in seen if field.kind == "vector"]
    if any(max(-scale.low, scale.high) > 10 or scale.high - scale.low < 0.1 for scale in scales):
        fitted["model.network.normalize_observations"] = True
    defaults = read_config(packaged_configs()[f"{algorithm.lower()}.yaml"])
    return merge(merge(merge({}, defaults), fitted), given)
