"""`evaluate --grid`: one player's scores as the environment changes, as a table and a picture."""

import inspect
import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from rl_lightning.core.components import import_object
from rl_lightning.core.output import format_return
from rl_lightning.core.ownership import writing_output
from rl_lightning.core.randomness import globals_preserved
from rl_lightning.core.tables import Table, as_label
from rl_lightning.envs.attributes import with_attributes
from rl_lightning.envs.config import EnvConfig
from rl_lightning.evaluation.config import Baseline, EvaluationConfig
from rl_lightning.evaluation.score import RETURN, describe_interval
from rl_lightning.evaluation.standalone import Evaluation, assess
from rl_lightning.experience.source_choice import first_copy
from rl_lightning.networks.policy import Policy

Point = Mapping[str, Any]
Scored = Sequence[tuple[Point, Evaluation]]


def _attributes_among(keys: Collection[str], env: EnvConfig) -> set[str]:
    """Return the keys that name attributes of the env.

    A kwarg comes first, as a constructor may derive other attributes from it.
    """
    factory = import_object(env.factory) if isinstance(env.factory, str) else env.factory
    with globals_preserved(), first_copy(env) as (source, copy):
        made = type(getattr(copy, "unwrapped", copy))
        parameters = inspect.signature(factory or made).parameters
        kwargs = {*env.kwargs, *parameters}
        passes_on = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        if passes_on:
            for base in made.__mro__:
                kwargs.update(inspect.signature(vars(base).get("__init__", lambda: 0)).parameters)
        if env.id:
            kwargs.add("max_episode_steps")
        others = [key for key in keys if key not in kwargs]
        return {x for x in others if not passes_on or hasattr(source.holder_of(copy, x), x)}


def score_grid(
    player: Policy | Baseline,
    env: EnvConfig,
    config: EvaluationConfig,
    points: Sequence[Point],
    seed: int,
) -> Scored:
    """Evaluate a player at each point of a grid, on the same seeds."""
    attributes, scored = _attributes_among(points[0], env), []
    for point in tqdm(points, unit="point", leave=False, disable=None, delay=1):
        kwargs = {key: value for key, value in point.items() if key not in attributes}
        changed = with_attributes(env, {key: point[key] for key in attributes}, "--grid")
        settings = replace(config, env_kwargs=config.env_kwargs | kwargs)
        scored.append((point, assess(player, changed, settings, seed)))
    return scored


def grid_rows(scored: Scored) -> Table:
    """Return a table with a row for each point."""
    rows = []
    for point, result in scored:
        interval = describe_interval(result.interval)
        row = {
            "mean return": f"{format_return(result.mean_return)} ({interval})",
            "worst tenth": format_return(result.worst_tenth),
        }
        if result.success_rate is not None:
            row["success"] = f"{result.success_rate:.0%}"
        row |= {name: format_return(margin.score) for name, margin in result.baselines.items()}
        row |= {"verdict": result.verdict} if result.verdict else {}
        rows.append((point, row))
    names = list(dict.fromkeys(name for _, row in rows for name in row))
    cells = ([*map(str, point.values()), *(row.get(x, "") for x in names)] for point, row in rows)
    return [[*scored[0][0], *names], *cells]


def draw_grid(scored: Scored, path: Path) -> None:
    """Plot the scores. The first key runs along the axis, and the others make the lines."""
    from matplotlib.figure import Figure  # not pyplot, which would look for a display

    first, *others = scored[0][0]
    lines: dict[str, list[tuple[str, Evaluation]]] = {}
    for point, result in scored:
        label = " ".join(f"{key}={point[key]}" for key in others)
        lines.setdefault(label, []).append((as_label(str(point[first])), result))
    figure = Figure(figsize=(7, 4.5), dpi=120, layout="constrained")
    axes = figure.subplots()
    for index, (label, line) in enumerate(lines.items()):
        (places, results), color = zip(*line, strict=True), f"C{index}"
        means = [each.mean_return for each in results]
        axes.plot(places, means, "o-", color=color, label=as_label(label or "mean return"))
        low, high = np.transpose([each.interval for each in results])
        axes.fill_between(places, low, high, color=color, alpha=0.18, lw=0)
        for style, name in zip(itertools.cycle([":", "--", "-."]), results[0].baselines):
            margins = [each.baselines[name] for each in results]
            scores = [x.score if x.metric == RETURN else np.nan for x in margins]
            axes.plot(places, scores, style, color=color, label=as_label(f"{name} {label}"))
    axes.set(xlabel=as_label(first), ylabel="return")
    axes.set_title(as_label(f"{scored[0][1].env}: mean and 95% interval"))
    axes.grid(alpha=0.3)
    axes.legend(frameon=False)
    with writing_output(path) as file:
        figure.savefig(file, format=path.suffix[1:].lower())
