"""Deep reinforcement learning as PyTorch Lightning modules.

The names here are the public API. They load on first use, so `load_policy` never imports Lightning.
"""

import importlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rl_lightning.algorithms.a2c import A2C as A2C
    from rl_lightning.algorithms.bc import BC as BC
    from rl_lightning.algorithms.dqn import DQN as DQN
    from rl_lightning.algorithms.iql import IQL as IQL
    from rl_lightning.algorithms.objectives.distillation import TeacherConfig as TeacherConfig
    from rl_lightning.algorithms.objectives.kl import KLConfig as KLConfig
    from rl_lightning.algorithms.ppo import PPO as PPO
    from rl_lightning.algorithms.pqn import PQN as PQN
    from rl_lightning.algorithms.qrdqn import QRDQN as QRDQN
    from rl_lightning.algorithms.sac import SAC as SAC
    from rl_lightning.algorithms.td3 import TD3 as TD3
    from rl_lightning.algorithms.tqc import TQC as TQC
    from rl_lightning.auto.dispatch import train as train
    from rl_lightning.checkpoints.loading import load_policy as load_policy
    from rl_lightning.config.command_line import load_config as load_config
    from rl_lightning.core.components import Component as Component
    from rl_lightning.core.errors import InputError as InputError
    from rl_lightning.core.errors import RunError as RunError
    from rl_lightning.core.schedules import Schedule as Schedule
    from rl_lightning.engine.config import OptimizerConfig as OptimizerConfig
    from rl_lightning.engine.config import RuntimeConfig as RuntimeConfig
    from rl_lightning.envs.compiled.interface import CompiledEnv as CompiledEnv
    from rl_lightning.envs.compiled.parity import check_compiled as check_compiled
    from rl_lightning.envs.config import EnvConfig as EnvConfig
    from rl_lightning.envs.config import FmuConfig as FmuConfig
    from rl_lightning.envs.config import Lessons as Lessons
    from rl_lightning.evaluation.config import EvaluationConfig as EvaluationConfig
    from rl_lightning.evaluation.estimation import estimate as estimate
    from rl_lightning.evaluation.recording import record as record
    from rl_lightning.evaluation.standalone import evaluate as evaluate
    from rl_lightning.experience.logged.config import ColumnsConfig as ColumnsConfig
    from rl_lightning.experience.logged.config import DataConfig as DataConfig
    from rl_lightning.experience.logged.config import DemonstrationsConfig as DemonstrationsConfig
    from rl_lightning.experience.logged.config import ImitationConfig as ImitationConfig
    from rl_lightning.experience.replay.config import ReplayConfig as ReplayConfig
    from rl_lightning.experience.rollouts.config import RewardStream as RewardStream
    from rl_lightning.experience.rollouts.config import RolloutConfig as RolloutConfig
    from rl_lightning.networks.config import NetworkConfig as NetworkConfig
    from rl_lightning.networks.policy import Policy as Policy
    from rl_lightning.runs.attaching import attach as attach
    from rl_lightning.runs.tracking.store import open_store as open_store
    from rl_lightning.spaces.controller import ControllerConfig as ControllerConfig

_MODULE_OF = {
    "A2C": "algorithms.a2c",
    "DQN": "algorithms.dqn",
    "PPO": "algorithms.ppo",
    "SAC": "algorithms.sac",
    "TD3": "algorithms.td3",
    "QRDQN": "algorithms.qrdqn",
    "PQN": "algorithms.pqn",
    "TQC": "algorithms.tqc",
    "BC": "algorithms.bc",
    "IQL": "algorithms.iql",
    "estimate": "evaluation.estimation",
    "evaluate": "evaluation.standalone",
    "record": "evaluation.recording",
    "CompiledEnv": "envs.compiled.interface",
    "Component": "core.components",
    "ColumnsConfig": "experience.logged.config",
    "ControllerConfig": "spaces.controller",
    "DataConfig": "experience.logged.config",
    "DemonstrationsConfig": "experience.logged.config",
    "ImitationConfig": "experience.logged.config",
    "EnvConfig": "envs.config",
    "EvaluationConfig": "evaluation.config",
    "FmuConfig": "envs.config",
    "InputError": "core.errors",
    "KLConfig": "algorithms.objectives.kl",
    "Lessons": "envs.config",
    "NetworkConfig": "networks.config",
    "OptimizerConfig": "engine.config",
    "Policy": "networks.policy",
    "ReplayConfig": "experience.replay.config",
    "RewardStream": "experience.rollouts.config",
    "RolloutConfig": "experience.rollouts.config",
    "RunError": "core.errors",
    "RuntimeConfig": "engine.config",
    "Schedule": "core.schedules",
    "TeacherConfig": "algorithms.objectives.distillation",
    "attach": "runs.attaching",
    "check_compiled": "envs.compiled.parity",
    "load_config": "config.command_line",
    "load_policy": "checkpoints.loading",
    "open_store": "runs.tracking.store",
    "train": "auto.dispatch",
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
