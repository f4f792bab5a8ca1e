//! Exact linear dependencies among the columns of a design.

use crate::Result;
use crate::design::{DesignArrays, StandardizedDesign, VariableSpace};
use crate::execution::ExecutionContext;
use crate::subset_qr::SubsetQr;

/// `column = constant + Σ slope × other column`, to rounding, in the original units.
#[derive(Debug, Clone, PartialEq)]
pub struct Dependency {
    pub column: usize,
    pub slopes: Vec<(usize, f64)>,
    pub constant: f64,
}

/// Finds each column that is a linear combination of the columns before it.
pub fn find_dependencies(
    design: &DesignArrays,
    execution: &ExecutionContext,
) -> Result<Vec<Dependency>> {
    let standardized = design.standardize()?;
    find_dependencies_in(&standardized, &standardized.build_reduced_space(execution)?, execution)
}

pub(crate) fn find_dependencies_in(
    standardized: &StandardizedDesign,
    space: &VariableSpace,
    execution: &ExecutionContext,
) -> Result<Vec<Dependency>> {
    let dimensions =
        standardized.design.row_count() - usize::from(standardized.design.has_intercept);
    let mut qr = SubsetQr::new(space);
    let (mut independent, mut dependencies) = (Vec::new(), Vec::new());
    for column in 0..space.column_count() {
        execution.check_interrupt()?;
        // Once the columns span every dimension, all later ones are trivially dependent.
        if independent.len() == dimensions {
            break;
        }
        if qr.push(column) {
            independent.push(column);
            continue;
        }
        let slopes: Vec<(usize, f64)> =
            independent.iter().copied().zip(qr.compute_slopes().to_vec()).collect();
        let squared_errors =
            slopes.iter().map(|&(other, slope)| (slope * space.relative_error[other]).powi(2));
        let rounding_error =
            (squared_errors.sum::<f64>() + space.relative_error[column].powi(2)).sqrt();
        let standardization = standardized.scales[column];
        let slopes: Vec<(usize, f64)> = (slopes.into_iter())
            .filter(|&(_, slope)| slope.abs() > (10.0 * rounding_error).clamp(1e-9, 1e-3))
            .map(|(other, slope)| {
                (other, slope * standardization.norm * standardized.scales[other].factor())
            })
            .collect();
        let contributions =
            slopes.iter().map(|&(other, slope)| slope * standardized.scales[other].centre);
        let (constant, magnitude) = (
            standardization.centre - contributions.clone().sum::<f64>(),
            contributions.map(f64::abs).sum::<f64>(),
        );
        let standard_deviation = standardization.norm / standardized.total_weight.sqrt();
        let is_nonzero =
            constant.abs() > rounding_error.max(1e-12) * (magnitude + standard_deviation);
        dependencies.push(Dependency {
            column,
            slopes,
            constant: if is_nonzero { constant } else { 0.0 },
        });
    }
    Ok(dependencies)
}
