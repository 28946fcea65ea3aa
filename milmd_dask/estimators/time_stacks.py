"""The mapping of a time stack, as stackstac and odc-stac give it, one date at a time."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import wraps
from typing import TYPE_CHECKING, Any, cast

from milmd_dask.io.cubes.arrays import is_data_array, is_instance_of
from milmd_dask.io.cubes.data_arrays import move_bands_last
from milmd_dask.io.geo.grid import find_named_spatial_dims
from milmd_dask.io.maps.attributes import to_netcdf_attrs
from milmd_dask.io.time_axis import concat_dates, find_time_dim, split_dates

if TYPE_CHECKING:
    import xarray as xr


def find_stack_dim(data: Any) -> Hashable | None:
    """Return the dimension along which ``data`` holds one cube per date; None unless it is such a stack.

    With three dimensions, a DataArray or a Dataset's only image is one cube, whose bands may be dates.
    """
    if is_instance_of(data, "xarray", "Dataset"):
        images = sorted((layer for layer in data.values() if layer.ndim > 2), key=lambda layer: -layer.ndim)
        if len(images) > 1 and images[0].ndim == 3:
            return find_time_dim(images[0])
        data = next(iter(images), None)
    if not is_data_array(data) or data.ndim != 4:
        return None
    data = move_bands_last(data)
    spatial_dims = find_named_spatial_dims(data.dims)
    return next(dim for dim in data.dims if dim not in spatial_dims) if spatial_dims else find_time_dim(data)


def split_cubes(data: Any) -> dict[str, Any]:
    """Return each date's cube by name. Anything but a time stack is returned under the name ""."""
    return {"": data} if (dim := find_stack_dim(data)) is None else split_dates(data, dim)


def map_each_date[Method: Callable[..., xr.Dataset]](map_cube: Method) -> Method:
    """Extend an estimator's ``map`` to a time stack. Each date is mapped as an acquisition of its own."""

    @wraps(map_cube)
    def map_stack(self: object, cube: Any, *args: Any, **kwargs: Any) -> xr.Dataset:
        if (dim := find_stack_dim(cube)) is None:
            return map_cube(self, cube, *args, **kwargs)
        maps = {name: map_cube(self, date, *args, **kwargs) for name, date in split_dates(cube, dim).items()}
        layers = concat_dates(maps, cube, dim)
        return layers.assign_attrs(to_netcdf_attrs(layers.attrs))

    return cast(Method, map_stack)
