"""What every algorithm shares: one environment, one dataset, one loss and one optimizer."""

import itertools
import logging
import math
import warnings
from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import IO, Any, Literal, Self

import torch
from lightning import LightningModule, Trainer
from torch.serialization import MAP_LOCATION

from rl_lightning.checkpoints.format import (
    FORMAT_VERSION,
    SECTION,
    bring_up_to_date,
    check_if_local,
)
from rl_lightning.checkpoints.loading import describe_policy, saved_spaces, saved_weights
from rl_lightning.checkpoints.overlay import SettingsFile
from rl_lightning.checkpoints.saved_settings import (
    GIVEN,
    Changes,
    check_resume,
    inherited_settings,
    save_arguments,
)
from rl_lightning.checkpoints.trust import sign
from rl_lightning.core.distributed import notify
from rl_lightning.core.errors import InputError
from rl_lightning.core.validation import SettingError, flatten, qualified_name
from rl_lightning.engine.config import OptimizerConfig, RuntimeConfig
from rl_lightning.engine.env_checks import (
    check_costs,
    inspect_and_check,
    on_run_device,
    say_how_env_is_used,
    without_compiled,
)
from rl_lightning.engine.learner import Batch
from rl_lightning.engine.lightning_internals import lift_default_epoch_limit
from rl_lightning.engine.reporting import Reporter, TrainingEvaluator
from rl_lightning.engine.resume import RankState, read_anywhere, restored_init_args
from rl_lightning.engine.selection import UpdatePath, choose_updater
from rl_lightning.engine.stepping import Stepping
from rl_lightning.engine.trainer_setup import (
    FirstCallback,
    check_callbacks,
    check_epochs,
    check_trainer,
    settle_matmul_precision,
    torch_settings,
)
from rl_lightning.engine.updaters import Fit
from rl_lightning.envs.batched.source import BatchedSource
from rl_lightning.envs.config import EnvLike, as_env_config, beside_controller
from rl_lightning.envs.env_batch import TrainingEnvs
from rl_lightning.envs.placement import simulators_on
from rl_lightning.envs.source import EnvInfo
from rl_lightning.evaluation.config import EvaluationConfig, with_limits
from rl_lightning.experience.collect.collector import Collector
from rl_lightning.experience.collect.real_time import RealTimeCollector
from rl_lightning.experience.collect.rollout import describe_path
from rl_lightning.experience.iterations import IterationDataset, WholeEpochs
from rl_lightning.experience.limits import Limits
from rl_lightning.fast.acting import is_small
from rl_lightning.functional.advantages import discount_for
from rl_lightning.networks.config import NetworkConfig
from rl_lightning.networks.customization import computed_weights
from rl_lightning.networks.heads import Head, HeadType
from rl_lightning.networks.normalization import RewardUnit
from rl_lightning.networks.policy import Policy
from rl_lightning.settings.arguments import arguments_of, keep_arguments
from rl_lightning.settings.encoding import saved_arguments
from rl_lightning.settings.merge import merge
from rl_lightning.spaces.controller import ControllerConfig
from rl_lightning.spaces.description import Spaces
from rl_lightning.spaces.layout import Layout
from rl_lightning.spaces.observations import describe_readings

_LONGEST_AUTO_HORIZON = 100
_CALLS_IN_AN_EPOCH, _FEWEST_EPOCHS = 256, 20
_HOW_TO_GIVE = "pass it to load_from_checkpoint, as in env={'kwargs': {NAME: VALUE}} or env=FACTORY"


