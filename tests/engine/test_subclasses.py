"""What docs/extending.md promises to a subclass."""

import copy

import lightning
import pytest
import torch
from gymnasium.wrappers import TimeAwareObservation
from torch import nn
from torch.nn.utils import parametrizations, prune

from examples.expected_sarsa import ExpectedSarsa
from rl_lightning import DQN, PPO, SAC, InputError, load_policy
from rl_lightning.extending import Fixed, Positive, validated
from tests.algorithms.running import assert_same_weights, fit, small

SGD = {"name": "SGD", "lr": 1e-2}


class Beta(PPO):
    def __init__(self, beta=0.1, **kwargs):
        super().__init__(**kwargs)
        self.beta = beta


class Decorated(PPO):
    @validated
    def __init__(self, *, beta: Positive = 0.1, width: Fixed[int] = 4, **kwargs):
        super().__init__(**kwargs)
        self.beta = beta


class Opinionated(PPO):
    def __init__(self, *args, beta: Positive = 0.1, **kwargs):
        super().__init__(*args, gamma=0.5, entropy_weight=beta, **kwargs)
        self.beta = beta


class Auxiliary(PPO):
    def __init__(self, frozen=False, **kwargs):
        super().__init__(**kwargs)
        self.aux = nn.Linear(16, 1).requires_grad_(not frozen)

    def loss(self, batch):
        loss, metrics = super().loss(batch)
        return loss + (self.aux(self.predict(batch).features) - 1).square().mean(), metrics


class Penalized(PPO):
    def loss(self, batch):
        inputs = {key: x.clone().requires_grad_() for key, x in batch.inputs.items()}
        values, _ = self.critic(inputs, None)
        (slopes,) = torch.autograd.grad(values.sum(), list(inputs.values()), create_graph=True)
        return slopes.square().mean(), {}


def build(cls, like=PPO, seed=0, **changes):
    model = small(like, seed, **{k: v for k, v in changes.items() if k in ("optimizer", "runtime")})
    torch.manual_seed(seed)
    own = {"gamma", "entropy_weight"} if cls is Opinionated else set()
    return cls(**{key: x for key, x in model.init_args.items() if key not in own} | changes)


@pytest.mark.parametrize("cls", [Beta, Decorated, Opinionated])
def test_an_argument_is_saved_rebuilt_and_resumed(cls, tmp_path):
    fit(whole := build(cls, beta=0.5))
    assert (whole.settings["beta"], whole.settings["gamma"]) == (0.5, whole.gamma)
    assert cls(**whole.init_args).settings == whole.settings
    fit(build(cls, beta=0.5), max_epochs=2, save_to=tmp_path / "half.ckpt")
    resumed = cls.load_from_checkpoint(tmp_path / "half.ckpt")
    assert resumed.beta == 0.5
    fit(resumed, ckpt_path=tmp_path / "half.ckpt")
    assert_same_weights(resumed, whole)


def test_a_subclasss_arguments_are_checked_and_suggested():
    assert Beta(0.3, env="CartPole-v1", total_steps=1).settings["beta"] == 0.3
    with pytest.raises(InputError, match="beta: should be greater than 0"):
        build(Opinionated, beta=-1)
    with pytest.raises(InputError, match=r"betta: unknown setting; did you mean beta\?"):
        build(Beta, betta=1)


def test_a_plainly_annotated_argument_is_passed_as_it_is():
    class Keeping(PPO):
        def __init__(self, log: list, size: int = None, rate: float = 1.0, **kwargs):  # noqa: RUF013
            super().__init__(**kwargs)
            self.kept = log, size, rate

    log = []
    kept = build(Keeping, log=log, size=0.5, rate="1e-3").kept
    assert (kept[0] is log, *kept[1:]) == (True, 0.5, 1e-3)


def test_resume_rules_belong_to_the_setting_and_not_to_its_name(tmp_path):
    clipped = {"critic_clip": 1.0}
    fit(small(ExpectedSarsa, optimizer=clipped), max_epochs=2, save_to=tmp_path / "sarsa.ckpt")
    warmer = small(ExpectedSarsa, temperature=0.5, optimizer=clipped)
    assert fit(warmer, ckpt_path=tmp_path / "sarsa.ckpt").steps == [96, 128]
    fit(small(SAC), max_epochs=1, save_to=tmp_path / "sac.ckpt")
    with pytest.raises(InputError, match="temperature cannot change"):
        fit(small(SAC, temperature=0.5), ckpt_path=tmp_path / "sac.ckpt")
    fit(build(Decorated), max_epochs=1, save_to=tmp_path / "own.ckpt")
    with pytest.raises(InputError, match="width cannot change"):
        fit(build(Decorated, width=5), ckpt_path=tmp_path / "own.ckpt")


@pytest.mark.parametrize("frozen", [False, True])
def test_an_added_module_is_trained_unless_frozen(frozen):
    model = build(Auxiliary, frozen=frozen)
    before = model.aux.weight.clone()
    fit(model)
    assert torch.equal(model.aux.weight, before) == frozen


