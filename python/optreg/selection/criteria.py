"""The criteria that rank models, and the choice of one for a search that names none.

The core computes their values. Two need more from the design: PRESS is undefined at a row of
leverage 1, and "lenth" takes its error variance from the effects of an orthogonal design.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy import special

from optreg import _core
from optreg._utils.arrays import Indices, Matrix, Vector
from optreg._utils.formatting import format_count, format_list
from optreg.design.design import Design, DesignArrays
from optreg.exceptions import Message
from optreg.models.training import get_row_numbers


class Criterion(NamedTuple):
    name: str
    # For the heading of a column, and for the end of the sentence "Models were ranked by ...".
    label: str
    description: str
    larger_is_better: bool = False
    # Whether RSS and the model's size determine it, so that the search needs no rows.
    follows_from_rss: bool = False
    # For an error on held-out rows, the options that split the rows. The first implies it.
    split_options: tuple[str, ...] = ()
    # What holds for a model that has no value.
    undefined_reason: str = ""


def _declare_from_rss(
    name: str, label: str, description: str = "", undefined: str = "", *, maximize: bool = False
) -> Criterion:
    return Criterion(name, label, description or label, maximize, True, (), undefined)


def _declare_held_out(name: str, test_rows: str, *split_options: str) -> Criterion:
    undefined = "cannot be fitted once rows are held out"
    return Criterion(
        name, "RMSE", f"the error on {test_rows}", False, False, split_options, undefined
    )


CRITERIA = {
    criterion.name: criterion
    for criterion in (
        Criterion(
            "press",
            "PRESS",
            "leave-one-out error (PRESS)",
            undefined_reason="has a row of leverage 1, which leaves PRESS undefined",
        ),
        _declare_from_rss(
            "rss", "RSS", "residual sum of squares at each size, and BIC among the sizes"
        ),
        _declare_from_rss("sigma", "sigma"),
        _declare_from_rss(
            "adj_r2",
            "adjusted R²",
            undefined="has a constant response, which leaves R² undefined",
            maximize=True,
        ),
        _declare_from_rss(
            "f",
            "F",
            undefined="has no terms or a constant response, which leaves F undefined",
            maximize=True,
        ),
        _declare_from_rss("cp", "Cp", "Mallows' Cp"),
        _declare_from_rss("aic", "AIC"),
        _declare_from_rss("aicc", "AICc", undefined="has too few rows for AICc"),
        _declare_from_rss("bic", "BIC"),
        _declare_from_rss("ebic", "EBIC", "the extended BIC"),
        Criterion("lenth", "Lenth's score", "Lenth's test of the effects"),
        # Of several criteria that the options imply, the first applies.
        _declare_held_out("repeated_control", "control samples", "repeats", "control", "groups"),
        _declare_held_out("control", "control samples", "control", "groups", "order"),
        _declare_held_out("grouped", "rows held out", "groups", "folds"),
        _declare_held_out("forward_in_time", "rows held out", "order", "folds"),
        _declare_held_out("kfold", "rows held out", "folds", "groups"),
    )
}
HELD_OUT_CRITERIA = tuple(name for name, each in CRITERIA.items() if each.split_options)
# The criteria that every model has as attributes, and every search as columns of its table.
MODEL_CRITERIA = ("press", *(name for name, each in CRITERIA.items() if each.follows_from_rss))

# PRESS admits about one in six irrelevant terms, so its excess error grows with their number.
# Simulated test RMSE over the noise's, by PRESS and by EBIC (independent predictors, 12 tables
# each; "sparse" has four effects of 6 standard errors, "tapered" has effects of 12 / j):
#
#   rows  terms   sparse      tapered         rows  terms   sparse      tapered
#     20      8   1.25 1.43   1.45 1.69         20     14   1.75 1.50   2.13 2.08
#     36     10   1.16 1.08   1.23 1.48         36     28   1.77 1.18   1.75 1.67
#     60     20   1.15 1.10   1.27 1.38         60     45   1.64 1.10   1.66 1.41
#    150     30   1.08 1.02   1.11 1.15        150     50   1.15 1.03   1.17 1.18
#    600     40   1.03 1.00   1.03 1.04        600     80   1.04 1.00   1.06 1.04
#
# On the left PRESS wins for tapered effects. On the right, with over 40 terms or over one for every
# two rows, EBIC is no worse for them and far better for sparse ones. Terms are counted, not
# columns: a factor is a single choice, however many levels it has.
MAX_PRESS_TERMS, MAX_PRESS_TERMS_PER_ROW = 40, 0.5
# Among fewer terms there is little to overfit by choosing, whatever the row count.
MIN_EBIC_TERMS = 12
# Data is wide if the full model leaves fewer degrees of freedom.
MIN_RESIDUAL_DF = 3
# Equals the core's constant of the same name.
LEVERAGE_MARGIN = 1e-10


class CriterionChoice(NamedTuple):
    name: str
    # None if the criterion was given.
    reason: Message | None = None
    lenth: LenthEstimate | None = None


def choose_criterion(
    design: Design, optional_count: int, variance: float | None, *, common: bool, threads: int
) -> CriterionChoice:
    """Choose from the design; the response only supplies the variance of "lenth".

    `optional_count` counts the terms that are not forced. `common` says that several responses
    share the terms, which "lenth" does not support.
    """
    rows, column_count = format_count(design.n, "row"), len(design.arrays.columns)

    def explain(name: str, reason: str, lenth: LenthEstimate | None = None) -> CriterionChoice:
        message = Message("default_criterion", t"{reason}, so the criterion is {name}.")
        return CriterionChoice(name, message, lenth)

    if design.residual_df < column_count and not common:
        lenth, total_df = estimate_lenth(design, variance), design.n - design.arrays.intercept
        # Aliased columns use no degrees of freedom.
        if lenth and 2 * lenth.residual_df < total_df:
            df = f"{lenth.residual_df:,} of {total_df:,} degrees of freedom"
            reason = f"The design is orthogonal, and its terms leave {df} for the error"
            return explain("lenth", reason, lenth)
    if is_wide(design):
        return explain("ebic", f"The data is wide ({format_count(column_count, 'column')}, {rows})")
    if optional_count > MAX_PRESS_TERMS or (
        optional_count >= MIN_EBIC_TERMS and optional_count > MAX_PRESS_TERMS_PER_ROW * design.n
    ):
        return explain("ebic", f"PRESS would overfit among {optional_count:,} candidates on {rows}")
    # AICc estimates the same prediction error as PRESS, without the leverages.
    if len(indices := find_unit_leverage_rows(design.arrays, threads)):
        rows = format_rows(design, indices)
        return explain("aicc", f"Some models give {rows} leverage 1, which leaves PRESS undefined")
    return explain(
        "press", f"The candidates are few ({optional_count:,}, on {rows}) and no row has leverage 1"
    )


def is_wide(design: Design) -> bool:
    return (
        design.residual_df < MIN_RESIDUAL_DF
        and design.residual_df + count_aliased_columns(design) < MIN_RESIDUAL_DF
    )


def count_aliased_columns(design: Design) -> int:
    """Count the columns that use no degree of freedom, if some term has several columns.

    Once the columns span all rows, the rest are not counted: more rows might make them estimable.
    """
    if len(design.arrays.columns) == len(design.ancestors):
        return 0
    return len(_core.find_dependencies(design.arrays, 1))


def find_unit_leverage_rows(arrays: DesignArrays, threads: int = 1) -> Indices:
    """Return the indices of the rows of leverage 1 in the model with all columns of `arrays`.

    Leverage never falls when a column is added, so no subset has such a row if this model has none.
    """
    while True:
        try:
            return np.flatnonzero(1 - _core.compute_leverages(arrays, threads) < LEVERAGE_MARGIN)
        except _core.AliasedColumnError as error:
            # Leverages depend only on the span. `error` has the index of the first aliased column.
            dependent = [column for column, _, _ in _core.find_dependencies(arrays, threads)]
            columns = np.delete(arrays.columns, dependent or [error.args[0]], axis=0)
            arrays = arrays._replace(columns=columns[: len(arrays.response) - arrays.intercept])


def format_rows(design: Design, indices: Indices | list[int]) -> str:
    """Name rows of the design by the user's numbers, as in "rows 3, 7"."""
    numbers = get_row_numbers(design, design.rows[indices]).tolist()
    return f"{'row' if len(numbers) == 1 else 'rows'} {format_list(numbers, 5)}"


