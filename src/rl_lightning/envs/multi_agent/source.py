"""A PettingZoo environment, parallel or turn by turn, of which there can be copies."""

import functools
import math
from dataclasses import replace
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium import spaces

from rl_lightning.actors import LearningActor
from rl_lightning.core.errors import InputError
from rl_lightning.core.validation import SettingError
from rl_lightning.envs.env_batch import EnvBatch
from rl_lightning.envs.make import exit_fault
from rl_lightning.envs.multi_agent.game_batch import GameBatch, GameEpisodes, game_metric_names
from rl_lightning.envs.multi_agent.games import (
    Agent,
    Game,
    Turn,
    as_game,
    describe_view,
    holder_of,
    pettingzoo_types,
)
from rl_lightning.envs.multi_agent.lineup import Request, Seating, seat_agents
from rl_lightning.envs.source import ActorLoader, EnvInfo, Source, describe_spaces
from rl_lightning.envs.workers import with_workers
from rl_lightning.spaces.fields import MASK
from rl_lightning.spaces.layout import Layout, find_mask, refuse_late_mask
from rl_lightning.spaces.values import UnfitValue, as_numbers

_TRIAL_GAMES, _TRIAL_MOVES = 8, 400


class _Trial(NamedTuple):
    turns: list[Turn]
    """Those of the policy's agents."""
    is_zero_sum: bool


class MultiAgentSource(Source):
    seating: Seating
    """Known once the source has described itself."""

    @staticmethod
    def accepts(made: Any) -> bool:
        return isinstance(made, pettingzoo_types())

    def describe(self, copy: Any, load_actor: ActorLoader) -> EnvInfo:
        config, game = self.config, as_game(copy)
        if config.max_action_change is not None:
            raise SettingError("env.max_action_change", "is not for a PettingZoo environment")
        seating = seat_agents(game, config.agents, load_actor)
        if config.workers and seating.plays_itself:
            cause = "self-play" if seating.self_play else "a turn-by-turn game"
            problem = f"should be 0: in {cause}, the policy also takes the other seats, in-process"
            raise SettingError("env.workers", problem)
        may_be_rivals = len(seating.learners) == 2 and config.agents.opponents is None
        try:
            game.reset(0)
            view = describe_view(copy, seating.learners, config.agents.identity, config.read_as)
            turns, is_zero_sum = _try_out(game, seating, may_be_rivals and not seating.opponents)
        except SystemExit as error:
            raise exit_fault(error, config.name) from None
        except UnfitValue as error:
            raise UnfitValue(game.explained(error.what), error.row) from None
        self.seating = replace(seating, opponents=(seating.at_random,)) if is_zero_sum else seating

        first = next(turn for turn in turns if not turn.is_last)
        mask_source = find_mask(None, first.observation, first.info)
        action_space = copy.action_space(first.agent)
        about = describe_spaces(
            spaces.Dict(), action_space, replace(config, read_as={}), mask_source
        )
        if about.mask_source is None and config.action_masks and about.actions.sizes:
            refuse_late_mask(turns[-1].info)
        is_masked = about.mask_source is not None
        return replace(
            about,
            fields=tuple(f for f in view[0] if not (is_masked and f.path[:1] == (MASK,))),
            unsupported=view[1],
            reward_size=max(as_numbers(turn.reward, "the reward").size for turn in turns),
            info_keys=tuple({key: None for turn in turns for key in turn.info}),
            not_compiled_because="it has several agents",
            inexact_because="PettingZoo has no way to save a game in progress",
            rows=config.num_envs * seating.rows_per_game,
            has_invalid_rows=seating.rows_per_game > 1,
        )

    def open(
        self, info: EnvInfo, layout: Layout, rank: int = 0, learner: LearningActor | None = None
    ) -> EnvBatch:
        config, seating = self.config, self.seating
        make = functools.partial(
            GameBatch,
            self.maker(),
            layout,
            replace(seating, opponents=()),  # a worker would import torch to receive them
            info_metrics=config.info_metrics,
            learner=learner if seating.plays_itself else None,
        )
        copies = range(rank * config.num_envs, (rank + 1) * config.num_envs)
        return with_workers(make, layout, copies, config.workers, seating.rows_per_game)

    def open_episodes(
        self, layout: Layout, episodes: int, copies: int, render_mode: str | None = None
    ) -> GameEpisodes:
        make, size, metrics = (
            self.maker(render_mode),
            min(episodes, copies),
            self.config.info_metrics,
        )
        return GameEpisodes(make, layout, self.seating, size, metrics, render_mode)

    def holder_of(self, copy: Any, name: str) -> Any:
        return holder_of(copy, name)

    def spaces_of(self, copy: Any) -> tuple[gymnasium.Space[Any], gymnasium.Space[Any]]:
        agent = self.seating.learners[0]
        return copy.observation_space(agent), copy.action_space(agent)

    def metric_names(self, info: EnvInfo) -> list[str]:
        return [*super().metric_names(info), *game_metric_names(self.seating)]

    def outside_files(self) -> dict[str, int]:
        players = zip(self.config.agents.fixed, self.seating.fixed, strict=True)
        return {
            f"env.agents.fixed.{pattern}.checkpoint": actor.checksum()
            for pattern, player in players
            if isinstance(actor := next(iter(player.actors.values())), LearningActor)
        }

    def describe_path(self, info: EnvInfo) -> str:
        return f"{super().describe_path(info)} PettingZoo"

    def opponents(self) -> list[str]:
        return [each.name for each in self.seating.opponents]

    def describe_seats(self) -> str:
        """One line on who plays, for `check` and the start of a run."""
        seating = self.seating
        line = f"The policy plays {', '.join(map(str, seating.learners)):.200}"
        if seating.plays_itself:
            others = "a pool of its past selves" if seating.self_play else "itself"
            line += f", learning in one seat a game with {others} in the rest"
        for player in seating.fixed:
            line += f"; {player.name} plays {', '.join(map(str, player.actors)):.200}"
        if seating.opponents:
            line += f"; evaluation is against {', '.join(self.opponents())}"
        return f"{line}."


def _try_out(game: Game, seating: Seating, tests_zero_sum: bool) -> _Trial:
    """Random moves until one of the policy's has an outcome, or for some games if need be."""
    player, rng = seating.at_random, np.random.default_rng(0)
    turns, learners = list[Turn](), frozenset(seating.learners)
    outcomes: list[list[float]] = []
    moves, moved, has_outcome = 0, set[Agent](), False
    while moves < _TRIAL_MOVES and len(outcomes) < _TRIAL_GAMES * (1 if has_outcome else 50):
        latest = game.reset(len(outcomes))
        while True:
            ours = [turn for turn in latest if turn.agent in learners]
            has_outcome |= any(turn.agent in moved for turn in ours)
            turns += [turn._replace(info=dict(turn.info)) for turn in ours]
            if not game.due or moves >= _TRIAL_MOVES or (has_outcome and not tests_zero_sum):
                break
            moved |= game.due.keys()
            actions = player.move([Request(turn, rng, {}) for turn in game.due.values()])
            latest, moves = game.step(dict(zip(game.due, actions, strict=True))), moves + 1
        outcomes.append([game.returns.get(agent, 0.0) for agent in seating.learners])
        moved.clear()
        cancels = math.isclose(sum(outcomes[-1]), 0, abs_tol=1e-6)
        tests_zero_sum &= cancels
        if has_outcome and not tests_zero_sum:
            break
    if all(turn.is_last for turn in turns):
        raise InputError(f"none of the policy's agents had a turn in {moves} random moves")
    return _Trial(turns, tests_zero_sum and bool(np.any(outcomes)))
