//! The S-estimate that initializes MM regression: the fit of minimal S-scale, found from many
//! starts.

use fastrand::Rng;
use rayon::prelude::*;

use super::irls::IrlsState;
use super::loss::{Loss, S_LOSS, ScaleEstimator, compute_median};
use super::scaled_design::ScaledDesign;
use crate::Result;
use crate::execution::ExecutionContext;
use crate::linalg::{OrthonormalBasis, Vectors};

const MIN_STARTS: f64 = 250.0;
const MAX_STARTS: f64 = 500.0;
/// The target probability that every start contains an outlier, within those limits.
const FAILURE_PROBABILITY: f64 = 1e-6;
/// The number of starts that get a second iteration, and the number then iterated to convergence.
const SECOND_STEP_COUNT: usize = 50;
const FULLY_ITERATED_COUNT: usize = 5;
/// The starts are compared on this many random rows, or eight per coefficient if that is more.
const SCREENING_ROW_COUNT: usize = 800;
/// Approximates the L1 loss, under which an outlier in the response has bounded influence.
const APPROXIMATE_L1_LOSS: Loss = Loss::Huber(0.2);

pub(super) fn compute_s_estimate<'a>(
    scaled: &'a ScaledDesign,
    seed: u64,
    execution: &ExecutionContext,
) -> Result<IrlsState<'a>> {
    let mut rng = Rng::with_seed(seed);
    let subsample = sample_screening_rows(scaled, &mut rng).map(|rows| scaled.select_rows(&rows));
    let screening_design = subsample.as_ref().unwrap_or(scaled);

    let seeds: Vec<u64> = (0..choose_start_count(screening_design)).map(|_| rng.u64(..)).collect();
    let improve = |slopes: Vec<f64>| {
        let mut fit = IrlsState::new(screening_design, slopes);
        fit.iterate(S_LOSS, ScaleEstimator::S, execution)?;
        Ok((fit.scale, fit.slopes))
    };
    let starts = seeds
        .into_par_iter()
        .map(|seed| fit_elemental_subset(screening_design, &mut Rng::with_seed(seed)).0);
    let best_starts =
        select_smallest_scales(starts.map(improve).collect::<Result<_>>()?, SECOND_STEP_COUNT);
    let improved = best_starts.into_par_iter().map(improve).collect::<Result<_>>()?;
    let mut candidates: Vec<_> = select_smallest_scales(improved, FULLY_ITERATED_COUNT)
        .into_iter()
        .map(|b| IrlsState::new(screening_design, b))
        .collect();
    candidates.extend(compute_deterministic_starts(screening_design, execution)?);

    let evaluate = |fit: IrlsState| {
        let mut full_fit =
            IrlsState::new(scaled, minimize_scale(screening_design, fit, execution)?.slopes);
        full_fit.update_scale(ScaleEstimator::S);
        Ok((full_fit.scale, full_fit.slopes))
    };
    let evaluated = candidates.into_par_iter().map(evaluate).collect::<Result<_>>()?;
    minimize_scale(
        scaled,
        IrlsState::new(scaled, select_smallest_scales(evaluated, 1).swap_remove(0)),
        execution,
    )
}

/// Enough starts for one to be free of outliers, even if only the (n + p)/2 rows that the estimate
/// needs are inliers. A start is then clean with probability Π (inliers − i)/(n − i), over i < p.
fn choose_start_count(scaled: &ScaledDesign) -> usize {
    // The rows of a start are not drawn uniformly if it must cover the levels of a factor.
    if scaled.indicator_count > 1 {
        return MAX_STARTS as usize;
    }
    let inlier_count = (scaled.row_count + scaled.coefficient_count()) / 2;
    let clean_probability: f64 = (0..scaled.coefficient_count())
        .map(|i| (inlier_count - i) as f64 / (scaled.row_count - i) as f64)
        .product();
    (FAILURE_PROBABILITY.ln() / (-clean_probability).ln_1p()).clamp(MIN_STARTS, MAX_STARTS) as usize
}

/// The slopes of the `count` fits of smallest scale.
fn select_smallest_scales(mut fits: Vec<(f64, Vec<f64>)>, count: usize) -> Vec<Vec<f64>> {
    fits.sort_by(|a, b| a.0.total_cmp(&b.0));
    fits.into_iter().take(count).map(|fit| fit.1).collect()
}

