//! The depth-first traversal of one subproblem.
//!
//! A node carries the range of sizes at which its subtree may still hold a model that can enter the
//! solution pool. Each node goes through three steps, and is pruned once its range is empty:
//!
//! 1. `prune_size_range` shrinks the range from both ends with the lower bounds.
//! 2. `enumerate_small_subsets` finishes the smallest sizes, which add at most two free terms.
//! 3. The branching rule chooses a term, which is first fixed and then excluded.

use std::sync::atomic::{AtomicIsize, Ordering::Relaxed};

use super::branching::BranchingRule;
use super::node::{Inclusion, Node};
use super::perspective_bound::PerspectiveBound;
use super::press_bound::PressBounds;
use super::small_subsets::{SmallSubsetScan, TILE_ROWS};
use crate::search::evaluator::SubsetEvaluator;
use crate::search::problem::Problem;
use crate::search::request::{SizeRange, Subproblem};
use crate::search::screening::LossLimits;
use crate::search::solution_pool::SolutionPool;
use crate::simd::{Simd, as_lanes, splat};

/// The μ of `press_bound`: the weight of RSS in the bounds on PRESS for each size.
const PRESS_RSS_WEIGHT: f64 = 0.9;
/// Once a subtree has cost as much as this many factorizations, a new and smaller one is likely to
/// save time.
const BUDGET_IN_FACTORIZATIONS: u64 = 14;
/// If a thread is idle, a subtree is split after `operation_budget / IDLE_SPLIT_DIVISOR`
/// operations.
const IDLE_SPLIT_DIVISOR: u64 = 8;

/// One thread's state, reused from subproblem to subproblem.
pub(super) struct Traversal<'a> {
    problem: &'a Problem,
    pool: &'a SolutionPool<'a>,
    limits: LossLimits<'a>,
    evaluator: SubsetEvaluator<'a>,
    node: Node<'a>,
    perspective: PerspectiveBound,
    scan: SmallSubsetScan,
    branching_rule: BranchingRule,
    candidate: Vec<usize>,
    /// Whether sizes differ in their limits on RSS, so that bounds for each size can help.
    uses_size_bounds: bool,
    /// A lower bound on the loss at the current node, and one on loss − `rss_weight` × RSS.
    loss_bound: f64,
    excess_bound: f64,
    rss_weight: f64,
    /// The work so far, in operations on eight numbers, and the work after which a subtree is
    /// split.
    operation_count: u64,
    operation_budget: u64,
    /// The number of threads minus the number of pending and running tasks.
    idle_threads: &'a AtomicIsize,
    step_cost: u64,
    evaluated: u64,
    deferred: Vec<Subproblem>,
}

impl<'a> Traversal<'a> {
    pub fn new(
        problem: &'a Problem,
        pool: &'a SolutionPool<'a>,
        idle_threads: &'a AtomicIsize,
    ) -> Self {
        Self {
            problem,
            pool,
            limits: LossLimits::new(problem, pool),
            evaluator: SubsetEvaluator::new(problem),
            node: Node::new(problem),
            perspective: PerspectiveBound::default(),
            scan: SmallSubsetScan::default(),
            branching_rule: BranchingRule::default(),
            candidate: Vec::new(),
            uses_size_bounds: true,
            loss_bound: 0.0,
            excess_bound: 0.0,
            rss_weight: if problem.is_press() { PRESS_RSS_WEIGHT } else { 1.0 },
            operation_count: 0,
            operation_budget: 0,
            idle_threads,
            step_cost: 0,
            evaluated: 0,
            deferred: Vec::new(),
        }
    }

