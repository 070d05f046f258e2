"""The `convert` command: an agent of Stable-Baselines3 or rsl_rl as a checkpoint."""

import argparse
import contextlib
import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rl_lightning.config.command_line import load_config
from rl_lightning.core.errors import InputError
from rl_lightning.core.ownership import check_replaceable, note_written
from rl_lightning.core.startup import importing
from rl_lightning.envs.config import TASK_BACKENDS
from rl_lightning.settings.encoding import decode
from rl_lightning.settings.merge import names_an_env

if TYPE_CHECKING:
    from rl_lightning.conversion.archive import Agent

_DESCRIPTION = """\
Turn an agent that Stable-Baselines3 saved (PPO, A2C, TRPO, DQN, SAC, TD3 or DDPG, with a
standard MLP or CNN), or an MLP that rsl_rl saved, into a checkpoint that takes the same greedy
actions, for evaluate, export and fit --init_from. It needs neither library, and runs no code from
the file."""

_ENVS_OF_A_TASK = 64
_PADDING = (
    "VecFrameStack pads an episode's first observations with zeros, and this env does not. If the "
    "agent was trained under it, its actions differ here until the stack is full."
)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="rl-lightning convert",
        usage="%(prog)s (--sb3 agent.zip | --rsl_rl model.pt) --env ID [options]",
        description=_DESCRIPTION,
    )
    add = parser.add_argument
    one = parser.add_mutually_exclusive_group(required=True).add_argument
    one("--sb3", type=Path, metavar="ZIP", help="the file that model.save() wrote")
    one("--rsl_rl", type=Path, metavar="PT", help="a file such as model_1500.pt")
    add("--env", metavar="ID", help="its environment: a Gymnasium id, or my_module:MyEnv-v0")
    add("--backend", metavar="NAME", help="what makes that id, such as mjlab or playground")
    add("--num_envs", metavar="N", help="how many envs to train on with")
    add("--env_kwargs", metavar="'{KEY: VALUE}'", help="arguments for the environment")
    add("--config", metavar="FILE", help="take the env, with its wrappers, from this config")
    add("--output", type=Path, metavar="FILE.ckpt", help="by default beside the agent")
    add("--vec_normalize", metavar="PKL", help="the file that VecNormalize.save() wrote, or none")
    add("--trust_code", action="store_true", help="unpickle that file, which can run any code")
    add("--activation", metavar="NAME", help="rsl_rl's, if no params/agent.yaml is beside it")
    return parser


def _env(options: argparse.Namespace) -> dict[str, Any]:
    words = ["--config", options.config] if options.config else []
    if options.env:
        words += ["--model.env.factory=null", f"--model.env.id={options.env}"]
    given = {"kwargs": options.env_kwargs, "backend": options.backend, "num_envs": options.num_envs}
    words += [f"--model.env.{key}={value}" for key, value in given.items() if value]
    env = load_config(words).get("model", {}).get("init_args", {}).get("env")
    if not (isinstance(env, dict) and names_an_env(env)):
        raise InputError("the agent does not name its environment; add --env ID, or --config FILE")
    return decode(env, {})


def _statistics_file(options: argparse.Namespace, agent: "Agent") -> Path | None:
    if options.vec_normalize == "none":
        return None
    if options.vec_normalize is not None:
        if not options.trust_code:
            raise InputError(
                f"{options.vec_normalize} is a pickle of VecNormalize, which can run code; "
                "if you trust the file, add --trust_code"
            )
        return Path(options.vec_normalize).expanduser()
    # Only an on-policy agent says so. The RL Zoo keeps the file in a folder named as the zip.
    zoos = agent.path.with_suffix("") / "vecnormalize.pkl"
    if zoos.is_file() or (agent.is_on_policy and agent.data.get("_last_original_obs")):
        raise InputError(
            f"{agent.path} was trained under VecNormalize, whose statistics are not in the zip; "
            f"add --vec_normalize {zoos if zoos.is_file() else 'FILE.pkl'} --trust_code, or "
            "--vec_normalize none if it normalised only rewards"
        )
    return None


def _output(options: argparse.Namespace, agent: Path, *also_read: Path | None) -> Path:
    output = (options.output or agent.with_suffix(".ckpt")).expanduser()
    if output.is_dir() or output.resolve() in [x.resolve() for x in (agent, *also_read) if x]:
        raise InputError(f"--output should name a new file, such as agent.ckpt, not {output}")
    check_replaceable(output)
    return output


