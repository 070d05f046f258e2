import lightning
import numpy as np
import pytest
import torch
from gymnasium import spaces

from rl_lightning import DQN, PPO, InputError, load_policy
from tests import toys
from tests.algorithms.running import fit, merged, policies_differ, small, toy, trained

FAST = {"optimizer": {"lr": 0.03}, "rollout": {"epochs": 4}}


class FirstRatios(lightning.Callback):
    def __init__(self):
        self.errors, self.is_first = [], True

    def on_train_batch_start(self, trainer, model, batch, index):
        if self.is_first:
            with trainer.precision_plugin.train_step_context():
                log_probs = model.predict(batch).distribution.log_prob(batch.actions)
            self.errors.append((log_probs - batch.log_probs).abs().max().item())
        self.is_first = batch.ends_iteration


HEADS = {
    "discrete": (spaces.Discrete(3), {}),
    "multi-discrete": (spaces.MultiDiscrete([2, 3]), {}),
    "multi-binary": (spaces.MultiBinary(3), {}),
    "narrow-gaussian": (spaces.Box(-1, 1, (3,)), {"initial_std": 0.01}),
    "simplex": (spaces.Box(0, 1, (3,)), {"head": "simplex"}),
    "mixed": (spaces.Tuple([toys.LINE, toys.TWO]), {}),
}


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.parametrize("memory", [None, "lstm", "gru"])
def test_the_first_minibatch_has_ratio_one(head, precision, memory):
    space, network = HEADS[head]
    env, ratios = toy(toys.Spaces, action_space=space), FirstRatios()
    model = small(PPO, env=env, network=network | {"memory": memory}, total_steps=48)
    fit(model, ratios, precision=precision)
    assert len(ratios.errors) == 3
    assert max(ratios.errors) < 1e-3


@pytest.mark.parametrize(
    "option",
    [
        {"clip_range": 0.01},
        {"clip_range": {"start": 0.2, "end": 0.01}},
        {"dual_clip": 1.01},
        {"value_clip": 0.01},
        {"entropy_weight": 0.5},
        {"entropy_weight": {"kind": "exponential", "start": 0.5, "steps": 50}},
        {"gamma": 0.5},
        {"kl": {"weight": 5.0}},
        {"kl": {"stop_at": 1e-4}},
        {"rollout": {"window": 48}},
        {"rollout": {"updates": 3}},
        {"rollout": {"gae_lambda": 0.0}},
        {"rollout": {"n_steps": 2}},
        {"rollout": {"normalize_advantages": False}},
        {"rollout": {"normalize_returns": True}},
        {"rollout": {"scale_rewards": True}},
        {"network": {"normalize_observations": False}},
        {"network": {"shared": True}},
        {"env": {"reward_clip": 0.1}},
        {"streams": {"reward": {"weight": -1}}},
        {"optimizer": {"critic_lr": 0.3}},
    ],
    ids=str,
)
def test_each_option_changes_what_is_learned(option):
    assert policies_differ(trained(PPO, **merged(FAST, option)), trained(PPO, **FAST))


def test_a_rollout_just_over_a_minibatch_is_split_evenly():
    model = small(PPO, env={"num_envs": 1}, rollout={"steps": 65, "minibatch_size": 64})
    watch = fit(model, keep_batches=True)
    assert {len(batch.actions) for batch in watch.batches} == {32, 33}
    assert torch.tensor(watch.curve("loss/total")).isfinite().all()


def test_a_single_sample_has_a_finite_loss():
    watch = fit(small(PPO, env={"num_envs": 1}, rollout={"steps": 1}, total_steps=4))
    assert torch.tensor(watch.curve("loss/total")).isfinite().all()


def test_the_window_keeps_each_samples_own_log_probability():
    rollout = {"window": 32, "epochs": 1, "minibatch_size": None}
    batches = fit(small(PPO, rollout=rollout, optimizer={"lr": 0.03}), keep_batches=True).batches
    first, second, third = (set(batch.log_probs.tolist()) for batch in batches[:3])
    assert [len(batch.actions) for batch in batches[:3]] == [16, 32, 32]
    assert first <= second
    assert second - first <= third
    assert not first & third


@pytest.mark.parametrize(("target", "factor"), [(1e-9, 1.5), (10.0, 0.5)])
def test_the_kl_weight_adapts_once_an_iteration(target, factor):
    model = trained(PPO, kl={"weight": 0.5, "target": target}, total_steps=48, **FAST)
    assert model.state_dict()["objectives.kl.weight"].item() == pytest.approx(0.5 * factor**3)


