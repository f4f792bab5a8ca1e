"""Ridge regression, which minimizes RSS + λ |b|² on columns of unit variance.

Let Z = U diag(d) V' be the centred, weighted columns, and g = U'y. The rows' principal components
are ZV, and each is fitted on its own, with the slope d g/(d² + λ). It keeps the share
f = d²/(d² + λ) of its least-squares fit, so one decomposition serves every penalty.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from typing import ClassVar, Self

import numpy as np
import pandas as pd

from optreg import _core
from optreg._utils.arguments import Options, declare_option
from optreg._utils.arrays import Matrix, Vector
from optreg._utils.formatting import format_value
from optreg.design.design import Design, DesignArrays
from optreg.estimators.ols import fit_least_squares
from optreg.exceptions import DataError, Message, Option
from optreg.models.estimate import Deferred, LinearEstimate, Projection, build_covariance_root
from optreg.models.model import Model
from optreg.models.training import TrainingData, choose_fit_threads

# The penalties that a rule chooses from, per unit of weight.
PENALTY_GRID = np.logspace(-6, 3, 100)
MAX_PENALTIES = 10_000
PATH_COLUMNS = ("penalty", "effective_df", "rss", "gcv", "press")
# The description of each rule, and the column of the path that it minimizes.
RULES = {"loo": ("leave-one-out error", "press"), "gcv": ("generalized cross-validation", "gcv")}
SHRINKAGE_REMARK = Message(
    "shrinkage_bias",
    t"The standard errors leave out the bias of shrinking, so there are no p-values.",
)

Penalty = float | str | Sequence[float]


@dataclass(frozen=True, kw_only=True)
class RidgeOptions(Options):
    penalty: Penalty | None = declare_option(
        None,
        'The penalty of "ridge": a number, "loo" (the default) or "gcv" to choose one, or a list '
        "of numbers to choose from by leave-one-out error.",
    )


@dataclass(frozen=True)
class RidgePath:
    """The fit at each penalty, with a column per penalty."""

    # A row for each of `PATH_COLUMNS`.
    scores: Deferred[Matrix] = Deferred()
    # A row for the intercept and for each column of the design.
    coefficients: Deferred[Matrix] = Deferred()


@dataclass(eq=False, repr=False, kw_only=True)
class RidgeModel(Model):
    """A `Model` fitted by ridge regression, which adds the fit at every penalty.

    Attributes
    ----------
    is_penalty_tuned : bool
        Whether the penalty was chosen on the training rows.

    Examples
    --------
    >>> import optreg
    >>> model = optreg.fit(optreg.load_example("reactor"), "yield", estimator="ridge")
    >>> list(model.path.columns), model.is_penalty_tuned
    (['penalty', 'effective_df', 'rss', 'gcv', 'press'], True)
    """

    estimator: ClassVar[str] = "ridge"
    title: ClassVar[str] = "Ridge regression"
    has_tests: ClassVar[bool] = False

    penalty_path: RidgePath
    is_penalty_tuned: bool

    @property
    def is_tuned(self) -> bool:
        """Whether anything but the coefficients was chosen on the training rows."""
        return self.is_penalty_tuned or super().is_tuned

    @property
    def path(self) -> pd.DataFrame:
        """The statistics of the fit at each penalty."""
        return pd.DataFrame(self.penalty_path.scores.T, columns=list(PATH_COLUMNS))

    @property
    def coefficient_path(self) -> pd.DataFrame:
        """The coefficients at each penalty."""
        coefficients = self._convert_to_raw_powers(self.penalty_path.coefficients)
        index = pd.Index(self.penalty_path.scores[0], name="penalty")
        return pd.DataFrame(coefficients.T, index, self.coefficient_names)


def fit_ridge(design: Design, penalty: Penalty = "loo", *, n_jobs: int | None = None) -> RidgeModel:
    """`penalty` is a number, the rule that chooses it, or the numbers for "loo" to choose from."""
    arrays = design.arrays
    rule, given = _parse_penalty(penalty)
    if given is not None and not given.all():
        # Without a penalty the design must have full rank, which this fit checks.
        fit_least_squares(design, n_jobs=n_jobs)
    # On a tall table, PRESS at every penalty is most of the work.
    passes = 32 if rule == "loo" and design.n > len(arrays.columns) else 1
    threads = choose_fit_threads(arrays.columns, n_jobs, passes)
    svd = RidgeSvd.from_arrays(arrays, threads)
    grid = PENALTY_GRID * svd.total_weight if given is None else given
    path = RidgePath(partial(svd.compute_path, grid), partial(svd.compute_coefficients, grid))

    best, explanation = 0, ""
    if rule is not None:
        description, column = RULES[rule]
        scores = path.scores if rule == "loo" else svd.compute_path(grid, with_press=False)
        best = _find_last_minimum(scores[PATH_COLUMNS.index(column)])
        explanation = f" The penalty was chosen by {description}."
        if best in (0, len(grid) - 1) and len(grid) > 1:
            explanation += f" It is the {'largest' if best else 'smallest'} that was tried."
    chosen, df, rss, gcv, _ = svd.compute_path(grid[[best]], with_press=False)[:, 0].tolist()
    estimate = svd.build_estimate(chosen, rss)
    statistics = {"rss": rss, "r2": 1 - rss / svd.tss if svd.tss else math.nan}
    statistics |= {"sigma": estimate.sigma, "penalty": chosen, "effective_df": df, "gcv": gcv}
    if rule == "loo":
        statistics["press"] = float(path.scores[-1, best])
    residuals = estimate.compute_residuals(arrays, threads)
    leverages = partial(estimate.compute_leverages, arrays, threads)
    remark = Message(
        "ridge_penalty",
        t"Penalty {format_value(chosen, 4)}, which leaves {format_value(df, 4)} effective "
        t"coefficients.{explanation}",
    )
    return RidgeModel.from_training(
        TrainingData(design, residuals, leverages, threads=threads),
        estimate,
        statistics=statistics,
        remarks=[remark, SHRINKAGE_REMARK],
        penalty_path=path,
        is_penalty_tuned=rule is not None,
    )


def _parse_penalty(penalty: Penalty) -> tuple[str | None, Vector | None]:
    """Return the rule, if there is a choice to make, and the numbers, if any are given."""
    if isinstance(penalty, str) and penalty in RULES:
        return penalty, None
    try:
        values = np.asarray(penalty)
    except ValueError:
        values = np.empty(0)
    is_numeric = values.dtype.kind in "fiu" and values.ndim <= 1
    has_valid_size = 0 < values.size <= MAX_PENALTIES
    if not (is_numeric and has_valid_size and 0 <= values.min() <= values.max() <= 1e100):
        raise DataError(
            "invalid_penalty",
            t"{Option('penalty')} must be 'loo', 'gcv', a number from 0 to 1e100, or a list of up "
            t"to {MAX_PENALTIES:,} such numbers, not {penalty!r:.80}.",
        )
    return "loo" if values.ndim else None, np.unique(values.astype(np.float64))


def _find_last_minimum(scores: Vector) -> int:
    """Ties, as when the response is constant, go to the largest penalty."""
    return len(scores) - 1 - int(np.argmin(np.nan_to_num(scores, nan=np.inf, posinf=np.inf)[::-1]))


@dataclass(frozen=True)
class RidgeSvd:
    """The decomposition of the module's docstring, which gives the fit at any penalty."""

    arrays: DesignArrays
    threads: int
    centres: Vector
    response_mean: float
    total_weight: float
    tss: float
    # The factor that standardizes each centred column.
    scales: Vector
    # Matrices whose product is V. For a wide table that product costs more than the fit.
    right_factors: list[Matrix]
    # d and g, and the RSS that no component explains.
    singular_values: Vector
    effects: Vector
    min_rss: float
    # The rows' weighted components, Ud, if the decomposition gave them.
    components: Matrix | None

    @classmethod
    def from_arrays(cls, arrays: DesignArrays, threads: int) -> Self:
        reduced = _core.reduce_rows(arrays, threads)
        column_count, row_count = arrays.columns.shape
        variables, tss = reduced["coordinates"], reduced["criterion_context"]["tss"]
        columns, response = variables[:-1], variables[-1] * math.sqrt(tss)
        # The core returns columns of unit length. At unit variance they have this length.
        length = math.sqrt(reduced["total_weight"])
        max_rank = min(column_count, row_count - arrays.intercept)
        right_factors, singular_values, left = _compute_svd(columns, max_rank)
        singular_values, effects = length * singular_values, left @ response
        return cls(
            arrays=arrays,
            threads=threads,
            centres=reduced["centres"][:-1],
            response_mean=float(reduced["centres"][-1]),
            total_weight=reduced["total_weight"],
            tss=tss,
            scales=length * reduced["scale_factors"][:-1],
            right_factors=right_factors,
            singular_values=singular_values,
            effects=effects,
            min_rss=float(np.sum((response - effects @ left) ** 2)),
            # The core reduces only a table with more rows than variables.
            components=singular_values[:, None] * left if row_count <= column_count else None,
        )

    @cached_property
    def rotation(self) -> Matrix:
        """The map from a centred row to its principal components."""
        return self.scales[:, None] * reduce(np.matmul, self.right_factors)

    @property
    def intercept_leverage(self) -> float:
        """The intercept's part of the leverage of a row of weight 1."""
        return self.arrays.intercept / self.total_weight

    @property
    def least_squares_df(self) -> int:
        """The dimensions of the response that neither the intercept nor a component spans."""
        return len(self.arrays.response) - self.arrays.intercept - len(self.singular_values)

    def compute_coefficients(self, penalties: Vector) -> Matrix:
        """Return a row per coefficient, in the original units, with the intercept's first."""
        slopes = self._compute_component_slopes(penalties)
        for factor in reversed(self.right_factors):
            slopes = factor @ slopes
        slopes *= self.scales[:, None]
        return np.vstack([self.response_mean - self.centres @ slopes, slopes])

    def compute_path(self, penalties: Vector, with_press: bool = True) -> Matrix:
        """Return a row for each of `PATH_COLUMNS`."""
        row_count, inverses = len(self.arrays.response), self._invert_eigenvalues(penalties)
        # 1 − f
        shrinkages = penalties * inverses
        rss = self.min_rss + self.effects**2 @ shrinkages**2
        squared_df = (self.least_squares_df + shrinkages.sum(axis=0)) ** 2
        effective_df = self.arrays.intercept + self.singular_values**2 @ inverses
        gcv = row_count * rss / np.where(squared_df > 0, squared_df, np.nan)
        press = self._compute_press(penalties) if with_press else np.full_like(rss, np.nan)
        return np.array([penalties, effective_df, rss, gcv, press])

    def build_estimate(self, penalty: float, rss: float) -> LinearEstimate:
        inverses = self._invert_eigenvalues(np.array([penalty]))[:, 0]
        coefficients = self.compute_coefficients(np.array([penalty]))[:, 0]
        # Noise adds σ² χ²₁ (1 − f)² to RSS for each component, and σ² χ²₁ for each other dimension.
        # Satterthwaite's degrees of freedom match the mean and the variance of that sum.
        multipliers = (penalty * inverses) ** 2
        mean = self.least_squares_df + float(multipliers.sum())
        variance = self.least_squares_df + float(multipliers @ multipliers)
        return LinearEstimate(
            float(coefficients[0]),
            coefficients[1:],
            self.centres,
            self.response_mean,
            covariance_root=partial(self._build_root, self.singular_values * inverses),
            sigma=math.sqrt(rss / mean) if variance else math.nan,
            df=max(1.0, mean**2 / variance) if variance else 0.0,
            leverage_root=partial(self._build_root, np.sqrt(inverses)),
        )

    def _invert_eigenvalues(self, penalties: Vector) -> Matrix:
        """Return 1/(d² + λ), with a row per component and a column per penalty."""
        return np.asarray(1 / np.add.outer(self.singular_values**2, penalties))

    def _compute_component_slopes(self, penalties: Vector) -> Matrix:
        return (self.singular_values * self.effects)[:, None] * self._invert_eigenvalues(penalties)

    def _build_root(self, component_deviations: Vector) -> Matrix:
        """Return the covariance root, given the standard deviation of each component's slope."""
        intercept_root = math.sqrt(self.intercept_leverage)
        return build_covariance_root(self.rotation, intercept_root, component_deviations)

    def _compute_press(self, penalties: Vector) -> Vector:
        arrays = self.arrays._replace(response=self.arrays.response - self.response_mean)
        slopes = self._compute_component_slopes(penalties)
        inverses = self._invert_eigenvalues(penalties)
        if self.components is None:
            rows = Projection.from_arrays(arrays.columns, self.centres, self.rotation)
            return _core.compute_ridge_press(
                arrays, rows, (slopes, inverses), self.intercept_leverage, self.threads
            )
        weights = 1.0 if arrays.weights is None else arrays.weights
        errors = np.sqrt(weights) * arrays.response - slopes.T @ self.components
        leverages = weights * self.intercept_leverage + inverses.T @ self.components**2
        loo = _core.compute_loo_residuals(errors.ravel(), leverages.ravel()).reshape(errors.shape)
        return np.asarray(np.einsum("ij,ij->i", loo, loo))


def _compute_svd(columns: Matrix, rank: int) -> tuple[list[Matrix], Vector, Matrix]:
    """Return the factors of V, then d and U', of a matrix given by its columns. No d is zero.

    The eigenvectors of the smaller Gram matrix are several times faster to compute. They lose
    twice as many digits, so they are used only where the matrix is large and well conditioned.
    """
    if rank > 30:
        is_wide = len(columns) > columns.shape[1]
        matrix = columns.T if is_wide else columns
        eigenvalues, eigenvectors = np.linalg.eigh(matrix @ matrix.T)
        if eigenvalues[-rank] > 1e-6 * eigenvalues[-1]:
            values = np.sqrt(eigenvalues[-rank:])
            vectors = np.ascontiguousarray(eigenvectors[:, -rank:])
            if is_wide:
                return [columns, vectors / values], values, vectors.T
            return [vectors], values, (vectors / values).T @ columns
    right, values, left = np.linalg.svd(columns, full_matrices=False)
    rank = min(rank, int(np.sum(values > 1e-15 * values.max(initial=0))))
    return [np.ascontiguousarray(right[:, :rank])], values[:rank], left[:rank]
