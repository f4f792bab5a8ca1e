//! Rank-deficient subsets: which of them are admissible, and lower bounds on their rank.
//!
//! A subset is fitted on its estimable columns, and its number of coefficients is its rank. A term
//! is *redundant* in a subset if removing it does not lower the rank, and *removable* if it is
//! neither forced nor an ancestor of another term in the subset. A subset is *admissible* unless
//!
//! 1. its single-column terms are linearly dependent among themselves, or
//! 2. one of its removable terms is redundant.
//!
//! Neither condition depends on the order of the columns. If no multi-column term takes part in a
//! dependency, both reduce to "the columns are dependent", and every admissible subset has full
//! rank. A subset that fails only the second has the fit of an admissible subset with fewer terms.
//!
//! # Lower bounds on the rank
//!
//! Add the terms of an admissible subset S one at a time. A term that is not redundant in S raises
//! the rank by at least 1, whatever the order. So does a term with a column that takes part in no
//! dependency of the full model.
//!
//! - Add the single-column terms first. They are independent, so only multi-column terms that are
//!   not removable can add nothing: rank(S) ≥ |S| − [`Aliasing::max_deficit`].
//! - Add first a subset F that contains the forced terms. Of the rest, only ancestors whose columns
//!   all take part in dependencies can add nothing: rank(S) ≥ rank(F) + |S ∖ F| − the number of
//!   terms in S ∖ F that [`Aliasing::may_be_redundant`] marks.

use super::terms::TermStructure;
use crate::Result;
use crate::design::VariableSpace;
use crate::execution::ExecutionContext;
use crate::subset_qr::SubsetQr;

#[derive(Clone)]
pub(crate) struct Aliasing {
    /// Whether an admissible subset may have a rank below its number of columns.
    pub is_possible: bool,
    /// For each term, whether it is an ancestor that may be redundant in an admissible subset.
    pub may_be_redundant: Vec<bool>,
    /// An upper bound on terms − rank for every admissible subset.
    pub max_deficit: usize,
}

impl Aliasing {
    /// `full_rank` is the rank of all columns, if known, and `dimensions` its upper limit.
    pub fn new(
        terms: &TermStructure,
        space: &VariableSpace,
        full_rank: Option<usize>,
        dimensions: usize,
        execution: &ExecutionContext,
    ) -> Result<Self> {
        let mut aliasing = Self {
            is_possible: false,
            may_be_redundant: vec![false; terms.count()],
            max_deficit: 0,
        };
        if !terms.has_multi_column_term() || full_rank == Some(space.column_count()) {
            return Ok(aliasing);
        }
        let is_dependent = match full_rank {
            Some(rank) if rank < dimensions => find_dependent_columns(space, execution)?,
            _ => vec![true; space.column_count()],
        };
        aliasing.is_possible = (0..terms.count())
            .any(|term| terms.width(term) > 1 && is_dependent[terms.columns(term)].contains(&true));
        for term in (0..terms.count()).filter(|_| aliasing.is_possible) {
            let may_be_spanned = !is_dependent[terms.columns(term)].contains(&false);
            let is_ancestor = !terms.descendants[term].is_empty();
            aliasing.may_be_redundant[term] = may_be_spanned && is_ancestor;
            let is_exempt = is_ancestor || terms.forced.contains(&term);
            aliasing.max_deficit +=
                usize::from(may_be_spanned && is_exempt && terms.width(term) > 1);
        }
        Ok(aliasing)
    }

    pub fn count_possibly_redundant(&self, terms: &[usize]) -> usize {
        terms.iter().filter(|&&term| self.may_be_redundant[term]).count()
    }
}

/// For each column, whether it has a coefficient in some linear dependency. The relations of the
/// aliased columns to the estimable ones are a basis of all dependencies, so they suffice.
fn find_dependent_columns(
    space: &VariableSpace,
    execution: &ExecutionContext,
) -> Result<Vec<bool>> {
    let mut qr = SubsetQr::new(space);
    let mut is_dependent = vec![false; space.column_count()];
    for column in 0..space.column_count() {
        execution.check_interrupt()?;
        qr.push_or_alias(column);
    }
    for alias in qr.aliases() {
        is_dependent[alias.column] = true;
        alias.determinants.iter().for_each(|&column| is_dependent[column] = true);
    }
    Ok(is_dependent)
}
