//! Kernels for simulation.

use numpy::{IntoPyArray, PyReadonlyArray1};
use optreg_core::simulation;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::convert::Vector;

#[pyfunction]
pub fn interpolate_linear<'py>(
    points: PyReadonlyArray1<'py, f64>,
    knots: PyReadonlyArray1<f64>,
    values: PyReadonlyArray1<f64>,
) -> PyResult<Vector<'py>> {
    let (knots, values) = (knots.as_slice()?, values.as_slice()?);
    if knots.len() < 2 || knots.len() != values.len() {
        return Err(PyValueError::new_err(
            "knots and values must have equal lengths of at least 2",
        ));
    }
    Ok(simulation::interpolate_linear(points.as_slice()?, knots, values).into_pyarray(points.py()))
}

/// `rows` and the result are flattened row-major matrices of 4 columns.
#[pyfunction]
pub fn sample_subset_sums<'py>(
    rows: PyReadonlyArray1<'py, f64>,
    size: usize,
    draw_count: usize,
    seed: u64,
) -> PyResult<Vector<'py>> {
    let (py, (rows, rest)) = (rows.py(), rows.as_slice()?.as_chunks::<4>());
    if size > rows.len() || !rest.is_empty() {
        return Err(PyValueError::new_err("rows must hold at least size rows of 4 values"));
    }
    Ok(simulation::sample_subset_sums(rows, size, draw_count, seed)
        .into_flattened()
        .into_pyarray(py))
}
