"""The ONNX model against `Policy.act`, on samples from the spaces themselves."""

import numpy as np
import onnxruntime
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from rl_lightning.export.graph import to_onnx
from rl_lightning.export.verification import verify
from rl_lightning.networks.heads import DeterministicHead, QHead, QuantileHead, SquashedHead
from rl_lightning.spaces.nesting import leaves, pick
from tests.algorithms.running import PPO, SMOOTH, trained
from tests.export.policies import make_policy

VECTOR = Box(-5, 5, (3,))
LOPSIDED = Box(np.float32([-1, 2]), np.float32([3, 2.5]))
EVERY_OBSERVATION = Dict(
    memory=Box(-5, 5, (2, 2), np.float64),
    action=Tuple([Discrete(4, start=-1), MultiDiscrete([2, 3]), MultiBinary(2), Box(0, 1, ())]),
    camera=Box(0, 255, (12, 10, 3), np.uint8),
)
EVERY_ACTION = Dict(
    box=LOPSIDED,
    choice=Discrete(3, start=5),
    choices=MultiDiscrete([[2, 3], [4, 2]]),
    count=Box(0, 9, (2,), np.int32),
    flags=MultiBinary(3),
    free=Box(-np.inf, np.inf, (), np.float64),
)
CASES = {
    "discrete, masked, gru": (VECTOR, Discrete(4), {"masked": True, "memory": "gru"}),
    "mixed, dict, image, masked, lstm": (
        EVERY_OBSERVATION,
        EVERY_ACTION,
        {"masked": True, "memory": "lstm", "normalize_observations": True},
    ),
    "simplex": (VECTOR, Box(0, 1, (3,)), {"head": "simplex"}),
    "dueling, masked": (VECTOR, Discrete(4), {"kind": QHead, "head": "dueling", "masked": True}),
    "squashed": (VECTOR, LOPSIDED, {"kind": SquashedHead, "activation": "relu"}),
    "deterministic": (VECTOR, Box(-2, 2, (1,), np.float64), {"kind": DeterministicHead}),
    "q": (Discrete(6), Discrete(3), {"kind": QHead}),
}
MORE_CASES = {
    "quantiles, dueling, masked, layer norm": (
        VECTOR,
        Discrete(4),
        {"kind": QuantileHead, "head": "dueling", "masked": True, "layer_norm": True},
    ),
    "odd keys": (Dict([((1, "a"), VECTOR), (None, VECTOR)]), Dict({3: LOPSIDED}), {}),
    "multi-discrete": (VECTOR, MultiDiscrete([3, 2], start=[1, -1]), {"activation": "elu"}),
    "multi-binary": (VECTOR, MultiBinary(4), {"activation": "gelu"}),
    "box": (VECTOR, LOPSIDED, {"activation": "silu", "normalize_observations": True}),
    "tuple action": (VECTOR, Tuple([LOPSIDED, Discrete(2)]), {}),
    "stacked frames": (Box(0, 255, (4, 40, 60), np.uint8), LOPSIDED, {"kind": SquashedHead}),
    "float image": (Box(0, 1, (2, 8, 8, 3)), LOPSIDED, {"memory": "gru"}),
}


def name_of(root, path):
    return ".".join(map(str, (root, *path)))


@pytest.mark.parametrize(
    ("observation_space", "action_space", "settings"),
    [pytest.param(*case, id=name) for name, case in CASES.items()]
    + [pytest.param(*case, id=name, marks=pytest.mark.slow) for name, case in MORE_CASES.items()],
)
def test_model_acts_as_the_policy_does(observation_space, action_space, settings):
    policy = make_policy(observation_space, action_space, **settings)
    model = to_onnx(policy).SerializeToString()
    session = onnxruntime.InferenceSession(model)
    names = [output.name for output in session.get_outputs()]
    observation_space.seed(0)
    episodes = [[observation_space.sample() for _ in range(3)] for _ in range(7)]
    masks = np.random.default_rng(0).random((7, 3, policy.actions.mask_size)) > 0.5
    masks[..., np.cumsum(policy.actions.sizes, dtype=int) - 1] = True

    steps, memory = [], np.zeros((7, policy.memory_size), np.float32)
    for step in range(3):
        feed = {
            name_of("observation", field.path): np.array(
                [pick(episode[step], field.path) for episode in episodes], field.dtype
            )
            for field in policy.fields
        }
        feed |= {"action_mask": masks[:, step]} if policy.masked else {}
        feed |= {"memory": memory} if policy.memory_size else {}
        steps.append(dict(zip(names, session.run(names, feed), strict=True)))
        memory = steps[-1].get("next_memory")

    for row, episode in enumerate(episodes):
        policy.reset()
        for observation, mask, outputs in zip(episode, masks[row], steps, strict=True):
            action = policy.act(observation, action_mask=mask if policy.masked else None)
            for path, space in leaves(action_space):
                exported = outputs[name_of("action", path)][row, ...]
                assert exported.dtype == space.dtype
                assert space.contains(exported)
                np.testing.assert_allclose(exported, pick(action, path), rtol=0, atol=1e-4)
    assert any(len(np.unique(steps[0][name], axis=0)) > 1 for name in names if "action" in name)
    assert verify(policy, model) <= 1e-4
    assert b"site-packages" not in model


def test_a_row_that_python_refuses_moves_to_rest_within_the_rate_limit():
    policy = trained(PPO, env=SMOOTH).policy
    most = np.array(policy.actions.max_change, np.float32)
    feed = {"observation": np.array([[np.nan], [1]], np.float32), "memory": np.tile(most, (2, 1))}
    feed["memory"] *= 1.5
    session = onnxruntime.InferenceSession(to_onnx(policy).SerializeToString())
    valves, moved = session.run(["action.valves", "next_memory"], feed)
    np.testing.assert_allclose(moved[0], most / 2, atol=1e-6)
    np.testing.assert_allclose(valves, moved + policy.actions.rest(1), atol=1e-6)


def test_the_model_to_serve_fails_on_such_a_row():
    model = to_onnx(make_policy(VECTOR, Discrete(3)), raises=True)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    observations = np.zeros((2, *VECTOR.shape), np.float32)
    assert session.run(None, {"observation": observations})[0].shape == (2,)
    observations[1, 0] = np.inf
    with pytest.raises(Exception, match="out of data bounds"):
        session.run(None, {"observation": observations})
