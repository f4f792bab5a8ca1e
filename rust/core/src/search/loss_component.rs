//! The components of a search's loss: one least-squares problem for each response and each split.
//!
//! The loss of a subset is the weighted sum of its losses in the components. With one response and
//! no held-out rows there is a single component, of weight 1.

use std::sync::OnceLock;

use rayon::prelude::*;

use super::request::Split;
use crate::Result;
use crate::design::{DesignArrays, VariableSpace};
use crate::error::require;
use crate::execution::ExecutionContext;
use crate::linalg::{Vectors, compute_r_factor, dot};
use crate::simd::{Simd, as_lanes, splat};

/// The number of columns whose cross-products are computed in one pass over the data.
pub(super) const PRODUCT_BATCH_SIZE: usize = 6;

#[derive(Debug, Clone, Copy)]
pub(crate) struct Losses {
    pub rss: f64,
    /// PRESS or the error on the test rows where the problem has one; else RSS again.
    pub loss: f64,
    /// The number of estimable columns.
    pub rank: usize,
}

pub(crate) struct LossComponent {
    pub space: VariableSpace,
    /// The variables on the test rows, in the units of `space`.
    pub test_coordinates: Option<Vectors>,
    /// The weight of this component in the total loss.
    pub weight: f64,
    /// The largest relative rounding error of a column that is not constant.
    pub max_relative_error: f64,
    /// The rows of the cross-product matrix, computed on demand.
    products: Vec<OnceLock<Vectors>>,
    moments: [Vec<f64>; 2],
}

impl LossComponent {
    pub fn new(space: VariableSpace, weight: f64) -> Self {
        let variables = space.variables();
        let indices =
            (0..variables.count()).into_par_iter().with_min_len(1 + 200_000 / space.width());
        let pairs = indices.map(|j| {
            let values = &variables[j];
            vectorized!(|simd| (dot(simd, values, values), dot(simd, values, space.response())))
        });
        let mut moments: [Vec<f64>; 2] = pairs.unzip().into();
        moments.iter_mut().for_each(|row| row.resize(row.len().next_multiple_of(8), 0.0));
        let relative_errors = space.relative_error[..space.column_count()].iter().copied();
        Self {
            max_relative_error: relative_errors
                .filter(|&relative_error| relative_error < 1.0)
                .fold(0.0, f64::max),
            products: vec![OnceLock::new(); space.column_count()],
            moments,
            space,
            test_coordinates: None,
            weight,
        }
    }

    /// A residual norm above which a refit certainly counts a column as estimable, after columns
    /// whose smallest residual norm was `min_pivot`. Slopes on those are of the order of its
    /// reciprocal, and multiply their rounding errors.
    pub fn get_min_estimable_norm(&self, min_pivot: f64) -> f64 {
        1e3 * self.max_relative_error / min_pivot
    }

    /// Each variable's squared norm and its inner product with the response, padded as vectors are.
    pub fn moments(&self) -> &[Vec<f64>; 2] {
        &self.moments
    }

    /// A component whose loss is the sum of squared errors on the test rows of `test_design`,
    /// divided by `loss_scale`.
    pub fn from_split(
        design: &DesignArrays,
        test_design: &DesignArrays,
        split: &Split,
        loss_scale: f64,
        execution: &ExecutionContext,
    ) -> Result<Self> {
        let variable_count = design.columns.len() + 1;
        let are_valid = |rows: &[usize], arrays: &DesignArrays| {
            rows.iter().all(|&row| row < arrays.row_count())
        };
        require(
            are_valid(&split.train, design) && are_valid(&split.test, test_design),
            "a split has a row index that is out of range",
        )?;
        require(
            test_design.columns.len() + 1 == variable_count,
            "the test design and the design must have equal column counts",
        )?;

        let select_training_rows =
            |values: &[f64]| split.train.iter().map(|&row| values[row]).collect::<Vec<_>>();
        let copies: Vec<Vec<f64>> =
            (0..variable_count).map(|j| select_training_rows(design.variable(j))).collect();
        let weights = design.weights.map(select_training_rows);
        let mut training = design.clone();
        training.columns = copies[..variable_count - 1].iter().map(Vec::as_slice).collect();
        (training.response, training.weights) = (&copies[variable_count - 1], weights.as_deref());
        let standardized = training.standardize()?;

        // A response that is constant on the training rows still has errors on the others.
        let response = standardized.response_scale();
        let response_norm = if response.factor() > 0.0 { response.norm } else { 1.0 };
        let read = |variable: usize, rows: std::ops::Range<usize>, out: &mut [f64]| {
            let (scale, values) = (standardized.scales[variable], test_design.variable(variable));
            let factor =
                if variable + 1 == variable_count { response_norm.recip() } else { scale.factor() };
            for (out, &row) in out.iter_mut().zip(&split.test[rows]) {
                let sqrt_weight = test_design.weights.map_or(1.0, |weights| weights[row].sqrt());
                *out = (values[row] - scale.centre - scale.centre_error) * factor * sqrt_weight;
            }
        };
        let rows = 0..split.test.len();
        let test_coordinates = if rows.len() > variable_count {
            compute_r_factor(rows, variable_count, &read, execution)?
        } else {
            let mut test_coordinates = Vectors::zeros(variable_count, rows.len());
            (0..variable_count).for_each(|j| read(j, rows.clone(), &mut test_coordinates[j]));
            test_coordinates
        };
        Ok(Self {
            test_coordinates: Some(test_coordinates),
            ..Self::new(
                standardized.build_reduced_space(execution)?,
                response_norm * response_norm / loss_scale,
            )
        })
    }

