"""The input and the output of every diagnostic test: `Residuals` and `Finding`.

Throughout the package, a matrix has a row per variable and a column per observation.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple, Self

import numpy as np
from scipy import special

from optreg._utils.arrays import Indices, Mask, Matrix, Vector
from optreg.design.terms import Term
from optreg.estimators.gls import WhitenedTrainingData
from optreg.estimators.robust import OUTLIER_WEIGHT
from optreg.exceptions import Message
from optreg.models.model import Model
from optreg.models.training import TrainingData

# A column that keeps less than this fraction of its norm in a projection is linearly dependent.
RANK_TOLERANCE = 1e-7
# A leverage within this distance of 1 counts as 1.
LEVERAGE_TOLERANCE = 1e-8

type Verdict = Literal["ok", "violated", "trivial", "advisory", "untested"]


class Finding(NamedTuple):
    """The outcome of one `test` of the assumption named `check`.

    Attributes
    ----------
    effect : float
        The size of the departure, which unlike the p-value does not depend on the sample size.
    is_material : bool
        Whether `effect` is large enough to matter in practice.
    is_advisory : bool
        Whether the verdict depends on `is_material` alone. Such a finding is excluded from the
        correction for multiple tests.
    """

    check: str
    test: str
    statistic: float = math.nan
    p_value: float = math.nan
    df: float = math.nan
    effect: float = math.nan
    effect_name: str = ""
    is_material: bool = True
    is_advisory: bool = False
    violation_message: str = ""
    ok_message: str = ""
    verdict: Verdict = "untested"

    @property
    def message(self) -> Message:
        """The finding in words. Unless it has its own code, it gets one such as "form_violated"."""
        text = self.ok_message if self.verdict == "ok" else self.violation_message
        if self.verdict == "trivial":
            text = f"{text.removesuffix('.')}, which is detectable but too small to matter."
        if isinstance(text, Message):
            return text
        code = f"{self.check}_{self.verdict}"
        return Message(code, text, check=self.check, test=self.test)


def skip_test(check: str, test: str, reason: str) -> Finding:
    return Finding(check, test, violation_message=f"Not tested: {reason}.")


def assign_verdicts(findings: Sequence[Finding], alpha: float) -> list[Finding]:
    """Apply Holm's step-down procedure, which limits the family-wise error rate to `alpha`."""
    p_values = sorted(f.p_value for f in findings if not (f.is_advisory or math.isnan(f.p_value)))
    retained = (p for rank, p in enumerate(p_values) if p * (len(p_values) - rank) > alpha)
    cutoff = next(retained, math.inf)

    def choose_verdict(finding: Finding) -> Verdict:
        if finding.is_advisory:
            return "advisory" if finding.is_material else "ok"
        if math.isnan(finding.p_value):
            return "untested"
        if finding.p_value >= cutoff:
            return "ok"
        return "violated" if finding.is_material else "trivial"

    return [finding._replace(verdict=choose_verdict(finding)) for finding in findings]


def compute_t_p_value(t: float, df: float) -> float:
    """Return the two-sided p-value of Student's t."""
    return float(2 * special.stdtr(df, -abs(t)))


def standardize_variables(columns: Matrix) -> Matrix:
    """Scale each variable to mean 0 and variance 1. A constant becomes 0."""
    means = columns.mean(axis=-1, keepdims=True)
    centred: Matrix = columns - means
    sds = np.sqrt(np.vecdot(centred, centred) / columns.shape[-1])[..., None]
    centred *= 1 / np.where(sds > 1e-14 * np.abs(means), sds, np.inf)
    return centred


def orthonormalize_variables(columns: Matrix, tolerance: float) -> Matrix:
    """Return an orthonormal basis of variables of norm at most 1, for singular values > tolerance.

    This is CholeskyQR2. If the Gram matrix is L L', the rows of L⁻¹ X are orthonormal to within
    ε ‖L⁻¹‖², and a second pass removes that error. It is much faster than the singular value
    decomposition, which is the fallback for an ill-conditioned matrix.
    """
    if len(columns) == 1:
        norm = math.sqrt(np.vdot(columns, columns))
        return columns / norm if norm > tolerance else columns[:0]
    for _ in range(2):
        try:
            inverse = np.linalg.inv(np.linalg.cholesky(columns @ columns.T))
        except np.linalg.LinAlgError:
            break
        if (condition := np.vdot(inverse, inverse)) > 1e12:
            break
        columns = np.asarray(inverse @ columns, dtype=np.float64)
        if condition < 1e4:
            return columns
    vectors, singular_values, _ = np.linalg.svd(columns.T, full_matrices=False)
    return np.asarray(vectors.T[singular_values > tolerance])


