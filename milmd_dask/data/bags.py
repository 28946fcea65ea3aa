"""Instances grouped into labelled bags, and the validation of bag labels."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, Self, overload

import dask.array as da
import numpy as np

from milmd_dask.data.bag_concatenation import concat_fields
from milmd_dask.data.inputs import Pixels, as_pixels, factorize_values, to_numpy
from milmd_dask.data.materials import encode_materials
from milmd_dask.data.rows import (
    iter_bag_rows,
    make_lazy_codes,
    mask_bands,
    match_common_bands,
    select_bag_rows,
    stack_rows,
    take_bands,
)
from milmd_dask.display import format_html_table
from milmd_dask.errors import DataWarning, InputError
from milmd_dask.io.class_names import match_classes
from milmd_dask.io.files.lazy import choose_pixel_chunks
from milmd_dask.io.geo.grid import SceneInfo, build_position_table
from milmd_dask.io.store.schema import BAG_ARRAYS
from milmd_dask.numerics.spectral.wavelengths import to_nanometres
from milmd_dask.parallel.blocks import Array
from milmd_dask.types import ArrayLike, Bools, Floats, Ints, PathLike, Values

if TYPE_CHECKING:
    import numpy.typing as npt
    import pandas as pd

UNLABELLED = -1  # as in scikit-learn's semi-supervised estimators


@dataclass(init=False, repr=False, eq=False)
class Bags:
    """Instances grouped into bags. A positive bag holds at least one target; a negative bag holds none.

    Parameters
    ----------
    X : (instance, band), NumPy, Dask, Zarr, xarray or pandas
        One row per instance, in any order.
    y : (instance,) or None
        The label of each instance's bag: 1/0, 1/-1, booleans, or any values if ``positive`` is set.
        With None, the bags can be scored but not fitted.
    ids : (instance,)
        The bag of each instance, as numbers or names. Bags are ordered by sorted id.
    positive : optional
        The labels of the positive bags, each a material. Letter case and Unicode form are ignored.
    wavelengths : (band,), optional
        By default those of ``X``, if it has any.

    Attributes
    ----------
    X : (instance, band)
    codes : (instance,)
        The bag index of each row. If ``X`` is lazy, it is lazy with the same row chunks.
    labels, names, sizes : (bag,)
        1 or 0 (-1 if ``y`` is None), the id, and the number of instances.
    materials : (bag,)
        The class of each positive bag, as a number or a name, and 0 or "" for a negative bag. They are
        booleans if the labels are only a mask.
    is_unmarked : (bag,)
        True for a negative bag of pixels that no label covers, which may therefore contain targets.
    wavelengths, columns : (band,) or None
        The wavelengths in nanometres, and the feature names.
    good_bands : (band,) or None
        False for a band that is NaN in every row. None if that is unknown without reading ``X``.
    positions : (instance, 3) or None
        The index into ``scenes``, row and column of each pixel; lazy like ``codes``.
    scenes : tuple of SceneInfo
    scene_sample : (pixel, band) or None
        A bounded sample of the whole scenes, labelled or not, to which a model aligns other scenes.

    Examples
    --------
    >>> bags = Bags(np.eye(3), y=[1, 1, 0], ids=["field", "field", "road"])
    >>> len(bags), bags.labels, bags.sizes
    (2, array([1, 0]), array([2, 1]))
    """

    X: Array
    codes: Array
    labels: Ints
    names: Values
    sizes: Ints
    wavelengths: Floats | None
    columns: Values | None
    good_bands: Bools | None
    positions: Array | None
    scenes: tuple[SceneInfo, ...]
    scene_sample: Values | None
    materials: Values
    is_unmarked: Bools

    def __init__(
        self,
        X: ArrayLike,
        y: ArrayLike | None,
        ids: ArrayLike,
        *,
        positive: npt.ArrayLike | None = None,
        wavelengths: npt.ArrayLike | None = None,
    ) -> None:
        pixels = as_pixels(X)
        rows = pixels.data
        ids = to_numpy(ids)
        is_labelled = y is not None
        y = to_numpy(y) if is_labelled else np.zeros(ids.shape, bool)
        if rows.ndim != 2 or y.shape != rows.shape[:1] or ids.shape != y.shape:
            raise InputError(
                "X must be (instance, band), with one label and one bag id per instance; "
                f"got the shapes X {rows.shape}, y {y.shape} and ids {ids.shape}."
            )
        self.names, codes = factorize_values(ids, "bag id")
        classes, class_indices = factorize_values(y, "label")
        is_positive = _find_positive_classes(classes.tolist(), positive)[class_indices] if is_labelled else y
        self.labels = np.zeros(len(self.names), np.int64)
        self.labels[codes[is_positive]] = 1
        if len(conflicts := codes[self.labels[codes] != is_positive]):
            raise InputError(
                f"Bag {self.names.tolist()[conflicts[0]]!r} has two labels. "
                "Give all instances of a bag the same value in y."
            )
        if not is_labelled:
            self.labels[:] = UNLABELLED
        bag_classes = np.full(len(self.names), -1)
        bag_classes[codes[is_positive]] = class_indices[is_positive]
        self.materials = encode_materials(classes.tolist(), bag_classes)
        self.is_unmarked = np.zeros(len(self.names), bool)
        self.X = mask_bands(rows, ~pixels.good_bands)
        self.codes = codes if isinstance(rows, np.ndarray) else make_lazy_codes(codes, rows.chunks[0])
        self.sizes = np.bincount(codes, minlength=len(self.names))
        self.wavelengths = pixels.wavelengths if wavelengths is None else to_nanometres(wavelengths)
        self.columns = pixels.columns
        self.good_bands = None
        self.positions = None
        self.scenes = ()
        self.scene_sample = None
        if self.wavelengths is not None and self.wavelengths.shape != (pixels.n_bands,):
            raise InputError(
                f"wavelengths must have one value per band; got {self.wavelengths.size} wavelengths "
                f"for {pixels.n_bands} bands."
            )

    @classmethod
    def from_list(
        cls,
        arrays: Sequence[ArrayLike],
        labels: ArrayLike | None = None,
        *,
        positive: npt.ArrayLike | None = None,
        wavelengths: npt.ArrayLike | None = None,
    ) -> Self:
        """Create bags from one array and one label per bag. Bands are matched by wavelength, else by name.

        Parameters
        ----------
        arrays : a list of (..., band)
        labels : (bag,), optional
        positive, wavelengths : optional
            As for ``Bags``.

        Returns
        -------
        Bags
            Named 0, 1, ... in the order of ``arrays``.
        """
        parts = [as_pixels(array, "A bag") for array in arrays]
        y = np.zeros(len(parts)) if labels is None else to_numpy(labels).ravel()
        if not parts or len(parts) != len(y):
            raise InputError(
                f"arrays and labels must have the same nonzero length; got {len(parts)} arrays "
                f"and {len(y)} labels."
            )
        sizes = [part.data.size // part.n_bands for part in parts]
        if 0 in sizes:
            raise InputError(f"Bag {sizes.index(0)} is empty. Remove it from arrays and labels.")
        reference, band_indices = match_common_bands(parts, [f"Bag {index}" for index in range(len(parts))])
        pairs = list(zip(parts, band_indices, strict=True))
        X = stack_rows([take_bands(part.data.reshape(-1, part.n_bands), bands) for part, bands in pairs])
        if isinstance(X, da.Array):
            X = X.rechunk(choose_pixel_chunks(X.shape, X.dtype), method="tasks")
        X = mask_bands(X, ~np.all([part.good_bands[bands] for part, bands in pairs], axis=0))
        ids = np.repeat(np.arange(len(parts)), sizes)
        wavelengths = reference.wavelengths if wavelengths is None else wavelengths
        bags = cls(X, None if labels is None else y[ids], ids, positive=positive, wavelengths=wavelengths)
        bags.columns = reference.columns
        return bags

    @staticmethod
    def concat(parts: Iterable[Bags]) -> Bags:
        """Concatenate sets of bags, such as two rounds of labelling. A set may have only one label.

        Bands are matched by wavelength, else by name. A band that is bad in any set is NaN in all.

        Parameters
        ----------
        parts : a list of Bags

        Returns
        -------
        Bags
            In the order of ``parts``, and lazy if any set is. If names collide, all are prefixed with
            their set's number. Positions are kept if every set has them.
        """
        sets = [parts] if isinstance(parts, Bags) else list(parts)
        if not sets or not all(isinstance(part, Bags) for part in sets):
            raise InputError("parts must be a list of one or more Bags. Open a store with load first.")
        sets = [part for part in sets if len(part)] or sets[:1]
        return sets[0] if len(sets) == 1 else Bags.from_codes(**concat_fields(sets))

    @classmethod
    def from_codes(cls, *args: object, **kwargs: object) -> Self:
        """Create bags from their attributes without validation, so that no per-instance array is loaded.

        Parameters
        ----------
        *args, **kwargs
            The attributes, by position or by name. The others are None, or follow from ``labels``.

        Returns
        -------
        Bags
        """
        bags = cls.__new__(cls)
        names = [field.name for field in fields(Bags)]
        defaults = dict.fromkeys(names) | {"scenes": ()}
        vars(bags).update(defaults | dict(zip(names, args, strict=False)) | kwargs)
        if bags.materials is None:
            bags.materials = bags.labels == 1
        if bags.is_unmarked is None:
            bags.is_unmarked = (bags.labels == 0) & (bags.positions is not None)
        return bags

    def _get_fields(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(Bags)}

    @property
    def pixels(self) -> Pixels:
        """The instances of all bags."""
        return Pixels(self.X, self.wavelengths, self.columns)

    @property
    def shape(self) -> tuple[int]:
        """The number of bags, as a 1-tuple, so that scikit-learn splits by bag."""
        return (len(self),)

    def __len__(self) -> int:
        return len(self.labels)

    def __iter__(self) -> Iterator[Array]:
        return iter_bag_rows(self.X, self.codes, self.sizes)

    @overload
    def __getitem__(self, key: int | np.integer[Any]) -> Array: ...
    @overload
    def __getitem__(self, key: slice | Sequence[int] | Ints | Bools) -> Bags: ...
    def __getitem__(self, key: Any) -> Array | Bags:
        """Return one bag's instances for an integer, and otherwise the selected bags in that order."""
        indices = np.arange(len(self))[key]
        if indices.ndim == 0:
            return self[[indices]].X
        if len(np.unique(indices)) < len(indices):
            raise InputError("The bag indices contain duplicates. Select each bag only once.")
        code_map = np.full(len(self), -1, np.int32)
        code_map[indices] = np.arange(len(indices))
        rows = select_bag_rows(
            code_map, self.codes, self.X, *([] if self.positions is None else [self.positions])
        )
        changes: dict[str, Any] = dict(zip(("codes", "X", "positions"), rows, strict=False))
        changes |= {name: getattr(self, name)[indices] for name in BAG_ARRAYS}
        return Bags.from_codes(**self._get_fields() | changes)

    def locate(self, instances: npt.ArrayLike) -> pd.DataFrame:
        """Return the scene and position of rows of ``X``.

        Parameters
        ----------
        instances : (n,)
            Row indices into ``X``.

        Returns
        -------
        DataFrame of (n, 5)
            Indexed by instance: ``scene`` (its name), ``row``, ``column``, and the pixel centre's ``x`` and
            ``y`` in that scene's CRS. The last two are NaN for a scene that is not on a map grid.
        """
        if self.positions is None:
            raise InputError("locate requires bags.positions, which is None. Create the bags with make_bags.")
        indices = np.atleast_1d(np.asarray(instances))
        indices = np.flatnonzero(indices) if indices.dtype == bool else indices.astype(np.int64)
        return build_position_table(to_numpy(self.positions[indices]), self.scenes).set_axis(indices)

    def save(self, path: PathLike, *, overwrite: bool = False, inputs: Sequence[PathLike] = ()) -> None:
        """Write a Zarr store that ``load`` opens lazily. An interrupted write resumes.

        Parameters
        ----------
        path : path or URL
        overwrite : bool
            Whether to replace an existing bags store.
        inputs : paths
            Files that ``path`` must not equal, contain or be inside.
        """
        from milmd_dask.data.bag_store import write_bags

        write_bags(self._get_fields(), path, overwrite, inputs)

    @staticmethod
    def open(path: PathLike) -> Bags:
        """Open a bags store.

        Parameters
        ----------
        path : path or URL

        Returns
        -------
        Bags
            With lazy instances.
        """
        from milmd_dask.data.bag_store import read_bag_fields

        return Bags.from_codes(**read_bag_fields(path))

    def summary(self) -> dict[str, Any]:
        """Return the numbers of bags, pixels and bands.

        Returns
        -------
        dict
            ``positive_bags``, ``positive_pixels``, ``negative_bags``, ``negative_pixels`` and ``bands``;
            and, if there are any, ``unlabelled_bags`` and the bag count of each of the ``materials``.
        """
        positive = self.labels == 1
        negative = self.labels == 0
        unlabelled_count = int((self.labels == UNLABELLED).sum())
        materials, bag_counts = np.unique(self.materials[positive], return_counts=True)
        material_counts = dict(zip(map(str, materials), bag_counts.tolist(), strict=True))
        return {
            "positive_bags": int(positive.sum()),
            "positive_pixels": int(self.sizes[positive].sum()),
            "negative_bags": int(negative.sum()),
            "negative_pixels": int(self.sizes[negative].sum()),
            "bands": int(self.X.shape[1]),
            **({"unlabelled_bags": unlabelled_count} if unlabelled_count else {}),
            **({} if materials.dtype == bool else {"materials": material_counts}),
        }

    def __repr__(self) -> str:
        return f"Bags({', '.join(f'{name}={count}' for name, count in self.summary().items())})"

    def _repr_html_(self) -> str:
        return format_html_table("Bags", self.summary())


