//! Linear functions of each row of a design, a block at a time, without a copy of the data.

use std::ops::Range;

use nalgebra::DMatrixView;
use rayon::prelude::*;

use crate::Result;
use crate::error::require;
use crate::execution::ExecutionContext;
use crate::linalg::{MATMUL_BLOCK_ROWS, PackedMatrix, Vectors, add_squares};

const ROWS_PER_TASK: usize = 8 * MATMUL_BLOCK_ROWS;

/// Maps each row x to M (x − centres).
pub struct Projection<'a> {
    columns: Vec<&'a [f64]>,
    pub(super) row_count: usize,
    centres: &'a [f64],
    matrix: DMatrixView<'a, f64>,
    pub(super) dimensions: usize,
}

impl<'a> Projection<'a> {
    pub fn new(
        columns: Vec<&'a [f64]>,
        row_count: usize,
        centres: &'a [f64],
        matrix: DMatrixView<'a, f64>,
    ) -> Result<Self> {
        let (dimensions, column_count) = matrix.shape();
        require(
            column_count == columns.len() && column_count == centres.len(),
            "matrix and centres must have one entry per column",
        )?;
        require(
            columns.iter().all(|column| column.len() == row_count),
            "columns must have equal lengths",
        )?;
        Ok(Self { columns, row_count, centres, matrix, dimensions })
    }

    /// The number of multiplications in one pass.
    pub fn count_operations(&self) -> usize {
        self.row_count * self.columns.len() * self.dimensions
    }

    /// Passes the images of each block of rows to `visit`, with the state of that block's task. The
    /// tasks depend on the number of rows alone, and their states are returned in order.
    pub(super) fn visit_blocks<T: Send>(
        &self,
        execution: &ExecutionContext,
        create_state: impl Fn() -> T + Sync,
        visit: impl Fn(&mut T, Range<usize>, &mut Vectors) + Sync,
    ) -> Result<Vec<T>> {
        let row_count = self.row_count;
        let packed_matrix =
            PackedMatrix::new(self.columns.len(), self.dimensions, |k, t| self.matrix[(t, k)]);
        let task_rows = ROWS_PER_TASK.max((row_count / 256).next_multiple_of(MATMUL_BLOCK_ROWS));
        let task = |index: usize| {
            let mut state = create_state();
            let mut block = Vectors::zeros(self.centres.len(), MATMUL_BLOCK_ROWS);
            let mut images = Vectors::zeros(self.dimensions, MATMUL_BLOCK_ROWS);
            for first in (index * task_rows..row_count.min((index + 1) * task_rows))
                .step_by(MATMUL_BLOCK_ROWS)
            {
                execution.check_interrupt()?;
                let block_rows = first..row_count.min(first + MATMUL_BLOCK_ROWS);
                vectorized!(|simd| {
                    for (j, column) in self.columns.iter().enumerate() {
                        for (out, value) in block[j].iter_mut().zip(&column[block_rows.clone()]) {
                            *out = value - self.centres[j];
                        }
                    }
                    packed_matrix.apply(simd, &block, &mut images);
                });
                visit(&mut state, block_rows, &mut images);
            }
            Ok(state)
        };
        (0..row_count.div_ceil(task_rows)).into_par_iter().map(task).collect()
    }

    /// The squared norm of each row's image plus `shift`.
    pub fn compute_squared_norms(
        &self,
        shift: &[f64],
        execution: &ExecutionContext,
    ) -> Result<Vec<f64>> {
        require(shift.len() == self.dimensions, "shift must have one entry per row of matrix")?;
        let task_results =
            self.visit_blocks(execution, Vec::new, |squared_norms, rows, images| {
                let mut sums = [0.0; MATMUL_BLOCK_ROWS];
                vectorized!(|simd| for (k, shift) in shift.iter().enumerate() {
                    images[k].iter_mut().for_each(|value| *value += shift);
                    add_squares(simd, &mut sums, 1.0, &images[k]);
                });
                squared_norms.extend_from_slice(&sums[..rows.len()]);
            })?;
        Ok(task_results.concat())
    }

    /// The image of each row under a map of one dimension, which needs no blocks.
    pub fn compute_linear_predictor(&self) -> Result<Vec<f64>> {
        require(self.dimensions == 1, "matrix must have one row")?;
        let mut predictions = vec![0.0; self.row_count];
        predictions.par_chunks_mut(ROWS_PER_TASK).enumerate().for_each(|(task, out)| {
            for ((column, centre), slope) in self.columns.iter().zip(self.centres).zip(&self.matrix)
            {
                let values = &column[task * ROWS_PER_TASK..];
                vectorized!(|_simd| for (out, value) in out.iter_mut().zip(values) {
                    *out += slope * (value - centre);
                });
            }
        });
        Ok(predictions)
    }
}
