"""Whatever fails outside the training state, that state is kept."""

import io
import logging
import sys
from pathlib import Path

import gymnasium
import lightning
import pytest

from rl_lightning import PPO, InputError, train
from rl_lightning.__main__ import main
from rl_lightning.runs.callbacks.saving import AtomicCheckpointIO, is_best
from tests.algorithms.running import QUIET
from tests.fitting import EPOCH, FOLDER, TINY, assert_same_weights, saved, saved_step, tiny

pytestmark = pytest.mark.usefixtures("empty_folder")

LAST, BEST = FOLDER / "last.ckpt", FOLDER / "best.ckpt"
UNTRACKED = ("--trainer.logger=false", "--run.checkpoint_seconds=3600")


def run(*options, callbacks=()):
    return train(tiny(*UNTRACKED, *options), callbacks=callbacks, quiet=True)


def spoil(path):
    """Zeros inside the largest tensor, which torch itself loads without a word."""
    content = path.read_bytes()
    weight = saved(path)["state_dict"]["policy.network.hidden.0.weight"].numpy().tobytes()
    path.write_bytes(content.replace(weight, bytes(len(weight))))


class Fail(lightning.Callback):
    def __init__(self, hook):
        setattr(self, hook, self.fail)

    def fail(self, trainer, algorithm, *metrics):
        if algorithm.env_steps == 2 * EPOCH:
            raise ZeroDivisionError


@pytest.mark.parametrize("hook", ["on_report", "on_train_epoch_end", "on_train_epoch_start"])
def test_an_error_between_epochs_saves_a_state_that_resumes_exactly(hook):
    with pytest.raises(ZeroDivisionError):
        run(callbacks=[Fail(hook)])
    assert saved_step(LAST) == saved_step(BEST) == 2 * EPOCH
    assert_same_weights(run("--ckpt_path=last").checkpoint, run().checkpoint)


class Brittle(gymnasium.Wrapper):
    armed = False

    def step(self, action):
        if self.armed and self.unwrapped._sutton_barto_reward:
            raise ZeroDivisionError
        return self.env.step(action)


def test_an_evaluation_that_raises_keeps_the_training(monkeypatch):
    class Arm(lightning.Callback):
        def on_train_start(self, trainer, algorithm):
            monkeypatch.setattr(Brittle, "armed", True)

    held_out = "--model.evaluation.env_kwargs.sutton_barto_reward=true"
    with pytest.raises(ZeroDivisionError):
        run(f"--model.env.wrappers+={__name__}.Brittle", held_out, callbacks=[Arm()])
    assert (saved_step(LAST), BEST.exists()) == (2 * EPOCH, False)


def test_a_kill_between_the_two_saves_keeps_the_best_policy(monkeypatch):
    save, names = AtomicCheckpointIO.save_checkpoint, []

    def watch(self, checkpoint, path, **options):
        names.append((checkpoint["rl_lightning"]["env_steps"], Path(path).name))
        save(self, checkpoint, path)

    monkeypatch.setattr(AtomicCheckpointIO, "save_checkpoint", watch)
    run("--run.checkpoint_seconds=0", "--model.total_steps=128")
    assert names == [(64, "last.ckpt"), (128, "best.ckpt"), (128, "last.ckpt")]


def test_a_run_resumes_without_its_config_and_with_a_cut_best(caplog):
    run("--model.total_steps=128")
    (FOLDER / "config.yaml").unlink()
    BEST.write_bytes(BEST.read_bytes()[:1000])
    with caplog.at_level(logging.WARNING):
        outcome = run("--ckpt_path=last")
    assert "best.ckpt is truncated" in caplog.text
    assert (outcome.folder, saved_step(LAST), saved_step(BEST)) == (FOLDER, 256, 256)


def test_a_damaged_checkpoint_is_never_used(capsys):
    run("--model.total_steps=128")
    spoil(LAST)
    assert saved_step(LAST) == 128
    model = PPO(**tiny()["model"]["init_args"])
    for use in (
        lambda: run(f"--init_from={LAST}"),
        lambda: PPO.load_from_checkpoint(LAST),
        lambda: PPO.load_from_checkpoint(io.BytesIO(LAST.read_bytes())),
        lambda: lightning.Trainer(**QUIET).fit(model, ckpt_path=LAST),
    ):
        with pytest.raises(InputError, match="is damaged"):
            use()
    with pytest.raises(InputError, match=r"is damaged.*also has .*best\.ckpt"):
        run("--ckpt_path=last")
    assert main(["evaluate", f"--ckpt_path={LAST}"]) == 2
    assert run(f"--ckpt_path={BEST}").env_steps == 256


def test_training_carries_on_when_its_output_is_lost(monkeypatch):
    class Closed(io.StringIO):
        def write(self, text):
            raise BrokenPipeError

    monkeypatch.setattr(sys, "stdout", Closed())
    assert main(["fit", *TINY, *UNTRACKED]) == 0
    assert saved_step(LAST) == 256


class Scripted(gymnasium.Wrapper):
    """The first evaluation succeeds with a low return, and later ones fail with a high one."""

    is_first = True

    def step(self, action):
        observation, _, _, _, _ = self.env.step(action)
        return (
            observation,
            1.0 if self.is_first else 9.0,
            True,
            False,
            {"is_success": self.is_first},
        )


def test_best_follows_the_chosen_metric_also_after_a_resume(monkeypatch, capsys):
    options = (
        f"--model.env.wrappers+={__name__}.Scripted",
        "--model.evaluation.metric=success_rate",
    )
    run(*options, "--model.total_steps=128")
    monkeypatch.setattr(Scripted, "is_first", False)
    assert main(["fit", *TINY, *UNTRACKED, *options, "--ckpt_path=last"]) == 0
    output = capsys.readouterr().out
    assert saved_step(BEST) == 128
    assert "eval 9.00, success_rate 0" in output
    assert "success_rate (95%: 0.00 to 0.00) and 9.00 mean return" in output


def test_a_tie_in_the_metric_goes_to_the_higher_return():
    best = {"success_rate": 1.0, "mean_return": 5.0}
    assert is_best(best | {"mean_return": 6.0}, best, "success_rate")
    assert not is_best(best | {"mean_return": 4.0}, best, "success_rate")
    assert not is_best({"mean_return": 9.0}, best, "success_rate")


@pytest.mark.parametrize(
    ("key", "value"),
    [("network.hidden_sizes", "[1e6,1e6]"), ("env.num_envs", "1e9"), ("rollout.steps", "1e9")],
)
def test_a_setting_too_large_for_memory_is_refused_by_name(key, value):
    with pytest.raises(InputError, match=rf"^model\.{key}: needs .* GB, but the limit is"):
        run(f"--model.{key}={value}")
