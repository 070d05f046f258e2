"""`attach`: an ordinary run, for a simulator that owns the loop and calls the agent."""

import copy
import math
import os
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, cast

import gymnasium
import numpy as np
from lightning.pytorch import Callback, LightningModule, Trainer

from rl_lightning.config.command_line import load_config
from rl_lightning.config.sections import is_auto
from rl_lightning.core.errors import InputError, RunError, describe_error
from rl_lightning.core.signals import Halted
from rl_lightning.core.threads import Worker
from rl_lightning.core.validation import SettingError, flatten, qualified_name
from rl_lightning.engine.algorithm import Algorithm
from rl_lightning.envs.single.attached import CURRENT, AttachedEnv, attached
from rl_lightning.experience.collect.collector import Collector
from rl_lightning.runs.resuming import chosen_keys
from rl_lightning.runs.training import Outcome, train
from rl_lightning.settings.merge import merge
from rl_lightning.spaces.fields import MASK

_FINISHED, _CLOSED = object(), object()
_ONE_SIMULATOR = {"num_envs": 1, "workers": 0, "max_open": 1, "backend": "gymnasium", "kwargs": {}}


def _attached_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the config, with the simulator in place of its env, and with no evaluations."""
    settings = flatten(merged := merge({}, config))
    if is_auto(merged):
        raise InputError("attach cannot try auto.yaml's candidates; give one, as efficient.yaml")
    if "evaluation.every" in chosen_keys(config) and settings["model.init_args.evaluation.every"]:
        problem = "should be null under attach, which cannot start episodes to evaluate in"
        raise SettingError("model.evaluation.every", problem)
    for key in ("trainer.devices", "trainer.num_nodes"):
        if settings.get(key) not in (None, 1, "auto"):
            raise SettingError(key, "should be 1 under attach, as there is one simulator")
    env = _ONE_SIMULATOR | {"factory": qualified_name(attached)}
    own = copy.copy(cast(dict[str, Any], config))  # which still knows what came from packaged files
    own.clear()
    own |= merge(merged, {"model.env": env, "model.evaluation.every": None})
    return own


@contextmanager
def _simulators_draws_kept() -> Iterator[None]:
    """Restore the global generators, which a run seeds but the simulator may be using."""
    states = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


class _Hooks(Callback):
    """Tells the env what the run needs of it, and the run how the simulator has failed."""

    def __init__(self, env: AttachedEnv) -> None:
        self._env = env
        self.failure: Exception | None = None
        self.keep_acting: Callable[[bool], None] | None = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        algorithm = cast(Algorithm, pl_module)
        self._env.wanted_keys = tuple(key for key, _ in algorithm.env_layout().info_columns)
        if algorithm.env.step_seconds is None:
            size = algorithm.dataset.iteration_steps
            left = max(algorithm.total_steps - algorithm.env_steps, 0)
            self._env.steps_left = math.ceil(left / size) * size

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if (error := self.failure) is not None:
            raise RunError(f"the simulator raised {describe_error(error)}") from error

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not isinstance(collector := cast(Algorithm, pl_module).dataset.clock, Collector):
            raise InputError("this algorithm learns from data, so attach has nothing to give it")
        self.keep_acting = collector.outlive_fit()


class AttachedAgent:
    """The agent that `attach` gives. Its run trains in a thread, between the calls of `act`."""

    def __init__(
        self,
        observation_space: gymnasium.Space[Any],
        action_space: gymnasium.Space[Any],
        run: Callable[[Callback], Outcome],
    ) -> None:
        self.outcome: Outcome | None = None
        """What `train` returns, once the run has ended."""
        self._worker, self._run = Worker("training", self._train), run
        self._env = AttachedEnv(observation_space, action_space, self._worker.put)
        self._hooks = _Hooks(self._env)
        self._is_in_episode = self._has_begun = self._is_closed = self._has_failed = False

    @property
    def finished(self) -> bool:
        """Whether the run has ended. From then on, `act` is greedy and learns nothing."""
        return self.outcome is not None

    def act(
        self,
        observation: Any,
        reward: Any = None,
        terminated: bool = False,
        truncated: bool = False,
        info: Mapping[str, Any] | None = None,
    ) -> Any:
        """Return the next action, or None at an episode's end. An observation alone begins one."""
        ends = bool(terminated or truncated)
        self._check_order(begins=reward is None, ends=ends)
        if info and MASK in info and not (isinstance(observation, Mapping) and MASK in observation):
            raise InputError(f"under attach, {MASK} belongs in the observation, and not in info")
        message = (observation, reward, terminated, truncated, dict(info or {}))
        self._is_in_episode = not ends
        if ends:
            is_last = self._env.steps_left == 1
            self._env.inbox.put(copy.deepcopy(message))  # it is read after this call returns
            if is_last:
                self._take()
            return None
        if self._has_begun:
            return self._ask((observation,) if reward is None else message)
        self._has_begun = True
        with _simulators_draws_kept():
            return self._ask((observation,))

    def _check_order(self, *, begins: bool, ends: bool) -> None:
        if self._is_closed:
            raise InputError("this agent's with block has ended; load_policy gives its policy")
        if self._has_failed:
            self._take()
        if begins and ends:
            raise InputError("act needs the reward of the step that ends an episode")
        if begins and self._is_in_episode:
            raise InputError(
                "an episode is under way, so act needs a reward; to begin another, first end this "
                "one with terminated or truncated"
            )
        if not (begins or self._is_in_episode):
            raise InputError("no episode is under way; begin one with act(observation) alone")

    def _ask(self, message: tuple[Any, ...]) -> Any:
        self._env.inbox.put(message)
        while (reply := self._take()) is _FINISHED:
            pass
        return reply[0]

    def _take(self) -> Any:
        self._has_failed = True
        reply = self._worker.take()
        self._has_failed = False
        return reply

    def _train(self) -> None:
        CURRENT.set(self._env)
        self.outcome = self._run(self._hooks)
        needs_episode = self._env.steps_left == 0 and self._env.is_between_episodes
        self._env.steps_left = math.inf
        self._worker.put(_FINISHED)
        if self._hooks.keep_acting is not None:
            with suppress(Halted):
                self._hooks.keep_acting(needs_episode)
        self._worker.put(_CLOSED)

    def _open(self) -> None:
        with _simulators_draws_kept():
            self._worker.start()
            self._take()

    def _close(self, error: BaseException | None) -> None:
        """Stop the run, which saves its work, and raise any error that is still unseen."""
        self._is_closed = True
        self._hooks.failure = error if isinstance(error, Exception) else None
        self._env.inbox.put(None)
        self._worker.join()
        while error is None and not self._has_failed and self._take() is not _CLOSED:
            pass


