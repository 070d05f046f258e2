"""The fixtures were written by their releases, and are never written again."""

import json
from pathlib import Path

import pytest
from gymnasium.spaces import flatten

from rl_lightning import load_policy
from rl_lightning.envs.make import make_env
from tests.algorithms.running import fit, variant

FORMATS = Path(__file__).with_name("formats")
ACTIONS = json.loads((FORMATS / "1-actions.json").read_text())


@pytest.mark.parametrize("name", ACTIONS)
def test_a_released_checkpoint_acts_as_it_did_and_resumes(name):
    """Each is two epochs of that variant, with its actions on the first observations of 8 seeds."""
    path, model = FORMATS / f"1-{name}.ckpt", variant(name)
    policy, env = load_policy(path), make_env(model.env)
    for seed, expected in enumerate(ACTIONS[name]):
        observation, info = env.reset(seed=seed)
        action = policy.act(observation, action_mask=info["action_mask"] if policy.masked else None)
        assert flatten(env.action_space, action) == pytest.approx(expected, abs=1e-5)
    assert fit(model, ckpt_path=path).steps == [96, 128]
