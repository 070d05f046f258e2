import numba

from rl_lightning.core.jit import address_of


def test_a_function_that_python_has_called_first_still_has_its_signature():
    step = numba.njit(lambda x: (x, False))
    step(1.0)
    signature = numba.types.Tuple([numba.float64, numba.boolean])(numba.float64)
    assert numba.njit(lambda given: given(2.0))(address_of(step, signature)) == (2.0, False)
