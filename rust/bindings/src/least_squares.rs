//! Least squares and its statistics.

use nalgebra::DMatrix;
use numpy::{IntoPyArray, PyArray2, PyArrayMethods, PyReadonlyArray1};
use optreg_core::criteria::{Criterion, CriterionContext, ModelShape, compute_loo_residual};
use optreg_core::estimators::least_squares::{LeastSquaresFit as CoreFit, Product, fit_responses};
use optreg_core::subset_qr;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::convert::{PyCriterionContext, PyDependency, PyDesignArrays, Vector, to_tuples};
use crate::inline::run_job;

pub fn to_row_major<'py>(
    py: Python<'py>,
    matrix: &DMatrix<f64>,
) -> PyResult<Bound<'py, PyArray2<f64>>> {
    Vec::from(matrix.transpose().data).into_pyarray(py).reshape(matrix.shape())
}

#[derive(IntoPyObject)]
pub struct LeastSquaresFit<'py> {
    intercept: f64,
    slopes: Vector<'py>,
    rounding_errors: Vector<'py>,
    centres: Vector<'py>,
    column_norms: Vector<'py>,
    centered_intercept: f64,
    total_weight: f64,
    covariance_root: Bound<'py, PyArray2<f64>>,
    effects: Vector<'py>,
    residuals: Vector<'py>,
    rss: f64,
    criterion_context: PyCriterionContext,
}

impl<'py> LeastSquaresFit<'py> {
    pub fn new(py: Python<'py>, fit: CoreFit) -> PyResult<Self> {
        Ok(Self {
            covariance_root: to_row_major(py, &fit.covariance_root)?,
            intercept: fit.intercept,
            slopes: fit.slopes.into_pyarray(py),
            rounding_errors: fit.rounding_errors.into_pyarray(py),
            centres: fit.centres.into_pyarray(py),
            column_norms: fit.column_norms.into_pyarray(py),
            centered_intercept: fit.centered_intercept,
            total_weight: fit.total_weight,
            effects: fit.effects.into_pyarray(py),
            residuals: fit.residuals.into_pyarray(py),
            rss: fit.rss,
            criterion_context: fit.criterion_context.into(),
        })
    }
}

/// Fits the design's response, and then each of `other_responses`.
#[pyfunction]
pub fn fit_least_squares<'py>(
    py: Python<'py>,
    design: PyDesignArrays,
    other_responses: Vec<PyReadonlyArray1<f64>>,
    products: Vec<Product>,
    thread_count: usize,
) -> PyResult<Vec<LeastSquaresFit<'py>>> {
    let other_responses =
        other_responses.iter().map(|values| values.as_slice()).collect::<Result<Vec<_>, _>>()?;
    let fits = design.run(py, thread_count, |design, execution| {
        fit_responses(design, &other_responses, &products, execution)
    })?;
    fits.into_iter().map(|fit| LeastSquaresFit::new(py, fit)).collect()
}

#[pyfunction]
pub fn compute_leverages<'py>(
    py: Python<'py>,
    design: PyDesignArrays,
    thread_count: usize,
) -> PyResult<Vector<'py>> {
    Ok(design.run(py, thread_count, subset_qr::compute_leverages)?.into_pyarray(py))
}

#[pyfunction]
pub fn find_dependencies(
    py: Python,
    design: PyDesignArrays,
    thread_count: usize,
) -> PyResult<Vec<PyDependency>> {
    design.run(py, thread_count, optreg_core::dependencies::find_dependencies).map(to_tuples)
}

#[pyfunction]
pub fn compute_loo_residuals<'py>(
    py: Python<'py>,
    residuals: PyReadonlyArray1<'py, f64>,
    leverages: PyReadonlyArray1<'py, f64>,
) -> PyResult<Vector<'py>> {
    let rows = residuals.as_slice()?.iter().zip(leverages.as_slice()?);
    Ok(rows.map(|(&e, &h)| compute_loo_residual(e, h)).collect::<Vec<_>>().into_pyarray(py))
}

#[pyfunction]
pub fn compute_subset_press<'py>(
    py: Python<'py>,
    design: PyDesignArrays,
    subsets: Vec<Vec<usize>>,
    thread_count: usize,
) -> PyResult<Vector<'py>> {
    let design = design.borrow()?;
    let operation_count =
        subsets.iter().map(|columns| design.row_count() * (columns.len() + 1).pow(2)).sum();
    let job = |execution: &_| subset_qr::compute_subset_press(&design, &subsets, execution);
    Ok(run_job(py, thread_count, operation_count, job)?.into_pyarray(py))
}

/// R² and every criterion that follows from RSS, for models given as (RSS, term count, rank).
#[pyfunction]
pub fn compute_criteria(
    py: Python<'_>,
    criterion_context: PyCriterionContext,
    models: Vec<(f64, usize, usize)>,
) -> PyResult<Bound<'_, PyDict>> {
    let (criterion_context, table) = (CriterionContext::from(criterion_context), PyDict::new(py));
    table.set_item(
        "r2",
        models.iter().map(|model| criterion_context.compute_r2(model.0)).collect::<Vec<_>>(),
    )?;
    for (name, criterion) in Criterion::ALL.into_iter().filter(|entry| entry.1 != Criterion::Press)
    {
        let value = |&(rss, term_count, rank): &_| {
            criterion.compute_value(rss, ModelShape { term_count, rank }, &criterion_context)
        };
        table.set_item(name, models.iter().map(value).collect::<Vec<_>>())?;
    }
    Ok(table)
}
