//! The current node of a traversal: the status of each term, and the factorization updated to
//! match.

use std::ops::Range;

use super::factorization::SubproblemFactorization;
use super::press_bound::PressBounds;
use super::small_subsets::TILE_ROWS;
use crate::execution::ExecutionContext;
use crate::linalg::Vectors;
use crate::search::problem::Problem;
use crate::search::request::Subproblem;
use crate::simd::Simd;
use crate::subset_qr::SubsetQr;

#[derive(Clone, Copy, PartialEq)]
enum Status {
    Free,
    Fixed,
    Excluded,
}

/// The state needed to backtrack to a node from anywhere below it.
#[derive(Clone, Copy)]
pub(super) struct Checkpoint {
    fixed_count: usize,
    decided_count: usize,
    rank_surplus: isize,
    gram_depth: usize,
    inverse_gram_depth: usize,
}

/// The result of fixing a term.
#[derive(PartialEq)]
pub(super) enum Inclusion {
    Included,
    /// The terms are fixed, but an elimination lost its precision: the node needs a new
    /// factorization.
    PrecisionLost,
    Infeasible,
}

pub(super) struct Node<'a> {
    problem: &'a Problem,
    pub factorization: SubproblemFactorization,
    pub press_bounds: Option<PressBounds>,
    pub fixed: Vec<usize>,
    /// A lower bound on rank − terms of the admissible models below this node: that of the fixed
    /// terms, minus the number of free terms that may be redundant. See
    /// [`crate::search::aliasing`].
    pub rank_surplus: isize,
    /// Finds the estimable fixed columns. `None` if every admissible model has full rank.
    qr: Option<SubsetQr<'a>>,
    status: Vec<Status>,
    /// The terms decided since the root of the subproblem, in order.
    decided: Vec<usize>,
    /// 0 in the first local column of each free term, and NaN elsewhere. Adding it to a vector
    /// makes comparisons ignore the other entries.
    free_mask: Vectors,
    root_free_count: usize,
    /// The terms of several columns that were free at the root.
    multi_column_terms: Vec<usize>,
}

impl<'a> Node<'a> {
    pub fn new(problem: &'a Problem) -> Self {
        Self {
            problem,
            factorization: SubproblemFactorization::default(),
            press_bounds: problem.is_press().then(PressBounds::default),
            fixed: Vec::new(),
            rank_surplus: 0,
            qr: problem.aliasing.is_possible.then(|| SubsetQr::new(problem.space())),
            status: Vec::new(),
            decided: Vec::new(),
            free_mask: Vectors::default(),
            root_free_count: 0,
            multi_column_terms: Vec::new(),
        }
    }

    /// Moves to the root of a subproblem. Returns false if the search was stopped meanwhile.
    pub fn initialize(&mut self, subproblem: &Subproblem, execution: &ExecutionContext) -> bool {
        let terms = &self.problem.terms;
        let fixed_columns = match &mut self.qr {
            Some(qr) => {
                qr.compute_rank(&self.problem.order_columns(&subproblem.fixed, true).0);
                qr.columns().to_vec()
            }
            None => terms.list_columns(&subproblem.fixed),
        };
        if !self.factorization.build(self.problem, subproblem, &fixed_columns, execution) {
            return false;
        }
        let column_count = self.factorization.term_by_column.len();
        self.factorization.gram.matrix.grow(column_count.next_multiple_of(TILE_ROWS));
        if let Some(press_bounds) = &mut self.press_bounds {
            press_bounds.initialize(&self.factorization);
        }
        self.fixed.clone_from(&subproblem.fixed);
        let redundant_count = self.problem.aliasing.count_possibly_redundant(&subproblem.free);
        self.rank_surplus =
            fixed_columns.len() as isize - (subproblem.fixed.len() + redundant_count) as isize;
        self.status.clear();
        self.status.resize(terms.count(), Status::Excluded);
        subproblem.fixed.iter().for_each(|&term| self.status[term] = Status::Fixed);
        self.free_mask.reset(1, column_count);
        self.free_mask[0].fill(f64::NAN);
        subproblem.free.iter().for_each(|&term| self.set_free(term));
        self.decided.clear();
        self.root_free_count = subproblem.free.len();
        self.multi_column_terms.clear();
        self.multi_column_terms
            .extend(subproblem.free.iter().filter(|&&term| terms.width(term) > 1));
        self.update_block_scores(true, true);
        true
    }

    /// Excludes the free terms that cannot join the fixed ones.
    #[inline(always)]
    pub fn exclude_infeasible<S: Simd>(&mut self, simd: S) {
        let exclusive_terms =
            self.fixed.iter().flat_map(|&term| &self.problem.terms.exclusive_terms[term]);
        for term in
            exclusive_terms.chain(&self.factorization.spanned_terms).copied().collect::<Vec<_>>()
        {
            self.exclude(simd, term);
        }
    }

    #[inline(always)]
    pub fn free_mask(&self) -> &[f64] {
        &self.free_mask[0]
    }

    #[inline(always)]
    pub fn free_count(&self) -> usize {
        self.root_free_count - self.decided.len()
    }

    pub fn free_terms(&self) -> impl Iterator<Item = usize> {
        let entries = self.factorization.term_by_column.iter().zip(self.free_mask());
        entries.filter(|entry| *entry.1 == 0.0).map(|entry| *entry.0)
    }