class Algorithm(Stepping[Batch]):
    """The base of every algorithm.

    A subclass builds `policy` and its other networks, and defines `loss`.
    """

    policy: Policy
    default_num_envs = 1
    """For an `env` that is only an id or a factory."""
    head_class: type[Any] = Head
    """The kind of head that the loss needs."""
    trains_teams = False
    warms_up_with_policy = False
    """Set before a fit whose first weights are worth acting on; else any warm-up is random."""
    reward_unit: RewardUnit | None
    """With `network.unit_free`, batches hold rewards as multiples of this."""
    _trained_spaces: Spaces | None = None

    # These exist from the start of a fit.
    dataset: IterationDataset[Batch]
    reporter: Reporter
    update_path: UpdatePath

    def __init_subclass__(cls, **kwargs: object) -> None:
        super().__init_subclass__(**kwargs)
        if cls.__init__ is not Algorithm.__init__:
            keep_arguments(cls)

    def __init__(
        self,
        env: EnvLike,
        total_steps: int,
        gamma: float | Literal["auto"],
        optimizer: OptimizerConfig,
        evaluation: EvaluationConfig,
        runtime: RuntimeConfig,
        limits: Mapping[str, float] | None = None,
        controller: ControllerConfig | None = None,
    ) -> None:
        super().__init__(optimizer, total_steps)
        self.env = as_env_config(env, self.default_num_envs)
        arguments_of(self).settle("env", env, self.env)
        arguments_of(self).settle("evaluation", evaluation, evaluation)
        self.limits = Limits(limits) if limits else None
        self.evaluation = with_limits(evaluation, limits)
        self.runtime = runtime
        saved_arguments(arguments_of(self))  # now, as an environment may change its kwargs
        self.env = beside_controller(self.env, controller)
        self.warms_up_with_policy |= controller is not None
        if gamma == "auto" and self.env.duration is not None:
            raise SettingError("gamma", "should be a number, for one unit of env.duration's time")
        network = arguments_of(self).values.get("network")
        self.env_info = self.inspect_source().choosing_from(getattr(network, "choose_from", None))
        horizon = min((self.env_info.max_episode_steps or math.inf) / 5, _LONGEST_AUTO_HORIZON)
        self.gamma = discount_for(horizon) if gamma == "auto" else gamma
        if self._trained_spaces is not None:
            self.env_info = self.env_info.as_trained(self._trained_spaces, self.env.read_as)
        if self.env_info.source is not None:  # a batch's own size replaces `num_envs`
            self.env = replace(self.env, num_envs=self.env_info.source.config.num_envs)
        if reason := self.why_not(self.env_info):
            raise InputError(f"{type(self).__name__} cannot train on {self.env.name}: {reason}")
        if self.limits:
            self.rule_out_compiled("the compiled version has no info for limits to read")
        self.rank_state = RankState(seed=int(torch.randint(2**31, (), device="cpu")))
        self._first_callback = FirstCallback()
        self._resources = ExitStack()
        self.reward_unit = None

    # Building

    @classmethod
    def unfit_for(cls, info: EnvInfo) -> str | None:
        """Return why this algorithm cannot serve an environment, and which can."""
        return None

    @classmethod
    def why_not(cls, info: EnvInfo) -> str | None:
        """Return why this algorithm cannot train on an environment, or None if it can."""
        if info.teams and not cls.trains_teams:
            agent = list(info.teams.values())[-1].agents[0]
            return (
                f"{', '.join(info.teams):.200} need a policy each, which PPO and A2C train; "
                f"or give a side to a fixed player, as in env.agents.fixed: {{{agent}: random}}"
            )
        return cls.unfit_for(info)

    @abstractmethod
    def make_dataset(self) -> IterationDataset[Batch]:
        """Build the dataset whose iterations collect experience and yield batches."""

    def inspect_source(self) -> EnvInfo:
        """Describe what the experience will come from."""
        return inspect_and_check(self.env, self.evaluation)

    def open_collector(self) -> Collector:
        """Open this rank's training environments, which are closed when the fit ends."""
        policy, info, trainer = self.policy, self.env_info, self.trainer
        say_how_env_is_used(info, policy)
        collector_class = Collector if self.env.step_seconds is None else RealTimeCollector
        collector = collector_class(
            policy,
            self.env,
            info,
            self.env_layout(),
            self.rank_state.seed,
            rank=trainer.global_rank,
            world_size=trainer.world_size,
            total_steps=self.total_steps,
            limits=self.limits,
        )
        return self._resources.enter_context(closing(collector))

    def _make_evaluator(self) -> TrainingEvaluator:
        return TrainingEvaluator(
            self.policy,
            self.env,
            self.env_info,
            self.evaluation,
            self.rank_state.seed,
            self.trainer,
        )

    def rule_out_compiled(self, reason: str) -> None:
        """Use the Python environment and not its numba version, for this reason."""
        self.env_info = without_compiled(self.env, self.env_info, reason)

    def make_policy(
        self, network: NetworkConfig, head: type[HeadType], info: EnvInfo | None = None
    ) -> Policy[HeadType]:
        """Build a policy for the environment's spaces, with this kind of head."""
        info = info or self.env_info
        fields = info.select_fields(network.observation_keys)
        self.reward_unit = RewardUnit() if network.unit_free else None
        return Policy(fields, info.actions.parts, network, head, info.mask_source is not None)

    def env_layout(self) -> Layout:
        """Return what training reads from each step of the environment."""
        info = self.env_info
        return replace(
            info.layout(self.policy.fields, self.policy.actions),
            info_rewards=self.limits.keys if self.limits else (),
            refuses_masks=self.env.action_masks and bool(info.actions.sizes),
            duration=self.env.duration,
        )

    def refuse_with_controller(self, settings: Mapping[str, object]) -> None:
        """Refuse any of these that is set, by its key, if the policy corrects a controller."""
        for key, value in settings.items():
            if value is not None and self.env.controller is not None:
                raise SettingError(key, "cannot be combined with controller")

    # What callbacks may read

    @property
    def settings(self) -> dict[str, Any]:
        """All of its settings, as plain data."""
        return saved_arguments(arguments_of(self)).settings

    @property
    def init_args(self) -> dict[str, Any]:
        """The settings that the constructor takes, which a subclass may have made fewer."""
        return saved_arguments(arguments_of(self)).init_args

    @property
    def class_path(self) -> str:
        """The name by which a config refers to its class."""
        cls = type(self)
        return f"rl_lightning.{cls.__name__}" if self.is_built_in else qualified_name(cls)

    @property
    def env_steps(self) -> int:
        """The env steps so far, over all envs and ranks."""
        return self.rank_state.env_steps

    @property
    def value_unit(self) -> float:
        """The return that a critic's output of 1 stands for."""
        return float(self.reward_unit.size) if self.reward_unit else 1.0

    @property
    def envs(self) -> TrainingEnvs:
        """This rank's training envs during a fit, with `call`, `get_attr` and `set_attr`."""
        if self.rank_state.dataset is None:
            raise InputError("the training envs are open only during a fit, from on_train_start")
        return self.dataset.clock.envs

    @property
    def collection_path(self) -> str:
        """How experience is collected, in words."""
        return describe_path(self.policy, self.env_info)

    # The start of a fit

    @LightningModule.trainer.setter  # type: ignore[attr-defined]
    def trainer(self, trainer: Trainer | None) -> None:
        LightningModule.trainer.fset(self, trainer)  # type: ignore[attr-defined]
        if trainer is not None:  # no hook comes early enough for these
            check_callbacks(trainer, self)
            settle_matmul_precision()
            lift_default_epoch_limit(trainer)

    def setup(self, stage: str) -> None:
        if stage != "fit":
            return
        check_trainer(self.trainer)
        device = self.trainer.strategy.root_device
        # Lightning's own use of torch, which a user can do nothing about.
        warnings.filterwarnings("ignore", r"`isinstance\(treespec, LeafSpec\)` is deprecated")
        vars(self).pop("optimization", None)
        self._first_callback = FirstCallback()
        has_own_validation = type(self).validation_step is not Algorithm.validation_step
        self._first_callback.install(self.trainer, has_own_validation)
        self._first_callback.keep_until_teardown(
            torch_settings(self.runtime, is_small(self.policy), device)
        )
        self._first_callback.keep_until_teardown(simulators_on(device))
        self.env_info = on_run_device(self.env, self.env_info)

    def train_dataloader(self) -> Iterable[object]:
        """Return the dataset itself, as a DataLoader's workers would act with stale weights."""
        trainer, state = self.trainer, self.rank_state
        if state.dataset is None:
            self._open_fit()
        self.update_path = choose_updater(
            self,
            self.runtime.compile,
            began_compiled=state.compiles,
            updates=self.dataset.planned_updates,
            is_small=is_small(self.policy),
        )
        state.compiles = self.update_path.is_compiled
        batches = WholeEpochs(self.dataset) if self.update_path.takes_whole_epochs else self.dataset
        # Metrics are logged by the epoch, so Lightning's warning about this would mislead.
        trainer.log_every_n_steps = min(trainer.log_every_n_steps, len(batches))
        return batches

    def _open_fit(self) -> None:
        trainer, state, config = self.trainer, self.rank_state, self.evaluation
        evaluator = None
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            trained = self.limits.keys if self.limits else ()
            check_costs(self.env, self.env_info, config, trained, self.policy)
            if config.every is not None:
                evaluator = self._resources.enter_context(closing(self._make_evaluator()))
                evaluator.rehearse()
            self.reporter = Reporter(self, state, self.env, config, self.total_steps, evaluator)
            state.begin(trainer.global_rank, trainer.world_size)
            self.dataset = self.make_dataset()
            on_failure.pop_all()
        self.dataset.on_iteration_start = self._start_iteration
        if self.limits:
            self.limits.updates_per_iteration = self.dataset.updates_per_iteration
        steps = min(self.runtime.epoch_steps, config.interval or self.runtime.epoch_steps)
        if self.env_info.is_wide and self.env_info.device != "cpu":
            # A GPU makes an iteration in less time than the end of an epoch takes.
            longest = self.total_steps // _FEWEST_EPOCHS
            steps = max(steps, min(_CALLS_IN_AN_EPOCH * self.dataset.clock.stride, longest))
        self.dataset.size_epochs(steps, trainer.accumulate_grad_batches)
        self._resources.callback(setattr, state, "dataset", None)
        state.attach(self.dataset)

    def on_train_start(self) -> None:
        trainer = self.trainer
        check_epochs(trainer, trainer.current_epoch + self.dataset.epochs_left)
        self._adopt_optimizer()
        fit = Fit(self, self.optimization, self.dataset, self.reporter.metrics)
        self.updater = self.update_path.make(fit)
        self.updater.start(self._resources)
        notify(f"Using the {self.collection_path}.", logging.INFO)
        notify(f"Using {self.update_path.description}.", logging.INFO)
        if self.env.factory is not None and isinstance(self.env_info.source, BatchedSource):
            size = f"The factory's batch has {self.env.num_envs:,} envs, whatever env.num_envs is"
            notify(f"{size}; its arguments are in env.kwargs.", logging.INFO)
        fields = self.env_layout().fields
        seen = {field.key for field in self.policy.fields}
        notify(describe_readings(fields), logging.INFO)
        if unseen := [field.key for field in fields if field.key not in seen]:
            notify(f"The policy itself does not read {', '.join(unseen)}.", logging.INFO)
        if warning := saved_arguments(arguments_of(self)).warning:
            notify(warning)
        for logger in self.loggers:
            logger.log_hyperparams(flatten(self.settings))
        trainer.should_stop |= self.env_steps >= self.total_steps
        self.reporter.start(self.env_steps)

    # Iterations, and the end

    def _start_iteration(self, is_first_of_epoch: bool) -> None:
        if is_first_of_epoch:
            self.rank_state.is_resumable = False
            self.updater.start_epoch()
        self.on_cycle_start()

    def on_cycle_start(self) -> None:
        """Update the scheduled values in `self.now`. It runs before each iteration's collection."""
        now = self.follow_schedules()
        self.reporter.metrics.record({f"schedule/{key}": value for key, value in now.items()})
        self.now.update(self.updater.scheduled(now))

    def epoch_metrics(self) -> dict[str, float]:
        """Return more to log, measured after an epoch's last update."""
        return {}

    def report_epoch(self) -> None:
        """Check, evaluate and log at an epoch's end.

        `FirstCallback` calls this, as Lightning's own hook would come after the callbacks'.
        """
        self.updater.end_epoch()
        self.reporter.finish_epoch(self.dataset.clock, self.epoch_metrics, self.value_unit)

    def on_train_end(self) -> None:
        self.rank_state.capture()
        self.close()

    def close(self) -> None:
        """Close the environments. The end of a fit does this."""
        self._resources.close()
        if self.env_info.source is not None:
            self.env_info.source.close()

    # `trainer.validate` and `trainer.test` score the policy, as one batch.

    def val_dataloader(self) -> Iterable[int]:
        return range(1)

    def validation_step(self, batch: int) -> None:
        with simulators_on(self.device), closing(self._make_evaluator()) as evaluator:
            self.log_dict(evaluator.score(), batch_size=1)

    test_dataloader, test_step = val_dataloader, validation_step

    # Checkpoints

    def without_replay(self) -> AbstractContextManager[None]:
        """Return a context in which checkpoints leave out the replay buffer's contents."""
        return self.rank_state.without_replay()

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._first_callback.restore_trained_weights(checkpoint)
        checkpoint[SECTION] = section = {
            "format": FORMAT_VERSION,
            "algorithm": self.class_path,
            "env_steps": self.env_steps,
            "policy": describe_policy(self.policy),
            "value_unit": self.value_unit,
            "outside_files": self.outside_files(),
            "ranks": self.rank_state.snapshots() if "optimizer_states" in checkpoint else [],
        }
        save_arguments(checkpoint, saved_arguments(arguments_of(self)))
        section |= {
            "computed_weights": computed_weights(self.policy),
            "frozen_parts": list(self.rank_state.frozen_parts),
            "has_parent": self.warms_up_with_policy,
            GIVEN: sorted(arguments_of(self).given),
        }
        sign(checkpoint)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        bring_up_to_date(checkpoint, "the checkpoint")
        trainer = None
        with suppress(RuntimeError):  # it has none
            trainer = self.trainer
        if trainer is not None:
            check_if_local(trainer.ckpt_path)
        resumes = trainer is not None and trainer.state.fn == "fit"
        if (arranged := self.arranged_for(checkpoint, resumes=trainer is not None)) is not self:
            if trainer is not None:
                self._first_callback.teardown(trainer, self, "fit")
            vars(self).update(vars(arranged))  # the caller holds this object, and not that one
            self.trainer = trainer
            if trainer is not None:
                self.setup(trainer.state.fn or "fit")
        if trainer is None or not resumes:  # anything else takes the weights alone
            return
        changes = self.changes_on_resume(checkpoint)
        for key, (old, new) in changes.items():
            notify(f"{key} changes from {old} to {new}.", logging.INFO)
        self.warms_up_with_policy |= checkpoint[SECTION]["has_parent"]
        if frozen := checkpoint[SECTION]["frozen_parts"]:
            self.freeze_parts(frozen)
        self._resources.close()
        self.rank_state.load(checkpoint[SECTION]["ranks"], trainer.global_rank, trainer.world_size)

    def outside_files(self) -> dict[str, int]:
        """Return a checksum of each file that training reads, by the setting that names it."""
        return {} if self.env_info.source is None else self.env_info.source.outside_files()

    def changes_on_resume(self, checkpoint: Mapping[str, Any]) -> Changes:
        """Return the settings that differ from a checkpoint's, and refuse any that may not."""
        return check_resume(checkpoint, self.class_path, arguments_of(self), self.outside_files())

    def arranged_for(self, checkpoint: Mapping[str, Any], *, resumes: bool = False) -> Self:
        """Return itself, or a new algorithm if a checkpoint reads the spaces in another way.

        One that `resumes` also keeps the defaults that the run began with.
        """
        trained, arguments = saved_spaces(checkpoint), arguments_of(self)
        is_its_run = resumes and checkpoint[SECTION]["algorithm"] == self.class_path
        inherited = inherited_settings(checkpoint, arguments) if is_its_run else {}
        if not inherited and self.env_info.as_trained(trained, self.env.read_as) is self.env_info:
            return self
        if inherited:
            notify(f"This run keeps the {', '.join(inherited)} that it began with.", logging.INFO)
        self.close()
        other = type(self).__new__(type(self))
        other._trained_spaces = trained
        changes = {f"model.init_args.{key}": value for key, value in inherited.items()}
        config = merge({"model": {"init_args": arguments.init_args}}, changes)
        other.__init__(**config["model"]["init_args"])  # type: ignore[misc]
        arguments_of(other).given = arguments.given
        return other

    def freeze_parts(self, frozen_parts: Sequence[str]) -> None:
        """Freeze parts of the policy's network for the whole of a run."""
        self.rank_state.frozen_parts = tuple(frozen_parts)
        for policy, part in itertools.product(self.policy.each(), frozen_parts):
            # In eval mode, so that a custom encoder's batch statistics stand still too.
            policy.network.get_submodule(part).requires_grad_(False).eval()

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls,
        checkpoint_path: str | Path | IO[bytes],
        map_location: MAP_LOCATION = None,
        hparams_file: str | Path | None = None,
        strict: bool | None = None,
        weights_only: bool | None = None,
        *,
        trust_code: bool = False,
        **given: object,
    ) -> Self:
        """Rebuild the algorithm with a checkpoint's settings and weights.

        Nothing is ever unpickled.
        """
        checkpoint, name = read_anywhere(checkpoint_path, map_location)
        file = SettingsFile(checkpoint, name, trust_code, _HOW_TO_GIVE)
        algorithm = cls(**restored_init_args(cls, file, hparams_file, given))
        algorithm.on_load_checkpoint(checkpoint)
        weights = checkpoint["state_dict"]
        if weights.keys() != algorithm.state_dict().keys():  # it was pruned or parametrised
            weights = saved_weights(checkpoint)
        algorithm.load_state_dict(weights, strict=strict is not False)
        return algorithm.to(next(iter(weights.values())).device)
