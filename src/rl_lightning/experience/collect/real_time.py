"""Collecting in real time: a thread keeps acting, and the learner takes what it has played."""

import gc
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from rl_lightning.actors import Noise
from rl_lightning.core.distributed import notify
from rl_lightning.core.signals import Halted
from rl_lightning.core.threads import Worker
from rl_lightning.envs.single.pacing import LATE_SHARE
from rl_lightning.envs.source import EnvInfo
from rl_lightning.experience.collect.collector import Collector
from rl_lightning.experience.collect.rollout import Rollout, make_actor
from rl_lightning.experience.iterations import Mean
from rl_lightning.networks.customization import computed_weights
from rl_lightning.networks.policy import Policy, PolicyActor
from rl_lightning.spaces.fields import Arrays
from rl_lightning.spaces.values import Array

_SECONDS_BETWEEN_SWITCHES = 0.0003  # Python's own 5 ms would be the lateness of many a step
_TOLERATED_LATE_SHARE = 0.05


class _Follower(PolicyActor):
    """Acts from a copy of a policy, which takes up published weights between two steps."""

    def __init__(self, policy: Policy, info: EnvInfo) -> None:
        super().__init__(policy.frozen_copy())
        self._learned, self._actor = policy, make_actor(self.policy, info)
        weights = self.policy.state_dict().items()
        self._own = {key: x.numpy() for key, x in weights if not key.endswith(".remainder")}
        self._published = self._loaded = self._own
        self.is_stopped = False

    def publish(self) -> None:
        """Call from the learner's thread, between updates."""
        weights = self._learned.state_dict() | computed_weights(self._learned)
        self._published = {key: weights[key].numpy(force=True).copy() for key in self._own}

    def act(self, observations: Arrays, state: Array, noise: Noise | None) -> tuple[Array, Array]:
        if self.is_stopped:
            raise Halted
        if (published := self._published) is not self._loaded:
            for key, array in self._own.items():
                array[...] = published[key]
            self._actor.refresh()
            self._loaded = published
        return self._actor.act(observations, state, noise)


@contextmanager
def _responsive_interpreter() -> Iterator[None]:
    """Let the acting thread run on time.

    Both threads share Python's lock, which a full garbage collection holds for 100 ms.
    """
    interval = sys.getswitchinterval()
    was_frozen = gc.get_freeze_count() > 0
    sys.setswitchinterval(min(interval, _SECONDS_BETWEEN_SWITCHES))
    gc.freeze()
    try:
        yield
    finally:
        sys.setswitchinterval(interval)
        if not was_frozen:
            gc.unfreeze()


class RealTimeCollector(Collector):
    """A collector whose thread acts without pause, until it is halted or makes room."""

    actor: _Follower

    def __init__(self, policy: Policy, *args: Any, **kwargs: Any) -> None:
        self._worker: Worker | None = None
        self._while_acting = ExitStack()
        super().__init__(policy, *args, **kwargs)
        self.actor = _Follower(policy, self._info)
        self._random_share: np.ndarray | None = None
        self._backlog = self._late_steps = self._skipped_iterations = 0
        self._lateness: list[float] = []
        self._has_warned = False

    @property
    def is_behind(self) -> bool:
        return self._backlog > 0

    def _roll(self, steps: int, random_share: np.ndarray | None) -> Rollout:
        self.actor.publish()
        self._random_share = random_share
        worker = self._worker or self._start(steps)
        if self.is_behind:
            self._skipped_iterations += 1
        else:  # only what waits now is caught up on, so that updates always get their turn
            self._backlog = worker.waiting()
        self._backlog -= 1
        return worker.take()

    def _start(self, steps: int) -> Worker:
        envs, roll = self.rank_envs, super()._roll

        def keep_acting() -> None:
            while True:
                worker.put(roll(steps, self._random_share))

        self.actor.is_stopped = False
        if not self._has_acted:  # a first action takes long, and the first observation is stale
            envs.batch()
            self.actor.act(envs.observations, envs.memory, None)
            envs.restart()
        self._worker = worker = Worker("acting", keep_acting)
        self._while_acting.enter_context(_responsive_interpreter())
        worker.start()
        return worker

    @property
    def _has_acted(self) -> bool:
        return self._rolled_in is not None

    def restart_episodes_of(self, steps: int) -> None:
        """Do nothing, as a plant is not reset for the learner's sake."""

    def stop_acting(self) -> None:
        if self._worker is not None:
            self.actor.is_stopped = True
            self._worker.join()
            self._worker, self._backlog = None, 0
            self._while_acting.close()
            self._read_lateness()

    def make_room(self) -> None:
        self.stop_acting()
        super().make_room()

    def _read_lateness(self) -> None:
        if (batch := self.rank_envs.if_open) is not None:
            self._lateness += batch.call_one("take_lateness", ())

    def take_metrics(self) -> dict[str, Mean]:
        self._read_lateness()
        lateness, self._lateness = np.array(self._lateness or [0.0]), []
        assert self._info.source is not None
        is_late = lateness > LATE_SHARE * (self._info.source.config.step_seconds or 0)
        self._late_steps += int(is_late.sum())
        if is_late.mean() > _TOLERATED_LATE_SHARE and not self._has_warned:
            self._has_warned = True
            notify(
                f"{is_late.sum():,} of the last {len(is_late):,} steps began late, by up to "
                f"{1000 * lateness.max():,.0f} ms; env.step_seconds may be too short here."
            )
        metrics = {
            "late_steps": self._late_steps,
            "lateness_p99": float(np.quantile(lateness, 0.99)),
            "lateness_max": float(lateness.max()),
            "skipped_iterations": self._skipped_iterations,
        }
        return super().take_metrics() | {f"realtime/{k}": Mean(x, 1) for k, x in metrics.items()}

    def snapshot(self) -> dict[str, Any]:
        return super().snapshot() | {"real_time": (self._late_steps, self._skipped_iterations)}

    def restore(self, state: dict[str, Any]) -> str | None:
        self._late_steps, self._skipped_iterations = state["real_time"]
        return super().restore(state)