    /// The local columns of each free term of several columns.
    #[inline(always)]
    pub fn free_blocks(&self) -> impl Iterator<Item = Range<usize>> {
        let free =
            self.multi_column_terms.iter().filter(|&&term| self.status[term] == Status::Free);
        free.map(|&term| self.get_local_columns(term))
    }

    #[inline(always)]
    fn get_local_columns(&self, term: usize) -> Range<usize> {
        let first = self.factorization.column_by_term[term];
        first..first + self.problem.terms.width(term)
    }

    #[inline(always)]
    pub fn checkpoint(&self) -> Checkpoint {
        Checkpoint {
            fixed_count: self.fixed.len(),
            decided_count: self.decided.len(),
            rank_surplus: self.rank_surplus,
            gram_depth: self.factorization.gram.depth(),
            inverse_gram_depth: self.factorization.inverse_gram.depth(),
        }
    }

    #[inline(always)]
    pub fn rewind(&mut self, checkpoint: Checkpoint) {
        for index in checkpoint.decided_count..self.decided.len() {
            self.set_free(self.decided[index]);
        }
        self.decided.truncate(checkpoint.decided_count);
        self.fixed.truncate(checkpoint.fixed_count);
        self.rank_surplus = checkpoint.rank_surplus;
        self.factorization.gram.rewind(checkpoint.gram_depth);
        self.factorization.inverse_gram.rewind(checkpoint.inverse_gram_depth);
    }

    #[inline(always)]
    fn set_free(&mut self, term: usize) {
        self.status[term] = Status::Free;
        self.free_mask[0][self.factorization.column_by_term[term]] = 0.0;
    }

    #[inline(always)]
    fn set_status(&mut self, term: usize, status: Status) {
        self.status[term] = status;
        self.free_mask[0][self.factorization.column_by_term[term]] = f64::NAN;
        self.decided.push(term);
        if self.qr.is_some() {
            self.rank_surplus += isize::from(self.problem.aliasing.may_be_redundant[term]);
        }
    }

    /// Fixes a term with its ancestors, and excludes the terms that they rule out.
    #[inline(always)]
    pub fn include<S: Simd>(&mut self, simd: S, term: usize) -> Inclusion {
        let (terms, first) = (&self.problem.terms, self.fixed.len());
        let may_alias = self.qr.is_some();
        for &member in terms.ancestors[term].iter().chain([&term]) {
            match self.status[member] {
                Status::Fixed => continue,
                Status::Excluded => return Inclusion::Infeasible,
                Status::Free => self.set_status(member, Status::Fixed),
            }
            self.fixed.push(member);
            // With aliasing, a column counts only once its pivot has shown it to be estimable.
            self.rank_surplus += if may_alias { -1 } else { terms.width(member) as isize - 1 };
            for &exclusive_term in &terms.exclusive_terms[member] {
                self.exclude(simd, exclusive_term);
            }
        }
        for index in first..self.fixed.len() {
            for local_column in self.get_local_columns(self.fixed[index]) {
                if may_alias && self.factorization.is_aliased[local_column] {
                    continue;
                }
                if self.factorization.has_lost_precision(local_column) {
                    return Inclusion::PrecisionLost;
                }
                self.rank_surplus += isize::from(may_alias);
                let step = self.factorization.gram.eliminate(simd, local_column);
                if let Some(press_bounds) = &mut self.press_bounds
                    && !press_bounds.update_after_addition(simd, &self.factorization, step)
                {
                    return Inclusion::PrecisionLost;
                }
            }
        }
        if !self.multi_column_terms.is_empty() {
            self.update_block_scores(true, false);
        }
        if self.factorization.response_has_lost_precision() {
            Inclusion::PrecisionLost
        } else {
            Inclusion::Included
        }
    }

    /// Excludes a term with its descendants.
    #[inline(always)]
    pub fn exclude<S: Simd>(&mut self, simd: S, term: usize) {
        let depth = self.factorization.inverse_gram.depth();
        for &member in self.problem.terms.descendants[term].iter().chain([&term]) {
            if self.status[member] != Status::Free {
                continue;
            }
            self.set_status(member, Status::Excluded);
            if !self.factorization.has_inverse {
                continue;
            }
            for local_column in self.get_local_columns(member) {
                let step = self.factorization.inverse_gram.eliminate(simd, local_column);
                if let Some(press_bounds) = &mut self.press_bounds {
                    press_bounds.update_after_removal(simd, &self.factorization, step);
                }
            }
        }
        if !self.multi_column_terms.is_empty() && self.factorization.inverse_gram.depth() > depth {
            self.update_block_scores(false, true);
        }
    }

    fn update_block_scores(&mut self, gram_changed: bool, inverse_gram_changed: bool) {
        for &term in
            self.multi_column_terms.iter().filter(|&&term| self.status[term] == Status::Free)
        {
            let local_columns = self.get_local_columns(term);
            if gram_changed && !self.factorization.has_inverse {
                self.factorization.gram.update_block_score(local_columns);
            } else if inverse_gram_changed && self.factorization.has_inverse {
                self.factorization.inverse_gram.update_block_score(local_columns);
            }
        }
    }
}
