"""A PettingZoo environment, parallel or turn by turn, of which there can be copies."""

import functools
import math
from collections.abc import Sequence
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
    Side,
    Turn,
    as_game,
    describe_view,
    holder_of,
    pettingzoo_types,
)
from rl_lightning.envs.multi_agent.lineup import Request, Seating, seat_agents
from rl_lightning.envs.multi_agent.tuples import TupleAgents
from rl_lightning.envs.source import (
    ActorLoader,
    EnvInfo,
    Source,
    TeamInfo,
    describe_spaces,
    entity_capacity,
)
from rl_lightning.envs.workers import with_workers
from rl_lightning.spaces.actions import Actions
from rl_lightning.spaces.fields import MASK
from rl_lightning.spaces.layout import Layout, find_mask, refuse_late_mask
from rl_lightning.spaces.teams import joined_spaces
from rl_lightning.spaces.values import UnfitValue, as_numbers

_TRIAL_GAMES, _TRIAL_MOVES, _MOVES_TO_FIND_RIVALS = 8, 400, 2_000


class _Trial(NamedTuple):
    turns: list[Turn]
    """Those of the policy's agents."""
    is_zero_sum: bool


class MultiAgentSource(Source):
    """The source for a PettingZoo game."""

    seating: Seating
    """Known once the source has described itself."""

    @staticmethod
    def accepts(made: object) -> bool:
        return isinstance(made, pettingzoo_types())

    def adopt(self, made: object) -> Any:
        return TupleAgents(made) if self.config.agents.from_tuples else made

    def describe(self, copy: Any, load_actor: ActorLoader) -> EnvInfo:
        config, game = self.config, as_game(copy)
        if config.max_action_change is not None:
            raise SettingError("env.max_action_change", "is not for a PettingZoo environment")
        seating = seat_agents(game, config.agents, load_actor)
        if config.workers and seating.plays_itself:
            cause = "self-play" if seating.self_play else "a turn-by-turn game"
            problem = f"should be 0: in {cause}, the policy also takes the other seats, in-process"
            raise SettingError("env.workers", problem)
        may_be_rivals = config.agents.opponents is None and not seating.opponents
        teams = seating.teams or {"": Side(seating.learners)}
        try:
            may_be_zero_sum = may_be_rivals and not seating.teams and len(seating.learners) == 2
            trials = {
                name: _try_out(game, seating, team.agents, may_be_zero_sum)
                for name, team in teams.items()
            }
            are_rivals = any(trial.is_zero_sum for trial in trials.values())
            if may_be_rivals and seating.teams:
                are_rivals = _have_opposite_rewards(game, seating)
            game.reset(0)
            about = {
                name: self._describe_team(copy, teams[name].agents, trials[name].turns)
                for name in teams
            }
        except SystemExit as error:
            raise exit_fault(error, config.name) from None
        except UnfitValue as error:
            raise UnfitValue(game.explained(error.what), error.row) from None
        self.seating = replace(
            seating,
            opponents=(seating.at_random,) if are_rivals else seating.opponents,
            teams={
                k: Side(x.agents, about[k].actions, about[k].mask_source)
                for k, x in seating.teams.items()
            },
        )
        by_team = {name: TeamInfo(teams[name].agents, info) for name, info in about.items()}
        return replace(
            _joined(by_team) if seating.teams else about[""],
            rows=config.num_envs * seating.rows_per_game,
            has_invalid_rows=seating.rows_per_game > 1,
        )

    def _describe_team(self, copy: Any, agents: Sequence[Agent], turns: list[Turn]) -> EnvInfo:
        config = self.config
        first = next(turn for turn in turns if not turn.is_last)
        mask_source = find_mask(None, first.observation, first.info)
        action_space = copy.action_space(first.agent)
        capacity = entity_capacity(config, action_space)
        fields, unsupported = describe_view(
            copy, agents, config.agents.identity, config.read_as, capacity
        )
        about = describe_spaces(
            spaces.Dict(), action_space, replace(config, read_as={}), mask_source
        )
        if about.mask_source is None and config.action_masks and about.actions.sizes:
            refuse_late_mask(turns[-1].info)
        is_masked = about.mask_source is not None
        return replace(
            about,
            fields=tuple(f for f in fields if not (is_masked and f.path[:1] == (MASK,))),
            unsupported=unsupported,
            reward_size=max(as_numbers(turn.reward, "the reward").size for turn in turns),
            info_keys=tuple({key: None for turn in turns for key in turn.info}),
            not_compiled_because="it has several agents",
            inexact_because="PettingZoo has no way to save a game in progress",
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
            learner=None if config.workers else learner,
            is_in_worker=bool(config.workers),
        )
        copies = range(rank * config.num_envs, (rank + 1) * config.num_envs)
        return with_workers(make, layout, copies, config.workers, seating.rows_per_game)

    def open_episodes(
        self, layout: Layout, episodes: int, copies: int, render_mode: str | None = None
    ) -> GameEpisodes:
        make = self.maker(render_mode)
        size = min(episodes, copies)
        metrics = self.config.info_metrics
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
        return super().outside_files() | {
            f"env.agents.fixed.{pattern}.checkpoint": actor.checksum()
            for pattern, player in players
            if isinstance(actor := next(iter(player.actors.values())), LearningActor)
        }

    def describe_path(self, info: EnvInfo) -> str:
        return f"{super().describe_path(info)} PettingZoo"

    def opponents(self) -> list[str]:
        return [each.name for each in self.seating.opponents]

    def describe_seats(self) -> str:
        """Say in one line who plays, for `check` and the start of a run."""
        seating = self.seating
        teams = {f"policy {name}": team.agents for name, team in seating.teams.items()}
        line = "The " + "; the ".join(
            f"{who} plays {', '.join(map(str, agents)):.200}"
            for who, agents in (teams or {"policy": seating.learners}).items()
        )
        if seating.plays_itself:
            others = "a pool of its past selves" if seating.self_play else "itself"
            line += f", learning in one seat a game with {others} in the rest"
        for player in seating.fixed:
            line += f"; {player.name} plays {', '.join(map(str, player.actors)):.200}"
        if seating.opponents:
            line += f"; evaluation is against {', '.join(self.opponents())}"
        return f"{line}."


