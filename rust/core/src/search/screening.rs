//! Screening: rejects a subset from a lower bound on its loss, without a refit.
//!
//! [`LossLimits`] converts the cutoffs of the solution pool into limits on the loss, so that the
//! searches need not know the criterion. [`CandidateScreen`] applies those limits to one subset at
//! a time.

use super::evaluator::SubsetEvaluator;
use super::problem::Problem;
use super::solution_pool::SolutionPool;
use crate::criteria::{Criterion, ModelShape};
use crate::execution::ExecutionContext;

/// The largest error of a refit in the norm of the residuals of a unit-norm response.
pub(super) const QR_RESIDUAL_ERROR: f64 = 2e-15;

/// One thread's cache of the pool's cutoffs, as upper limits on the loss.
pub(crate) struct LossLimits<'a> {
    problem: &'a Problem,
    pool: &'a SolutionPool<'a>,
    version: Option<u64>,
    cutoffs: Vec<f64>,
    /// Indexed by rank − terms + `max_deficit`, then by size. Rows are filled on demand.
    table: Vec<Vec<f64>>,
    max_deficit: isize,
    /// A limit up to this admits exact fits only, so the tie-break order decides.
    pub exact_fit_limit: f64,
}

impl<'a> LossLimits<'a> {
    pub fn new(problem: &'a Problem, pool: &'a SolutionPool<'a>) -> Self {
        let exact_fit_limit =
            add_margin(problem, problem.loss_floor * (1.0 + problem.tie_tolerance));
        let (cutoffs, table) = (Vec::new(), Vec::new());
        let max_deficit = problem.aliasing.max_deficit as isize;
        Self { problem, pool, version: None, cutoffs, table, max_deficit, exact_fit_limit }
    }

    /// For each size, the loss that a subset must stay below to enter the pool, if its rank exceeds
    /// its size by `rank_surplus` or more. It is −∞ where no subset can enter.
    #[inline(always)]
    pub fn get_by_size(&mut self, rank_surplus: isize) -> &[f64] {
        let row_index = (rank_surplus + self.max_deficit).max(0) as usize;
        let is_current = self.version == Some(self.pool.version());
        if !is_current || self.table.get(row_index).is_none_or(Vec::is_empty) {
            self.refresh(row_index, is_current);
        }
        &self.table[row_index]
    }

    #[cold]
    fn refresh(&mut self, row_index: usize, is_current: bool) {
        let (problem, max_deficit) = (self.problem, self.max_deficit);
        if !is_current {
            self.version = Some(self.pool.version());
            let previous_cutoffs = std::mem::replace(&mut self.cutoffs, self.pool.cutoffs());
            let changes =
                self.cutoffs.iter().zip(previous_cutoffs).enumerate().filter(|c| *c.1.0 != c.1.1);
            for (size, (&cutoff, _)) in changes {
                for (rank_surplus, row) in
                    (-max_deficit..).zip(&mut self.table).filter(|r| !r.1.is_empty())
                {
                    row[size] = compute_limit(problem, cutoff, size, rank_surplus);
                }
            }
        }
        if self.table.len() <= row_index {
            self.table.resize(row_index + 1, Vec::new());
        }
        if self.table[row_index].is_empty() {
            let (cutoffs, rank_surplus) =
                (self.cutoffs.iter().enumerate(), row_index as isize - max_deficit);
            self.table[row_index]
                .extend(cutoffs.map(|(size, &c)| compute_limit(problem, c, size, rank_surplus)));
        }
    }
}

fn compute_limit(problem: &Problem, cutoff: f64, size: usize, rank_surplus: isize) -> f64 {
    let shape = problem.get_min_shape(size, rank_surplus);
    let best_possible =
        problem.compute_score(problem.loss_floor / (1.0 + problem.tie_tolerance), shape);
    if best_possible.is_infinite() || best_possible > cutoff {
        f64::NEG_INFINITY
    } else if cutoff.is_infinite() {
        f64::INFINITY
    } else {
        // Cp adds the loss to numbers of the order of the rows, which can round it away.
        let rounding = 8.0 * f64::EPSILON * problem.row_count() as f64;
        let cutoff = if problem.criterion == Criterion::Cp { cutoff + rounding } else { cutoff };
        let loss = problem.criterion.invert_score(cutoff, shape, &problem.criterion_context);
        add_margin(problem, problem.loss_floor.max(loss / problem.loss_scale))
    }
}

