//! LaMotte and Hocking's search, which deletes terms from the full model.
//!
//! With A = (X'X)⁻¹ and slopes b, deleting the set D raises RSS by b_D' (A_DD)⁻¹ b_D, its *cost*.
//! Order the terms by decreasing cost of deleting each alone. The *prefix* of a set is its first
//! few terms, and a *group* is every set with the same prefix. No set costs less than its prefix,
//! so the groups are visited by increasing cost of their prefixes, until one cost exceeds the loss
//! limit.

use super::sweep::SweepStack;
use crate::criteria::ModelShape;
use crate::error::require;
use crate::linalg::{Vectors, add_multiple};
use crate::search::problem::Problem;
use crate::search::screening::CandidateScreen;
use crate::search::solution_pool::SolutionPool;
use crate::subset_qr::SubsetQr;
use crate::{Error, Result};

const MAX_GROUPS: f64 = 2e7;

struct DeletionSearch<'a> {
    problem: &'a Problem,
    screen: CandidateScreen<'a>,
    /// The terms that are not forced, and the first local column of each.
    terms: Vec<usize>,
    column_offsets: Vec<usize>,
    sweeps: SweepStack,
    /// The indices in `terms` of the deleted terms, and their number of columns.
    deleted: Vec<usize>,
    depth: usize,
}

/// Visits the sizes from the largest down, and returns the largest that it did not finish.
///
/// With `is_greedy`, this is the modified search: of each group it visits only the set that greedy
/// deletion reaches, so it is not exact.
pub(crate) fn search_lamotte_hocking(
    problem: &Problem,
    pool: &SolutionPool,
    prefix_size: usize,
    is_greedy: bool,
) -> Result<Option<usize>> {
    let structure = &problem.terms;
    let mut free: Vec<usize> =
        (0..structure.count()).filter(|t| !structure.forced.contains(t)).collect();
    let mut single_deletions = DeletionSearch::new(problem, pool, free.clone())?;
    let mut costs = vec![0.0; structure.count()];
    (0..free.len())
        .for_each(|index| costs[free[index]] = single_deletions.compute_rss_without(index));
    free.sort_by(|&a, &b| costs[b].total_cmp(&costs[a]));
    let (free_count, mut search) = (free.len(), DeletionSearch::new(problem, pool, free)?);

    for size in problem.sizes.clone().rev() {
        let deletion_count = structure.count() - size;
        let prefix_size = prefix_size.min(deletion_count);
        // A prefix must leave enough later terms for the rest of its set.
        let end_index = free_count - (deletion_count - prefix_size);
        let group_count: f64 =
            (0..prefix_size).map(|i| (end_index - i) as f64 / (i + 1) as f64).product();
        require(group_count <= MAX_GROUPS, "depth gives more than 20 million groups. Lower it")?;
        let mut prefixes = Vec::new();
        search.set_deleted(&[]);
        search.for_each_completion(prefix_size, end_index, &mut |state| {
            prefixes.push((state.rss(), state.deleted.clone()))
        });
        prefixes.sort_by(|a, b| a.0.total_cmp(&b.0));
        for (rss, prefix) in prefixes {
            let min_rank =
                structure.compute_shape(&structure.forced).rank + size - structure.forced.len();
            if rss >= search.screen.get_limit(ModelShape { term_count: size, rank: min_rank })
                || search.should_stop()
            {
                break;
            }
            search.set_deleted(&prefix);
            match (prefix_size == deletion_count, is_greedy) {
                (true, _) => search.submit(),
                (false, true) => search.descend_greedily(deletion_count),
                (false, false) => search.for_each_completion(
                    deletion_count,
                    free_count,
                    &mut DeletionSearch::submit,
                ),
            }
        }
        if search.should_stop() {
            return Ok(Some(size));
        }
    }
    Ok(None)
}

impl<'a> DeletionSearch<'a> {
    /// Eliminates in [A b; b' −RSS], whose last diagonal entry is then minus the RSS after the
    /// deletions. A is biased as in the factorization of the branch and bound, so that this RSS is
    /// a lower bound.
    fn new(problem: &'a Problem, pool: &'a SolutionPool, terms: Vec<usize>) -> Result<Self> {
        let (structure, space) = (&problem.terms, problem.space());
        let columns = structure.list_columns(&[&structure.forced[..], &terms].concat());
        let mut qr = SubsetQr::new(space);
        qr.factor(&columns).map_err(|column| Error::Aliased { column })?;
        let column_count = structure.compute_shape(&terms).rank;
        let forced_column_count = columns.len() - column_count;
        let mut matrix = Vectors::zeros(column_count + 1, column_count + 1);
        let mut padded = matrix[0].to_vec();
        for k in forced_column_count..columns.len() {
            padded[..column_count].copy_from_slice(&qr.inverse_column(k)[forced_column_count..]);
            vectorized!(|simd| for row in 0..=k - forced_column_count {
                add_multiple(simd, &mut matrix[row], padded[row], &padded);
            });
        }
        let mean_vif =
            (0..column_count).map(|j| matrix[j][j]).sum::<f64>() / column_count.max(1) as f64;
        let bias = f64::EPSILON
            * column_count as f64
            * (column_count as f64 + 4.0 + 4.0 * mean_vif.sqrt());
        matrix[column_count][column_count] = bias - qr.compute_rss();
        for (j, &slope) in qr.compute_slopes()[forced_column_count..].iter().enumerate() {
            (matrix[j][column_count], matrix[column_count][j]) = (slope, slope);
            matrix[j][j] *= 1.0 + bias;
        }
        let column_offsets = structure.compute_column_offsets(&terms);
        let (screen, sweeps) = (CandidateScreen::new(problem, pool), SweepStack::new(matrix));
        Ok(Self { problem, screen, terms, column_offsets, sweeps, deleted: Vec::new(), depth: 0 })
    }

