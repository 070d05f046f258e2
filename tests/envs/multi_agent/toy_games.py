"""Tiny PettingZoo environments whose right answers are known."""

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv

COUNT = spaces.Box(0, 9, (1,))


class Shifts(ParallelEnv):
    """Five steps. `early` works steps 0 and 1 and comes back for 4; `late` works 1 to 4.

    An agent observes the time. `early` earns 1 a step, and `late` 10.
    """

    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012
    possible_agents = ("early", "late")
    state_space = spaces.Box(0, 99, (1,))
    _SHIFTS = (("early",), ("early", "late"), ("late",), ("late",), ("early", "late"), ())

    def __init__(self, actions=spaces.Discrete(3), fault=None, render_mode=None):
        self.actions, self.fault, self.pay = actions, fault, 1
        self._array = np.zeros(1, np.float32)

    def observation_space(self, agent):
        return spaces.Box(0, 9, (2,)) if (self.fault, agent) == ("spaces", "late") else COUNT

    def action_space(self, agent):
        return self.actions

    def _observe(self, agents):
        self._array[0] = np.nan if (self.fault, self.time) == ("nan", 3) else self.time
        info = {"cost": -1.0, "is_success": True, "action_mask": np.arange(3) != self.time % 3}
        shapes = {agent: self.observation_space(agent).shape for agent in agents}
        observations = {a: np.broadcast_to(self._array, shapes[a]) for a in agents}
        return observations, dict.fromkeys(agents, info)

    def reset(self, seed=None, options=None):
        self.time, self.agents = 0, list(self._SHIFTS[0])
        return self._observe(self.agents)

    def step(self, actions):
        assert set(actions) == set(self.agents), "an absent agent got an action"
        for action in actions.values():
            assert action in self.actions
            assert not isinstance(action, int) or action != self.time % 3, "an illegal action"
        self.time += 1
        self.agents = list(self._SHIFTS[self.time])
        observations, infos = self._observe({*actions, *self.agents})
        rewards = {agent: self.pay * (1 if agent == "early" else 10) for agent in actions}
        left = {agent: agent not in self.agents and self.time < 5 for agent in observations}
        return observations, rewards, left, dict.fromkeys(observations, self.time == 5), infos

    def state(self):
        return np.float32([10 * self.time])

    def render(self):
        return np.full((16, 16, 3), self.time, np.uint8)


class Roles(ParallelEnv):
    """One step and one observation. Agent n earns 1 for action n."""

    possible_agents = (0, 1)

    def observation_space(self, agent):
        return COUNT

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.agents = [0, 1]
        return {agent: np.ones(1, np.float32) for agent in self.agents}, {0: {}, 1: {}}

    def step(self, actions):
        observations, infos = self.reset()
        self.agents, rewards = [], {a: float(action == a) for a, action in actions.items()}
        return observations, rewards, {0: True, 1: True}, {0: False, 1: False}, infos


class Nim(AECEnv):
    """Take one stone or two. Whoever takes the last wins, so leave a multiple of three."""

    possible_agents = ("first", "second")

    def __init__(self, stones=4, most=2):
        super().__init__()
        self.stones, self.most = stones, most

    def observation_space(self, agent):
        mask = spaces.MultiBinary(2)
        return spaces.Dict(left=spaces.Discrete(self.stones + 1), action_mask=mask)

    def action_space(self, agent):
        return spaces.Discrete(2, start=1)

    def observe(self, agent):
        return {
            "left": self.left,
            "action_mask": np.int8(np.minimum(self.left, self.most) >= [1, 2]),
        }

    def reset(self, seed=None, options=None):
        self.left, self.agents, self.agent_selection = self.stones, ["first", "second"], "first"
        self.rewards, self._cumulative_rewards = (dict.fromkeys(self.agents, 0) for _ in range(2))
        self.terminations, self.truncations = (dict.fromkeys(self.agents, False) for _ in range(2))
        self.infos = {agent: {} for agent in self.agents}

    def step(self, action):
        mover = self.agent_selection
        if self.terminations[mover]:
            return self._was_dead_step(action)
        assert action <= min(self.left, self.most), "an illegal action"
        self.left -= action
        self.agent_selection = "second" if mover == "first" else "first"
        if not self.left:
            self.rewards = {mover: 1, self.agent_selection: -1}
            self.terminations = dict.fromkeys(self.agents, True)
            self._accumulate_rewards()


def perfect_nim(observation):
    return observation["left"] % 3 or 1


def find_pool(state):
    if not isinstance(state, dict):
        return None
    return state if "members" in state else next(filter(None, map(find_pool, state.values())), None)


class Named(Roles):
    """Each agent earns its own number, whatever it does."""

    def __init__(self, names):
        self.possible_agents = names

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return dict.fromkeys(self.agents, np.ones(1, np.float32)), {a: {} for a in self.agents}

    def step(self, actions):
        observations, infos = self.reset()
        rewards, self.agents = {agent: float(n) for n, agent in enumerate(self.agents)}, []
        return observations, rewards, dict.fromkeys(rewards, True), {}, infos