    /// The chosen variables, each with its test coordinates after its training coordinates.
    ///
    /// A linear combination that is fitted on the training coordinates then yields its predictions
    /// in the test coordinates.
    pub fn stack_variables(&self, variables: impl ExactSizeIterator<Item = usize>) -> Vectors {
        let training_width = self.space.width();
        let width = training_width + self.test_coordinates.as_ref().map_or(0, Vectors::width);
        let mut stack = Vectors::zeros(variables.len(), width);
        for (index, variable) in variables.enumerate() {
            stack[index][..training_width].copy_from_slice(&self.space.variables()[variable]);
            if let Some(test_coordinates) = &self.test_coordinates {
                stack[index][training_width..].copy_from_slice(&test_coordinates[variable]);
            }
        }
        stack
    }

    pub fn has_products(&self, column: usize) -> bool {
        self.products[column].get().is_some()
    }

    /// The inner products of one column with every variable, computed on first use.
    pub fn get_products(&self, column: usize) -> &[f64] {
        if !self.has_products(column) {
            self.compute_products([column; PRODUCT_BATCH_SIZE]);
        }
        &self.products[column].get().expect("the products were just computed")[0]
    }

    /// A pass over the data is limited by memory bandwidth, so several columns cost little more
    /// than one.
    pub fn compute_products(&self, columns: [usize; PRODUCT_BATCH_SIZE]) {
        let (variables, batch) = (self.space.variables(), columns.map(|j| self.space.column(j)));
        let mut batch_products = vec![[0.0; PRODUCT_BATCH_SIZE]; variables.count()];
        let chunk_size = 1 + 200_000 / variables.width();
        batch_products.par_chunks_mut(chunk_size).enumerate().for_each(
            |(chunk_index, batch_products)| {
                vectorized!(|simd| for (out, j) in
                    batch_products.iter_mut().zip(chunk_index * chunk_size..)
                {
                    *out = dot_batch(simd, &variables[j], batch);
                });
            },
        );
        for (index, column) in columns.into_iter().enumerate() {
            self.products[column].get_or_init(|| {
                let mut row = Vectors::zeros(1, batch_products.len());
                row[0]
                    .iter_mut()
                    .zip(&batch_products)
                    .for_each(|(cell, products)| *cell = products[index]);
                row
            });
        }
    }
}

#[inline(always)]
fn dot_batch<S: Simd>(
    simd: S,
    shared: &[f64],
    others: [&[f64]; PRODUCT_BATCH_SIZE],
) -> [f64; PRODUCT_BATCH_SIZE] {
    let shared = as_lanes(simd, shared);
    let (mut sources, mut sums) =
        ([shared; PRODUCT_BATCH_SIZE], [splat(simd, 0.0); PRODUCT_BATCH_SIZE]);
    for k in 0..PRODUCT_BATCH_SIZE {
        sources[k] = &as_lanes(simd, others[k])[..shared.len()];
    }
    for (index, &value) in shared.iter().enumerate() {
        for k in 0..PRODUCT_BATCH_SIZE {
            sums[k] = sums[k].add_product(value, sources[k][index]);
        }
    }
    let mut totals = [0.0; PRODUCT_BATCH_SIZE];
    for k in 0..PRODUCT_BATCH_SIZE {
        totals[k] = sums[k].sum();
    }
    totals
}
