"""The output transaction: each output is checked, locked, built in ``PATH.partial`` and then published."""

import errno
import glob
import json
import os
import posixpath
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from dask.tokenize import tokenize

from milmd_dask import __version__
from milmd_dask.errors import StoreError
from milmd_dask.io.files.paths import (
    GDAL_SIDECAR_SUFFIXES,
    compute_source_fingerprint,
    get_filesystem,
    get_staging_path,
    is_remote,
    make_directory,
    resolve_path,
    write_atomically,
)
from milmd_dask.io.store.lock import hold_lock
from milmd_dask.io.store.manifest import (
    OUTPUT_FORMATS,
    ZARR_METADATA_FILE,
    Manifest,
    OutputKind,
    digest_content,
    get_manifest_path,
)
from milmd_dask.io.store.overwrite_policy import (
    COPY_MARKER,
    OutputPlan,
    check_output,
    check_replaceable,
    relocate_output,
)
from milmd_dask.types import PathLike

_MANAGED_PREFIX = "milmd-"  # only entries of a staging directory that have this prefix are ever deleted


def compute_fingerprint(settings: object, sources: Iterable[PathLike] = ()) -> str | None:
    """Return a digest of ``settings``, the files of ``sources`` and the package's version.

    It is None if a source has no version, and then no work is reused.
    """
    versions = [compute_source_fingerprint(resolve_path(source)) for source in sources]
    return None if None in versions else str(tokenize(__version__, settings, versions))


@dataclass
class StagedOutput:
    """An output under construction: the content of ``directory``, or else the file of ``stage_file``."""

    location: str
    directory: str  # workers can write here
    manifest: Manifest  # the entries that identify the job
    _cleanup: ExitStack
    _local_directory: str | None = field(default=None, init=False)

    def stage_file(self, sidecar_suffix: str = "") -> Path:
        """Return the local path of a single-file output, or of its sidecar. ``directory`` is then scratch.

        Write it with Python's own I/O, which reports every failed write.
        """
        if self._local_directory is None:
            parent = None if is_remote(self.location) else self.directory
            self._local_directory = self._cleanup.enter_context(tempfile.TemporaryDirectory(dir=parent))
        return Path(self._local_directory, posixpath.basename(self.location) + sidecar_suffix)


@contextmanager
def open_output(
    path: PathLike,
    kind: OutputKind,
    fingerprint: str | None = None,
    *,
    overwrite: bool = False,
    inputs: Iterable[PathLike] = (),
) -> Iterator[StagedOutput]:
    """Check and lock ``path``, yield its staging area, and publish that if the block raises no exception.

    ``path`` may be an ``OutputPlan``. The staging area survives a failure if it has a ``fingerprint``, and
    the next job with that fingerprint resumes in it. ``inputs`` are the paths that must not be written over.
    """
    location = check_output(path, kind, overwrite, inputs)
    manifest = path.to_manifest() if isinstance(path, OutputPlan) else {}
    with _lock_staging_directory(location, fingerprint) as (directory, confirm_lease), ExitStack() as cleanup:
        output = StagedOutput(location, directory, manifest, cleanup)
        yield output
        check_replaceable(relocate_output(path, location), kind, overwrite)  # it may have changed since
        confirm_lease()
        _publish_output(output, kind)


@contextmanager
def _lock_staging_directory(
    location: str, fingerprint: str | None
) -> Iterator[tuple[str, Callable[[], None]]]:
    """Yield the job's directory and ``hold_lock``'s function.

    Each job has its own directory, so the leftover workers of a killed job cannot write into the next one.
    """
    if is_remote(location) and glob.has_magic(location):  # fsspec would delete every match of the pattern
        raise StoreError(f"An output URL cannot contain *, ? or [; got {location}. Choose another path.")
    filesystem = get_filesystem(location)
    staging_path = get_staging_path(location)
    lock_name = f"{_MANAGED_PREFIX}lock"
    job_name = f"{_MANAGED_PREFIX}job-{fingerprint or uuid.uuid4().hex}"
    directory = f"{staging_path}/{job_name}"

    def remove_all_except(*kept_names: str) -> None:
        for name in map(posixpath.basename, filesystem.ls(staging_path, detail=False)):
            if name.startswith(_MANAGED_PREFIX) and name not in kept_names:
                filesystem.rm(f"{staging_path}/{name}", recursive=True)

    with (
        _translate_disk_full_errors(location),
        _provide_directory(staging_path),
        hold_lock(f"{staging_path}/{lock_name}", location) as confirm_lease,
    ):
        remove_all_except(lock_name, job_name, COPY_MARKER)
        try:
            with _provide_directory(directory):  # under the lock, because a rejected job has the same one
                yield directory, confirm_lease
        except Exception:
            if fingerprint is None:  # no job can resume in it
                with suppress(OSError):
                    filesystem.rm(directory, recursive=True)
            raise
        remove_all_except(lock_name)


