"""Run under torchrun: trains each variant whole and in two halves, and saves what each rank saw."""

import sys
from pathlib import Path

import torch

from rl_lightning import PPO
from tests.algorithms.running import VARIANTS, fit, small, variant
from tests.algorithms.test_teams import in_turns, learning

DDP = {"strategy": "ddp", "devices": 2}

if __name__ == "__main__":
    folder, results = Path(sys.argv[1]), {}
    for name in VARIANTS:
        settings = {"evaluation": {"every": 64, "episodes": 3, "max_episode_steps": 5}}
        whole = variant(name, **settings)
        watch = fit(whole, keep_batches=True, **DDP)
        fit(variant(name, **settings), max_epochs=2, save_to=folder / f"{name}.ckpt", **DDP)
        resumed = variant(name, seed=99, **settings)
        fit(resumed, ckpt_path=folder / f"{name}.ckpt", **DDP)
        # Some toys always show the same, and only the exploring actions tell the ranks apart.
        seen = [x for batch in watch.batches for x in (*batch.inputs.values(), batch.actions)]
        results[name] = {
            "whole": whole.state_dict(),
            "resumed": resumed.state_dict(),
            "steps": watch.steps,
            "reports": watch.reports,
            "seen": torch.cat([rows.flatten() for rows in seen]),
        }
    teams = small(PPO, **learning(in_turns) | {"total_steps": 256})
    fit(teams, **DDP)
    results["teams"] = teams.state_dict()
    torch.save(results, folder / f"rank{torch.distributed.get_rank()}.pt")