@pytest.mark.parametrize("optimizer", [{}, {"critic_lr": 1e-3}, {"name": "Adagrad"}], ids=str)
def test_a_run_that_left_a_module_untrained_resumes_and_trains_it(optimizer, tmp_path):
    early = build(Auxiliary, optimizer=optimizer)
    early.aux.requires_grad_(False)
    fit(early, max_epochs=2, save_to=tmp_path / "half.ckpt")
    fit(later := build(Auxiliary, optimizer=optimizer), ckpt_path=tmp_path / "half.ckpt")
    assert not torch.equal(later.aux.weight, early.aux.weight)


def on_both_paths(make):
    """Two threads switch the numba MLP off."""
    threads, models = torch.get_num_threads(), []
    try:
        for count in (2, 1):
            models.append(make(runtime={"threads": count}, optimizer=SGD))
            fit(models[-1])
    finally:
        torch.set_num_threads(threads)
    return models


def test_a_gradient_penalty_has_torchs_gradient():
    plain, fast = on_both_paths(lambda **changes: build(Penalized, **changes))
    torch.testing.assert_close(fast.state_dict(), plain.state_dict(), atol=1e-5, rtol=1e-4)
    untrained = build(Penalized).critic.body.hidden[0].weight
    assert (fast.critic.body.hidden[0].weight - untrained).abs().max() > 1e-3


CHANGES = {
    "hook": lambda layer: layer.register_forward_hook(lambda layer, inputs, outputs: -outputs),
    "weight hook": lambda layer: layer.weight.register_hook(torch.zeros_like),
    "pruning": lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
    "parametrisation": parametrizations.weight_norm,
}


@pytest.mark.parametrize("algorithm", [PPO, DQN])
@pytest.mark.parametrize("change", CHANGES)
def test_fast_paths_stand_aside_for_a_changed_layer(algorithm, change, tmp_path):
    def make(**changes):
        model = small(algorithm, **changes)
        CHANGES[change](model.policy.network.hidden[0])
        return model

    plain, fast = on_both_paths(make)
    torch.testing.assert_close(fast.state_dict(), plain.state_dict(), atol=1e-5, rtol=1e-4)
    assert "torch policy" in fast.collection_path
    if "hook" not in change:
        fast.trainer.save_checkpoint(tmp_path / "last.ckpt")
        inputs = {"observation": torch.randn(5, 4)}
        outputs = load_policy(tmp_path / "last.ckpt").network(inputs).outputs
        torch.testing.assert_close(outputs, fast.policy.network(inputs).outputs)


def test_a_hook_added_in_mid_fit_governs_acting():
    class OnlyLeft(lightning.Callback):
        def on_train_epoch_end(self, trainer, model):
            if trainer.current_epoch == 0:
                bias = torch.tensor([100.0, 0.0])
                model.policy.network.output.register_forward_hook(lambda *call: call[2] + bias)

    batches = fit(small(PPO), OnlyLeft(), keep_batches=True).batches
    assert any(batch.actions.any() for batch in batches[:8])
    assert not any(batch.actions.any() for batch in batches[8:])


def test_weights_may_be_frozen_and_unfrozen_in_mid_fit(tmp_path):
    class Swap(lightning.Callback):
        def setup(self, trainer, model, stage):
            model.critic.requires_grad_(False)

        def on_train_epoch_start(self, trainer, model):
            if trainer.current_epoch >= 1:
                model.critic.requires_grad_(True)
                model.policy.requires_grad_(False)
                self.at_swap = getattr(self, "at_swap", None) or copy.deepcopy(model.state_dict())

    fit(whole := small(PPO), swap := Swap())
    moved = {key for key, x in whole.named_parameters() if not torch.equal(x, swap.at_swap[key])}
    assert moved == {f"critic.{key}" for key, _ in whole.critic.named_parameters()}
    fit(small(PPO), Swap(), max_epochs=2, save_to=tmp_path / "half.ckpt")
    fit(resumed := small(PPO), Swap(), ckpt_path=tmp_path / "half.ckpt")
    torch.testing.assert_close(resumed.critic.state_dict(), whole.critic.state_dict())


@pytest.mark.parametrize("name", ["Adam", "RMSprop", "own"])
def test_a_torch_scheduler_owns_the_rate(name):
    class Scheduled(PPO):
        def configure_optimizers(self):
            own = torch.optim.Adam(self.parameters(), 0.01)
            optimizer = own if name == "own" else super().configure_optimizers()
            return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]

    # The early stop makes epochs shorter than Lightning expects.
    optimizer = {"name": name.replace("own", "Adam"), "lr": 0.01}
    rates = fit(build(Scheduled, optimizer=optimizer, kl={"stop_at": 1e-9}))
    assert rates.curve("schedule/learning_rate") == pytest.approx([0.01, 0.005, 0.0025, 0.00125])


class Projection(nn.Linear):
    def __init__(self, shape):
        super().__init__(*shape, 3)


def test_classes_stand_for_their_paths():
    model = small(PPO, env={"wrappers": [TimeAwareObservation]}, network={"encoder": Projection})
    assert model.settings["network"]["encoder"]["class_path"] == f"{__name__}.Projection"
    assert model.policy.fields[0].shape == (5,)
    assert fit(model).steps[-1] == 128
