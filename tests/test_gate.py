"""`model.controller`. The plant runs the controller too, and raises at a larger correction."""

import dataclasses
import itertools

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict
from hypothesis import given
from hypothesis import strategies as st

from examples.two_tanks import PI, TwoTanks
from rl_lightning import (
    A2C,
    PPO,
    SAC,
    TD3,
    TQC,
    InputError,
    RunError,
    evaluate,
    load_policy,
    record,
    train,
)
from rl_lightning.__main__ import main
from rl_lightning.gate import Gate
from rl_lightning.spaces.actions import Actions, describe_actions, with_controller, with_max_change
from rl_lightning.spaces.controller import ControllerConfig
from rl_lightning.spaces.layout import ORIGINAL, Original
from tests import toys
from tests.algorithms.running import CONTROLLED, fit, small, toy, trained

pytestmark = pytest.mark.usefixtures("folder_with_store")

AUTHORITY = 0.1
BESIDE = {"controller": {"player": PI, "authority": AUTHORITY}}


class Guarded(TwoTanks):
    largest = 0.0

    def reset(self, **kwargs):
        self.pi, self.steps = PI(), 0
        self.seen, info = super().reset(**kwargs)
        return self.seen, info

    def step(self, action):
        correction = abs(float(action[0]) - self.pi(self.seen))
        assert correction <= AUTHORITY + 1e-6
        Guarded.largest, self.steps = max(Guarded.largest, correction), self.steps + 1
        self.seen, reward, _, _, info = super().step(action)
        return self.seen, reward, False, self.steps == 12, info


def full_power(observation):
    return 1.0


def run(class_path="PPO", **changes):
    settings = {"env": toy(Guarded), "total_steps": 256, **BESIDE} | changes
    return train({"model": {"class_path": class_path, "init_args": settings}}, quiet=True)


@pytest.mark.parametrize("algorithm", [PPO, A2C, SAC, TD3, TQC])
def test_before_any_update_the_policy_is_the_controller(algorithm):
    model = small(algorithm, env=toy(Guarded), **BESIDE)
    result = evaluate(model, episodes=3, baselines=["controller", PI])
    assert result.returns == evaluate(PI, Guarded, 3).returns
    assert [each.difference for each in result.baselines.values()] == [0, 0]


@pytest.mark.parametrize("algorithm", [PPO, SAC, TD3])
def test_training_and_evaluation_stay_within_the_authority(algorithm):
    Guarded.largest = 0.0
    model = small(algorithm, env=toy(Guarded), evaluation={"every": 64}, **BESIDE)
    fit(model)
    assert [field.key for field in model.policy.fields] == ["observation", "controller_action"]
    assert Guarded.largest > AUTHORITY / 10


def test_so_do_baselines_and_commands_and_the_checkpoint_gives_the_sum(tmp_path):
    free = train(
        {
            "model": {
                "class_path": "PPO",
                "init_args": {
                    "env": toy(TwoTanks),
                    "total_steps": 16,
                    "evaluation": {"every": None},
                },
            }
        },
        quiet=True,
    )
    others = ["random", "constant", full_power, free.checkpoint]
    outcome = run(evaluation={"baselines": others})
    assert len(outcome.baselines) == 5
    assert outcome.baselines["controller"].score < 0
    policy, env, returns = load_policy(outcome.checkpoint), Guarded(), []
    for seed in range(2):
        observation, total = env.reset(seed=seed)[0], 0.0
        policy.reset()
        for _ in range(12):
            observation, reward, *_ = env.step(policy.act(observation))
            total += reward
        returns.append(total)
    assert evaluate(outcome.checkpoint, episodes=2).returns == pytest.approx(returns, abs=1e-6)
    assert record(outcome.checkpoint, episodes=2, epsilon=0.5, output="x.npz").steps == 24
    config = ["--config", str(outcome.folder / "config.yaml")]
    assert main(["check", *config, "--steps", "100"]) == 0
    assert main(["evaluate", "random", *config, "--baseline", "controller"]) == 0
    as_baseline = evaluate(PI, Guarded, 2, baselines=outcome.checkpoint).baselines
    assert next(iter(as_baseline.values())).score == pytest.approx(np.mean(returns), abs=1e-6)


def test_each_row_of_a_batch_has_a_controller_that_resets_alone():
    policy, seen = small(SAC, **CONTROLLED).policy, np.full((2, 3), 0.01, np.float32)
    first, second = policy.act_batch(seen), policy.act_batch(seen)
    policy.reset([1])
    third = policy.act_batch(seen)
    assert third[1] == first[1] != second[1]
    assert third[0] - second[0] == pytest.approx(second[0] - first[0], abs=1e-6)


@pytest.mark.slow
def test_auto_races_beside_it():
    outcome = run("auto", env={"factory": Guarded}, total_steps=1_500)
    assert "controller" in outcome.baselines


