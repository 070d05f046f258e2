"""A picture of how the policy and the baselines follow their references."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from rl_lightning.core.atomic import replacing
from rl_lightning.core.tables import as_label
from rl_lightning.evaluation.score import Score

_EPISODES = 3


def draw_responses(scores: Mapping[str, Score], path: Path) -> None:
    """Draw a row for each variable, over the first player's worst, median and best episodes."""
    from matplotlib.figure import Figure

    own = next(iter(scores.values()))
    from_worst = np.argsort(own.returns)
    places = np.linspace(0, len(from_worst) - 1, _EPISODES).round().astype(int)
    shown = dict(zip(from_worst[places], ("worst", "median", "best"), strict=True))
    names = list(own.episodes[0].responses)
    figure = Figure((4.5 * len(shown), 0.6 + 2.8 * len(names)), layout="constrained")
    for row, name in zip(
        figure.subplots(len(names), len(shown), squeeze=False), names, strict=True
    ):
        for axes, (index, title) in zip(row, shown.items(), strict=True):
            times, _, wanted = own.episodes[index].responses[name].T
            axes.step(times, wanted, "--", color="grey", label="reference")
            for player, score in scores.items():
                axes.plot(*score.episodes[index].responses[name].T[:2], label=as_label(player))
            axes.set(xlabel="time", title=f"The policy's {title} episode")
        row[0].set_ylabel(as_label(name))
    figure.axes[0].legend()
    with replacing(path) as file:
        figure.savefig(file, format="png", dpi=100)
