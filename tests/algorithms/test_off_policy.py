import copy

import lightning
import pytest
import torch
from gymnasium import spaces
from torch.nn.utils import parameters_to_vector

from rl_lightning import DQN, QRDQN, SAC, TD3, TQC, InputError
from tests import toys
from tests.algorithms.running import (
    action_space,
    fit,
    merged,
    policies_differ,
    small,
    toy,
    trained,
)
from tests.envs.batched.simulators import walks

FAST = {"optimizer": {"lr": 0.03}}
SHARED_OPTIONS = [
    {"gamma": 0.5},
    {"replay": {"n_steps": 3}},
    {"replay": {"prioritized": True}},
    {"replay": {"warmup_steps": 40}},
]


@pytest.mark.parametrize(
    ("algorithm", "option"),
    [
        *((algorithm, option) for algorithm in (DQN, SAC, TD3) for option in SHARED_OPTIONS),
        (DQN, {"double": False}),
        (DQN, {"huber_delta": None}),
        (DQN, {"epsilon": 1.0}),
        (DQN, {"target_every": 8}),
        (DQN, {"optimizer": {"name": "AdamW", "kwargs": {"amsgrad": True}}}),
        (DQN, {"optimizer": {"name": "Adafactor"}}),
        (SAC, {"learn_temperature": False}),
        (SAC, {"target_entropy": 5}),
        (SAC, {"tau": 0.5}),
        (TD3, {"exploration_noise": 0.5}),
        (TD3, {"target_noise": 0.0}),
        (TD3, {"target_noise_clip": 0.01}),
        (TD3, {"actor_every": 3}),
        (TD3, {"replay": {"noise_steps": 50}}),
        (TQC, {"dropped_quantiles": 10}),
    ],
    ids=str,
)
def test_each_option_changes_what_is_learned(algorithm, option):
    assert policies_differ(trained(algorithm, **merged(FAST, option)), trained(algorithm, **FAST))


@pytest.mark.parametrize(
    "option", [{"priority_exponent": 1.0}, {"importance_exponent": 0.0}], ids=str
)
def test_priority_options_change_what_is_learned(option):
    replay = {"prioritized": True}
    assert policies_differ(trained(DQN, replay=replay | option), trained(DQN, replay=replay))


@pytest.mark.parametrize("algorithm", [DQN, SAC, TD3])
@pytest.mark.parametrize("ends", ["terminated", "truncated"])
def test_no_transition_crosses_a_reset(algorithm, ends):
    env = toy(toys.Counter, ends=ends, action_space=action_space(algorithm))
    model = small(algorithm, env=env, network={"normalize_observations": False}, total_steps=320)
    for batch in fit(model, keep_batches=True).batches:
        now, following = batch.inputs["observation"][:, 0], batch.next_inputs["observation"][:, 0]
        bootstraps = batch.discounts > 0
        assert torch.equal(bootstraps, (now < 2) | (ends == "truncated"))
        assert torch.equal(following[bootstraps], now[bootstraps] + 1)


def test_target_updates_fire_on_crossing():
    """Every 10 steps with 3 envs and iterations of 12 steps: 12 times in 120 steps."""
    replay = {"warmup_steps": 1000}
    model = small(
        DQN, env={"num_envs": 3}, total_steps=120, target_every=10, tau=0.1, replay=replay
    )
    with torch.no_grad():
        model.target.output.bias.copy_(model.policy.network.output.bias + 1)
    assert fit(model).steps[-1] == 120
    gap = model.target.output.bias - model.policy.network.output.bias
    assert gap.tolist() == pytest.approx([0.9**12] * 2)


def test_dueling_values_average_to_the_states_value():
    head = small(DQN, network={"head": "dueling"}).policy.head
    assert head.values(torch.tensor([[1.0, 3.0, 10.0]])).tolist() == [[9.0, 11.0]]


