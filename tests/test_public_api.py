"""public_api.txt is what users may rely on. Add to it with care, and never take from a release."""

import dataclasses
import inspect
import pkgutil
from pathlib import Path

import rl_lightning
from rl_lightning import analysis, extending, sweep

NAMED_ELSEWHERE = [
    "rl_lightning.PPO.actor_loss",
    "rl_lightning.Policy.act",
    "rl_lightning.Policy.act_batch",
    "rl_lightning.Policy.reset",
    "rl_lightning.networks.normalization.ObservationNormalizer.inverse",
    "rl_lightning.envs.env_batch.TrainingEnvs.call",
    "rl_lightning.envs.env_batch.TrainingEnvs.get_attr",
    "rl_lightning.envs.env_batch.TrainingEnvs.set_attr",
    "rl_lightning.analysis.Group.improvement_over",
    "rl_lightning.auto.lasting.LastingReward",
    "rl_lightning.callbacks.live_plot.LivePlot",
    "rl_lightning.callbacks.video.LogVideo",
    "rl_lightning.envs.atari.AtariFrames",
    "rl_lightning.envs.minigrid.MiniGridCells",
    "rl_lightning.envs.single.paired.PairedReward",
    "rl_lightning.extending.Head.act",
    "rl_lightning.extending.Head.output_size",
    "rl_lightning.extending.QHead.values",
    "rl_lightning.extending.StochasticHead.distribution",
    "rl_lightning.extending.RolloutBatch.stream_advantages",
    "rl_lightning.extending.OffPolicy.bellman_loss",
    "rl_lightning.extending.OffPolicy.build",
    "rl_lightning.extending.OnPolicy.build",
    "rl_lightning.extending.OnPolicy.predict",
    "rl_lightning.extending.OnPolicy.total_loss",
    "rl_lightning.extending.ReplayBatch.through",
]
OVERRIDDEN = [
    f"rl_lightning.extending.{base}.{method}"
    for base in ("OffPolicy", "OnPolicy")
    for method in (
        *("unfit_for", "parameters_by_role", "on_cycle_start", "before_update", "loss"),
        *("resting_roles", "update_targets", "after_update"),
    )
]
# Users are handed these, or only name them, so their constructors are free to change.
NEVER_CALLED = {
    *("Policy", "EnvInfo", "ReplayBatch", "RolloutBatch", "Comparison", "Group", "Run", "Summary"),
    *("Distribution", "Prediction"),
}


def describe(path):
    found = pkgutil.resolve_name(path)
    is_function = inspect.isroutine(found)
    is_built = inspect.isclass(found) and not issubclass(found, BaseException)
    if not (is_function or is_built) or found.__name__ in NEVER_CALLED:
        return path
    signature = inspect.signature(found if is_function else found.__init__)
    words = []
    for parameter in signature.parameters.values():
        if parameter.kind is parameter.KEYWORD_ONLY and "*" not in words:
            words.append("*")
        if parameter.name != "self":
            words.append(parameter.name + "=" * (parameter.default is not parameter.empty))
    return f"{path}({', '.join(words)})"


def surface():
    modules = (rl_lightning, analysis, extending, sweep)
    exported = [f"{module.__name__}.{name}" for module in modules for name in module.__all__]
    return [describe(path) for path in sorted([*exported, *NAMED_ELSEWHERE, *OVERRIDDEN])]


def test_the_public_names_and_arguments_are_those_listed():
    assert surface() == Path(__file__).with_name("public_api.txt").read_text().splitlines()


def test_the_classes_that_a_checkpoint_may_name_keep_their_modules():
    """A subclass's own argument is saved under its class's module and name."""
    found = [
        getattr(module, name) for module in (rl_lightning, extending) for name in module.__all__
    ]
    modules = {
        each.__module__
        for each in found
        if dataclasses.is_dataclass(each) and each.__name__ not in NEVER_CALLED
    }
    assert {name.removeprefix("rl_lightning.") for name in modules} == {
        *("algorithms.objectives.distillation", "algorithms.objectives.kl"),
        *("core.components", "core.schedules", "envs.compiled.interface"),
        *("engine.config", "envs.config", "evaluation.config", "networks.config"),
        "spaces.controller",
        *("experience.logged.config", "experience.replay.config", "experience.rollouts.config"),
    }