@contextmanager
def _provide_directory(directory: str) -> Iterator[None]:
    """Create a local directory, and remove it afterwards if it is empty."""
    make_directory(directory)
    try:
        yield
    finally:
        if not is_remote(directory):
            with suppress(OSError):
                Path(directory).rmdir()


@contextmanager
def _translate_disk_full_errors(location: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise StoreError(
            f"Not enough space to write {location} ({error.strerror}). Free some space and run the job again."
        ) from error


def _publish_output(output: StagedOutput, kind: OutputKind) -> None:
    """Move the staged output to its location, and write its manifest file if ``kind`` has one."""
    location = output.location
    if output._local_directory is None:
        staged = output.directory
        publish = partial(_publish_directory, staged, location)
    else:
        staged = str(output.stage_file())
        publish = partial(_publish_files, Path(staged), location, kind)
    if not OUTPUT_FORMATS[kind].has_manifest_file:
        publish()
        return
    temporary_path = f"{get_staging_path(location)}/{_MANAGED_PREFIX}manifest"
    write_manifest_file = partial(write_atomically, get_manifest_path(location), temporary_path)
    new = {digest_content(staged): {"kind": kind, **output.manifest}}
    old = {digest_content(location): {"kind": kind}} if get_filesystem(location).exists(location) else {}
    write_manifest_file(json.dumps(old | new).encode())  # valid even if publishing is interrupted
    publish()
    if old:
        write_manifest_file(json.dumps(new).encode())


def _publish_files(staged_path: Path, location: str, kind: OutputKind) -> None:
    """Move or upload a file, and then its sidecar files."""
    filesystem = get_filesystem(location)
    paths = sorted(staged_path.parent.iterdir())
    if not is_remote(location) and Path(location).exists():
        for path in paths:  # a file system may report a full disk only now
            with path.open("r+b") as file:
                os.fsync(file.fileno())
    if kind == "map":  # a GIS would apply the old map's overviews, statistics and mask to the new one
        for suffix in GDAL_SIDECAR_SUFFIXES:
            for variant in (suffix, suffix.upper()):
                with suppress(FileNotFoundError):
                    filesystem.rm_file(location + variant)
    for path in paths:
        target = location + path.name.removeprefix(staged_path.name)
        if is_remote(location):
            filesystem.put_file(str(path), target)
        else:
            path.replace(target)


def _publish_directory(directory: str, location: str) -> None:
    """Move a directory. An object store copies it, and the group metadata that completes a store last."""
    staging_path = get_staging_path(location)
    if not is_remote(location):
        if Path(location).exists():
            Path(location).rename(f"{staging_path}/{_MANAGED_PREFIX}replaced")
        Path(directory).rename(location)
        return
    filesystem = get_filesystem(location)
    filesystem.pipe_file(f"{staging_path}/{COPY_MARKER}", b"")
    for old_path in (f"{location}/{ZARR_METADATA_FILE}", location):
        if filesystem.exists(old_path):
            filesystem.rm(old_path, recursive=True)
    names = {source.removeprefix(f"{directory}/") for source in filesystem.find(directory)}
    for batch in filter(None, (sorted(names - {ZARR_METADATA_FILE}), sorted(names & {ZARR_METADATA_FILE}))):
        filesystem.copy([f"{directory}/{name}" for name in batch], [f"{location}/{name}" for name in batch])
