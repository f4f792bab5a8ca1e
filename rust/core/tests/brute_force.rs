//! The exact search against an enumeration that shares no code with it but the criteria.

use std::collections::HashMap;

use fastrand::Rng;
use nalgebra::DVector;
use optreg_core::criteria::{Criterion, CriterionContext, ModelShape};
use optreg_core::design::DesignArrays;
use optreg_core::execution::ExecutionContext;
use optreg_core::search::{Method, SearchOutcome, SearchRequest, Term, search};

struct Case {
    columns: Vec<Vec<f64>>,
    response: Vec<f64>,
    weights: Option<Vec<f64>>,
    has_intercept: bool,
    terms: Vec<Term>,
}

struct Fit {
    terms: Vec<usize>,
    rank: usize,
    rss: f64,
    press: f64,
}

fn draw_normal(rng: &mut Rng) -> f64 {
    (-2.0 * (1.0 - rng.f64()).ln()).sqrt() * (std::f64::consts::TAU * rng.f64()).cos()
}

impl Case {
    fn generate(rng: &mut Rng, term_count: usize, is_structured: bool) -> Self {
        let mut terms: Vec<Term> = (0..term_count).map(|_| Term::with_width(1)).collect();
        for index in (1..term_count).filter(|_| is_structured) {
            match rng.usize(0..9) {
                0 | 1 => terms[index].width = rng.usize(2..5),
                2 | 3 => terms[index].parents = vec![rng.usize(0..index), rng.usize(0..index)],
                4 => terms[index].exclusive_terms = vec![rng.usize(0..index)],
                5 => terms[index].is_forced = rng.usize(0..4) == 0,
                _ => {}
            }
        }
        let width: usize = terms.iter().map(|term| term.width).sum();
        let row_count = [width * 2 / 3 + 2, width + 4, 3 * width, 8 * width][rng.usize(0..4)];
        let correlation: f64 = [0.0, 0.0, 0.5, 0.9, 0.999][rng.usize(0..5)];
        let is_degenerate = rng.bool();
        let mut columns: Vec<Vec<f64>> = Vec::new();
        for j in 0..width {
            let degeneracy = if is_degenerate && j > 1 { rng.usize(0..16) } else { usize::MAX };
            let (a, b) = (rng.usize(0..j.max(1)), rng.usize(0..j.max(1)));
            let column = (0..row_count).map(|i| match (degeneracy, draw_normal(rng)) {
                (0, _) => columns[a][i] + 2.0 * columns[b][i],
                (1, noise) => columns[a][i] + 1e-5 * noise,
                (2, _) => f64::from(i == j % row_count),
                (_, noise) if j == 0 => noise,
                (_, noise) => {
                    correlation * columns[j - 1][i] + (1.0 - correlation.powi(2)).sqrt() * noise
                }
            });
            columns.push(column.collect());
        }
        let density = [0.0, 0.2, 0.6][rng.usize(0..3)];
        let slopes: Vec<f64> = (0..width).map(|_| f64::from(rng.f64() < density)).collect();
        let noise = [3.0, 1.0, 1e-4][rng.usize(0..3)];
        let signal = |i: usize| columns.iter().zip(&slopes).map(|(x, b)| b * x[i]).sum::<f64>();
        let response = (0..row_count).map(|i| signal(i) + noise * draw_normal(rng)).collect();
        let weights = rng.bool().then(|| (0..row_count).map(|_| 0.2 + 3.0 * rng.f64()).collect());
        Self { columns, response, weights, has_intercept: rng.usize(0..4) > 0, terms }
    }

    fn run_search(
        &self,
        request: &SearchRequest,
        thread_count: usize,
    ) -> optreg_core::Result<SearchOutcome> {
        let design = DesignArrays {
            columns: self.columns.iter().map(Vec::as_slice).collect(),
            response: &self.response,
            weights: self.weights.as_deref(),
            has_intercept: self.has_intercept,
        };
        let execution = ExecutionContext::new(None);
        execution.supervise(thread_count, || search(&design.into(), request, &execution), |_| true)
    }