@contextmanager
def attach(
    config: Mapping[str, Any] | str | os.PathLike[str],
    observation_space: gymnasium.Space[Any],
    action_space: gymnasium.Space[Any],
    *,
    callbacks: Sequence[Callback] = (),
    quiet: bool = False,
    trust_code: bool = False,
) -> Iterator[AttachedAgent]:
    """Train on a simulator that owns the loop. Leaving the block early saves the run, to resume.

    Args:
        config: As for `train`, or a config file. The simulator takes the place of its env.
        observation_space: Of what the simulator passes to `agent.act`.
        action_space: Of what it gets back.
        callbacks: As for `train`.
        quiet: Show no progress.
        trust_code: Run whatever classes the config inside a checkpoint names.
    """
    spaces = {"observation_space": observation_space, "action_space": action_space}
    for name, space in spaces.items():
        if not isinstance(space, gymnasium.Space):
            raise InputError(f"{name} should be a Gymnasium space, not {space!r:.60}")
    if not isinstance(config, Mapping):
        config = load_config(["--config", os.fspath(config)])
    whole = _attached_config(config)

    def run(hooks: Callback) -> Outcome:
        return train(whole, callbacks=[hooks, *callbacks], quiet=quiet, trust_code=trust_code)

    agent = AttachedAgent(observation_space, action_space, run)
    try:
        agent._open()
        yield agent
    except BaseException as error:
        agent._close(error)
        raise
    agent._close(None)
