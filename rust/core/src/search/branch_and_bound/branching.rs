//! The branching rule: which free term to decide next. It affects the speed of a search, never its
//! result.
//!
//! The *cost* of a term is the increase in RSS when it is removed from the node's full model, and
//! its *gain* is the decrease in RSS when it is added to the fixed terms. Branching on the largest
//! cost prunes the child that excludes the term soonest. The priority also includes the gain,
//! because an important term has a small cost while terms correlated with it are free.
//!
//! Near the root, where a good choice saves more work, the rule looks one step ahead: a term's
//! priority also includes the largest cost that remains after its removal. That separates groups of
//! collinear terms, which mask each other's costs.

use super::factorization::SubproblemFactorization;
use super::node::Node;
use super::perspective_bound::PerspectiveBound;
use crate::linalg::Vectors;
use crate::simd::{Simd, as_lanes, as_lanes_mut, splat};

/// The weight of the gain in the priority, and the cap on the gain in units of the error variance.
const GAIN_WEIGHT: f64 = 0.15;
const MAX_GAIN: f64 = 30.0;
/// A column with a larger variance inflation factor (VIF) is in a linear dependency, so its cost is
/// 0.
const DEPENDENCY_VIF: f64 = 1e12;
/// Up to this many dependencies are branched on first. Each doubles the number of subtrees.
const MAX_PRIORITIZED_DEPENDENCIES: usize = 8;
const DEPENDENCY_MULTIPLIER: f64 = 1e9;
/// The lookahead runs if the node's gap exceeds `MIN_LOOKAHEAD_GAP` times its highest priority, and
/// more than `MIN_LOOKAHEAD_DEPTH` terms may still be added.
const MIN_LOOKAHEAD_GAP: f64 = 4.0;
const MIN_LOOKAHEAD_DEPTH: usize = 6;
/// The weight of the lookahead cost, and the mean VIF below which the lookahead is skipped.
const LOOKAHEAD_WEIGHT: f64 = 0.5;
const MIN_LOOKAHEAD_VIF: f64 = 20.0;

#[derive(Default)]
pub(super) struct BranchingRule {
    /// Three vectors over the local columns: a multiplier of the priority; the priority, NaN unless
    /// the column is free; and scratch.
    vectors: Vectors,
    max_gain: f64,
    is_collinear: bool,
}

impl BranchingRule {
    pub fn prepare(&mut self, factorization: &SubproblemFactorization, row_count: usize) {
        let count = factorization.term_by_column.len();
        let variance =
            factorization.full_rss_bound().max(factorization.bias * factorization.root_rss)
                / row_count as f64;
        self.max_gain = if factorization.has_inverse { MAX_GAIN * variance } else { 1.0 };
        self.is_collinear = factorization.has_inverse && factorization.mean_vif > MIN_LOOKAHEAD_VIF;
        self.vectors.reset(3, count);
        self.vectors[0].fill(1.0);
        if factorization.has_inverse
            && factorization.count_dependencies(DEPENDENCY_VIF.recip())
                <= MAX_PRIORITIZED_DEPENDENCIES
        {
            for local_column in (0..count)
                .filter(|&local_column| factorization.compute_vif(local_column) > DEPENDENCY_VIF)
            {
                self.vectors[0]
                    [factorization.column_by_term[factorization.term_by_column[local_column]]] =
                    DEPENDENCY_MULTIPLIER;
            }
        }
    }

    /// Whether excluding this column removes a linear dependency, so that a new factorization would
    /// give stronger bounds.
    #[inline(always)]
    pub fn resolves_dependency(&self, local_column: usize) -> bool {
        self.vectors[0][local_column] == DEPENDENCY_MULTIPLIER
    }

    /// Returns the free term of highest priority. `gap` is the loss limit minus the node's lower
    /// bound.
    #[inline(always)]
    pub fn choose_term<S: Simd>(
        &mut self,
        simd: S,
        node: &Node,
        perspective: &PerspectiveBound,
        max_size: usize,
        gap: f64,
    ) -> usize {
        let mut max_priority = self.compute_priorities(simd, node, perspective);
        if self.is_collinear
            && gap > MIN_LOOKAHEAD_GAP * max_priority
            && max_size > node.fixed.len() + MIN_LOOKAHEAD_DEPTH
        {
            max_priority = self.add_lookahead_priorities(node);
        }
        let max_priority = splat(simd, max_priority);
        let mut local_column = 0;
        for (index, &priorities) in as_lanes(simd, &self.vectors[1]).iter().enumerate() {
            let hits = priorities.mask_ge(max_priority);
            let first_hit = index * S::F64_LANES + hits.trailing_zeros() as usize;
            local_column = if hits != 0 { first_hit } else { local_column };
        }
        node.factorization.term_by_column[local_column]
    }

    /// Adds the lookahead costs to the priorities, and returns the highest.
    #[cold]
    fn add_lookahead_priorities(&mut self, node: &Node) -> f64 {
        let (_, [priorities, row]) = self.vectors.split(1);
        let mut max_priority = 0.0;
        vectorized!(|simd| for local_column in
            (0..priorities.len()).filter(|&local_column| node.free_mask()[local_column] == 0.0)
        {
            let next_cost = node.factorization.inverse_gram.compute_max_score_after(
                simd,
                local_column,
                node.free_mask(),
                row,
            );
            priorities[local_column] += LOOKAHEAD_WEIGHT * next_cost;
            max_priority = priorities[local_column].max(max_priority);
        });
        max_priority
    }

    /// The free terms, lowest priority first.
    pub fn sort_free_terms(&mut self, node: &Node, perspective: &PerspectiveBound) -> Vec<usize> {
        vectorized!(|simd| self.compute_priorities(simd, node, perspective));
        let priority = |term: &usize| self.vectors[1][node.factorization.column_by_term[*term]];
        let mut terms: Vec<usize> = node.free_terms().collect();
        terms.sort_unstable_by(|a, b| priority(a).total_cmp(&priority(b)));
        terms
    }

    /// Returns the highest priority.
    #[inline(always)]
    fn compute_priorities<S: Simd>(
        &mut self,
        simd: S,
        node: &Node,
        perspective: &PerspectiveBound,
    ) -> f64 {
        let factorization = &node.factorization;
        let costs = if perspective.is_active {
            perspective.scores()
        } else {
            factorization.inverse_gram.scores()
        };
        let (constants, [priorities]) = self.vectors.split(1);
        let priorities = as_lanes_mut(simd, priorities);
        let count = priorities.len();
        let (costs, gains) = (
            &as_lanes(simd, costs)[..count],
            &as_lanes(simd, factorization.gram.scores())[..count],
        );
        let (multipliers, free_mask) = (
            &as_lanes(simd, constants.get(0))[..count],
            &as_lanes(simd, node.free_mask())[..count],
        );
        let zero = splat(simd, 0.0);
        let mut max_priority = zero;
        for i in 0..count {
            let gain = zero.max(gains[i]).min(splat(simd, self.max_gain));
            let priority = zero.max(costs[i]).add_product(splat(simd, GAIN_WEIGHT), gain);
            priorities[i] = free_mask[i].add_product(multipliers[i], priority);
            max_priority = max_priority.max(priorities[i]);
        }
        max_priority.reduce_max()
    }
}
