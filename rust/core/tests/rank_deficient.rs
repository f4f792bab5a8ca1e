//! Searches among rank-deficient subsets, against an enumeration that finds every rank by SVD.

use std::collections::HashMap;
use std::ops::Range;
use std::time::Duration;

use fastrand::Rng;
use nalgebra::{DMatrix, DVector};
use optreg_core::criteria::{Criterion, CriterionContext, ModelShape};
use optreg_core::design::DesignArrays;
use optreg_core::execution::ExecutionContext;
use optreg_core::search::{
    Direction, FTests, Method, RankedSubset, SearchData, SearchOutcome, SearchRequest, Split,
    StepwiseOptions, Term, search,
};
use optreg_core::subset_qr::compute_subset_press;

const EXACT_METHODS: [Method; 3] =
    [Method::BranchAndBound(None), Method::Complete, Method::NormalSystems];

struct Case {
    /// The columns of each term.
    blocks: Vec<Vec<Vec<f64>>>,
    terms: Vec<Term>,
    response: Vec<f64>,
    weights: Option<Vec<f64>>,
    has_intercept: bool,
}

struct Fit {
    terms: Vec<usize>,
    rank: usize,
    rss: f64,
    press: f64,
    /// The squared errors on the test rows of all splits.
    test_error: f64,
}

fn draw_normal(rng: &mut Rng) -> f64 {
    (-2.0 * (1.0 - rng.f64()).ln()).sqrt() * (std::f64::consts::TAU * rng.f64()).cos()
}

fn encode_factor(levels: &[usize], level_count: usize) -> Vec<Vec<f64>> {
    let encode_level = |level| levels.iter().map(|&own| f64::from(own == level)).collect();
    (1..level_count).map(encode_level).collect()
}

fn get_seeds(default_count: u64) -> Range<u64> {
    0..default_count * std::env::var("OPTREG_TEST_SCALE").map_or(1, |scale| scale.parse().unwrap())
}

impl Case {
    fn generate(rng: &mut Rng, term_count: usize) -> Self {
        let row_count = [14, 24, 40, 70][rng.usize(0..4)];
        let is_missing: Vec<bool> = (0..row_count).map(|_| rng.f64() < 0.3).collect();
        let indicator: Vec<f64> = is_missing.iter().map(|&missing| f64::from(missing)).collect();
        let mut levels: Vec<usize> = (0..row_count).map(|_| rng.usize(0..4)).collect();
        let (mut blocks, mut terms) = (Vec::<Vec<Vec<f64>>>::new(), Vec::new());
        for index in 0..term_count {
            let numbers: Vec<f64> = (0..row_count).map(|_| draw_normal(rng)).collect();
            let (first, second) = (rng.usize(0..index.max(1)), rng.usize(0..index.max(1)));
            let mut parents = Vec::new();
            let block = match rng.usize(0..12) {
                // A factor that shares a level with others: its base level, or its last.
                0 | 1 => {
                    let shared = [0, 3][rng.usize(0..2)];
                    let draw =
                        |&missing| if missing { shared } else { (shared + rng.usize(1..4)) % 4 };
                    levels = is_missing.iter().map(draw).collect();
                    encode_factor(&levels, 4)
                }
                // A factor and a coarser one.
                2 => encode_factor(&levels, 4),
                3 => encode_factor(&levels.iter().map(|&l| l.min(2)).collect::<Vec<_>>(), 3),
                // A factor with an absent level.
                4 => encode_factor(&(0..row_count).map(|_| rng.usize(0..3)).collect::<Vec<_>>(), 4),
                5 => {
                    let imputed =
                        numbers.iter().zip(&indicator).map(|(x, m)| 500.0 + x * (1.0 - m));
                    vec![imputed.collect(), indicator.clone()]
                }
                6 => vec![indicator.clone()],
                7..=9 if first != second && blocks[first].len() * blocks[second].len() <= 9 => {
                    if rng.usize(0..4) > 0 {
                        parents = vec![first, second];
                    }
                    let center = |x: f64| if x > 400.0 { x - 500.0 } else { x };
                    let multiply = |a: &[f64], b: &[f64]| {
                        a.iter().zip(b).map(|(&a, &b)| center(a) * center(b)).collect()
                    };
                    let pairs = blocks[first]
                        .iter()
                        .flat_map(|a| blocks[second].iter().map(move |b| (a, b)));
                    pairs.map(|(a, b)| multiply(a, b)).collect()
                }
                _ => vec![numbers],
            };
            let exclusive_terms =
                if index > 0 && rng.usize(0..12) == 0 { vec![first] } else { Vec::new() };
            terms.push(Term {
                width: block.len(),
                is_forced: rng.usize(0..16) == 0,
                parents,
                exclusive_terms,
            });
            blocks.push(block);
        }
        let mut response: Vec<f64> = (0..row_count).map(|_| draw_normal(rng)).collect();
        for block in &blocks {
            let strength = [0.0, 0.5, 3.0][rng.usize(0..3)];
            for column in block {
                let slope = strength * draw_normal(rng);
                response.iter_mut().zip(column).for_each(|(y, x)| *y += slope * (x - column[0]));
            }
        }
        let weights = rng.bool().then(|| (0..row_count).map(|_| 0.2 + rng.f64()).collect());
        Self { blocks, terms, response, weights, has_intercept: rng.usize(0..5) > 0 }
    }

