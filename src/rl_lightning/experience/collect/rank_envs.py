"""One rank's training environments: open, set aside for an evaluation, saved and restored."""

from dataclasses import replace
from typing import Any

import numpy as np

from rl_lightning.actors import LearningActor
from rl_lightning.core.distributed import gather
from rl_lightning.core.randomness import globals_preserved
from rl_lightning.envs.curriculum import Curriculum
from rl_lightning.envs.env_batch import EnvBatch
from rl_lightning.envs.handle import TrainingEnvs
from rl_lightning.envs.source import SEED_LIMIT, EnvInfo
from rl_lightning.experience.collect.episode_stats import EpisodeStats
from rl_lightning.experience.collect.rollout import Rollout
from rl_lightning.experience.iterations import Clock
from rl_lightning.gate import Gate, without_originals
from rl_lightning.spaces.layout import Layout
from rl_lightning.spaces.values import Array, as_numbers


class RankEnvs:
    """One rank's training envs, with each row's latest observation and hidden state."""

    def __init__(
        self,
        clock: Clock,
        info: EnvInfo,
        layout: Layout,
        learner: LearningActor,
        curriculum: Curriculum,
        stats: EpisodeStats,
        *,
        rank: int,
        world_size: int,
    ) -> None:
        assert info.source is not None
        self._source, self._info, self._layout, self._clock = info.source, info, layout, clock
        self._learner, self._rank, self._curriculum, self._stats = learner, rank, curriculum, stats
        self.handle = TrainingEnvs(self.batch, info.source.config.num_envs)
        self.observations: dict[str, Array] = {}
        self.memory: Array = None
        """The actor's state."""
        self.gate = Gate(layout.actions, info.rows)
        self.restarted = False
        """Whether episodes were abandoned since the last rollout."""
        self._is_crowded = info.source.spare_copies(info, world_size) == 0
        self._batch: EnvBatch | None = None
        self._spare: EnvBatch | None = None
        self._set_aside: dict[str, Any] | None = None
        """The state of the environments while they are closed for another's turn."""

    @property
    def if_open(self) -> EnvBatch | None:
        """The batch of envs, or None while it is closed."""
        return self._batch

    def batch(self) -> EnvBatch:
        """Return the batch of envs, and open it if need be."""
        if self._batch is None:
            self._batch = self._source.open(self._info, self._layout, self._rank, self._learner)
            self._curriculum.check_attributes(self._batch)
            self.apply_curriculum(again=True)
            state, self._set_aside = self._set_aside, None
            if state is None:
                self._start_episodes()
                return self._batch
            with globals_preserved():
                self.handle.assign_again()
                if state["episodes"] is not None:  # an environment is restored after a reset
                    self._batch.reset([0] * self._info.rows)
                self.restarted = self.restore(state) is not None
        return self._batch

    def restart(self) -> None:
        """Abandon the episodes in progress, and start new ones."""
        self._start_episodes()
        self.restarted = True

    def _start_episodes(self) -> None:
        batch, rows, actions = self.batch(), self._info.rows, self._layout.actions
        first = batch.reset(self._clock.rng.integers(SEED_LIMIT, size=rows).tolist())
        self.gate = Gate(actions, rows, batch.own)
        self.observations = without_originals(self.gate.show(first))
        self.memory = batch.own(self._learner.initial_state(rows))
        self._stats.start_episodes(are_whole=batch.starts_whole)
        self._has_ended: Array = False
        self._steps_played = 0

    def carry_on_from(self, rollout: Rollout) -> None:
        """Keep a rollout's last observations as the start of the next."""
        is_array = isinstance(self.memory, np.ndarray)
        self.observations = {
            key: rows.numpy()[-1].copy() if is_array else rows[-1].clone()
            for key, rows in rollout.observations.items()
        }
        if self._is_crowded:
            self._has_ended = rollout.ended.any(0) | self._has_ended
            self._steps_played += len(rollout.ended)

    def apply_curriculum(self, *, again: bool = False) -> None:
        """Set the envs' scheduled attributes for the present step."""
        steps = self._clock.env_steps
        self._curriculum.apply(self.batch(), self.handle.num_envs, steps, again=again)

    def call_spare(self, name: str, *args: object) -> Any:
        """Call a method that may change its env, on a spare copy unless none may open."""
        source = self._source
        if source.config.max_open is not None:
            return self.handle.call_first(name, *args)
        count = source.config.num_envs if source.copies(self._info) == 1 else 1
        if self._spare is None:
            with globals_preserved():
                one = type(source)(replace(source.config, num_envs=count, workers=0))
                self._spare = one.open(self._info, self._layout)
                self._spare.reset([0] * count)
        assigned = {key: values[0] for key, values in self.handle.assigned.items()}
        for key, value in (assigned | self._curriculum.applied).items():
            self._spare.set_attr(key, [value] * count)
        return self._spare.call_one(name, args)

    def can_make_room(self, longest_episode: int) -> bool:
        """Return whether closing the envs for an evaluation would spare their episodes enough."""
        if not self._is_crowded or self._info.inexact_because is None:
            return True
        have_ended = self._steps_played > 0 and bool(self._has_ended.all())
        return all(gather(have_ended or self._steps_played >= longest_episode))

    def make_room(self) -> None:
        """Save and close the envs, if `env.max_open` leaves no copy for an evaluation."""
        if self._is_crowded and self._batch is not None:
            self._stats.add_reports(self._batch.take_columns())
            self._set_aside = self.snapshot()
            self.close()

    def snapshot(self) -> dict[str, Any]:
        """Return the envs' state, with the episodes in progress if they can be saved."""
        if self._set_aside is not None:
            return self._set_aside
        batch, episodes = self.batch(), None
        if self._info.inexact_because is None:
            episodes = {
                "compiled": self._info.compiled is not None,
                "envs": batch.snapshot(),
                "observations": {key: as_numbers(x, key) for key, x in self.observations.items()},
                "memory": as_numbers(self.memory, "the memory").copy(),
                **self._stats.snapshot(),
            }
            if self._layout.actions.controller is not None:
                episodes["controllers"] = self.gate.state_dict()
        return {"episodes": episodes, "batch": batch.state_dict()}

    def restore(self, state: dict[str, Any]) -> str | None:
        """Restore a snapshot. Returns the reason if episodes had to start afresh."""
        batch, episodes = self.batch(), state["episodes"]
        if state["batch"] is not None:
            batch.load_state_dict(state["batch"])
        if episodes is None or episodes["compiled"] != (self._info.compiled is not None):
            self._start_episodes()
            return self._info.inexact_because or "the checkpoint is from another kind of collector"
        batch.restore(episodes["envs"])
        self.apply_curriculum(again=True)  # an environment's own state may hold older values
        self.observations = {key: batch.own(x) for key, x in episodes["observations"].items()}
        self.memory = batch.own(episodes["memory"].copy())
        if self._layout.actions.controller is not None:
            self.gate.load_state_dict(episodes["controllers"])
        self._stats.restore(episodes["totals"], episodes["is_first"])
        return None

    def close(self) -> None:
        """Close the envs."""
        batches, self._batch, self._spare = (self._batch, self._spare), None, None
        for batch in filter(None, batches):
            batch.close()
