//! Kernels for change-point detection: rank scores, statistics of every split of a series, and the
//! summary of a likelihood profile.
//!
//! Entry `t` of a result for splits refers to the split after value `t`.

use statrs::function::erf::erfc_inv;

const MAX_CORRELATION: f64 = 0.98;

/// Computes rank scores of mean 0. It caches the normal scores, because consecutive series often
/// have equal length.
#[derive(Default)]
pub struct RankScorer {
    normal: Vec<f64>,
    order: Vec<(i64, usize)>,
}

impl RankScorer {
    /// Writes the sorted values; in time order, the ranks within (-1, 1) and the normal scores of
    /// unit variance; and the part of that variance which is lost as ties share their mean score.
    pub fn compute_scores(
        &mut self,
        values: &[f64],
        [ordered, uniform, normal, tie_variance]: [&mut [f64]; 4],
    ) {
        let n = values.len();
        if self.normal.len() != n {
            self.normal = compute_normal_scores(n);
        }
        self.order.clear();
        self.order.extend(values.iter().enumerate().map(|(t, &value)| (to_sort_key(value), t)));
        self.order.sort_unstable_by_key(|&(key, _)| key);
        let (mut lower_count, mut tie_ss) = (0, 0.0);
        for ties in self.order.chunk_by(|a, b| a.0 == b.0) {
            let scores = &self.normal[lower_count..lower_count + ties.len()];
            let mean = scores.iter().sum::<f64>() / ties.len() as f64;
            for (i, &(_, t)) in ties.iter().enumerate() {
                ordered[lower_count + i] = values[t];
                uniform[t] = (2 * lower_count + ties.len()) as f64 / n as f64 - 1.0;
                normal[t] = mean;
                tie_ss += (scores[i] - mean).powi(2);
            }
            lower_count += ties.len();
        }
        tie_variance.fill(tie_ss / n as f64);
    }
}

/// An integer that sorts as `value` does, with -0 equal to 0.
fn to_sort_key(value: f64) -> i64 {
    let magnitude = value.abs().to_bits() as i64;
    if value < 0.0 { -magnitude } else { magnitude }
}

fn compute_normal_scores(n: usize) -> Vec<f64> {
    let mut scores = vec![0.0; n];
    for i in 0..n / 2 {
        scores[i] = -erfc_inv((2 * i + 1) as f64 / n as f64);
        scores[n - 1 - i] = -scores[i];
    }
    let sd = (scores.iter().map(|z| z * z).sum::<f64>() / n as f64).sqrt().max(f64::MIN_POSITIVE);
    scores.iter().map(|z| z / sd).collect()
}

/// For each split, the absolute difference of the two segments' means, and the sum of their
/// standard deviations.
pub fn compute_split_moments(values: &[f64], [mean_differences, sd_sums]: [&mut [f64]; 2]) {
    for (t, (mean, sd)) in compute_running_moments(values.iter()).enumerate() {
        (mean_differences[t], sd_sums[t]) = (mean, sd);
    }
    for (t, (mean, sd)) in
        (0..values.len() - 1).rev().zip(compute_running_moments(values.iter().rev()))
    {
        (mean_differences[t], sd_sums[t]) = ((mean_differences[t] - mean).abs(), sd_sums[t] + sd);
    }
}

/// The mean and standard deviation of each prefix. Summing about the first value avoids
/// cancellation.
fn compute_running_moments<'a>(
    values: impl Iterator<Item = &'a f64>,
) -> impl Iterator<Item = (f64, f64)> {
    let (mut first, mut count, mut sum, mut squares) = (None, 0.0, 0.0, 0.0);
    values.map(move |&value| {
        let origin = *first.get_or_insert(value);
        count += 1.0;
        sum += value - origin;
        squares += (value - origin).powi(2);
        let mean = sum / count;
        (origin + mean, (squares / count - mean * mean).max(0.0).sqrt())
    })
}

/// Regressions on a step, with errors that are independent and with errors that are AR(2).
///
/// For each split with two values or more on either side, it writes the ratio of RSS with a step to
/// RSS without one; the same for the innovations; and the lag-1 autocorrelation and long-run
/// variance factor of the residuals. Last comes the lag-1 autocorrelation with no step.
/// `added_variances` holds variance that the values do not show, such as that lost to rounding.
///
/// Let z be centred, and S the sum of the k values on the left. The two means are a = S/k and b =
/// -S/(n-k). Write F and L for the sums of the first and the last h values, and D for the sum of
/// the h values before the split minus that of the h after it. The residuals r have
///
/// ```text
/// Σ r[t] r[t-h] = Σ z[t] z[t-h] - (a - b)(S - D) + a(F - ha) + b(L - hb) + hab.
/// ```
///
/// So the autoregression is refitted at every split, in O(1).
pub fn fit_step_regressions(
    values: &[f64],
    added_variances: &[f64],
    lag_2_penalty: f64,
    out: [&mut [f64]; 5],
) {
    vectorized!(|_simd| scan_steps(values, added_variances, lag_2_penalty, out))
}