    fn build_sample(&self) -> DesignArrays<'_> {
        DesignArrays {
            columns: self.blocks.iter().flatten().map(Vec::as_slice).collect(),
            response: &self.response,
            weights: self.weights.as_deref(),
            has_intercept: self.has_intercept,
        }
    }

    fn build_request(&self, criterion: Criterion, rng: &mut Rng) -> SearchRequest {
        let (column_count, term_count) = (self.blocks.iter().flatten().count(), self.terms.len());
        let min_size = [0, 0, 0, 2][rng.usize(0..4)];
        SearchRequest {
            terms: self.terms.clone(),
            top: [1, 1, 4][rng.usize(0..3)],
            per_size: criterion == Criterion::Rss || rng.usize(0..4) == 0,
            sizes: min_size..=[term_count, term_count, min_size + 3][rng.usize(0..3)],
            max_rank: [column_count, column_count, 7][rng.usize(0..3)],
            cp_variance: Some(1.0),
            ..SearchRequest::new(column_count, criterion)
        }
    }

    fn weight_rows(&self, values: &[f64], rows: &[usize]) -> DVector<f64> {
        let get_root =
            |row: usize| self.weights.as_ref().map_or(1.0, |weights| weights[row].sqrt());
        DVector::from_iterator(rows.len(), rows.iter().map(|&row| get_root(row) * values[row]))
    }

    /// The weighted intercept and columns of a subset on some rows.
    fn build_columns(&self, subset: &[usize], rows: &[usize]) -> Vec<DVector<f64>> {
        let ones = self.has_intercept.then(|| vec![1.0; self.response.len()]);
        let columns = ones.iter().chain(subset.iter().flat_map(|&term| &self.blocks[term]));
        columns.map(|column| self.weight_rows(column, rows)).collect()
    }

    fn has_independent_single_columns(&self, subset: &[usize], rows: &[usize]) -> bool {
        let singles: Vec<usize> =
            subset.iter().copied().filter(|&t| self.terms[t].width == 1).collect();
        let columns = self.build_columns(&singles, rows);
        compute_rank(&columns) == columns.len()
    }

    /// Every admissible subset that satisfies the constraints.
    fn enumerate_fits(&self, splits: &[Split]) -> Vec<Fit> {
        let rows: Vec<usize> = (0..self.response.len()).collect();
        let mut ranks = HashMap::new();
        let mut fits = Vec::new();
        for mask in 0..1_usize << self.terms.len() {
            let has = |term: &usize| mask >> term & 1 == 1;
            let is_feasible =
                self.terms.iter().enumerate().all(|(index, term)| match has(&index) {
                    true => term.parents.iter().all(has) && !term.exclusive_terms.iter().any(has),
                    false => !term.is_forced,
                });
            if !is_feasible {
                continue;
            }
            let subset: Vec<usize> = (0..self.terms.len()).filter(has).collect();
            let columns = self.build_columns(&subset, &rows);
            let rank = compute_rank(&columns);
            ranks.insert(mask, rank);
            // Removing a term that is not removable violates a constraint, so that subset has no
            // entry.
            let has_redundant_term =
                subset.iter().any(|term| ranks.get(&(mask ^ 1 << term)) == Some(&rank));
            let mut row_sets = splits.iter().map(|split| &split.train).chain([&rows]);
            if has_redundant_term
                || rank >= splits.iter().map(|split| split.train.len()).fold(rows.len(), usize::min)
                || !row_sets.all(|rows| self.has_independent_single_columns(&subset, rows))
            {
                continue;
            }
            let (_, basis) = orthonormalize_columns(&columns);
            assert_eq!(basis.len(), rank, "the rank of {subset:?} is ambiguous");
            let residuals = project_out(self.weight_rows(&self.response, &rows), &basis);
            let squared_errors = residuals.iter().enumerate().map(|(row, residual)| {
                let leverage: f64 = basis.iter().map(|q| q[row] * q[row]).sum();
                if leverage > 1.0 - 1e-10 {
                    f64::INFINITY
                } else {
                    (residual / (1.0 - leverage)).powi(2)
                }
            });
            fits.push(Fit {
                rank: rank - usize::from(self.has_intercept),
                rss: residuals.norm_squared(),
                press: squared_errors.sum(),
                test_error: splits
                    .iter()
                    .map(|split| self.compute_test_error(&subset, split))
                    .sum(),
                terms: subset,
            });
        }
        fits
    }

    /// Fits each column that the earlier ones do not determine on the training rows.
    fn compute_test_error(&self, subset: &[usize], split: &Split) -> f64 {
        let [train, test] =
            [&split.train, &split.test].map(|rows| self.build_columns(subset, rows));
        let (estimable, basis) = orthonormalize_columns(&train);
        let mut residuals = self.weight_rows(&self.response, &split.train);
        let mut errors = self.weight_rows(&self.response, &split.test);
        for (&column, direction) in estimable.iter().zip(&basis).rev() {
            let slope = direction.dot(&residuals) / direction.dot(&train[column]);
            residuals.axpy(-slope, &train[column], 1.0);
            errors.axpy(-slope, &test[column], 1.0);
        }
        errors.norm_squared()
    }
}