def _joined(teams: dict[str, TeamInfo]) -> EnvInfo:
    each = [team.info for team in teams.values()]
    joined = joined_spaces({name: team.info.spaces for name, team in teams.items()})
    if len({info.reward_size for info in each}) > 1:
        raise InputError("the teams' rewards should have the same number of entries")
    return replace(
        each[0],
        fields=joined.fields,
        actions=Actions(joined.parts),
        mask_source=next((info.mask_source for info in each if info.mask_source), None),
        info_keys=tuple({key: None for info in each for key in info.info_keys}),
        teams=teams,
    )


def _random_moves(game: Game, seating: Seating, rng: np.random.Generator) -> list[Turn]:
    actions = seating.at_random.move([Request(turn, rng, {}) for turn in game.due.values()])
    return game.step(dict(zip(game.due, actions, strict=True)))


def _have_opposite_rewards(game: Game, seating: Seating) -> bool:
    """Return whether, in random play, one team gains at a step where another loses."""
    rng, moves = np.random.default_rng(0), 0
    while moves < _MOVES_TO_FIND_RIVALS:
        game.reset(moves := moves + 1)
        while game.due and (moves := moves + 1) < _MOVES_TO_FIND_RIVALS:
            rewards = {
                turn.agent: np.sum(turn.reward) for turn in _random_moves(game, seating, rng)
            }
            totals = [sum(rewards.get(agent, 0.0) for agent in side) for side in seating.sides]
            if min(totals) < 0 < max(totals):
                return True
        returns = {game.returns.get(agent) for agent in seating.learners}
        if len(returns) == 1 and any(returns):
            break  # they share their reward
    return False


def _try_out(game: Game, seating: Seating, agents: Sequence[Agent], tests_zero_sum: bool) -> _Trial:
    """Random moves until one of these agents' has an outcome, or for some games if need be."""
    rng = np.random.default_rng(0)
    turns, learners = list[Turn](), frozenset(agents)
    outcomes: list[list[float]] = []
    moves = 0
    moved = set[Agent]()
    has_outcome = False
    while moves < _TRIAL_MOVES and len(outcomes) < _TRIAL_GAMES * (1 if has_outcome else 50):
        latest = game.reset(len(outcomes))
        while True:
            ours = [turn for turn in latest if turn.agent in learners]
            has_outcome |= any(turn.agent in moved for turn in ours)
            turns += [turn._replace(info=dict(turn.info)) for turn in ours]
            if not game.due or moves >= _TRIAL_MOVES or (has_outcome and not tests_zero_sum):
                break
            moved |= game.due.keys()
            latest, moves = _random_moves(game, seating, rng), moves + 1
        outcomes.append([game.returns.get(agent, 0.0) for agent in agents])
        moved.clear()
        cancels = math.isclose(sum(outcomes[-1]), 0, abs_tol=1e-6)
        tests_zero_sum &= cancels
        if has_outcome and not tests_zero_sum:
            break
    if all(turn.is_last for turn in turns):
        raise InputError(f"none of the policy's agents had a turn in {moves} random moves")
    return _Trial(turns, tests_zero_sum and bool(np.any(outcomes)))
