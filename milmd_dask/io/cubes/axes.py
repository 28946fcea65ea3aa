"""Select the image among a file's arrays, and identify its row, column and band axes."""

import math
import re
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from milmd_dask.errors import InputError
from milmd_dask.io.cubes.raw_cube import ReadOptions
from milmd_dask.io.files.lazy import ArraySource
from milmd_dask.io.geo.grid import find_named_spatial_dims
from milmd_dask.numerics.spectral.band_axis import MAX_BANDS
from milmd_dask.types import Values

CUBE_AXES = ("y", "x", "band")
GEOLOCATION_NAMES = ("lat", "lon", "latitude", "longitude")  # 2-D arrays that are not images

_BAND_AXIS_PATTERN = r"(band|wavelength|wavenumber|wvl|wl|channel|feature)s?"


@dataclass(frozen=True)
class FileVariable:
    """One named array in a file."""

    name: str
    source: ArraySource
    dims: tuple[str, ...] = ()
    attrs: Mapping[str, Any] = field(default_factory=dict)
    chunks: tuple[int, ...] | None = None  # None for contiguous storage
    column_major: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return self.source.shape

    @property
    def base_name(self) -> str:
        """The lower-case name without its group path."""
        return self.name.rpartition("/")[2].lower()

    @property
    def group(self) -> str:
        """The path of the group that holds the array; empty for the root."""
        return self.name.rpartition("/")[0]

    @property
    def is_geolocation(self) -> bool:
        """Whether the array holds latitudes or longitudes, and so is not an image."""
        return (
            self.base_name in GEOLOCATION_NAMES or str(self.attrs.get("standard_name")) in GEOLOCATION_NAMES
        )

    @property
    def ndim(self) -> int:
        """The number of axes longer than one."""
        return sum(length > 1 for length in self.shape)

    def read(self) -> Values:
        """Load the whole array."""
        return self.source[tuple(slice(0, length) for length in self.shape)]


@dataclass(frozen=True)
class AxisRoles:
    """The roles ("y", "x", "band") of each axis of an array. An axis of length one may have none."""

    roles: tuple[tuple[str, ...], ...]  # a flattened pixel axis has two, the slower-varying first
    sizes: Mapping[str, int]
    is_assumed: bool = False  # nothing confirms that the bands are last

    @property
    def order(self) -> list[str]:
        """All roles, in storage order."""
        return [role for roles in self.roles for role in roles]

    def find_axis(self, role: str) -> int | None:
        """Return the index of the axis whose only role is ``role``."""
        return self.roles.index((role,)) if (role,) in self.roles else None


def select_variable(variables: Sequence[FileVariable], options: ReadOptions) -> FileVariable:
    """Return the array named by ``options.variable``, or else the only candidate image."""
    images = [v for v in variables if len(v.shape) > 1 and v.source.dtype.kind in "biufc"]
    if options.variable is not None:
        name = options.variable.strip("/")
        matches = [v for v in images if v.name == name] or [v for v in images if v.base_name == name.lower()]
        problem = f"has no single image named {name!r}"
    else:
        images = [v for v in images if not v.is_geolocation]
        matches = [v for v in images if v.ndim == options.ndim] or [v for v in images if v.ndim > 1] or images
        problem = "holds several arrays"
    if len(matches) == 1:
        return matches[0]
    if not images:
        raise InputError(f"{options.location} holds no numeric array with rows and columns.")
    choices = ", ".join(f"{v.name} {v.shape}" for v in matches or images)
    raise InputError(f"{options.location} {problem}. Set --variable (variable=) to one of: {choices}.")


def infer_axis_roles(
    image: FileVariable, others: Sequence[FileVariable], options: ReadOptions, band_count: int | None
) -> AxisRoles:
    """Return the roles from ``options.axes``, else from dimension names, else from array shapes."""
    axes = options.axes or _infer_from_names(image) or _infer_from_shapes(image, others, options, band_count)
    return replace(parse_axes(axes or CUBE_AXES, image.shape), is_assumed=not axes)


def find_band_axis(dims: Sequence[Hashable]) -> int | None:
    """Return the index of the axis with a band-like name, or of the third axis next to y and x."""
    axes = [axis for axis, dim in enumerate(dims) if re.fullmatch(_BAND_AXIS_PATTERN, str(dim).lower())]
    if not axes and len(dims) == 3 and (spatial_dims := find_named_spatial_dims(dims)):
        axes = [axis for axis, dim in enumerate(dims) if dim not in spatial_dims]
    return axes[0] if axes else None


def squeeze_axes(shape: tuple[int, ...], ndim: int) -> list[int]:
    """Return the axis indices left after dropping length-one axes, first to last, down to ``ndim``."""
    dropped = [axis for axis, length in enumerate(shape) if length == 1][: max(0, len(shape) - ndim)]
    return [axis for axis in range(len(shape)) if axis not in dropped]