/// Iterates to a local minimum of the scale, and then tries a refit of the factor levels.
///
/// A start fits most levels through a single row, and a level that starts at an outlier stays
/// there. An L1 refit of the indicators alone moves each level to the median of its rows.
fn minimize_scale<'a>(
    scaled: &ScaledDesign,
    mut fit: IrlsState<'a>,
    execution: &ExecutionContext,
) -> Result<IrlsState<'a>> {
    // The scale is stationary at the minimum, so its error is the square of this.
    let tolerance = 1e-5 * (scaled.row_count as f64).sqrt();
    let descend = |fit: &mut IrlsState| {
        fit.update_scale(ScaleEstimator::S);
        fit.converge(S_LOSS, ScaleEstimator::S, tolerance, execution)
    };
    descend(&mut fit)?;
    if scaled.indicator_count < 2 {
        return Ok(fit);
    }
    let mut refitted = IrlsState::clone(&fit);
    refitted.free_count = scaled.indicator_count;
    refitted.converge(APPROXIMATE_L1_LOSS, ScaleEstimator::Fixed, 0.02, execution)?;
    refitted.free_count = scaled.coefficient_count();
    descend(&mut refitted)?;
    Ok(if refitted.scale < fit.scale { refitted } else { fit })
}

/// Two deterministic starts, for designs with so many coefficients that every random subset
/// contains an outlier: an L1 fit, which resists outliers in the response, and a fit to the half of
/// the rows nearest to the medians.
fn compute_deterministic_starts<'a>(
    scaled: &'a ScaledDesign,
    execution: &ExecutionContext,
) -> Result<[IrlsState<'a>; 2]> {
    let distance = |row: usize| -> f64 {
        (scaled.indicator_count..=scaled.coefficient_count())
            .map(|j| scaled.vectors[j][row].powi(2))
            .sum()
    };
    let distances: Vec<f64> = (0..scaled.row_count).map(distance).collect();
    let median_distance = compute_median(&mut distances.clone());
    let central = |row: usize| match distances[row] {
        near if near <= median_distance => 1.0,
        far => 1e-10 / (1.0 + far),
    };
    let mut l1_fit = IrlsState::from_ols(scaled, execution)?;
    l1_fit.converge(APPROXIMATE_L1_LOSS, ScaleEstimator::Median, 0.02, execution)?;
    Ok([l1_fit, IrlsState::from_weights(scaled, central, execution)?])
}

/// Random rows, with those that rare levels need for full rank. `None` if all rows are few enough.
fn sample_screening_rows(scaled: &ScaledDesign, rng: &mut Rng) -> Option<Vec<usize>> {
    let size = SCREENING_ROW_COUNT.max(8 * scaled.coefficient_count());
    (scaled.row_count > size).then(|| {
        let mut rows = rng.choose_multiple(0..scaled.row_count, size);
        rows.extend(fit_elemental_subset(scaled, rng).1);
        rows.sort_unstable();
        rows.dedup();
        rows
    })
}

/// The exact fit to as many random rows as there are coefficients, and those rows.
///
/// A row that depends on the ones before it is skipped, so no draw is singular, however many levels
/// the factors have. A step along a row's residual direction fits that row and leaves the earlier
/// rows fitted.
fn fit_elemental_subset(scaled: &ScaledDesign, rng: &mut Rng) -> (Vec<f64>, Vec<usize>) {
    let count = scaled.coefficient_count();
    let (mut slopes, mut selected_rows) = (vec![0.0; count], Vec::with_capacity(count));
    let (mut basis, mut values) = (OrthonormalBasis::default(), Vectors::zeros(1, count));
    basis.reset(values.width());
    let mut order: Vec<usize> = (0..scaled.row_count).collect();
    for draw in 0..scaled.row_count {
        if selected_rows.len() == count {
            break;
        }
        order.swap(draw, rng.u64(draw as u64..scaled.row_count as u64) as usize);
        let (row, values) = (order[draw], &mut values[0]);
        let (mut residual, mut squared_norm) = (scaled.vectors[count][row], 0.0);
        for (j, slope) in slopes.iter().enumerate() {
            values[j] = scaled.vectors[j][row];
            residual -= slope * values[j];
            squared_norm += values[j] * values[j];
        }
        let residual_norm = basis.project(values);
        if residual_norm * residual_norm > 1e-20 * squared_norm {
            let step = residual / (residual_norm * residual_norm);
            slopes
                .iter_mut()
                .zip(basis.residual())
                .for_each(|(slope, direction)| *slope += step * direction);
            basis.extend(residual_norm);
            selected_rows.push(row);
        }
    }
    (slopes, selected_rows)
}
