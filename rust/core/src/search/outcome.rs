//! The result of a search: the ranked subsets, and what is proven about them.

use super::evaluator::{Redundancy, SubsetEvaluator};
use super::problem::Problem;
use super::request::{ResumeState, Subproblem};
use super::solution_pool::{RankedSubset, SolutionPool};
use crate::Result;
use crate::criteria::CriterionContext;
use crate::dependencies::Dependency;

/// A model on a stepwise path, and the p-value of the move that led to it; NaN without tests.
#[derive(Debug, Clone)]
pub struct PathStep {
    pub terms: Vec<usize>,
    pub p_value: f64,
}

#[derive(Debug, Clone)]
pub struct SearchOutcome {
    /// Best first; for a search per size, by size and then best first.
    pub subsets: Vec<RankedSubset>,
    /// The index of the best subset. For RSS it is the one of lowest BIC.
    pub best_index: Option<usize>,
    /// Whether it is certain that no unexamined subset belongs in the ranking.
    pub proven: bool,
    /// Whether the method ran to its end.
    pub finished: bool,
    /// The optimality gap: how far the criterion might still improve, overall or at the size where
    /// that is largest.
    pub gap: f64,
    /// The ranking is proven for all subsets of at most this many terms.
    pub proven_size: Option<usize>,
    /// Whether the forward-and-swap search behind an unproven result ran to its end.
    pub swaps_finished: bool,
    pub evaluated: u64,
    /// The loss floor in the original units: the RSS that is reported for an exact fit.
    pub rss_floor: f64,
    pub criterion_context: CriterionContext,
    pub dependencies: Vec<Dependency>,
    /// The path of a stepwise search, with each model's RSS and criterion.
    pub path: Vec<(PathStep, f64, f64)>,
    /// The state from which a branch and bound can continue.
    pub resume: ResumeState,
}

/// What a search method returns: a description of the subsets that it did not examine.
pub(super) struct UnfinishedWork {
    /// For each size, a lower bound on the loss of the unexamined models, if there are any.
    pub bounds: Vec<f64>,
    pub open_subproblems: Vec<Subproblem>,
    pub swaps_finished: bool,
    /// For a heuristic, whether it ran to its end. `None` for an exact method.
    pub heuristic_finished: Option<bool>,
}

impl UnfinishedWork {
    pub fn none() -> Self {
        Self {
            bounds: Vec::new(),
            open_subproblems: Vec::new(),
            swaps_finished: true,
            heuristic_finished: None,
        }
    }

    pub fn up_to_size(size: usize, problem: &Problem, swaps_finished: bool) -> Self {
        Self { bounds: vec![problem.min_loss; size + 1], swaps_finished, ..Self::none() }
    }

    pub fn for_heuristic(problem: &Problem, finished: bool) -> Self {
        Self {
            heuristic_finished: Some(finished),
            ..Self::up_to_size(*problem.sizes.end(), problem, true)
        }
    }
}

impl SearchOutcome {
    pub(super) fn new(
        problem: &Problem,
        pool: &SolutionPool,
        (mut subsets, best_index): (Vec<RankedSubset>, Option<usize>),
        unfinished: UnfinishedWork,
    ) -> Result<Self> {
        if subsets.is_empty() {
            pool.execution.check_interrupt()?;
        }
        if !problem.dependencies.is_empty()
            || problem.space().column_count() >= problem.dimensions()
        {
            mark_equivalents(problem, &mut subsets);
        }
        let unproven_sizes = pool.find_unproven_sizes(&unfinished.bounds);
        let proven_size = match unproven_sizes.first() {
            Some(&(size, _)) => size.checked_sub(1),
            None => Some(*problem.sizes.end()),
        };
        Ok(Self {
            subsets,
            best_index,
            proven: unproven_sizes.is_empty() && unfinished.heuristic_finished.is_none(),
            finished: unfinished.heuristic_finished.unwrap_or(unproven_sizes.is_empty()),
            gap: unproven_sizes.iter().fold(0.0, |gap, &(_, improvement)| improvement.max(gap)),
            proven_size: proven_size.filter(|_| unfinished.heuristic_finished.is_none()),
            swaps_finished: unfinished.swaps_finished,
            evaluated: pool.execution.progress().evaluated,
            rss_floor: problem.loss_floor * problem.loss_scale,
            criterion_context: problem.criterion_context.clone(),
            dependencies: problem.dependencies.clone(),
            path: Vec::new(),
            resume: ResumeState {
                open_subproblems: unfinished.open_subproblems,
                incumbents: pool.list_incumbents(),
            },
        })
    }
}

/// Refits the models of a stepwise path. The ranking holds the best of them or, if F tests drove
/// the path, the last ones in reverse order.
pub(super) fn build_stepwise_outcome(
    problem: &Problem,
    pool: &SolutionPool,
    path: Vec<PathStep>,
    uses_f_tests: bool,
    unfinished: UnfinishedWork,
) -> Result<SearchOutcome> {
    let (mut evaluator, mut evaluated_path, mut final_models) =
        (SubsetEvaluator::new(problem), Vec::new(), Vec::new());
    for step in path.into_iter().rev() {
        let Some((losses, redundancy)) = evaluator.evaluate_subset(&step.terms) else {
            evaluated_path.push((step, f64::NAN, f64::NAN));
            continue;
        };
        let subset = RankedSubset::new(problem, step.terms.clone(), losses);
        evaluated_path.push((step, subset.rss, subset.criterion_value));
        if redundancy != Redundancy::None {
            continue;
        }
        pool.insert(&subset.terms, losses);
        let is_eligible =
            final_models.len() < problem.top && problem.sizes.contains(&subset.terms.len());
        if is_eligible
            && final_models.iter().all(|other: &RankedSubset| other.terms != subset.terms)
        {
            final_models.push(subset);
        }
        if pool.execution.is_interrupted() && !final_models.is_empty() {
            break;
        }
    }
    evaluated_path.reverse();
    let ranking = if uses_f_tests { (final_models, Some(0)) } else { pool.rank_subsets() };
    Ok(SearchOutcome {
        path: evaluated_path,
        ..SearchOutcome::new(problem, pool, ranking, unfinished)?
    })
}

fn mark_equivalents(problem: &Problem, subsets: &mut [RankedSubset]) {
    // Equivalent models have equal scores, so they are close together in the ranking.
    const MAX_COMPARISONS: usize = 32;
    let mut evaluator = SubsetEvaluator::new(problem);
    let mut distinct_indices: Vec<usize> = Vec::new();
    for index in 0..subsets.len() {
        let subset = &subsets[index];
        let equivalent_index =
            distinct_indices.iter().rev().take(MAX_COMPARISONS).copied().find(|&other| {
                subsets[other].rank == subset.rank
                    && (subsets[other].rss - subset.rss).abs() <= 1e-4 * subset.rss
                    && evaluator.have_same_span(&subset.terms, &subsets[other].terms)
            });
        subsets[index].equivalent_index = equivalent_index;
        distinct_indices.extend(equivalent_index.is_none().then_some(index));
    }
}