fn compute_rank(columns: &[DVector<f64>]) -> usize {
    let unit_columns: Vec<_> =
        columns.iter().filter_map(|column| column.try_normalize(0.0)).collect();
    if unit_columns.is_empty() { 0 } else { DMatrix::from_columns(&unit_columns).rank(1e-11) }
}

fn project_out(mut vector: DVector<f64>, basis: &[DVector<f64>]) -> DVector<f64> {
    for direction in basis.iter().chain(basis) {
        vector.axpy(-direction.dot(&vector), direction, 1.0);
    }
    vector
}

/// The indices of the estimable columns, and their orthonormal basis.
fn orthonormalize_columns(columns: &[DVector<f64>]) -> (Vec<usize>, Vec<DVector<f64>>) {
    let (mut estimable, mut basis) = (Vec::new(), Vec::new());
    for (index, column) in columns.iter().enumerate() {
        let residuals = project_out(column.clone(), &basis);
        if residuals.norm() > 1e-9 * column.norm() {
            estimable.push(index);
            basis.push(residuals.normalize());
        }
    }
    (estimable, basis)
}

/// The criterion with the smallest value best, if the fit's loss is multiplied by `factor`.
fn compute_score(
    fit: &Fit,
    factor: f64,
    criterion: Criterion,
    criterion_context: &CriterionContext,
) -> f64 {
    let loss = match criterion {
        Criterion::Press => fit.press,
        Criterion::HeldOut => fit.test_error,
        _ => fit.rss,
    };
    let shape = ModelShape { term_count: fit.terms.len(), rank: fit.rank };
    let value = criterion.compute_value(factor * loss, shape, criterion_context);
    if matches!(criterion, Criterion::F | Criterion::AdjustedR2) { -value } else { value }
}

fn run_search(
    data: &SearchData,
    request: &SearchRequest,
    timeout: Option<Duration>,
) -> SearchOutcome {
    let execution = ExecutionContext::new(timeout);
    execution.supervise(2, || search(data, request, &execution), |_| true).unwrap()
}

/// Asserts that every listed subset is admissible and has its true rank.
fn assert_admissible<'f>(outcome: &SearchOutcome, fits: &'f [Fit], label: &str) -> Vec<&'f Fit> {
    let find_fit = |subset: &RankedSubset| {
        let fit = fits.iter().find(|fit| fit.terms == subset.terms);
        let fit = fit.unwrap_or_else(|| panic!("{label}: {subset:?} is not admissible"));
        assert_eq!(subset.rank, fit.rank, "{label}: {subset:?}");
        fit
    };
    outcome.subsets.iter().map(find_fit).collect()
}

