"""Deep reinforcement learning as PyTorch Lightning modules.

The names here are the public API. They load on first use, so `load_policy` never imports Lightning.
"""

import importlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rl_lightning.algorithms.a2c import A2C as A2C
    from rl_lightning.algorithms.dqn import DQN as DQN
    from rl_lightning.algorithms.optimization import OptimizerConfig as OptimizerConfig
    from rl_lightning.algorithms.ppo import PPO as PPO
    from rl_lightning.algorithms.runtime import RuntimeConfig as RuntimeConfig
    from rl_lightning.algorithms.sac import SAC as SAC
    from rl_lightning.algorithms.td3 import TD3 as TD3
    from rl_lightning.checkpoints.loading import load_policy as load_policy
    from rl_lightning.components import Component as Component
    from rl_lightning.config.load import load_config as load_config
    from rl_lightning.data.config import RewardStream as RewardStream
    from rl_lightning.data.config import RolloutConfig as RolloutConfig
    from rl_lightning.envs.compiled.check import check_compiled as check_compiled
    from rl_lightning.envs.compiled.interface import CompiledEnv as CompiledEnv
    from rl_lightning.envs.config import EnvConfig as EnvConfig
    from rl_lightning.errors import InputError as InputError
    from rl_lightning.errors import RunError as RunError
    from rl_lightning.evaluation import EvaluationConfig as EvaluationConfig
    from rl_lightning.networks.config import NetworkConfig as NetworkConfig
    from rl_lightning.networks.policy import Policy as Policy
    from rl_lightning.objectives.distillation import TeacherConfig as TeacherConfig
    from rl_lightning.objectives.kl import KLConfig as KLConfig
    from rl_lightning.replay.config import ReplayConfig as ReplayConfig
    from rl_lightning.schedules import Schedule as Schedule
    from rl_lightning.tracking.store import open_store as open_store
    from rl_lightning.training import train as train

_MODULE_OF = {
    "A2C": "algorithms.a2c",
    "DQN": "algorithms.dqn",
    "PPO": "algorithms.ppo",
    "SAC": "algorithms.sac",
    "TD3": "algorithms.td3",
    "CompiledEnv": "envs.compiled.interface",
    "Component": "components",
    "EnvConfig": "envs.config",
    "EvaluationConfig": "evaluation",
    "InputError": "errors",
    "KLConfig": "objectives.kl",
    "NetworkConfig": "networks.config",
    "OptimizerConfig": "algorithms.optimization",
    "Policy": "networks.policy",
    "ReplayConfig": "replay.config",
    "RewardStream": "data.config",
    "RolloutConfig": "data.config",
    "RunError": "errors",
    "RuntimeConfig": "algorithms.runtime",
    "Schedule": "schedules",
    "TeacherConfig": "objectives.distillation",
    "check_compiled": "envs.compiled.check",
    "load_config": "config.load",
    "load_policy": "checkpoints.loading",
    "open_store": "tracking.store",
    "train": "training",
}
__all__ = list(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return __all__


# A wheel holds `examples` inside the package; a checkout has it at the top.
if Path(__file__).parents[1].name == "src":
    __path__.append(str(Path(__file__).parents[2]))
