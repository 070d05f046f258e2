"""The `export` command: write a policy as ONNX or as C."""

import argparse
import json
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rl_lightning.commands.playing import add_checkpoint
from rl_lightning.core.components import KNOWN_PACKAGES
from rl_lightning.core.errors import InputError, import_extra
from rl_lightning.core.ownership import check_replaceable, writing_output
from rl_lightning.core.startup import importing
from rl_lightning.core.tables import printable
from rl_lightning.runs.tracking.store import open_store, store_errors
from rl_lightning.settings.encoding import concealed
from rl_lightning.settings.notation import PREFIX

if TYPE_CHECKING:
    from rl_lightning.export.graph import Port
    from rl_lightning.networks.policy import Policy

_DESCRIPTION = """\
Write a checkpoint's greedy policy as one ONNX file, or as C99 with a header: raw observations in,
actions that the environment accepts out. The normaliser, action bounds, masks and memory are
inside. It is written only if, when it is run, it agrees with the policy to 1e-4."""

_MODULES = {".onnx": ("onnx", "onnxruntime", "onnxscript"), ".c": ("onnxscript", "emx_onnx_cgen")}
_EXTRAS = {".onnx": "export", ".c": "c"}

Notes = dict[str, list[str]]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="rl-lightning export",
        usage="%(prog)s CHECKPOINT [--output FILE.onnx|FILE.c] [options]",
        description=_DESCRIPTION,
    )
    add = parser.add_argument
    add_checkpoint(parser)
    add("--output", type=Path, metavar="FILE", help="by default ONNX, beside the checkpoint")
    add("--mlflow", action="store_true", help="also log it as an MLflow model, with a signature")
    add("--trust_code", action="store_true", help="import any code that the checkpoint names")
    return parser


def _ports(ports: "list[Port]") -> list[str]:
    return [f"{p.name}: {p.dtype} [{', '.join(map(str, ('batch', *p.shape)))}]" for p in ports]


def _for_anyone(env: Mapping[str, Any]) -> dict[str, Any]:
    """Return what an exported file may say of the env.

    Only a library's wrappers keep their arguments.
    """
    wrappers = [
        each if _is_known(each) else {"class_path": _name_in(each["class_path"]), "init_args": {}}
        for each in env.get("wrappers", ())
    ]
    return {"factory": _name_in(env.get("factory") or ""), "wrappers": wrappers}


def _is_known(wrapper: Mapping[str, Any]) -> bool:
    return wrapper["class_path"].partition(".")[0] in KNOWN_PACKAGES


def _name_in(saved: str) -> str:
    """Return a saved function's or class's name, without any arguments that a `partial` holds."""
    return saved.split("'")[1] if saved.startswith(PREFIX) else saved


def _wrappers(env: Mapping[str, Any]) -> Iterator[str]:
    """Return what stands between the environment and the policy, and is not in the file."""
    if env.get("factory"):
        yield f"any that {env['factory']} applies"
    for wrapper in env.get("wrappers", ()):
        arguments = (f"{name}={_as_text(value)}" for name, value in wrapper["init_args"].items())
        yield f"{wrapper['class_path']}({', '.join(arguments) if _is_known(wrapper) else '...'})"


def _as_text(value: Any) -> str:
    is_notation = isinstance(value, str) and value.startswith(PREFIX)
    return value.removeprefix(PREFIX) if is_notation else repr(value)


def _verified(difference: float) -> list[str]:
    from rl_lightning.export.verification import OBSERVATIONS

    return [f"differs by at most {difference:.1g} on {OBSERVATIONS} random observations"]


def _write(path: Path, content: bytes) -> str:
    with writing_output(path) as file:
        file.write(content)
    return f"{path} ({len(content) / 1000:,.0f} kB)"


def _write_c(policy: "Policy", output: Path, notes: Notes) -> Notes:
    from rl_lightning.export.c_source import c_compiler, to_c, verify_c

    c_compiler()
    header = output.with_suffix(".h")
    source = to_c(policy, header, [f"{k}: {line}" for k, lines in notes.items() for line in lines])
    difference = verify_c(policy, source, header)
    return {
        "Wrote": [_write(header, source.header.encode()), _write(output, source.code.encode())],
        "Call": [f"{source.name}_reset() as an episode starts, then {source.name}_act(...)"],
        "Arrays": source.layout,
        "Verified": _verified(difference),
    } | notes


