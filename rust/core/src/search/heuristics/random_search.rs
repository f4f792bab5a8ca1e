//! Random searches among the models of each size.

use std::collections::HashMap;

use fastrand::Rng;
use rayon::prelude::*;

use crate::search::evaluator::SubsetEvaluator;
use crate::search::problem::Problem;
use crate::search::solution_pool::SolutionPool;

const ROUND_COUNT: usize = 100;
const DRAWS_PER_ROUND: usize = 20;
/// The change of a term's sampling weight per round, in units of its initial weight.
const WEIGHT_STEP: f64 = 0.1;
const MIN_WEIGHT: f64 = 0.05;

const PROPOSAL_COUNT: usize = 2000;
const MAX_REJECTIONS_PER_TERM: usize = 5;

/// The search at one size.
struct FixedSizeSearch<'a> {
    problem: &'a Problem,
    pool: &'a SolutionPool<'a>,
    evaluator: SubsetEvaluator<'a>,
    size: usize,
    rng: Rng,
    score_cache: HashMap<Vec<usize>, f64>,
}

/// Lbov's random search with adaptation: the terms of each round's best model gain sampling weight,
/// and those of its worst model lose some.
pub(crate) fn search_with_adaptation(problem: &Problem, pool: &SolutionPool, seed: u64) {
    for_each_size(problem, pool, seed, |search| {
        let mut weights = vec![1.0; problem.terms.count()];
        for _ in (0..ROUND_COUNT).take_while(|_| !pool.execution.should_stop()) {
            let draws = (0..DRAWS_PER_ROUND).filter_map(|_| search.draw_subset(&weights));
            let mut round: Vec<(f64, Vec<usize>)> = draws.collect();
            round.sort_by(|a, b| a.0.total_cmp(&b.0));
            for (model, change) in [(round.first(), WEIGHT_STEP), (round.last(), -WEIGHT_STEP)] {
                model.iter().flat_map(|model| &model.1).for_each(|&term| weights[term] += change);
            }
            weights.iter_mut().for_each(|weight| *weight = weight.max(MIN_WEIGHT));
            let mean = weights.iter().sum::<f64>() / weights.len() as f64;
            weights.iter_mut().for_each(|weight| *weight /= mean);
        }
    });
}

/// Rastrigin's random search with return: a random swap is accepted only if it lowers the score.
pub(crate) fn search_with_return(problem: &Problem, pool: &SolutionPool, seed: u64) {
    for_each_size(problem, pool, seed, |search| {
        let uniform_weights = vec![1.0; problem.terms.count()];
        let (mut current, mut rejection_count) = (None, 0);
        for _ in (0..PROPOSAL_COUNT).take_while(|_| !pool.execution.should_stop()) {
            let is_before_restart =
                rejection_count < MAX_REJECTIONS_PER_TERM * uniform_weights.len();
            let Some((score, terms)) = current.as_ref().filter(|_| is_before_restart) else {
                (current, rejection_count) = (search.draw_subset(&uniform_weights), 0);
                continue;
            };
            match search.propose_swap(Vec::clone(terms)).filter(|proposal| proposal.0 < *score) {
                Some(better) => (current, rejection_count) = (Some(better), 0),
                None => rejection_count += 1,
            }
        }
    });
}

/// Each size has its own stream of random numbers, so the result does not depend on the threads.
fn for_each_size(
    problem: &Problem,
    pool: &SolutionPool,
    seed: u64,
    run: impl Fn(&mut FixedSizeSearch) + Sync,
) {
    let mut seeds = Rng::with_seed(seed);
    let streams: Vec<Rng> = (0..=*problem.sizes.end()).map(|_| seeds.fork()).collect();
    problem.sizes.clone().par_bridge().for_each(|size| {
        let (evaluator, rng) = (SubsetEvaluator::new(problem), streams[size].clone());
        run(&mut FixedSizeSearch {
            problem,
            pool,
            evaluator,
            size,
            rng,
            score_cache: HashMap::new(),
        });
    });
}

impl FixedSizeSearch<'_> {
    /// Draws terms in proportion to their weights, among those that the constraints allow at each
    /// step.
    fn draw_subset(&mut self, weights: &[f64]) -> Option<(f64, Vec<usize>)> {
        let structure = &self.problem.terms;
        // Taking the terms in the order of exponential waiting times is such a draw.
        let times: Vec<f64> = weights.iter().map(|w| -(1.0 - self.rng.f64()).ln() / w).collect();
        let mut queue: Vec<usize> = (0..weights.len()).collect();
        queue.sort_unstable_by(|&a, &b| times[b].total_cmp(&times[a]));
        let mut terms = structure.forced.clone();
        while terms.len() < self.size {
            let term =
                queue.remove(queue.iter().rposition(|&t| structure.may_add(&terms, t, None))?);
            terms.insert(terms.partition_point(|&other| other < term), term);
        }
        self.evaluate_subset(terms)
    }

    fn propose_swap(&mut self, mut terms: Vec<usize>) -> Option<(f64, Vec<usize>)> {
        let structure = &self.problem.terms;
        let members: Vec<usize> =
            terms.iter().copied().filter(|&t| structure.may_remove(&terms, t)).collect();
        let leaving = self.rng.choice(members)?;
        let nonmembers =
            (0..structure.count()).filter(|&t| structure.may_add(&terms, t, Some(leaving)));
        let entering = self.rng.choice(nonmembers.collect::<Vec<_>>())?;
        terms.retain(|&term| term != leaving);
        terms.insert(terms.partition_point(|&other| other < entering), entering);
        self.evaluate_subset(terms)
    }

    fn evaluate_subset(&mut self, terms: Vec<usize>) -> Option<(f64, Vec<usize>)> {
        if self.pool.execution.should_stop() || !self.problem.terms.is_feasible(&terms) {
            return None;
        }
        let score = self.score_cache.entry(terms.clone()).or_insert_with(|| {
            self.pool.execution.add_evaluated(1);
            let losses = self.evaluator.compute_losses(&terms);
            losses.map_or(f64::INFINITY, |losses| self.pool.insert(&terms, losses))
        });
        Some((*score, terms))
    }
}
