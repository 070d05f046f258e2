"""What every algorithm shares: Lightning's hooks around one dataset, one loss and one optimizer."""

import inspect
import logging
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, Generic, TypeVar

import torch
from lightning import LightningModule, Trainer
from torch import Tensor, nn
from torch.optim import Optimizer

from rl_lightning.checkpoints.compatibility import check_resume
from rl_lightning.checkpoints.format import FORMAT_VERSION, SECTION
from rl_lightning.checkpoints.loading import describe_policy, name_of_head
from rl_lightning.core.arguments import arguments_of, keep_arguments
from rl_lightning.core.distributed import notify
from rl_lightning.core.errors import InputError
from rl_lightning.core.randomness import globals_preserved
from rl_lightning.core.schedules import Schedule, value_at
from rl_lightning.core.settings import SettingError, as_plain, flatten, qualified_name
from rl_lightning.engine.fast_cpu import fast_cpu_path
from rl_lightning.engine.optimization import Optimization, OptimizerConfig
from rl_lightning.engine.reporting import Reporter
from rl_lightning.engine.resume import RankState
from rl_lightning.engine.runtime import RuntimeConfig, apply_runtime, check_trainer
from rl_lightning.envs.adapter import Layout
from rl_lightning.envs.config import EnvLike, as_env_config
from rl_lightning.envs.info import EnvInfo, inspect_env
from rl_lightning.evaluation.config import EvaluationConfig
from rl_lightning.evaluation.evaluator import Evaluator
from rl_lightning.experience.collect.actors import is_small
from rl_lightning.experience.collect.collector import Collector, describe_path
from rl_lightning.experience.cycles import CycleDataset
from rl_lightning.networks.config import NetworkConfig
from rl_lightning.networks.heads import check_head
from rl_lightning.networks.normalization import Tensors
from rl_lightning.networks.policy import HeadType, Policy

Batch = TypeVar("Batch")


