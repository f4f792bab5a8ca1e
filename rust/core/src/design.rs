//! The observations of a regression, and their centred, weighted and scaled form.

use std::ops::Range;

use rayon::prelude::*;

use crate::Result;
use crate::error::require;
use crate::execution::ExecutionContext;
use crate::linalg::{DoubleDouble, OrthonormalBasis, Vectors, compute_r_factor};
use crate::simd::{Simd, as_lanes, splat};

/// The number of rows that are summed sequentially, and that give the initial estimate of a mean.
const BLOCK_ROWS: usize = 1024;
/// The rounding error of the stored values, relative to a column's uncentred norm. It covers
/// numbers that a spreadsheet saved with 15 digits.
pub(crate) const STORAGE_ROUNDING: f64 = 4e-15;
/// The rounding error of the factorizations, relative to the centred norm.
const ARITHMETIC_ROUNDING: f64 = 2e-14;

/// Finite observations. The intercept is not among the columns.
#[derive(Clone)]
pub struct DesignArrays<'a> {
    pub columns: Vec<&'a [f64]>,
    pub response: &'a [f64],
    /// Positive weights, inversely proportional to each row's variance.
    pub weights: Option<&'a [f64]>,
    pub has_intercept: bool,
}

/// How one variable is standardized.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Standardization {
    /// The mean is `centre + centre_error`, because one `f64` is too coarse under a large offset.
    pub centre: f64,
    pub centre_error: f64,
    /// The weighted norm after centring.
    pub norm: f64,
    /// The norm of the variable's rounding error, relative to `norm`.
    pub relative_error: f64,
}

/// A design whose variables (the columns, then the response) are read centred, weighted and scaled
/// to unit norm.
pub(crate) struct StandardizedDesign<'a> {
    pub design: &'a DesignArrays<'a>,
    pub scales: Vec<Standardization>,
    pub total_weight: f64,
    sqrt_weights: Option<Vec<f64>>,
}

/// The standardized variables as vectors. A *row space* has one coordinate per row, which leverages
/// need. A *reduced space* is a rotation of it into fewer coordinates, which is enough for any RSS.
pub(crate) struct VariableSpace {
    /// The columns, then the response.
    vectors: Vectors,
    /// The relative rounding error of each variable. See [`Standardization::relative_error`].
    pub relative_error: Vec<f64>,
    /// The unit vector of the intercept, if there is one and the coordinates are rows.
    pub intercept: Option<Vectors>,
}

impl DesignArrays<'_> {
    pub fn row_count(&self) -> usize {
        self.response.len()
    }

    pub(crate) fn variable(&self, index: usize) -> &[f64] {
        self.columns.get(index).unwrap_or(&self.response)
    }

    pub(crate) fn standardize(&self) -> Result<StandardizedDesign<'_>> {
        let row_count = self.row_count();
        require(row_count > 0, "the design has no rows")?;
        let mut variables = self.columns.iter().chain(&self.weights);
        require(
            variables.all(|values| values.len() == row_count),
            "columns, response and weights must have equal lengths",
        )?;
        let weights = self.weights.unwrap_or_default();
        require(weights.iter().all(|&weight| weight > 0.0), "weights must be positive")?;

        let total_weight =
            self.weights.map_or(row_count as f64, |w| compute_moments(w, None, 0.0)[0]);
        let scales: Vec<Standardization> = (0..self.columns.len() + 1)
            .into_par_iter()
            .with_min_len(1 + 50_000 / row_count)
            .map(|index| self.compute_standardization(self.variable(index), total_weight))
            .collect();
        require(scales.iter().all(|scale| scale.norm.is_finite()), "values must be finite")?;
        let sqrt_weights = self.weights.map(|weights| weights.iter().map(|w| w.sqrt()).collect());
        Ok(StandardizedDesign { design: self, scales, total_weight, sqrt_weights })
    }

    /// One pass suffices if the first rows estimate the mean to within a standard deviation.
    fn compute_standardization(&self, values: &[f64], total_weight: f64) -> Standardization {
        let head = &values[..values.len().min(BLOCK_ROWS)];
        let guess = if self.has_intercept { compute_moments(head, None, 0.0)[0] } else { 0.0 };
        let (mut mean, mut sum_of_squares) = (DoubleDouble::from(guess / head.len() as f64), 0.0);
        for _ in 0..8 {
            let [sum, squares_about_guess] = compute_moments(values, self.weights, mean.high);
            let centre_error = if self.has_intercept { sum / total_weight } else { 0.0 };
            mean = DoubleDouble::from(mean.high) + DoubleDouble::from(centre_error);
            sum_of_squares = squares_about_guess - sum * centre_error;
            if sum_of_squares >= 0.5 * squares_about_guess {
                break;
            }
        }
        let DoubleDouble { high: centre, low: centre_error } = mean;
        let norm = if sum_of_squares < 0.0 { 0.0 } else { sum_of_squares.sqrt() };
        let uncentred = norm.hypot(centre * total_weight.sqrt());
        let relative_error = STORAGE_ROUNDING * uncentred / norm + ARITHMETIC_ROUNDING;
        // `min` also turns the NaN of an all-zero variable into 1, which marks it as constant.
        Standardization { centre, centre_error, norm, relative_error: relative_error.min(1.0) }
    }
}