    fn weight_rows(&self, values: &[f64]) -> DVector<f64> {
        let get_sqrt_weight =
            |i: usize| self.weights.as_ref().map_or(1.0, |weights| weights[i].sqrt());
        DVector::from_fn(values.len(), |i, _| get_sqrt_weight(i) * values[i])
    }

    fn enumerate_fits(&self) -> Vec<Fit> {
        let ones = self.weight_rows(&vec![1.0; self.response.len()]).normalize();
        let mut basis = if self.has_intercept { vec![ones] } else { Vec::new() };
        let mut fits = Vec::new();
        let mut single_basis = basis.clone();
        self.enumerate_supersets(0, &mut Vec::new(), &mut basis, &mut single_basis, &mut fits);
        // A term is redundant if the constraints allow the subset without it, and that has the same
        // rank.
        let get_mask = |model: &Fit| model.terms.iter().map(|term| 1 << term).sum::<u32>();
        let ranks: HashMap<u32, usize> = fits.iter().map(|m| (get_mask(m), m.rank)).collect();
        fits.retain(|model| {
            let mask = get_mask(model);
            model.terms.iter().all(|term| ranks.get(&(mask ^ 1 << term)) != Some(&model.rank))
        });
        fits
    }

    /// `single_basis` spans the single-column terms, which must be independent.
    fn enumerate_supersets(
        &self,
        next: usize,
        subset: &mut Vec<usize>,
        basis: &mut Vec<DVector<f64>>,
        single_basis: &mut Vec<DVector<f64>>,
        fits: &mut Vec<Fit>,
    ) {
        let is_feasible =
            self.terms.iter().enumerate().all(|(index, term)| match subset.contains(&index) {
                true => {
                    term.parents.iter().all(|t| subset.contains(t))
                        && !term.exclusive_terms.iter().any(|t| subset.contains(t))
                }
                false => !term.is_forced,
            });
        if is_feasible {
            let residuals = project_out(self.weight_rows(&self.response), basis);
            let errors = residuals.iter().enumerate().map(|(i, residual)| {
                let one_minus_leverage = 1.0 - basis.iter().map(|q| q[i] * q[i]).sum::<f64>();
                if one_minus_leverage < 1e-10 {
                    f64::INFINITY
                } else {
                    (residual / one_minus_leverage).powi(2)
                }
            });
            let columns = basis.len() - usize::from(self.has_intercept);
            fits.push(Fit {
                terms: subset.clone(),
                rank: columns,
                rss: residuals.norm_squared(),
                press: errors.sum(),
            });
        }
        for term in next..self.terms.len() {
            let (rank, first) =
                (basis.len(), self.terms[..term].iter().map(|t| t.width).sum::<usize>());
            let columns = &self.columns[first..first + self.terms[term].width];
            let single_rank = single_basis.len();
            let is_independent = columns.len() > 1 || self.extend_basis(single_basis, &columns[0]);
            columns.iter().for_each(|column| _ = self.extend_basis(basis, column));
            if is_independent && basis.len() < self.response.len() {
                subset.push(term);
                self.enumerate_supersets(term + 1, subset, basis, single_basis, fits);
                subset.pop();
            }
            basis.truncate(rank);
            single_basis.truncate(single_rank);
        }
    }

    /// Returns false if `basis` already spans the column.
    fn extend_basis(&self, basis: &mut Vec<DVector<f64>>, column: &[f64]) -> bool {
        let residual = project_out(self.weight_rows(column).normalize(), basis);
        let is_estimable = residual.norm() > 1e-9;
        basis.extend(is_estimable.then(|| residual.normalize()));
        is_estimable
    }
}

fn project_out(mut vector: DVector<f64>, basis: &[DVector<f64>]) -> DVector<f64> {
    for direction in basis.iter().chain(basis) {
        vector.axpy(-direction.dot(&vector), direction, 1.0);
    }
    vector
}

/// The criterion with the smallest value best, if the model's loss is multiplied by `factor`.
fn compute_score(
    model: &Fit,
    factor: f64,
    criterion: Criterion,
    criterion_context: &CriterionContext,
) -> f64 {
    let loss = if criterion == Criterion::Press { model.press } else { model.rss };
    let shape = ModelShape { term_count: model.terms.len(), rank: model.rank };
    let value = criterion.compute_value(factor * loss, shape, criterion_context);
    if matches!(criterion, Criterion::F | Criterion::AdjustedR2) { -value } else { value }
}

