import ctypes
import subprocess
from pathlib import Path

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete

from rl_lightning.core.errors import InputError, RunError
from rl_lightning.export.c_source import to_c, verify_c
from rl_lightning.export.graph import to_onnx
from rl_lightning.export.verification import verify
from tests.algorithms.running import CONTROLLED, GRU, PPO, SMOOTH, trained
from tests.export.test_graph import CASES, LOPSIDED, MORE_CASES, VECTOR, make_policy

HEADER = Path("policy.h")
QUICK = "mixed, dict, image, masked, lstm"
PROGRAM = """
#include <stdio.h>
#include "one.h"
#include "two-b.h"
int main(void) {
    float observation[ONE_OBSERVATION_SIZE] = {1}, action[ONE_ACTION_SIZE];
    for (int step = 0; step < 6; ++step) {
        if (step == 3) one_reset();
        two_b_act(observation, action);
        one_act(observation, action);
        printf("%f %f %f\\n", action[0], action[1], action[2]);
    }
}
"""


@pytest.mark.parametrize(
    ("observation_space", "action_space", "settings"),
    [
        pytest.param(*case, id=name, marks=[pytest.mark.slow] * (name != QUICK))
        for name, case in (CASES | MORE_CASES).items()
    ],
)
def test_it_acts_as_the_policy_does(observation_space, action_space, settings, monkeypatch):
    monkeypatch.setenv("CC", "cc -pedantic-errors")
    policy = make_policy(observation_space, action_space, **settings)
    source = to_c(policy, HEADER)
    assert verify_c(policy, source, HEADER) <= 1e-4
    assert "alloc" not in source.code


def test_two_policies_link_into_a_strict_program_that_keeps_to_the_bound(tmp_path):
    policy = trained(PPO, env=SMOOTH, network=GRU).policy
    assert verify(policy, to_onnx(policy).SerializeToString()) <= 1e-4
    for name in ("one", "two-b"):
        source = to_c(policy, Path(f"{name}.h"), ["*/ #error \\", "??/\n#error é /*"])
        (tmp_path / f"{name}.h").write_text(source.header)
        (tmp_path / f"{name}.c").write_text(source.code)
    (tmp_path / "main.c").write_text(PROGRAM)
    strict = ["-std=c99", "-pedantic-errors", "-Wall", "-Werror"]
    subprocess.run(["cc", *strict, "main.c", "one.c", "two-b.c", "-lm"], cwd=tmp_path, check=True)
    printed = subprocess.check_output([tmp_path / "a.out"], text=True).splitlines()
    actions = [policy.act(np.ones(1)) for _ in range(3)] * 2
    np.testing.assert_allclose(
        np.loadtxt(printed), [[a["gear"], *a["valves"]] for a in actions], atol=1e-5
    )


def test_code_that_differs_is_refused():
    policy, other = make_policy(VECTOR, LOPSIDED), make_policy(VECTOR, LOPSIDED, activation="relu")
    with pytest.raises(RunError, match="the C file differs from the policy"):
        verify_c(other, to_c(policy, HEADER), HEADER)


def test_what_c_cannot_hold_is_refused_in_one_line(monkeypatch):
    from emx_onnx_cgen.compiler import Compiler
    from emx_onnx_cgen.errors import UnsupportedOpError

    def refuse(self, model):
        raise UnsupportedOpError("Unsupported op Odd\nmore")

    monkeypatch.setattr(Compiler, "compile", refuse)
    with pytest.raises(
        InputError, match=r"^C cannot hold this policy \(Unsupported op Odd\); export"
    ):
        to_c(make_policy(VECTOR, Discrete(2)), HEADER)


@pytest.mark.parametrize("flags", [["-O2"], ["-O2", "-ffast-math"]])
def test_an_input_that_python_refuses_gives_a_status_and_rest(flags, tmp_path):
    space = Dict({"gear": Discrete(3), "level": Box(-1, 1, (1,))})
    policy = make_policy(space, Box(2, 10, (1,)), activation="relu", memory="gru")
    source = to_c(policy, HEADER)
    (tmp_path / HEADER).write_text(source.header)
    (tmp_path / "policy.c").write_text(source.code)
    subprocess.run(["cc", *flags, "-c", "-fPIC", "policy.c"], cwd=tmp_path, check=True)
    subprocess.run(["cc", "-shared", "policy.o", "-o", "p.so", "-lm"], cwd=tmp_path, check=True)
    memory, action = np.zeros(8, np.float32), np.zeros(1, np.float32)

    def step(*observation):
        arrays = np.array(observation, np.float32), memory, action
        pointers = (ctypes.c_void_p(each.ctypes.data) for each in arrays)
        return ctypes.CDLL(tmp_path / "p.so").policy_step(*pointers)

    assert step(1, 0.5) == 0
    assert action > 2
    remembered = memory.tolist()
    for observation in [(1, np.nan), (1, -np.inf), (3, 0), (-1, 0), (0.5, 0), (np.nan, 0)]:
        assert (step(*observation), action.tolist(), memory.tolist()) == (1, [2], remembered)


@pytest.mark.slow
def test_beside_a_controller_with_a_rate_limit_it_gives_the_sum():
    env = {"id": "Pendulum-v1", "max_action_change": 0.5}
    policy = trained(PPO, **CONTROLLED | {"env": env}).policy
    source = to_c(policy, HEADER)
    assert "observation[3]: controller_action" in source.layout
    assert verify_c(policy, source, HEADER) <= 1e-4
