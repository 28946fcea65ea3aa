"""The scene alignment stage that the target detectors and KNFST share."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from sklearn.utils.validation import check_is_fitted

from milmd_dask.data.inputs import Pixels, as_cube
from milmd_dask.data.scene_sample import sample_scenes
from milmd_dask.errors import InputError
from milmd_dask.estimators.base import Model
from milmd_dask.numerics.radiometry import MAX_SCENES, ReferenceSample, SceneAlignment, pool_samples
from milmd_dask.numerics.rows import select_finite_rows
from milmd_dask.numerics.sampling import select_evenly_spaced
from milmd_dask.parallel.process_state import limit_blas_threads
from milmd_dask.types import CubeLike, Ints, Values

type AlignOption = Literal["auto"] | bool | SceneAlignment


class AlignableModel(Model):
    """A model that keeps a pixel sample of its training scenes, and can align other scenes to it."""

    scene_sample_: Values | None = None  # (pixel, band in use); None if the model has no training scene

    def estimate_alignment(
        self, cubes: CubeLike | Sequence[CubeLike], *, force: bool = False
    ) -> SceneAlignment:
        """Estimate one radiometric transform from ``cubes`` to the training scenes, for ``map(align=)``.

        Parameters
        ----------
        cubes : path or (y, x, band); or a list of them
            The tiles of one acquisition. Only a bounded sample is read.
        force : bool
            Apply the transform even if the radiometry seems equal, or the content too different.

        Returns
        -------
        SceneAlignment
        """
        reference = self._build_reference()
        sources = list(cubes) if isinstance(cubes, list | tuple) else [cubes]
        if not sources:
            raise InputError("cubes must contain at least one scene; got 0 cubes.")
        scenes = [as_cube(sources[index]) for index in select_evenly_spaced(len(sources), MAX_SCENES)]
        sample = self._sample_scenes(*zip(*map(self._align_bands, scenes), strict=True))
        with limit_blas_threads():
            return reference.estimate_alignment(sample, force)

    def _build_reference(self) -> ReferenceSample:
        check_is_fitted(self)
        if self.scene_sample_ is None:
            raise InputError(
                f"This {type(self).__name__} has no sample of a training scene to align to. Use "
                "align='auto', or fit MILMD or MIACE on bags, or KNFST on the result of class_samples."
            )
        with limit_blas_threads():
            return ReferenceSample(self.scene_sample_)

    def _sample_scenes(self, scenes: Sequence[Pixels], bands: Sequence[Ints]) -> Values:
        """Return the sampled pixels that have data in all of the model's ``bands``."""
        return select_finite_rows(sample_scenes(scenes, bands))

    def _resolve_alignment(self, pixels: Pixels, bands: Ints, align: AlignOption) -> SceneAlignment | None:
        """Return the alignment that ``align`` requests for ``pixels``, or None if none is attempted."""
        if isinstance(align, SceneAlignment):
            if len(align.gain) != len(bands):
                raise InputError(
                    f"align has {len(align.gain)} bands, but the model uses {len(bands)}. "
                    "Pass the result of this model's estimate_alignment."
                )
            return align
        is_auto = isinstance(align, str) and align == "auto"
        if not (is_auto or isinstance(align, bool | np.bool_)):
            raise InputError(f"align must be 'auto', True, False or a SceneAlignment; got {align!r:.40}.")
        # The rows of a table are scored independently of each other.
        is_image = pixels.data.ndim == 3 and pixels.data.size > 0
        if not align or (is_auto and (self.scene_sample_ is None or not is_image)):
            return None
        if not is_image:
            raise InputError(f"align=True requires a cube of (y, x, band); got shape {pixels.data.shape}.")
        reference = self._build_reference()
        sample = self._sample_scenes([pixels], [bands])
        with limit_blas_threads():
            return reference.estimate_alignment(sample, force=not is_auto)

    def _set_scene_sample(self, rows: Values | None) -> None:
        """Keep the valid ones of ``rows`` (pixel, band in use) as the reference of later alignments."""
        sample = None if rows is None else pool_samples([select_finite_rows(rows)])
        self.scene_sample_ = sample if sample is not None and len(sample) else None
