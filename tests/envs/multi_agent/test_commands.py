import json
from pathlib import Path

import pytest

from rl_lightning.__main__ import main
from rl_lightning.checkpoints.format import from_plain
from tests.envs.multi_agent.toy_games import find_pool
from tests.faults.processes import fit
from tests.fitting import curve, saved, saved_step, stored_runs

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("folder_with_store")]

SELF_PLAY = (
    "--config=self_play.yaml",
    "--model.total_steps=512",
    "--model.env.num_envs=4",
    "--model.env.agents.self_play={save_every: 64, window: 8, newest_share: 0}",
    "--model.rollout={epochs: 1, minibatch_size: 64}",
    "--model.evaluation={every: 256, episodes: 4}",
)
LAST = Path("mlruns/tictactoe/ppo-seed0/last.ckpt")


def test_each_rank_resumes_with_its_own_pool():
    def pools():
        return [find_pool(from_plain(rank)) for rank in saved(LAST)["rl_lightning"]["ranks"]]

    with fit(*SELF_PLAY, "--trainer.devices=2", "--trainer.strategy=ddp") as job:
        job.finish()
    before = pools()
    assert before[0]["rating"] != before[1]["rating"]
    with fit(f"--ckpt_path={LAST}", "--model.total_steps=640") as job:
        job.finish()
    assert saved_step(LAST) == 640
    for earlier, later in zip(before, pools(), strict=True):
        ratings = [[rating for _, rating in pool["members"]] for pool in (earlier, later)]
        assert ratings[1][:-1] == ratings[0]
    (run,) = stored_runs()
    assert curve(run.info.run_id, "rollout/elo")


def test_a_sweep_scores_self_play_against_its_opponents(capsys):
    assert main(["sweep", *SELF_PLAY, "--seeds=2", "--episodes=20", "--name=games"]) == 0
    finals = [run.data.metrics for run in stored_runs()[1:]]
    capsys.readouterr()
    assert main(["compare", "games", "--json", "--no_log"]) == 0
    [group] = json.loads(capsys.readouterr().out)[0]["groups"]
    leads = [final["final/win_rate"] - final["final/loss_rate"] for final in finals]
    assert [run["final_return"] for run in group["runs"]] == pytest.approx(leads)
