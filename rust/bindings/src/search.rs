//! Subset searches.

use std::time::Duration;

use numpy::PyReadonlyArray1;
use optreg_core::execution::ExecutionContext;
use optreg_core::search::{
    self, Direction, FTests, Method, ResumeState, SearchData, SearchRequest, SizeRange, Split,
    StepwiseOptions, Subproblem, Term,
};
use pyo3::exceptions::{PyBaseException, PyValueError};
use pyo3::prelude::*;

use crate::convert::{PyCriterionContext, PyDependency, PyDesignArrays, to_tuples};
use crate::inline::should_run_inline;
use crate::supervised::{run_interruptible, to_exception};

/// Python's `SearchData`.
#[derive(FromPyObject)]
pub struct PySearchData<'py> {
    samples: Vec<PyDesignArrays<'py>>,
    splits: Vec<(PyReadonlyArray1<'py, isize>, PyReadonlyArray1<'py, isize>)>,
    test_samples: Vec<PyDesignArrays<'py>>,
    row_summary: Option<(usize, f64)>,
}

/// Python's `CoreRequest`.
#[derive(FromPyObject)]
pub struct PySearchRequest {
    /// For each term: its width, whether it is forced, its parents and its exclusive terms.
    terms: Vec<(usize, bool, Vec<usize>, Vec<usize>)>,
    method: PyMethod,
    core_criterion: String,
    top: usize,
    per_size: bool,
    min_terms: usize,
    max_terms: usize,
    max_columns: usize,
    variance: Option<f64>,
}

/// The `method` of Python's `CoreRequest`.
#[derive(FromPyObject)]
struct PyMethod {
    name: String,
    seed: u64,
    depth: usize,
    starts_from_full_model: bool,
    /// The significance levels to enter and to remove, and the secondary criteria.
    f_tests: Option<(f64, f64, Vec<String>)>,
}

/// The fixed and the free terms, the minimum and the maximum size, and a lower bound on the loss.
type PySubproblem = (Vec<usize>, Vec<usize>, usize, usize, f64);

#[derive(IntoPyObject)]
pub struct SearchOutcome {
    subsets: Vec<Vec<usize>>,
    ranks: Vec<usize>,
    rss: Vec<f64>,
    criterion_values: Vec<f64>,
    equivalent_indices: Vec<Option<usize>>,
    dependencies: Vec<PyDependency>,
    best_index: Option<usize>,
    proven: bool,
    finished: bool,
    gap: f64,
    proven_size: Option<usize>,
    swaps_finished: bool,
    evaluated: u64,
    rss_floor: f64,
    criterion_context: PyCriterionContext,
    path: Vec<(Vec<usize>, f64, f64, f64)>,
    open_subproblems: Vec<PySubproblem>,
    incumbents: Vec<Vec<usize>>,
    interruption: Option<Py<PyBaseException>>,
}

impl PySearchData<'_> {
    fn borrow(&self) -> PyResult<SearchData<'_>> {
        let rows = |array: &PyReadonlyArray1<isize>| {
            array.as_array().iter().map(|&row| row as usize).collect()
        };
        Ok(SearchData {
            designs: self.samples.iter().map(PyDesignArrays::borrow).collect::<PyResult<_>>()?,
            splits: self
                .splits
                .iter()
                .map(|s| Split { train: rows(&s.0), test: rows(&s.1) })
                .collect(),
            test_designs: self
                .test_samples
                .iter()
                .map(PyDesignArrays::borrow)
                .collect::<PyResult<_>>()?,
            row_summary: self.row_summary,
        })
    }
}

