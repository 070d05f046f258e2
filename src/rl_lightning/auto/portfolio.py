"""The configs that are worth a try on an environment, from its spaces and its probe."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from rl_lightning.algorithms.dqn import DQN
from rl_lightning.algorithms.sac import SAC
from rl_lightning.auto.lasting import LASTING, LastingReward
from rl_lightning.auto.probe import Probe
from rl_lightning.config.command_line import packaged_configs, read_config
from rl_lightning.envs.batched.source import BatchedSource
from rl_lightning.envs.single.paired import GAIN, PLAYS_OF_A_SEED, PairedReward
from rl_lightning.envs.source import EnvInfo
from rl_lightning.functional.advantages import discount_for
from rl_lightning.settings.merge import merge

Settings = dict[str, Any]
"""By dotted key, under `model`."""

_USUAL_HORIZON, _LONG_EPISODE, _LONGEST_HORIZON = 100, 250, 2_000
_HORIZON_TO_BALANCE = 140
_MOST_ROWS_WITH_REPLAY = 64
_LEAST_STD = 0.03
_WHY_REPLAY = "replay learns from few steps"
_OF_ITS_OWN_TASK = ("env", "evaluation", "runtime")


@dataclass(frozen=True)
class Recipe:
    """A general config with changes, which becomes a candidate once it has a budget."""

    name: str
    why: str
    packaged: str
    """The general config that it starts from."""
    sized: Callable[[int], Settings]
    """What depends on its budget."""
    settings: Settings = field(default_factory=dict)
    cost: float = 1.0
    """Env steps for each that it learns from."""

    def varied(self, suffix: str, why: str, settings: Settings) -> Self:
        """Return a variant with these further settings, and a suffix to its name."""
        name, changed = f"{self.name}-{suffix}", self.settings | settings
        return replace(self, name=name, why=f"{self.why}; {why}", settings=changed)

    def config(self, total_steps: int) -> dict[str, Any]:
        """Return its whole config for this budget."""
        config = merge({}, read_config(packaged_configs()[self.packaged]))
        for key in _OF_ITS_OWN_TASK:
            config["model"]["init_args"].pop(key, None)
        settings = {"total_steps": total_steps} | self.sized(total_steps) | self.settings
        return merge(config, {f"model.{key}": value for key, value in settings.items()})


def _fading(start: float, fraction: float | None = None) -> dict[str, Any]:
    return {"kind": "linear", "start": start, "end": 0.0, "fraction": fraction}


def _power_of_two(value: float, least: int, most: int) -> int:
    return int(min(max(2 ** round(math.log2(max(value, 1))), least), most))


def _ppo(info: EnvInfo, seen: Probe, samples: int = 1024) -> Recipe:
    def sized(total_steps: int) -> Settings:
        """Rollouts of about this many samples, but at least 50 of them."""
        steps = _power_of_two(min(total_steps / 50, samples) / info.rows, 16, samples)
        size = max(min(steps * info.rows // 4, 256), steps * info.rows // 8, 32)
        return {"rollout.steps": steps, "rollout.minibatch_size": size}

    settings: Settings = {"gamma": discount_for(min(seen.length, _USUAL_HORIZON))}
    if any(each.kind == "image" for each in info.fields):
        settings |= {"rollout.epochs": 4, "network.shared": True, "optimizer.lr": _fading(5e-4)}
    return Recipe("ppo", "it takes any spaces", "ppo.yaml", sized, settings)


def _is_many_robots(info: EnvInfo) -> bool:
    """Return whether it is a batch of many envs with Box actions, and neither images nor goals."""
    is_plain = not info.goal_methods and all(each.kind != "image" for each in info.fields)
    is_batch = isinstance(info.source, BatchedSource) and info.rows >= _MOST_ROWS_WITH_REPLAY
    return is_batch and is_plain and not info.actions.sizes


def _warm_up(total_steps: int, most: int) -> Settings:
    return {"replay.warmup_steps": min(total_steps // 20, most)}


def _locomotion(seen: Probe) -> tuple[Recipe, Recipe]:
    """Return the two configs for many envs. Their own settings size them."""
    horizon = min(seen.length, _USUAL_HORIZON)
    ppo = Recipe(
        "ppo",
        "it makes the most of many cheap steps",
        "ppo/locomotion.yaml",
        lambda total_steps: {},
        {"gamma": discount_for(horizon)},
    )
    sac = Recipe(
        "sac",
        _WHY_REPLAY,
        "sac/locomotion.yaml",
        lambda total_steps: _warm_up(total_steps, 10_000),
        {"gamma": discount_for(min(horizon, _USUAL_HORIZON / 2))},
    )
    return ppo, sac


def _lasting_noise(seen: Probe) -> Settings:
    """Return settings for correlated noise.

    It reaches further than white noise, but can settle on a clumsy way of doing the task.
    """
    return {"replay.noise_steps": min(max(seen.length, 2), 200)}


def _with_replay(info: EnvInfo, seen: Probe) -> Recipe | None:
    has_images = any(each.kind == "image" for each in info.fields)
    algorithm = DQN if info.actions.sizes else SAC
    if algorithm.why_not(info) or has_images or info.rows > _MOST_ROWS_WITH_REPLAY:
        return None
    name, steps = algorithm.__name__.lower(), max(64 // info.rows, 1)

    def sized(total_steps: int) -> Settings:
        """Plan an update a step where steps are few or slow, and fewer as the budget grows."""
        updates = total_steps if seen.is_slow else min(total_steps, 20_000 + total_steps / 12)
        return {
            "replay.updates": math.ceil(steps * info.rows * updates / total_steps),
            "replay.capacity": min(max(total_steps, 2_000), 1_000_000),
        } | _warm_up(total_steps, 5_000)

    settings: Settings = {
        "gamma": discount_for(min(seen.length, _USUAL_HORIZON)),
        "replay.steps": steps,
        "replay.n_steps": 3,
    }
    if algorithm is SAC:
        settings |= {"temperature": 0.1} | (_lasting_noise(seen) if seen.is_sparse else {})
    if _must_keep_balance(info, seen):
        settings |= {
            "gamma": discount_for(_HORIZON_TO_BALANCE),
            "replay.n_steps": 6,
            "network.layer_norm": "critic",
            "optimizer.lr": _fading(1e-3),  # a last policy that still changes fast soon falls
        }
    return Recipe(name, _WHY_REPLAY, f"{name}.yaml", sized, settings)


def _must_keep_balance(info: EnvInfo, seen: Probe) -> bool:
    """Such a task has two traps: a short horizon dives forward, and a long one stands still.

    Standing also leads early on, so successive halving would choose it.
    """
    return seen.pays_to_last and seen.length > _LONG_EPISODE and not info.actions.sizes


def _far_sighted(recipe: Recipe, info: EnvInfo, seen: Probe) -> Recipe:
    settings: Settings = {"gamma": discount_for(min(seen.length, _LONGEST_HORIZON))}
    if recipe.packaged == "ppo.yaml":
        recipe = _ppo(info, seen, samples=2048)
        settings |= {"rollout.gae_lambda": 0.98, "entropy_weight": _fading(0.01, 0.6)}
    elif recipe.packaged == "sac.yaml":
        settings |= _lasting_noise(seen)
        if not info.goal_methods:  # longer backups carry a value back over so many steps sooner
            settings["replay.n_steps"] = 10
    return recipe.varied("long", f"episodes last up to {seen.length:,} steps", settings)


def _cautious(ppo: Recipe, info: EnvInfo, seen: Probe, std: float) -> Recipe:
    """Start PPO near the best fixed action, with little noise.

    Where even the least deviation is too much, the bounds close in around the action.
    """
    boxes = slice(len(info.actions.sizes), None)
    scale = info.actions.transform[0, boxes]
    start = info.actions.values(np.array([seen.constant]))[0, boxes]
    settings: Settings = {"network.initial_action": start.tolist(), "network.initial_std": std}
    if std < _LEAST_STD:
        reach = 2 * scale.max() * std / _LEAST_STD  # one side may be cut off by a bound
        settings["env.action_bounds"] = [float(start.min() - reach), float(start.max() + reach)]
        settings["network.initial_std"] = _LEAST_STD
    why = "random actions are ruinous, so it starts near the best fixed one"
    return ppo.varied("cautious", why, settings)


def _paired(ppo: Recipe, info: EnvInfo, seen: Probe) -> Recipe:
    action = info.actions.values(np.array([seen.constant]))[0].tolist()
    path = f"{PairedReward.__module__}.{PairedReward.__name__}"
    settings = {
        "env.training_wrappers+": [{"class_path": path, "init_args": {"action": action}}],
        "gamma": discount_for(min(seen.length / 4, _USUAL_HORIZON)),
        "streams": {GAIN: {"source": "info"}},
    }
    why = "the seed decides most of the reward, so it learns from its gain over a fixed action"
    return replace(ppo.varied("paired", why, settings), cost=1 + 1 / PLAYS_OF_A_SEED)


def _lasting(ppo: Recipe, bonus: float) -> Recipe:
    path = f"{LastingReward.__module__}.{LastingReward.__name__}"
    settings = {
        "env.training_wrappers+": [{"class_path": path, "init_args": {"bonus": bonus}}],
        "streams": {LASTING: {"source": "info"}},
    }
    why = "every step costs and a failure ends the episode, so it is paid for lasting"
    return ppo.varied("lasting", why, settings)


def _curious(ppo: Recipe) -> Recipe:
    novelty = {"source": "curiosity", "gamma": 0.9, "weight": 0.2}
    settings = {"streams": {"reward": {}, "novelty": novelty}}
    return ppo.varied("curious", "no fixed action finds a reward, so novelty pays too", settings)


def _from_rule(recipe: Recipe, episodes: Path) -> Recipe:
    key, start = ("cloning_weight", 1.0) if recipe.packaged.startswith("ppo") else ("share", 0.25)
    settings = {"data": {"source": episodes.as_posix(), key: _fading(start, 0.3)}}
    return recipe.varied("taught", "it begins by following the baseline", settings)


def _recipes(info: EnvInfo, seen: Probe) -> Iterator[Recipe]:
    ppo, replay = _ppo(info, seen), _with_replay(info, seen)
    if is_wide := _is_many_robots(info):
        ppo, replay = _locomotion(seen)
    if replay and info.goal_methods:
        settings = {"replay.hindsight": 0.8, "replay.n_steps": 1}
        replay = replay.varied("hindsight", "the env has goals", settings)
    if seen.cost_of_lasting:
        yield _lasting(ppo, seen.cost_of_lasting)
    special = ppo
    is_free = info.actions.controller is None  # else it starts at the controller's action
    if seen.safe_spread and not seen.is_sparse and is_free:
        special = _cautious(special, info, seen, seen.safe_spread)
    if seen.is_mostly_outside and info.actions.max_change is None and is_free:
        special = _paired(special, info, seen)
    # The middle of a range is where the others start, and it may be ruinous too.
    is_off_centre = np.abs(seen.constant[len(info.actions.sizes) :]).max(initial=0) > 0.5
    is_urgent = special is not ppo and (seen.is_mostly_outside or is_off_centre)
    if is_urgent:
        yield special
    needs_replay = info.goal_methods or not info.actions.sizes
    first, second = (replay, ppo) if replay and needs_replay else (ppo, replay)
    yield first
    if special is not ppo and not is_urgent:
        yield special
    is_trapped = first is replay and _must_keep_balance(info, seen)
    if seen.length > _LONG_EPISODE and not (is_wide or is_trapped):
        yield _far_sighted(first, info, seen)
    if seen.typical_reward:
        why = "a few rewards dwarf the rest, so they are clipped"
        yield special.varied("clipped", why, {"env.reward_clip": 10 * seen.typical_reward})
    if second and (is_wide or info.actions.sizes or seen.length <= _LONG_EPISODE):
        yield second
    if seen.is_sparse and first is ppo:
        yield _curious(ppo)


def portfolio(info: EnvInfo, seen: Probe, demonstrations: Path | None) -> list[Recipe]:
    """Return the configs worth a try, the likeliest first. A small budget tries only a few."""
    first, *others = _recipes(info, seen)
    return [first, *([_from_rule(first, demonstrations)] if demonstrations else []), *others]
