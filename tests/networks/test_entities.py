"""Sequences, graphs and padded tables, and actions that pick one of their entities."""

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

from examples.scheduling import Scheduling, smiths_rule
from rl_lightning import (
    A2C,
    BC,
    DQN,
    PPO,
    PQN,
    QRDQN,
    SAC,
    InputError,
    RunError,
    evaluate,
    load_config,
    load_policy,
    record,
    train,
)
from rl_lightning.__main__ import main
from rl_lightning.export.graph import to_onnx
from rl_lightning.export.verification import verify
from rl_lightning.spaces.observations import describe_observations
from tests import toys
from tests.algorithms.running import JOBS, POINTER, fit, small, toy, trained

pytestmark = pytest.mark.usefixtures("folder_with_store")

PAIR = spaces.Box(-1, 1, (2,))
GRAPH = spaces.Graph(PAIR, spaces.Box(0, 1, (1,)))
KINDS = {
    "boxes": spaces.Sequence(PAIR),
    "stacked dicts": spaces.Sequence(spaces.Dict(at=PAIR, kind=spaces.Discrete(3)), stack=True),
    "categories in a dict": spaces.Dict(
        clock=toys.LINE, queue=spaces.Sequence(spaces.Discrete(3, start=1))
    ),
    "graph": GRAPH,
    "graph without edges": spaces.Graph(spaces.Discrete(4), None),
}


class Picks(toys.Constant):
    """It has no mask, and raises at an entity that is not there."""

    def __init__(self, most=5, graph=False):
        super().__init__(length=4, action_space=spaces.Discrete(most))
        self.graph = graph
        self.observation_space = spaces.Dict(
            clock=toys.LINE, items=GRAPH if graph else KINDS["boxes"]
        )

    def observe(self):
        rng = self.np_random
        self.count = rng.integers(1, self.action_space.n + 1)
        items = rng.uniform(-1, 1, (self.count, 2)).astype(np.float32)
        edges = rng.random((3, 1), np.float32), rng.integers(self.count, size=(3, 2))
        items = spaces.GraphInstance(items, *edges) if self.graph else tuple(items)
        return {"clock": super().observe(), "items": items}

    def step(self, action):
        assert action < self.count
        return super().step(action)


def picking(algorithm=PPO, graph=False, **changes):
    return small(
        algorithm,
        env=toy(Picks, graph=graph),
        network=POINTER | {"choose_from": "items"},
        **changes,
    )


@pytest.fixture(scope="module", params=[False, True], ids=["sequence", "graph"])
def picker(request):
    fit(model := picking(graph=request.param))
    return model


@pytest.mark.parametrize("space", KINDS.values(), ids=KINDS)
def test_each_kind_trains_and_acts(space):
    env = toy(toys.Spaces, observation_space=space) | {"max_entities": 64}
    policy = trained(PPO, env=env, total_steps=32).policy
    space.seed(0)
    assert policy.act(space.sample()) in (0, 1)


def test_a_graph_is_a_table_with_an_edge_in_the_row_that_it_leads_to():
    (field,), _ = describe_observations(GRAPH, capacity=3)
    graph = spaces.GraphInstance(
        np.float32([[1, 2], [3, 4]]), np.float32([[0.5]]), np.array([[0, 1]])
    )
    expected = [[1, 1, 2, 0, 0, 0, 0, 0, 0], [1, 3, 4, 1, 0.5, 0, 0, 0, 0], [0] * 9]
    assert field.read(graph).tolist() == expected


@settings(max_examples=10, deadline=None)
@given(st.permutations(range(4)), st.integers(4, 9))
def test_order_and_padding_carry_no_meaning(picker, order, room):
    field, order = picker.policy.fields[1], np.array(order)
    nodes = np.random.default_rng(0).uniform(-1, 1, (4, 2)).astype(np.float32)

    def outputs(nodes, links, room):
        items = (
            spaces.GraphInstance(nodes, np.float32([[0.3], [0.9]]), links)
            if field.edge_width
            else nodes
        )
        table = torch.from_numpy(field.with_capacity(room).read({"items": items}))
        inputs = picker.policy.normalizer({"clock": torch.ones(1, 1), "items": table[None]})
        return picker.policy.network(inputs).outputs[0, :4], picker.critic(inputs, None)[0]

    links = np.array([[0, 1], [3, 1]])
    (logits, value), other = (
        outputs(nodes, links, 4),
        outputs(nodes[order], order.argsort()[links], room),
    )
    torch.testing.assert_close(other, (logits[order], value))
    if field.edge_width:
        assert not torch.allclose(outputs(nodes, links[:, ::-1], 4)[1], value)


