"""Kernels, evaluated against fixed training samples in tiles of shape (sample, training sample).

A kernel first fills a tile with a cheap similarity measure. Both the kernel values and the distance to the
nearest training sample are derived from that tile.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from milmd_dask.errors import InputError
from milmd_dask.numerics.jit import compile_finite_kernel, compile_ordered_kernel
from milmd_dask.numerics.rows import normalise_rows
from milmd_dask.types import Floats

_LOG2_E = math.log2(math.e)
_LN2_HIGH = 0.693359375  # has so few significant bits that its product with an exponent is exact
_LN2_LOW = -2.1219444005469058e-4
# Adding this constant leaves the nearest integer, plus the exponent bias, in the low bits.
_ROUNDING_SHIFT = 1.5 * 2**52 + 1023
_FLOAT32_ROUNDING_SHIFT = 1.5 * 2**23 + 127
_EXP_SERIES = tuple(1 / math.factorial(power) for power in range(13))
_FLOAT32_EXP_SERIES = tuple(map(np.float32, _EXP_SERIES))
_ARCSINE_SERIES = tuple(math.comb(2 * k, k) / (4**k * (2 * k + 1)) for k in range(17))


@dataclass(frozen=True)
class Kernel(ABC):
    """A kernel and its parameters. Each subclass reads only those that it needs."""

    gamma: float = 1.0
    degree: int = 3
    coef0: float = 1.0
    function: Callable[..., Any] | None = None

    def prepare_columns(self, samples: Floats) -> Floats:
        """Return the training samples, one per column, in the form that ``fill_tile`` takes."""
        return samples.T

    @abstractmethod
    def fill_tile(self, rows: Floats, columns: Floats, tile: Floats) -> None:
        """Write the similarity of each of ``rows`` to each of ``columns`` into ``tile``."""

    def finalize_tile(self, tile: Floats) -> None:  # noqa: B027
        """Convert a filled tile to kernel values, in place."""

    def compute_column_offsets(self, samples: Floats) -> Floats | None:
        """Return what to subtract from a filled tile's columns, so that the nearest sample's is highest."""
        return None

    @abstractmethod
    def to_distances(self, rows: Floats, similarities: Floats) -> Floats:
        """Convert similarities, less their column offsets, to distances."""

    def estimate_gamma(self, samples: Floats, width: float) -> float:
        """Return a gamma that is adapted to the scale of ``samples``."""
        return 1.0


class ExponentialKernel(Kernel):
    """``exp(-gamma * distance)``. A filled tile holds the exponents."""

    def finalize_tile(self, tile: Floats) -> None:
        exponentiate = exponentiate_float64 if tile.dtype == np.float64 else exponentiate_float32
        exponentiate(tile.reshape(-1))

    def to_distances(self, rows: Floats, similarities: Floats) -> Floats:
        return -similarities

    def estimate_gamma(self, samples: Floats, width: float) -> float:
        exponents = np.empty((len(samples), 1))
        self.fill_tile(samples, self.prepare_columns(samples.mean(axis=0, keepdims=True)), exponents)
        mean_distance = -exponents.mean() / self.gamma
        return float(width / mean_distance) if mean_distance > 0 else 1.0


class RbfKernel(ExponentialKernel):
    """Uses the squared Euclidean distance. The norms and gamma are part of a single matrix product."""

    def prepare_columns(self, samples: Floats) -> Floats:
        squared_norms = np.einsum("ij,ij->i", samples, samples)
        return self.gamma * np.column_stack([2 * samples, -np.ones(len(samples)), -squared_norms]).T

    def fill_tile(self, rows: Floats, columns: Floats, tile: Floats) -> None:
        augmented = np.ones((len(rows), len(columns)), tile.dtype)
        augmented[:, :-2] = rows
        augmented[:, -2] = np.einsum("ij,ij->i", rows, rows)
        np.matmul(augmented, columns, out=tile)


class ExponentialIntersectionKernel(ExponentialKernel):
    """Uses the distance that histogram intersection induces, which is the Manhattan distance."""

    def fill_tile(self, rows: Floats, columns: Floats, tile: Floats) -> None:
        fill_distances(rows, np.ascontiguousarray(columns), False, -self.gamma, tile)


class ChiSquaredKernel(ExponentialKernel):
    """Treats negative values as separate bins, which keeps the kernel positive definite."""

    def fill_tile(self, rows: Floats, columns: Floats, tile: Floats) -> None:
        fill_distances(rows, np.ascontiguousarray(columns), True, -self.gamma, tile)


class SpectralAngleKernel(ExponentialKernel):
    """Uses the angle in radians, which is invariant to brightness."""

    def prepare_columns(self, samples: Floats) -> Floats:
        return super().prepare_columns(_project_to_sphere(samples))

    def fill_tile(self, rows: Floats, columns: Floats, tile: Floats) -> None:
        np.matmul(_project_to_sphere(rows), columns, out=tile)
        apply_scaled_arccos(tile.reshape(-1), -self.gamma)


class InnerProductKernel(Kernel):
    """A filled tile holds the kernel values. Distances are squared distances in the feature space."""

    @abstractmethod
    def compute_diagonal(self, rows: Floats) -> Floats:
        """Return k(x, x) for each row."""

    def compute_column_offsets(self, samples: Floats) -> Floats:
        return self.compute_diagonal(samples) / 2

    def to_distances(self, rows: Floats, similarities: Floats) -> Floats:
        return self.compute_diagonal(rows) - 2 * similarities


class LinearKernel(InnerProductKernel):
    """``x.z``."""

    def fill_tile(self, rows: Floats, columns: Floats, tile: Floats) -> None:
        np.matmul(rows, columns, out=tile)

    def compute_diagonal(self, rows: Floats) -> Floats:
        return np.asarray(np.einsum("ij,ij->i", rows, rows))


class PolynomialKernel(LinearKernel):
    """``(gamma x.z + coef0) ^ degree``."""

    def fill_tile(self, rows: Floats, columns: Floats, tile: Floats) -> None:
        super().fill_tile(rows, columns, tile)
        apply_polynomial(tile, self.gamma, self.coef0, self.degree)

    def compute_diagonal(self, rows: Floats) -> Floats:
        return np.asarray((self.gamma * super().compute_diagonal(rows) + self.coef0) ** self.degree)

    def estimate_gamma(self, samples: Floats, width: float) -> float:
        return float(1 / (super().compute_diagonal(samples).mean() or 1))


class IntersectionKernel(InnerProductKernel):
    """``sum min(x, z)``, computed as ``(|x| + |z| - |x - z|) / 2``, which also holds for negative values."""

    def prepare_columns(self, samples: Floats) -> Floats:
        return super().prepare_columns(np.column_stack([samples, self.compute_diagonal(samples) / 2]))

    def fill_tile(self, rows: Floats, columns: Floats, tile: Floats) -> None:
        fill_distances(rows, np.ascontiguousarray(columns[:-1]), False, -0.5, tile)
        tile += columns[-1].copy()
        tile += self.compute_diagonal(rows)[:, None] / 2

    def compute_diagonal(self, rows: Floats) -> Floats:
        return np.asarray(np.abs(rows).sum(axis=1))


class CustomKernel(InnerProductKernel):
    """A user's ``function(A, B)``, which returns the kernel matrix between the rows of A and of B."""

    def fill_tile(self, rows: Floats, columns: Floats, tile: Floats) -> None:
        tile[:] = self._call_function(rows, columns.T)

    def compute_diagonal(self, rows: Floats) -> Floats:
        batches = np.array_split(rows, len(rows) // 256 + 1)
        return np.concatenate([np.diag(self._call_function(batch, batch)) for batch in batches])

    def _call_function(self, left: Floats, right: Floats) -> Floats:
        assert self.function is not None
        matrix = np.asarray(self.function(left, right))
        if matrix.shape != (len(left), len(right)):
            raise InputError(
                f"kernel(A, B) must return a matrix of shape (len(A), len(B)) = {len(left), len(right)}; "
                f"got {matrix.shape}."
            )
        return matrix


class PrecomputedKernel(Kernel):
    """Input rows are rows of a kernel matrix, and a training sample is the index of its column.

    The input lacks k(x, x). ``coef0`` holds it if all training samples share one value, and is NaN otherwise.
    During the fit, input rows are indices too, and ``function`` looks up the matrix.
    """

    def fill_tile(self, rows: Floats, columns: Floats, tile: Floats) -> None:
        rows = rows if self.function is None else self.function(rows[:, 0].astype(np.intp))
        np.take(rows, columns[0].astype(np.intp), axis=1, out=tile, mode="clip")

    def to_distances(self, rows: Floats, similarities: Floats) -> Floats:
        return np.ones(len(rows)) if np.isnan(self.coef0) else 2 * (self.coef0 - similarities)


KERNELS: dict[str, type[Kernel]] = {
    "rbf": RbfKernel,
    "linear": LinearKernel,
    "polynomial": PolynomialKernel,
    "poly": PolynomialKernel,
    "intersection": IntersectionKernel,
    "exp_intersection": ExponentialIntersectionKernel,
    "chi2": ChiSquaredKernel,
    "spectral_angle": SpectralAngleKernel,
    "precomputed": PrecomputedKernel,
}


def _project_to_sphere(rows: Floats) -> Floats:
    """Return unit rows with one more column, which makes a zero row orthogonal to all non-zero rows."""
    return np.hstack([normalise_rows(rows), ~rows.any(axis=1, keepdims=True)])


@compile_ordered_kernel
def exponentiate_float64(values: Floats) -> None:
    """Apply ``exp`` in place to values up to 0, within 2 ulp. NumPy vectorises it only with AVX-512."""
    c = _EXP_SERIES
    for i in range(len(values)):
        x = values[i] if values[i] > -708.0 else -708.0
        rounded = x * _LOG2_E + _ROUNDING_SHIFT
        power = rounded - _ROUNDING_SHIFT
        r = x - power * _LN2_HIGH - power * _LN2_LOW
        r2 = r * r
        # Two short dependency chains keep the CPU's pipeline fuller than one long chain.
        even = c[2] + r2 * (c[4] + r2 * (c[6] + r2 * (c[8] + r2 * (c[10] + r2 * c[12]))))
        odd = c[1] + r2 * (c[3] + r2 * (c[5] + r2 * (c[7] + r2 * (c[9] + r2 * c[11]))))
        scale = np.int64(np.float64(rounded).view(np.int64) << 52).view(np.float64)
        values[i] = (1.0 + (r * odd + r2 * even)) * scale


@compile_ordered_kernel
def exponentiate_float32(values: Floats) -> None:
    """Apply ``exp`` in place to values clipped at -60, since subnormals would slow the next product."""
    c = _FLOAT32_EXP_SERIES
    f32 = np.float32
    for i in range(len(values)):
        x = values[i] if values[i] > f32(-60) else f32(-60)
        rounded = x * f32(_LOG2_E) + f32(_FLOAT32_ROUNDING_SHIFT)
        power = rounded - f32(_FLOAT32_ROUNDING_SHIFT)
        r = x - power * f32(_LN2_HIGH) - power * f32(_LN2_LOW)
        series = c[0] + r * (c[1] + r * (c[2] + r * (c[3] + r * (c[4] + r * (c[5] + r * c[6])))))
        values[i] = series * np.int32(f32(rounded).view(np.int32) << 23).view(np.float32)


@compile_finite_kernel
def fill_distances(rows: Floats, columns: Floats, is_chi_squared: bool, factor: float, out: Floats) -> None:
    """Write ``factor`` times ``sum |x - z|`` or ``sum (x - z)^2 / (|x| + |z|)``, where 0 / 0 is 0."""
    tiny = out.dtype.type(np.finfo(out.dtype).tiny)
    for i in range(len(rows)):
        out[i] = 0
        for band in range(len(columns)):
            x = rows[i, band]
            for j in range(columns.shape[1]):
                z = columns[band, j]
                out[i, j] += (x - z) * (x - z) / (abs(x) + tiny + abs(z)) if is_chi_squared else abs(x - z)
        out[i] *= factor


@compile_finite_kernel
def apply_polynomial(tile: Floats, factor: float, shift: float, degree: int) -> None:
    """Compute ``(factor * tile + shift) ** degree`` in place."""
    base = np.empty(tile.shape[1], tile.dtype)
    for i in range(len(tile)):
        for j in range(len(base)):
            tile[i, j] = base[j] = factor * tile[i, j] + shift
        for _ in range(degree - 1):
            for j in range(len(base)):
                tile[i, j] *= base[j]


@compile_ordered_kernel
def apply_scaled_arccos(cosines: Floats, factor: float) -> None:
    """Compute ``factor * arccos(cosines)`` in place, by a vectorisable series for a quarter of the angle."""
    c = _ARCSINE_SERIES
    for i in range(len(cosines)):
        cosine = np.float64(cosines[i])
        magnitude = abs(cosine) if abs(cosine) < 1.0 else 1.0
        s = (1 - magnitude) / (4 + 4 * np.sqrt((1 + magnitude) / 2))  # sin(angle / 4) ** 2
        q = s * s
        # Unrolled, since a loop over the terms prevents vectorisation.
        even = c[4] + q * (c[6] + q * (c[8] + q * (c[10] + q * (c[12] + q * (c[14] + q * c[16])))))
        odd = c[1] + q * (c[3] + q * (c[5] + q * (c[7] + q * (c[9] + q * (c[11] + q * (c[13] + q * c[15]))))))
        angle = 4 * np.sqrt(s) * (c[0] + s * odd + q * (c[2] + q * even))
        cosines[i] = factor * (angle if cosine >= 0 else np.pi - angle)
