//! Searches for the best subsets of terms.
//!
//! [`search`] takes a request through four stages, of which [`Method::ForwardOrder`] needs two:
//!
//! 1. `problem` validates the `request`, standardizes the data into one `loss_component` for each
//!    response and split, and runs the `presolve`, which sets the numerical tolerances.
//! 2. A method generates candidate subsets. `branch_and_bound` and `exhaustive` are exact, and
//!    `heuristics` are not. `screening` discards the candidates whose loss is certainly too high.
//! 3. The `evaluator` refits each remaining candidate by QR, and the `solution_pool` keeps the
//!    best. Its cutoffs tighten the limits of stage 2 as the search proceeds.
//! 4. `outcome` ranks the pool, and derives from the method's unfinished work what is proven.
//!
//! The *size* of a subset is its number of terms, and its *rank* is its number of estimable
//! columns. `terms` defines which subsets are feasible, and `aliasing` which rank-deficient ones
//! are admissible. [`crate::criteria`] defines the *loss* and the *score*.
//!
//! A new method needs a variant of [`Method`] and an arm in [`search`]. It takes the `Problem`,
//! submits subsets to the `SolutionPool`, and polls `ExecutionContext::should_stop`.

mod aliasing;
mod branch_and_bound;
mod evaluator;
mod exhaustive;
mod heuristics;
mod loss_component;
mod object_pool;
mod outcome;
mod presolve;
mod problem;
mod request;
mod screening;
mod solution_pool;
mod terms;
mod updatable_fit;

use std::time::Duration;

use crate::Result;
use crate::error::require;
use crate::execution::ExecutionContext;
use branch_and_bound::search_branch_and_bound;
use exhaustive::{EnumerationMode, enumerate_subsets, search_lamotte_hocking};
pub use outcome::{PathStep, SearchOutcome};
use outcome::{UnfinishedWork, build_stepwise_outcome};
use problem::Problem;
pub use request::{
    Direction, FTests, Method, ResumeState, SearchData, SearchRequest, SizeRange, Split,
    StepwiseOptions, Subproblem,
};
pub use solution_pool::RankedSubset;
use solution_pool::SolutionPool;
pub use terms::Term;

/// How long the forward-and-swap heuristic of an exact search may run past the time limit.
const SWAP_GRACE_PERIOD: Duration = Duration::from_secs(5);

/// Finds the best subsets, on the threads of the current rayon pool.
pub fn search(
    data: &SearchData,
    request: &SearchRequest,
    execution: &ExecutionContext,
) -> Result<SearchOutcome> {
    let problem = &Problem::new(data, request, execution)?;
    let pool = &SolutionPool::new(problem, execution);
    let is_overdue =
        || execution.is_interrupted() || execution.has_exceeded_time_limit(SWAP_GRACE_PERIOD);
    let run_swaps =
        || !is_overdue() && heuristics::run_forward_and_swap(problem, pool, &is_overdue);
    // Returns the largest size that is unfinished, if there is one.
    let enumerate =
        |mode| (!enumerate_subsets(problem, pool, mode)).then_some(*problem.sizes.end());
    // An exact search that was stopped early must still be as good as the swap heuristic.
    let finish_exact = |unfinished_size: Option<usize>| match unfinished_size {
        Some(size) => UnfinishedWork::up_to_size(size, problem, run_swaps()),
        None => UnfinishedWork::none(),
    };
    let finish_heuristic = || UnfinishedWork::for_heuristic(problem, !execution.should_stop());
    let require_single_fit =
        || require(problem.is_single_fit(), "the method requires one response and no splits");

    let unfinished = match &request.method {
        Method::BranchAndBound(resume) if problem.is_single_fit() => {
            search_branch_and_bound(problem, pool, resume.as_ref(), &is_overdue)
        }
        // Its bounds hold for a single fit only, so a bounded enumeration replaces it.
        Method::BranchAndBound(resume) => {
            require(resume.is_none(), "resume requires one response and no splits")?;
            let swaps_finished = run_swaps();
            heuristics::run_iterated_local_search(problem, pool, 0);
            match enumerate(EnumerationMode::Bounded) {
                Some(size) => UnfinishedWork::up_to_size(size, problem, swaps_finished),
                None => UnfinishedWork::none(),
            }
        }
        Method::Complete => finish_exact(enumerate(EnumerationMode::Complete)),
        Method::NormalSystems => {
            require_single_fit()?;
            finish_exact(enumerate(EnumerationMode::NormalSystems))
        }
        &Method::LamotteHocking { depth, modified } => {
            require_single_fit()?;
            let unfinished_size = search_lamotte_hocking(problem, pool, depth, modified)?;
            if modified { finish_heuristic() } else { finish_exact(unfinished_size) }
        }
        Method::Stepwise(options) => {
            let path = heuristics::run_stepwise(options, problem, execution);
            let uses_f_tests = options.f_tests.is_some();
            return build_stepwise_outcome(problem, pool, path, uses_f_tests, finish_heuristic());
        }
        Method::ForwardOrder => {
            require_single_fit()?;
            let path = heuristics::run_forward_order(problem, execution);
            let outcome = SearchOutcome::new(problem, pool, (Vec::new(), None), finish_heuristic());
            return Ok(SearchOutcome { path, ..outcome? });
        }
        &Method::Swap { seed } => {
            heuristics::run_iterated_local_search(problem, pool, seed);
            finish_heuristic()
        }
        &Method::RandomAdaptation { seed } => {
            heuristics::search_with_adaptation(problem, pool, seed);
            finish_heuristic()
        }
        &Method::RandomReturn { seed } => {
            heuristics::search_with_return(problem, pool, seed);
            finish_heuristic()
        }
    };
    SearchOutcome::new(problem, pool, pool.rank_subsets(), unfinished)
}