def test_no_entities_is_finite(picker):
    field = picker.policy.fields[1]
    inputs = picker.policy.normalizer(
        {"clock": torch.ones(1, 1), "items": torch.zeros(1, *field.shape)}
    )
    distribution = picker.policy.distribution(picker.policy.network(inputs).outputs, inputs)
    assert distribution.entropy().isfinite() & picker.critic(inputs, None)[0].isfinite()


def test_a_policy_and_its_export_take_more_entities_than_in_training(picker):
    policy, graph = picker.policy, picker.env.kwargs["graph"]
    env, model = Picks(40, graph), to_onnx(policy).SerializeToString()
    assert verify(policy, model) <= 1e-4
    seen = [env.reset(seed=seed)[0] for seed in range(8)]
    actions = [policy.act(observation) for observation in seen]
    batch = {"clock": np.ones((8, 1), np.float32), "items": [each["items"] for each in seen]}
    assert policy.act_batch(batch).tolist() == actions
    feed = {"observation.clock": batch["clock"]}
    feed["observation.items"] = policy.fields[1].with_capacity(40).read_batch(batch)
    assert onnxruntime.InferenceSession(model).run(None, feed)[0].tolist() == actions
    assert max(actions) >= 5
    result = evaluate(picker, env_kwargs={"most": 40}, baselines=["random", "constant"], episodes=2)
    assert result.mean_return == 4


@pytest.mark.parametrize("algorithm", [A2C, DQN, QRDQN, PQN])
def test_no_absent_entity_is_picked(algorithm):
    assert fit(picking(algorithm, evaluation={"every": 64})).curve("eval/mean_return") == [4, 4]


def test_a_padded_table_is_read_like_the_sequence():
    padded = JOBS | {
        "kwargs": JOBS["kwargs"] | {"padded": True},
        "read_as": {"observation": "entities"},
    }
    one, other = (trained(PPO, env=env, network=POINTER).policy for env in (JOBS, padded))
    torch.testing.assert_close(one.state_dict(), other.state_dict(), rtol=0, atol=0)


def test_a_rule_is_recorded_and_cloned_and_the_clone_starts_a_larger_run():
    record(smiths_rule, JOBS, episodes=150, output="rule.npz")
    network = POINTER | {"entity_size": 16}
    clone = BC(
        data="rule.npz",
        env=JOBS,
        total_steps=300,
        network=network,
        optimizer={"lr": 1e-2},
        evaluation={"every": None},
    )
    fit(clone, save_to="clone.ckpt")
    words = [
        "--config",
        "ppo/scheduling.yaml",
        "--init_from=clone.ckpt",
        "--model.total_steps=1",
        "--model.optimizer.lr=1e-9",
    ]
    policy = load_policy(
        train(
            load_config([*words, "--model.evaluation={every: null, baselines: null}"]), quiet=True
        ).checkpoint
    )
    result = evaluate(policy, Scheduling, 20, baselines=smiths_rule)
    assert result.mean_return > 1.02 * next(iter(result.baselines.values())).score


def test_check_offers_the_choice_and_keeps_to_it(capsys):
    assert main(["check", "examples.scheduling:Scheduling-v0", "--steps=50"]) == 0
    assert "set model.network.choose_from to observation" in capsys.readouterr().out
    words = ["--model.env.factory=tests.networks.test_entities.Picks", "--steps=50"]
    assert main(["check", *words, "--model.network.choose_from=items"]) == 0
    assert "up to 5 entities of 2 features" in capsys.readouterr().out


def test_more_entities_than_the_cap_are_refused_by_name():
    with pytest.raises(RunError, match=r"\d entities .*env\.max_entities.* allows 2"):
        fit(small(PPO, env=JOBS | {"max_entities": 2}))


@pytest.mark.parametrize(
    ("algorithm", "env", "network", "message"),
    [
        (PPO, JOBS, {"choose_from": "observations"}, "did you mean observation"),
        (PPO, {}, {"choose_from": "observation"}, "it takes a Sequence"),
        (SAC, JOBS, POINTER, "is for PPO, A2C, DQN"),
        (DQN, JOBS, POINTER | {"head": "dueling"}, "dueling cannot be combined"),
    ],
)
def test_refusals(algorithm, env, network, message):
    with pytest.raises(InputError, match=message):
        small(algorithm, env=env, network=network)


@pytest.mark.parametrize("transposed", ["edge_links", "edges"])
def test_edges_are_never_reshaped_across_their_axes(transposed):
    [field], _ = describe_observations(spaces.Graph(PAIR, PAIR))
    graph = spaces.GraphInstance(np.eye(4, 2), np.eye(3, 2), np.array([[0, 1], [1, 2], [2, 3]]))
    assert field.split(field.read(graph))[2][..., 0].sum() == 3
    with pytest.raises(InputError, match=r"edge_links of shape \(2, 3\)|do not fit"):
        field.read(graph._replace(**{transposed: getattr(graph, transposed).T}))