def insert_band_axis(axis: int) -> list[str]:
    """Return the axis order in which the bands are at ``axis`` and rows precede columns."""
    return [*CUBE_AXES[:axis], "band", *CUBE_AXES[axis:2]]


def _infer_from_names(image: FileVariable) -> list[str] | None:
    if len(image.dims) != len(image.shape):
        return None
    dims = [image.dims[axis] for axis in squeeze_axes(image.shape, 3)]
    geozarr_dims = [dim for dim in np.ravel(image.attrs.get("spatial:dimensions", ())) if dim in dims]
    spatial_dims = find_named_spatial_dims(dims) or geozarr_dims
    if len(dims) <= 3 and len(spatial_dims) == 2:
        return [{spatial_dims[0]: "y", spatial_dims[1]: "x"}.get(dim, "band") for dim in dims]
    return insert_band_axis(axis) if len(dims) == 3 and (axis := find_band_axis(dims)) is not None else None


def _infer_from_shapes(
    image: FileVariable, others: Sequence[FileVariable], options: ReadOptions, band_count: int | None
) -> list[str] | None:
    shape = tuple(image.shape[axis] for axis in squeeze_axes(image.shape, 3))
    if len(shape) == 2:
        return (_infer_pixel_matrix(shape, others) if options.ndim == 3 else None) or ["y", "x"]
    if len(shape) > 3:
        raise InputError(f"{image.name} in {options.location} has the shape {shape}, but a cube has 3 axes.")
    by_wavelengths = [axis for axis in range(3) if shape[axis] == band_count]
    by_labels = [
        axis for axis in range(3) if any(v.shape == shape[:axis] + shape[axis + 1 :] for v in others)
    ]
    may_be_bands_first = shape[0] != shape[1] == shape[2] or shape[0] <= MAX_BANDS < shape[2]
    candidates = by_wavelengths or by_labels or [0, 2] * may_be_bands_first
    if not candidates:
        return None
    if len(candidates) == 1 or len(set(shape)) == 1:
        return insert_band_axis(candidates[-1])
    choices = " or ".join(f"{','.join(insert_band_axis(axis))} ({shape[axis]} bands)" for axis in candidates)
    raise InputError(
        f"{image.name} in {options.location} has the ambiguous shape {shape}. "
        f"Set --axes (axes=) to {choices}."
    )


def _infer_pixel_matrix(shape: tuple[int, ...], others: Sequence[FileVariable]) -> list[str] | None:
    """Detect the layout of unmixing benchmarks: spectra in column-major order, with ``nRow`` and ``nCol``."""
    sizes = {
        v.base_name: int(v.read().item()) for v in others if v.base_name in ("nrow", "ncol") and not v.ndim
    }
    pixel_count = math.prod(sizes.values())
    if len(sizes) < 2 or pixel_count not in shape or 1 in sizes.values():
        return None
    pixel_axes = ["x", f"y={sizes['nrow']}"]
    return ["band", *pixel_axes] if shape[1] == pixel_count else [*pixel_axes, "band"]


def parse_axes(axes: str | Sequence[str], shape: tuple[int, ...]) -> AxisRoles:
    """Parse ``band,y,x``, or ``band,x,y=100`` for a matrix whose pixels are in columns of 100 rows."""
    text = axes if isinstance(axes, str) else ",".join(axes)
    error = InputError(
        f"The axes {text!r} do not fit the shape {shape}. List y, x and band in storage order, such as "
        "band,y,x. For a bands-by-pixels matrix, put the slower of y and x first and set a length: "
        "band,x,y=100."
    )
    terms = [
        re.fullmatch(r"\s*(y|x|band)\s*(?:=\s*([1-9]\d*)\s*)?", term) for term in text.lower().split(",")
    ]
    names = [term[1] for term in terms if term]
    if len(names) < len(terms) or sorted(names) not in (["x", "y"], ["band", "x", "y"]):
        raise error
    sizes = {term[1]: int(term[2]) for term in terms if term and term[2]}
    groups: list[tuple[str, ...]] = [(name,) for name in names]
    if len(shape) == 2 and len(names) == 3 and names[1] != "band":
        groups = [groups[0], tuple(names[1:])] if names[0] == "band" else [tuple(names[:2]), groups[2]]
    indices = squeeze_axes(shape, len(groups))
    if len(indices) != len(groups):
        raise error
    roles = dict(zip(indices, groups, strict=True))
    for axis, group in roles.items():
        unknown = [name for name in group if name not in sizes]
        sizes |= dict.fromkeys(unknown, shape[axis] // math.prod(sizes.get(name, 1) for name in group))
        if len(unknown) > 1 or math.prod(sizes[name] for name in group) != shape[axis]:
            raise error
    return AxisRoles(tuple(roles.get(axis, ()) for axis in range(len(shape))), {"band": 1} | sizes)
