//! The solution pool: the best subsets found so far (the *incumbents*), shared by all threads.
//!
//! The pool has one top-k list, or one for each size if `per_size` is set. The k-th best score of a
//! list is its *cutoff*, and the searches prune whatever cannot reach or tie with it.
//!
//! The ranking does not depend on the order of insertion. It repeatedly takes, among the subsets
//! tied with the best that remains, the one with the fewest terms and then the lowest term indices.
//! The pool keeps exactly the subsets that this rule might still rank in the top k.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard};

use super::evaluator::{Redundancy, SubsetEvaluator};
use super::loss_component::Losses;
use super::object_pool::lock;
use super::problem::Problem;
use crate::criteria::{Criterion, ModelShape};
use crate::execution::ExecutionContext;

/// A subset in the result of a search. Its losses are no lower than the loss floor.
#[derive(Debug, Clone, PartialEq)]
pub struct RankedSubset {
    /// In ascending order.
    pub terms: Vec<usize>,
    /// The number of estimable columns, without the intercept.
    pub rank: usize,
    pub rss: f64,
    /// The value of the criterion.
    pub criterion_value: f64,
    /// The index of an earlier subset with the same column space, and so the same fit.
    pub equivalent_index: Option<usize>,
}

impl RankedSubset {
    pub(super) fn new(problem: &Problem, terms: Vec<usize>, losses: Losses) -> Self {
        let shape = ModelShape { term_count: terms.len(), rank: losses.rank };
        let criterion_value = problem.compute_criterion(losses.loss, shape);
        Self {
            terms,
            rank: losses.rank,
            rss: losses.rss * problem.loss_scale,
            criterion_value,
            equivalent_index: None,
        }
    }
}

#[derive(Clone)]
struct Entry {
    terms: Vec<usize>,
    shape: ModelShape,
    losses: Losses,
    score: f64,
    /// The score with the loss reduced by the tie tolerance. The entry ties with any score between
    /// this and `score`.
    tolerant_score: f64,
}

fn get_tie_break_key(terms: &[usize]) -> (usize, &[usize]) {
    (terms.len(), terms)
}

impl Entry {
    fn new(problem: &Problem, criterion: Criterion, terms: &[usize], losses: Losses) -> Self {
        let shape = ModelShape { term_count: terms.len(), rank: losses.rank };
        let score = |loss: f64| {
            criterion.compute_score(loss * problem.loss_scale, shape, &problem.criterion_context)
        };
        let (score, tolerant_score) =
            (score(losses.loss), score(losses.loss / (1.0 + problem.tie_tolerance)));
        Self { terms: terms.to_vec(), shape, losses, score, tolerant_score }
    }
}

/// The index of the first-ranked entry.
fn find_best_entry(entries: &[Entry]) -> Option<usize> {
    let min_score = entries.iter().map(|entry| entry.score).fold(f64::INFINITY, f64::min);
    let tied = (0..entries.len()).filter(|&i| entries[i].tolerant_score <= min_score);
    tied.min_by_key(|&i| get_tie_break_key(&entries[i].terms))
}

/// The entries that compete for `top` ranks, sorted by score and then by the tie-break key.
#[derive(Clone, Default)]
struct TopKList(Vec<Entry>);

impl TopKList {
    /// The score that a subset must reach or tie with. Infinite until the list has `top` entries.
    fn cutoff(&self, top: usize) -> f64 {
        self.0.get(top - 1).map_or(f64::INFINITY, |entry| entry.score)
    }

    /// Whether `top` entries rank before a subset with this score and these terms, whatever is
    /// inserted later.
    fn dominates(&self, top: usize, score: f64, terms: &[usize]) -> bool {
        let no_worse = self.0.iter().take_while(|entry| entry.score <= score);
        let key = get_tie_break_key(terms);
        let earlier = no_worse.filter(|entry| get_tie_break_key(&entry.terms) < key);
        self.0.len() >= top && earlier.count() >= top
    }

    /// Returns whether the entry is new and among the first `top`.
    fn insert(&mut self, top: usize, entry: Entry) -> bool {
        let insertion_index = self.0.binary_search_by(|other| {
            let by_score = other.score.total_cmp(&entry.score);
            by_score
                .then_with(|| get_tie_break_key(&other.terms).cmp(&get_tie_break_key(&entry.terms)))
        });
        let Err(insertion_index) = insertion_index else { return false };
        self.0.insert(insertion_index, entry);
        let cutoff = self.cutoff(top);
        for index in (top..self.0.len()).rev() {
            let entry = &self.0[index];
            if entry.tolerant_score > cutoff || self.dominates(top, entry.score, &entry.terms) {
                self.0.remove(index);
            }
        }
        insertion_index < top
    }
}

pub(crate) struct SolutionPool<'a> {
    problem: &'a Problem,
    pub execution: &'a ExecutionContext,
    lists: Mutex<Vec<TopKList>>,
    version: AtomicU64,
}

impl<'a> SolutionPool<'a> {
    pub fn new(problem: &'a Problem, execution: &'a ExecutionContext) -> Self {
        let list_count = if problem.per_size { problem.sizes.end() + 1 } else { 1 };
        let lists = Mutex::new(vec![TopKList::default(); list_count]);
        Self { problem, execution, lists, version: AtomicU64::new(0) }
    }