    /// Searches a subproblem, and returns its unvisited parts as new subproblems, deepest first.
    pub fn run(&mut self, subproblem: Subproblem) -> Vec<Subproblem> {
        let problem = self.problem;
        if !self.node.initialize(&subproblem, self.pool.execution) {
            return vec![subproblem];
        }
        let factorization = &self.node.factorization;
        let is_size_capped = *problem.sizes.end() < subproblem.fixed.len() + subproblem.free.len();
        self.uses_size_bounds = !problem.is_press() || problem.per_size || is_size_capped;
        self.perspective.is_active = false;
        if self.uses_size_bounds && subproblem.sizes.max > subproblem.fixed.len() + 2 {
            self.perspective.prepare(factorization);
        }
        self.scan.reset(factorization.term_by_column.len());
        self.branching_rule.prepare(factorization, problem.row_count());
        let press_cost = self.node.press_bounds.as_ref().map_or(0, PressBounds::step_cost);
        self.step_cost = (200 + factorization.term_by_column.len() + press_cost) as u64;
        self.operation_budget = BUDGET_IN_FACTORIZATIONS * factorization.estimate_cost();
        // Each term needs a direction of its own, except an ancestor that may be redundant.
        let redundant_count = problem.aliasing.count_possibly_redundant(&subproblem.free);
        let max_size = subproblem.sizes.max.min(
            subproblem.fixed.len() + factorization.response_coordinates.len() + redundant_count,
        );
        vectorized!(|simd| self.node.exclude_infeasible(simd));
        vectorized!(|simd| self.descend(simd, SizeRange { max: max_size, ..subproblem.sizes }));
        self.pool.execution.add_evaluated(std::mem::take(&mut self.evaluated));
        std::mem::take(&mut self.deferred)
    }

    /// The recursive call cannot be inlined, so it has to enter the instruction set again.
    #[inline(never)]
    fn descend<S: Simd>(&mut self, simd: S, sizes: SizeRange) {
        vectorized!(@enter simd, self.visit(simd, sizes));
    }

    /// Searches below the current node. Each iteration fixes one term, searches that child, and
    /// continues with the term excluded. The caller rewinds the node.
    #[inline(always)]
    fn visit<S: Simd>(&mut self, simd: S, mut sizes: SizeRange) {
        let count_at_entry = self.operation_count;
        let mut should_split = false;
        loop {
            self.operation_count += self.step_cost;
            self.evaluated += 1;
            if !self.prune_size_range(simd, &mut sizes)
                || !self.enumerate_small_subsets(simd, &mut sizes)
            {
                return;
            }
            if should_split || self.pool.execution.should_stop() {
                return self.defer(sizes);
            }
            let term = if self.node.factorization.root_rss <= self.limits.exact_fit_limit {
                // Every model here is an exact fit, so visit them in the tie-break order.
                self.node.free_terms().min().expect("sizes remain, so terms are free")
            } else {
                let gap =
                    self.limits.get_by_size(self.node.rank_surplus)[sizes.min] - self.loss_bound;
                self.branching_rule.choose_term(simd, &self.node, &self.perspective, sizes.max, gap)
            };
            let (checkpoint, loss_bound) = (self.node.checkpoint(), self.loss_bound);
            match self.node.include(simd, term) {
                Inclusion::Included => self.descend(simd, sizes),
                Inclusion::PrecisionLost if self.evaluate_candidate(&[]) => self.defer(sizes),
                Inclusion::PrecisionLost | Inclusion::Infeasible => {}
            }
            self.node.rewind(checkpoint);
            self.loss_bound = loss_bound;
            self.node.exclude(simd, term);
            let subtree_operations = self.operation_count - count_at_entry;
            should_split = subtree_operations > self.operation_budget
                || (subtree_operations > self.operation_budget / IDLE_SPLIT_DIVISOR
                    && self.idle_threads.load(Relaxed) > 0)
                || self
                    .branching_rule
                    .resolves_dependency(self.node.factorization.column_by_term[term]);
        }
    }

    /// Removes the sizes at either end that bounds rule out. Returns whether any remain.
    #[inline(always)]
    fn prune_size_range<S: Simd>(&mut self, simd: S, sizes: &mut SizeRange) -> bool {
        let (node, fixed_count) = (&self.node, self.node.fixed.len());
        sizes.min = sizes.min.max(fixed_count);
        sizes.max = sizes.max.min(fixed_count + node.free_count());
        if sizes.min > sizes.max {
            return false;
        }
        (self.loss_bound, self.excess_bound) = (node.factorization.full_rss_bound(), 0.0);
        // Exact fits have their PRESS set to the floor, whatever their leverages.
        if let Some(press_bounds) =
            node.press_bounds.as_ref().filter(|_| self.loss_bound > self.limits.exact_fit_limit)
        {
            self.loss_bound =
                self.loss_bound.max(press_bounds.compute_subtree_bound(&node.factorization));
            if !self.problem.per_size
                && self.loss_bound >= self.limits.get_by_size(node.rank_surplus)[sizes.min]
            {
                return false;
            }
            if self.uses_size_bounds {
                self.excess_bound =
                    press_bounds.compute_excess_bound(simd, &node.factorization, PRESS_RSS_WEIGHT);
            }
        }
        if self.perspective.is_active {
            self.perspective.update(
                simd,
                &node.factorization,
                node.free_mask(),
                node.free_blocks(),
            );
        }
        while !self.may_improve_pool(simd, sizes.max) {
            if sizes.max == sizes.min {
                return false;
            }
            sizes.max -= 1;
        }
        while sizes.min < sizes.max && !self.may_improve_pool(simd, sizes.min) {
            sizes.min += 1;
        }
        true
    }

