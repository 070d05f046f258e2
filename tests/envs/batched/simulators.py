"""Small batches in every convention."""

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from tests import toys

MODES = list(AutoresetMode)


class Walk(gymnasium.Env):
    """Env i plays episodes of 2 + i steps, which end in each way by turns. It needs no seed."""

    observation_space = spaces.Dict(place=spaces.Box(0, 99, (3,)))

    def __init__(self, index=0, action_space=toys.TWO):
        self.index, self.episode, self.action_space = index, 0, action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.episode = 0, 0 if seed is not None else self.episode + 1
        return self._observe(), {"action_mask": self._mask()}

    def _observe(self):
        return {"place": np.array([self.index, self.episode % 4, self.time], np.float32)}

    def _mask(self):
        return np.arange(2) == self.time % 2

    def step(self, action):
        self.time += 1
        done = self.time == 2 + self.index
        terminated = done and self.episode % 2 == 0
        info = {"action_mask": self._mask() & (not terminated), "cost": -float(self.time)}
        if done:
            info |= {"is_success": terminated, "index": self.index}
        return self._observe(), float(self.time), terminated, done and not terminated, info

    def state_dict(self):
        return {"time": self.time, "episode": self.episode}

    def load_state_dict(self, state):
        vars(self).update(state)


def walks(mode=AutoresetMode.NEXT_STEP, size=3, kind=SyncVectorEnv, **kwargs):
    makers = [lambda index=index: Walk(index, **kwargs) for index in range(size)]
    return kind(makers, autoreset_mode=mode, copy=False)


class TensorWalks(gymnasium.Env):
    """`walks` on reused tensors, with no base class or metadata to say so, as in Isaac Lab."""

    num_envs = 3

    def __init__(self, mode=None, gives_finals=True, device="cpu", action_space=toys.TWO):
        self.single_observation_space, self.single_action_space = (
            Walk.observation_space,
            action_space,
        )
        self.mode, self.gives_finals = mode, gives_finals
        self.metadata = {"autoreset_mode": mode} if mode else {}
        self.place = torch.zeros(3, 3, device=device)
        self.place[:, 0] = torch.arange(3, device=device)
        self.done = torch.zeros(3, dtype=torch.bool, device=device)

    def reset(self, *, seed=None, options=None):
        if options:
            self._restart(options["reset_mask"])
        else:
            self.place[:, 1:], self.done[:] = 0, False
        return {"place": self.place}, {"action_mask": self._mask()}

    def _mask(self):
        return torch.stack([self.place[:, 2] % 2 == 0, self.place[:, 2] % 2 == 1], 1)

    def _restart(self, rows):
        self.place[:, 1] = (self.place[:, 1] + rows) % 4
        self.place[:, 2] *= ~rows

    def step(self, actions):
        assert actions.device == self.place.device
        index, episode, time = self.place.unbind(1)
        time += 1
        reward = time.clone()
        if self.mode is AutoresetMode.NEXT_STEP:
            self._restart(self.done)
        self.done = done = time == 2 + index
        terminated = done & (episode % 2 == 0)
        info = {"cost": -reward, "is_success": terminated, "index": index}
        if self.mode in (None, AutoresetMode.SAME_STEP):
            info |= {"final_obs": {"place": self.place.clone()}} if self.gives_finals else {}
            self._restart(done)
        info["action_mask"] = self._mask()
        return {"place": self.place}, reward, terminated, done & ~terminated, info

    def state_dict(self):
        return {"place": self.place, "done": self.done}

    def load_state_dict(self, state):
        self.place.copy_(state["place"])
        self.done.copy_(state["done"])
