"""An input-dependent baseline (Mao et al., 2019), for rewards that are mostly outside noise."""

import random
from collections import deque
from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np

from rl_lightning.spaces.actions import Actions, describe_actions

GAIN = "gain"
PLAYS_OF_A_SEED = 4
_SEEDS_KEPT, _LONGEST_EPISODE = 64, 10_000
_SEEDS, _STRIDE = 2**32, 2_654_435_761


class PairedReward(gymnasium.Wrapper):
    """Adds `info["gain"]`: the reward, less what a fixed action earned on the same seed.

    Weather, prices and demand then cancel. The fixed action plays each new seed first, and a seed
    serves four episodes on average, so the environment makes a quarter more steps.

    Args:
        action: The fixed action, as a flat list.
    """

    def __init__(self, env: gymnasium.Env, action: Sequence[float]) -> None:
        super().__init__(env)
        self._action = Actions(describe_actions(env.action_space)).unpack(np.array(action, float))
        self._rng, self._episodes = np.random.default_rng(), 0
        self._known: deque[tuple[int, list[float]]] = deque(maxlen=_SEEDS_KEPT)
        self._seed = 0
        self._time = 0
        self._baseline = list[float]()

    def reset(
        self, *, seed: int | None = None, options: object = None
    ) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            self._rng, self._episodes = np.random.default_rng([seed, 4]), 0
            self._known.clear()
        if self._episodes % PLAYS_OF_A_SEED == 0:
            self._seed = int(self._rng.integers(_SEEDS))
            self._known.append((self._seed, self._play_fixed_action(options)))
        self._episodes += 1
        self._seed, self._baseline = self._known[self._rng.integers(len(self._known))]
        return self._start(options)

    def step(self, action: object) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        now = self._time
        observation, reward, terminated, truncated, info = self._advance(action)
        # The last step answers for all that is left, so that ending early gains nothing by it.
        baseline = sum(self._baseline[now : None if terminated else now + 1])
        return observation, reward, terminated, truncated, info | {GAIN: float(reward) - baseline}

    def _play_fixed_action(self, options: object) -> list[float]:
        self._start(options)
        rewards, ends = list[float](), list[bool]()
        while not any(ends) and len(rewards) < _LONGEST_EPISODE:
            _, reward, *ends, _ = self._advance(self._action)
            rewards.append(float(reward))
        return rewards

    def _start(self, options: Any) -> tuple[Any, dict[str, Any]]:
        self._time = 0
        self._seed_globals()
        return self.env.reset(seed=self._seed, options=options)

    def _advance(self, action: object) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        self._time += 1
        self._seed_globals()
        return self.env.step(action)

    def _seed_globals(self) -> None:
        """Seed the global generators for this step, as other copies draw from them in between."""
        seed = (self._seed + _STRIDE * self._time) % _SEEDS
        random.seed(seed)
        np.random.seed(seed)

    def state_dict(self) -> dict[str, Any]:
        """Return the place in the episode, the known baselines and the generator's state."""
        place = self._episodes, self._seed, self._time, self._baseline
        return {"place": place, "known": list(self._known), "random": self._rng.bit_generator.state}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` returned."""
        self._episodes, self._seed, self._time, self._baseline = state["place"]
        self._known = deque(state["known"], _SEEDS_KEPT)
        self._rng.bit_generator.state = state["random"]
