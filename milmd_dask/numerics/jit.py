"""Decorators that compile numba kernels. All compiler options are set here.

Numba's cache does not detect a change in another file, so a kernel calls only kernels of its own file.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import Any, cast

# Sums may be reordered so that they vectorise. NaN and infinity keep their IEEE semantics.
_FASTMATH_FLAGS = frozenset({"reassoc", "contract", "nsz"})


def compile_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a serial loop that releases the GIL."""
    return cast(Function, _Kernel(function, _FASTMATH_FLAGS))


def compile_finite_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a loop whose inputs are never NaN, so that ``max`` becomes one instruction."""
    return cast(Function, _Kernel(function, _FASTMATH_FLAGS | {"nnan"}))


def compile_ordered_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a loop whose accuracy depends on the order of its operations."""
    return cast(Function, _Kernel(function, frozenset({"contract"})))


def compile_strict_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a loop that rounds as NumPy does: no operations are reordered or fused."""
    return cast(Function, _Kernel(function, frozenset()))


class _Kernel:
    """A compiled function. It imports numba on first use, so a command without kernels starts sooner."""

    def __init__(self, function: Callable[..., Any], flags: frozenset[str]) -> None:
        self._function = function
        self._flags = flags

    def __call__(self, *arguments: Any) -> Any:
        return self._dispatcher(*arguments)

    @property
    def _numba_type_(self) -> Any:
        """The type of this object inside another kernel."""
        return self._dispatcher._numba_type_

    @cached_property
    def _dispatcher(self) -> Any:
        import numba

        from milmd_dask.numerics.kernel_cache import KernelCache

        options: dict[str, Any] = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
        dispatcher: Any = numba.njit(fastmath=set(self._flags), **options)(self._function)
        with suppress(RuntimeError):  # a read-only installation has no writable cache directory
            dispatcher._cache = KernelCache(self._function)  # type: ignore[no-untyped-call]
        return dispatcher
