//! The Python forms of the core's shared types.

use numpy::{PyArray1, PyReadonlyArray1, PyReadonlyArray2, PyUntypedArrayMethods};
use optreg_core::criteria::CriterionContext;
use optreg_core::dependencies::Dependency;
use optreg_core::design::DesignArrays;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

pub type Vector<'py> = Bound<'py, PyArray1<f64>>;

/// Python's `DesignArrays`. Its arrays are private and read-only, so they cannot change while the
/// GIL is released.
#[derive(FromPyObject)]
pub struct PyDesignArrays<'py> {
    /// One row per column of the design.
    columns: PyReadonlyArray2<'py, f64>,
    response: PyReadonlyArray1<'py, f64>,
    weights: Option<PyReadonlyArray1<'py, f64>>,
    intercept: bool,
}

impl PyDesignArrays<'_> {
    pub fn borrow(&self) -> PyResult<DesignArrays<'_>> {
        if !self.columns.is_c_contiguous() {
            return Err(PyValueError::new_err("each column must be contiguous"));
        }
        Ok(DesignArrays {
            columns: self.columns.as_slice()?.chunks(self.columns.shape()[1].max(1)).collect(),
            response: self.response.as_slice()?,
            weights: self.weights.as_ref().map(|weights| weights.as_slice()).transpose()?,
            has_intercept: self.intercept,
        })
    }
}

pub type PyDependency = (usize, Vec<(usize, f64)>, f64);

pub fn to_tuples(dependencies: Vec<Dependency>) -> Vec<PyDependency> {
    dependencies
        .into_iter()
        .map(|dependency| (dependency.column, dependency.slopes, dependency.constant))
        .collect()
}

#[derive(FromPyObject, IntoPyObject)]
#[pyo3(from_item_all)]
pub struct PyCriterionContext {
    row_count: usize,
    has_intercept: bool,
    tss: f64,
    log_weight_sum: f64,
    cp_variance: f64,
    forced_count: usize,
    log_candidate_count: f64,
}

impl From<CriterionContext> for PyCriterionContext {
    fn from(criterion_context: CriterionContext) -> Self {
        let CriterionContext {
            row_count,
            has_intercept,
            tss,
            log_weight_sum,
            cp_variance,
            forced_count,
            log_candidate_count,
        } = criterion_context;
        Self {
            row_count,
            has_intercept,
            tss,
            log_weight_sum,
            cp_variance,
            forced_count,
            log_candidate_count,
        }
    }
}

impl From<PyCriterionContext> for CriterionContext {
    fn from(criterion_context: PyCriterionContext) -> Self {
        let PyCriterionContext {
            row_count,
            has_intercept,
            tss,
            log_weight_sum,
            cp_variance,
            forced_count,
            log_candidate_count,
        } = criterion_context;
        Self {
            row_count,
            has_intercept,
            tss,
            log_weight_sum,
            cp_variance,
            forced_count,
            log_candidate_count,
        }
    }
}
