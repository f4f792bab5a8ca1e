//! An updatable QR factorization for accurate fits of many subsets of the same columns.

use std::cmp::Reverse;

use rayon::prelude::*;

use crate::Result;
use crate::criteria::compute_press;
use crate::design::{DesignArrays, VariableSpace};
use crate::error::require;
use crate::execution::ExecutionContext;
use crate::linalg::{OrthonormalBasis, Vectors, accumulate, add_squares};

/// A smaller standardized slope in a relation among columns is rounding error.
pub(crate) const MIN_RELATION_SLOPE: f64 = 1e-12;

/// An aliased column: one that was skipped as a linear combination of the factored columns before
/// it.
pub(crate) struct Alias {
    pub column: usize,
    /// The columns in its relation. It may include some whose slope is only rounding error.
    pub determinants: Vec<usize>,
    /// The number of columns that were factored before it.
    preceding_count: usize,
}

/// The QR factorization of a list of columns, which reuses the prefix shared with the previous
/// list.
///
/// A list is *singular* when perturbations of the size of each column's rounding error νⱼ could
/// make it exactly dependent. With A = (X'X)⁻¹, column j lies at a distance 1/√Aⱼⱼ from the others,
/// so the test is Σ νⱼ² Aⱼⱼ ≥ 1. It does not depend on units or order, and holds for every
/// superset.
pub(crate) struct SubsetQr<'a> {
    space: &'a VariableSpace,
    basis: OrthonormalBasis,
    columns: Vec<usize>,
    aliases: Vec<Alias>,
    /// The columns of R⁻¹, then scratch.
    inverse: Vectors,
    /// Σ νⱼ² Aⱼⱼ of each prefix of `columns`.
    singularity_measure: Vec<f64>,
    leverages: Vectors,
}

impl<'a> SubsetQr<'a> {
    pub fn new(space: &'a VariableSpace) -> Self {
        let mut basis = OrthonormalBasis::default();
        space.initialize_basis(&mut basis);
        Self {
            space,
            basis,
            columns: Vec::new(),
            aliases: Vec::new(),
            inverse: Vectors::zeros(0, space.column_count().min(space.width())),
            singularity_measure: vec![0.0],
            leverages: Vectors::default(),
        }
    }

    /// Factors `columns`, or returns the first that makes the list singular.
    pub fn factor(&mut self, columns: &[usize]) -> std::result::Result<(), usize> {
        self.factor_estimable(columns, columns.len())
    }

    /// Factors the estimable ones of `columns`, and returns their number.
    pub fn compute_rank(&mut self, columns: &[usize]) -> usize {
        self.factor_estimable(columns, 0).expect("required_count is 0");
        self.columns.len()
    }

    /// Factors `columns`, skipping each that would make the list singular. Fails with that column
    /// if it is among the first `required_count`.
    pub fn factor_estimable(
        &mut self,
        columns: &[usize],
        required_count: usize,
    ) -> std::result::Result<(), usize> {
        let (mut shared_count, mut shared_alias_count) = (0, 0);
        for (index, &column) in columns.iter().enumerate() {
            let is_next =
                |alias: &Alias| (alias.column, alias.preceding_count) == (column, shared_count);
            if self.columns.get(shared_count) == Some(&column) {
                shared_count += 1;
            } else if index >= required_count
                && self.aliases.get(shared_alias_count).is_some_and(is_next)
            {
                shared_alias_count += 1;
            } else {
                break;
            }
        }
        self.aliases.truncate(shared_alias_count);
        self.basis.truncate(self.basis.rank() - self.columns.len() + shared_count);
        self.columns.truncate(shared_count);
        self.singularity_measure.truncate(shared_count + 1);
        for (index, &column) in columns.iter().enumerate().skip(shared_count + shared_alias_count) {
            if index >= required_count {
                self.push_or_alias(column);
            } else if !self.push(column) {
                return Err(column);
            }
        }
        Ok(())
    }

    /// The factored columns, in the order of their slopes.
    pub fn columns(&self) -> &[usize] {
        &self.columns
    }

    pub fn aliases(&self) -> &[Alias] {
        &self.aliases
    }

    /// Appends a column, or records it as an alias if that would make the list singular.
    pub fn push_or_alias(&mut self, column: usize) {
        if self.push(column) {
            return;
        }
        let preceding_count = self.columns.len();
        let slopes = Self::solve_slopes(&mut self.inverse, preceding_count, &self.basis);
        let relation = self.columns.iter().zip(&*slopes);
        let determinants = relation.filter(|(_, slope)| slope.abs() > MIN_RELATION_SLOPE);
        let determinants = determinants.map(|(&other, _)| other).collect();
        self.aliases.push(Alias { column, determinants, preceding_count });
    }

    /// Appends a column, unless that makes the list singular.
    pub fn push(&mut self, column: usize) -> bool {
        let count = self.columns.len();
        let residual_norm = self.basis.project(self.space.column(column));
        let rounding = &self.space.relative_error;
        let slopes = Self::solve_slopes(&mut self.inverse, count, &self.basis);
        let propagated_errors =
            self.columns.iter().zip(&*slopes).map(|(&j, b)| (rounding[j] * b).powi(2));
        let squared_error = rounding[column].powi(2) + propagated_errors.sum::<f64>();
        let singularity_measure =
            self.singularity_measure[count] + squared_error / (residual_norm * residual_norm);
        if singularity_measure >= 1.0 {
            return false;
        }
        slopes[count] = -1.0;
        slopes[..=count].iter_mut().for_each(|slope| *slope /= -residual_norm);
        self.basis.extend(residual_norm);
        self.columns.push(column);
        self.singularity_measure.push(singularity_measure);
        true
    }

