"""Bags from files that have one row per instance, or one matrix per bag."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from milmd_dask.data.bags import Bags
from milmd_dask.display import format_names
from milmd_dask.errors import InputError
from milmd_dask.io.files.matlab import NamedArrays, read_named_arrays
from milmd_dask.io.files.paths import resolve_input_path
from milmd_dask.io.store.manifest import read_store_metadata
from milmd_dask.io.tables.columns import Column, ColumnOptions
from milmd_dask.io.tables.read import has_header, read_table, read_variable_samples
from milmd_dask.io.tables.samples import Classes, cast_integral_floats
from milmd_dask.types import PathLike, Values


def read_bags(
    path: PathLike,
    *,
    label: Column | None = None,
    bag: Column | None = None,
    positive: Classes | None = None,
    ignore: Sequence[Column] = (),
    header: bool | None = None,
    comments: bool | None = None,
) -> Bags:
    """Read bags from a table as in ``read_samples``, from MATLAB cell arrays, or from a bags store.

    Parameters
    ----------
    path : path or URL
        A MATLAB file may hold ``dataBags`` and ``labels``, or ``pDataBags`` and ``nDataBags``.
    label, bag : name, or index from 0 (negative from the end), optional
        By default a column with a conventional name. Without a header, the first and the second column.
    positive : label or labels, optional
        The labels of the positive bags, in any letter case; "1" also matches the number 1.
    ignore : names or indices
        Columns to exclude from the features.
    header, comments : bool, optional
        As for ``read_samples``.

    Returns
    -------
    Bags
        With ``X`` of shape (instance, feature), lazy for a large table.

    Examples
    --------
    >>> path = getfixture("tmp_path") / "pixels.csv"
    >>> _ = path.write_text("class,bag,a,b\\nroof,1,0.2,0.3\\nroof,1,0.1,0.1\\ngrass,2,0.1,0.2")
    >>> read_bags(path, positive="roof").sizes
    array([2, 1])
    """
    location = resolve_input_path(path)
    ignore = [ignore] if isinstance(ignore, str | int) else ignore
    columns = ColumnOptions(label, bag, ignore, header=header, comments=comments)
    if read_store_metadata(location) is not None:
        if ignore or any(value is not None for value in (label, bag, positive)):
            raise InputError(f"{location} is a store of labelled bags. Omit label, bag, positive and ignore.")
        return Bags.open(location)
    if location.lower().endswith((".mat", ".npz")):
        variables = read_named_arrays(location)
        if cells := _read_cells(variables, label, bag):
            name = variables.find_name(("wavelength", "wavelengths"))
            wavelengths = variables.get_vector(name) if name else None
            return Bags.from_list(*cells, positive=positive, wavelengths=wavelengths)
        samples = read_variable_samples(variables, columns)
    else:
        if not has_header(location, header):  # the layout of the classic multiple-instance data sets
            columns = replace(columns, label=0 if label is None else label, bag=1 if bag is None else bag)
        samples = read_table(location, columns)
    if samples.labels is None or samples.bags is None:
        role = "label" if samples.labels is None else "bag"
        others = [*samples.metadata_names, *samples.feature_names]
        hint = f" The other columns are {format_names(others)}." if others else ""
        raise InputError(f"{location} has no {role} column with a conventional name. Set {role}=.{hint}")
    return Bags(samples.X, samples.labels, samples.bags, positive=positive)


def _read_cells(
    variables: NamedArrays, label: Column | None, bag: Column | None
) -> tuple[list[Values], Values] | None:
    """Return the matrix and the label of each bag, or None if the file has a bag id per row instead."""
    name = variables.find_name(["dataBags" if bag is None else str(bag)])
    cells: Any = variables.arrays[name] if name and variables.arrays[name].dtype == object else []
    if name and any(np.ndim(cell) > 1 and np.size(cell) > 1 for cell in cells):  # GatorSense's layout
        label_name = str(label or "labels")
        sibling = name[: name.rfind(".") + 1] + label_name  # in the same struct
        label_name = sibling if sibling in variables.arrays else variables.require_name([label_name])
        labels = cast_integral_floats(variables.get_vector(label_name))
        return _get_matrices(variables, name), labels
    if bag is None and variables.find_name(["pDataBags", "nDataBags"]):  # the layout of the MATLAB search
        positives = _get_matrices(variables, variables.require_name(["pDataBags"]))
        negatives = _get_matrices(variables, variables.require_name(["nDataBags"]))
        return positives + negatives, np.repeat([1, 0], [len(positives), len(negatives)])
    return None


def _get_matrices(variables: NamedArrays, name: str) -> list[Values]:
    cells = variables.arrays[name]
    matrices = list(cells) if cells.dtype == object else [cells]  # a single bag may be a plain matrix
    for number, cell in enumerate(matrices, 1):
        if np.ndim(cell) != 2 or cell.dtype.kind not in "biuf" or not cell.size:
            raise InputError(
                f"{name}{{{number}}} in {variables.location} is empty, or is not a numeric matrix "
                "of shape (instance, band)."
            )
    return matrices
