//! Modified Gram-Schmidt along a path of the enumeration tree, for every loss component at once.

use crate::criteria::compute_press;
use crate::linalg::{NEGLIGIBLE_NORM, Vectors, add_multiple, add_squares, dot};
use crate::search::loss_component::LossComponent;
use crate::search::problem::Problem;
use crate::simd::Simd;

/// The error of the residuals of a unit-norm response is at most this, divided by the smallest
/// pivot.
const RESIDUAL_ERROR: f64 = 1e-12;

/// For one component at one depth: the residuals of the later columns and of the response.
#[derive(Clone)]
struct Layer {
    residuals: Vectors,
    /// Empty unless the loss is PRESS.
    leverages: Vec<f64>,
    min_pivot: f64,
}

/// The result of eliminating a column.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Pivot {
    /// It raises the rank on all rows.
    Estimable,
    /// It may or may not raise the rank on all rows.
    Uncertain,
    /// It has no residual in a component that covers all rows or may not skip it.
    Aliased,
}

pub(super) struct GramSchmidtStack<'a> {
    may_skip_columns: bool,
    components: &'a [LossComponent],
    /// The design column of each local column.
    columns: &'a [usize],
    /// Indexed by component and then by depth.
    layers: Vec<Vec<Layer>>,
    scratch: Vectors,
}

impl<'a> GramSchmidtStack<'a> {
    pub fn new(problem: &'a Problem, columns: &'a [usize]) -> Self {
        let build_root_layer = |component: &LossComponent| {
            let variable = |local_column: usize| {
                columns.get(local_column).copied().unwrap_or(component.space.column_count())
            };
            let leverages = if problem.is_press() {
                component.space.compute_intercept_leverages()
            } else {
                Vec::new()
            };
            let residuals = component.stack_variables((0..columns.len() + 1).map(variable));
            vec![Layer { residuals, leverages, min_pivot: 1.0 }]
        };
        let (components, scratch) = (problem.components(), Vectors::default());
        let layers = components.iter().map(build_root_layer).collect();
        Self { may_skip_columns: problem.may_skip_columns(), components, columns, layers, scratch }
    }

    /// Computes the layer at `depth + 1` by projecting `local_column` out of the response and of
    /// the local columns up to `end`. Unless the problem may skip columns, an aliased column leaves
    /// that layer unusable.
    ///
    /// A column that is aliased on the training rows may have a residual n on the test rows. A
    /// refit that drops another column of the relation has test errors that differ by a multiple of
    /// n. So n is projected out of the test rows, which gives a lower bound for every choice.
    pub fn eliminate(&mut self, depth: usize, local_column: usize, end: usize) -> Pivot {
        let response = self.columns.len();
        vectorized!(|simd| {
            let mut outcome = Pivot::Uncertain;
            for (component, layers) in self.components.iter().zip(&mut self.layers) {
                if layers.len() <= depth + 1 {
                    layers.push(layers[0].clone());
                }
                let (before, after) = layers.split_at_mut(depth + 1);
                let (old, new, training_width) =
                    (&before[depth], &mut after[0], component.space.width());
                let pivot = &old.residuals[local_column];
                let squared_norm = dot(simd, &pivot[..training_width], &pivot[..training_width]);
                if squared_norm
                    <= component.space.relative_error[self.columns[local_column]].powi(2)
                {
                    if !self.may_skip_columns {
                        return Pivot::Aliased;
                    }
                    if component.test_coordinates.is_none() {
                        outcome = Pivot::Aliased;
                    }
                    let test_residuals = &pivot[training_width..];
                    let test_squared_norm = dot(simd, test_residuals, test_residuals);
                    for other in (local_column + 1..end).chain([response]) {
                        new.residuals[other].copy_from_slice(&old.residuals[other]);
                        if test_squared_norm > NEGLIGIBLE_NORM * NEGLIGIBLE_NORM {
                            let target = &mut new.residuals[other][training_width..];
                            let slope = dot(simd, test_residuals, target) / test_squared_norm;
                            add_multiple(simd, target, -slope, test_residuals);
                        }
                    }
                    new.leverages.copy_from_slice(&old.leverages);
                    new.min_pivot = old.min_pivot;
                    continue;
                }
                let (weight, norm) = (squared_norm.recip(), squared_norm.sqrt());
                for other in (local_column + 1..end).chain([response]) {
                    let (source, target) = (&old.residuals[other], &mut new.residuals[other]);
                    let slope =
                        weight * dot(simd, &pivot[..training_width], &source[..training_width]);
                    target.copy_from_slice(source);
                    add_multiple(simd, target, -slope, pivot);
                }
                if !old.leverages.is_empty() {
                    new.leverages.copy_from_slice(&old.leverages);
                    add_squares(simd, &mut new.leverages, weight, pivot);
                }
                new.min_pivot = old.min_pivot.min(norm);
                if !self.may_skip_columns || norm > component.get_min_estimable_norm(old.min_pivot)
                {
                    outcome = Pivot::Estimable;
                } else {
                    // A refit may skip this direction, so every bound from here on is 0.
                    new.min_pivot = 0.0;
                }
            }
            outcome
        })
    }