def _as_onnx(policy: "Policy", about: Mapping[str, str], *, raises: bool = False) -> Any:
    from rl_lightning.export.graph import to_onnx

    model = to_onnx(policy, raises=raises)
    for key, value in about.items():
        model.metadata_props.add(key=key, value=value)
    return model


def _write_onnx(policy: "Policy", output: Path, notes: Notes, about: Mapping[str, str]) -> Notes:
    from rl_lightning.export.graph import input_ports, output_ports, state_size
    from rl_lightning.export.verification import verify

    content = _as_onnx(policy, about).SerializeToString()
    difference = verify(policy, content)
    rows = {
        "Wrote": [_write(output, content)],
        "Inputs": _ports(input_ports(policy)),
        "Outputs": _ports(output_ports(policy)),
        "Verified": _verified(difference),
    } | notes
    if state_size(policy):
        rows["Memory"] = ["zeros at the start of an episode, then the last next_memory"]
    return rows


def _output(options: argparse.Namespace) -> Path:
    output = options.output or options.ckpt_path.parent / f"{options.ckpt_path.stem}.onnx"
    if output.is_dir() or output.resolve() == options.ckpt_path.resolve():
        raise InputError(f"--output should name a new file, such as policy.onnx, not {output}")
    if output.suffix.lower() not in _EXTRAS:
        raise InputError(f"--output should end in .onnx or .c, unlike {output}")
    if options.mlflow and output.suffix.lower() == ".c":
        raise InputError("--mlflow logs an ONNX model, so it cannot be combined with a C file")
    return output


def main(argv: list[str]) -> int:
    """Run `export`, and return its exit code."""
    options = _parser().parse_args(argv)
    options.ckpt_path = options.checkpoint or options.ckpt_path
    output = _output(options)
    suffix = output.suffix.lower()
    with importing("torch"):
        from rl_lightning.checkpoints.format import SECTION, read_checkpoint
        from rl_lightning.checkpoints.loading import policy_in
        from rl_lightning.checkpoints.saved_settings import environment_name
        from rl_lightning.export.mlflow_model import log_model
        from rl_lightning.runs.resuming import Origin

        checkpoint = read_checkpoint(options.ckpt_path)
        policy = policy_in(checkpoint, options.ckpt_path, trust_code=options.trust_code)
        for module in _MODULES[suffix]:
            import_extra(module, _EXTRAS[suffix])
    env = _for_anyone(concealed(checkpoint["hyper_parameters"].get("env") or {}))
    origin = Origin.of(options.ckpt_path, checkpoint)
    env_name = environment_name(checkpoint) or "offline"
    client = open_store(create=True) if options.mlflow else None

    about = {"algorithm": checkpoint[SECTION]["algorithm"], "env": env_name}
    about["wrappers"] = json.dumps(env.get("wrappers", []))
    notes = {"Wrappers": ["none to apply"]}
    if wrappers := list(_wrappers(env)):
        notes["Wrappers"] = ["apply these yourself, innermost first:", *wrappers]

    def export(policy: "Policy", output: Path) -> Notes:
        own_about, own_notes = dict(about), dict(notes)
        if agents := next((field.agents for field in policy.fields if field.agents), ()):
            own_about["agents"] = json.dumps(agents)
            numbers = ", ".join(f"{number} for {name}" for number, name in enumerate(agents))
            own_notes["Agents"] = [f"observation.agent_id is {numbers}"]
        if (controller := policy.actions.controller) is not None:
            own_notes["Control"] = [
                f"give the action of {controller.player.name} as controller_action; "
                "the result is the sum, and is that action alone for an observation that is refused"
            ]
        if suffix == ".c":
            return _write_c(policy, output, own_notes)
        rows = _write_onnx(policy, output, own_notes, own_about)
        if client is not None:
            model = _as_onnx(policy, own_about, raises=True)
            with store_errors():
                logged = log_model(
                    client, policy, model, env=env_name, run_id=origin.run_id, step=origin.env_steps
                )
            rows["MLflow"] = [logged.model_uri]
        return rows

    teams = getattr(policy, "by_team", {}).items()
    files = {output.with_stem(f"{output.stem}_{team}"): member for team, member in teams}
    files = files or {output: policy}
    check_replaceable(*files, *(path.with_suffix(".h") for path in files if suffix == ".c"))
    print("Exporting...", file=sys.stderr, flush=True)
    for path, each in files.items():
        for label, lines in export(each, path).items():
            print(f"{label + ':':<10}" + f"\n{'':<10}".join(map(printable, lines)))
    return 0
