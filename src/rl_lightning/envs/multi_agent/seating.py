"""Which agents the policy plays, and who plays the others."""

import fnmatch
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rl_lightning.core.errors import InputError
from rl_lightning.core.validation import SettingError, suggestion
from rl_lightning.envs.multi_agent.config import AgentsConfig, PlayerConfig, SelfPlayConfig
from rl_lightning.envs.multi_agent.games import Agent, Game
from rl_lightning.envs.multi_agent.players import Player, make_player
from rl_lightning.envs.source import ActorLoader
from rl_lightning.spaces.actions import describe_actions
from rl_lightning.spaces.fields import describe_observations


@dataclass(frozen=True)
class Seating:
    learners: tuple[Agent, ...]
    """The agents that the policy can play. They have the same spaces."""
    fixed: tuple[Player, ...]
    at_random: Player
    """Of every agent, for opening moves and trials."""
    takes_turns: bool
    self_play: SelfPlayConfig | None
    opponents: tuple[Player, ...]
    """Of evaluation. With none, the policy takes all its seats there."""

    @property
    def rows_per_game(self) -> int:
        """All rows of a batch move at once, so a game of turns can give it only one."""
        return 1 if self.takes_turns or self.self_play else len(self.learners)

    @property
    def plays_itself(self) -> bool:
        """Whether copies of the policy take seats that give no samples."""
        return self.rows_per_game < len(self.learners)

    @functools.cached_property
    def fixed_by_agent(self) -> dict[Agent, Player]:
        return {agent: player for player in self.fixed for agent in player.actors}


def seat_agents(game: Game, config: AgentsConfig, load_actor: ActorLoader) -> Seating:
    def player_of(key: str, player: PlayerConfig, agents: Sequence[Agent]) -> Player:
        try:
            return make_player(player, game.env, agents, load_actor)
        except InputError as error:
            raise SettingError(f"env.agents.{key}", str(error)) from None

    free, fixed = list(game.env.possible_agents), []
    for pattern, player in config.fixed.items():
        named = [a for a in free if str(a) == pattern or fnmatch.fnmatchcase(str(a), pattern)]
        if not named:
            problem = f"no agent is left for {pattern}; {suggestion(pattern, map(str, free))}"
            raise SettingError("env.agents.fixed", problem)
        fixed.append(player_of("fixed", player, named))
        free = [agent for agent in free if agent not in named]
    if not free:
        raise SettingError("env.agents.fixed", "leaves no agent for the policy to play")
    _check_same_spaces(game.env, free)
    for name in ("self_play", "opponents"):
        if getattr(config, name) and len(free) < 2:
            problem = f"needs two agents that the policy can play, but there is only {free[0]}"
            raise SettingError(f"env.agents.{name}", problem)
    default = (PlayerConfig(),) if config.self_play else ()
    opponents = default if config.opponents is None else config.opponents
    return Seating(
        learners=tuple(free),
        fixed=tuple(fixed),
        at_random=make_player(PlayerConfig(), game.env, game.env.possible_agents, load_actor),
        takes_turns=game.takes_turns,
        self_play=config.self_play,
        opponents=tuple(player_of("opponents", each, free) for each in opponents),
    )


def _check_same_spaces(env: Any, agents: Sequence[Agent]) -> None:
    def spaces_of(agent: Agent) -> tuple[Any, Any]:
        observations = describe_observations(env.observation_space(agent))
        return observations, describe_actions(env.action_space(agent))

    first = spaces_of(agents[0])
    if others := [str(agent) for agent in agents[1:] if spaces_of(agent) != first]:
        raise InputError(
            f"a run trains one policy, but the spaces of {', '.join(others):.200} differ from "
            f"{agents[0]}'s; give one side to a fixed player, as in env.agents.fixed: "
            f"{{{others[0]}: random}}, or a .ckpt file or a function in place of random"
        )
