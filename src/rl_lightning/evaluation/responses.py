"""How players follow a reference: overshoot, settling time and steady error, and a picture."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import numpy as np

from rl_lightning.core.atomic import replacing
from rl_lightning.core.tables import as_label
from rl_lightning.core.validation import SettingError, suggestion
from rl_lightning.envs.config import EnvConfig
from rl_lightning.envs.env_batch import EpisodeBatch, EpisodeResult
from rl_lightning.envs.episode_metrics import OVERSHOOT, SETTLING_TIME, STEADY_ERROR, find_entry
from rl_lightning.envs.fmu import reference_key
from rl_lightning.evaluation.config import EvaluationConfig
from rl_lightning.evaluation.playing import Move, Observer
from rl_lightning.evaluation.score import Score
from rl_lightning.spaces.fields import Arrays
from rl_lightning.spaces.layout import ORIGINAL, Original

References = Mapping[str, str | float]

_BAND = 0.02  # of the step's size, within which a response has settled
_FEWEST_SAMPLES = 10  # for which a reference has to hold, to count as a step
_OF_OBSERVATION = "observation."
_EPISODES = 3


def references_of(env: EnvConfig, config: EvaluationConfig) -> References:
    """Return the setpoints that are given, or else an FMU's own."""
    own = {name: reference_key(name) for name in env.fmu.references} if env.fmu else {}
    return config.references or own


def step_metrics(times: np.ndarray, values: np.ndarray, wanted: np.ndarray) -> dict[str, float]:
    """Measure one episode, whose first sample is from before any action.

    Each stretch of one reference is a step, and counts in proportion to its size. Without any, the
    steady error is that of the episode's last tenth.
    """
    errors = values - wanted
    changes = [1, *(np.flatnonzero(np.diff(wanted[1:])) + 2), len(values)]
    steps = [
        (size, *_of_step(times[first:stop] - times[first - 1], errors[first:stop] / size))
        for first, stop in itertools.pairwise(changes)
        if stop - first >= _FEWEST_SAMPLES and (size := wanted[first] - values[first - 1])
    ]
    if not steps:
        return {STEADY_ERROR: _steady(errors)}
    sizes, overshoots, settling_times, steady_shares = np.abs(steps).T
    return {
        OVERSHOOT: float(np.average(overshoots, weights=sizes)),
        SETTLING_TIME: float(np.average(settling_times, weights=sizes)),
        STEADY_ERROR: float(np.mean(steady_shares * sizes)),
    }


def _of_step(times: np.ndarray, errors: np.ndarray) -> tuple[float, float, float]:
    """Return a step's overshoot, settling time and steady error, from errors as shares of it.

    One that never settles takes all the time that it had.
    """
    outside = np.flatnonzero(np.abs(errors) > _BAND)
    settled = min(outside[-1] + 1, len(times) - 1) if len(outside) else 0
    return max(errors.max(), 0.0), times[settled], _steady(errors)


def _steady(errors: np.ndarray) -> float:
    return float(np.abs(errors[-max(len(errors) // 10, 1) :]).mean())


def _entry(seen: Original, name: str | float) -> float:
    """Read a number, an entry of `info`, or one such as `observation.2`. A missing one is NaN."""
    if not isinstance(name, str):
        return name
    value = find_entry(seen.info, name)
    if value is None and name.startswith(_OF_OBSERVATION):
        value = seen.observation
        try:
            for key in name.removeprefix(_OF_OBSERVATION).split("."):
                value = value[key] if isinstance(value, Mapping) else value[int(key)]
        except (LookupError, TypeError, ValueError):
            value = None
    if np.size(value) != 1:
        raise SettingError("evaluation.references", f"{name} is not one number")
    return np.nan if value is None else float(np.ravel(value)[0])


class Responses(Observer[EpisodeBatch]):
    """Keeps the course of each variable that has a reference, in each episode."""

    reads_original = True

    def __init__(self, references: References, env: EnvConfig) -> None:
        self._references, self._duration = references, env.duration
        self._step = env.fmu.step if env.fmu else env.step_seconds or 1.0

    def on_start(self, envs: EpisodeBatch, seeds: Sequence[int], observations: Arrays) -> None:
        self._samples = [[[0.0, *self._read(seen)]] for seen in observations[ORIGINAL]]

    def on_move(self, envs: EpisodeBatch, move: Move) -> None:
        for row in np.flatnonzero(cast(np.ndarray, move.step.valid)):
            seen = move.step.observations[ORIGINAL][row]
            samples = self._samples[row]
            length = _entry(seen, self._duration) if self._duration else self._step
            samples.append([samples[-1][0] + length, *self._read(seen, is_required=True)])

    def _read(self, seen: Original, *, is_required: bool = False) -> Iterator[float]:
        for name in itertools.chain(*self._references.items()):
            if np.isnan(value := _entry(seen, name)) and is_required:
                known = [*map(str, seen.info), f"{_OF_OBSERVATION}0"]
                problem = f"a step has no {name}; {suggestion(str(name), known)}"
                raise SettingError("evaluation.references", problem)
            yield value

    def added_to(self, episodes: Sequence[EpisodeResult]) -> Iterator[EpisodeResult]:
        """Return the episodes, with their responses and the metrics of those."""
        for episode, samples in zip(episodes, self._samples, strict=True):
            table = np.array(samples)
            table[0] = np.where(np.isnan(table[0]), table[1], table[0])  # a reset may tell less
            responses: dict[str, Any] = {
                name: table[:, [0, 1 + 2 * index, 2 + 2 * index]]
                for index, name in enumerate(self._references)
            }
            metrics = {
                f"{kind}/{name}": value
                for name, response in responses.items()
                for kind, value in step_metrics(*response.T).items()
            }
            yield replace(episode, report=episode.report | metrics, responses=responses)


def describe_responses(scores: Mapping[str, Score]) -> str:
    """Return a line for each variable and player, with the medians over the episodes."""
    lines = []
    formats = {OVERSHOOT: ".1%", SETTLING_TIME: ".4g", STEADY_ERROR: ".3g"}
    for name in next(iter(scores.values())).episodes[0].responses:
        for player, score in scores.items():
            metrics = score.metrics
            figures = (
                f"{kind.replace('_', ' ')} {metrics[f'{kind}/{name}']:{style}}"
                for kind, style in formats.items()
                if f"{kind}/{name}" in metrics
            )
            lines.append(f"{name}, {player}: {', '.join(figures)}")
    return "\n".join(lines)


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
