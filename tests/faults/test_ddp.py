import contextlib
import signal
from pathlib import Path

import pytest

from tests.faults.processes import ENDLESS, Job, fit, free_port, is_running, wait_until
from tests.fitting import FOLDER, TINY, assert_same_weights, curve, saved_step, steps, stored_runs

pytestmark = pytest.mark.usefixtures("folder_with_store")

LAST = FOLDER / "last.ckpt"
TWO_RANKS = (*TINY, "--trainer.devices=2", "--trainer.strategy=ddp")
EPOCH = 128


def other_rank(job):
    return next(child for child in job.children() if "fit" in child.cmdline())


def test_sigterm_to_one_rank_stops_and_saves_all():
    with fit(*TWO_RANKS, ENDLESS) as job:
        job.until(LAST.exists)
        rank = other_rank(job)
        rank.send_signal(signal.SIGTERM)
        job.finish(143)
        wait_until(lambda: not is_running(rank), "rank 1 to end")
        assert job.errors == ""
        assert job.output.count("Stopped by SIGTERM") == 1
    (run,) = stored_runs()
    assert run.info.status == "KILLED"
    assert steps(run.info.run_id) == list(range(EPOCH, saved_step(LAST) + 1, EPOCH))


@pytest.mark.slow
def test_two_ranks_resume_exactly_after_ctrl_c():
    with fit(*TWO_RANKS, ENDLESS) as job:
        job.until(LAST.exists)
        job.signal_group(signal.SIGINT)
        job.finish(130)
    budget = f"--model.total_steps={saved_step(LAST) + 3 * EPOCH}"
    for options in ([f"--ckpt_path={LAST}"], TWO_RANKS):
        with fit(*options, budget) as job:
            job.finish()
    assert_same_weights(LAST, f"{FOLDER}-2/last.ckpt")
    resumed, whole = stored_runs()
    assert curve(resumed.info.run_id) == curve(whole.info.run_id)


@pytest.mark.slow
@pytest.mark.parametrize("bad_rank", [0, 1])
def test_a_failure_on_one_rank_is_reported_and_ends_all(bad_rank):
    Path("spoilt.py").write_text(
        "import os, gymnasium\n"
        "class Spoilt(gymnasium.RewardWrapper):\n"
        "    calls = 0\n"
        "    def reward(self, reward):\n"
        "        self.calls += 1\n"
        f"        is_bad = self.calls > 500 and os.environ['LOCAL_RANK'] == '{bad_rank}'\n"
        "        return float('nan') if is_bad else reward\n"
    )
    options = (ENDLESS, "--model.env.wrappers+=spoilt.Spoilt", "--model.evaluation.every=null")
    with fit(*TWO_RANKS, *options) as job:
        job.until(LAST.exists)
        rank = other_rank(job)
        job.until(lambda: f"error: rank {bad_rank}: " in job.errors)
        job.process.wait(30)  # it took 92 s while a failed rank kept its connections
        job.finish(1)
        wait_until(lambda: not is_running(rank), "rank 1 to end")
        assert f"error: rank {bad_rank}: " in job.errors
        assert "reward" in job.errors
        assert "Traceback" not in job.errors
    assert [run.info.status for run in stored_runs()] == ["FAILED"]


@pytest.mark.slow
@pytest.mark.parametrize("bad_ranks", ["1", "01"])
def test_an_evaluation_that_fails_on_any_rank_saves_all(bad_ranks):
    Path("brittle.py").write_text(
        "import os, gymnasium\n"
        "class Brittle(gymnasium.Wrapper):\n"
        "    def step(self, action):\n"
        "        is_evaluation = self.unwrapped._sutton_barto_reward\n"
        f"        is_bad = os.environ.get('LOCAL_RANK', '0') in '{bad_ranks}'\n"
        "        if is_evaluation and is_bad and os.path.exists('armed'):\n"
        "            raise ZeroDivisionError\n"
        "        return self.env.step(action)\n"
    )
    options = (
        "--model.env.wrappers+=brittle.Brittle",
        "--model.evaluation.env_kwargs.sutton_barto_reward=true",
        "--run.checkpoint_seconds=3600",
    )
    with fit(*TWO_RANKS, ENDLESS, *options) as job:
        job.until(LAST.exists)
        Path("armed").touch()
        job.finish(1)
        assert "ZeroDivisionError" in job.errors
    (run,) = stored_runs()
    assert (run.info.status, saved_step(LAST)) == ("FAILED", steps(run.info.run_id)[-1])
    assert saved_step(LAST) > EPOCH


@pytest.mark.slow
def test_a_save_takes_one_more_copy_of_the_other_ranks_state():
    Path("gathering.py").write_text(
        "import resource, torch\n"
        "from rl_lightning.core.distributed import gather, gather_on_first\n"
        "peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000\n"
        "torch.distributed.init_process_group('gloo')\n"
        "rank = torch.distributed.get_rank()\n"
        "state = {'ring': [torch.full((25_000, 1000), rank + 0.5)], 'at': (rank, 'text')}\n"
        "state['small'] = torch.ones(3, dtype=torch.uint32), torch.ones(2, 0), torch.tensor(rank)\n"
        "before = gather(peak())[rank]\n"
        "states = gather_on_first(state)\n"
        "assert peak() - before < (20 if rank else 120), peak() - before\n"
        "assert [each['at'][0] for each in states] == ([1] if rank else [0, 1])\n"
        "assert states[-1]['ring'][0].min() == states[-1]['ring'][0].max() == 1.5\n"
        "assert [x.tolist() for x in states[-1]['small']] == [[1, 1, 1], [[], []], 1]\n"
        "torch.distributed.destroy_process_group()\n"
    )
    ranks = ("--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}")
    with Job(*ranks, "gathering.py", module="torch.distributed.run") as job:
        job.finish()


@contextlib.contextmanager
def two_nodes(*options):
    torchrun = ("--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}")
    command = ("-m", "rl_lightning", "fit", *TINY, "--trainer.num_nodes=2", *options)
    with contextlib.ExitStack() as stack:
        yield [
            stack.enter_context(
                Job(*torchrun, f"--node-rank={node}", *command, module="torch.distributed.run")
            )
            for node in (0, 1)
        ]


@pytest.mark.slow
def test_two_nodes_survive_the_preemption_of_one():
    with two_nodes(ENDLESS, "--ckpt_path=last") as (first, second):
        first.until(LAST.exists)
        second.process.send_signal(signal.SIGTERM)
        first.until(lambda: "Stopped by SIGTERM" in first.output)
    assert [run.info.status for run in stored_runs()] == ["KILLED"]
    budget = f"--model.total_steps={saved_step(LAST) + 3 * EPOCH}"
    with two_nodes(budget, "--ckpt_path=last") as nodes:
        for node in nodes:
            node.finish()
    with fit(*TWO_RANKS, budget) as one_machine:
        one_machine.finish()
    assert_same_weights(LAST, f"{FOLDER}-2/last.ckpt")
    resumed, whole = stored_runs()
    assert curve(resumed.info.run_id) == curve(whole.info.run_id)


@pytest.mark.slow
@pytest.mark.parametrize("config", ["ppo.yaml", "rainbow.yaml"])
def test_two_ranks_learn_in_any_units_and_end_with_one_verdict(config):
    options = "--model.total_steps=4096", "--trainer.devices=2", "--trainer.accelerator=cpu"
    with fit(f"--config={config}", *options) as job:
        job.finish()
        assert job.output.count("Verdict:") == 1