def _build_design_basis(columns: Matrix, root_weights: Vector | None, intercept: bool) -> Matrix:
    """Return an orthonormal basis of the weighted columns and intercept."""
    stacked = np.ones((intercept + len(columns), columns.shape[1]))
    stacked[int(intercept) :] = standardize_variables(columns) if intercept else columns
    if root_weights is not None:
        stacked *= root_weights
    stacked *= 1 / (np.sqrt(np.vecdot(stacked, stacked))[:, None] + 1e-300)
    return orthonormalize_variables(stacked, 1e-12)


class AuxiliaryRegressors(NamedTuple):
    """The columns that the tests of functional form and of heteroskedasticity regress on."""

    columns: Matrix
    names: list[str]
    term_indices: list[int]

    @classmethod
    def from_terms(cls, terms: Sequence[Term], columns: Matrix) -> Self:
        """Append each factor's reference level to the design, since it may be the deviating one."""
        names: list[str] = []
        term_indices: list[int] = []
        references = []
        for index, term in enumerate(terms):
            term_names, factors = term.get_column_names(), term.factors
            if (
                len(term_names) > 1
                and len(factors) == 1
                and not (term.powers or term.splines or term.indicators or term.aliased)
                and factors[0].coding == "treatment"
            ):
                indicator = 1 - columns[len(names) : len(names) + len(term_names)].sum(axis=0)
                fully_coded = replace(term, factors=(replace(factors[0], coding="full"),))
                references.append((indicator, fully_coded.get_column_names()[0], index))
            names += term_names
            term_indices += [index] * len(term_names)
        if not references:
            return cls(columns, names, term_indices)
        indicators, labels, indices = zip(*references, strict=True)
        return cls(np.vstack([columns, *indicators]), [*names, *labels], [*term_indices, *indices])


