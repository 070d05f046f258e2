"""Tiny environments whose right answers are known."""

import os

import gymnasium
import numpy as np
from gymnasium import spaces

TWO = spaces.Discrete(2)
LINE = spaces.Box(-1, 1, (1,))


class Constant(gymnasium.Env):
    """The same observation and reward until the episode ends, if it ever does."""

    observation_space = LINE

    def __init__(self, reward=1.0, length=None, ends="truncated", action_space=TWO):
        self.reward, self.length, self.ends, self.action_space = reward, length, ends, action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe(), {}

    def observe(self):
        return np.ones(1, np.float32)

    def step(self, action):
        self.time += 1
        done = self.time == self.length
        flags = done and self.ends == "terminated", done and self.ends == "truncated"
        return self.observe(), self.reward, *flags, {}


class Counter(Constant):
    """Counts 0, 1, 2, 3 and starts again."""

    def __init__(self, ends="truncated", length=3, action_space=TWO):
        super().__init__(length=length, ends=ends, action_space=action_space)

    def observe(self):
        return np.array([self.time], np.float32)


class Spaces(gymnasium.Env):
    """Random observations of any space. Insists that actions lie in theirs."""

    def __init__(self, observation_space=LINE, action_space=TWO):
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(1000)))
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        ends = self.np_random.random() < 0.2
        return self.observation_space.sample(), self.np_random.random(), ends, False, {}


class Faulty(Constant):
    """Goes wrong at its seventh step."""

    observation_space = spaces.Dict(position=LINE)

    def __init__(self, fault):
        super().__init__()
        self.fault = fault

    def observe(self):
        value = np.nan if (self.fault, self.time) == ("observation", 7) else 1.0
        return {"position": np.array([value], np.float32)}

    def action_masks(self):
        return np.full(2, (self.fault, self.time) != ("mask", 7))

    def step(self, action):
        observation, reward, *rest = super().step(action)
        if self.time == 7:
            if self.fault == "raises":
                raise ZeroDivisionError("a bug of my own")
            if self.fault == "dies":
                os._exit(3)
            reward = np.inf if self.fault == "reward" else reward
        return observation, reward, *rest


class Masked(gymnasium.Env):
    """Two of four actions are legal, and a higher one pays more. An illegal one is an error."""

    def __init__(self, convention="info"):
        self.convention = convention
        self.action_space = spaces.Discrete(4)
        self.observation_space = spaces.Dict(position=LINE)
        if convention == "observation":
            self.observation_space["action_mask"] = spaces.MultiBinary(4)
        if convention == "method":
            self.action_masks = lambda: self.legal.tolist()

    def _deal(self):
        self.legal = self.np_random.permutation([1, 1, 0, 0]).astype(np.int8)
        observation = {"position": np.ones(1, np.float32)}
        if self.convention == "observation":
            observation["action_mask"] = self.legal
        return observation, {"action_mask": self.legal} if self.convention == "info" else {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._deal()

    def step(self, action):
        assert self.legal[action], "an illegal action"
        observation, info = self._deal()
        return observation, float(action), self.np_random.random() < 0.2, False, info


class Everything(gymnasium.Env):
    """Dict observations with an image and a secret, masks, two rewards and a state hook."""

    observation_space = spaces.Dict(
        image=spaces.Box(0, 255, (6, 6, 3), np.uint8),
        position=spaces.Box(-9, 9, (2,)),
        secret=spaces.Discrete(3),
    )

    def __init__(self, actions="discrete"):
        choice = spaces.Discrete(3)
        mixed = spaces.Dict(choice=choice, force=LINE)
        self.action_space = {"discrete": choice, "box": LINE, "mixed": mixed}[actions]

    def _observe(self):
        self.secret = int(self.np_random.integers(3))
        observation = {
            "image": self.np_random.integers(256, size=(6, 6, 3), dtype=np.uint8),
            "position": np.array([self.time, self.np_random.normal()], np.float32),
            "secret": self.secret,
        }
        return observation, {"action_mask": np.arange(3) != self.time % 3, "cost": -0.1 * self.time}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self._observe()

    def step(self, action):
        choice = action["choice"] if isinstance(action, dict) else action
        if isinstance(choice, int):
            assert choice != self.time % 3, "an illegal action"
        reward = -float(np.abs(np.sum(choice) - self.secret))
        self.time += 1
        observation, info = self._observe()
        return observation, reward, self.np_random.random() < 0.1, self.time == 7, info

    def state_dict(self):
        return {"time": self.time, "secret": self.secret}

    def load_state_dict(self, state):
        vars(self).update(state)


class Effort(Constant):
    """Five steps that pay u and cost u², for u from 0 to 1."""

    def __init__(self, cost_unit=1.0, reward_unit=1.0):
        super().__init__(length=5, ends="terminated", action_space=spaces.Box(0, 1, (1,)))
        self.cost_unit, self.reward_unit = cost_unit, reward_unit

    def step(self, action):
        self.reward = self.reward_unit * float(action[0])
        return *super().step(action)[:4], {"cost": self.cost_unit * float(action[0]) ** 2}

    def state_dict(self):
        return {"time": self.time}

    def load_state_dict(self, state):
        self.time = state["time"]


class Actuator(Constant):
    """Pays for following a target that jumps, and breaks if an action does."""

    def __init__(self, most=(0.1, 0.5)):
        box = spaces.Box(np.float32([-1, 2]), np.float32([1, 6]))
        super().__init__(length=12, action_space=spaces.Dict(gear=TWO, valves=box))
        self.most = np.array(most)

    def reset(self, *, seed=None, options=None):
        self.last = np.array([0.0, 2.0])
        return super().reset(seed=seed)

    def observe(self):
        return np.float32([(-1) ** (self.time // 6)])

    def step(self, action):
        assert (abs(action["valves"] - self.last) <= self.most + 1e-6).all(), (action, self.last)
        self.last = action["valves"]
        self.reward = float(self.observe()[0] * self.last[0])
        return super().step(action)

    def state_dict(self):
        return {"time": self.time, "last": self.last}

    def load_state_dict(self, state):
        vars(self).update(state)


def mirror_everything(observations, actions):
    """For `Everything` with Box actions, which is not symmetric, so only shapes count."""
    flipped = {"image": observations["image"].flip(2), "position": -observations["position"]}
    return flipped | {"secret": 2 - observations["secret"]}, -actions


class Integrator:
    """A controller with a state, for Pendulum."""

    def __init__(self):
        self.total = 0.0

    def __call__(self, observation):
        self.total += float(observation[2])
        return -float(observation[1]) - 0.1 * self.total


class Jobs(gymnasium.Env):
    """One job pays 1 in 1 s, and the other 2 in 10 s. Any other `lengths` may be given."""

    observation_space = gymnasium.spaces.Box(-1.0, 1.0, (1,))
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, lengths=(1.0, 10.0)):
        self.lengths = lengths

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return np.ones(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        info = {} if self.lengths[action] is None else {"seconds": self.lengths[action]}
        return np.ones(1, np.float32), 1.0 + action, False, self.steps == 25, info

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]