# Lenth's pseudo standard error (PSE), for orthogonal designs with few or no residual df.

# The median of fewer contrasts than an 8-run design has does not estimate the error.
MIN_CONTRASTS = 7
# Admits a design with measured settings in place of the nominal ones.
MAX_CORRELATION = 0.15
# The level of each effect's test is lowered until so many inactive effects are expected to pass.
MAX_ALPHA, EXPECTED_FALSE_EFFECTS = 0.05, 0.5
# A combination of unit columns that is shorter than this is treated as zero.
RANK_TOLERANCE = 1e-9
# With this many degrees of freedom, t is practically normal.
LARGE_DF = 1e6


class LenthEstimate(NamedTuple):
    """The criterion "lenth" is RSS / variance + critical_t² × coefficients."""

    variance: float
    critical_t: float
    # Of the model with every estimable term.
    residual_df: int

    @property
    def cp_variance(self) -> float:
        """The variance with which Cp, whose penalty is 2, ranks models as this criterion does."""
        return self.variance * self.critical_t**2 / 2

    def convert_outcome(self, outcome: _core.SearchOutcome, row_count: int) -> _core.SearchOutcome:
        """Convert the values of a search by Cp with `cp_variance` to those of this criterion."""
        scale = self.critical_t**2 / 2
        return {
            **outcome,
            "criterion_values": [scale * (cp + row_count) for cp in outcome["criterion_values"]],
            "gap": scale * outcome["gap"],
            "path": [
                (terms, rss, scale * (cp + row_count), p) for terms, rss, cp, p in outcome["path"]
            ],
            "criterion_context": {**outcome["criterion_context"], "cp_variance": self.variance},
        }