fn assert_optimal(outcome: &SearchOutcome, request: &SearchRequest, fits: &[Fit], label: &str) {
    assert!(outcome.proven, "{label}");
    let get_score = |fit: &Fit, factor| {
        compute_score(fit, factor, request.criterion, &outcome.criterion_context)
    };
    let get_group = |fit: &Fit| if request.per_size { fit.terms.len() } else { 0 };
    let mut eligible: Vec<&Fit> =
        fits.iter().filter(|fit| get_score(fit, 1.0).is_finite()).collect();
    eligible.retain(|fit| request.sizes.contains(&fit.terms.len()) && fit.rank <= request.max_rank);
    eligible.sort_by(|a, b| {
        get_group(a).cmp(&get_group(b)).then(get_score(a, 1.0).total_cmp(&get_score(b, 1.0)))
    });
    let groups = eligible.chunk_by(|a, b| get_group(a) == get_group(b));
    let expected: Vec<_> = groups.flat_map(|group| group.iter().take(request.top)).collect();
    let actual = assert_admissible(outcome, fits, label);
    assert_eq!(actual.len(), expected.len(), "{label}");
    for (actual, expected) in actual.into_iter().zip(expected) {
        let tolerance = get_score(expected, 1.0 - 1e-6)..=get_score(expected, 1.0 + 1e-6);
        let is_tied = tolerance.contains(&get_score(actual, 1.0));
        assert!(is_tied, "{label}: {:?}, expected {:?}", actual.terms, expected.terms);
    }
}

#[test]
fn exact_methods_match_brute_force() {
    let mut deficient_count = 0;
    for seed in get_seeds(150) {
        let rng = &mut Rng::with_seed(seed);
        let case = Case::generate(rng, 2 + seed as usize % 9);
        let (fits, data) = (case.enumerate_fits(&[]), case.build_sample().into());
        for (name, criterion) in Criterion::ALL {
            let request = case.build_request(criterion, rng);
            for method in EXACT_METHODS {
                let label = format!("seed {seed}, {name}, {method:?}");
                let outcome = run_search(&data, &SearchRequest { method, ..request.clone() }, None);
                assert_optimal(&outcome, &request, &fits, &label);
                for subset in &outcome.subsets {
                    let width: usize = subset.terms.iter().map(|&t| case.terms[t].width).sum();
                    deficient_count += usize::from(subset.rank < width);
                }
            }
        }
    }
    assert!(deficient_count > 1000, "only {deficient_count} listed subsets were rank-deficient");
}

#[test]
fn bounds_keep_the_optimum_among_many_terms() {
    for seed in get_seeds(12) {
        let rng = &mut Rng::with_seed(1_000_000 + seed);
        let case = Case::generate(rng, 14);
        let data = case.build_sample().into();
        for (name, criterion) in Criterion::ALL {
            let request = case.build_request(criterion, rng);
            let complete = SearchRequest { method: Method::Complete, ..request.clone() };
            let expected = run_search(&data, &complete, None).subsets;
            assert_eq!(run_search(&data, &request, None).subsets, expected, "seed {seed}, {name}");
        }
    }
}

#[test]
fn resumed_search_matches_brute_force() {
    for seed in get_seeds(30) {
        let rng = &mut Rng::with_seed(2_000_000 + seed);
        let case = Case::generate(rng, 8);
        let (fits, data) = (case.enumerate_fits(&[]), case.build_sample().into());
        for criterion in [Criterion::Press, Criterion::Aic] {
            let request = case.build_request(criterion, rng);
            let resume = run_search(&data, &request, Some(Duration::ZERO)).resume;
            let resumed = SearchRequest { method: Method::BranchAndBound(Some(resume)), ..request };
            assert_optimal(
                &run_search(&data, &resumed, None),
                &resumed,
                &fits,
                &format!("seed {seed}"),
            );
        }
    }
}

#[test]
fn held_out_error_uses_the_estimable_columns_of_each_fold() {
    for seed in get_seeds(80) {
        let rng = &mut Rng::with_seed(3_000_000 + seed);
        let case = Case::generate(rng, 2 + seed as usize % 8);
        let build_split = |fold: usize| {
            let (test, train) = (0..case.response.len()).partition(|row| row % 3 == fold);
            Split { train, test }
        };
        let data =
            SearchData { splits: (0..3).map(build_split).collect(), ..case.build_sample().into() };
        let fits = case.enumerate_fits(&data.splits);
        let request = case.build_request(Criterion::HeldOut, rng);
        for method in [Method::BranchAndBound(None), Method::Complete] {
            let label = format!("seed {seed}, {method:?}");
            let outcome = run_search(&data, &SearchRequest { method, ..request.clone() }, None);
            assert_optimal(&outcome, &request, &fits, &label);
        }
    }
}

