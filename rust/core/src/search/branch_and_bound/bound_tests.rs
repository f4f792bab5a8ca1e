//! No bound may exceed the loss of any model below its node.

use fastrand::Rng;

use super::node::{Inclusion, Node};
use super::perspective_bound::PerspectiveBound;
use crate::criteria::Criterion;
use crate::design::DesignArrays;
use crate::execution::ExecutionContext;
use crate::search::evaluator::SubsetEvaluator;
use crate::search::problem::Problem;
use crate::search::request::{SearchRequest, SizeRange, Subproblem};
use crate::search::screening::QR_RESIDUAL_ERROR;

const TERM_COUNT: usize = 12;

/// Columns with a common component, and some with heavy tails, so that leverages are uneven.
fn generate_problem(rng: &mut Rng) -> Problem {
    let (row_count, common_weight, power) =
        (rng.usize(16..90), rng.f64().powi(6) * 3e3, rng.i32(0..3));
    let mut draw =
        || -> Vec<f64> { (0..row_count).map(|_| (rng.f64() - 0.5).powi(2 * power + 1)).collect() };
    let common = draw();
    let mixed =
        |own: Vec<f64>| own.iter().zip(&common).map(|(a, b)| a + common_weight * b).collect();
    let columns: Vec<Vec<f64>> = (0..TERM_COUNT).map(|_| mixed(draw())).collect();
    let response: Vec<f64> = draw().iter().zip(&columns[0]).map(|(e, x)| e + x).collect();
    let columns = columns.iter().map(Vec::as_slice).collect();
    let design = DesignArrays { columns, response: &response, weights: None, has_intercept: true };
    let request = SearchRequest::new(TERM_COUNT, Criterion::Press);
    Problem::new(&design.into(), &request, &ExecutionContext::new(None)).unwrap()
}

/// A node a few random decisions below a random subproblem. `None` if an elimination lost its
/// precision.
fn generate_node(
    problem: &Problem,
    seed: u64,
    is_single_precision: bool,
) -> Option<(Node<'_>, PerspectiveBound)> {
    let rng = &mut Rng::with_seed(seed);
    let mut free: Vec<usize> = (0..TERM_COUNT).collect();
    rng.shuffle(&mut free);
    let fixed = free.split_off(rng.usize(8..=TERM_COUNT));
    let subproblem =
        Subproblem { fixed, free, sizes: SizeRange { min: 0, max: TERM_COUNT }, loss_bound: 0.0 };
    let (mut node, mut perspective) = (Node::new(problem), PerspectiveBound::default());
    assert!(node.initialize(&subproblem, &ExecutionContext::new(None)));
    node.press_bounds.as_mut()?.initialize_with_precision(&node.factorization, is_single_precision);
    perspective.prepare(&node.factorization);
    for &term in &subproblem.free[..rng.usize(4..=8)] {
        if rng.bool() {
            vectorized!(|simd| node.exclude(simd, term));
        } else if vectorized!(|simd| node.include(simd, term)) != Inclusion::Included {
            return None;
        }
    }
    if perspective.is_active {
        vectorized!(|simd| perspective.update(
            simd,
            &node.factorization,
            node.free_mask(),
            node.free_blocks()
        ));
    }
    Some((node, perspective))
}

/// The bounds on PRESS in the subtree, on PRESS − 0.9 RSS in it, and on the PRESS of the fixed
/// terms by the fast and the tight formula.
fn compute_press_bounds(node: &Node) -> [f64; 4] {
    let (factorization, press) = (&node.factorization, node.press_bounds.as_ref().unwrap());
    vectorized!(|simd| [
        press.compute_subtree_bound(factorization),
        press.compute_excess_bound(simd, factorization, 0.9),
        press.compute_fixed_bound(simd, factorization, 0.0),
        press.compute_fixed_bound(simd, factorization, f64::INFINITY),
    ])
}

#[test]
fn bounds_hold_at_random_nodes() {
    let (mut perspective_count, mut tight_count) = (0, 0);
    for seed in 0..400 {
        let problem = generate_problem(&mut Rng::with_seed(seed));
        let Some((node, perspective)) = generate_node(&problem, seed, seed % 2 == 0) else {
            continue;
        };
        let [subtree_bound, excess_bound, fast_bound, tight_bound] = compute_press_bounds(&node);
        let free: Vec<usize> = node.free_terms().collect();
        perspective_count += usize::from(perspective.is_active);
        let mut evaluator = SubsetEvaluator::new(&problem);
        for mask in 0..1_usize << free.len() {
            let added = (0..free.len()).filter(|bit| mask >> bit & 1 == 1).map(|bit| free[bit]);
            let mut terms: Vec<usize> = added.chain(node.fixed.iter().copied()).collect();
            terms.sort_unstable();
            let Some(mut model) = evaluator.compute_losses(&terms) else { continue };
            // The search allows the same margin for the rounding error of a refit.
            for loss in [&mut model.rss, &mut model.loss] {
                *loss = (loss.sqrt() + QR_RESIDUAL_ERROR).powi(2);
            }
            assert!(node.factorization.full_rss_bound() <= model.rss, "seed {seed}");
            assert!(
                subtree_bound <= model.loss && 0.9 * model.rss + excess_bound <= model.loss,
                "seed {seed}"
            );
            assert!(mask > 0 || fast_bound.max(tight_bound) <= model.loss, "seed {seed}");
            let added_count = mask.count_ones() as usize;
            let exceeds = perspective.is_active
                && vectorized!(|simd| perspective.exceeds_limit(simd, added_count, model.rss));
            assert!(!exceeds, "seed {seed}");
            tight_count += usize::from(subtree_bound > 0.95 * model.loss);
        }
    }
    assert!(perspective_count > 30 && tight_count > 30, "too few nodes exercised the bounds");
}

#[test]
fn single_precision_never_raises_a_press_bound() {
    let mut tight_count = 0;
    for seed in 0..2000 {
        let problem = generate_problem(&mut Rng::with_seed(seed));
        let bounds = |single| {
            generate_node(&problem, seed, single).map(|node| compute_press_bounds(&node.0))
        };
        let (Some(single), Some(double)) = (bounds(true), bounds(false)) else { continue };
        assert!(single.iter().zip(double).all(|(&single, double)| single <= double), "seed {seed}");
        tight_count += usize::from(single[0] > 0.999 * double[0]);
    }
    assert!(tight_count > 500, "too few nodes exercised the bounds");
}