    /// A tight lower bound on the loss at this depth.
    pub fn compute_loss_bound(&self, depth: usize) -> f64 {
        let (mut loss, mut min_pivot) = (0.0, 1.0_f64);
        vectorized!(|simd| for (component, layers) in self.components.iter().zip(&self.layers) {
            let layer = &layers[depth];
            let residuals = get_scored_coordinates(component, &layer.residuals[self.columns.len()]);
            let component_loss = match layer.leverages.is_empty() {
                true => dot(simd, residuals, residuals),
                false => compute_press(residuals, &layer.leverages),
            };
            (loss, min_pivot) =
                (loss + component.weight * component_loss, min_pivot.min(layer.min_pivot));
        });
        // If a leverage is 1 to rounding, the refit decides.
        if loss.is_finite() { subtract_rounding_error(loss, min_pivot) } else { 0.0 }
    }

    /// For each local column from `first` on: a lower bound on the loss if any columns from there
    /// on enter.
    ///
    /// Whatever slopes b those columns get, the errors are the response's residuals minus b times
    /// theirs, also on test rows. So a least-squares fit on the scored rows gives a lower bound.
    pub fn compute_subtree_bounds(&mut self, depth: usize, first: usize) -> Vec<f64> {
        let count = self.columns.len() - first;
        let mut bounds = vec![0.0; count];
        for (component, layers) in self.components.iter().zip(&self.layers) {
            let layer = &layers[depth];
            self.scratch
                .reset(count + 1, get_scored_coordinates(component, &layer.residuals[first]).len());
            // The response comes first, then the columns in reverse order.
            for index in 0..=count {
                let source = &layer.residuals[self.columns.len() - index];
                self.scratch[index].copy_from_slice(get_scored_coordinates(component, source));
            }
            let (scratch, mut min_pivot) = (&mut self.scratch, layer.min_pivot);
            vectorized!(|simd| for index in 1..=count {
                // No model has a slope on an aliased column, or on one that is zero in the fold.
                let relative_error =
                    component.space.relative_error[self.columns[self.columns.len() - index]];
                let is_skipped = self.may_skip_columns
                    && match component.test_coordinates {
                        Some(_) => relative_error >= 1.0,
                        None => {
                            dot(simd, &scratch[index], &scratch[index])
                                <= relative_error * relative_error
                        }
                    };
                if !is_skipped {
                    min_pivot = min_pivot.min(project_out(simd, scratch, index));
                }
                let bound = subtract_rounding_error(dot(simd, &scratch[0], &scratch[0]), min_pivot);
                bounds[count - index] += component.weight * bound;
            });
        }
        bounds
    }
}

/// Projects one vector out of the first and of all later ones, and returns its norm.
#[inline(always)]
fn project_out<S: Simd>(simd: S, vectors: &mut Vectors, index: usize) -> f64 {
    let pivot = vectors[index].to_vec();
    let squared_norm = dot(simd, &pivot, &pivot).max(NEGLIGIBLE_NORM * NEGLIGIBLE_NORM);
    for other in (index + 1..vectors.count()).chain([0]) {
        let slope = dot(simd, &pivot, &vectors[other]) / squared_norm;
        add_multiple(simd, &mut vectors[other], -slope, &pivot);
    }
    squared_norm.sqrt()
}

/// The coordinates that the loss sums over: the test coordinates if there are any.
#[inline(always)]
fn get_scored_coordinates<'v>(component: &LossComponent, vector: &'v [f64]) -> &'v [f64] {
    if component.test_coordinates.is_some() { &vector[component.space.width()..] } else { vector }
}

#[inline(always)]
fn subtract_rounding_error(loss: f64, min_pivot: f64) -> f64 {
    (loss.sqrt() * (1.0 - 1e-7) - RESIDUAL_ERROR / min_pivot).max(0.0).powi(2)
}
