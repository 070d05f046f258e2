"""A policy for each team."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from pettingzoo import ParallelEnv
from pettingzoo.utils import parallel_to_aec

from rl_lightning import A2C, DQN, PPO, InputError, evaluate, load_policy, train
from rl_lightning.__main__ import main
from tests import toys
from tests.algorithms.running import GRU, assert_same_weights, fit, small, toy

pytestmark = pytest.mark.usefixtures("folder_with_store")

ONE = np.ones(1, np.float32)
TAG = {"id": None, "factory": "mpe2.simple_tag_v4.parallel_env", "kwargs": {"max_cycles": 10}}
SPLIT = {"policies": {"left": ["a"], "right": ["b"]}}


class Opposites(ParallelEnv):
    """Both see the same, and are paid for opposite actions. With `unlike`, b's is continuous."""

    metadata, render_mode, possible_agents = {}, None, ["a", "b"]

    def __init__(self, unlike=False, rivals=False):
        self.unlike, self.rivals = unlike, rivals

    def observation_space(self, agent):
        return toys.LINE

    def action_space(self, agent):
        return toys.LINE if self.unlike and agent == "b" else spaces.Discrete(3)

    def state(self):
        return np.float32([self.time, 1])

    def _seen(self):
        infos = {"a": {"action_mask": np.int8([1, 1, 0])}, "b": {}}
        return dict.fromkeys("ab", ONE), infos

    def reset(self, seed=None, options=None):
        self.agents, self.time = ["a", "b"], 0
        return self._seen()

    def step(self, actions):
        assert actions["a"] != 2
        self.time += 1
        a, b = float(actions["a"] == 1), float(np.sum(actions["b"]) <= 0)
        rewards = {"a": a - b, "b": b - a} if self.rivals else {"a": a, "b": 100 * b}
        self.agents, (seen, infos) = self.agents * (self.time < 3), self._seen()
        return (
            seen,
            rewards,
            dict.fromkeys("ab", False),
            dict.fromkeys("ab", not self.agents),
            infos,
        )


def in_turns(**kwargs):
    return parallel_to_aec(Opposites(**kwargs))


def learning(factory=Opposites, agents=SPLIT, **kwargs):
    env = toy(factory, 4, **kwargs) | {"agents": agents}
    return {
        "env": env,
        "total_steps": 2_000,
        "optimizer": {"lr": 0.02},
        "rollout": {"steps": 8},
        "network": {"unit_free": True},
    }


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [(PPO, learning()), (A2C, learning(agents={}, unlike=True)), (A2C, learning(in_turns))],
    ids=["named", "unlike", "turns"],
)
def test_two_that_are_paid_for_opposite_actions_both_get_paid(algorithm, settings):
    model = small(algorithm, **settings, evaluation={"every": 2_000}, runtime={"epoch_steps": 500})
    report, (one, other) = fit(model).reports[-1], model.teams
    assert (report[f"eval/team/{one}/return"], report[f"eval/team/{other}/return"]) == (3, 300)
    assert {f"team/{one}/policy/entropy", f"team/{other}/value/explained_variance"} <= {*report}
    assert model.policy.act(ONE, action_mask=[1, 1, 0], agent="a") == 1
    assert model.policy.act(ONE, agent="b") <= 0


def test_each_has_its_own_normaliser_memory_and_central_critic():
    network = GRU | {"critic_observation_keys": ["state"]}
    model = small(PPO, env=TAG, network=network, optimizer={"critic_lr": 1e-2}, total_steps=64)
    fit(model)
    counts = {name: int(x.policy.normalizer.moments[0].count) for name, x in model.teams.items()}
    assert counts == {"adversary": 48, "agent": 16}
    assert [field.key for field in model.teams["agent"].critic.fields] == ["state"]
    rates = {group["name"]: group["lr"] for group in model.optimization.optimizer.param_groups}
    assert rates["critic/agent"] == 1e-2 != rates["actor/agent"]


