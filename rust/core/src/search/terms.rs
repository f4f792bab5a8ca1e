//! Terms as blocks of columns, and the constraints among them.
//!
//! A subset is *feasible* if it contains the ancestors of each of its terms, and no two mutually
//! exclusive terms.

use std::ops::Range;

use crate::Result;
use crate::criteria::ModelShape;
use crate::error::require;

/// A block of columns that enters or leaves a model as a unit.
#[derive(Debug, Clone)]
pub struct Term {
    pub width: usize,
    /// Whether the term is in every model.
    pub is_forced: bool,
    /// Terms that a model must have if it has this one. They may not form a cycle.
    pub parents: Vec<usize>,
    /// Terms that a model must not have if it has this one.
    pub exclusive_terms: Vec<usize>,
}

impl Term {
    pub fn with_width(width: usize) -> Self {
        Self { width, is_forced: false, parents: Vec::new(), exclusive_terms: Vec::new() }
    }
}

/// The terms of a search, with the transitive closure of the parents and the symmetric closure of
/// the exclusions.
pub(crate) struct TermStructure {
    column_offsets: Vec<usize>,
    pub ancestors: Vec<Vec<usize>>,
    pub descendants: Vec<Vec<usize>>,
    pub exclusive_terms: Vec<Vec<usize>>,
    /// The forced terms and their ancestors, in ascending order.
    pub forced: Vec<usize>,
}

impl TermStructure {
    pub fn new(terms: &[Term], column_count: usize) -> Result<Self> {
        let count = terms.len();
        let mut column_offsets = vec![0];
        let (mut descendants, mut exclusive_terms) =
            (vec![Vec::new(); count], vec![Vec::new(); count]);
        for (index, term) in terms.iter().enumerate() {
            let mut others = term.parents.iter().chain(&term.exclusive_terms);
            require(
                others.all(|&other| other < count && other != index),
                "parents and exclusive_terms must be indices of other terms",
            )?;
            require(term.width > 0, "a term has no columns")?;
            column_offsets.push(column_offsets[index] + term.width);
            for &exclusive_term in &term.exclusive_terms {
                exclusive_terms[index].push(exclusive_term);
                exclusive_terms[exclusive_term].push(index);
            }
        }
        require(
            column_offsets[count] == column_count,
            "the widths of the terms must sum to the column count",
        )?;

        let ancestors: Vec<Vec<usize>> =
            (0..count).map(|term| find_ancestors(terms, term)).collect();
        let mut forced = Vec::new();
        for (term, ancestors) in ancestors.iter().enumerate() {
            require(!ancestors.contains(&term), "the parents form a cycle")?;
            ancestors.iter().for_each(|&ancestor| descendants[ancestor].push(term));
            if terms[term].is_forced {
                forced.extend(ancestors.iter().chain([&term]));
            }
        }
        forced.sort_unstable();
        forced.dedup();
        Ok(Self { column_offsets, ancestors, descendants, exclusive_terms, forced })
    }

    pub fn count(&self) -> usize {
        self.column_offsets.len() - 1
    }

    pub fn has_multi_column_term(&self) -> bool {
        self.column_offsets[self.count()] > self.count()
    }

    pub fn has_constraints(&self) -> bool {
        self.ancestors.iter().chain(&self.exclusive_terms).any(|others| !others.is_empty())
    }

    pub fn columns(&self, term: usize) -> Range<usize> {
        self.column_offsets[term]..self.column_offsets[term + 1]
    }

    pub fn width(&self, term: usize) -> usize {
        self.column_offsets[term + 1] - self.column_offsets[term]
    }

    pub fn list_columns(&self, subset: &[usize]) -> Vec<usize> {
        subset.iter().flat_map(|&term| self.columns(term)).collect()
    }

    /// The offset of each term among the columns of the subset, followed by their number.
    pub fn compute_column_offsets(&self, subset: &[usize]) -> Vec<usize> {
        let mut column_offsets = vec![0];
        subset.iter().for_each(|&term| {
            column_offsets.push(column_offsets[column_offsets.len() - 1] + self.width(term))
        });
        column_offsets
    }

    /// Whether the constraints allow `term` to join a sorted subset once `leaving` has left it.
    pub fn may_add(&self, subset: &[usize], term: usize, leaving: Option<usize>) -> bool {
        let is_present =
            |other: &usize| subset.binary_search(other).is_ok() && Some(*other) != leaving;
        subset.binary_search(&term).is_err()
            && self.ancestors[term].iter().all(is_present)
            && !self.exclusive_terms[term].iter().any(is_present)
    }

    pub fn may_remove(&self, subset: &[usize], term: usize) -> bool {
        let is_present = |other: &usize| subset.binary_search(other).is_ok();
        !self.forced.contains(&term) && !self.descendants[term].iter().any(is_present)
    }

    /// The shape of a subset if none of its columns is aliased.
    pub fn compute_shape(&self, subset: &[usize]) -> ModelShape {
        ModelShape {
            term_count: subset.len(),
            rank: subset.iter().map(|&term| self.width(term)).sum(),
        }
    }

    /// Whether a sorted subset satisfies the hierarchy and exclusion constraints.
    pub fn is_feasible(&self, subset: &[usize]) -> bool {
        let is_present = |term: &usize| subset.binary_search(term).is_ok();
        subset.iter().all(|&term| {
            self.ancestors[term].iter().all(is_present)
                && !self.exclusive_terms[term].iter().any(is_present)
        })
    }
}

fn find_ancestors(terms: &[Term], term: usize) -> Vec<usize> {
    let (mut found, mut pending) = (Vec::new(), terms[term].parents.clone());
    while let Some(ancestor) = pending.pop() {
        if !found.contains(&ancestor) {
            found.push(ancestor);
            pending.extend(&terms[ancestor].parents);
        }
    }
    found
}
