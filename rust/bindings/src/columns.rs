//! Copies of the user's columns.

use numpy::ndarray::{ArrayViewMut1, s};
use numpy::{PyArray2, PyArrayMethods, PyReadwriteArray2};
use optreg_core::gather::{self, ValueRange};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::convert::Vector;
use crate::supervised::run_supervised;

#[derive(FromPyObject)]
pub enum Columns<'py> {
    /// One row per column. For thousands of columns this converts faster than a list.
    Array(Bound<'py, PyArray2<f64>>),
    List(Vec<Vector<'py>>),
}

/// Fills the rows of `matrix` with the columns, and returns their ranges.
#[pyfunction]
pub fn copy_columns(
    py: Python<'_>,
    columns: Columns<'_>,
    mut matrix: PyReadwriteArray2<'_, f64>,
    thread_count: usize,
) -> PyResult<Vec<ValueRange>> {
    // SAFETY: the core never writes to the user's arrays, and `matrix` is new. A checked borrow
    // would compare each column with all others of its table, which takes quadratic time.
    let views: Vec<_> = match &columns {
        Columns::Array(array) => unsafe { array.as_array() }.into_outer_iter().collect(),
        Columns::List(list) => list.iter().map(|column| unsafe { column.as_array() }).collect(),
    };
    let (column_count, row_count) = matrix.as_array().dim();
    if views.len() != column_count || views.iter().any(|view| view.len() != row_count) {
        return Err(PyValueError::new_err("the matrix does not have the shape of the columns"));
    }
    let copy = |column: usize, first: usize, out: &mut [f64]| {
        let block = views[column].slice(s![first..first + out.len()]);
        ArrayViewMut1::from(out).assign(&block);
    };
    let matrix = matrix.as_slice_mut()?;
    if gather::is_small(row_count, column_count) {
        return Ok(gather::gather_columns(matrix, column_count, copy));
    }
    run_supervised(py, thread_count, |_| Ok(gather::gather_columns(matrix, column_count, copy)))
}
