"""A model's training rows, which are never saved, and their fingerprint, which is."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import ClassVar, NamedTuple, Self

import numpy as np

from optreg import _core
from optreg._utils.arrays import Indices, Matrix, Vector
from optreg._utils.execution import choose_thread_count, get_thread_count
from optreg.design.design import Design
from optreg.design.model_spec import Response

GOLDEN_RATIO_FRACTION = (math.sqrt(5) - 1) / 2
CELLS_PER_BLOCK = 200_000


def choose_fit_threads(columns: Matrix, n_jobs: int | None, passes: int = 1) -> int:
    """A fit does less work per cell than a search, so each thread needs more cells."""
    return choose_thread_count(passes * columns.size // 8, get_thread_count(n_jobs))


def get_row_numbers(design: Design, indices: Indices) -> Indices:
    """Return the numbers that identify these rows of the table in messages.

    They count from 1, unless the table has an integer index named "row". By such an index the rows
    of a scenario keep their numbers in the file, whichever rows its edits dropped.
    """
    labels = design.labels
    is_numbered = labels is not None and labels.name == "row" and labels.dtype.kind in "iu"
    return np.asarray(labels)[indices] if is_numbered else indices + 1


@dataclass(frozen=True)
class TrainingData:
    """The design of a fit, with its residuals, leverages and leave-one-out errors."""

    design: Design
    # On the fitted scale, and not weighted.
    residuals: Vector
    compute_leverages: Callable[[], Vector]
    _: KW_ONLY
    # From 0 to 1. They multiply the design's own weights.
    robust_weights: Vector | None = None
    threads: int = 1

    # `loo_residuals` is valid only if the errors are uncorrelated.
    has_independent_rows: ClassVar[bool] = True

    @cached_property
    def row_numbers(self) -> Indices:
        return get_row_numbers(self.design, self.design.rows)

    @cached_property
    def weights(self) -> Vector:
        weights = self.design.arrays.weights
        return np.ones(self.design.n) if weights is None else weights

    @cached_property
    def leverages(self) -> Vector:
        return self.compute_leverages()

    @cached_property
    def loo_residuals(self) -> Vector:
        """The error on each row when that row is left out of the fit; infinite at leverage 1."""
        return _core.compute_loo_residuals(self.residuals, self.leverages)

    @cached_property
    def press(self) -> float:
        return float(self.weights @ self.loo_residuals**2)


def get_observed_values(training: TrainingData) -> Vector:
    """Return the response on its own scale, without the adjustments that predictions get."""
    design, response = training.design, training.design.spec.response
    unadjusted = Response(response.expression, response.invertible)
    return unadjusted.restore(design.add_offset(design.arrays.response))


def compute_loo_predictions(training: TrainingData, response: Response) -> Vector:
    design = training.design
    return response.restore(design.add_offset(design.arrays.response - training.loo_residuals))


class Checksum(NamedTuple):
    """Distinguishes two vectors. Unlike a hash, it tolerates rounding errors."""

    mean: float
    sd: float
    # The covariance with a low-discrepancy sequence, which changes if two values are swapped.
    order_covariance: float

    @classmethod
    def from_values(cls, values: Vector, sequence: Vector) -> Self:
        centred = values - (mean := float(values.mean()))
        standard_deviation = math.sqrt(centred @ centred / len(values))
        return cls(mean, standard_deviation, float(centred @ sequence) / len(values))

    def matches(self, other: Checksum) -> bool:
        tolerance = 1e-13 * self.sd + 2e-14 * abs(self.mean)
        return all(abs(a - b) <= tolerance for a, b in zip(self, other, strict=True))


class TrainingFingerprint(NamedTuple):
    """What a saved model keeps of its rows, for plots and for checking comparisons."""

    # Of the rows' indices in their table; None if they are the first n.
    rows: Checksum | None
    # Of the response, on its own scale and on the fitted scale.
    observed: Checksum
    fitted: Checksum
    weights: Checksum
    # The standard deviation of each column of the design.
    column_sds: list[float]
    # On the response's own scale, and not weighted. None if it would take n refits.
    loo_rmse: float | None

    @classmethod
    def from_training(cls, training: TrainingData, response: Response, has_loo: bool) -> Self:
        design, n = training.design, training.design.n
        labels = design.get_row_labels()
        indices = np.asarray(labels if labels.dtype.kind in "iu" else design.rows)
        # A shuffled table keeps its row labels, and is still the same sample.
        order = slice(None) if (indices[1:] >= indices[:-1]).all() else np.argsort(indices)
        sequence = np.arange(1.0, n + 1) * GOLDEN_RATIO_FRACTION
        sequence -= np.floor(sequence)

        def compute_checksum(values: Vector) -> Checksum:
            return Checksum.from_values(values[order], sequence)

        observed, loo_rmse = get_observed_values(training), math.nan
        if has_loo and training.has_independent_rows:
            with np.errstate(all="ignore"):
                errors = observed - compute_loo_predictions(training, response)
                loo_rmse = math.sqrt(np.mean(errors**2))
        # `std` copies its input, so it gets one block at a time.
        columns = design.arrays.columns
        blocks = np.array_split(columns, 1 + columns.size // CELLS_PER_BLOCK)
        is_prefix = (indices.min(), indices.max()) == (0, n - 1)
        return cls(
            rows=None if is_prefix else compute_checksum(1.0 * indices),
            observed=compute_checksum(observed),
            fitted=compute_checksum(design.add_offset(design.arrays.response)),
            weights=compute_checksum(training.weights),
            column_sds=[value for block in blocks for value in block.std(axis=1).tolist()],
            loo_rmse=loo_rmse if math.isfinite(loo_rmse) else None,
        )

    @classmethod
    def from_streamed_design(cls, design: Design, log_weights: float) -> Self:
        """Only weighted moments are known, which match those of no model that kept its rows."""
        arrays = design.arrays
        response = Checksum(float(arrays.response.mean()), float(arrays.response.std()), 0.0)
        weights = Checksum(math.exp(log_weights / design.n), 0.0, 0.0)
        return cls(None, response, response, weights, arrays.columns.std(axis=1).tolist(), None)