def main(argv: list[str]) -> int:
    """Run `convert`, and return its exit code."""
    options = _parser().parse_args(argv)
    for flag, needed in {"vec_normalize": "sb3", "activation": "rsl_rl"}.items():
        if getattr(options, flag) and not getattr(options, needed):
            raise InputError(f"--{flag} is for --{needed}")
    output, rows = (_from_sb3 if options.sb3 else _from_rsl_rl)(options, _env(options))
    note_written(output)
    from rl_lightning.checkpoints.trust import trust_flag

    quoted = shlex.quote(str(output)) + trust_flag(output)
    rows["Evaluate"] = f"rl-lightning evaluate --ckpt_path {quoted}"
    rows["Train on"] = f"rl-lightning fit --init_from {quoted}"
    print("\n".join(f"{label + ':':<10}{text}" for label, text in rows.items() if text))
    return 0


def _from_rsl_rl(options: argparse.Namespace, env: dict[str, Any]) -> tuple[Path, dict[str, str]]:
    with importing("lightning"):
        from rl_lightning.conversion.agent import save_weights
        from rl_lightning.conversion.rsl_rl import SavedRun, as_algorithm

    run = SavedRun(options.rsl_rl.expanduser())
    output = _output(options, run.path)
    activation = options.activation or run.activation
    if env.get("backend") in TASK_BACKENDS:
        env = {"num_envs": _ENVS_OF_A_TASK} | env
    with contextlib.redirect_stdout(sys.stderr):  # an environment may print
        algorithm = as_algorithm(run, env, activation or "elu")
        algorithm.close()
    trainer = {"gradient_clip_val": run.number("max_grad_norm", 1.0)}
    save_weights(algorithm, output, run.actor.samples, trainer)
    policy = algorithm.policy
    assumed = "; the file does not tell the activation, so give any other with --activation"
    settings = f"those in {run.settings_path}" if run.settings else "rsl_rl's usual ones"
    return output, {
        "Wrote": f"{output}, {type(algorithm).__name__} on {algorithm.env.name}",
        "Network": f"{policy.config.activation} layers {list(policy.config.hidden_sizes)}"
        + ("" if activation else assumed),
        "Inputs": ", ".join(field.key for field in policy.fields),
        "Settings": "our defaults"
        if run.is_squashed
        else f"{settings}, with its last learning rate",
        "Critic": "starts afresh" if run.critic is None else "",
    }


def _from_sb3(options: argparse.Namespace, env: dict[str, Any]) -> tuple[Path, dict[str, str]]:
    with importing("torch"):
        from rl_lightning.conversion.archive import Statistics, read_agent

    agent = read_agent(options.sb3.expanduser())
    file = _statistics_file(options, agent)
    output = _output(options, agent.path, file)
    statistics = Statistics(file) if file else None
    with importing("lightning"):
        from rl_lightning.conversion.agent import as_algorithm, save_weights
        from rl_lightning.conversion.matching import pads_otherwise, seems_normalized
        from rl_lightning.conversion.settings import trainer_settings

    with contextlib.redirect_stdout(sys.stderr):  # an environment may print
        algorithm, not_carried = as_algorithm(agent, env, statistics)
        is_unknown = not (agent.is_on_policy or options.vec_normalize)
        if is_unknown and seems_normalized(agent, algorithm.env):
            raise InputError(
                f"{agent.path} seems to have been trained under VecNormalize, whose statistics are "
                "not in the zip; add --vec_normalize FILE.pkl --trust_code, or --vec_normalize none"
            )
        has_other_padding = pads_otherwise(algorithm.env, statistics)
    save_weights(algorithm, output, agent.steps, trainer_settings(agent))

    network = algorithm.policy.config
    has_cnn = any(field.kind == "image" for field in algorithm.policy.fields)
    inputs = f"normalised by {file}" if network.normalize_observations else "not normalised"
    if is_unknown:
        inputs += "; if it was trained under VecNormalize, add --vec_normalize"
    layers = f"{network.activation} layers {list(network.hidden_sizes)}"
    return output, {
        "Wrote": f"{output}, {agent.name} on {algorithm.env.name} after {agent.steps:,} steps",
        "Network": f"CNN, {layers}" if has_cnn else layers,
        "Inputs": inputs,
        "Padding": _PADDING if has_other_padding else "",
        "Settings": f"the agent's, for {agent.algorithm}"
        + (f"; but not {', '.join(not_carried)}" if not_carried else ""),
    }