def test_a_resume_carries_on_every_team():
    first, second = (small(PPO, **learning() | {"total_steps": 128}) for _ in range(2))
    fit(first, save_to="first.ckpt", max_epochs=1)
    fit(second, ckpt_path="first.ckpt", max_epochs=1)
    assert_same_weights(first, second)
    assert fit(second, ckpt_path="first.ckpt").steps == [128]


def config(settings, **more):
    return {"seed_everything": 0, "model": {"class_path": "PPO", "init_args": settings}} | more


def test_rivals_are_judged_apart_and_the_checkpoint_serves_every_command(capsys):
    outcome = train(
        config(learning(rivals=True) | {"evaluation": {"baselines": "random"}}), quiet=True
    )
    assert outcome.findings["Verdict"] == "better than random as left and random as right"

    def idle(observation, agent):
        return {"a": 0, "b": 1}[agent]

    result = evaluate(
        outcome.checkpoint, episodes=4, opponent=idle, baselines=idle, trust_code=True
    )
    assert (result.mean_return, result.verdict) == (3, "better")
    assert (
        evaluate(outcome.checkpoint, opponent=outcome.checkpoint, trust_code=True).mean_return == 0
    )
    assert main(["export", "--ckpt_path", str(outcome.checkpoint)]) == 0
    assert {path.name for path in outcome.folder.glob("*.onnx")} == {
        "last_left.onnx",
        "last_right.onnx",
    }

    settings = learning() | {
        "total_steps": 1,
        "optimizer": {"lr": 1e-12},
        "evaluation": {"every": None},
    }
    child = train(config(settings, init_from=str(outcome.checkpoint)), quiet=True)
    parent, child = (dict(load_policy(x.checkpoint).named_parameters()) for x in (outcome, child))
    torch.testing.assert_close(parent, child)


@pytest.mark.slow
def test_graphs_agree_with_eager_updates():
    settings = learning(agents={}, unlike=True) | {"evaluation": {"baselines": []}}
    eager, compiled = (
        small(PPO, **settings | {"total_steps": 128}, runtime={"compile": x}) for x in (False, True)
    )
    fit(eager), fit(compiled)
    torch.testing.assert_close(eager.state_dict(), compiled.state_dict(), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("algorithm", "settings", "message"),
    [
        (DQN, {"env": TAG}, "adversary, agent need a policy each, which PPO and A2C train"),
        (PPO, {"env": TAG, "kl": {"weight": 1}}, "kl: cannot be combined with a policy for each"),
        (PPO, {"env": TAG | {"agents": {"self_play": {}}}}, "self_play: needs one policy"),
        (PPO, {"env": TAG | {"agents": {"policies": {"all": ["*"]}}}}, "spaces of agent_0 differ"),
        (PPO, {"env": TAG | {"agents": {"policies": {"x": ["agnt_0"]}}}}, "did you mean agent_0"),
        (PPO, {"env": {"agents": {"from_tuples": True}}}, "Tuples of one length"),
    ],
)
def test_refusals(algorithm, settings, message):
    with pytest.raises(InputError, match=message):
        small(algorithm, **settings)


class Tuples(gymnasium.Env):
    observation_space = spaces.Tuple([toys.LINE] * 2)
    action_space = spaces.Tuple([toys.TWO] * 2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return (ONE, -ONE), {}

    def step(self, action):
        return (ONE, -ONE), [float(action[0] == 0), float(action[1] == 1)], True, False, {}


def test_tuples_of_agents_are_offered_by_check_and_train(capsys):
    assert main(["check", f"--model.env.factory={__name__}.Tuples", "--steps=20"]) == 0
    assert "set env.agents.from_tuples to true" in capsys.readouterr().out
    model = small(PPO, **learning(Tuples, {"from_tuples": True}), evaluation={"every": 2_000})
    assert fit(model).curve("eval/team_return") == [2]
