//! The inputs of a search: the data, the method and the options.

use std::ops::RangeInclusive;

use super::terms::Term;
use crate::criteria::Criterion;
use crate::design::DesignArrays;

/// The indices of the training rows and of the test rows.
#[derive(Debug, Clone)]
pub struct Split {
    pub train: Vec<usize>,
    pub test: Vec<usize>,
}

#[derive(Default)]
pub struct SearchData<'a> {
    /// One for each response, all with the same columns. Several share one set of terms.
    pub designs: Vec<DesignArrays<'a>>,
    /// For [`Criterion::HeldOut`].
    pub splits: Vec<Split>,
    /// For each response, the table that the splits' test rows index. Empty if they index
    /// `designs`.
    pub test_designs: Vec<DesignArrays<'a>>,
    /// The number of rows and Σ ln wᵢ of a taller table, if the design is a compressed form that
    /// only preserves its means and cross-products. Every RSS is then the same.
    pub row_summary: Option<(usize, f64)>,
}

impl<'a> From<DesignArrays<'a>> for SearchData<'a> {
    fn from(design: DesignArrays<'a>) -> Self {
        Self { designs: vec![design], ..Self::default() }
    }
}

#[derive(Debug, Clone)]
pub enum Method {
    BranchAndBound(Option<ResumeState>),
    Complete,
    NormalSystems,
    LamotteHocking {
        depth: usize,
        modified: bool,
    },
    Stepwise(StepwiseOptions),
    /// Forward selection by a criterion of RSS, until no term can enter. It yields only the path,
    /// without the refits of a ranking, which dominate the time of a long one. Ties go to the first
    /// term, and a term enters only if all its columns are estimable.
    ForwardOrder,
    Swap {
        seed: u64,
    },
    RandomAdaptation {
        seed: u64,
    },
    RandomReturn {
        seed: u64,
    },
}

impl Method {
    pub(super) fn needs_full_model(&self) -> bool {
        match self {
            Self::BranchAndBound(_) | Self::LamotteHocking { .. } => true,
            Self::Stepwise(stepwise) => stepwise.starts_from_full_model,
            _ => false,
        }
    }
}

#[derive(Debug, Clone)]
pub struct StepwiseOptions {
    pub direction: Direction,
    pub starts_from_full_model: bool,
    /// Without tests, the criterion of the search drives the moves.
    pub f_tests: Option<FTests>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Direction {
    Forward,
    Backward,
    Both,
}

/// A term enters with a p-value below `p_enter`, and leaves with one above `p_remove`.
#[derive(Debug, Clone)]
pub struct FTests {
    pub p_enter: f64,
    pub p_remove: f64,
    /// No move may worsen one of these, and the first chooses among the moves.
    pub secondary: Vec<Criterion>,
}

/// An inclusive range of numbers of terms.
#[derive(Debug, Clone, Copy)]
pub struct SizeRange {
    pub min: usize,
    pub max: usize,
}

/// A node of the branch and bound: the subsets of these sizes that have all the fixed terms, any of
/// the free terms and no others.
#[derive(Debug, Clone)]
pub struct Subproblem {
    pub fixed: Vec<usize>,
    pub free: Vec<usize>,
    pub sizes: SizeRange,
    /// A lower bound on their loss.
    pub loss_bound: f64,
}

/// Subproblems that a branch and bound left open, and the terms of its incumbents.
#[derive(Debug, Clone)]
pub struct ResumeState {
    pub open_subproblems: Vec<Subproblem>,
    pub incumbents: Vec<Vec<usize>>,
}

/// The options of a search.
#[derive(Debug, Clone)]
pub struct SearchRequest {
    /// The terms, which cover the design's columns in order.
    pub terms: Vec<Term>,
    pub method: Method,
    pub criterion: Criterion,
    /// How many models to keep: of each size, or overall.
    pub top: usize,
    /// Whether to rank the subsets of each size separately. RSS always does.
    pub per_size: bool,
    /// The allowed numbers of terms, forced ones included.
    pub sizes: RangeInclusive<usize>,
    pub max_rank: usize,
    /// The error variance for Cp; by default that of the full model.
    pub cp_variance: Option<f64>,
}

impl SearchRequest {
    /// A request for the best model of any size among `column_count` terms of one column each.
    pub fn new(column_count: usize, criterion: Criterion) -> Self {
        Self {
            terms: vec![Term::with_width(1); column_count],
            method: Method::BranchAndBound(None),
            criterion,
            top: 1,
            per_size: false,
            sizes: 0..=column_count,
            max_rank: column_count,
            cp_variance: None,
        }
    }

    pub(super) fn needs_leverages(&self) -> bool {
        let secondary = match &self.method {
            Method::Stepwise(StepwiseOptions { f_tests: Some(tests), .. }) => &tests.secondary[..],
            _ => &[],
        };
        self.criterion == Criterion::Press || secondary.contains(&Criterion::Press)
    }
}
