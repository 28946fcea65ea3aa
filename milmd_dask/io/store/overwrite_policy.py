"""The overwrite policy: with ``overwrite``, an output replaces an unmodified milmd output of its kind."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from milmd_dask.display import format_names
from milmd_dask.errors import StoreError
from milmd_dask.io.files.paths import (
    GDAL_SIDECAR_SUFFIXES,
    get_filesystem,
    get_staging_path,
    get_suffix,
    identify_file,
    is_remote,
    is_zarr,
    iter_parents,
    list_sidecar_paths,
    list_source_files,
    resolve_path,
)
from milmd_dask.io.store import integrity
from milmd_dask.io.store.manifest import (
    OUTPUT_FORMATS,
    STORE_SUFFIXES,
    Manifest,
    OutputKind,
    check_suffix,
    has_stale_manifest,
    list_file_sizes,
    read_manifest,
)
from milmd_dask.types import PathLike

COPY_MARKER = "milmd-moving"  # exists in the staging directory while a store is copied to its location
INCOMPLETE = "incomplete"  # the fingerprint of an output that omits a failed scene; any plan replaces it


@dataclass(frozen=True)
class OutputPlan:
    """The path of an output, with the job that writes it. Every writer accepts it in place of the path.

    Without ``overwrite``, it still replaces an output with its own ``fingerprint``, as a retried task must.
    """

    path: str
    fingerprint: str | None  # of the inputs and settings; None prevents any reuse
    overwrite: bool
    manifest: Manifest | None = None  # of the existing output, if that is up to date
    provenance: Mapping[str, str | None] = field(default_factory=dict)  # further entries of the manifest

    def __fspath__(self) -> str:
        return self.path

    def __str__(self) -> str:
        return self.path

    @property
    def is_up_to_date(self) -> bool:
        """Whether the output exists, is intact, and has this fingerprint."""
        return self.manifest is not None

    def to_manifest(self) -> Manifest:
        """Return the entries that identify this job in the output's manifest."""
        return {"job": self.fingerprint, **self.provenance}


def plan_output(path: PathLike, kind: OutputKind, fingerprint: str | None, overwrite: bool) -> OutputPlan:
    """Return the plan of an output, after checking that it is either up to date or writable."""
    location = resolve_path(path)
    plan = OutputPlan(os.fspath(path), fingerprint, overwrite)
    manifest = read_manifest(location) if fingerprint and get_filesystem(location).exists(location) else None
    if manifest and (manifest["kind"], manifest.get("job")) == (kind, fingerprint):
        if integrity.is_intact(location, manifest):
            return replace(plan, manifest=manifest)
        if not overwrite:
            raise StoreError(
                f"{location} is damaged or was edited. To write it again, pass --overwrite (overwrite=True)."
            )
    _check_parents(location)
    check_replaceable(replace(plan, path=location), kind, overwrite)
    return plan


def relocate_output(path: PathLike, location: str) -> PathLike:
    """Return ``location`` with the plan of ``path``, if it has one, for another file of the same output."""
    return replace(path, path=location) if isinstance(path, OutputPlan) else location


def check_output(path: PathLike, kind: OutputKind, overwrite: bool, inputs: Iterable[PathLike] = ()) -> str:
    """Return the resolved ``path``, after checking that writing there destroys no input or user data."""
    location = resolve_path(path)
    check_paths_disjoint([location], inputs)
    _check_parents(location)
    check_replaceable(relocate_output(path, location), kind, overwrite)
    return location


