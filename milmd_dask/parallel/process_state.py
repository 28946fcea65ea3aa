"""Thread-safe changes to process-wide state: the BLAS thread limit and the warning filters."""

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ContextDecorator, ExitStack, contextmanager
from contextvars import ContextVar
from functools import cache, partial
from typing import Any

from threadpoolctl import OpenBLASController, ThreadpoolController

from milmd_dask.errors import DataWarning


class _SharedContext(ContextDecorator):
    """A reference-counted context: the first thread to enter opens it, and the last to exit closes it."""

    def __init__(self, make_context: Callable[[], AbstractContextManager[Any]]) -> None:
        self._make_context = make_context
        self._lock = threading.Lock()
        self._stack = ExitStack()
        self._reference_count = 0

    def __enter__(self) -> None:
        with self._lock:
            if self._reference_count == 0:
                self._stack.enter_context(self._make_context())
            self._reference_count += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._reference_count -= 1
            if self._reference_count == 0:
                self._stack.close()


@cache
def _find_blas_libraries() -> list[Any]:
    import scipy.linalg  # noqa: F401  SciPy has its own BLAS, which is found only once it is loaded

    return list(ThreadpoolController().select(user_api="blas").lib_controllers)


def _set_blas_thread_counts(counts: list[int]) -> None:
    for library, count in zip(_find_blas_libraries(), counts, strict=True):
        library.set_num_threads(count)
    # threadpoolctl would ignore all other threads from now on, and one of them may have to lift the limit.
    OpenBLASController.clear_controlling_thread()


@contextmanager
def _use_one_blas_thread() -> Iterator[None]:
    counts = [library.num_threads for library in _find_blas_libraries()]
    _set_blas_thread_counts([1] * len(counts))
    try:
        yield
    finally:
        _set_blas_thread_counts(counts)


@contextmanager
def _redirect_data_warnings() -> Iterator[None]:
    with warnings.catch_warnings(action="always", category=DataWarning):
        warnings.showwarning = partial(_handle_warning, warnings.showwarning)
        yield


def _handle_warning(
    show_warning: Callable[..., None], message: Warning | str, *args: Any, **kwargs: Any
) -> None:
    if isinstance(message, DataWarning) and (messages := _captured_messages.get()) is not None:
        messages.append(str(message))
    else:
        show_warning(message, *args, **kwargs)


_blas_limit = _SharedContext(_use_one_blas_thread)
_warning_redirection = _SharedContext(_redirect_data_warnings)
_captured_messages: ContextVar[list[str] | None] = ContextVar("captured_messages", default=None)


def limit_blas_threads() -> _SharedContext:
    """Limit BLAS to one thread within the block, so that concurrent tasks do not oversubscribe the cores."""
    return _blas_limit


@contextmanager
def capture_data_warnings() -> Iterator[list[str]]:
    """Yield a list that receives the text of each ``DataWarning`` of this thread, which is then not shown."""
    messages: list[str] = []
    with _captured_messages.set(messages), _warning_redirection:
        yield messages
