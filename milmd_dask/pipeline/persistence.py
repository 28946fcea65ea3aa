"""Loading of any milmd store, and fitting of a model directly into a store."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import milmd_dask
from milmd_dask.errors import StoreError
from milmd_dask.io.files.paths import get_filesystem, resolve_input_path
from milmd_dask.io.store.manifest import read_store_metadata
from milmd_dask.io.store.schema import MODEL_SCHEMAS
from milmd_dask.io.store.stores import read_store, stage_store
from milmd_dask.io.store.transaction import open_output
from milmd_dask.types import PathLike

if TYPE_CHECKING:
    import xarray as xr

    from milmd_dask import ACE, KNFST, MIACE, MILMD, RX, SMF, Bags, MixtureRegressor

type StoredObject = (
    ACE | SMF | MILMD | MIACE | MixtureRegressor | KNFST | RX | Bags | xr.DataArray | xr.Dataset
)

_MODEL_DESCRIPTIONS = {"KNFST": "a novelty model (milmd novelty fit)", "RX": "an RX model"}


def load(path: PathLike) -> StoredObject:
    """Load the model, ``Bags``, cube or map in a store. No code is loaded from it.

    Parameters
    ----------
    path : path or URL
        A Zarr store that this package wrote.

    Returns
    -------
    estimator, Bags, DataArray or Dataset
        A fitted model; lazy bags; a lazy cube of shape (y, x, band); a lazy map; or lazy objective values.

    Examples
    --------
    >>> import tempfile
    >>> import numpy as np
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     milmd_dask.ingest(np.ones((4, 5, 3)), f"{directory}/cube.zarr")
    ...     load(f"{directory}/cube.zarr").shape
    (4, 5, 3)
    """
    location = resolve_input_path(path)
    if (manifest := read_store_metadata(location)) is None:
        raise StoreError(f"{location} is not a milmd store. For other files, see open_cube and read_bags.")
    if manifest["kind"] == "bags":
        return milmd_dask.Bags.open(location)
    if manifest["kind"] == "cube":
        return milmd_dask.open_cube(location)
    if manifest["kind"] == "map":
        return milmd_dask.open_map(location)
    if manifest["kind"] == "values":
        return read_store(location, "values", lazy=["objective"])
    model: StoredObject = load_model(location)
    return model


def load_model(path: PathLike, *expected_classes: type) -> Any:
    """Load the model in a store, after checking that it is an instance of any ``expected_classes``."""
    dataset = read_store(path, "model", lazy=())
    name = dataset.attrs["estimator"]
    if name not in MODEL_SCHEMAS:
        raise StoreError(f"{path} holds a model of the unknown class {name!r}.")
    estimator = getattr(milmd_dask, name)
    if expected_classes and not issubclass(estimator, expected_classes):
        expected = _MODEL_DESCRIPTIONS.get(expected_classes[0].__name__, "a target detector (milmd fit)")
        raise StoreError(f"{path} holds a {name} model, but {expected} is needed here.")
    return estimator.from_dataset(dataset)


def fit_into_store(learner: Any, bags: Bags, path: PathLike, overwrite: bool = False) -> None:
    """Fit ``learner`` and save it. The output stays locked, and its staging area holds the checkpoint."""
    with open_output(path, "model", "fit", overwrite=overwrite) as output:  # checkpoints verify their inputs
        learner.fit(bags, checkpoint=output.directory)
        filesystem = get_filesystem(output.location)
        if filesystem.exists(output.directory):
            filesystem.rm(output.directory, recursive=True)
        stage_store(output, learner.to_dataset(), "model")
