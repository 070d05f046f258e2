"""Which agents the policy plays, and who plays the others."""

import fnmatch
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rl_lightning.core.errors import InputError
from rl_lightning.core.validation import SettingError, suggestion
from rl_lightning.envs.multi_agent.config import AgentsConfig, PlayerConfig, SelfPlayConfig
from rl_lightning.envs.multi_agent.games import Agent, Game
from rl_lightning.envs.multi_agent.players import Player, make_player
from rl_lightning.spaces.actions import describe_actions
from rl_lightning.spaces.fields import describe_observations


@dataclass(frozen=True)
class Seating:
    learners: tuple[Agent, ...]
    """The agents that the policy can play. They have the same spaces."""
    fixed: tuple[tuple[PlayerConfig, tuple[Agent, ...]], ...]
    takes_turns: bool
    self_play: SelfPlayConfig | None
    opponents: tuple[PlayerConfig, ...]
    """Of evaluation. With none, the policy takes all its seats there."""

    @property
    def rows_per_game(self) -> int:
        """All rows of a batch move at once, so a game of turns can give it only one."""
        return 1 if self.takes_turns or self.self_play else len(self.learners)

    @property
    def plays_itself(self) -> bool:
        """Whether copies of the policy take seats that give no samples."""
        return self.rows_per_game < len(self.learners)

    def fixed_players(self, env: Any) -> dict[Agent, Player]:
        players: dict[Agent, Player] = {}
        for config, agents in self.fixed:
            player = _player("env.agents.fixed", config, env, agents)
            players |= dict.fromkeys(agents, player)
        return players

    def opponent_players(self, env: Any) -> list[Player]:
        return [_player("env.agents.opponents", c, env, self.learners) for c in self.opponents]


def _player(setting: str, config: PlayerConfig, env: Any, agents: Sequence[Agent]) -> Player:
    try:
        return make_player(config, env, agents)
    except InputError as error:
        raise SettingError(setting, str(error)) from None


def seat_agents(game: Game, config: AgentsConfig) -> Seating:
    free, fixed = list(game.env.possible_agents), []
    for pattern, player in config.fixed.items():
        named = [a for a in free if str(a) == pattern or fnmatch.fnmatchcase(str(a), pattern)]
        if not named:
            problem = f"no agent is left for {pattern}; {suggestion(pattern, map(str, free))}"
            raise SettingError("env.agents.fixed", problem)
        fixed.append((player, tuple(named)))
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
    return Seating(tuple(free), tuple(fixed), game.takes_turns, config.self_play, opponents)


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
