"""Past copies of the learning policy, and its Elo rating against them."""

from typing import TYPE_CHECKING, Any

import numpy as np

from rl_lightning.envs.multi_agent.config import SelfPlayConfig
from rl_lightning.envs.multi_agent.players import Player, PolicyPlayer

if TYPE_CHECKING:
    from rl_lightning.networks.policy import Policy

FIRST_RATING = 1200.0
_POINTS_A_GAME = 2.0  # far below chess's 16, since games here number thousands
_GAMES_IN_A_ROW = 32  # so that games in progress share few opponents, which act in batches


def expected_score(rating: float, opponent_rating: float) -> float:
    """Elo (1978): 1 for a win, ½ for a draw. A lead of 400 points gives odds of 10 to 1."""
    return 1 / (1 + 10 ** ((opponent_rating - rating) / 400))


class _Member(PolicyPlayer):
    def __init__(self, policy: "Policy[Any]", rating: float) -> None:
        super().__init__(policy, sample=True)
        self.rating = rating


class Pool:
    """A member keeps the rating that the policy had when it joined, as it never changes."""

    def __init__(self, config: SelfPlayConfig, policy: "Policy[Any]") -> None:
        self.rating = FIRST_RATING
        self.members: list[_Member] = []
        self._config, self._policy = config, policy
        self._newest = PolicyPlayer(policy, sample=True)
        self._moves = 0
        """Since the policy last joined."""
        self._queue: list[_Member] = []

    def _join(self) -> None:
        self.members.append(_Member(self._policy.frozen_copy(), self.rating))
        del self.members[: -self._config.window]

    def count_moves(self, moves: int) -> None:
        self._moves += moves
        if self._moves >= self._config.save_every:
            self._moves %= self._config.save_every
            self._join()

    def draw(self, rng: np.random.Generator) -> Player:
        if not self.members:
            self._join()
        if rng.random() < self._config.newest_share:
            return self._newest
        if not self._queue:
            self._queue = [self.members[rng.integers(len(self.members))]] * _GAMES_IN_A_ROW
        return self._queue.pop()

    def record(self, opponent: Player, score: float) -> None:
        """A game against the policy itself says nothing of its strength."""
        if isinstance(opponent, _Member):
            self.rating += _POINTS_A_GAME * (score - expected_score(self.rating, opponent.rating))

    def state_dict(self) -> dict[str, Any]:
        members = [(member.policy.state_dict(), member.rating) for member in self.members]
        return {"rating": self.rating, "moves": self._moves, "members": members}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.rating, self._moves = state["rating"], state["moves"]
        self.members = [
            _Member(self._policy.frozen_copy(weights), rating)
            for weights, rating in state["members"][-self._config.window :]
        ]
