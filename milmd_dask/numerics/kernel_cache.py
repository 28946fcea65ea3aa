"""Numba's disk cache, without the start-up cost of its compiler."""

from copy import copy
from functools import partial
from typing import Any

from numba.core.caching import FunctionCache
from numba.core.runtime.nrt import rtsys


class KernelCache(FunctionCache):
    """Loads machine code without importing numba's implementations of Python and NumPy, which takes 0.4 s.

    Cached code needs only the runtime. After a cache miss, the compiler refreshes the context itself.
    """

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        context = copy(target_context)
        context.refresh = partial(rtsys.initialize, target_context)
        return super().load_overload(sig, context)  # type: ignore[no-untyped-call]
