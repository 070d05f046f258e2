"""Fixed opponents for PettingZoo's tic-tac-toe and Connect Four.

In both games an observation has two planes: the player's own pieces, then its opponent's.
"""

import functools

import numpy as np

_LINES = [(0, 1, 2), (3, 4, 5), (6, 7, 8), (0, 3, 6), (1, 4, 7), (2, 5, 8), (0, 4, 8), (2, 4, 6)]


@functools.cache
def _move_values(own: frozenset[int], other: frozenset[int]) -> dict[int, int]:
    """For each free square, 1 if taking it wins against perfect play, 0 draws and −1 loses."""
    values = {}
    for square in sorted(set(range(9)) - own - other):
        taken = own | {square}
        if any(taken.issuperset(line) for line in _LINES):
            values[square] = 1
        else:
            values[square] = -max(_move_values(other, taken).values(), default=0)
    return values


def best_moves(observation: dict[str, np.ndarray]) -> list[int]:
    """All the moves of tic-tac-toe that perfect play could choose."""
    planes = observation["observation"].reshape(9, 2).T
    values = _move_values(*(frozenset(np.flatnonzero(plane).tolist()) for plane in planes))
    return [square for square, value in values.items() if value == max(values.values())]


def perfect_tic_tac_toe(observation: dict[str, np.ndarray], rng: np.random.Generator) -> int:
    return int(rng.choice(best_moves(observation)))


def _makes_four(pieces: np.ndarray, row: int, column: int) -> bool:
    def run(down: int, across: int) -> int:
        for length in range(3):
            r, c = row + (length + 1) * down, column + (length + 1) * across
            if not (0 <= r < 6 and 0 <= c < 7 and pieces[r, c]):
                return length
        return 3

    return any(run(d, a) + run(-d, -a) >= 3 for d, a in [(0, 1), (1, 0), (1, 1), (1, -1)])


def win_or_block(observation: dict[str, np.ndarray], rng: np.random.Generator) -> int:
    """Connect Four: win if one move does, or else block such a move, or else move at random."""
    board, columns = observation["observation"], np.flatnonzero(observation["action_mask"])
    landing_rows = 5 - board.sum((0, 2))
    for plane in range(2):
        for column in columns:
            if _makes_four(board[..., plane], int(landing_rows[column]), int(column)):
                return int(column)
    return int(rng.choice(columns))
