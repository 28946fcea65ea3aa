"""Helpers that emit LLVM vector instructions, for loops whose values numba would not keep in registers.

LLVM lowers the vectors for any processor. Numba's cache does not detect a change in this file, so each helper
is one instruction whose meaning must not change.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from llvmlite import ir
from numba import config, types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic
from numpy.typing import DTypeLike

from milmd_dask.types import Values

# As in the key of numba's cache, so that cached code and its callers agree on the lane count.
_CPU_FEATURES = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES  # type: ignore[attr-defined]
# Two hardware registers, so that each broadcast operand is used twice.
VECTOR_BYTES = 128 if "+avx512f" in _CPU_FEATURES else 64

make_index = cgutils.intp_t


def allocate_aligned(shape: tuple[int, ...], dtype: DTypeLike) -> Values:
    """Return zeros that start on a vector boundary, so that no load spans two cache lines."""
    byte_count = math.prod(shape) * np.dtype(dtype).itemsize
    buffer = np.zeros(byte_count + VECTOR_BYTES, np.uint8)
    return buffer[-buffer.ctypes.data % VECTOR_BYTES :][:byte_count].view(dtype).reshape(shape)


def define_intrinsic(emit: Callable[..., None]) -> Callable[..., None]:
    """Make ``emit(builder, *arguments)`` callable from a kernel, as a function without a result.

    It receives each array as a ``VectorArray``. All have as many lanes as a vector of the first one's dtype.
    """

    def generate(context: Any, builder: Any, signature: Any, packed: Any) -> None:
        kinds = signature.args[0].types
        lane_count = VECTOR_BYTES // (kinds[0].dtype.bitwidth // 8)
        arguments = [
            VectorArray(context, builder, kind, context.make_array(kind)(context, builder, value), lane_count)
            if isinstance(kind, types.Array)
            else value
            for kind, value in zip(kinds, cgutils.unpack_tuple(builder, packed[0]), strict=True)
        ]
        emit(builder, *arguments)

    def resolve_signature(_: Any, *kinds: Any) -> Any:
        return types.void(types.StarArgTuple.from_types(kinds)), generate

    resolve_signature.__name__ = emit.__name__
    return intrinsic(resolve_signature)


def multiply_add(builder: Any, left: Any, right: Any, addend: Any) -> Any:
    return builder.fadd(builder.fmul(left, right, flags=["contract"]), addend, flags=["contract"])


@dataclass(frozen=True)
class VectorArray:
    """An array argument of an intrinsic. Indices are LLVM values or constants, and are not checked."""

    context: Any
    builder: Any
    kind: Any  # the numba type
    struct: Any
    lane_count: int

    @property
    def shape(self) -> Any:
        return cgutils.unpack_tuple(self.builder, self.struct.shape)

    @property
    def vector_type(self) -> Any:
        return ir.VectorType(self.context.get_data_type(self.kind.dtype), self.lane_count)

    def make_constant(self, value: float) -> Any:
        """Return a vector with ``value`` in every lane."""
        return self.vector_type([self.vector_type.element(value)] * self.lane_count)

    def convert(self, values: Any, source: VectorArray) -> Any:
        """Convert a vector of the dtype of ``source`` to this array's, which is a float and no narrower."""
        if isinstance(source.kind.dtype, types.Float):
            return self.builder.fpext(values, self.vector_type)
        return (self.builder.sitofp if source.kind.dtype.signed else self.builder.uitofp)(
            values, self.vector_type
        )

    def get_pointer(self, *indices: Any) -> Any:
        values = [make_index(index) if isinstance(index, int) else index for index in indices]
        return cgutils.get_item_pointer(self.context, self.builder, self.kind, self.struct, values)

    def get_item(self, *indices: Any) -> Any:
        return self.builder.load(self.get_pointer(*indices), align=1)

    def load(self, *indices: Any) -> Any:
        """Return the vector of the adjacent items in memory from ``indices``."""
        pointer = self.builder.bitcast(self.get_pointer(*indices), self.vector_type.as_pointer())
        return self.builder.load(pointer, align=1)

    def store(self, values: Any, *indices: Any) -> None:
        """Store a vector or one item at ``indices``."""
        pointer = self.builder.bitcast(self.get_pointer(*indices), values.type.as_pointer())
        self.builder.store(values, pointer, align=1)

    def broadcast(self, *indices: Any) -> Any:
        """Return a vector with the item at ``indices`` in every lane."""
        vector = self.builder.insert_element(self.vector_type(None), self.get_item(*indices), make_index(0))
        return self.builder.shuffle_vector(
            vector, vector, ir.VectorType(cgutils.int32_t, self.lane_count)(None)
        )

    def gather(self, lane_indices: Sequence[tuple[Any, ...]]) -> Any:
        """Return the vector of the item at each lane's indices."""
        vector = self.vector_type(None)
        for lane, indices in enumerate(lane_indices):
            vector = self.builder.insert_element(vector, self.get_item(*indices), make_index(lane))
        return vector

    def prefetch(self, *indices: Any) -> None:
        """Fetch an item's cache line into the L2 cache. An address outside the array is harmless."""
        pointer = self.builder.bitcast(self.get_pointer(*indices), cgutils.voidptr_t)
        arguments = [pointer, *map(cgutils.int32_t, (0, 2, 1))]  # for reading; moderate locality; data
        kind = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
        function = cgutils.get_or_insert_function(self.builder.module, kind, "llvm.prefetch.p0")
        self.builder.call(function, arguments)
