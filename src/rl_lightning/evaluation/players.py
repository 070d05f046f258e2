"""A player is a policy, a checkpoint, a function, `random`, `constant` or `controller`."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from rl_lightning.actors import Actor, FunctionActor, Noise, RandomActor
from rl_lightning.checkpoints.loading import load_policy
from rl_lightning.core.components import check_call, import_object
from rl_lightning.core.distributed import notify
from rl_lightning.core.errors import InputError
from rl_lightning.core.output import free_name
from rl_lightning.core.randomness import (
    global_states,
    globals_preserved,
    seed_globals,
    set_global_states,
)
from rl_lightning.envs.config import PlayerConfig
from rl_lightning.envs.source import SEED_LIMIT, EnvInfo
from rl_lightning.evaluation.config import Baseline
from rl_lightning.evaluation.constant import ConstantActor, best_constant, doing_nothing
from rl_lightning.evaluation.evaluator import Evaluator
from rl_lightning.evaluation.score import RETURN
from rl_lightning.networks.policy import Policy
from rl_lightning.settings.merge import as_list
from rl_lightning.spaces.actions import ActionOutsideSpace, Actions
from rl_lightning.spaces.fields import Arrays
from rl_lightning.spaces.layout import Original
from rl_lightning.spaces.values import Array

SEARCHED_STEPS = 30_000
"""By default, for `constant`."""


class Rule(FunctionActor):
    """A function in the policy's place. If it has `reset`, that comes before each episode.

    Whatever it draws from the global generators is kept apart from the environment's draws.
    """

    def __init__(self, function: Callable[..., Any], actions: Actions, name: str) -> None:
        super().__init__(function, actions, name=name)
        self.reset, self._name = getattr(function, "reset", None), name
        self._globals: dict[str, Any] | None = None
        self._has_warned = False

    def initial_state(self, rows: int) -> np.ndarray:
        self._globals = None
        if self.reset is not None:
            with globals_preserved():
                self.reset()
        return super().initial_state(rows)

    def act(self, observations: Arrays, state: Array, noise: Noise | None) -> tuple[Array, Array]:
        assert noise is not None
        with globals_preserved():
            if self._globals is None:
                seed_globals(int(noise.draws[0].spawn(1)[0].integers(SEED_LIMIT)))
            else:
                set_global_states(self._globals)
            result = super().act(observations, state, noise)
            self._globals = global_states()
        return result

    def values(self, chosen: np.ndarray) -> np.ndarray:
        return np.array([self._packed(action) for action in chosen])

    def _packed(self, action: object) -> np.ndarray:
        """Pack a rule's action, clipped to the bounds as a policy's would be."""
        with suppress(ActionOutsideSpace):
            return self.actions.pack(action)
        try:
            values = self.actions.pack(action, clip=True)
        except ActionOutsideSpace:
            problem = f"{self._name} gave {action!r:.80}, which is outside the action space"
            raise InputError(problem) from None
        if not self._has_warned:
            self._has_warned = True
            notify(f"{self._name} gave {action!r:.80}; its actions are clipped to the bounds.")
        return values


class _TeamsRule(Rule):
    """Gives each agent's own action, which is then put in its team's place."""

    def __init__(self, function: Callable[..., Any], info: EnvInfo, name: str) -> None:
        super().__init__(function, info.actions, name)
        self._others = info.actions.unpack(info.actions.at_rest)
        self._teams = {agent: team for team, (agents, _) in info.teams.items() for agent in agents}

    def _choose(self, seen: Original, rng: np.random.Generator) -> Any:
        return self._others | {self._teams[seen.agent]: super()._choose(seen, rng)}


def policy_of(player: object) -> Policy | None:
    """Return the policy of a policy or an algorithm, and None for any other player."""
    policy = getattr(player, "policy", player)
    return policy if isinstance(policy, Policy) else None


def as_players(given: object, *, sample: bool, trust_code: bool) -> tuple[Any, ...]:
    """Turn one player or a list into settings. The options apply to the checkpoints among them."""

    def as_player(one: object) -> object:
        is_word = isinstance(one, str) and one.isidentifier()
        player = one if is_word else PlayerConfig.from_shorthand(one)
        if isinstance(player, Mapping) and "checkpoint" in player:
            return {"sample": sample, "trust_code": trust_code} | dict(player)
        return player

    return tuple(map(as_player, as_list(given)))


def player_name(player: Baseline) -> str:
    """Return a player's name, as a verdict shows it."""
    return player if isinstance(player, str) else player.name.removeprefix("__main__.")


def with_names(players: Sequence[Baseline]) -> dict[str, Baseline]:
    """Return the players by name. Two of one name, such as lambdas, are numbered."""
    named: dict[str, Baseline] = {}
    for player in players:
        named[free_name(player_name(player), named, "{} {}")] = player
    return named


def function_of(player: PlayerConfig) -> Any:
    """Import a player's function. A class has a state, and is built without arguments."""
    named: Any = player.function
    function = import_object(named) if isinstance(named, str) else named
    if isinstance(function, type):
        check_call(f"{player.name} as a player", function)
        return function()
    return function


def actor_of(
    player: Baseline,
    evaluator: Evaluator,
    actions: Actions | None = None,
    metric: str = RETURN,
    searched_steps: int = SEARCHED_STEPS,
) -> Actor:
    """Build the actor for a player. `random` and `constant` keep to any simplex of `actions`."""
    actions = actions or evaluator.info.actions
    name = player_name(player)
    if player == "controller":
        if actions.controller is None:
            raise InputError("the player controller needs model.controller")
        return ConstantActor(actions, doing_nothing(actions))
    if player == "constant":
        return best_constant(evaluator, actions, metric, searched_steps)
    if isinstance(player, str) or player == PlayerConfig():
        return RandomActor(actions)
    if player.checkpoint is not None:
        policy = load_policy(player.checkpoint, trust_code=player.trust_code)
        return evaluator.actor_for(policy, sample=player.sample, name=name)
    if trained := policy_of(player.function):
        return evaluator.actor_for(trained, sample=False, name=name)
    function, info = function_of(player), evaluator.info
    rule = _TeamsRule(function, info, name) if info.teams else Rule(function, info.actions, name)
    evaluator.plays_alone |= rule.reset is not None
    return rule