    fn should_stop(&self) -> bool {
        self.screen.execution().should_stop()
    }

    /// A lower bound on the current RSS. After a pivot lost its precision, the last valid RSS is
    /// used.
    fn rss(&self) -> f64 {
        -(0..=self.depth)
            .rev()
            .find_map(|depth| self.sweeps.get_response_entry(depth))
            .unwrap_or(0.0)
    }

    /// Afterwards only the indices from `first_deletable` on can be deleted.
    fn delete(&mut self, index: usize, first_deletable: usize) {
        let (local_columns, end) =
            (self.column_offsets[index]..self.column_offsets[index + 1], self.terms.len());
        for local_column in local_columns.clone() {
            let kept = match first_deletable < end {
                true => {
                    self.column_offsets[first_deletable].min(local_column + 1)
                        ..self.column_offsets[end]
                }
                false => local_column + 1..local_columns.end,
            };
            self.sweeps.eliminate(self.depth, local_column, kept);
            self.depth += 1;
        }
        self.deleted.push(index);
    }

    fn undo_deletion(&mut self) {
        self.depth -= self
            .deleted
            .pop()
            .map_or(0, |last| self.column_offsets[last + 1] - self.column_offsets[last]);
    }

    fn set_deleted(&mut self, indices: &[usize]) {
        while !indices.starts_with(&self.deleted) {
            self.undo_deletion();
        }
        indices[self.deleted.len()..].iter().for_each(|&index| self.delete(index, index + 1));
    }

    /// The RSS if the term at `index` were also deleted.
    fn compute_rss_without(&mut self, index: usize) -> f64 {
        self.screen.execution().add_evaluated(1);
        self.delete(index, usize::MAX);
        let rss = self.rss();
        self.undo_deletion();
        rss
    }

    /// Calls `visit` for every extension of the deleted set to `deletion_count` terms, with indices
    /// below `end_index`.
    fn for_each_completion(
        &mut self,
        deletion_count: usize,
        end_index: usize,
        visit: &mut impl FnMut(&mut Self),
    ) {
        let remaining_count = deletion_count - self.deleted.len();
        if remaining_count == 0 {
            self.screen.execution().add_evaluated(1);
            return visit(self);
        }
        for index in self.deleted.last().map_or(0, |last| last + 1)..=end_index - remaining_count {
            if self.should_stop() {
                return;
            }
            self.delete(index, if remaining_count > 1 { index + 1 } else { usize::MAX });
            self.for_each_completion(deletion_count, end_index, visit);
            self.undo_deletion();
        }
    }

    fn descend_greedily(&mut self, deletion_count: usize) {
        let (prefix_size, first) =
            (self.deleted.len(), self.deleted.last().map_or(0, |last| last + 1));
        let mut candidates: Vec<usize> = (first..self.terms.len()).collect();
        while self.deleted.len() < deletion_count {
            let rss_values =
                candidates.iter().map(|&index| self.compute_rss_without(index)).enumerate();
            let best = rss_values
                .min_by(|a, b| a.1.total_cmp(&b.1))
                .expect("a prefix leaves enough later terms");
            self.delete(candidates.remove(best.0), first);
        }
        self.submit();
        (prefix_size..deletion_count).for_each(|_| self.undo_deletion());
    }

    fn submit(&mut self) {
        let structure = &self.problem.terms;
        let rank = self.problem.space().column_count() - self.depth;
        let shape = ModelShape { term_count: structure.count() - self.deleted.len(), rank };
        let rss = self.rss();
        if rss < self.screen.get_limit(shape) {
            let kept = (0..self.terms.len()).filter(|index| !self.deleted.contains(index));
            let terms: Vec<usize> =
                kept.map(|p| self.terms[p]).chain(structure.forced.clone()).collect();
            self.screen.submit(&terms, shape, rss);
        }
    }
}