def test_early_stop_skips_the_remaining_passes():
    watch = fit(small(PPO, kl={"stop_at": 1e-9}, **FAST), keep_batches=True)
    assert len(watch.batches) == 128 // 8
    assert watch.steps == [32, 64, 96, 128]


def test_metrics_and_schedules_follow_env_steps():
    evaluation = {"every": 128, "episodes": 1}
    model = small(PPO, optimizer={"lr": {"start": 1e-3}}, evaluation=evaluation)
    watch = fit(model)
    assert watch.curve("schedule/learning_rate") == pytest.approx(
        [1e-3 * (1 - step / 128) for step in (8, 40, 72, 104)]
    )
    assert {name for report in watch.reports for name in report} >= {
        *("loss/total", "loss/policy", "loss/value", "policy/entropy", "policy/kl"),
        *("policy/clip_fraction", "value/explained_variance", "optimizer/gradient_norm"),
        *("rollout/episode_return", "rollout/episode_length", "eval/mean_return"),
        *("time/steps_per_second", "time/collect", "time/update", "time/evaluate"),
    }


def test_everything_at_once(tmp_path):
    """Masks, memory, Dict observations, streams, both clips, a KL penalty and a teacher."""
    env, network = toy(toys.Everything), {"memory": "lstm", "memory_size": 8}
    fit(small(PPO, env=env, network={"memory": "gru"}), save_to=tmp_path / "teacher.ckpt")

    def student(seed=0):
        return small(
            PPO,
            seed,
            env=env,
            network=network | {"observation_keys": ["image", "position"], "shared": True},
            streams={"task": {}, "cost": {"source": "info"}, "new": {"source": "curiosity"}},
            teacher={
                "checkpoint": tmp_path / "teacher.ckpt",
                "feature_weight": 0.1,
                "action_weight": 0.1,
            },
            kl={"weight": 0.5, "target": 0.01},
            dual_clip=3,
            value_clip=10,
        )

    whole = student()
    report = fit(whole, save_to=tmp_path / "student.ckpt").reports[-1]
    for name in ("teacher_features", "teacher_actions", "kl_penalty", "curiosity"):
        assert report[f"loss/{name}"] > 0
    assert report["stream/cost/reward"] < 0 < report["stream/new/reward"]

    fit(student(), max_epochs=1, save_to=tmp_path / "early.ckpt")
    fit(resumed := student(seed=1), ckpt_path=tmp_path / "early.ckpt")
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)

    (tmp_path / "teacher.ckpt").unlink()
    observation, _ = toys.Everything().reset(seed=0)
    del observation["secret"]
    assert load_policy(tmp_path / "student.ckpt").act(observation, action_mask=[0, 0, 1]) == 2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"dual_clip": 1}, "dual_clip: should be greater than 1"),
        ({"kl": {"target": 0.01}}, "kl.target: adapts the weight"),
        ({"rollout": {"window": 4}}, "rollout.window: is less than a rollout"),
        ({"network": {"memory": "gru"}, "rollout": {"sequence_length": 3}}, "should divide"),
        ({"network": {"head": "simplex"}}, "network.head: simplex needs"),
        ({"network": {"head": "dueling"}}, "network.head: dueling is for DQN"),
        ({"network": {"observation_keys": ["speed"]}}, "no key speed"),
        ({"streams": {"a": {"index": 1}}}, "streams.a.index"),
        ({"env": toy(toys.Everything), "streams": {"costs": {"source": "info"}}}, "mean cost"),
        ({"optimizer": {"name": "Muon"}}, "optimizer.name: Muon"),
        ({"streams": {"a b": {}}}, "streams.a b"),
        ({"env": toy(toys.Constant, reward=[1, 2])}, "streams: the reward has 2 entries"),
        ({"env": {"compiled": True, "kwargs": {"sutton_barto_reward": True}}}, "env.compiled"),
        ({"optimizer": {"name": "Adamw"}}, "did you mean AdamW"),
        ({"optimizer": {"kwargs": {"beta": 1}}}, "optimizer.kwargs"),
        ({"gama": 0.9}, "gama: unknown setting; did you mean gamma"),
    ],
    ids=str,
)
def test_contradictions_are_refused_by_name(settings, message):
    with pytest.raises(InputError, match=message):
        small(PPO, **settings)