    /// The RSS that a model of this size must stay below.
    #[inline(always)]
    fn get_rss_limit(&mut self, size: usize) -> f64 {
        let limit = self.limits.get_by_size(self.node.rank_surplus)[size];
        if self.excess_bound > 0.0 { (limit - self.excess_bound) / self.rss_weight } else { limit }
    }

    /// Whether the subtree may hold a model of this size that can enter the pool.
    #[inline(always)]
    fn may_improve_pool<S: Simd>(&mut self, simd: S, size: usize) -> bool {
        let limit = self.limits.get_by_size(self.node.rank_surplus)[size];
        if self.loss_bound >= limit
            || (limit <= self.limits.exact_fit_limit && self.loses_every_tie(size))
        {
            return false;
        }
        if !self.uses_size_bounds {
            return true;
        }
        let (added_count, limit) = (size - self.node.fixed.len(), self.get_rss_limit(size));
        if self.perspective.is_active && self.perspective.exceeds_limit(simd, added_count, limit) {
            return false;
        }
        self.count_required_terms(simd, limit) <= added_count
    }

    /// The number of free terms whose removal alone would raise the full model's RSS to `limit`.
    /// Every model below the limit contains all of them.
    #[inline(always)]
    fn count_required_terms<S: Simd>(&self, simd: S, limit: f64) -> usize {
        let factorization = &self.node.factorization;
        let gap = splat(simd, limit - factorization.full_rss_bound());
        let mut count = 0;
        for (&cost, &free_mask) in as_lanes(simd, factorization.inverse_gram.scores())
            .iter()
            .zip(as_lanes(simd, self.node.free_mask()))
        {
            count += (cost + free_mask).mask_ge(gap).count_ones();
        }
        count as usize
    }

    /// Whether even an exact fit with the lowest term indices in this subtree loses the tie-break.
    #[cold]
    fn loses_every_tie(&mut self, size: usize) -> bool {
        let mut terms: Vec<usize> = self.node.free_terms().collect();
        terms.sort_unstable();
        terms.truncate(size - self.node.fixed.len());
        terms.extend(&self.node.fixed);
        terms.sort_unstable();
        let shape = self.problem.get_min_shape(size, self.node.rank_surplus);
        self.pool.dominates_exact_fit(&terms, shape.rank)
    }

    /// Examines all models with at most two free terms, where that is cheaper than branching.
    /// Returns whether any sizes remain.
    #[inline(always)]
    fn enumerate_small_subsets<S: Simd>(&mut self, simd: S, sizes: &mut SizeRange) -> bool {
        let fixed_count = self.node.fixed.len();
        if sizes.min == fixed_count {
            let mut loss_bound = self.node.factorization.fixed_rss_bound();
            let limit = self.limits.get_by_size(self.node.rank_surplus)[fixed_count];
            if let Some(press_bounds) =
                self.node.press_bounds.as_ref().filter(|_| loss_bound > self.limits.exact_fit_limit)
            {
                loss_bound =
                    press_bounds.compute_fixed_bound(simd, &self.node.factorization, limit);
            }
            let is_candidate = loss_bound == 0.0 || loss_bound < limit;
            if is_candidate && !self.evaluate_candidate(&[]) {
                return false;
            }
            sizes.min += 1;
        }
        // A scan bounds only RSS, so for PRESS it is useful only if it finishes the node.
        let is_scan_useful = self.node.press_bounds.is_none()
            || (self.uses_size_bounds && sizes.max <= fixed_count + 2);
        if !is_scan_useful || self.node.free_blocks().next().is_some() {
            return sizes.min <= sizes.max;
        }
        let free_count = self.node.free_count() as u64;
        if sizes.min == fixed_count + 1 && sizes.min <= sizes.max {
            self.evaluated += free_count;
            if self.set_gain_threshold(simd, fixed_count + 1) {
                self.evaluate_singles();
            }
            sizes.min += 1;
        }
        if sizes.min == fixed_count + 2 && sizes.min <= sizes.max {
            self.evaluated += free_count * (free_count - 1) / 2;
            self.scan_pairs(simd);
            sizes.min += 1;
        }
        sizes.min <= sizes.max
    }