@pytest.mark.parametrize("algorithm", [SAC, TD3])
@pytest.mark.parametrize("bf16", [False, True])
def test_each_term_moves_only_its_own_network(algorithm, bf16):
    model = small(algorithm)
    batch = fit(model, keep_batches=True).batches[-1]
    model.delays_actor = False
    with torch.autocast("cpu", enabled=bf16):
        _, terms = model.loss(batch)

    def moves(term, network):
        weights = list(network.parameters())
        gradients = torch.autograd.grad(terms[term], weights, retain_graph=True, allow_unused=True)
        return any(gradient is not None and gradient.any() for gradient in gradients)

    assert moves("loss/policy", model.policy)
    assert moves("loss/value", model.critics)
    assert not moves("loss/policy", model.critics)
    assert not moves("loss/value", model.policy)


@pytest.mark.parametrize("name", ["AdamW", "NAdam"])
def test_td3_leaves_the_actor_and_its_momentum_alone_on_skipped_steps(name):
    moved = []

    class Compare(lightning.Callback):
        def state(self, trainer, model):
            optimizer = trainer.optimizers[0]
            actor = next(group for group in optimizer.param_groups if group["name"] == "actor")
            moments = [
                optimizer.state.get(p, {}).get("exp_avg", torch.zeros(1)) for p in actor["params"]
            ]
            networks = model.policy, model.target_actor, model.target_critics
            parts = [*(each.parameters() for each in networks), moments, model.critics.parameters()]
            return copy.deepcopy([parameters_to_vector(part).detach() for part in parts])

        def on_train_batch_start(self, trainer, model, *_):
            self.before = self.state(trainer, model)

        def on_train_batch_end(self, trainer, model, *_):
            pairs = zip(self.before, self.state(trainer, model), strict=True)
            moved.append([not torch.equal(old, new) for old, new in pairs])

    fit(small(TD3, optimizer={"name": name}, actor_every=3, total_steps=32), Compare())
    assert moved == [[False] * 4 + [True], [False] * 4 + [True], [True] * 5] * 3


@pytest.mark.parametrize(("target", "rises"), [(5.0, True), (-5.0, False)])
def test_the_temperature_moves_the_entropy_towards_its_target(target, rises):
    assert (trained(SAC, target_entropy=target).log_temperature.item() > 0) == rises


@pytest.mark.parametrize(("warm_up", "warnings"), [(16, 0), (17, 1)])
def test_a_budget_that_ends_within_the_warm_up_is_warned_of(warm_up, warnings, caplog):
    watch = fit(small(DQN, total_steps=10, replay={"warmup_steps": warm_up}), keep_batches=True)
    assert caplog.text.count("so no update will be made") == warnings == (not watch.batches)


def test_a_checkpoint_without_replay_refills_before_learning(tmp_path):
    model = small(DQN)

    class Save(lightning.Callback):
        def on_report(self, trainer, model, metrics):
            with model.without_replay():
                trainer.save_checkpoint(tmp_path / "light.ckpt")

    fit(model, Save(), max_epochs=3)
    assert (
        len(fit(small(DQN), ckpt_path=tmp_path / "light.ckpt", keep_batches=True).batches) == 3 * 3
    )


