"""Runs with known curves, made without training."""

import numpy as np

from rl_lightning.analysis.logged_run import Curve, Run


def make_run(
    final, seed=0, *, steps=1000, status="FINISHED", name=None, tags=None, success=None, **params
):
    """A run whose evaluations rise in four equal steps to `final`, at 100 steps a second."""
    at = np.arange(1, 5) * steps // 4
    settings = {"algorithm": "rl_lightning.PPO", "env.id": "Task-v0", "total_steps": steps}
    return Run(
        id=f"{name}-{seed}-{final}",
        name=name or f"run-{seed}",
        experiment="Task-v0",
        status=status,
        params={key: str(value) for key, value in (settings | params | {"seed": seed}).items()},
        tags=tags or {},
        curves={
            "eval/mean_return": Curve(at, final * at / steps),
            "time/elapsed": Curve(at, at / 100),
            **({} if success is None else {"eval/success_rate": Curve(at, success * at / steps)}),
        },
    )


def make_seeds(finals, **settings):
    return [make_run(final, seed, **settings) for seed, final in enumerate(finals)]