/// Σ w (x − centre) and Σ w (x − centre)², summed pairwise so that the error does not grow with
/// the rows.
fn compute_moments(values: &[f64], weights: Option<&[f64]>, centre: f64) -> [f64; 2] {
    if values.len() > BLOCK_ROWS {
        let half = (values.len() / 2).next_multiple_of(BLOCK_ROWS);
        let left = compute_moments(&values[..half], weights.map(|w| &w[..half]), centre);
        let right = compute_moments(&values[half..], weights.map(|w| &w[half..]), centre);
        return [left[0] + right[0], left[1] + right[1]];
    }
    static ONES: [f64; BLOCK_ROWS] = [1.0; BLOCK_ROWS];
    vectorized!(|simd| compute_block_moments(
        simd,
        values,
        weights.unwrap_or(&ONES[..values.len()]),
        centre
    ))
}

#[inline(always)]
fn compute_block_moments<S: Simd>(
    simd: S,
    values: &[f64],
    weights: &[f64],
    centre: f64,
) -> [f64; 2] {
    let (mut sums, mut squares) = (splat(simd, 0.0), splat(simd, 0.0));
    for (&value, &weight) in as_lanes(simd, values).iter().zip(as_lanes(simd, weights)) {
        let deviation = value - splat(simd, centre);
        sums = sums + weight * deviation;
        squares = squares.add_product(weight * deviation, deviation);
    }
    let mut totals = [sums.sum(), squares.sum()];
    let vectorized_count = values.len() - values.len() % S::F64_LANES;
    for (value, weight) in values[vectorized_count..].iter().zip(&weights[vectorized_count..]) {
        totals[0] += weight * (value - centre);
        totals[1] += weight * (value - centre) * (value - centre);
    }
    totals
}

impl Standardization {
    /// The factor that gives unit norm. A variable that is constant to rounding becomes zero.
    pub fn factor(&self) -> f64 {
        if self.relative_error < 1.0 { self.norm.recip() } else { 0.0 }
    }
}

impl StandardizedDesign<'_> {
    pub fn response_scale(&self) -> Standardization {
        self.scales[self.design.columns.len()]
    }

    fn read_variable(&self, variable: usize, rows: Range<usize>, out: &mut [f64]) {
        let scale = self.scales[variable];
        let factor = scale.factor();
        let values = &self.design.variable(variable)[rows.clone()];
        vectorized!(|_simd| {
            for (out, value) in out.iter_mut().zip(values) {
                *out = (value - scale.centre - scale.centre_error) * factor;
            }
            if let Some(sqrt_weights) = &self.sqrt_weights {
                out.iter_mut()
                    .zip(&sqrt_weights[rows])
                    .for_each(|(out, sqrt_weight)| *out *= sqrt_weight);
            }
        });
    }

    /// The variables with one coordinate per row.
    pub fn build_row_space(&self) -> VariableSpace {
        let row_count = self.design.row_count();
        let read = |variable, out: &mut [f64]| {
            self.read_variable(variable, 0..row_count, &mut out[..row_count])
        };
        let vectors = Vectors::from_fn(self.scales.len(), row_count, read);
        let intercept = self.design.has_intercept.then(|| {
            let mut unit = Vectors::zeros(1, row_count);
            for row in 0..row_count {
                let sqrt_weight = self.sqrt_weights.as_ref().map_or(1.0, |roots| roots[row]);
                unit[0][row] = sqrt_weight / self.total_weight.sqrt();
            }
            unit
        });
        self.build_space(vectors, intercept)
    }

    /// The variables as the columns of their R factor, which preserves all inner products and so
    /// every RSS.
    pub fn build_reduced_space(&self, execution: &ExecutionContext) -> Result<VariableSpace> {
        let (rows, variables) = (self.design.row_count(), self.scales.len());
        if rows <= variables {
            return Ok(self.build_row_space());
        }
        let read = |variable: usize, rows: Range<usize>, out: &mut [f64]| {
            self.read_variable(variable, rows, out);
        };
        Ok(self.build_space(compute_r_factor(0..rows, variables, &read, execution)?, None))
    }

    fn build_space(&self, vectors: Vectors, intercept: Option<Vectors>) -> VariableSpace {
        let relative_error = self.scales.iter().map(|scale| scale.relative_error).collect();
        VariableSpace { vectors, relative_error, intercept }
    }
}

impl VariableSpace {
    pub fn column_count(&self) -> usize {
        self.vectors.count() - 1
    }

    /// The padded number of coordinates.
    pub fn width(&self) -> usize {
        self.vectors.width()
    }

    pub fn column(&self, index: usize) -> &[f64] {
        &self.vectors[index]
    }

    pub fn response(&self) -> &[f64] {
        &self.vectors[self.column_count()]
    }

    pub fn variables(&self) -> &Vectors {
        &self.vectors
    }

    /// The leverages of the model without columns. Requires a row space.
    pub fn compute_intercept_leverages(&self) -> Vec<f64> {
        let squares = |unit: &Vectors| unit[0].iter().map(|entry| entry * entry).collect();
        self.intercept.as_ref().map_or_else(|| vec![0.0; self.width()], squares)
    }

    /// Resets `basis` to the intercept alone.
    pub fn initialize_basis(&self, basis: &mut OrthonormalBasis) {
        basis.reset(self.width());
        if let Some(intercept) = &self.intercept {
            let norm = basis.project(&intercept[0]);
            basis.extend(norm);
        }
    }
}
