"""Progress bars and status messages, for local threads and clusters, in terminals and notebooks."""

import html
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

type ProgressCallback = Callable[[float], None]  # takes the completed fraction

_UPDATE_INTERVAL_SECONDS = 0.3  # in a notebook; a shorter step shows no bar
_is_enabled: ContextVar[bool | None] = ContextVar("progress", default=None)
_is_tracking: ContextVar[bool] = ContextVar("is_tracking", default=False)


@contextmanager
def progress(enabled: bool = True) -> Iterator[None]:
    """Enable or disable progress bars. By default they are shown only in notebooks.

    Parameters
    ----------
    enabled : bool
        Whether the code in the block shows progress bars and status messages, such as "Resuming".

    Returns
    -------
    A context manager, which restores the previous setting on exit.

    Examples
    --------
    >>> import milmd_dask as md
    >>> with progress(False):
    ...     cube, _ = md.simulated_scene(80)
    """
    with _is_enabled.set(enabled):
        yield


def log_status(message: str) -> None:
    """Print ``message`` if progress is shown."""
    if _is_progress_shown():
        print(message, file=sys.stdout if _is_notebook() else sys.stderr, flush=True)


@contextmanager
def track_progress(label: str) -> Iterator[ProgressCallback | None]:
    """Show a progress bar and yield its callback, or None if progress is off or a bar is already shown."""
    if not _is_progress_shown() or _is_tracking.get():
        yield None
        return
    show_bar = _show_notebook_bar if _is_notebook() else _show_terminal_bar
    with _is_tracking.set(True), show_bar(label) as report_progress:
        yield report_progress


def _is_progress_shown() -> bool:
    enabled = _is_enabled.get()
    return _is_notebook() if enabled is None else enabled


def _is_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


@contextmanager
def _show_terminal_bar(label: str) -> Iterator[ProgressCallback]:
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task_id = bar.add_task(label, total=1.0)
        yield lambda fraction: bar.update(task_id, completed=fraction)


@contextmanager
def _show_notebook_bar(label: str) -> Iterator[ProgressCallback]:
    from IPython.display import HTML, display

    handle: Any = None
    next_update_time = time.monotonic() + _UPDATE_INTERVAL_SECONDS

    def render_bar(fraction: float) -> Any:
        return HTML(f'<progress value="{fraction:.3f}"></progress> {html.escape(label)} {fraction:.0%}')

    def report_progress(fraction: float) -> None:
        nonlocal handle, next_update_time
        if time.monotonic() >= next_update_time:
            next_update_time = time.monotonic() + _UPDATE_INTERVAL_SECONDS
            if handle is None:
                handle = display(render_bar(fraction), display_id=True)
            else:
                handle.update(render_bar(fraction))

    yield report_progress
    if handle is not None:
        handle.update(render_bar(1.0))