@dataclass
class Residuals:
    """A model's residuals, weighted and whitened so that they should be i.i.d.

    Attributes
    ----------
    rows, excluded_rows : Indices
        The model's rows that are tested, and those that a robust fit rejects as outliers.
    basis : Matrix
        An orthonormal basis of the design, weighted like `values`.
    regressors : Matrix
        The standardized auxiliary regressors, followed by the standardized fitted values.
    """

    model: Model
    training: TrainingData
    rows: Indices
    excluded_rows: Indices
    values: Vector
    basis: Matrix
    leverages: Vector
    df: float
    fitted: Vector
    regressors: Matrix
    regressor_names: list[str]

    @classmethod
    def from_model(cls, model: Model, auxiliary: AuxiliaryRegressors | None = None) -> Self:
        """Compute the residuals. The `auxiliary` regressors default to the model's columns."""
        training = model.require_training("`diagnose`")
        design = training.design
        whitened_model = training.whitened if isinstance(training, WhitenedTrainingData) else model
        whitened = whitened_model.require_training("`diagnose`")
        all_rows, excluded = np.arange(design.n), np.empty(0, dtype=np.intp)
        if whitened.robust_weights is not None:
            excluded = all_rows[whitened.robust_weights < OUTLIER_WEIGHT]
        rows = np.delete(all_rows, excluded) if len(excluded) else slice(None)

        columns, response, weights, intercept = whitened.design.arrays
        root_weights = None if weights is None else np.sqrt(weights[rows])
        # A penalized fit can have so many columns that projecting them out would leave no residual.
        is_penalized = not whitened_model.has_tests
        if is_penalized and 2 * len(columns) > design.n:
            columns = (response - whitened.residuals)[None]
        basis = _build_design_basis(columns[:, rows], root_weights, intercept)
        leverages = (
            whitened.leverages[rows] if is_penalized else np.einsum("ji,ji->i", basis, basis)
        )
        if auxiliary is None:
            auxiliary = AuxiliaryRegressors.from_terms(design.spec.terms, design.arrays.columns)
        fitted = (design.arrays.response - training.residuals)[rows]
        return cls(
            model=model,
            training=training,
            rows=all_rows[rows],
            excluded_rows=excluded,
            values=whitened.residuals[rows] * (1 if root_weights is None else root_weights),
            basis=basis,
            leverages=np.minimum(leverages, 1),
            df=len(fitted) - (float(leverages.sum()) if is_penalized else len(basis)),
            fitted=fitted,
            regressors=standardize_variables(np.vstack([auxiliary.columns[:, rows], fitted])),
            regressor_names=auxiliary.names,
        )

    @property
    def n(self) -> int:
        return len(self.values)

    @cached_property
    def rss(self) -> float:
        return float(self.values @ self.values)

    @cached_property
    def is_exact_fit(self) -> bool:
        """Whether the residuals are only rounding errors."""
        magnitudes = np.abs(self.training.design.arrays.response) * np.sqrt(self.training.weights)
        return math.sqrt(self.rss / self.n) <= 1e-13 * float(magnitudes.max())

    @property
    def skip_reason(self) -> str:
        """Why the residuals cannot be tested; empty if they can."""
        if self.df < 3:
            return "fewer than three residual degrees of freedom are left"
        return "the model fits exactly" if self.is_exact_fit else ""

    @cached_property
    def orthogonalized(self) -> Vector:
        """The residuals with the design projected out. After least squares they equal `values`."""
        return self.project_out_design(self.values)

    @cached_property
    def is_informative(self) -> Mask:
        """The rows of leverage below 1. The others are fitted exactly, whatever their error."""
        return self.leverages < 1 - LEVERAGE_TOLERANCE

    @cached_property
    def leverage_adjusted(self) -> Vector:
        """e / √(1 − h), which has the variance of the errors in every informative row."""
        scales = np.sqrt(np.maximum(1 - self.leverages, LEVERAGE_TOLERANCE))
        return np.where(self.is_informative, self.values / scales, 0)

    @cached_property
    def standardized(self) -> Vector:
        """The internally studentized residuals."""
        return self.leverage_adjusted / math.sqrt(self.rss / self.df)

    @cached_property
    def studentized(self) -> Vector:
        """The externally studentized residuals, for which σ is estimated without the row."""
        loo_rss = np.maximum(self.rss - self.leverage_adjusted**2, 1e-30 * self.rss)
        return self.leverage_adjusted / np.sqrt(loo_rss / (self.df - 1))

    @cached_property
    def cooks_distances(self) -> Vector:
        odds = self.leverages / np.maximum(1 - self.leverages, LEVERAGE_TOLERANCE)
        return self.standardized**2 * odds / max(self.n - self.df, 1)

    def whiten(self, columns: Matrix) -> Matrix:
        """Weight and filter columns, given on `rows`, as the design was."""
        training = self.training
        if not isinstance(training, WhitenedTrainingData):
            weights = training.design.arrays.weights
            return columns if weights is None else columns * np.sqrt(weights[self.rows])
        padded = np.zeros((len(columns), training.design.n))
        padded[:, self.rows] = columns
        return training.whiten(padded)[:, self.rows]

    def project_out_design(self, columns: Matrix) -> Matrix:
        """Return the component of each whitened column that is orthogonal to the design."""
        return np.asarray(columns - (columns @ self.basis.T) @ self.basis)

    def compute_partial_r2(self, columns: Matrix) -> tuple[float, int]:
        """Return the fraction of the RSS that adding whitened columns removes, and their rank."""
        norms = np.sqrt(np.vecdot(columns, columns))[:, None] + 1e-300
        basis = orthonormalize_variables(self.project_out_design(columns / norms), RANK_TOLERANCE)
        effects = basis @ self.orthogonalized
        partial_r2 = effects @ effects / (self.orthogonalized @ self.orthogonalized)
        return min(float(partial_r2), 1 - 1e-15), len(basis)

    def format_regressor(self, index: int) -> str:
        names = self.regressor_names
        return repr(names[index]) if index < len(names) else "the fitted values"

    def format_rows(self, rows: Indices, max_count: int = 5) -> str:
        """Name rows of the model by their numbers in the user's table."""
        numbers = self.training.row_numbers[rows[:max_count]]
        remainder = f" and {len(rows) - max_count:,} more" if len(rows) > max_count else ""
        return f"row{'s' * (len(rows) > 1)} {', '.join(map(str, numbers.tolist()))}{remainder}"