    /// The coefficients of the last projected vector on the `count` factored columns.
    #[inline(always)]
    fn solve_slopes<'v>(
        inverse: &'v mut Vectors,
        count: usize,
        basis: &OrthonormalBasis,
    ) -> &'v mut [f64] {
        let coordinates = &basis.coordinates()[basis.rank() - count..];
        let (earlier, [slopes]) = inverse.split(count);
        slopes.fill(0.0);
        let padded_count = count.next_multiple_of(8);
        vectorized!(|simd| accumulate(simd, &mut slopes[..padded_count], None, earlier, |k| {
            coordinates[k]
        }));
        slopes
    }

    /// Column `index` of R⁻¹.
    pub fn inverse_column(&self, index: usize) -> &[f64] {
        &self.inverse[index][..self.columns.len()]
    }

    /// The coefficients of the last projected vector: a column that [`Self::push`] rejected, or the
    /// response after [`Self::compute_rss`].
    pub fn compute_slopes(&mut self) -> &[f64] {
        &Self::solve_slopes(&mut self.inverse, self.columns.len(), &self.basis)
            [..self.columns.len()]
    }

    /// The residual sum of squares of the unit-norm response.
    pub fn compute_rss(&mut self) -> f64 {
        self.basis.project(self.space.response()).powi(2)
    }

    /// The diagonal of the hat matrix. Requires a row space.
    pub fn compute_leverages(&mut self) -> &[f64] {
        self.leverages.reset(1, self.space.width());
        let (leverages, directions) = (&mut self.leverages[0], self.basis.directions(0));
        vectorized!(|simd| for k in 0..directions.count {
            add_squares(simd, leverages, 1.0, directions.get(k));
        });
        &self.leverages[0]
    }

    /// RSS and PRESS of the unit-norm response. Requires a row space.
    pub fn compute_rss_and_press(&mut self) -> (f64, f64) {
        let rss = self.compute_rss();
        self.compute_leverages();
        (rss, vectorized!(|_simd| compute_press(self.basis.residual(), &self.leverages[0])))
    }
}

/// PRESS of each subset of the design's columns, fitted on its estimable columns.
pub fn compute_subset_press(
    design: &DesignArrays,
    subsets: &[Vec<usize>],
    execution: &ExecutionContext,
) -> Result<Vec<f64>> {
    let mut use_counts = vec![0_usize; design.columns.len()];
    for &column in subsets.iter().flatten() {
        require(column < use_counts.len(), "subsets has a column index that is out of range")?;
        use_counts[column] += 1;
    }
    // With the most used columns first, good models share most of their factorization.
    let mut columns_by_use: Vec<usize> =
        (0..use_counts.len()).filter(|&column| use_counts[column] > 0).collect();
    columns_by_use.sort_by_key(|&column| Reverse(use_counts[column]));
    let mut new_indices = vec![0; use_counts.len()];
    columns_by_use
        .iter()
        .enumerate()
        .for_each(|(new_index, &column)| new_indices[column] = new_index);
    let mut jobs: Vec<(Vec<usize>, usize)> = (subsets.iter().zip(0..))
        .map(|(subset, index)| (subset.iter().map(|&column| new_indices[column]).collect(), index))
        .collect();
    jobs.iter_mut().for_each(|job| job.0.sort_unstable());
    jobs.sort_unstable();

    let columns = columns_by_use.iter().map(|&column| design.columns[column]).collect();
    let used_design = DesignArrays { columns, ..design.clone() };
    let standardized = used_design.standardize()?;
    let (space, tss) = (standardized.build_row_space(), standardized.response_scale().norm.powi(2));
    let chunk_size = jobs.len().div_ceil(rayon::current_num_threads()).max(16);
    let chunk_results = jobs.par_chunks(chunk_size).map(|chunk| {
        let mut qr = SubsetQr::new(&space);
        let results = chunk.iter().map(|(columns, index)| {
            execution.check_interrupt()?;
            qr.compute_rank(columns);
            let press = qr.compute_rss_and_press().1;
            Ok((*index, if press.is_finite() { press * tss } else { press }))
        });
        results.collect::<Result<Vec<_>>>()
    });
    let mut values = vec![0.0; subsets.len()];
    for (index, press) in chunk_results.collect::<Result<Vec<_>>>()?.into_iter().flatten() {
        values[index] = press;
    }
    Ok(values)
}

/// The diagonal of the hat matrix of the model with all the design's columns.
pub fn compute_leverages(design: &DesignArrays, execution: &ExecutionContext) -> Result<Vec<f64>> {
    let space = design.standardize()?.build_row_space();
    let mut qr = SubsetQr::new(&space);
    for column in 0..space.column_count() {
        execution.check_interrupt()?;
        if !qr.push(column) {
            return Err(crate::Error::Aliased { column });
        }
    }
    Ok(qr.compute_leverages()[..design.row_count()]
        .iter()
        .map(|leverage| leverage.min(1.0))
        .collect())
}