@given(st.lists(st.tuples(st.floats(-3, 3), st.floats(-2, 6)), min_size=1, max_size=8))
def test_the_rate_limit_always_holds_and_the_band_wherever_both_can(steps):
    parts = with_max_change(describe_actions(Box(-1.0, 5.0, (1,))), 0.7)
    actions = Actions(with_controller(parts, ControllerConfig(player=lambda x: x, authority=0.1)))
    gate, previous = Gate(actions, 1), 0.0
    for raw, wanted in steps:
        shown = gate.show({ORIGINAL: np.array([Original(wanted, {})])})
        sent = gate.send(actions.values(np.array([[raw]])), shown, corrects=True).item()
        wanted = np.clip(wanted, -1, 5)
        assert -1 <= sent <= 5
        assert abs(sent - previous) <= 0.7 + 1e-5
        assert abs(sent - wanted) <= max(0.6, abs(wanted - previous) - 0.7) + 1e-5
        previous = sent


class Opaque:
    def __init__(self):
        self.inner_loop = toys.Integrator()

    def __call__(self, observation):
        return 0.0


def test_a_state_that_no_checkpoint_holds_restarts_episodes_and_loses_nothing():
    model = small(SAC, controller={"player": Opaque})
    fit(model, save_to="a.ckpt")
    assert "controller holds objects" in model.env_info.inexact_because


def test_the_state_of_a_class_with_slots_is_restored():
    @dataclasses.dataclass(slots=True)
    class Ramp:
        level: float = 0.0

        def __call__(self, observation):
            self.level += 0.25
            return self.level

    parts = with_controller(describe_actions(Box(0, 1, (1,))), ControllerConfig(player=Ramp))
    one, other = (Gate(Actions(parts), 1) for _ in range(2))
    seen = {ORIGINAL: np.array([Original(None, {})])}
    for gate in (one, one, other):
        gate.show(seen)
    other.load_state_dict(one.state_dict())
    assert other.show(seen)["controller_action"] == 0.75


def with_a_state(observation): ...


with_a_state.reset = lambda: None
UNBOUNDED = {
    "factory": lambda: gymnasium.wrappers.TransformAction(
        TwoTanks(), abs, Box(-np.inf, np.inf, (1,))
    )
}


@pytest.mark.parametrize(
    ("algorithm", "changes", "message"),
    [
        (PPO, {"env": {"id": "CartPole-v1"}}, "controller: is for Box actions"),
        (PPO, {"env": UNBOUNDED | {"id": None}}, "controller: needs actions with finite bounds"),
        (PPO, {"env": {"id": "examples.point_mass:PointMass-v0"}}, "controller: is for a single"),
        (PPO, {"env": {"workers": 1}}, "controller: cannot be combined with env.workers"),
        (PPO, {"symmetry": toys.mirror_everything}, "symmetry: cannot be combined with controller"),
        (PPO, {"network": {"initial_action": [0.0]}}, "initial_action: cannot be combined"),
        (SAC, {"data": "logs.npz"}, "data: cannot be combined with controller"),
        (SAC, {"controller": "tests.toys.Missing"}, "controller.player: .*has no Missing"),
        (SAC, {"controller": with_a_state}, "keeps a state"),
        (SAC, {"controller": lambda seen, n=itertools.count(): next(n) / 99}, "keeps a state"),
        (SAC, {"controller": lambda observation, info: 0}, "is given only an observation"),
    ],
)
def test_what_cannot_work_is_refused_by_name(algorithm, changes, message):
    settings = CONTROLLED | changes | {"env": {"id": "Pendulum-v1"} | changes.get("env", {})}
    with pytest.raises(InputError, match=message):
        small(algorithm, **settings)


@pytest.mark.parametrize("action", [np.nan, [1.0, 2.0], None])
def test_a_controller_that_gives_no_action_is_named(action):
    with pytest.raises(RunError, match=r"the controller .* which is no action"):
        small(SAC, controller=lambda observation: action)


def test_parts_of_a_dict_each_get_their_share():
    space = Dict({"flow": Box(0.0, 10.0, (1,)), "heat": Box(-1.0, 1.0, (1,))})
    rule = ControllerConfig(player=lambda seen: {"flow": 5, "heat": 0.9}, authority=0.25)
    actions = Actions(with_controller(describe_actions(space), rule))
    gate = Gate(actions, 1)
    shown = gate.show({ORIGINAL: np.array([Original(None, {})])})
    sent = gate.send(actions.values(np.array([[-1.0, 1.0]])), shown, corrects=True)
    assert sent.tolist() == [[2.5, 1.0]]


def test_another_users_checkpoint_runs_no_controller_unasked(as_another_user):
    fit(small(SAC, **CONTROLLED), save_to="a.ckpt")
    as_another_user()
    with pytest.raises(InputError, match=r"toys\.Integrator.*trust"):
        load_policy("a.ckpt")


def test_exports_take_the_controllers_action_and_fall_back_on_it():
    import onnxruntime

    from rl_lightning.export.graph import to_onnx
    from rl_lightning.export.verification import verify

    policy = trained(SAC, **CONTROLLED).policy
    model, seen = to_onnx(policy).SerializeToString(), np.float32([[0.6, 0.8, 0.1]] * 3)
    assert verify(policy, model) < 1e-4
    given = np.float32([[toys.Integrator()(seen[0])], [0.5], [np.nan]])
    seen[1, 0] = np.nan
    feed = {"observation": seen, "controller_action": given}
    (actions,) = onnxruntime.InferenceSession(model).run(None, feed)
    assert actions[:, 0] == pytest.approx([policy.act(seen[0])[0], 0.5, 0.0], abs=1e-6)