def require_bags(bags: object) -> None:
    """Raise ``InputError`` unless ``bags`` is a ``Bags`` with positive and negative bags."""
    if not isinstance(bags, Bags):
        raise InputError(f"Expected Bags, not {type(bags).__name__}. Create them with Bags(X, y, ids).")
    require_both_labels(bags.labels, bags.sizes)


def require_both_labels(labels: Ints, valid_sizes: Ints) -> None:
    """Raise ``InputError`` unless a positive and a negative bag each have a valid pixel."""
    if unlabelled_count := int((labels == UNLABELLED).sum()):
        raise InputError(f"{unlabelled_count} bags have no label. Pass their labels as y in Bags(X, y, ids).")
    for label, name in ((1, "positive"), (0, "negative")):
        if not (labels == label).any():
            raise InputError(f"There is no {name} bag. Provide both positive and negative bags.")
        if not valid_sizes[labels == label].any():
            raise InputError(f"No {name} bag has a valid pixel: each has NaN or infinity in a band in use.")


def warn_excluded_pixels(count: int) -> None:
    """Warn that ``count`` no-data pixels were excluded, unless it is 0."""
    if count:
        message = f"Left out {count:,} pixels that contain NaN, infinity or the fill value."
        warnings.warn(message, DataWarning, stacklevel=3)


def _find_positive_classes(values: list[Any], positive: Any) -> Bools:
    """Return a mask of the positive ones among the distinct labels ``values``."""
    if positive is not None:
        return match_classes(values, positive, "positive")
    if not (set(values) <= {0, 1} or set(values) <= {-1, 1}):
        raise InputError(
            f"The labels are {values[:10]}. Use 1/0, 1/-1 or booleans, or name the positive one "
            "with positive."
        )
    return np.array([value == 1 for value in values], bool)
