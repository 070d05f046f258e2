"""One reward, far from the start: `examples.maze:Maze-v0`."""

from typing import Any

import gymnasium
from gymnasium import spaces

LAYOUT = (
    "#############",
    "#S..#...#..G#",
    "#...#...#...#",
    "#...#.#.....#",
    "#.....#.#...#",
    "#############",
)
CELLS = "".join(LAYOUT)
MOVES = (-len(LAYOUT[0]), 1, len(LAYOUT[0]), -1)


class Maze(gymnasium.Env[int, int]):
    """Walk up (0), right (1), down (2) or left (3) from S to G, which pays 1 and ends the episode.

    The observation is the number of the walker's cell. Nothing else pays, and a random walk hardly
    ever arrives in time.
    """

    def __init__(self) -> None:
        self.action_space = spaces.Discrete(len(MOVES))
        self.observation_space = spaces.Discrete(len(CELLS))

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[int, dict[str, Any]]:
        super().reset(seed=seed)
        self.cell = CELLS.index("S")
        return self.cell, {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict[str, Any]]:
        if CELLS[self.cell + MOVES[action]] != "#":
            self.cell += MOVES[action]
        arrived = CELLS[self.cell] == "G"
        return self.cell, float(arrived), arrived, False, {}

    def state_dict(self) -> dict[str, int]:
        return {"cell": self.cell}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.cell = state["cell"]


gymnasium.register("Maze-v0", entry_point=f"{__name__}:Maze", max_episode_steps=40)
