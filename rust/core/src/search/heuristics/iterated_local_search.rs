//! The method `"swap"`: local search by swaps, restarted from the incumbents of neighbouring sizes
//! and from random perturbations.
//!
//! A few chains each sweep through the sizes, and merge their incumbents after every sweep. Their
//! number is fixed, so the result does not depend on the threads. Perturbations are expensive, so a
//! search of every size uses them only at the sizes where the chains have disagreed.

use std::ops::RangeInclusive;

use fastrand::Rng;
use rayon::prelude::*;

use super::local_search::CurrentModel;
use crate::search::problem::Problem;
use crate::search::screening::CandidateScreen;
use crate::search::solution_pool::SolutionPool;

const CHAIN_COUNT: usize = 2;
/// A search for the overall best works within this many sizes of the best so far.
const SIZE_WINDOW: usize = 4;
/// The search ends after this many consecutive sweeps without a new incumbent, or after
/// `MAX_SWEEPS`.
const MAX_STALLED_SWEEPS: usize = 2;
const MAX_SWEEPS: usize = 12;
/// Each size gets as many perturbations per sweep as cost this many operations, up to
/// `MAX_PERTURBATIONS`.
const PERTURBATION_BUDGET: usize = 30_000;
const MAX_PERTURBATIONS: usize = 4;

/// The best score and terms known at each size.
type Incumbents = Vec<(f64, Vec<usize>)>;

struct LocalSearchChain<'a> {
    problem: &'a Problem,
    model: CurrentModel<'a>,
    screen: CandidateScreen<'a>,
    incumbents: Incumbents,
    /// At each size, the incumbents of neighbouring sizes that were already used as starts.
    used_starts: Vec<Vec<Vec<usize>>>,
    rng: Rng,
}

pub(crate) fn run_iterated_local_search(problem: &Problem, pool: &SolutionPool, seed: u64) {
    let Some(model) = CurrentModel::from_forced_terms(problem, pool.execution) else { return };
    let mut incumbents: Incumbents = vec![(f64::INFINITY, Vec::new()); problem.sizes.end() + 1];
    let mut seeds = Rng::with_seed(seed);
    let mut chains: Vec<LocalSearchChain> = std::iter::repeat_n(model, CHAIN_COUNT)
        .map(|model| LocalSearchChain {
            problem,
            model,
            screen: CandidateScreen::new(problem, pool),
            incumbents: incumbents.clone(),
            used_starts: vec![Vec::new(); incumbents.len()],
            rng: seeds.fork(),
        })
        .collect();
    let row_count = if problem.needs_leverages { problem.space().width() } else { 0 };
    let cost = problem.components().len() * problem.space().column_count() * (8 + row_count / 8);
    let max_perturbations = (PERTURBATION_BUDGET / cost.max(1)).min(MAX_PERTURBATIONS);

    // Constraints restrict both chains in the same way, so their agreement is then weak evidence.
    let perturbs_on_disagreement = problem.per_size && !problem.terms.has_constraints();
    let (mut stalled_sweeps, mut perturbation_counts) =
        (0, vec![if perturbs_on_disagreement { 0 } else { max_perturbations }; incumbents.len()]);
    for sweep in 0..MAX_SWEEPS {
        chains.par_iter_mut().enumerate().for_each(|(index, chain)| match (sweep, index) {
            (0, 0) => chain.run_forward_pass(),
            (0, _) => chain.run_backward_pass(),
            _ => chain.run_sweep(index % 2 == 0, &perturbation_counts),
        });
        stalled_sweeps += 1;
        for (size, incumbent) in incumbents.iter_mut().enumerate() {
            for candidate in chains.iter().map(|chain| &chain.incumbents[size]) {
                if candidate.1 != chains[0].incumbents[size].1 {
                    perturbation_counts[size] = max_perturbations;
                }
                if candidate.0 < incumbent.0 && candidate.1 != incumbent.1 {
                    (*incumbent, stalled_sweeps) = (candidate.clone(), 0);
                }
            }
        }
        chains.iter_mut().for_each(|chain| chain.incumbents.clone_from(&incumbents));
        if stalled_sweeps >= MAX_STALLED_SWEEPS.min(1 + perturbation_counts.iter().sum::<usize>())
            || pool.execution.should_stop()
        {
            break;
        }
    }
    if problem.top > 1 {
        chains[0].submit_neighbours();
    }
}

