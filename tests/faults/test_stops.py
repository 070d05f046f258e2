import os
import random
import shutil
import signal
import sqlite3
import time
from contextlib import closing
from pathlib import Path

import pytest

from rl_lightning.runs.training import train
from tests.faults.processes import ENDLESS, fit, is_running, wait_until
from tests.fitting import (
    EPOCH,
    FOLDER,
    TINY,
    assert_same_weights,
    curve,
    saved_step,
    stored_runs,
    tiny,
)

LAST = FOLDER / "last.ckpt"


def assert_resumes_exactly(checkpoint, *options):
    budget = f"--model.total_steps={saved_step(checkpoint) + 2 * EPOCH}"
    resumed = train(tiny(*options, budget, f"--ckpt_path={checkpoint}"), quiet=True)
    whole = train(tiny(*options, budget), quiet=True)
    assert_same_weights(resumed.checkpoint, whole.checkpoint)
    return resumed, whole


def test_a_default_run_is_silent_until_sigterm_saves_it(empty_folder):
    with fit(*TINY, ENDLESS) as job:
        job.until(LAST.exists)
        assert job.errors == ""
        job.process.send_signal(signal.SIGTERM)
        job.finish(143)
        assert job.errors.strip() == "Stopping after this epoch."
        assert f"Stopped by SIGTERM at step {saved_step(LAST):,} " in job.output
    assert list(Path().iterdir()) == [Path("mlruns")]
    assert [run.info.status for run in stored_runs()] == ["KILLED"]
    resumed, whole = assert_resumes_exactly(LAST)
    assert curve(resumed.run_id) == curve(whole.run_id)


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGUSR1, signal.SIGHUP])
def test_a_signal_to_the_group_spares_the_env_workers_until_the_save(folder_with_store, number):
    with fit(*TINY, ENDLESS, "--model.env.workers=2") as job:
        job.until(LAST.exists)
        children = job.children()
        job.signal_group(number)
        job.finish(128 + number)
        assert "Traceback" not in job.errors
        wait_until(lambda: not any(map(is_running, children)), "the workers to end")
    assert [run.info.status for run in stored_runs()] == ["KILLED"]
    assert_resumes_exactly(LAST, "--model.env.workers=2")


@pytest.mark.slow
@pytest.mark.parametrize("redirection", ["2>&1 | head -2", ">&- 2>&-", ">/dev/full"])
def test_training_carries_on_when_nobody_reads_its_output(folder_with_store, redirection):
    shell = ("bash", "-c", f'set -o pipefail; "$@" {redirection}', "bash")
    with fit(*TINY, prefix=shell) as job:
        job.finish()
    assert (saved_step(LAST), stored_runs()[0].info.status) == (256, "FINISHED")


@pytest.mark.slow
def test_a_second_ctrl_c_does_not_wait_for_the_epoch(folder_with_store):
    with fit(
        *TINY, ENDLESS, "--model.runtime.epoch_steps=1e7", "--model.evaluation.every=null"
    ) as job:
        job.until(stored_runs)
        time.sleep(2)
        job.signal_group(signal.SIGINT)
        job.until(lambda: "again" in job.errors)
        job.signal_group(signal.SIGINT)
        job.finish(130)
        assert "Traceback" not in job.errors
    assert not LAST.exists()


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_during_start_up_ends_quietly(empty_folder, number):
    with fit(*TINY, ENDLESS) as job:
        job.until(lambda: "libtorch" in Path(f"/proc/{job.process.pid}/maps").read_text())
        job.process.send_signal(number)
        job.finish(128 + number)
        assert "Traceback" not in job.errors


def assert_store_opens():
    if Path("mlruns/mlflow.db").exists():
        with closing(sqlite3.connect("mlruns/mlflow.db")) as database:
            assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        assert len(stored_runs()) <= len(list(Path("mlruns").glob("*/*/")))


@pytest.mark.slow
def test_kill_9_at_twenty_moments_loses_nothing(empty_folder):
    """One job is restarted again and again, with a save in every epoch for the kills to hit."""
    moments = random.Random(0)
    stages = [
        *3 * [(lambda: Path("mlruns/.mlflow.db.partial").exists() or FOLDER.exists(), 1.5)],
        *2 * [(lambda: len(list(FOLDER.parent.glob("*/"))) > folders, 0.1)],
        *15 * [(lambda: "steps/s" in job.output, 4)],
    ]
    options = (ENDLESS, "--run.checkpoint_seconds=0", "--model.evaluation.every=1e4")
    for reached, longest_delay in stages:
        folders = (
            -1 if list(FOLDER.parent.glob("*/last.ckpt")) else len(list(FOLDER.parent.glob("*/")))
        )
        with fit(*TINY, *options, "--ckpt_path=last") as job:
            job.until(reached)
            time.sleep(moments.uniform(0, longest_delay))
            job.process.kill()
            job.finish(-signal.SIGKILL)
            assert job.errors == ""
        assert_store_opens()
        assert all(map(saved_step, FOLDER.parent.glob("*/*.ckpt")))
    (last,) = FOLDER.parent.glob("*/last.ckpt")
    resumed, whole = assert_resumes_exactly(last, *options)
    assert curve(resumed.run_id) == curve(whole.run_id)


def without_privileges():
    if os.geteuid() != 0:
        return ()
    if not shutil.which("setpriv"):
        pytest.skip("root can write to any folder")
    return ("setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override")


@pytest.mark.slow
def test_a_folder_that_turns_read_only_is_an_error_that_keeps_the_checkpoint(folder_with_store):
    with fit(*TINY, ENDLESS, "--run.checkpoint_seconds=0", prefix=without_privileges()) as job:
        job.until(LAST.exists)
        FOLDER.chmod(0o555)
        job.finish(1)
        FOLDER.chmod(0o755)
        (line,) = job.errors.splitlines()
    assert line.startswith(f"error: cannot write {FOLDER}/")
    assert line.endswith("Permission denied")
    assert [run.info.status for run in stored_runs()] == ["FAILED"]
    assert_resumes_exactly(LAST)


@pytest.mark.slow
def test_a_read_only_working_folder_fails_at_the_start(empty_folder):
    empty_folder.chmod(0o555)
    with fit(*TINY, prefix=without_privileges()) as job:
        job.finish(1)
        assert job.errors == "error: cannot write mlruns/mlflow.db: Permission denied\n"
