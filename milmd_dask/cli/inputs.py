"""Classify a command's input files as cubes, labels, bags or tables."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import click

import milmd_dask as md
from milmd_dask.cli.options import BAG_OPTIONS, CUBE_OPTIONS, Options, select_options


class LabelledFiles(NamedTuple):
    """Cube paths, with either one label file for all cubes or one per cube."""

    cubes: list[str]
    labels: str | list[str]

    @property
    def paths(self) -> list[str]:
        return [*self.cubes, *([self.labels] if isinstance(self.labels, str) else self.labels)]

    def open_cubes(self, options: Options) -> list[Any]:
        return [md.open_cube(path, **select_options(options, *CUBE_OPTIONS)) for path in self.cubes]

    def make_bags(self, options: Options) -> md.Bags:
        settings = select_options(options, *BAG_OPTIONS, "positive")
        if settings.get("max_background_pixels") == "all":
            settings["max_background_pixels"] = None
        return md.make_bags(self.open_cubes(options), self.labels, **settings)


def parse_labelled_files(paths: Sequence[str], mask: str | None) -> LabelledFiles:
    """Parse ``CUBE... LABELS``, expanding directories and patterns, or ``CUBE LABELS CUBE LABELS ...``."""
    from milmd_dask.io.files.paths import resolve_path

    if len(paths) > 2 and _is_label_file(paths[1], paths[-1]):
        if len(paths) % 2:
            raise click.UsageError(
                f"{paths[1]} is a label file, but the last cube has none. Pass CUBE LABELS for each scene, "
                "or all cubes followed by one label file."
            )
        return LabelledFiles(list(paths[::2]), list(paths[1::2]))
    *cubes, labels = paths
    excluded = {resolve_path(path) for path in (labels, mask) if path}  # a shell glob may match these too
    cubes = [cube for cube in cubes if resolve_path(cube) not in excluded] or cubes
    return LabelledFiles(md.list_scenes(cubes, leave_out=[labels, mask]), labels)


def _is_label_file(path: str, last_path: str) -> bool:
    """Return whether ``path`` has labels. If it also has a cube, its suffix must match ``last_path``."""
    from milmd_dask.io.files.paths import get_suffix
    from milmd_dask.labels.vector import is_vector_source

    if is_vector_source(path):
        return True
    has_label_suffix = get_suffix(path) == get_suffix(last_path)
    return _count_bands(path, 2) == 1 and (has_label_suffix or _count_bands(path, 3) <= 1)


def _count_bands(path: str, ndim: int) -> int:
    """Return the band count of the image in ``path``, preferring one of ``ndim`` axes; 0 if there is none."""
    from milmd_dask.io.cubes.dispatch import read_raw_cube
    from milmd_dask.io.cubes.raw_cube import ReadOptions
    from milmd_dask.io.files.paths import resolve_path

    try:
        return int(read_raw_cube(ReadOptions(resolve_path(path), ndim=ndim)).stored.shape[2])
    except md.MilmdError, OSError:
        return 0


def is_bags_file(path: str) -> bool:
    """Return whether ``path`` is a bags store, a table, or a MATLAB file that holds no cube."""
    from milmd_dask.io.files.paths import get_suffix, resolve_path
    from milmd_dask.io.store.manifest import read_store_metadata

    if metadata := read_store_metadata(resolve_path(path)):
        return bool(metadata["kind"] == "bags")
    return _count_bands(path, 3) <= 1 if get_suffix(path) == ".mat" else is_table_job(path)


def is_table_job(source: str, output: str = "") -> bool:
    """Return whether ``source`` is a table or ``output`` has a table suffix."""
    from milmd_dask.io.files.paths import get_suffix, resolve_path
    from milmd_dask.io.tables.identify import PARQUET_SUFFIXES, is_table

    return get_suffix(output.rstrip("/")) in (".csv", *PARQUET_SUFFIXES) or is_table(resolve_path(source))


def explain_single_input(source: str, output_metavar: str) -> str:
    """Return the ``reject_options`` reason for scene options when ``source`` is the only input."""
    return "to a table" if is_table_job(source) else f"without LABELS before {output_metavar}"