impl LocalSearchChain<'_> {
    fn should_stop(&self) -> bool {
        self.screen.execution().should_stop()
    }

    fn find_best_size(&self) -> usize {
        let sizes = self.problem.sizes.clone();
        sizes.min_by(|&a, &b| self.incumbents[a].0.total_cmp(&self.incumbents[b].0)).unwrap_or(0)
    }

    fn get_active_sizes(&self) -> RangeInclusive<usize> {
        let (min_size, max_size) = self.problem.sizes.clone().into_inner();
        // Sizes just below the minimum still supply starts.
        let widen_down =
            |size: usize| size.saturating_sub(SIZE_WINDOW).max(self.problem.terms.forced.len());
        match self.problem.per_size {
            true => widen_down(min_size)..=max_size,
            false => {
                widen_down(self.find_best_size())
                    ..=max_size.min(self.find_best_size() + SIZE_WINDOW)
            }
        }
    }

    /// Swaps until no swap improves the model, and updates the incumbent of its size.
    fn optimize_and_record(&mut self) {
        let execution = self.screen.execution();
        self.model.run_local_search(false, &|| execution.should_stop());
        self.screen.submit_estimate(
            &self.model.terms,
            self.model.shape(),
            self.model.compute_losses().loss,
        );
        let Some(incumbent) = self.incumbents.get_mut(self.model.size()) else { return };
        let tolerant_loss = self.model.compute_losses().loss * (1.0 + self.problem.tie_tolerance);
        if self.model.compute_score_for(tolerant_loss, self.model.shape()) < incumbent.0 {
            *incumbent = (self.model.compute_score(), self.model.terms.clone());
        }
    }

    fn run_forward_pass(&mut self) {
        loop {
            self.optimize_and_record();
            let (size, best_size) = (self.model.size(), self.find_best_size());
            let is_past_best =
                !self.problem.per_size && size > best_size + 2 * SIZE_WINDOW + best_size / 4;
            let is_done = is_past_best || size >= *self.problem.sizes.end() || self.should_stop();
            if is_done || self.model.add_best_term(&[]).is_none() {
                return;
            }
        }
    }

    /// Backward elimination finds terms that help only jointly. It starts from all terms if they
    /// are few.
    fn run_backward_pass(&mut self) {
        let (problem, column_count) = (self.problem, self.problem.space().column_count());
        let start_size = match column_count <= problem.max_rank.min(150) {
            true => column_count,
            false => problem.sizes.end().min(if problem.per_size { &usize::MAX } else { &16 }) + 10,
        };
        while !self.should_stop()
            && self.model.size() < start_size
            && self.model.add_best_term(&[]).is_some()
        {}
        while !self.should_stop() && self.model.size() >= *problem.sizes.start() {
            if self.model.size() <= *problem.sizes.end() {
                self.optimize_and_record();
            }
            if self.model.remove_worst_term().is_none() {
                return;
            }
        }
    }

    fn run_sweep(&mut self, is_ascending: bool, perturbation_counts: &[usize]) {
        let mut sizes: Vec<usize> = self.get_active_sizes().collect();
        if !is_ascending {
            sizes.reverse();
        }
        for size in sizes {
            let neighbour = if is_ascending { size.wrapping_sub(1) } else { size + 1 };
            let start = self.incumbents.get(neighbour).map(|incumbent| incumbent.1.clone());
            if let Some(start) = start.filter(|start| !self.used_starts[size].contains(start))
                && self.restore_incumbent(neighbour)
            {
                self.used_starts[size].push(start);
                let moved_term = match is_ascending {
                    true => self.model.add_best_term(&[]),
                    false => self.model.remove_worst_term(),
                };
                if moved_term.is_some() {
                    self.optimize_and_record();
                }
            }
            for _ in 0..perturbation_counts[size] {
                if self.restore_incumbent(size) && self.perturb() {
                    self.optimize_and_record();
                }
            }
        }
    }

    fn restore_incumbent(&mut self, size: usize) -> bool {
        let (score, terms) = &self.incumbents[size];
        score.is_finite() && !self.should_stop() && self.model.set_terms(terms)
    }

    /// Replaces some random terms by the best others; or adds random ones and drops the worst.
    fn perturb(&mut self) -> bool {
        let (size, term_count) = (self.model.size(), self.problem.terms.count());
        let strength = self.rng.usize(2..=3 + size.min(term_count - size) / 3);
        let mut removed = Vec::new();
        if term_count <= 4 * size && self.rng.bool() {
            for _ in 0..strength {
                let nonmembers: Vec<usize> =
                    (0..term_count).filter(|&t| self.model.may_add(t)).collect();
                self.rng.choice(nonmembers).map(|term| self.model.add(term));
            }
            while self.model.size() > size && self.model.remove_worst_term().is_some() {}
        } else {
            while removed.len() < strength
                && let Some(term) = self.rng.choice(self.model.list_removable_terms())
            {
                self.model.remove(term);
                removed.push(term);
            }
            while self.model.size() < size && self.model.add_best_term(&removed).is_some() {}
        }
        self.model.size() == size
    }

    /// Submits the neighbours of the incumbents, which include most of the next best models.
    fn submit_neighbours(&mut self) {
        let (problem, execution) = (self.problem, self.screen.execution());
        let best_size = self.find_best_size();
        for size in
            problem.sizes.clone().filter(|&size| problem.per_size || size.abs_diff(best_size) <= 1)
        {
            if !self.restore_incumbent(size) {
                continue;
            }
            let mut moves = self.model.list_swaps(f64::INFINITY, &|| execution.should_stop());
            let mut excluded = Vec::new();
            while excluded.len() < problem.top
                && size < *problem.sizes.end()
                && let Some(neighbour) = self.model.find_best_addition(&excluded)
            {
                excluded.extend(neighbour.entering);
                moves.push(neighbour);
            }
            moves.extend(self.model.list_removals());
            moves.sort_by(|a, b| a.score.total_cmp(&b.score));
            for neighbour in moves.iter().filter(|neighbour| neighbour.score.is_finite()) {
                let kept =
                    self.model.terms.iter().copied().filter(|&t| Some(t) != neighbour.leaving);
                let terms: Vec<usize> = kept.chain(neighbour.entering).collect();
                let loss = problem.criterion.invert_score(
                    neighbour.score,
                    neighbour.shape,
                    &problem.criterion_context,
                );
                self.screen.submit_estimate(&terms, neighbour.shape, loss / problem.loss_scale);
            }
        }
    }
}