    fn lock_lists(&self) -> MutexGuard<'_, Vec<TopKList>> {
        lock(&self.lists)
    }

    fn get_list_index(&self, size: usize) -> usize {
        if self.problem.per_size { size } else { 0 }
    }

    /// A counter that increases whenever a cutoff may have changed.
    pub fn version(&self) -> u64 {
        self.version.load(Relaxed)
    }

    /// The cutoff for each size, from 0 up.
    pub fn cutoffs(&self) -> Vec<f64> {
        let (lists, sizes) = (self.lock_lists(), 0..=*self.problem.sizes.end());
        sizes.map(|size| lists[self.get_list_index(size)].cutoff(self.problem.top)).collect()
    }

    /// Whether even an exact fit could not rank in the top k with these terms, or with any terms
    /// later in the tie-break order whose rank is at least `rank`.
    pub fn dominates_exact_fit(&self, terms: &[usize], rank: usize) -> bool {
        let shape = ModelShape { term_count: terms.len(), rank };
        let score = self.problem.compute_score(self.problem.loss_floor, shape);
        let list_index = self.get_list_index(terms.len());
        self.lock_lists()[list_index].dominates(self.problem.top, score, terms)
    }

    /// Refits a sorted subset, and inserts it if it reaches the cutoff. Returns false if neither it
    /// nor any superset is admissible.
    pub fn evaluate_and_insert(&self, terms: &[usize], evaluator: &mut SubsetEvaluator) -> bool {
        if self.contains(terms) {
            return true;
        }
        let Some((losses, redundancy)) = evaluator.evaluate_subset(terms) else { return false };
        if redundancy == Redundancy::None {
            self.insert(terms, losses);
        }
        redundancy != Redundancy::InEverySuperset
    }

    /// Whether these terms are among the first 32 entries of their list, where most duplicates are.
    /// A false negative only costs a refit.
    fn contains(&self, terms: &[usize]) -> bool {
        let lists = self.lock_lists();
        let list = lists.get(self.get_list_index(terms.len()));
        list.is_some_and(|list| list.0.iter().take(32).any(|entry| entry.terms == terms))
    }

    /// Inserts a refitted subset if it reaches the cutoff, and returns its score.
    pub fn insert(&self, terms: &[usize], losses: Losses) -> f64 {
        let problem = self.problem;
        let entry = Entry::new(problem, problem.criterion, terms, losses);
        let score = problem.compute_score(losses.loss, entry.shape);
        if !problem.sizes.contains(&terms.len()) || score.is_infinite() {
            return score;
        }
        let mut lists = self.lock_lists();
        let list = &mut lists[self.get_list_index(terms.len())];
        if entry.tolerant_score <= list.cutoff(problem.top) && list.insert(problem.top, entry) {
            self.version.fetch_add(1, Relaxed);
            let best_entries = lists.iter().filter_map(|list| list.0.first());
            if let Some(best) = best_entries.min_by(|a, b| a.score.total_cmp(&b.score)) {
                self.execution.report_best(problem.compute_criterion(best.losses.loss, best.shape));
            }
        }
        score
    }

    /// The terms of every entry.
    pub fn list_incumbents(&self) -> Vec<Vec<usize>> {
        self.lock_lists().iter().flat_map(|list| &list.0).map(|entry| entry.terms.clone()).collect()
    }

    /// The top subsets of each list in rank order, and the index of the best among them.
    pub fn rank_subsets(&self) -> (Vec<RankedSubset>, Option<usize>) {
        let problem = self.problem;
        let mut ranked = Vec::new();
        for TopKList(mut entries) in self.lock_lists().clone() {
            for _ in 0..problem.top.min(entries.len()) {
                // Entries are sorted by score, so those tied with the first are at the front.
                let tied_count =
                    entries.iter().take_while(|e| e.tolerant_score <= entries[0].score).count();
                ranked.push(entries.remove(find_best_entry(&entries[..tied_count]).unwrap_or(0)));
            }
        }
        let best = if problem.criterion == Criterion::Rss {
            let by_bic = |e: &Entry| Entry::new(problem, Criterion::Bic, &e.terms, e.losses);
            find_best_entry(&ranked.iter().map(by_bic).collect::<Vec<_>>())
        } else {
            find_best_entry(&ranked)
        };
        let subsets =
            ranked.into_iter().map(|entry| RankedSubset::new(problem, entry.terms, entry.losses));
        (subsets.collect(), best)
    }

    /// The sizes at which the ranking may still change, each with its optimality gap in units of
    /// the criterion. `bounds` holds, for each size, a lower bound on the loss of the subsets not
    /// yet examined.
    pub fn find_unproven_sizes(&self, bounds: &[f64]) -> Vec<(usize, f64)> {
        let (problem, lists) = (self.problem, self.lock_lists());
        let forced = problem.terms.compute_shape(&problem.terms.forced);
        let rank_surplus = match problem.aliasing.is_possible {
            true => isize::MIN,
            false => (forced.rank - forced.term_count) as isize,
        };
        let sizes =
            problem.sizes.clone().filter(|&size| bounds.get(size).is_some_and(|b| b.is_finite()));
        let unproven_sizes = sizes.filter_map(|size| {
            let shape = problem.get_min_shape(size, rank_surplus);
            let (list, loss) =
                (&lists[self.get_list_index(size)], bounds[size].max(problem.loss_floor));
            let tolerant_score = problem.compute_score(loss / (1.0 + problem.tie_tolerance), shape);
            let improvement = match list.0.first() {
                None => f64::INFINITY,
                Some(best) if best.score <= problem.compute_score(loss, shape) => 0.0,
                Some(best) => {
                    problem.compute_criterion(best.losses.loss, best.shape)
                        - problem.compute_criterion(loss, shape)
                }
            };
            let is_unproven =
                tolerant_score.is_finite() && tolerant_score <= list.cutoff(problem.top);
            is_unproven.then_some((size, improvement.abs()))
        });
        unproven_sizes.collect()
    }
}
