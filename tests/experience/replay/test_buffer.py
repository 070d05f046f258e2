import gymnasium
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rl_lightning import DQN
from rl_lightning.experience.replay.buffer import ReplayBuffer
from tests import toys
from tests.algorithms.running import fit, small, toy
from tests.devices import on_each_device, using
from tests.experience.replay.rollouts import rollout_of

GAMMA = 0.5


class Player:
    """Plays random episodes of numbered frames, and remembers every transition in full."""

    def __init__(self, buffer, stack, seed):
        self.buffer, self.stack, self.rng = buffer, stack, np.random.default_rng(seed)
        self.frames, self.truth = iter(range(1, 10**6)), {}
        self.restart()

    def restart(self):
        self.current = [[next(self.frames)] * self.stack for _ in range(self.buffer.envs)]

    def play(self, steps):
        shape = steps, self.buffer.envs
        terminated, truncated = self.rng.random((2, *shape)) < 0.15
        rewards, observations, finals = self.rng.random(shape), [list(self.current)], []
        for step, env in np.ndindex(shape):
            old, new = self.current[env], [*self.current[env][1:], next(self.frames)]
            self.truth[old[-1]] = old, rewards[step, env], terminated[step, env], new
            ended = terminated[step, env] or truncated[step, env]
            finals += [new] * int(ended)
            self.current[env] = [next(self.frames)] * self.stack if ended else new
            if env == shape[1] - 1:
                observations.append(list(self.current))
        observations = np.array(observations)
        actions = observations[:-1, :, -1:]
        self.buffer.add(rollout_of(observations, actions, rewards, terminated, truncated, finals))

    def expected(self, frame, n_steps):
        total, discount = 0.0, 1.0
        for _ in range(n_steps):
            _, reward, terminated, new = self.truth[frame]
            total, discount, frame = (
                total + discount * reward,
                discount * GAMMA * ~terminated,
                new[-1],
            )
            if terminated or frame not in self.truth:
                break
        return total, discount, new


@on_each_device
@settings(deadline=None, derandomize=True, max_examples=40)
@given(
    seed=st.integers(0, 1000),
    envs=st.integers(1, 3),
    stack=st.sampled_from([1, 4]),
    n_steps=st.integers(1, 4),
    steps=st.integers(1, 5),
)
def test_every_stored_transition_really_happened(device, seed, envs, stack, n_steps, steps):
    with using(device):
        shapes = {"x": ((stack,), "int64")}
        buffer = ReplayBuffer(17 * envs, envs, shapes, 1, frame_stack=stack, device=device)
        player = Player(buffer, stack, seed)
        for number in range(14):
            player.play(steps)
            indices = buffer.is_transition.nonzero()[:, 0]
            assert len(indices) >= min(steps * (number + 1), 5) * envs
            now, *columns, reached = buffer.transitions(indices, GAMMA, n_steps)
            rows = zip(*(x.tolist() for x in (now["x"], *columns, reached["x"])), strict=True)
            for seen, (frame,), (reward,), discount, following in rows:
                *outcome, expected = player.expected(int(frame), n_steps)
                assert seen == player.truth[int(frame)][0]
                assert [reward, discount] == pytest.approx(outcome)
                assert discount == 0 or following == expected
            if number == 8:
                buffer.start_new_episodes()
                player.restart()


@on_each_device
@settings(deadline=None, derandomize=True, max_examples=30)
@given(seed=st.integers(0, 1000), steps=st.integers(1, 4))
def test_invalid_rows_leave_the_buffer_as_if_they_had_not_happened(device, seed, steps):
    rng = np.random.default_rng(seed)
    terminated, truncated = rng.random((2, 24, 1)) < 0.2
    ended, frames = terminated | truncated, np.arange(25)[:, None]
    pauses = np.concatenate([[1], ended[:, 0] * rng.integers(4, size=24)])
    rows = np.concatenate([[-1] * pause + [row] for row, pause in enumerate(pauses)]).astype(int)

    def filled(rows, device):
        buffer = ReplayBuffer(12, 1, {"x": ((), "int64")}, 1, device=device)
        for first in range(0, len(rows) - 1, steps):
            seen = rows[first : first + steps + 1]
            acted, valid = seen[:-1], seen[:-1, None] >= 0
            flags = terminated[acted] & valid, truncated[acted] & valid
            finals = 100 + frames[acted][ended[acted] & valid]
            columns = frames[acted, :, None], frames[acted] * valid, *flags
            buffer.add(rollout_of(seen[:, None], *columns, finals, None if valid.all() else valid))
        return buffer.state_dict()

    with using(device):
        np.testing.assert_equal(filled(rows, device), filled(np.arange(25), torch.device("cpu")))


def test_the_n_step_target_discounts_the_bootstrap_once():
    buffer, never = ReplayBuffer(10, 1, {"x": ((), "int64")}, 1), np.zeros((4, 1), bool)
    buffer.add(
        rollout_of(np.arange(5)[:, None], np.zeros((4, 1, 1)), np.ones((4, 1)), never, never)
    )
    drawn = buffer.transitions(torch.tensor([0]), 0.5, 3)
    assert drawn.rewards + drawn.discounts * 8 == 2.75
    assert drawn.next_observations["x"] == 3


def test_stacked_images_are_stored_once_as_bytes():
    frames = gymnasium.spaces.Box(0, 255, (84, 84), np.uint8)
    stack = {
        "class_path": "gymnasium.wrappers.FrameStackObservation",
        "init_args": {"stack_size": 4},
    }
    env = toy(toys.Spaces, observation_space=frames) | {"wrappers": [stack]}
    model = small(DQN, env=env, total_steps=16)
    assert fit(model, keep_batches=True).batches[0].inputs["observation"].shape == (8, 4, 84, 84)
    buffer = model.dataset.buffer
    saved = buffer.state_dict()
    stored = sum(column.nbytes for column in saved["columns"].values()) / saved["filled"]
    assert (
        stored == ReplayBuffer.bytes_per_step({"x": ((4, 84, 84), "uint8")}, 1, 4) == 84 * 84 + 14
    )
