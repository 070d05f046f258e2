"""The promises that hold for every algorithm and every combination of options."""

import logging
import math

import lightning
import numpy as np
import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision

from rl_lightning import A2C, PPO, PQN, InputError, RunError, load_policy
from rl_lightning.envs.make import make_env
from tests import toys
from tests.algorithms.running import (
    ALGORITHMS,
    VARIANTS,
    action_space,
    assert_same_weights,
    fit,
    policies_differ,
    small,
    toy,
    trained,
    variant,
)

every_variant = pytest.mark.parametrize("name", VARIANTS)
every_algorithm = pytest.mark.parametrize("algorithm", ALGORITHMS)


@every_variant
def test_resume_is_exact(name, tmp_path):
    whole = variant(name)
    curves = fit(whole)
    fit(variant(name), max_epochs=2, save_to=tmp_path / "half.ckpt")
    resumed = variant(name, seed=99)
    rest = fit(resumed, ckpt_path=tmp_path / "half.ckpt")
    assert_same_weights(resumed, whole)
    assert rest.steps == curves.steps[2:] == [96, 128]
    for ours, theirs in zip(rest.reports, curves.reports[2:], strict=True):
        assert ours.get("rollout/episode_return") == theirs.get("rollout/episode_return")


@every_variant
def test_the_seed_alone_decides_the_weights(name):
    """Neither evaluation nor the length of an epoch may touch them."""
    other_seed = variant(name, seed=1)
    fit(other_seed)
    plain = variant(name)
    fit(plain)
    evaluation = {"every": 20, "episodes": 2, "deterministic": False, "max_episode_steps": 10}
    evaluated = variant(name, evaluation=evaluation)
    assert len(fit(evaluated).curve("eval/mean_return")) >= 6
    assert_same_weights(evaluated, plain)
    assert policies_differ(other_seed, plain)


@every_variant
def test_a_checkpoint_alone_acts_as_in_training(name, tmp_path):
    model = variant(name)
    fit(model, save_to=tmp_path / "last.ckpt")
    policy, env = load_policy(tmp_path / "last.ckpt"), make_env(model.env)
    observation, info = env.reset(seed=0)
    for _ in range(3):
        mask = info.get("action_mask") if policy.masked else None
        if policy.masked and env.has_wrapper_attr("action_masks"):
            mask = env.get_wrapper_attr("action_masks")()
        action = policy.act(observation, action_mask=mask)
        np.testing.assert_equal(action, model.policy.act(observation, action_mask=mask))
        assert env.action_space.contains(action)
        observation, *_, info = env.step(action)


@every_variant
def test_bf16_moves_every_network(name):
    model = variant(name)
    before = {
        key: weight.clone() for key, weight in model.named_parameters() if weight.requires_grad
    }
    watch = fit(model, precision="bf16-mixed", gradient_clip_val=0.5)
    assert all(map(math.isfinite, watch.curve("loss/total")))
    assert [key for key, old in before.items() if torch.equal(model.get_parameter(key), old)] == []


class MetaByDefault(lightning.Callback):
    """Any tensor made without naming its device lands on `meta`, and fails when it is used."""

    def on_train_epoch_start(self, trainer, model):
        # The first epoch lets the optimizer make its own state.
        torch.set_default_device("meta" if trainer.current_epoch else None)


@every_variant
def test_no_tensor_is_made_on_the_default_device(name):
    model = variant(name, evaluation={"every": 64, "episodes": 1, "max_episode_steps": 5})
    try:
        fit(model, MetaByDefault())
    finally:
        torch.set_default_device(None)
    assert model.env_steps == 128


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("precision", ["32-true", "16-mixed", "bf16-mixed"])
@every_variant
def test_trains_and_resumes_on_cuda(name, precision, tmp_path):
    options = {"accelerator": "cuda", "devices": 1, "precision": precision}
    fit(variant(name), max_epochs=2, save_to=tmp_path / "half.ckpt", **options)
    watch = fit(variant(name), ckpt_path=tmp_path / "half.ckpt", **options)
    assert watch.steps == [96, 128]
    assert load_policy(tmp_path / "half.ckpt").device.type == "cpu"


