"""Values and keys as people write them: each is read as it is meant, or refused."""

import enum
import sys
from fractions import Fraction

import cloudpickle
import numpy as np
import pytest
import torch
from gymnasium import Wrapper
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from rl_lightning import DQN, PPO, InputError, RunError, load_policy
from rl_lightning.core.components import Component
from rl_lightning.envs.single.adapter import EnvAdapter
from rl_lightning.spaces.actions import Actions, describe_actions
from rl_lightning.spaces.layout import Layout
from rl_lightning.spaces.observations import describe_observations
from rl_lightning.spaces.values import UnfitValue
from tests import toys
from tests.algorithms.running import fit, small, toy

PIXELS = Box(0, 255, (6, 6, 1), np.uint8)


class Scripted(toys.Spaces):
    """Its third step returns what it was told to."""

    def __init__(self, space=toys.LINE, **third):
        super().__init__(space)
        self.third, self.time = third, 0

    def step(self, action):
        self.time += 1
        result = {"observation": self.observation_space.sample(), "reward": 0.0}
        result |= {"terminated": False, "truncated": False, "info": {}}
        if self.time == 3 and "exit" in self.third:
            sys.exit(self.third["exit"])
        return tuple((result | self.third if self.time == 3 else result).values())


def third_step(space=toys.LINE, **third):
    env = Scripted(Dict(k=space), **third)
    if "observation" in third:
        env.third["observation"] = {"k": third["observation"]}
    fields, _ = describe_observations(env.observation_space)
    layout = Layout(fields, Actions(describe_actions(toys.TWO)), None, 1, refuses_masks=True)
    adapter = EnvAdapter(env, cloudpickle.loads(cloudpickle.dumps(layout)), "env 4")
    adapter.reset(0)
    return [adapter.step(np.zeros(1)) for _ in range(3)][-1]


UNFIT = [
    (PIXELS, np.full((6, 6, 1), 0.5), "0.5, which uint8 cannot hold"),
    (PIXELS, np.full((6, 6, 1), np.nan), "NaN"),
    (PIXELS, np.full((6, 6, 1), 256), "256, which uint8 cannot hold"),
    (PIXELS, np.full((6, 6, 1), -1, np.int8), "-1, which uint8 cannot hold"),
    (Box(0, 9, (1,), np.int64), [1.5], "1.5, which int64 cannot hold"),
    (Box(0, 1, (1,), bool), [2], "2, which bool cannot hold"),
    (Box(0, np.inf, (1,), np.float64), np.array([1e300]), "which float32 cannot hold"),
    (Discrete(3), 1.5, "1.5, which int64 cannot hold"),
    (Discrete(3, start=1), 0, "0, which is outside its space"),
    (MultiDiscrete([2, 5]), np.array([2, 2]), "2, which is outside its space"),
    (MultiBinary(2), np.int8([0, 2]), "2, which is neither 0 nor 1"),
    (toys.LINE, ["0.5"], "instead of numbers"),
    (toys.LINE, [1j], "instead of numbers"),
    (toys.LINE, None, "None instead of numbers"),
    (Box(0, 1, (2, 3)), np.zeros((3, 2), np.float32), r"shape \(3, 2\) instead of \(2, 3\)"),
]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("space", "value", "message"), UNFIT)
def test_a_value_that_its_space_cannot_hold_stops_the_run(space, value, message):
    with pytest.raises(RunError, match=f"env 4 returned .*{message}.* key 'k', at step 3"):
        third_step(space, observation=value)


@pytest.mark.parametrize(("space", "value", "message"), UNFIT[:11])
def test_a_batch_names_the_row(space, value, message):
    ((field,), _) = describe_observations(space)
    with pytest.raises(UnfitValue, match=f"env 1 returned .*{message}"):
        field.read_batch([space.sample(), value], 2)


@pytest.mark.parametrize(
    ("space", "value"),
    [
        (toys.LINE, np.array([7.0])),
        (toys.LINE, 0.5),
        (toys.LINE, [Fraction(1, 2)]),
        (toys.LINE, torch.ones(1, requires_grad=True)),
        (PIXELS, np.full((6, 6), 200.0)),
        (Discrete(3), 2.0),
        (MultiBinary(1), [True]),
    ],
)
def test_a_value_that_loses_nothing_is_read(space, value):
    array = third_step(space, observation=value)[0]["k"]
    assert array.shape == space.shape
    assert array.flat[0] == np.ravel(value.tolist() if hasattr(value, "tolist") else value)[0]


