from collections.abc import Callable, Sequence
from typing import NotRequired, TypedDict, type_check_only

from optreg._utils.arrays import Indices, Matrix, Vector
from optreg.design.design import Dependency, DesignArrays
from optreg.estimators.core_request import (
    CoreRequest,
    Resources,
    SearchData,
)
from optreg.models.estimate import Projection
from optreg.selection.request import Subproblem

VERSION: str
INSTRUCTION_SET: str
INSTRUCTION_SETS: list[str]

class AliasedColumnError(ValueError): ...
class UndefinedVarianceError(ValueError): ...

@type_check_only
class CriterionContext(TypedDict):
    row_count: int
    has_intercept: bool
    tss: float
    log_weight_sum: float
    cp_variance: float
    forced_count: int
    log_candidate_count: float

@type_check_only
class LeastSquaresFit(TypedDict):
    intercept: float
    slopes: Vector
    rounding_errors: Vector
    centres: Vector
    column_norms: Vector
    centered_intercept: float
    total_weight: float
    covariance_root: Matrix
    effects: Vector
    residuals: Vector
    rss: float
    criterion_context: CriterionContext

@type_check_only
class RowReduction(TypedDict):
    coordinates: Matrix
    centres: Vector
    scale_factors: Vector
    total_weight: float
    criterion_context: CriterionContext

@type_check_only
class RobustFit(TypedDict):
    ols_fit: LeastSquaresFit
    weighted_fit: LeastSquaresFit
    weights: Vector
    scale: float
    std_error_ratio: float
    converged: bool

@type_check_only
class SearchOutcome(TypedDict):
    subsets: list[list[int]]
    ranks: list[int]
    rss: list[float]
    criterion_values: list[float]
    equivalent_indices: list[int | None]
    dependencies: list[Dependency]
    best_index: int | None
    proven: bool
    finished: bool
    gap: float
    proven_size: int | None
    swaps_finished: bool
    evaluated: int
    rss_floor: float
    criterion_context: CriterionContext
    path: list[tuple[list[int], float, float, float]]
    open_subproblems: list[Subproblem]
    incumbents: list[list[int]]
    stopped_early: NotRequired[bool]
    interruption: NotRequired[BaseException | None]

def copy_columns(
    columns: Sequence[Vector] | Matrix, matrix: Matrix, thread_count: int
) -> list[tuple[float, float]]: ...
def fit_least_squares(
    design: DesignArrays,
    other_responses: Sequence[Vector],
    products: Sequence[tuple[int, list[tuple[int, float]]]],
    thread_count: int,
) -> list[LeastSquaresFit]: ...
def compute_linear_predictor(projection: Projection, thread_count: int) -> Vector: ...
def compute_squared_norms(projection: Projection, shift: Vector, thread_count: int) -> Vector: ...
def reduce_rows(design: DesignArrays, thread_count: int) -> RowReduction: ...
def compute_ridge_press(
    design: DesignArrays,
    components: Projection,
    path: Sequence[Matrix],
    intercept_leverage: float,
    thread_count: int,
) -> Vector: ...
def factor_score_covariance(
    residuals: DesignArrays, centres: Vector, scales: Vector, window: int, thread_count: int
) -> Matrix: ...
def fit_robust(
    design: DesignArrays,
    products: Sequence[tuple[int, list[tuple[int, float]]]],
    method: str,
    seed: int,
    thread_count: int,
) -> RobustFit: ...
def compute_leverages(design: DesignArrays, thread_count: int) -> Vector: ...
def find_dependencies(design: DesignArrays, thread_count: int) -> list[Dependency]: ...
def compute_loo_residuals(residuals: Vector, leverages: Vector) -> Vector: ...
def compute_subset_press(
    design: DesignArrays, subsets: Sequence[Sequence[int]], thread_count: int
) -> Vector: ...
def compute_criteria(
    criterion_context: CriterionContext, models: Sequence[tuple[float, int, int]]
) -> dict[str, list[float]]: ...
def search_subsets(
    data: SearchData,
    request: CoreRequest,
    time_limit: float | None,
    resources: Resources,
    callback: Callable[[float, int, float], None] | None,
    resume: tuple[list[Subproblem], list[list[int]]] | None,
) -> SearchOutcome: ...
def compute_rank_scores(values: Vector, lengths: Indices) -> Matrix: ...
def compute_split_moments(values: Vector, lengths: Indices) -> Matrix: ...
def fit_step_regressions(
    values: Matrix, lengths: Indices, added_variances: Vector, lag_2_penalty: float
) -> Matrix: ...
def summarize_likelihood_profiles(
    log_likelihoods: Matrix, lengths: Indices, max_drop: float
) -> Matrix: ...
def compute_partial_autocorrelations(centred: Vector, lag_count: int) -> list[float]: ...
def interpolate_linear(points: Vector, knots: Vector, values: Vector) -> Vector: ...
def sample_subset_sums(rows: Vector, size: int, draw_count: int, seed: int) -> Vector: ...
