"""The parameters of KNFST: their validation, and the kernel and sizes that follow from them."""

from collections.abc import Callable
from math import isqrt
from numbers import Real
from typing import Literal

from milmd_dask.errors import InputError
from milmd_dask.estimators.alignment import AlignableModel
from milmd_dask.estimators.novelty.incremental_fit import compute_region_size
from milmd_dask.numerics.knfst.kernels import KERNELS, CustomKernel, Kernel
from milmd_dask.numerics.knfst.metric import Embedding, Metric
from milmd_dask.numerics.knfst.region import KernelConfig
from milmd_dask.parallel.dask_internals import get_memory_limit
from milmd_dask.types import ArrayLike, Floats
from milmd_dask.validation import check_byte_size, check_choice, check_count, check_nonnegative, check_rate

_DEFAULT_LOCAL_SIZE = 1200
_MIN_MODEL_SIZE = 6
_SUBSET_SAMPLES = 20_000
_SUBSET_BYTES = 2**26
_MIN_SUBSET_SAMPLES_PER_REGION = 100


class NullSpaceParameters(AlignableModel):
    """The constructor of ``KNFST``, which documents the parameters."""

    gamma_: float
    coef0_: float
    seed_: int

    def __init__(
        self,
        kernel: str | Callable[[Floats, Floats], ArrayLike] = "rbf",
        gamma: float | None = None,
        ridge: float = 0.01,
        *,
        false_alarm_rate: float = 0.05,
        degree: int = 3,
        coef0: float = 1.0,
        metric: Metric | Floats | None = None,
        artificial_class: bool = False,
        context: bool = True,
        local_size: int | Literal["auto"] | None = "auto",
        memory_budget: int | str = "1GB",
        max_samples: int | None = None,
        precision: Literal["auto", "float64", "float32"] = "auto",
        random_state: int | None = 0,
    ) -> None:
        self.kernel = kernel
        self.gamma = gamma
        self.ridge = ridge
        self.false_alarm_rate = false_alarm_rate
        self.degree = degree
        self.coef0 = coef0
        self.metric = metric
        self.artificial_class = artificial_class
        self.context = context
        self.local_size = local_size
        self.memory_budget = memory_budget
        self.max_samples = max_samples
        self.precision = precision
        self.random_state = random_state

    def _check_parameters(self) -> None:
        if not callable(self.kernel):
            check_choice("kernel", self.kernel, list(KERNELS))
        check_choice("precision", self.precision, ("auto", "float64", "float32"))
        check_rate("false_alarm_rate", self.false_alarm_rate)
        if self.gamma is not None and not (isinstance(self.gamma, Real) and 0 < self.gamma < 1e100):
            raise InputError(
                f"gamma must be between 0 and 1e100, or None to estimate it from X; got {self.gamma!r}."
            )
        check_nonnegative("ridge", self.ridge)
        check_count("degree", self.degree)
        if not (isinstance(self.coef0, Real) and abs(self.coef0) < 1e100):
            raise InputError(f"coef0 must be a number between -1e100 and 1e100; got {self.coef0!r}.")
        capacity = self._compute_capacity()
        is_sized = self.local_size not in ("auto", None)
        if is_sized and check_count("local_size", self.local_size, _MIN_MODEL_SIZE) > capacity:
            raise InputError(
                f"local_size={self.local_size} needs a larger kernel matrix than memory_budget="
                f"{self.memory_budget!r} or half the memory holds. Set local_size to at most {capacity} or "
                "to None, or raise memory_budget."
            )
        if self.max_samples is not None:
            check_count("max_samples", self.max_samples)

    @property
    def _seed(self) -> int:
        """The seed that ``fit`` drew. Stores of format 1 have none."""
        return int(getattr(self, "seed_", self.random_state or 0))

    @property
    def _is_default_kernel(self) -> bool:
        return self.kernel == "rbf" and self.gamma is None and self.ridge > 0

    def _get_budget_bytes(self) -> int:
        return check_byte_size("memory_budget", self.memory_budget)

    def _get_max_matrix_bytes(self) -> int:
        return min(self._get_budget_bytes(), get_memory_limit() // 2)

    def _compute_capacity(self) -> int:
        """Return the maximum sample count whose kernel matrix fits the memory budget."""
        capacity = isqrt(self._get_max_matrix_bytes() // 8) // (1 + bool(self.artificial_class))
        return max(capacity, _MIN_MODEL_SIZE)

    def _compute_model_size(self, sample_count: int) -> int:
        """Return the maximum sample count of one exact model, for a training set of ``sample_count``."""
        capacity = self._compute_capacity()
        if self.local_size is None or (self.local_size == "auto" and not self._is_default_kernel):
            return capacity if sample_count <= capacity else min(capacity, _DEFAULT_LOCAL_SIZE)
        return min(capacity, _DEFAULT_LOCAL_SIZE if self.local_size == "auto" else int(self.local_size))

    def _compute_subset_size(self, sample_count: int, feature_count: int) -> int:
        """Return the size of the subset from which the metric and the regions are estimated."""
        region_size = compute_region_size(self._compute_model_size(sample_count), feature_count)
        default_size = min(_SUBSET_SAMPLES, _SUBSET_BYTES // (8 * feature_count))
        min_size = _MIN_SUBSET_SAMPLES_PER_REGION * (sample_count // region_size)
        return max(default_size, min_size, _DEFAULT_LOCAL_SIZE)

    @staticmethod
    def _is_small_training_set(sample_count: int, feature_count: int) -> bool:
        """Return whether the samples are at most one default region, and so are fitted in memory."""
        return sample_count <= compute_region_size(_DEFAULT_LOCAL_SIZE, feature_count)

    def _make_kernel(self) -> Kernel:
        if callable(self.kernel):
            return CustomKernel(self.gamma_, int(self.degree), self.coef0_, self.kernel)
        return KERNELS[self.kernel](self.gamma_, int(self.degree), self.coef0_)

    def _make_config(self, embedding: Embedding, model_size: int) -> KernelConfig:
        return KernelConfig(
            self._make_kernel(),
            embedding,
            float(self.ridge),
            bool(self.artificial_class),
            model_size,
            self._seed,
        )
