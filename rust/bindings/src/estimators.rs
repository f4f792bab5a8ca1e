//! Ridge and robust regression, sandwich covariances, and linear functions of a design's rows.

use nalgebra::DMatrixView;
use numpy::ndarray::{ArrayView2, ShapeBuilder};
use numpy::prelude::*;
use numpy::{PyArray2, PyReadonlyArray1, PyReadonlyArray2};
use optreg_core::estimators::least_squares::Product;
use optreg_core::estimators::projection::Projection;
use optreg_core::estimators::robust::{self, RobustMethod};
use optreg_core::estimators::{ridge, sandwich};
use optreg_core::execution::ExecutionContext;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::convert::{PyCriterionContext, PyDesignArrays, Vector};
use crate::inline::run_job;
use crate::least_squares::{LeastSquaresFit, to_row_major};
use crate::supervised::to_exception;

/// NumPy is row-major and nalgebra is column-major, so the same memory is the transpose.
fn view_transposed<'a>(matrix: &'a PyReadonlyArray2<f64>) -> PyResult<DMatrixView<'a, f64>> {
    if !matrix.is_c_contiguous() {
        return Err(PyValueError::new_err("the matrix must be C-contiguous"));
    }
    Ok(DMatrixView::from_slice(matrix.as_slice()?, matrix.shape()[1], matrix.shape()[0]))
}

/// Python's `Projection`.
#[derive(FromPyObject)]
pub struct PyProjection<'py> {
    /// One row per column of the design.
    columns: PyReadonlyArray2<'py, f64>,
    centres: PyReadonlyArray1<'py, f64>,
    matrix: PyReadonlyArray2<'py, f64>,
}

impl PyProjection<'_> {
    fn run<'py>(
        &self,
        py: Python<'py>,
        thread_count: usize,
        job: impl FnOnce(&Projection, &ExecutionContext) -> optreg_core::Result<Vec<f64>> + Send,
    ) -> PyResult<Vector<'py>> {
        let rows = view_transposed(&self.columns)?.nrows();
        let columns = (0..self.columns.shape()[0]).map(|j| j * rows..(j + 1) * rows);
        let values = self.columns.as_slice()?;
        let (centres, matrix) = (self.centres.as_slice()?, view_transposed(&self.matrix)?);
        let projection =
            Projection::new(columns.map(|j| &values[j]).collect(), rows, centres, matrix)
                .map_err(to_exception)?;
        let result = run_job(py, thread_count, projection.count_operations(), |execution| {
            job(&projection, execution)
        })?;
        Ok(result.into_pyarray(py))
    }
}

#[pyfunction]
pub fn compute_linear_predictor<'py>(
    py: Python<'py>,
    projection: PyProjection,
    thread_count: usize,
) -> PyResult<Vector<'py>> {
    projection.run(py, thread_count, |projection, _| projection.compute_linear_predictor())
}

#[pyfunction]
pub fn compute_squared_norms<'py>(
    py: Python<'py>,
    projection: PyProjection,
    shift: PyReadonlyArray1<f64>,
    thread_count: usize,
) -> PyResult<Vector<'py>> {
    let shift = shift.as_slice()?;
    projection.run(py, thread_count, |projection, execution| {
        projection.compute_squared_norms(shift, execution)
    })
}

/// `path` has the slopes and the precisions of the components.
#[pyfunction]
pub fn compute_ridge_press<'py>(
    py: Python<'py>,
    design: PyDesignArrays,
    components: PyProjection,
    path: [PyReadonlyArray2<f64>; 2],
    intercept_leverage: f64,
    thread_count: usize,
) -> PyResult<Vector<'py>> {
    let (design, slopes, precisions) =
        (design.borrow()?, view_transposed(&path[0])?, view_transposed(&path[1])?);
    components.run(py, thread_count, |components, execution| {
        ridge::compute_press_path(
            &design,
            components,
            slopes,
            precisions,
            intercept_leverage,
            execution,
        )
    })
}

#[pyfunction]
pub fn factor_score_covariance<'py>(
    py: Python<'py>,
    residuals: PyDesignArrays,
    centres: Vec<f64>,
    scales: Vec<f64>,
    window: usize,
    thread_count: usize,
) -> PyResult<Bound<'py, PyArray2<f64>>> {
    let root = residuals.run(py, thread_count, |design, execution| {
        sandwich::factor_score_covariance(design, &centres, &scales, window, execution)
    })?;
    to_row_major(py, &root)
}

/// Keeps a reduction alive for as long as NumPy views its coordinates.
#[pyclass(frozen)]
struct ReductionOwner(ridge::RowReduction);

#[derive(IntoPyObject)]
pub struct RowReduction<'py> {
    coordinates: Bound<'py, PyArray2<f64>>,
    centres: Vector<'py>,
    scale_factors: Vector<'py>,
    total_weight: f64,
    criterion_context: PyCriterionContext,
}

#[pyfunction]
pub fn reduce_rows<'py>(
    py: Python<'py>,
    design: PyDesignArrays,
    thread_count: usize,
) -> PyResult<RowReduction<'py>> {
    let owner = Bound::new(py, ReductionOwner(design.run(py, thread_count, ridge::reduce_rows)?))?;
    let result = &owner.get().0;
    let (variable_count, values) = (result.centres.len(), result.coordinates());
    let shape = (variable_count, result.dimensions).strides((values.len() / variable_count, 1));
    let view = ArrayView2::from_shape(shape, values).expect("the padding is included");
    Ok(RowReduction {
        // SAFETY: the array holds `owner`, which is frozen, and so never moves or frees the values.
        coordinates: unsafe { PyArray2::borrow_from_array(&view, owner.clone().into_any()) },
        centres: result.centres.to_pyarray(py),
        scale_factors: result.scale_factors.to_pyarray(py),
        total_weight: result.total_weight,
        criterion_context: result.criterion_context.clone().into(),
    })
}

#[derive(IntoPyObject)]
pub struct RobustFit<'py> {
    ols_fit: LeastSquaresFit<'py>,
    weighted_fit: LeastSquaresFit<'py>,
    weights: Vector<'py>,
    scale: f64,
    std_error_ratio: f64,
    converged: bool,
}

#[pyfunction]
pub fn fit_robust<'py>(
    py: Python<'py>,
    design: PyDesignArrays,
    products: Vec<Product>,
    method: &str,
    seed: u64,
    thread_count: usize,
) -> PyResult<RobustFit<'py>> {
    let method = match method {
        "huber" => RobustMethod::Huber,
        "bisquare" => RobustMethod::Bisquare,
        "mm" => RobustMethod::Mm { seed },
        _ => return Err(PyValueError::new_err(format!("unknown robust method {method:?}"))),
    };
    let fit = design.run(py, thread_count, |design, execution| {
        robust::fit(design, &products, method, execution)
    })?;
    Ok(RobustFit {
        ols_fit: LeastSquaresFit::new(py, fit.ols_fit)?,
        weighted_fit: LeastSquaresFit::new(py, fit.weighted_fit)?,
        weights: fit.weights.into_pyarray(py),
        scale: fit.scale,
        std_error_ratio: fit.std_error_ratio,
        converged: fit.converged,
    })
}
