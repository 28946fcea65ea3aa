"""Checkpoints of the steps of a long job, from which an interrupted job resumes."""

import io
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, is_dataclass
from typing import get_type_hints
from zipfile import BadZipFile

import numpy as np

from milmd_dask import __version__
from milmd_dask.io.files.paths import get_filesystem, make_directory, resolve_path, write_atomically
from milmd_dask.io.store.serialization import deserialize_fields, serialize_fields
from milmd_dask.parallel.blocks import Array
from milmd_dask.parallel.progress import log_status
from milmd_dask.parallel.task_names import compute_digest, is_content_addressed
from milmd_dask.types import PathLike


@dataclass(frozen=True)
class Checkpoint:
    """Saves dataclasses of arrays, each with a digest of its dependencies. It is off without a directory."""

    directory: PathLike | None

    def save(self, step: str, dependencies: object, value: object) -> None:
        """Save ``value`` as the result of ``step``, atomically."""
        if self.directory is None:
            return
        buffer = io.BytesIO()
        arrays = serialize_fields(value, derive_field_table(type(value)))
        np.savez(buffer, digest=compute_digest((__version__, dependencies)), **arrays)
        directory = resolve_path(self.directory)
        make_directory(directory)
        write_atomically(f"{directory}/milmd-{step}.npz", f"{directory}/milmd-{step}.new", buffer.getbuffer())

    def load[Value](self, step: str, dependencies: object, value_type: type[Value]) -> Value | None:
        """Return the saved result of ``step``, or None if it is absent, corrupt or has other dependencies."""
        if self.directory is None:
            return None
        directory = resolve_path(self.directory)
        table = derive_field_table(value_type)
        with suppress(FileNotFoundError, BadZipFile, ValueError, EOFError):
            arrays = np.load(io.BytesIO(get_filesystem(directory).cat_file(f"{directory}/milmd-{step}.npz")))
            if (
                arrays["digest"] == compute_digest((__version__, dependencies))
                and table.keys() <= arrays.keys()
            ):
                log_status(f"Resuming with the {step} of an earlier run.")
                return deserialize_fields(value_type, table, arrays)
        return None

    def load_or_compute[Value](
        self,
        step: str,
        inputs: list[Array],
        settings: object,
        value_type: type[Value],
        compute: Callable[[], Value],
    ) -> Value:
        """Return the saved result or ``compute()``, which is saved if ``inputs`` are content-addressed."""
        if self.directory is None or not all(map(is_content_addressed, inputs)):
            return compute()
        dependencies = [getattr(array, "name", None) for array in inputs], settings
        if (value := self.load(step, dependencies, value_type)) is None:
            value = compute()
            self.save(step, dependencies, value)
        return value


def derive_field_table(cls: type, prefix: str = "") -> dict[str, str]:
    """Return a table whose keys are the dotted field names of the dataclass ``cls``.

    Only the version that wrote a checkpoint reads it, so its keys need no entry in the schema.
    """
    table: dict[str, str] = {}
    for name, hint in get_type_hints(cls).items():
        path = prefix + name
        is_nested = isinstance(hint, type) and is_dataclass(hint)
        table |= derive_field_table(hint, f"{path}.") if is_nested else {path: path}
    return table