def estimate_lenth(design: Design, variance: float | None = None) -> LenthEstimate | None:
    """Return None unless the design is orthogonal. A given `variance` replaces the estimate."""
    contrast_count = design.n - design.arrays.intercept
    main_effect_count = sum(not ancestors for ancestors in design.ancestors)
    if design.row_summary or contrast_count < MIN_CONTRASTS or main_effect_count < 2:
        return None
    if (blocks := _find_orthogonal_blocks(design)) is None:
        return None
    basis = np.vstack(blocks)
    df = LARGE_DF
    if variance is None:
        variance, df = _estimate_variance(design, blocks), contrast_count
    if not variance > 0:
        return None
    # In simulation, |effect| / PSE has nearly the 5% point of t with one df per contrast. Lenth's
    # own third of that gives a level near 2% on 8 runs, and misses effects of 4 standard errors.
    alpha = min(MAX_ALPHA, EXPECTED_FALSE_EFFECTS / len(blocks))
    critical_t = -float(special.stdtrit(df, alpha / 2))
    return LenthEstimate(variance, critical_t, contrast_count - len(basis))


def _find_orthogonal_blocks(design: Design) -> list[Matrix] | None:
    """Return an orthonormal basis of what each term adds to its ancestors, if these are orthogonal.

    Removing the ancestors makes the result independent of the coding: with levels 0 and 1, A:B is
    correlated with A. Terms that are fully aliased with earlier ones have no block. An
    observational table fails at its first few terms, so the test costs it little.
    """
    arrays, starts, ancestors = design.arrays, design.spec.starts, design.ancestors
    total_df = design.n - arrays.intercept
    blocks_by_term: dict[int, Matrix] = {}
    blocks: list[Matrix] = []
    basis = np.empty((0, design.n))
    for term in sorted(range(len(ancestors)), key=lambda term: len(ancestors[term])):
        term_arrays = arrays._replace(columns=arrays.columns[starts[term] : starts[term + 1]])
        columns = _standardize_columns(term_arrays)
        if ancestors[term]:
            inherited = _orthonormalize(
                np.vstack([blocks_by_term[parent] for parent in ancestors[term]])
            )
            columns = columns - columns @ inherited.T @ inherited
        blocks_by_term[term] = block = _orthonormalize(columns)
        correlations = np.abs(block @ basis.T)
        if len(basis) + len(block) <= total_df and (correlations <= MAX_CORRELATION).all():
            if len(block):
                blocks.append(block)
                basis = np.vstack([basis, block])
        elif not _is_aliased(block, blocks) and (correlations > MAX_CORRELATION).any():
            return None
    if len(blocks) < 2 or len(_orthonormalize(basis)) < len(basis):
        return None
    return blocks