    #[inline(always)]
    fn set_gain_threshold<S: Simd>(&mut self, simd: S, size: usize) -> bool {
        let gain = self.node.factorization.fixed_rss_bound() - self.get_rss_limit(size);
        self.scan.set_gain_threshold(
            simd,
            &self.node.factorization.gram,
            self.node.free_mask(),
            gain,
        )
    }

    #[cold]
    fn evaluate_singles(&mut self) {
        let size = self.node.fixed.len() + 1;
        for local_column in (0..self.node.factorization.term_by_column.len()).rev() {
            if self.scan.is_candidate_single(local_column) && !self.pool.execution.is_interrupted()
            {
                self.evaluate_candidate(&[self.node.factorization.term_by_column[local_column]]);
                vectorized!(|simd| self.set_gain_threshold(simd, size));
            }
        }
    }

    #[inline(always)]
    fn scan_pairs<S: Simd>(&mut self, simd: S) {
        self.set_gain_threshold(simd, self.node.fixed.len() + 2);
        let end =
            self.node.free_mask().iter().rposition(|&mask| mask == 0.0).map_or(0, |last| last + 1);
        self.operation_count +=
            (end * end * (self.node.factorization.gram.depth() + 4) / 24) as u64;
        let mut from = 0;
        while let Some(first) =
            self.scan.find_candidate_tile(simd, &self.node.factorization.gram, from, end)
        {
            from = first + TILE_ROWS;
            self.evaluate_pairs(first..from.min(end));
        }
    }

    #[cold]
    fn evaluate_pairs(&mut self, rows: std::ops::Range<usize>) {
        let size = self.node.fixed.len() + 2;
        for row in rows {
            self.scan.load_row(&self.node.factorization.gram, row);
            for local_column in 0..row {
                if self.scan.is_candidate_pair(row, local_column) {
                    let term_by_column = &self.node.factorization.term_by_column;
                    self.evaluate_candidate(&[term_by_column[row], term_by_column[local_column]]);
                    vectorized!(|simd| self.set_gain_threshold(simd, size));
                }
            }
        }
    }

    /// Refits the fixed terms with `added_terms`, for the pool. Returns false if no superset can
    /// enter it.
    #[cold]
    fn evaluate_candidate(&mut self, added_terms: &[usize]) -> bool {
        let (terms, candidate) = (&self.problem.terms, &mut self.candidate);
        candidate.clear();
        candidate.extend(self.node.fixed.iter().chain(added_terms));
        candidate.sort_unstable();
        let shape = self.problem.get_min_shape(candidate.len(), self.node.rank_surplus);
        if shape.term_count > *self.problem.sizes.end() || shape.rank > self.problem.max_rank {
            return false;
        }
        let limit = self.limits.get_by_size(self.node.rank_surplus)[shape.term_count];
        let admits_only_exact_fits = limit <= self.limits.exact_fit_limit;
        if !terms.is_feasible(candidate)
            || (admits_only_exact_fits && self.pool.dominates_exact_fit(candidate, shape.rank))
        {
            return true;
        }
        self.operation_count +=
            (500 + shape.rank.pow(2) * (self.problem.space().width() / 4 + 8)) as u64;
        self.pool.evaluate_and_insert(candidate, &mut self.evaluator)
    }

    /// Turns the current node into a new subproblem, for this or another thread.
    #[cold]
    fn defer(&mut self, sizes: SizeRange) {
        let node = &self.node;
        let sizes = SizeRange { min: sizes.min.max(node.fixed.len()), ..sizes };
        if sizes.min > sizes.max {
            return;
        }
        // Terms that will be decided first go last, where the scans of pairs can skip them.
        let free = self.branching_rule.sort_free_terms(node, &self.perspective);
        self.operation_count += self.operation_budget / 16;
        let (fixed, loss_bound) = (node.fixed.clone(), self.loss_bound);
        self.deferred.push(Subproblem { fixed, free, sizes, loss_bound });
    }
}
