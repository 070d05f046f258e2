import gymnasium
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rl_lightning import DQN
from rl_lightning.experience.replay.ring import Ring
from tests import toys
from tests.algorithms.running import fit, small, toy

GAMMA = 0.5


class Player:
    """Plays random episodes of numbered frames, and remembers every transition in full."""

    def __init__(self, ring, stack, seed):
        self.ring, self.stack, self.rng = ring, stack, np.random.default_rng(seed)
        self.frames, self.truth = iter(range(1, 10**6)), {}
        self.restart()

    def restart(self):
        self.current = [[next(self.frames)] * self.stack for _ in range(self.ring.envs)]

    def play(self, steps):
        shape = steps, self.ring.envs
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
        finals = {"x": np.array(finals).reshape(-1, self.stack)}
        actions = observations[:-1, :, -1:]
        self.ring.add({"x": observations}, actions, rewards, terminated, truncated, finals)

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


@settings(deadline=None, derandomize=True, max_examples=60)
@given(
    seed=st.integers(0, 1000),
    envs=st.integers(1, 3),
    stack=st.sampled_from([1, 4]),
    n_steps=st.integers(1, 4),
    steps=st.integers(1, 5),
)
def test_every_stored_transition_really_happened(seed, envs, stack, n_steps, steps):
    ring = Ring(17 * envs, envs, {"x": ((stack,), "int64")}, 1, stack)
    player = Player(ring, stack, seed)
    for cycle in range(14):
        player.play(steps)
        slots = np.flatnonzero(ring.is_transition)
        drawn = ring.transitions(slots, GAMMA, n_steps)
        assert len(slots) >= min(steps * (cycle + 1), 5) * envs
        for row, frame in enumerate(drawn.actions[:, 0].astype(int)):
            total, discount, following = player.expected(frame, n_steps)
            assert drawn.observations["x"][row].tolist() == player.truth[frame][0]
            assert (drawn.rewards[row], drawn.discounts[row]) == pytest.approx((total, discount))
            assert discount == 0 or drawn.next_observations["x"][row].tolist() == following
        if cycle == 8:
            ring.start_new_episodes()
            player.restart()


@settings(deadline=None, derandomize=True, max_examples=30)
@given(seed=st.integers(0, 1000), steps=st.integers(1, 4))
def test_invalid_rows_leave_the_ring_as_if_they_had_not_happened(seed, steps):
    rng = np.random.default_rng(seed)
    terminated, truncated = rng.random((2, 24, 1)) < 0.2
    ended, frames = terminated | truncated, np.arange(25)[:, None]
    pauses = np.concatenate([[1], ended[:, 0] * rng.integers(4, size=24)])
    rows = np.concatenate([[-1] * pause + [row] for row, pause in enumerate(pauses)]).astype(int)

    def filled(rows):
        ring = Ring(12, 1, {"x": ((), "int64")}, 1)
        for first in range(0, len(rows) - 1, steps):
            seen = rows[first : first + steps + 1]
            acted, valid = seen[:-1], seen[:-1, None] >= 0
            flags = terminated[acted] & valid, truncated[acted] & valid
            finals = {"x": 100 + frames[acted][ended[acted] & valid]}
            columns = frames[acted, :, None], frames[acted] * valid, *flags
            ring.add({"x": seen[:, None]}, *columns, finals, None if valid.all() else valid)
        return ring.snapshot()

    np.testing.assert_equal(filled(rows), filled(np.arange(25)))


def test_the_n_step_target_discounts_the_bootstrap_once():
    ring, never = Ring(10, 1, {"x": ((), "int64")}, 1), np.zeros((4, 1), bool)
    ring.add({"x": np.arange(5)[:, None]}, np.zeros((4, 1, 1)), np.ones((4, 1)), never, never, {})
    drawn = ring.transitions(np.array([0]), 0.5, 3)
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
    ring = model.dataset.ring
    stored = sum(column.nbytes for column in ring.snapshot()["columns"].values()) / ring.filled
    assert stored == Ring.bytes_per_slot({"x": ((4, 84, 84), "uint8")}, 1, 4) == 84 * 84 + 14
