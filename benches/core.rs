//! The core alone, without Python: `cargo bench`.

use std::f64::consts::TAU;
use std::time::Duration;

use criterion::{Criterion as Harness, criterion_group, criterion_main};
use optreg_core::criteria::Criterion;
use optreg_core::design::DesignArrays;
use optreg_core::estimators::least_squares;
use optreg_core::execution::ExecutionContext;
use optreg_core::search::{SearchRequest, search};
use optreg_core::subset_qr;

struct Table {
    columns: Vec<Vec<f64>>,
    response: Vec<f64>,
}

impl Table {
    /// Neighbouring columns are correlated, and the response is every fifth one plus noise.
    fn new(row_count: usize, column_count: usize, correlation: f64, signal: f64) -> Self {
        let mut rng = fastrand::Rng::with_seed(7);
        let mut normal = || (-2.0 * (1.0 - rng.f64()).ln()).sqrt() * (TAU * rng.f64()).cos();
        let mut column: Vec<f64> = (0..row_count).map(|_| normal()).collect();
        let mut table = Self { columns: Vec::new(), response: vec![0.0; row_count] };
        table.response.fill_with(&mut normal);
        for index in 0..column_count {
            for (x, y) in column.iter_mut().zip(&mut table.response) {
                *x = correlation * *x + (1.0 - correlation.powi(2)).sqrt() * normal();
                *y += if index % 5 == 0 { signal * *x } else { 0.0 };
            }
            table.columns.push(column.clone());
        }
        table
    }

    fn build_design(&self) -> DesignArrays<'_> {
        let columns = self.columns.iter().map(Vec::as_slice).collect();
        DesignArrays { columns, response: &self.response, weights: None, has_intercept: true }
    }
}

fn benchmark_searches(harness: &mut Harness) {
    let tables = [
        ("small 25x10", Table::new(25, 10, 0.5, 1.0)),
        ("noise 200x40", Table::new(200, 40, 0.0, 0.0)),
        ("correlated 100x40", Table::new(100, 40, 0.8, 0.3)),
    ];
    for (name, table) in &tables {
        for criterion in [Criterion::Rss, Criterion::Bic, Criterion::Press] {
            let (design, request) =
                (table.build_design(), SearchRequest::new(table.columns.len(), criterion));
            harness.bench_function(&format!("search/{name}/{criterion:?}"), |bencher| {
                bencher.iter(|| {
                    search(&design.clone().into(), &request, &ExecutionContext::new(None)).unwrap()
                })
            });
        }
    }
}

fn benchmark_fits(harness: &mut Harness) {
    for (row_count, column_count) in [(25, 10), (100_000, 40)] {
        let table = Table::new(row_count, column_count, 0.5, 1.0);
        let (design, execution) = (table.build_design(), ExecutionContext::new(None));
        harness.bench_function(&format!("least squares/{row_count}x{column_count}"), |bencher| {
            bencher.iter(|| least_squares::fit(&design, &execution).unwrap())
        });
        harness.bench_function(&format!("leverages/{row_count}x{column_count}"), |bencher| {
            bencher.iter(|| subset_qr::compute_leverages(&design, &execution).unwrap())
        });
    }
}

criterion_group! {
    name = benches;
    config = Harness::default()
        .sample_size(10)
        .warm_up_time(Duration::from_millis(300))
        .measurement_time(Duration::from_secs(2));
    targets = benchmark_searches, benchmark_fits
}
criterion_main!(benches);
