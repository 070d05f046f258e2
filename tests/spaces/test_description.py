import numpy as np
import pytest
from gymnasium import spaces

from rl_lightning import PPO, InputError, evaluate, load_config
from rl_lightning.conversion.agent import save_weights
from rl_lightning.runs.plan import make_plan
from rl_lightning.spaces.actions import describe_actions
from rl_lightning.spaces.description import TO_PLAY, TO_TAKE_WEIGHTS, TO_TEACH, Spaces
from rl_lightning.spaces.observations import describe_observations
from tests import toys
from tests.algorithms.running import small, toy

LINE, WIDE, PLANE = toys.LINE, spaces.Box(-2, 2, (1,)), spaces.Box(-1, 1, (2,))
TWO, THREE = toys.TWO, spaces.Discrete(3)


def keyed(**entries):
    return spaces.Dict(list(entries.items()))


def described(observations=LINE, actions=LINE, masked=False):
    return Spaces(describe_observations(observations)[0], describe_actions(actions), masked)


def uses(trained, offered):
    def allows(tolerated):
        try:
            trained.check_fit(offered, tolerated, "it")
        except InputError:
            return False
        return True

    named = {"play": TO_PLAY, "teach": TO_TEACH, "weights": TO_TAKE_WEIGHTS}
    return " ".join(name for name, tolerated in named.items() if allows(tolerated))


@pytest.mark.parametrize(
    ("trained", "offered", "expected"),
    [
        (described(), described(), "play teach weights"),
        (described(), described(PLANE), ""),
        (described(keyed(a=LINE)), described(keyed(b=LINE)), ""),
        (described(keyed(a=LINE)), described(keyed(a=LINE, b=LINE)), "play teach"),
        (described(keyed(a=LINE, b=PLANE)), described(keyed(b=PLANE, a=LINE)), "play teach"),
        (described(keyed(a=LINE, b=PLANE)), described(keyed(b=LINE, a=PLANE)), ""),
        (described(), described(actions=WIDE), "play weights"),
        (described(actions=WIDE), described(), "weights"),
        (described(actions=TWO), described(actions=THREE), "play"),
        (described(actions=TWO), described(actions=THREE, masked=True), ""),
        (described(actions=keyed(a=TWO, b=LINE)), described(actions=keyed(b=LINE, a=TWO)), "play"),
        (
            described(actions=keyed(a=TWO, b=TWO)),
            described(actions=keyed(b=TWO, a=TWO), masked=True),
            "",
        ),
    ],
)
def test_each_use_tolerates_its_own_differences(trained, offered, expected):
    assert uses(trained, offered) == expected


def in_order(*keys):
    sizes = {"a": LINE, "b": spaces.Box(0, 9, (2,))}
    return toys.Spaces(*[keyed(**{key: sizes[key] for key in keys})] * 2)


def backwards():
    return in_order("b", "a")


def test_weights_serve_an_env_that_lists_its_keys_in_another_order(empty_folder):
    old = small(PPO, env=toy(lambda: in_order("a", "b")))
    for weight in old.policy.parameters():
        weight.data.normal_(0, 0.3)
    save_weights(old, empty_folder / "old.ckpt", 1)
    assert evaluate("old.ckpt", backwards, episodes=2).episodes == 2
    flags = ["--init_from=old.ckpt", f"--model.env.factory={__name__}.backwards"]
    child = make_plan(load_config(flags)).algorithm
    observation = {"a": [0.5], "b": [1, 2]}
    np.testing.assert_equal(child.policy.act(observation), old.policy.act(observation))