@pytest.mark.parametrize(
    "reward", [torch.tensor(2.0), torch.tensor([2.0], requires_grad=True), np.array(2), np.half(2)]
)
def test_a_reward_may_be_any_number(reward):
    assert third_step(reward=reward)[1] == [2.0]


@pytest.mark.parametrize(
    ("third", "message"),
    [
        ({"info": None}, "None as the info of step"),
        ({"info": {"action_mask": [1, 0]}}, r"action_mask from step\(\) but none from reset\(\)"),
        ({"reward": None}, "None instead of numbers in the reward"),
        ({"terminated": np.zeros(2)}, "an array as terminated"),
        ({"exit": 0}, r"sys.exit\(0\)"),
    ],
)
def test_other_faults_name_the_env_and_the_step(third, message):
    with pytest.raises(RunError, match=f"(?=env 4 .*at step 3).*{message}"):
        third_step(**third)


def test_a_second_ctrl_c_during_a_step_keeps_its_exit_code():
    with pytest.raises(SystemExit, match="130"):
        third_step(exit=130)


def test_a_mask_meant_to_be_added_to_logits_is_not_read_backwards():
    with pytest.raises(UnfitValue, match="-inf in the action mask"):
        Actions(describe_actions(toys.TWO)).read_mask(np.array([0, -np.inf]))


class Side(str, enum.Enum):  # noqa: UP042
    LEFT = "left"


class Slot(enum.IntEnum):
    FIRST = 5


class Colour(enum.Enum):
    RED = 1


@pytest.mark.parametrize("algorithm", [PPO, DQN])
def test_odd_keys_and_empty_entries_train_and_load(algorithm, tmp_path):
    keys = [np.str_("a"), np.int64(1), Side.LEFT, Slot.FIRST, (2, "b"), 0.5, None, b"c"]
    odd = Dict([(key, toys.LINE) for key in keys])
    observations = Dict(odd=odd, none=Box(0, 1, (0, 3)), nothing=Dict())
    numbered = Dict({3: toys.TWO, 7: Tuple([toys.LINE])})
    actions = Dict(odd=odd, numbered=numbered) if algorithm is PPO else toys.TWO
    env = toy(lambda: toys.Spaces(observations, actions))
    fit(small(algorithm, env=env, total_steps=32), save_to=tmp_path / "last.ckpt")
    assert load_policy(tmp_path / "last.ckpt").act(observations.sample()) in actions


@pytest.mark.parametrize(
    ("space", "message"),
    [
        (Dict({"a.b": toys.LINE, "a": Dict(b=toys.LINE)}), "are both called a.b"),
        (Dict([(1, toys.LINE), ("1", toys.LINE)]), "are both called 1"),
        (Dict({Colour.RED: toys.LINE}), "cannot hold <Colour.RED: 1> as the key"),
    ],
)
@pytest.mark.parametrize("describe", [describe_observations, describe_actions])
def test_keys_that_would_be_lost_are_refused(describe, space, message):
    with pytest.raises(InputError, match=message):
        describe(space)


def test_an_action_with_nothing_to_choose_is_refused():
    with pytest.raises(InputError, match="nothing to choose in b"):
        describe_actions(Dict(a=toys.TWO, b=Box(0, 1, (0,))))


def test_lists_from_yaml_become_what_a_wrapper_declares():
    def wrap(name, **init_args):
        component = Component(class_path=f"gymnasium.wrappers.{name}", init_args=init_args)
        return component.build(Wrapper, toys.Spaces(PIXELS, Box(-1, 1, (2,))))

    assert wrap("ResizeObservation", shape=[8, 8]).observation_space.shape[:2] == (8, 8)
    rescaled = wrap("RescaleAction", min_action=[0, 0], max_action=[1, 2])
    assert rescaled.action_space.high.tolist() == [1, 2]