def _standardize_columns(arrays: DesignArrays) -> Matrix:
    """Return the centred and weighted columns, each of length 1 or 0."""
    weights = np.ones(len(arrays.response)) if arrays.weights is None else arrays.weights
    weights, columns = weights / weights.sum(), arrays.columns
    if arrays.intercept:
        # Subtracting the first row makes a constant column exactly zero.
        columns = columns - columns[:, :1]
        columns -= (columns @ weights)[:, None]
    columns = columns * np.sqrt(weights)
    lengths = np.linalg.norm(columns, axis=1, keepdims=True)
    return columns / np.where(lengths > 0, lengths, 1)


def _orthonormalize(vectors: Matrix) -> Matrix:
    if not len(vectors):
        return vectors
    _, lengths, directions = np.linalg.svd(vectors, full_matrices=False)
    return directions[lengths > RANK_TOLERANCE]


def _is_aliased(block: Matrix, blocks: list[Matrix]) -> bool:
    """Whether `block` lies within one of `blocks`, up to `MAX_CORRELATION`."""
    threshold = len(block) * (1 - MAX_CORRELATION**2)
    return any(np.sum((block @ other.T) ** 2) >= threshold for other in blocks)


def _estimate_variance(design: Design, blocks: list[Matrix]) -> float:
    """Pool the PSE of the effects and the lack of fit with the pure error of replicated rows."""
    arrays, basis = design.arrays, np.vstack(blocks)
    weights = np.ones(design.n) if arrays.weights is None else arrays.weights
    response = arrays.response - arrays.intercept * arrays.response[0]
    response = response - arrays.intercept * np.average(response, weights=weights)
    weighted = response * np.sqrt(weights)
    covariance = np.linalg.inv(basis @ basis.T)
    effects = covariance @ (basis @ weighted)
    contrasts, end = [], 0
    for block in blocks:
        start, end = end, end + len(block)
        part = effects[start:end]
        sum_of_squares = part @ np.linalg.solve(covariance[start:end, start:end], part)
        contrasts.append(_split_sum_of_squares(sum_of_squares, len(block)))

    rss = float(np.sum((weighted - effects @ basis) ** 2))
    residual_df = design.n - arrays.intercept - len(basis)
    settings = np.unique(arrays.columns, axis=1, return_inverse=True)[1].ravel()
    means = np.bincount(settings, weights * response) / np.bincount(settings, weights)
    pure_error, pure_df = weights @ (response - means[settings]) ** 2, design.n - len(means)
    if residual_df > pure_df:
        contrasts.append(_split_sum_of_squares(rss - pure_error, residual_df - pure_df))
    magnitudes = np.concatenate(contrasts)
    initial = 1.5 * np.median(magnitudes)
    pse = 1.5 * np.median(magnitudes[magnitudes <= 2.5 * initial])
    pse_df = len(magnitudes) / 3
    variance = (pse_df * pse**2 + pure_error) / (pse_df + pure_df)
    # The PSE is too large if half of the effects are active, and the residuals then reveal that.
    if residual_df > 1:
        mean_square = rss / residual_df
        if mean_square == 0 or special.fdtrc(pse_df, residual_df, variance / mean_square) < 0.05:
            variance = mean_square
    # A noise-free response has a PSE of 0.
    return float(max(variance, 1e-20 * (weighted @ weighted)))


def _split_sum_of_squares(total: float, df: int) -> Vector:
    """Return `df` magnitudes at half-normal quantiles, whose squares add up to `total`.

    Unlike the contrasts of a term with several columns, these do not depend on its coding.
    """
    scores: Vector = -special.stdtrit(LARGE_DF, (np.arange(df) + 0.5) / (2 * df))
    return scores * math.sqrt(max(total, 0) / (scores @ scores))