@pytest.mark.parametrize(
    ("algorithm", "settings", "message"),
    [
        (DQN, {"env": {"id": "Pendulum-v1"}}, "DQN cannot train on Pendulum-v1: .* SAC and TD3"),
        (DQN, {"env": toy(toys.Spaces, action_space=spaces.MultiBinary(2))}, "PPO, A2C and SAC"),
        (TD3, {"env": {"id": "CartPole-v1"}}, "TD3 cannot train on CartPole-v1: .* DQN"),
        (TD3, {"env": toy(toys.Spaces, action_space=spaces.Box(0, float("inf")))}, "finite bounds"),
        (DQN, {"env": toy(toys.Constant, reward=[1, 2])}, "the reward is a vector; PPO"),
        (DQN, {"network": {"shared": True}}, "network.shared: needs an actor and a critic"),
        (DQN, {"network": {"quantiles": 5}}, "network.quantiles: is for QRDQN and TQC"),
        (DQN, {"network": {"critics": 5}}, "network.critics: needs an actor and a critic"),
        (DQN, {"network": {"critic_hidden_sizes": [4]}}, "network.critic_hidden_sizes: needs"),
        (DQN, {"network": {"layer_norm": "critic"}}, "network.layer_norm: critic needs"),
        (DQN, {"network": {"memory": "gru"}}, "replay.batch_size: is less than a sequence"),
        (DQN, {"replay": {"noise_steps": 9}}, "replay.noise_steps: is for Box actions"),
        (DQN, {"replay": {"hindsight": 0.8}}, "hindsight: .* CartPole-v1 lacks .* compute_reward"),
        (QRDQN, {"network": {"quantiles": 1e7}}, "network.quantiles: needs .* GB"),
        (TQC, {"network": {"quantiles": 2}}, "dropped_quantiles: should be less than"),
        (SAC, {"network": {"critics": 1e10}}, "network.critics: needs .* GB"),
        (SAC, {"network": {"critic_hidden_sizes": [1e6, 1e6]}}, "critic_hidden_sizes: needs .* GB"),
        (SAC, {"network": {"critic_observation_keys": ["x"]}}, "critic_observation_keys: no key x"),
        (DQN, {"optimizer": {"critic_lr": 0.1}}, "optimizer.critic_lr"),
        (DQN, {"replay": {"capacity": 1e14}}, r"replay.capacity: needs .* memory, [\d.,]+ GB"),
        (DQN, {"replay": {"capacity": 4}}, "replay.capacity: should be at least"),
        (SAC, {"target_entropy": 1, "learn_temperature": False}, "target_entropy: contradicts"),
    ],
    ids=str,
)
def test_what_cannot_work_is_refused_at_the_start(algorithm, settings, message):
    with pytest.raises(InputError, match=message):
        small(algorithm, **settings)


def test_dqns_target_follows_the_steps_that_count(monkeypatch):
    shares = []
    monkeypatch.setattr("rl_lightning.algorithms.dqn.move_towards", lambda *x: shares.append(x[2]))
    fit(model := small(DQN, env=toy(walks), target_every=20, tau=0.5, total_steps=300))
    assert shares == [0.5] * (model.env_steps // 20)  # a quarter of the rows only reset an env


@pytest.mark.parametrize("double", [True, False])
def test_dqns_loss_is_the_squared_error_of_its_target(double):
    model = small(DQN, double=double, huber_delta=None, optimizer={"lr": 0.03})
    batch = fit(model, keep_batches=True).batches[-1]
    online, target = (x(batch.next_inputs).outputs for x in (model.policy.network, model.target))
    best = (online if double else target).argmax(1, keepdim=True)
    wanted = batch.rewards + batch.discounts * target.gather(1, best)[:, 0]
    q = model.policy.network(batch.inputs).outputs.gather(1, batch.actions.long())[:, 0]
    torch.testing.assert_close(model.loss(batch)[0], (q - wanted).square().mean())


def test_td3s_critics_learn_the_lower_target_and_its_actor_climbs_the_first():
    model = small(TD3, target_noise=0.0, actor_every=1, optimizer={"lr": 0.03})
    batch = fit(model, keep_batches=True).batches[-1]

    def values(critics, inputs, actions):
        return torch.stack([each(inputs, actions=actions).outputs[:, 0] for each in critics])

    following = model.target_actor(batch.next_inputs).outputs.tanh()
    lower = values(model.target_critics, batch.next_inputs, following).amin(0)
    errors = (
        values(model.critics, batch.inputs, batch.actions) - batch.rewards - batch.discounts * lower
    )
    own = model.policy.network(batch.inputs).outputs.tanh()
    metrics = model.loss(batch)[1]
    torch.testing.assert_close(metrics["loss/value"], errors.square().mean())
    torch.testing.assert_close(
        metrics["loss/policy"], -values(model.critics, batch.inputs, own)[0].mean()
    )
