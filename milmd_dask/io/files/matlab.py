"""Load the named arrays of a MATLAB or NumPy file that fits in memory."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
import psutil

from milmd_dask.display import format_names
from milmd_dask.errors import InputError, import_optional
from milmd_dask.io.files.paths import get_filesystem, resolve_input_path
from milmd_dask.io.files.windows import translate_read_errors
from milmd_dask.types import Floats, PathLike, Values

VARIABLE_FILE_SUFFIXES = (".mat", ".npy", ".npz")


@dataclass(frozen=True)
class _Unsupported:
    """A MATLAB variable that has no array form."""

    type_name: str


@dataclass(frozen=True)
class NamedArrays:
    """Arrays by name. Struct fields are named like ``model.proj``; cell arrays are object vectors."""

    location: str
    arrays: dict[str, Values]
    unsupported: dict[str, str]  # the type of each other variable

    def find_name(self, aliases: Sequence[str]) -> str | None:
        """Return the full name of the first alias present, at top level or in a struct, ignoring case."""
        for alias in aliases:
            if alias in self.arrays:
                return alias
            names = (*self.arrays, *self.unsupported)
            matches = [name for name in names if f".{name}".lower().endswith(f".{alias}".lower())]
            if len(matches) > 1:
                raise InputError(
                    f"{self.location} holds {format_names(matches)}. Save one of them on its own."
                )
            if matches and matches[0] in self.unsupported:
                raise InputError(f"{self.location} cannot be used.{self._describe_unsupported(matches)}")
            if matches:
                return matches[0]
        return None

    def require_name(self, aliases: Sequence[str]) -> str:
        """Return the result of ``find_name``, or raise an error that lists the file's arrays."""
        if (name := self.find_name(aliases)) is None:
            contents = format_names([f"{key} {array.shape}" for key, array in self.arrays.items()])
            raise InputError(
                f"{self.location} has no variable {' or '.join(aliases)}."
                + (f" It holds {contents}." if self.arrays else "")
                + self._describe_unsupported(list(self.unsupported))
            )
        return name

    def _describe_unsupported(self, names: list[str]) -> str:
        """Return sentences on the type of the first of ``names`` and the remedy, or an empty string."""
        if not names:
            return ""
        return (
            f" Its variable {names[0]} is {self.unsupported[names[0]]}, which is not supported. Save the "
            "contents as numeric matrices or cell arrays (double, cellstr, table2array), or as CSV."
        )

    def find_main_name(self, aliases: Sequence[str], exclude: Sequence[str | None] = ()) -> str:
        """Return the name that matches ``aliases``, or else that of the only numeric array not excluded."""
        numeric = [
            name
            for name, array in self.arrays.items()
            if name not in exclude and array.dtype.kind in "iuf" and array.size > 1
        ]
        matrices = [name for name in numeric if self.arrays[name].squeeze().ndim > 1] or numeric
        return (
            matrices[0] if len(matrices) == 1 and not self.find_name(aliases) else self.require_name(aliases)
        )

    def get_matrix(self, name: str) -> Values:
        """Return a non-empty real matrix. A vector becomes one row."""
        array = np.atleast_2d(self.arrays[name])
        if array.ndim != 2 or array.dtype.kind not in "biuf" or not array.size:
            raise InputError(
                f"{name} in {self.location} must be a matrix of real numbers; "
                f"got {array.dtype} of shape {array.shape}."
            )
        return array

    def get_vector(self, name: str) -> Values:
        """Return a row, a column, or a cell array of scalars or strings, as a 1-D array."""
        array = self.arrays[name]
        if array.dtype == object and all(np.size(cell) == 1 for cell in array):
            array = np.array([np.asarray(cell).item() for cell in array])
        if array.dtype == object or array.squeeze().ndim > 1:
            raise InputError(
                f"{name} in {self.location} must be a row or column of numbers or strings; "
                f"got {array.dtype} of shape {array.shape}."
            )
        return array.ravel()


def read_named_arrays(path: PathLike) -> NamedArrays:
    """Load a .npy, .npz or MATLAB (v5 to v7.3) file in native byte order. Nothing is unpickled."""
    location = resolve_input_path(path)
    filesystem = get_filesystem(location)
    if (size := filesystem.size(location)) > psutil.virtual_memory().total // 2:
        raise InputError(f"{location} is {size / 2**30:.1f} GiB, too large to load. Save it as Zarr or CSV.")
    load = _load_numpy if location.lower().endswith((".npy", ".npz")) else _load_matlab
    with translate_read_errors(location), filesystem.open(location, "rb") as file:
        variables = load(file)
    arrays = {
        name: value.astype(value.dtype.newbyteorder("="), copy=False)
        for name, value in variables.items()
        if isinstance(value, np.ndarray)
    }
    unsupported = {
        name: value.type_name for name, value in variables.items() if isinstance(value, _Unsupported)
    }
    return NamedArrays(location, arrays, unsupported)