def test_an_environment_instance_is_refused_with_what_to_pass_instead():
    with pytest.raises(InputError, match="env: should be an id, or a function that makes"):
        PPO(env=toys.Everything(), total_steps=1)


def test_a_teacher_that_does_not_fit_is_refused(tmp_path):
    fit(small(DQN, env={"id": "MountainCar-v0"}), max_epochs=1, save_to=tmp_path / "other.ckpt")
    with pytest.raises(
        InputError, match=r"teacher.checkpoint: .* reads observation as vector \(2,"
    ):
        small(PPO, teacher={"checkpoint": tmp_path / "other.ckpt", "action_weight": 1})


def test_another_teacher_is_refused_on_resume(tmp_path):
    def student(name):
        fit(small(PPO), max_epochs=1, save_to=tmp_path / name)
        return small(PPO, teacher={"checkpoint": tmp_path / name, "action_weight": 1})

    fit(student("a.ckpt"), max_epochs=1, save_to=tmp_path / "student.ckpt")
    with pytest.raises(InputError, match=r"teacher\.checkpoint cannot change"):
        fit(student("b.ckpt"), ckpt_path=tmp_path / "student.ckpt")


def test_a_stream_from_info_takes_the_python_env_and_warns_if_it_is_absent(caplog):
    model = trained(PPO, streams={"task": {}, "bonus": {"source": "info"}})
    assert "has no info for the streams" in model.collection_path
    assert "the first step's info has no bonus" in caplog.text


def test_the_loss_is_the_papers_with_each_term_and_sign():
    settings = {"entropy_weight": 0.3, "value_weight": 0.7, "clip_range": 0.1}
    model = small(PPO, **settings, kl={"weight": 2.0}, **FAST)
    batch = fit(model, keep_batches=True, max_epochs=1).batches[0]  # of an earlier policy
    prediction = model.predict(batch)
    now, before = prediction.distribution.log_probs, batch.columns["old_distribution"]
    ratio = (now.gather(1, batch.actions.long())[:, 0] - batch.log_probs).exp()
    assert (abs(ratio - 1) > 0.1).any()
    surrogate = torch.minimum(ratio * batch.advantages, ratio.clamp(0.9, 1.1) * batch.advantages)
    entropy, kl = -(now.exp() * now).sum(1), (before.exp() * (before - now)).sum(1)
    error = (prediction.values - batch.targets).square()
    expected = -surrogate.mean() + 0.7 * error.mean() - 0.3 * entropy.mean() + 2 * kl.mean()
    torch.testing.assert_close(model.loss(batch)[0], expected)


@pytest.mark.parametrize("lr", [3e-4, 1e-1])
def test_the_learning_rate_follows_the_kl_from_either_side(lr):
    settings = {"kl": {"lr_target": 0.01}, "optimizer": {"lr": lr}, "total_steps": 4_096}
    watch = fit(small(PPO, env={"id": "Pendulum-v1"}, rollout={"steps": 32}, **settings))
    assert 0.005 < np.median(watch.curve("policy/exact_kl")[-30:]) < 0.02
    assert 3e-4 < watch.curve("schedule/learning_rate")[-1] < 1e-1


def test_the_kl_adapts_nothing_while_there_is_nothing_to_gain():
    kl = {"lr_target": 0.01, "weight": 1.0, "target": 0.01}
    model = trained(PPO, env=toy(toys.Counter), gamma=0.1, kl=kl)
    assert (model.objectives["kl"].lr_factor, model.objectives["kl"].weight) == (1.0, 1.0)


def test_a_ratio_that_would_overflow_leaves_the_gradients_finite():
    model = small(PPO, env={"id": "Pendulum-v1"})
    batch = fit(model, keep_batches=True).batches[-1]
    batch.log_probs.fill_(-1e4)
    gradients = torch.autograd.grad(model.loss(batch)[0], [*model.policy.parameters()])
    assert all(each.isfinite().all() for each in gradients)


@pytest.mark.parametrize(("envs", "size"), [(2, 8), (16, 32)])
def test_minibatches_grow_with_the_envs(envs, size):
    model = small(PPO, env={"num_envs": envs}, rollout={"minibatch_per_env": 2})
    assert {len(batch.actions) for batch in fit(model, keep_batches=True).batches} == {size}
