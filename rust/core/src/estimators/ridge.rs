//! The two passes of ridge regression: the reduction of the rows, and PRESS at every penalty.

use nalgebra::DMatrixView;

use super::projection::Projection;
use crate::Result;
use crate::criteria::{CriterionContext, compute_press};
use crate::design::{DesignArrays, VariableSpace};
use crate::error::require;
use crate::execution::ExecutionContext;
use crate::linalg::{MATMUL_BLOCK_ROWS, PackedMatrix, Vectors};

/// The columns and then the response: centred, weighted, of unit norm, and in no more coordinates
/// than there are variables.
pub struct RowReduction {
    space: VariableSpace,
    pub dimensions: usize,
    pub centres: Vec<f64>,
    /// The factor that scaled each variable to unit norm; zero for a constant.
    pub scale_factors: Vec<f64>,
    pub total_weight: f64,
    pub criterion_context: CriterionContext,
}

impl RowReduction {
    /// One variable after another, each with its `dimensions` and then some padding.
    pub fn coordinates(&self) -> &[f64] {
        self.space.variables().slice(0..self.centres.len()).values
    }
}

pub fn reduce_rows(design: &DesignArrays, execution: &ExecutionContext) -> Result<RowReduction> {
    let standardized = design.standardize()?;
    Ok(RowReduction {
        space: standardized.build_reduced_space(execution)?,
        dimensions: standardized.scales.len().min(design.row_count()),
        centres: standardized.scales.iter().map(|scale| scale.centre).collect(),
        scale_factors: standardized.scales.iter().map(|scale| scale.factor()).collect(),
        total_weight: standardized.total_weight,
        criterion_context: CriterionContext::new(&standardized),
    })
}

/// PRESS at each penalty, given the rows' principal components t and a centred response.
///
/// `slopes` and `precisions` have a row per penalty λ and a column per component. With singular
/// values d, the precisions are 1/(d² + λ). A row of weight w then has the fitted value Σ slopeₖ tₖ
/// and the leverage w (`intercept_leverage` + Σ precisionₖ tₖ²), where `intercept_leverage` is the
/// intercept's contribution.
pub fn compute_press_path(
    design: &DesignArrays,
    components: &Projection,
    slopes: DMatrixView<f64>,
    precisions: DMatrixView<f64>,
    intercept_leverage: f64,
    execution: &ExecutionContext,
) -> Result<Vec<f64>> {
    let (penalty_count, component_count) = slopes.shape();
    require(
        components.row_count == design.row_count(),
        "components and design must have equal row counts",
    )?;
    require(precisions.shape() == slopes.shape(), "slopes and precisions must have equal shapes")?;
    require(component_count == components.dimensions, "slopes must have one column per component")?;
    let [slopes, precisions] = [slopes, precisions]
        .map(|matrix| PackedMatrix::new(component_count, penalty_count, |k, t| matrix[(t, k)]));
    let scratch = || Vectors::zeros(penalty_count, MATMUL_BLOCK_ROWS);
    let create_state = || (vec![0.0; penalty_count], scratch(), scratch());
    let task_results = components.visit_blocks(
        execution,
        create_state,
        |(sums, errors, leverages), rows, images| {
            // Past the last row the weights are zero.
            let (mut weights, mut response) = ([0.0; MATMUL_BLOCK_ROWS], [0.0; MATMUL_BLOCK_ROWS]);
            for (i, row) in rows.enumerate() {
                weights[i] = design.weights.map_or(1.0, |weights| weights[row]);
                response[i] = design.response[row];
            }
            let sqrt_weights = weights.map(f64::sqrt);
            vectorized!(|simd| {
                slopes.apply(simd, images, errors);
                for k in 0..component_count {
                    images[k].iter_mut().for_each(|value| *value *= *value);
                }
                precisions.apply(simd, images, leverages);
                for (index, sum) in sums.iter_mut().enumerate() {
                    let errors = &mut errors[index][..MATMUL_BLOCK_ROWS];
                    let leverages = &mut leverages[index][..MATMUL_BLOCK_ROWS];
                    for i in 0..MATMUL_BLOCK_ROWS {
                        errors[i] = sqrt_weights[i] * (response[i] - errors[i]);
                        leverages[i] = weights[i] * (intercept_leverage + leverages[i]);
                    }
                    *sum += compute_press(errors, leverages);
                }
            });
        },
    )?;
    Ok((0..penalty_count)
        .map(|index| task_results.iter().map(|task_result| task_result.0[index]).sum())
        .collect())
}