def check_paths_disjoint(outputs: Iterable[PathLike], inputs: Iterable[PathLike]) -> None:
    """Check that no output is, contains, lies in or is a sidecar file of an input or another output."""
    # Each dictionary gives the description of the input or output, for the error message.
    by_file_id: dict[object, str] = {}
    by_parent: dict[str, str] = {}
    by_sidecar: dict[str, str] = {}

    def register_path(path: str, file_ids: list[object], description: str) -> None:
        by_file_id.update(dict.fromkeys(file_ids, description))
        by_parent.update(dict.fromkeys(iter_parents(path), description))
        by_sidecar.update(dict.fromkeys(list_sidecar_paths(path), description))

    for source in map(resolve_path, dict.fromkeys(os.fspath(path) for path in inputs)):
        for file in list_source_files(source):
            register_path(*identify_file(file), f"the input {source}")
    for output in map(resolve_path, outputs):
        path, file_ids = identify_file(output)
        conflicts = [
            *map(by_file_id.get, [*file_ids, *iter_parents(path)]),
            by_parent.get(path),
            get_suffix(path) and by_sidecar.get(path),
            # Replacing the output deletes these.
            *(by_file_id.get(path + suffix) for suffix in GDAL_SIDECAR_SUFFIXES),
        ]
        if conflict := next(filter(None, conflicts), None):
            raise StoreError(f"The output {output} overlaps {conflict}. Choose another path.")
        register_path(path, file_ids, f"the output {output}")


def check_replaceable(path: PathLike, kind: OutputKind, overwrite: bool) -> None:
    """Check that nothing is at the resolved ``path``, or only an output that may be replaced."""
    location = os.fspath(path)
    filesystem = get_filesystem(location)
    is_store = get_suffix(location) in STORE_SUFFIXES
    if kind == "table":  # a Parquet table is a file, or a directory of parts
        is_store = filesystem.isdir(location) and get_suffix(location) != ".csv"
    if not filesystem.exists(location) or (is_store and _is_empty_or_partial_copy(location)):
        check_suffix(location, kind)
        return
    manifest = read_manifest(location)
    kind_name = OUTPUT_FORMATS[kind].name
    if manifest is None and has_stale_manifest(location):
        raise _make_edited_error(location)
    if manifest is None or filesystem.isdir(location) != is_store:
        raise StoreError(
            f"{location} already exists and is not a milmd {'store' if is_store else kind_name}, "
            "so it is not overwritten. Choose another path."
        )
    if (existing_kind := manifest["kind"]) != kind:
        existing_name = getattr(OUTPUT_FORMATS.get(existing_kind), "name", existing_kind)
        raise StoreError(
            f"{location} holds a {existing_name}, which a {kind_name} never replaces. Choose another path."
        )
    check_suffix(location, kind)
    if isinstance(path, OutputPlan):
        overwrite |= path.overwrite or manifest.get("job") in {path.fingerprint, INCOMPLETE} - {None}
    if not overwrite:
        raise StoreError(f"{location} already exists. To replace it, pass --overwrite (overwrite=True).")
    if "arrays" in manifest:
        _check_store_unmodified(location, manifest)


def _check_store_unmodified(location: str, manifest: Manifest) -> None:
    sizes = list_file_sizes(location)
    if foreign_files := integrity.list_foreign_files(sizes, manifest):
        raise StoreError(
            f"{location} holds files that milmd did not write ({format_names(foreign_files)}), "
            "so it is not overwritten. Move them out, or choose another path."
        )
    if integrity.is_edited(location, sizes, manifest):
        raise _make_edited_error(location)


def _make_edited_error(location: str) -> StoreError:
    return StoreError(
        f"{location} was edited after milmd wrote it, so it is not overwritten. Choose another path."
    )


def _is_empty_or_partial_copy(location: str) -> bool:
    filesystem = get_filesystem(location)
    return bool(
        filesystem.exists(f"{get_staging_path(location)}/{COPY_MARKER}") or not filesystem.ls(location)
    )


def _check_parents(location: str) -> None:
    filesystem = get_filesystem(location)
    for parent in iter_parents(location):
        if not is_remote(location) and filesystem.isfile(parent):
            raise StoreError(f"{location} cannot be written, because {parent} is a file and not a directory.")
        if is_zarr(parent):
            raise StoreError(f"{location} lies inside the store {parent}. Choose another path.")