/// Widens a limit by the tie tolerance, and by the rounding errors of the refit and of the
/// criterion.
fn add_margin(problem: &Problem, loss: f64) -> f64 {
    ((loss * (1.0 + 2.0 * problem.tie_tolerance)).sqrt() + QR_RESIDUAL_ERROR).powi(2)
}

/// The relative error allowed for a loss that results from many updates.
const ESTIMATE_ERROR: f64 = 1e-6;

/// Refits the subsets whose loss bound is below their limit, and inserts them into the pool.
pub(crate) struct CandidateScreen<'a> {
    problem: &'a Problem,
    pool: &'a SolutionPool<'a>,
    limits: LossLimits<'a>,
    evaluator: SubsetEvaluator<'a>,
    sorted_terms: Vec<usize>,
    last_estimated: Option<Vec<usize>>,
}

impl<'a> CandidateScreen<'a> {
    pub fn new(problem: &'a Problem, pool: &'a SolutionPool<'a>) -> Self {
        let (limits, evaluator) = (LossLimits::new(problem, pool), SubsetEvaluator::new(problem));
        Self { problem, pool, limits, evaluator, sorted_terms: Vec::new(), last_estimated: None }
    }

    pub fn execution(&self) -> &'a ExecutionContext {
        self.pool.execution
    }

    /// The loss that a subset of this shape, or of higher rank, must stay below.
    #[inline(always)]
    pub fn get_limit(&mut self, shape: ModelShape) -> f64 {
        if !self.problem.sizes.contains(&shape.term_count) {
            return f64::NEG_INFINITY;
        }
        let rank_surplus = shape.rank as isize - shape.term_count as isize;
        let limit = self.limits.get_by_size(rank_surplus)[shape.term_count];
        let admits_only_exact_fits = 0.0 < limit && limit <= self.limits.exact_fit_limit;
        if admits_only_exact_fits && self.loses_every_tie(shape.term_count, rank_surplus) {
            f64::NEG_INFINITY
        } else {
            limit
        }
    }

    #[cold]
    fn loses_every_tie(&self, size: usize, rank_surplus: isize) -> bool {
        let shape = self.problem.get_min_shape(size, rank_surplus);
        self.pool.dominates_exact_fit(&(0..shape.term_count).collect::<Vec<_>>(), shape.rank)
    }

    /// Submits `terms`, in any order, with lower bounds on their rank and loss. Returns false if
    /// neither they nor any superset can enter the pool.
    #[inline(always)]
    pub fn submit(&mut self, terms: &[usize], shape: ModelShape, loss_bound: f64) -> bool {
        loss_bound >= self.get_limit(shape) || self.evaluate(terms)
    }

    /// Submits `terms` with an approximate loss. This serves the heuristics, which often revisit a
    /// subset.
    pub fn submit_estimate(&mut self, terms: &[usize], shape: ModelShape, loss: f64) {
        if self.last_estimated.as_deref() != Some(terms) {
            self.last_estimated = Some(terms.to_vec());
            let loss_bound = loss * (1.0 - ESTIMATE_ERROR) - self.problem.loss_floor;
            self.submit(terms, shape, loss_bound);
        }
    }

    #[cold]
    fn evaluate(&mut self, terms: &[usize]) -> bool {
        terms.clone_into(&mut self.sorted_terms);
        self.sorted_terms.sort_unstable();
        !self.problem.terms.is_feasible(&self.sorted_terms)
            || self.pool.evaluate_and_insert(&self.sorted_terms, &mut self.evaluator)
    }
}