/// The loop over splits has no branch and no running sum, so that the compiler can vectorize it.
#[inline(always)]
fn scan_steps(values: &[f64], added_variances: &[f64], lag_2_penalty: f64, out: [&mut [f64]; 5]) {
    let [rss_ratio, innovation_ratio, rho, long_run_factor, null_rho] = out;
    rss_ratio.fill(1.0);
    innovation_ratio.fill(1.0);
    let (count, n) = (values.len(), values.len() as f64);
    if count < 4 {
        return;
    }
    let mean = values.iter().sum::<f64>() / n;
    let z: Vec<f64> = values.iter().map(|value| value - mean).collect();
    let [observed_ss, lag_1, lag_2] =
        [0, 1, 2].map(|lag| z.iter().zip(&z[lag..]).map(|(a, b)| a * b).sum::<f64>());
    let (head, tail) = (z[0], z[count - 1]);
    let (heads, tails) = (head + z[1], tail + z[count - 2]);
    let penalty_factor = (2.0 * lag_2_penalty / n).exp();
    let end_squares = head * head + tail * tail;
    null_rho.fill(
        fit_ar2(
            observed_ss + n * added_variances[0] + 1e-200,
            lag_1,
            lag_2,
            end_squares,
            penalty_factor,
        )
        .rho,
    );

    let mut sum = head;
    let split_count = count - 3;
    let sums: Vec<f64> = z[1..=split_count]
        .iter()
        .map(|value| {
            sum += value;
            sum
        })
        .collect();
    let (sums, added_variances) = (&sums[..split_count], &added_variances[1..][..split_count]);
    let [earlier, before, after, later] = [0, 1, 2, 3].map(|shift| &z[shift..][..split_count]);
    let [rss_ratio, innovation_ratio, rho, long_run_factor] =
        [rss_ratio, innovation_ratio, rho, long_run_factor].map(|row| &mut row[1..][..split_count]);
    for t in 0..split_count {
        let (sum, left_count) = (sums[t], (t + 2) as f64);
        let (a, b) = (sum / left_count, sum / (left_count - n));
        let (step, squares) = (a - b, observed_ss + n * added_variances[t] + 1e-200);
        let residual_ss = (squares - step * sum).max(1e-12 * squares);
        let difference_1 = before[t] - after[t];
        let difference_2 = difference_1 + earlier[t] - later[t];
        let null_fit = fit_ar2(squares, lag_1, lag_2, end_squares, penalty_factor);
        let step_fit = fit_ar2(
            residual_ss,
            lag_1 - step * (sum - difference_1) + a * (head - step) + b * (tail - b),
            lag_2 - step * (sum - difference_2) + a * (heads - 2.0 * step) + b * (tails - 2.0 * b),
            (head - a).powi(2) + (tail - b).powi(2),
            penalty_factor,
        );
        rss_ratio[t] = residual_ss / squares;
        innovation_ratio[t] = step_fit.innovation_ss / null_fit.innovation_ss;
        rho[t] = step_fit.rho;
        long_run_factor[t] = (1.0 + step_fit.rho) * (1.0 + step_fit.partial_rho)
            / ((1.0 - step_fit.rho) * (1.0 - step_fit.partial_rho));
    }
}

struct Ar2Fit {
    rho: f64,
    partial_rho: f64,
    innovation_ss: f64,
}

/// Fits an AR(2) model from the sum of squares, the sums of products at lags 1 and 2, and the
/// squares of the first and last values.
///
/// The innovations of an AR(1) process have the sum of squares
///
/// ```text
/// Σ r² - 2ρ Σ r[t] r[t-1] + ρ² (Σ r² - r[1]² - r[n]²).
/// ```
///
/// A partial autocorrelation φ at lag 2 multiplies that by 1 - φ², which is used only if it
/// outweighs `penalty_factor`. Negative correlations are clamped to 0.
#[inline(always)]
fn fit_ar2(squares: f64, lag_1: f64, lag_2: f64, end_squares: f64, penalty_factor: f64) -> Ar2Fit {
    let correlation = |estimate: f64| estimate.clamp(0.0, MAX_CORRELATION);
    let inner = (squares - end_squares).max(1e-3 * squares);
    let rho = correlation(lag_1 / inner);
    let innovations = (squares - rho * (2.0 * lag_1 - rho * inner)).max(1e-12 * squares);
    let by_lag_1 = correlation(lag_1 / squares).powi(2);
    let partial_rho = correlation((lag_2 / squares - by_lag_1) / (1.0 - by_lag_1));
    let innovation_ss = innovations * ((1.0 - partial_rho * partial_rho) * penalty_factor).min(1.0);
    Ar2Fit { rho, partial_rho, innovation_ss }
}

/// Returns the log of the summed likelihoods, the index of the maximum, and the first and the last
/// index within `max_drop` of the maximum.
pub fn summarize_likelihood_profile(log_likelihoods: &[f64], max_drop: f64) -> [f64; 4] {
    let maximum = log_likelihoods.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    let sum: f64 = log_likelihoods
        .iter()
        .filter(|&&log| log > maximum - 40.0)
        .map(|log| (log - maximum).exp())
        .sum();
    let argmax = log_likelihoods.iter().position(|&log| log == maximum);
    let is_within_drop = |&log: &f64| log >= maximum - max_drop;
    let to_index = |index: Option<usize>| index.unwrap_or(0) as f64;
    [
        maximum + sum.ln(),
        to_index(argmax),
        to_index(log_likelihoods.iter().position(is_within_drop)),
        to_index(log_likelihoods.iter().rposition(is_within_drop)),
    ]
}

/// The first partial autocorrelations of a centred series, by Burg's recursion.
pub fn compute_partial_autocorrelations(centred: &[f64], lag_count: usize) -> Vec<f64> {
    let (mut forward, mut backward) = (centred.to_vec(), centred.to_vec());
    let at_lag = |lag: usize| {
        let pairs = forward[lag..].iter().zip(&backward);
        let (products, squares) = pairs
            .fold((0.0, f64::MIN_POSITIVE), |(products, squares), (f, b)| {
                (products + f * b, squares + f * f + b * b)
            });
        let partial_rho = 2.0 * products / squares;
        for (f, b) in forward[lag..].iter_mut().zip(&mut backward) {
            (*f, *b) = (*f - partial_rho * *b, *b - partial_rho * *f);
        }
        partial_rho
    };
    (1..=lag_count.min(centred.len())).map(at_lag).collect()
}