def read_v5_fields(file: IO[bytes], names: Sequence[str] | None = None) -> dict[str, Any]:
    """Load the variables of a v5 to v7 file, with scalar structs flattened to ``struct.field`` keys."""
    from scipy.io import loadmat

    return dict(_flatten_fields(loadmat(file, variable_names=names), _unpack_struct))


def _load_numpy(file: IO[bytes]) -> dict[str, Values | _Unsupported]:
    loaded = np.load(file, allow_pickle=False)
    return {"array": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)


def _load_matlab(file: IO[bytes]) -> dict[str, Values | _Unsupported]:
    from scipy.io import matlab

    if matlab.matfile_version(file)[0] < 2:
        return {name: _convert_v5(value) for name, value in read_v5_fields(file).items()}
    with import_optional("h5py", "hdf5").File(file, "r") as root:
        return dict(_flatten_fields(dict(root), _convert_v73))


def _flatten_fields(
    fields: dict[str, Any], convert: Callable[[Any], Any], prefix: str = ""
) -> Iterator[tuple[str, Any]]:
    for name, stored in fields.items():
        if name.startswith(("__", "#")):  # file metadata, such as __header__ and #refs#
            continue
        if isinstance(value := convert(stored), dict):
            yield from _flatten_fields(value, convert, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def _unpack_struct(value: Any) -> Any:
    if type(value) is np.ndarray and value.dtype.names and value.size == 1:
        return {name: value[name].item() for name in value.dtype.names}
    return value


def _convert_v5(value: Any) -> Any:
    """Return a variable as a dense array, or as ``_Unsupported``."""
    from scipy.io import matlab

    if hasattr(value, "toarray"):
        return value.toarray()
    if isinstance(value, matlab.MatlabObject):
        return _Unsupported(f"a MATLAB object of class {value.classname}")
    if isinstance(value, matlab.MatlabOpaque):
        return _Unsupported(f"a MATLAB object of class {value['_Class'].item()}")
    if type(value) is not np.ndarray or value.dtype.names:
        return _Unsupported("a struct array or function handle")
    if value.dtype == object:
        return np.fromiter(map(_convert_v5, value.ravel("F")), object)
    return np.strings.rstrip(value) if value.dtype.kind == "U" else value


def _convert_v73(node: Any) -> Any:
    """Return an array, a struct's fields or ``_Unsupported``. v7.3 reverses axes and has UTF-16 text."""
    class_name = np.bytes_(node.attrs.get("MATLAB_class", b"")).decode()
    if "MATLAB_object_decode" in node.attrs:
        return _Unsupported(f"a MATLAB object of class {class_name}")
    if "MATLAB_sparse" in node.attrs:
        return _Unsupported("a sparse matrix in a version 7.3 file")
    if not hasattr(node, "dtype"):
        return dict(node)
    if node.attrs.get("MATLAB_empty"):  # an empty array stores its shape as its data
        return np.empty((0, 0))
    array = np.asarray(node)
    if array.dtype == object:
        return np.fromiter((_convert_v73(node.file[reference]) for reference in array.ravel()), object)
    if class_name == "char":
        return np.array([row.astype("<u2").tobytes().decode("utf-16-le").rstrip() for row in array.T])
    return array.T


def read_matlab_knfst(path: PathLike) -> tuple[Floats, Floats]:
    """Read a model fitted by the MATLAB code at cvjena/knfst.

    Parameters
    ----------
    path : A ``.mat`` file, v5 to v7.3, with ``proj`` and ``target_points`` at top level or in a struct.

    Returns
    -------
    projection : float64 of shape (training sample, axis). It maps kernel values to the null space.
    target_points : float64 of shape (class, axis). The position of each known class in that space.

    Examples
    --------
    >>> import tempfile, scipy.io
    >>> model = {"proj": np.ones((40, 2)), "target_points": np.eye(3, 2)}
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     scipy.io.savemat(f"{directory}/model.mat", {"model": model})
    ...     projection, target_points = read_matlab_knfst(f"{directory}/model.mat")
    >>> projection.shape, target_points.shape
    ((40, 2), (3, 2))
    """
    variables = read_named_arrays(path)
    projection, targets = (
        np.ascontiguousarray(variables.get_matrix(variables.require_name([name])), np.float64)
        for name in ("proj", "target_points")
    )
    if projection.shape[1] != targets.shape[1]:
        raise InputError(
            f"In {variables.location}, proj {projection.shape} and target_points {targets.shape} "
            "must have the same number of columns. Save both from the same model."
        )
    if not (np.isfinite(projection).all() and np.isfinite(targets).all()):
        raise InputError(f"The model in {variables.location} holds NaN or infinity. Fit it again.")
    return projection, targets