class StepSizes(lightning.Callback):
    """Under SGD at rate 1, each change in the weights is the gradient that was applied."""

    def __init__(self):
        self.steps = []

    def _weights(self, model):
        return torch.cat([p.detach().flatten() for p in model.parameters() if p.requires_grad])

    def on_train_batch_start(self, trainer, model, batch, index):
        self.before = self._weights(model)

    def on_train_batch_end(self, trainer, model, outputs, batch, index):
        self.steps.append(self.before - self._weights(model))


PLAIN_SGD = {"name": "SGD", "lr": 1.0}


@every_algorithm
@pytest.mark.parametrize(("kind", "order"), [("norm", 2), ("value", math.inf)])
def test_the_trainer_clips_gradients(algorithm, kind, order):
    sizes = StepSizes()
    model = small(algorithm, optimizer=PLAIN_SGD, total_steps=32)
    fit(model, sizes, gradient_clip_val=0.01, gradient_clip_algorithm=kind)
    assert [float(step.norm(order)) for step in sizes.steps] == pytest.approx(
        [0.01] * len(sizes.steps), rel=1e-3
    )


@every_algorithm
def test_a_float16_scaler_is_undone_before_clipping(algorithm):
    """Lightning swaps 16-mixed for bf16 on a CPU, so the plugin is given by hand."""
    norms = []
    scaled = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=64.0))
    for plugins in (None, scaled):
        sizes, model = StepSizes(), small(algorithm, optimizer={"name": "SGD", "lr": 1e-2})
        fit(model, sizes, plugins=plugins, gradient_clip_val=1e3, max_steps=1)
        norms.append(float(sizes.steps[0].norm()))
    assert norms[1] == pytest.approx(norms[0], rel=0.05)


def test_accumulating_two_halves_is_one_whole_batch():
    whole = small(PPO, rollout={"minibatch_size": 16}, optimizer={"name": "SGD", "lr": 0.01})
    fit(whole)
    halves = small(PPO, rollout={"minibatch_size": 8}, optimizer={"name": "SGD", "lr": 0.01})
    fit(halves, accumulate_grad_batches=2)
    torch.testing.assert_close(halves.state_dict(), whole.state_dict())


@every_algorithm
def test_accumulation_steps_once_for_several_batches(algorithm):
    sizes, changes = (
        StepSizes(),
        {} if algorithm in (PPO, A2C, PQN) else {"replay": {"warmup_steps": 0}},
    )
    fit(small(algorithm, **changes), sizes, accumulate_grad_batches=2)
    assert [bool(step.any()) for step in sizes.steps] == [False, True] * (len(sizes.steps) // 2)


@every_algorithm
def test_an_env_that_reuses_its_arrays_trains_alike(algorithm):
    class Careless(toys.Counter):
        array = None

        def observe(self):
            if self.array is None:
                self.array = np.zeros(1, np.float32)
            self.array[:] = self.time
            return self.array

        def step(self, action):
            if isinstance(action, np.ndarray):
                action[:] = 0
            return super().step(action)

    space = action_space(algorithm)
    careful = trained(algorithm, env=toy(toys.Counter, action_space=space))
    assert_same_weights(trained(algorithm, env=toy(Careless, action_space=space)), careful)


@every_algorithm
def test_divergence_is_an_error(algorithm):
    model = small(algorithm, optimizer={"name": "SGD", "lr": 1e30})
    with pytest.raises(RunError, match="diverged"), np.errstate(all="ignore"):
        fit(model)


@every_algorithm
def test_an_env_without_a_state_hook_restarts_its_episodes(algorithm, tmp_path, caplog):
    env = toy(toys.Counter, action_space=action_space(algorithm))
    fit(small(algorithm, env=env), max_epochs=2, save_to=tmp_path / "half.ckpt")
    with caplog.at_level(logging.WARNING, "rl_lightning"):
        watch = fit(small(algorithm, env=env), ckpt_path=tmp_path / "half.ckpt")
    assert watch.steps == [96, 128]
    assert caplog.text.count("Episodes restart, and all else is kept: Counter has no") == 1
    assert set(watch.curve("rollout/episode_length")) == {3}


@pytest.mark.parametrize("precision", ["bf16-true", "64-true"])
def test_precisions_that_cannot_work_are_refused(precision):
    with pytest.raises(InputError, match=f"trainer.precision {precision}"):
        fit(small(PPO), precision=precision)