#[test]
fn proportional_responses_rank_subsets_like_one_response() {
    for seed in get_seeds(40) {
        let rng = &mut Rng::with_seed(4_000_000 + seed);
        let case = Case::generate(rng, 9);
        let doubled: Vec<f64> = case.response.iter().map(|y| 2.0 * y).collect();
        let samples =
            vec![case.build_sample(), DesignArrays { response: &doubled, ..case.build_sample() }];
        let (fits, data) =
            (case.enumerate_fits(&[]), SearchData { designs: samples, ..SearchData::default() });
        for criterion in [Criterion::Press, Criterion::Bic] {
            let request = case.build_request(criterion, rng);
            assert_optimal(
                &run_search(&data, &request, None),
                &request,
                &fits,
                &format!("seed {seed}"),
            );
        }
    }
}

#[test]
fn heuristics_list_admissible_subsets_and_swaps_find_most_optima() {
    let (mut search_count, mut optimal_count) = (0, 0);
    for seed in get_seeds(60) {
        let rng = &mut Rng::with_seed(5_000_000 + seed);
        let case = Case::generate(rng, 3 + seed as usize % 6);
        let (fits, data) = (case.enumerate_fits(&[]), case.build_sample().into());
        let tests = FTests { p_enter: 0.05, p_remove: 0.1, secondary: Vec::new() };
        let build_stepwise = |direction, tests| {
            let starts_from_full_model = direction == Direction::Backward;
            Method::Stepwise(StepwiseOptions { direction, starts_from_full_model, f_tests: tests })
        };
        for criterion in [Criterion::Press, Criterion::Aic, Criterion::Rss] {
            let request = case.build_request(criterion, rng);
            let optimum =
                run_search(&data, &request, None).subsets.first().map(|best| best.criterion_value);
            for method in [
                Method::Swap { seed },
                Method::RandomReturn { seed },
                build_stepwise(Direction::Both, None),
                build_stepwise(Direction::Forward, None),
                build_stepwise(Direction::Backward, None),
                build_stepwise(Direction::Both, Some(tests.clone())),
            ] {
                let (label, is_swap) =
                    (format!("seed {seed}, {method:?}"), matches!(method, Method::Swap { .. }));
                let outcome = run_search(&data, &SearchRequest { method, ..request.clone() }, None);
                for (subset, fit) in
                    outcome.subsets.iter().zip(assert_admissible(&outcome, &fits, &label))
                {
                    assert!((subset.rss / fit.rss - 1.0).abs() < 1e-6, "{label}");
                }
                for [(before, ..), (after, ..)] in outcome.path.array_windows() {
                    let has_changed =
                        |term: &usize| before.terms.contains(term) != after.terms.contains(term);
                    assert_eq!((0..case.terms.len()).filter(has_changed).count(), 1, "{label}");
                }
                if is_swap && let Some(optimum) = optimum {
                    let is_optimal = |value: f64| (value - optimum).abs() <= 1e-8 * optimum.abs();
                    search_count += 1;
                    optimal_count += usize::from(
                        outcome
                            .subsets
                            .first()
                            .is_some_and(|best| is_optimal(best.criterion_value)),
                    );
                }
            }
        }
    }
    assert!(
        optimal_count * 10 >= search_count * 9,
        "{optimal_count} optima in {search_count} searches"
    );
}

#[test]
fn compute_subset_press_skips_aliased_columns() {
    for seed in 0..20 {
        let case = Case::generate(&mut Rng::with_seed(6_000_000 + seed), 6);
        let fits = case.enumerate_fits(&[]);
        let get_columns = |&term: &usize| {
            let start: usize = case.terms[..term].iter().map(|term| term.width).sum();
            start..start + case.terms[term].width
        };
        let subsets: Vec<Vec<usize>> =
            fits.iter().map(|fit| fit.terms.iter().flat_map(get_columns).collect()).collect();
        let values =
            compute_subset_press(&case.build_sample(), &subsets, &ExecutionContext::new(None))
                .unwrap();
        for (value, fit) in values.into_iter().zip(&fits) {
            assert!(value == fit.press || (value / fit.press - 1.0).abs() < 1e-6, "seed {seed}");
        }
    }
}