impl PyMethod {
    fn convert(self, resume: Option<ResumeState>) -> PyResult<Method> {
        let Self { name, seed, depth, starts_from_full_model, f_tests } = self;
        let f_tests = f_tests.map(|(p_enter, p_remove, names)| {
            let secondary = names.iter().map(|name| name.parse()).collect::<Result<_, _>>();
            secondary.map(|secondary| FTests { p_enter, p_remove, secondary }).map_err(to_exception)
        });
        let f_tests = f_tests.transpose()?;
        let stepwise = |direction| {
            Method::Stepwise(StepwiseOptions { direction, starts_from_full_model, f_tests })
        };
        Ok(match name.as_str() {
            "branch_and_bound" => Method::BranchAndBound(resume),
            "complete" => Method::Complete,
            "normal_systems" => Method::NormalSystems,
            "lamotte_hocking" => Method::LamotteHocking { depth, modified: false },
            "lamotte_hocking_modified" => Method::LamotteHocking { depth, modified: true },
            "stepwise" => stepwise(Direction::Both),
            "forward" => stepwise(Direction::Forward),
            "forward_order" => Method::ForwardOrder,
            "backward" => stepwise(Direction::Backward),
            "swap" => Method::Swap { seed },
            "random_adaptation" => Method::RandomAdaptation { seed },
            "random_return" => Method::RandomReturn { seed },
            _ => return Err(PyValueError::new_err(format!("unknown search method {name:?}"))),
        })
    }
}

impl PySearchRequest {
    fn convert(self, resume: Option<ResumeState>) -> PyResult<SearchRequest> {
        let term = |(width, is_forced, parents, exclusive_terms)| Term {
            width,
            is_forced,
            parents,
            exclusive_terms,
        };
        Ok(SearchRequest {
            terms: self.terms.into_iter().map(term).collect(),
            method: self.method.convert(resume)?,
            criterion: self.core_criterion.parse().map_err(to_exception)?,
            top: self.top,
            per_size: self.per_size,
            sizes: self.min_terms..=self.max_terms,
            max_rank: self.max_columns,
            cp_variance: self.variance,
        })
    }
}

/// `resources` holds the thread count and an estimate of the operation count. `resume` holds the
/// open subproblems and the incumbents of an earlier outcome.
#[pyfunction]
pub fn search_subsets(
    py: Python<'_>,
    data: PySearchData<'_>,
    request: PySearchRequest,
    time_limit: Option<f64>,
    resources: (usize, usize),
    callback: Option<Py<PyAny>>,
    resume: Option<(Vec<PySubproblem>, Vec<Vec<usize>>)>,
) -> PyResult<SearchOutcome> {
    let subproblem = |(fixed, free, min, max, loss_bound)| Subproblem {
        fixed,
        free,
        sizes: SizeRange { min, max },
        loss_bound,
    };
    let resume = resume.map(|(open_subproblems, incumbents)| ResumeState {
        open_subproblems: open_subproblems.into_iter().map(subproblem).collect(),
        incumbents,
    });
    let (data, request) = (data.borrow()?, request.convert(resume)?);
    let execution =
        ExecutionContext::new(time_limit.and_then(|limit| Duration::try_from_secs_f64(limit).ok()));
    let job = || search::search(&data, &request, &execution);
    let (outcome, interruption) = match resources {
        (thread_count, operation_count) if should_run_inline(thread_count, operation_count) => {
            (py.detach(job).map_err(to_exception)?, None)
        }
        (thread_count, _) => run_interruptible(py, &execution, thread_count, callback, job)?,
    };
    let open_subproblems = outcome.resume.open_subproblems.into_iter();
    Ok(SearchOutcome {
        ranks: outcome.subsets.iter().map(|subset| subset.rank).collect(),
        rss: outcome.subsets.iter().map(|subset| subset.rss).collect(),
        criterion_values: outcome.subsets.iter().map(|subset| subset.criterion_value).collect(),
        equivalent_indices: outcome.subsets.iter().map(|subset| subset.equivalent_index).collect(),
        dependencies: to_tuples(outcome.dependencies),
        subsets: outcome.subsets.into_iter().map(|subset| subset.terms).collect(),
        best_index: outcome.best_index,
        proven: outcome.proven,
        finished: outcome.finished,
        gap: outcome.gap,
        proven_size: outcome.proven_size,
        swaps_finished: outcome.swaps_finished,
        evaluated: outcome.evaluated,
        rss_floor: outcome.rss_floor,
        criterion_context: outcome.criterion_context.into(),
        path: outcome
            .path
            .into_iter()
            .map(|(s, rss, criterion_value)| (s.terms, rss, criterion_value, s.p_value))
            .collect(),
        open_subproblems: open_subproblems
            .map(|s| (s.fixed, s.free, s.sizes.min, s.sizes.max, s.loss_bound))
            .collect(),
        incumbents: outcome.resume.incumbents,
        interruption: interruption.map(|error| error.into_value(py)),
    })
}