class Algorithm(LightningModule, ABC, Generic[Batch]):
    """A subclass builds `policy` and its other networks, and defines `loss`."""

    policy: Policy[Any]
    dataset: CycleDataset[Batch]
    default_num_envs = 1
    """For an `env` that is only an id or a factory."""
    roles_may_rest = False
    """Set where `resting_roles` is overridden."""

    def __init__(
        self,
        env: EnvLike,
        total_steps: int,
        gamma: float,
        optimizer: OptimizerConfig,
        evaluation: EvaluationConfig,
        runtime: RuntimeConfig,
    ) -> None:
        super().__init__()
        self.env = as_env_config(env, self.default_num_envs)
        arguments = arguments_of(self)
        arguments.values |= {"env": self.env, "evaluation": evaluation}
        if arguments.init_args.get("env") is env:
            arguments.init_args["env"] = self.env
        self.total_steps, self.gamma = total_steps, gamma
        self.optimizer_config, self.evaluation, self.runtime = optimizer, evaluation, runtime
        with globals_preserved():
            self.env_info = inspect_env(self.env)
            if evaluation.env_kwargs:  # a mistake there should not wait for the first evaluation
                inspect_env(self.env, **evaluation.env_kwargs)
        if reason := self.env_info.not_compiled_because:
            self.rule_out_compiled(reason)
        if reason := self.unfit_for(self.env_info):
            raise InputError(f"{type(self).__name__} cannot train on {self.env.name}: {reason}")
        self.schedules: dict[str, float | Schedule] = {"learning_rate": optimizer.lr}
        """Values to follow and log. The loss reads this cycle's from `now`."""
        if optimizer.critic_lr is not None:
            self.schedules["critic_learning_rate"] = optimizer.critic_lr
        self.now: dict[str, Any] = {}
        self._state = RankState(seed=int(torch.randint(2**31, (), device="cpu")))
        self._saves_replay = True
        self._resources = ExitStack()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if cls.__init__ is not Algorithm.__init__:
            keep_arguments(cls)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "_current_fx_name":  # Lightning sets it some forty times an update
            self.__dict__[name] = value
        else:
            super().__setattr__(name, value)

    # What a subclass defines

    @classmethod
    def unfit_for(cls, info: EnvInfo) -> str | None:
        """Why this algorithm cannot serve an environment, and which can."""
        return None

    @abstractmethod
    def loss(self, batch: Batch) -> tuple[Tensor, Tensors]:
        """The sum to minimise, and scalars to log."""

    @abstractmethod
    def parameters_by_role(self) -> dict[str, Iterable[nn.Parameter]]:
        """Of the "actor", the "critic" and any "other"."""

    @abstractmethod
    def make_dataset(self, collector: Collector) -> CycleDataset[Batch]: ...

    def resting_roles(self) -> tuple[str, ...]:
        """The roles that this optimizer step must not move."""
        return ()

    def rule_out_compiled(self, reason: str) -> None:
        if self.env.compiled is True:
            raise SettingError("env.compiled", f"is true, but {reason}")
        if self.env_info.compiled is not None:
            with globals_preserved():
                info = inspect_env(replace(self.env, compiled=False))
            self.env_info = replace(info, not_compiled_because=reason)

    def make_policy(self, network: NetworkConfig, head: type[HeadType]) -> Policy[HeadType]:
        info = self.env_info
        name_of_head(head)  # refuses one that a checkpoint could not name
        check_head(head, network)
        fields = info.select_fields(network.observation_keys)
        return Policy(fields, info.actions.parts, network, head, info.mask_source is not None)

    def env_layout(self) -> Layout:
        info = self.env_info
        return Layout(self.policy.fields, self.policy.actions, info.mask_source, info.reward_size)

    # What callbacks may read

    @property
    def settings(self) -> dict[str, Any]:
        return as_plain(arguments_of(self).values)

    @property
    def init_args(self) -> dict[str, Any]:
        """The settings that the constructor takes, which a subclass may have made fewer."""
        return as_plain(arguments_of(self).init_args)

    @property
    def class_path(self) -> str:
        is_ours = type(self).__module__.startswith("rl_lightning.algorithms.")
        return f"rl_lightning.{type(self).__name__}" if is_ours else qualified_name(type(self))

    @property
    def env_steps(self) -> int:
        """Over all envs and ranks."""
        return self._state.env_steps

    @property
    def collection_path(self) -> str:
        return describe_path(self.policy, self.env, self.env_info)

    # Start and end

    @LightningModule.trainer.setter  # type: ignore[attr-defined]
    def trainer(self, trainer: Trainer | None) -> None:
        LightningModule.trainer.fset(self, trainer)  # type: ignore[attr-defined]
        # No hook comes before Lightning's own default, which stops at 1,000 epochs.
        if trainer is not None and trainer.max_epochs is None:
            trainer.fit_loop.max_epochs = -1

    def setup(self, stage: str) -> None:
        check_trainer(self.trainer)
        apply_runtime(self.runtime, is_small(self.policy))
        self._loss = torch.compile(self.loss) if self.runtime.compile else self.loss
        self._is_distributed = self.trainer.world_size > 1

    def configure_optimizers(self) -> Optimizer:
        self._optimization = Optimization(
            self.optimizer_config,
            self.parameters_by_role(),
            apart=self.roles_may_rest,
            has_scaler=getattr(self.trainer, "scaler", None) is not None,
            # cuDNN moves the weights of a custom encoder's nn.LSTM into a buffer of its own.
            flat_weights=not any(isinstance(part, nn.RNNBase) for part in self.modules()),
        )
        return self._optimization.optimizer

    def train_dataloader(self) -> CycleDataset[Batch]:
        """The dataset itself: a DataLoader's workers would act with stale weights."""
        if self._state.dataset is None:
            trainer, state = self.trainer, self._state
            self.reporter = Reporter(
                self.evaluation, lambda: Evaluator(self.policy, self.env, self.evaluation)
            )
            ranks = trainer.global_rank, trainer.world_size
            seed = state.begin(*ranks)
            collector = Collector(
                self.policy, self.env, self.env_info, self.env_layout(), seed, *ranks
            )
            self.dataset = self.make_dataset(collector)
            self.dataset.on_cycle_start = self.on_cycle_start
            steps = min(self.runtime.epoch_steps, self.evaluation.every or self.runtime.epoch_steps)
            self.dataset.size_epochs(steps, trainer.accumulate_grad_batches)
            # Metrics are logged by the epoch, so Lightning's warning about this would mislead.
            trainer.log_every_n_steps = min(trainer.log_every_n_steps, len(self.dataset))
            self._resources.callback(self.reporter.close)
            self._resources.callback(state.detach)
            state.attach(self.dataset)
        return self.dataset

    def on_train_start(self) -> None:
        self._resources.enter_context(
            fast_cpu_path(self, self.runtime, self._optimization.flat.join)
        )
        notify(f"Using the {self.collection_path}.", logging.INFO)
        for logger in self.loggers:
            logger.log_hyperparams(flatten(self.settings))
        self.trainer.should_stop |= self.env_steps >= self.total_steps
        self.reporter.start(self.env_steps)

    def on_train_epoch_end(self) -> None:
        is_last = self.env_steps >= self.total_steps
        self.trainer.should_stop |= is_last
        self.reporter.finish_epoch(self, self.dataset.collector, self._state, is_last)

    def on_train_end(self) -> None:
        self._state.park()
        self.close()

    def close(self) -> None:
        """Close the environments. The end of a fit does this."""
        self._resources.close()

    # One update

    def on_cycle_start(self) -> None:
        """Called before each collection."""
        now = {
            key: value_at(s, self.env_steps, self.total_steps) for key, s in self.schedules.items()
        }
        rate = now["learning_rate"]
        self._optimization.set_rates(rate, now.get("critic_learning_rate", rate))
        self.reporter.metrics.record({f"schedule/{key}": value for key, value in now.items()})
        # A compiled loss would be compiled again for each new float.
        as_number = (
            (lambda x: torch.tensor(x, device=self.device)) if self.runtime.compile else float
        )
        self.now = {key: as_number(value) for key, value in now.items()}

    def transfer_batch_to_device(
        self, batch: Batch, device: torch.device, dataloader_idx: int
    ) -> Batch:
        """The dataset has moved it already, along with the rest of its cycle."""
        return batch

    def training_step(self, batch: Batch) -> Tensor:
        loss, metrics = self._loss(batch)
        self.reporter.metrics.record({"loss/total": loss, **metrics})
        if self._is_distributed:  # DDP waits for a gradient of every weight, used or not
            trained = (weight for weight in self.parameters() if weight.requires_grad)
            loss = loss + 0.0 * torch.stack([weight.view(-1)[0] for weight in trained]).sum()
        return loss

    # Lightning inspects this method at every update.
    training_step.__signature__ = inspect.signature(training_step)  # type: ignore[attr-defined]

    def optimizer_zero_grad(self, epoch: int, batch_idx: int, optimizer: Optimizer) -> None:
        self._optimization.flat.zero_gradients()

    def on_after_backward(self) -> None:
        self._optimization.flat.gather_gradients()

    def configure_gradient_clipping(
        self,
        optimizer: Optimizer,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
    ) -> None:
        for role in self.resting_roles():
            self._optimization.rest(role)
        norm = self._optimization.clip(gradient_clip_val, gradient_clip_algorithm == "value")
        self.reporter.metrics.record({"optimizer/gradient_norm": norm})

    # Checkpoints

    @contextmanager
    def without_replay(self) -> Iterator[None]:
        """Checkpoints saved in here leave out the replay buffer's contents."""
        self._saves_replay = False
        try:
            yield
        finally:
            self._saves_replay = True

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["hyper_parameters"] = self.settings
        resumable = "optimizer_states" in checkpoint
        checkpoint[SECTION] = {
            "format": FORMAT_VERSION,
            "algorithm": self.class_path,
            "env_steps": self.env_steps,
            "policy": describe_policy(self.policy),
            "ranks": self._state.snapshots(self._saves_replay) if resumable else [],
        }
        if self.init_args != self.settings:
            checkpoint[SECTION]["init_args"] = self.init_args

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self._trainer is None:  # `load_from_checkpoint` takes the weights alone
            return
        for key, (old, new) in check_resume(
            checkpoint, self.class_path, arguments_of(self)
        ).items():
            notify(f"{key} changes from {old} to {new}.", logging.INFO)
        self.close()
        self._state.load(
            checkpoint[SECTION]["ranks"], self.trainer.global_rank, self.trainer.world_size
        )
