"""A policy as C99 with a header, by way of ONNX and emx-onnx-cgen."""

import ctypes
import itertools
import math
import os
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rl_lightning.core.errors import InputError, RunError, first_line
from rl_lightning.export.graph import (
    MEMORY,
    NEXT_MEMORY,
    Greedy,
    Port,
    action_ports,
    as_model,
    observation_ports,
    state_size,
)
from rl_lightning.export.verification import largest_difference
from rl_lightning.networks.policy import Policy
from rl_lightning.spaces.fields import MASK, Arrays

if TYPE_CHECKING:
    import onnx

_NO_HEAP_OR_FILE: dict[str, Any] = {
    "large_temp_threshold_bytes": 2**62,
    "large_weight_threshold": 0,
}

_HEADER = """\
/* A trained policy. It needs only the C standard library's maths, and allocates nothing.
 *
{notes}
 */
#ifndef {NAME}_H
#define {NAME}_H

#include <stdbool.h>

{sizes}

#ifdef __cplusplus
extern "C" {{
#endif

/* Call at the start of each episode. */
void {name}_reset(void);

/* The greedy action. Returns 0, or 1 if an input is NaN, infinite or outside its space, or a mask
 * allows nothing. Then the action is the one at rest, as far as any rate limit lets it move there,
 * and what the network remembers stays as it was. */
int {name}_act(const float *observation, {mask}float *action);

/* The same, where each controller keeps its own memory: zeros at the start of an episode. */
int {name}_step(const float *observation, {mask}float *memory, float *action);

#ifdef __cplusplus
}}
#endif

#endif
"""

_INCLUDES = "#include <stdint.h>\n#include <string.h>\n"
_FUNCTIONS = """
static float {name}_memory[{NAME}_MEMORY_SIZE + 1]; /* an array cannot be empty */

void {name}_reset(void) {{
    for (int i = 0; i < {NAME}_MEMORY_SIZE; ++i) {name}_memory[i] = 0.0f;
}}

/* By the bits, as -ffast-math lets a compiler assume that no number is NaN. */
static bool {name}_is_finite(const float *values, int count) {{
    for (int i = 0; i < count; ++i) {{
        uint32_t bits;
        memcpy(&bits, &values[i], sizeof bits);
        if ((bits & 0x7f800000u) == 0x7f800000u) return false;
    }}
    return true;
}}

int {name}_step(const float *observation, {mask}float *memory, float *action) {{
    float next_memory[{NAME}_MEMORY_SIZE + 1], refused[1];
    bool finite[1];
    finite[0] = {name}_is_finite(observation, {NAME}_OBSERVATION_SIZE)
        && {name}_is_finite(memory, {NAME}_MEMORY_SIZE);
    {name}_network({arguments});
    for (int i = 0; i < {NAME}_MEMORY_SIZE; ++i) memory[i] = next_memory[i];
    return refused[0] > 0.5f;
}}

int {name}_act(const float *observation, {mask}float *action) {{
    return {name}_step(observation, {mask_argument}{name}_memory, action);
}}
"""


class CSource(NamedTuple):
    """A policy as the text of a C file and its header."""

    name: str
    """What its functions' names begin with."""
    header: str
    code: str
    layout: list[str]
    """Where each part of an observation and of an action lies."""


def _sizes(ports: Sequence[Port]) -> list[int]:
    return [math.prod(port.shape) for port in ports]


class _Flat(Greedy):
    """All of an observation as one array of floats, and likewise an action."""

    def __init__(self, policy: Policy) -> None:
        super().__init__(policy)
        self.seen = [port for port in observation_ports(policy) if port.name != MASK]
        self.done = action_ports(policy)
        self.inputs[: len(self.seen)] = [
            Port("observation", "", (sum(_sizes(self.seen)),), "float32")
        ]
        self.outputs[: len(self.done)] = [Port("action", "", (sum(_sizes(self.done)),), "float32")]
        self.inputs.append(Port("finite", "", (1,), "bool"))
        self.outputs.append(Port("refused", "", (1,), "float32"))

    def forward(self, inputs: list[Tensor]) -> list[Tensor]:
        flat, *others, finite = inputs
        spans = list(itertools.pairwise(itertools.accumulate(_sizes(self.seen), initial=0)))

        def parts(row: Tensor) -> list[Tensor]:
            places = zip(self.seen, spans, strict=True)
            return [row[:, start:stop].reshape(1, *port.shape) for port, (start, stop) in places]

        accepted = self.accepts([*parts(flat), *others]) & finite
        # In C, the cast of a value that the type cannot hold is undefined.
        castable = zip(self.seen, parts(torch.where(accepted, flat, 0.0)), strict=True)
        seen = [part.to(getattr(torch, port.dtype)) for port, part in castable]
        outputs, count = self.act([*seen, *others], accepted), len(self.done)
        action = torch.cat([x.float().reshape(1, -1) for x in outputs[:count]], 1)
        return [action, *outputs[count:], (~accepted).float()]


def _layout(array: str, ports: Sequence[Port]) -> Iterator[str]:
    first = 0
    for port, size in zip(ports, _sizes(ports), strict=True):
        places = f"{first}..{first + size - 1}" if size > 1 else str(first)
        yield f"{array}[{places}]: {port.key}" + (
            f", {port.shape} by rows" if len(port.shape) > 1 else ""
        )
        first += size


