//! Forward selection followed by swaps, which supplies the initial incumbents of an exact search.

use super::local_search::CurrentModel;
use crate::search::evaluator::SubsetEvaluator;
use crate::search::problem::Problem;
use crate::search::solution_pool::SolutionPool;

/// A search for the overall best tries swaps at this many sizes past the best so far.
const MAX_SIZES_PAST_BEST: usize = 5;
/// With at most this many terms, swaps by PRESS at every size cost more than they save in the tree.
const MAX_TERMS_WITHOUT_PRESS_SWAPS: usize = 50;

/// Submits to the pool the forward path, the local optimum under swaps from each of its models, and
/// the local optimum under additions, removals and swaps. Returns false if `should_stop` ended it
/// early.
pub(crate) fn run_forward_and_swap(
    problem: &Problem,
    pool: &SolutionPool,
    should_stop: &dyn Fn() -> bool,
) -> bool {
    let mut evaluator = SubsetEvaluator::new(problem);
    let Some(mut path) = CurrentModel::from_forced_terms(problem, pool.execution) else {
        return true;
    };
    if problem.aliasing.is_possible && !problem.per_size {
        submit_stepwise_optimum(path.clone(), problem, pool, &mut evaluator, should_stop);
    }
    // Refits are costly, so a search for the overall best runs them last, best model first.
    let mut candidates: Vec<(f64, Vec<usize>)> = Vec::new();
    let (mut best_score, mut best_terms) = (f64::INFINITY, path.terms.clone());
    let mut local_optimum = path.clone();
    let swaps_every_size =
        !problem.is_press() || problem.terms.count() > MAX_TERMS_WITHOUT_PRESS_SWAPS;
    loop {
        if problem.sizes.contains(&path.size()) {
            let mut best_at_size = (path.compute_score(), path.terms.clone());
            let is_near_best =
                best_score.is_infinite() || path.size() <= best_terms.len() + MAX_SIZES_PAST_BEST;
            if problem.per_size || (is_near_best && swaps_every_size) {
                // Extending the previous local optimum often leads to a different optimum than the
                // path does.
                let has_grown = local_optimum.size() + 1 == path.size()
                    && local_optimum.add_best_term(&[]).is_some();
                if has_grown && local_optimum.terms != path.terms {
                    local_optimum.run_local_search(false, should_stop);
                    best_at_size = (local_optimum.compute_score(), local_optimum.terms.clone());
                }
                let mut restart = path.clone();
                restart.run_local_search(false, should_stop);
                if restart.compute_score() <= best_at_size.0 {
                    best_at_size = (restart.compute_score(), restart.terms.clone());
                    local_optimum = restart;
                }
            }
            if best_at_size.0 < best_score {
                (best_score, best_terms) = best_at_size.clone();
            }
            if problem.per_size {
                pool.evaluate_and_insert(&best_at_size.1, &mut evaluator);
            } else {
                candidates.push(best_at_size);
            }
        }
        if path.size() >= *problem.sizes.end() || should_stop() || path.add_best_term(&[]).is_none()
        {
            break;
        }
    }
    if !problem.per_size && best_score.is_finite() && local_optimum.set_terms(&best_terms) {
        local_optimum.run_local_search(true, should_stop);
        candidates.push((local_optimum.compute_score(), local_optimum.terms));
    }
    candidates.sort_by(|a, b| a.0.total_cmp(&b.0));
    for (_, terms) in candidates.iter().take(problem.top + MAX_SIZES_PAST_BEST) {
        if pool.evaluate_and_insert(terms, &mut evaluator) && should_stop() {
            break;
        }
    }
    !should_stop()
}

/// Swaps among blocks are costly, and those at every size may not reach the best size before
/// `should_stop`. Additions and removals reach it first, and swaps then run at that size alone.
fn submit_stepwise_optimum(
    mut model: CurrentModel,
    problem: &Problem,
    pool: &SolutionPool,
    evaluator: &mut SubsetEvaluator,
    should_stop: &dyn Fn() -> bool,
) {
    // Rounding could otherwise make two nearly singular models alternate.
    let mut best_score = f64::INFINITY;
    while !should_stop() && model.size() < *problem.sizes.end() {
        best_score = best_score.min(model.compute_improvement_threshold());
        let mut moves = model.list_removals();
        moves.extend(model.find_best_addition(&[]));
        if model.apply_best_move(moves, best_score).is_none() {
            break;
        }
    }
    pool.evaluate_and_insert(&model.terms, evaluator);
    model.run_local_search(true, should_stop);
    pool.evaluate_and_insert(&model.terms, evaluator);
}
