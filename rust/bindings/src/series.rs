//! Kernels over many series at once. The series are concatenated along the last axis, and have
//! `lengths`.

use std::ops::Range;

use numpy::ndarray::ArrayD;
use numpy::{IntoPyArray, PyArrayDyn, PyReadonlyArray1, PyReadonlyArrayDyn, PyUntypedArrayMethods};
use optreg_core::series::{self, RankScorer};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

type Values<'py> = PyReadonlyArrayDyn<'py, f64>;
type Lengths<'py> = PyReadonlyArray1<'py, isize>;
type Results<'py> = PyResult<Bound<'py, PyArrayDyn<f64>>>;

/// The range of each series of each row in the flattened array.
fn compute_ranges(values: &Values, lengths: &Lengths) -> PyResult<Vec<Range<usize>>> {
    let lengths = lengths.as_slice()?;
    let width = values.shape().last().map_or(0, |&width| width as isize);
    let is_valid =
        lengths.iter().all(|&length| length > 0) && lengths.iter().sum::<isize>() == width;
    if !is_valid || !values.is_c_contiguous() {
        return Err(PyValueError::new_err(
            "lengths must be positive and sum to the last axis of a C-contiguous array",
        ));
    }
    let mut stop = 0;
    let ranges = lengths.iter().cycle().map(|&length| {
        stop += length as usize;
        stop - length as usize..stop
    });
    Ok(ranges.take_while(|range| range.end <= values.len()).collect())
}

fn to_array<'py>(py: Python<'py>, shape: &[&[usize]], numbers: Vec<f64>) -> Results<'py> {
    let array = ArrayD::from_shape_vec(shape.concat(), numbers);
    Ok(array.map_err(|error| PyValueError::new_err(error.to_string()))?.into_pyarray(py))
}

/// Stacks the `K` results that a kernel writes for each value.
fn apply_to_series<'py, const K: usize>(
    values: &Values<'py>,
    lengths: &Lengths,
    mut kernel: impl FnMut(&[f64], usize, [&mut [f64]; K]),
) -> Results<'py> {
    let flat = values.as_slice()?;
    let mut results = vec![0.0; K * flat.len()];
    for range in compute_ranges(values, lengths)? {
        let mut outputs = results.chunks_mut(flat.len()).map(|row| &mut row[range.clone()]);
        let out = std::array::from_fn(|_| outputs.next().unwrap_or_default());
        kernel(&flat[range.clone()], range.start, out);
    }
    to_array(values.py(), &[&[K], values.shape()], results)
}

#[pyfunction]
pub fn compute_rank_scores<'py>(values: Values<'py>, lengths: Lengths) -> Results<'py> {
    let mut scorer = RankScorer::default();
    apply_to_series(&values, &lengths, |values, _, out| scorer.compute_scores(values, out))
}

#[pyfunction]
pub fn compute_split_moments<'py>(values: Values<'py>, lengths: Lengths) -> Results<'py> {
    apply_to_series(&values, &lengths, |values, _, out| series::compute_split_moments(values, out))
}

/// All rows use the same `added_variances`.
#[pyfunction]
pub fn fit_step_regressions<'py>(
    values: Values<'py>,
    lengths: Lengths,
    added_variances: PyReadonlyArray1<f64>,
    lag_2_penalty: f64,
) -> Results<'py> {
    let added_variances = added_variances.as_slice()?;
    if values.shape().last() != Some(&added_variances.len()) {
        return Err(PyValueError::new_err("added_variances must match the last axis of values"));
    }
    apply_to_series(&values, &lengths, |values, start, out| {
        series::fit_step_regressions(
            values,
            &added_variances[start % added_variances.len()..],
            lag_2_penalty,
            out,
        )
    })
}

/// For each row and series, the four results of [`series::summarize_likelihood_profile`].
#[pyfunction]
pub fn summarize_likelihood_profiles<'py>(
    log_likelihoods: Values<'py>,
    lengths: Lengths,
    max_drop: f64,
) -> Results<'py> {
    let (flat, ranges) = (log_likelihoods.as_slice()?, compute_ranges(&log_likelihoods, &lengths)?);
    let summaries = ranges
        .into_iter()
        .flat_map(|range| series::summarize_likelihood_profile(&flat[range], max_drop))
        .collect();
    let rows = log_likelihoods.shape().split_last().map_or(&[][..], |(_, rows)| rows);
    to_array(log_likelihoods.py(), &[rows, &[lengths.len(), 4]], summaries)
}

#[pyfunction]
pub fn compute_partial_autocorrelations(
    centred: PyReadonlyArray1<f64>,
    lag_count: usize,
) -> PyResult<Vec<f64>> {
    Ok(series::compute_partial_autocorrelations(centred.as_slice()?, lag_count))
}
