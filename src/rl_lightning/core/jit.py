"""Numba compilation with an on-disk cache wherever one can be written."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

from rl_lightning.core.errors import InputError

Function = TypeVar("Function", bound=Callable[..., Any])

# Reordered sums vectorise. The other fast-math flags would let NaN and infinity go unnoticed.
_REORDER = {"reassoc", "contract", "arcp", "nsz"}


def _compile(function: Function, **options: Any) -> Function:
    try:
        return numba.njit(cache=True, error_model="numpy", **options)(function)
    except RuntimeError:  # no writable cache folder, as in a read-only container
        return numba.njit(error_model="numpy", **options)(function)


def kernel(function: Function) -> Function:
    """Compile on first call.

    The cache misses edits to a callee in another file, so kernels call only their own file's
    kernels, and take any others as arguments.
    """
    return _compile(function)


def vector_kernel(function: Function) -> Function:
    """Compile as `kernel` does, and let floating-point operations be reordered."""
    return _compile(function, fastmath=_REORDER)


@kernel
def load_numba() -> None:
    """Do nothing. The first call of any kernel makes numba load its tables, which takes a while."""


def with_signature(function: Any, *argument_types: Any) -> Any:
    """Compile a kernel that takes other kernels as arguments, typed as `FunctionType`.

    They are passed by address, so that one cached kernel serves them all.
    """
    if argument_types not in function.overloads:
        function.compile(argument_types)
        function.disable_compile()
    return function


class _Address(numba.types.WrapperAddressProtocol):
    def __init__(self, address: int, signature: Any) -> None:
        self._address, self._signature = address, signature
        self._numba_type_ = numba.types.FunctionType(signature)

    def __wrapper_address__(self) -> int:
        return self._address

    def signature(self) -> Any:
        return self._signature


def address_of(function: Any, signature: Any) -> Any:
    """Return a kernel as an argument for another, with its address looked up only once."""
    if signature.args not in function.overloads:
        function.compile(signature)
    result = function.overloads[signature.args]
    returned = result.signature.return_type
    if isinstance(returned, numba.types.BaseAnonymousTuple):
        # Its `False` is a literal if Python called first.
        returned = numba.types.Tuple([numba.types.unliteral(each) for each in cast(Any, returned)])
    if returned != signature.return_type:
        raise InputError(
            f"{function.__name__} should return {signature.return_type}, "
            f"not {result.signature.return_type}"
        )
    address = result.library.get_pointer_to_function(result.fndesc.llvm_cfunc_wrapper_name)
    return _Address(address, signature)
