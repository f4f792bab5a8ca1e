//! Kernels for simulation: interpolation in a table, and sums over random subsets.

/// Linear interpolation between ascending `knots`, constant beyond them.
///
/// A guide table (Chen and Asau) holds the range of knots in each of equally wide buckets, so most
/// points need no binary search.
pub fn interpolate_linear(points: &[f64], knots: &[f64], values: &[f64]) -> Vec<f64> {
    let last = knots.len() - 1;
    let bucket_count = (points.len() / 4).clamp(1, 4 * knots.len());
    let buckets_per_unit = bucket_count as f64 / (knots[last] - knots[0]);
    let find_bucket = |x: f64| (((x - knots[0]) * buckets_per_unit) as usize).min(bucket_count - 1);
    let mut guide = vec![0; bucket_count + 1];
    if bucket_count > 1 {
        knots[..last].iter().enumerate().for_each(|(i, &knot)| guide[find_bucket(knot) + 1] = i);
        (1..bucket_count).for_each(|b| guide[b + 1] = guide[b + 1].max(guide[b]));
    }
    guide[bucket_count] = last.saturating_sub(1);
    let interpolate = |&x: &f64| {
        if x < knots[0] || x >= knots[last] {
            return values[if x < knots[0] { 0 } else { last }];
        }
        let (low, high) = (guide[find_bucket(x)], guide[find_bucket(x) + 1]);
        let i = low + knots[low + 1..=high].partition_point(|&knot| knot <= x);
        values[i] + (x - knots[i]) / (knots[i + 1] - knots[i]) * (values[i + 1] - values[i])
    };
    points.iter().map(interpolate).collect()
}

/// For each of `draw_count` random subsets of `size` rows, the sums of the `W` columns.
pub fn sample_subset_sums<const W: usize>(
    rows: &[[f64; W]],
    size: usize,
    draw_count: usize,
    seed: u64,
) -> Vec<[f64; W]> {
    let (mut rows, mut rng) = (rows.to_vec(), fastrand::Rng::with_seed(seed));
    let draw = |_| {
        let mut sums = [0.0; W];
        // A partial Fisher-Yates shuffle.
        for index in 0..size {
            let drawn = rng.u64(index as u64..rows.len() as u64) as usize;
            rows.swap(index, drawn);
            sums = std::array::from_fn(|column| sums[column] + rows[index][column]);
        }
        sums
    };
    (0..draw_count).map(draw).collect()
}