def _as_comment(line: str) -> str:
    """Strip a text of whatever could end a comment, join two lines or make a trigraph."""
    return " * " + re.sub(r"[^ -~]|[*?\\]", "_", line)


def _anonymize(model: "onnx.ModelProto") -> None:
    """Names end up in comments, and a module of the user's may have any."""
    graph: Any = model.graph
    names = {port.name: port.name for port in (*graph.input, *graph.output)} | {"": ""}

    def renamed(name: str) -> str:
        return names.setdefault(name, f"value_{len(names)}")

    for value in (*graph.initializer, *graph.value_info):
        value.name = renamed(value.name)
    for node in graph.node:
        node.input[:], node.output[:] = [*map(renamed, node.input)], [*map(renamed, node.output)]
        node.name = node.op_type


def _network_code(function: _Flat, name: str) -> str:
    from emx_onnx_cgen.compiler import Compiler, CompilerOptions
    from emx_onnx_cgen.errors import CompilerError

    model = as_model(function, rows=1)
    _anonymize(model)
    try:
        code = Compiler(CompilerOptions(model_name=name, **_NO_HEAP_OR_FILE)).compile(model)
    except CompilerError as error:
        cause = first_line(error)
        raise InputError(f"C cannot hold this policy ({cause}); export it as .onnx") from None
    # Before C23, a float (*)[n] cannot be passed as a const float (*)[n], but a void * can.
    code = re.sub(
        r"^( +node\d+_\w+\()(.+\);)$",
        lambda call: call[1] + re.sub(r"(^|, )", r"\1(void *)", call[2]),
        code,
        flags=re.M,
    )
    # Its weights would clash with those of a second policy in one program.
    return re.sub(
        r"^const ", "static const ", re.sub(r"^extern .*\n", "", code, flags=re.M), flags=re.M
    )


def to_c(policy: Policy, header: Path, notes: Sequence[str] = ()) -> CSource:
    """Generate C for a policy. The code includes `header` by name, and `notes` are a comment."""
    if not re.fullmatch(r"[A-Za-z][\w.-]*", header.stem, re.ASCII):
        raise InputError("the name of a C file should be a letter, then letters, digits, _ . or -")
    function, name = _Flat(policy), re.sub(r"\W", "_", header.stem)
    layout = [*_layout("observation", function.seen), *_layout("action", function.done)]
    sizes = {
        "OBSERVATION": function.inputs[0].shape[0],
        **({"MASK": policy.actions.mask_size} if policy.masked else {}),
        "ACTION": function.outputs[0].shape[0],
        "MEMORY": state_size(policy),
    }
    arguments = (
        f"({'const ' if port in function.inputs else ''}{port.dtype.removesuffix('32')} "
        f"(*)[{port.shape[0]}]){port.name}"
        for port in (*function.inputs, *function.outputs)
    )
    words = {
        "name": name,
        "NAME": name.upper(),
        "notes": "\n".join(map(_as_comment, [*layout, *notes])),
        "sizes": "\n".join(f"#define {name.upper()}_{k}_SIZE {x}" for k, x in sizes.items()),
        "mask": f"const bool *{MASK}, " if policy.masked else "",
        "mask_argument": f"{MASK}, " if policy.masked else "",
        "arguments": ", ".join(arguments),
    }
    network = _network_code(function, f"{name}_network")
    code = f'#include "{header.name}"\n\n{_INCLUDES}{network}{_FUNCTIONS.format_map(words)}'
    return CSource(name, _HEADER.format_map(words), code, layout)


def c_compiler() -> list[str]:
    """Return the command of the C compiler, or refuse to go on without one."""
    command = shlex.split(os.environ.get("CC") or "cc")
    if shutil.which(command[0]) is None:
        raise InputError(f"there is no C compiler, {command[0]}, to check the file with; set CC")
    return command


def verify_c(policy: Policy, source: CSource, header: Path) -> float:
    """Compile it, and give its `largest_difference`."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        Path(folder, header.name).write_text(source.header)
        Path(folder, "code.c").write_text(source.code)
        options = ["-std=c99", "-O1", "-shared", "-fPIC", "code.c", "-o", "code.so", "-lm"]
        built = subprocess.run(
            [*c_compiler(), *options], cwd=folder, capture_output=True, text=True, errors="replace"
        )
        if built.returncode:
            cause = next((x for x in built.stderr.splitlines() if "error" in x), built.stderr)
            raise RunError(f"the C file does not compile: {cause.strip():.300}")
        step = ctypes.CDLL(str(Path(folder, "code.so")))[f"{source.name}_step"]
    seen = [port for port in observation_ports(policy) if port.name != MASK]
    done = action_ports(policy)

    def run(feed: Arrays) -> Arrays:
        rows = len(feed[seen[0].name])
        flat = np.hstack([feed[port.name].reshape(rows, -1) for port in seen]).astype(np.float32)
        memory = feed.get(MEMORY, np.zeros((rows, 0), np.float32)).copy()
        actions = np.empty((rows, sum(_sizes(done))), np.float32)
        masks = [feed[MASK]] if policy.masked else []
        for arrays in zip(flat, *masks, memory, actions, strict=True):
            step(*(ctypes.c_void_p(array.ctypes.data) for array in arrays))
        parts = np.split(actions, np.cumsum(_sizes(done))[:-1], 1)
        return {port.name: x for port, x in zip(done, parts, strict=True)} | {NEXT_MEMORY: memory}

    return largest_difference(policy, run, "the C file")
