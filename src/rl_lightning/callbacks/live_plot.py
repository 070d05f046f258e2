"""Reward and loss curves that grow in a notebook cell during training."""

import io
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from lightning import Callback, LightningModule, Trainer

from rl_lightning.core.errors import import_extra

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from rl_lightning.engine.algorithm import Algorithm

_PANELS = (("rollout/episode_return", "eval/mean_return"), ("loss/total",))


class LivePlot(Callback):
    """Draws metrics against env steps in a notebook, and redraws them in place.

    Args:
        panels: For each panel, the metrics to draw in it. By default returns, then the loss.
        seconds: The least time between redraws, since training waits for them.
    """

    def __init__(self, panels: Sequence[Sequence[str]] = _PANELS, seconds: float = 2.0) -> None:
        self._ipython = import_extra("IPython.display", "notebook")
        self.panels = [[names] if isinstance(names, str) else list(names) for names in panels]
        self.seconds = seconds
        self.history: dict[str, dict[int, float]] = defaultdict(dict)
        """Each metric's values by env step."""
        self._output: Any = None
        self._drawn_at = -float("inf")

    def figure(self) -> "Figure":
        """Draw the curves so far."""
        from matplotlib.figure import Figure  # not pyplot, which would show each one again
        from matplotlib.ticker import EngFormatter

        figure = Figure(figsize=(4.5 * len(self.panels), 3), layout="constrained")
        row = figure.subplots(1, len(self.panels), sharex=True, squeeze=False)[0]
        for axes, names in zip(row, self.panels, strict=True):
            for name in names:
                points = self.history.get(name, {})
                axes.plot(list(points), list(points.values()), ".-", markersize=4, label=name)
            axes.set_xlabel("environment steps")
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
            axes.grid(alpha=0.3)
            axes.legend()
        return figure

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.history.clear()
        self._output = None

    def on_report(
        self, trainer: Trainer, algorithm: "Algorithm", metrics: dict[str, float]
    ) -> None:
        for name, value in metrics.items():
            self.history[name][algorithm.env_steps] = value
        if time.monotonic() - self._drawn_at >= self.seconds:
            self._draw(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._draw(trainer)

    def _draw(self, trainer: Trainer) -> None:
        if not trainer.is_global_zero:
            return
        png = io.BytesIO()
        self.figure().savefig(png, format="png")
        image = self._ipython.Image(png.getvalue())
        if self._output is None:
            self._output = self._ipython.display(image, display_id=True)
        else:
            self._output.update(image)
        self._drawn_at = time.monotonic()