fn assert_matches_brute_force(seed: u64, term_count: usize, is_structured: bool) {
    let mut rng = Rng::with_seed(seed);
    let case = Case::generate(&mut rng, term_count, is_structured);
    let fits = case.enumerate_fits();
    for (name, criterion) in Criterion::ALL {
        let min_size = [0, 0, 0, 3][rng.usize(0..4)];
        let request = SearchRequest {
            terms: case.terms.clone(),
            method: Method::BranchAndBound(None),
            top: [1, 1, 4][rng.usize(0..3)],
            per_size: criterion == Criterion::Rss || rng.usize(0..4) == 0,
            sizes: min_size..=[term_count, term_count, min_size + 4][rng.usize(0..3)],
            cp_variance: Some(1.0),
            ..SearchRequest::new(case.columns.len(), criterion)
        };
        let outcome = case.run_search(&request, 1).unwrap();
        assert!(outcome.proven && outcome.gap == 0.0);
        assert_eq!(
            outcome.subsets,
            case.run_search(&request, 3).unwrap().subsets,
            "seed {seed}, {name}"
        );

        let score = |model: &Fit, factor| {
            compute_score(model, factor, criterion, &outcome.criterion_context)
        };
        let group = |model: &Fit| if request.per_size { model.terms.len() } else { 0 };
        let mut eligible: Vec<(f64, &Fit)> =
            fits.iter().map(|model| (score(model, 1.0), model)).collect();
        eligible.retain(|(score, model)| {
            score.is_finite() && request.sizes.contains(&model.terms.len())
        });
        eligible.sort_by(|a, b| group(a.1).cmp(&group(b.1)).then(a.0.total_cmp(&b.0)));
        let groups = eligible.chunk_by(|a, b| group(a.1) == group(b.1));
        let expected: Vec<_> = groups.flat_map(|group| group.iter().take(request.top)).collect();
        assert_eq!(outcome.subsets.len(), expected.len(), "seed {seed}, {name}");
        for (actual, (_, expected_fit)) in outcome.subsets.iter().zip(expected) {
            let model = eligible.iter().find(|model| model.1.terms == actual.terms);
            let actual =
                model.unwrap_or_else(|| panic!("seed {seed}, {name}: {actual:?} is not eligible"));
            let (low, high) = (score(expected_fit, 1.0 - 1e-6), score(expected_fit, 1.0 + 1e-6));
            let is_tied = (low..=high).contains(&actual.0) || expected_fit.rss <= outcome.rss_floor;
            assert!(
                is_tied,
                "seed {seed}, {name}: {:?} for {:?}",
                actual.1.terms, expected_fit.terms
            );
        }
    }
}

/// Nearly equal columns, or a Cp that rounds the loss away, make these ties hard to keep.
#[test]
fn search_breaks_rounding_ties_independently_of_threads() {
    assert_matches_brute_force(5015, 11, false);
    for seed in [1230, 1715, 2615, 5600] {
        assert_matches_brute_force(2_000_000 + seed, 3 + seed as usize % 12, true);
    }
}

fn get_seeds(default_count: u64) -> std::ops::Range<u64> {
    0..default_count * std::env::var("OPTREG_TEST_SCALE").map_or(1, |scale| scale.parse().unwrap())
}

#[test]
fn search_matches_brute_force_on_small_problems() {
    get_seeds(300).for_each(|seed| assert_matches_brute_force(seed, 1 + seed as usize % 11, false));
}

#[test]
fn search_matches_brute_force_on_split_problems() {
    get_seeds(24).for_each(|seed| assert_matches_brute_force(1_000_000 + seed, 16, false));
}

#[test]
fn search_matches_brute_force_with_blocks_and_constraints() {
    get_seeds(300).for_each(|seed| {
        assert_matches_brute_force(2_000_000 + seed, 3 + seed as usize % 12, true)
    });
}
