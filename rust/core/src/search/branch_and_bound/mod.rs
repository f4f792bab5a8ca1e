//! Branch and bound: the default exact search, for the RSS or the PRESS of one response.
//!
//! A node of the tree has *fixed* terms, which are in every model below it, and *free* terms, which
//! are undecided; all others are excluded. Branching fixes one free term in one child and excludes
//! it in the other. No model below a node has a lower RSS than its *full model*, which has every
//! fixed and free term. A node is pruned once such a lower bound reaches the loss limit of every
//! size that its subtree can have.
//!
//! Read the modules in this order:
//!
//! 1. `traversal`: the depth-first loop that prunes, enumerates small subsets and branches.
//! 2. `node`: the status of each term, with fixing, excluding and backtracking.
//! 3. `factorization` and `elimination`: the two matrices that give the RSS of the fixed terms and
//!    of the full model, and why those remain lower bounds under rounding.
//! 4. `perspective_bound`, `press_bound` with `row_directions`, and `small_subsets`: the stronger
//!    bounds.
//! 5. `branching`: the choice of the next term.
//!
//! This module schedules the work. A [`Subproblem`] describes a node by its terms alone. A thread
//! factorizes it and traverses its subtree within an operation budget, and the unvisited nodes
//! become new subproblems. That one mechanism restores precision, drops the decided columns from
//! the matrices, balances the load and lets the search stop and resume.

#[cfg(test)]
mod bound_tests;
mod branching;
mod elimination;
mod factorization;
mod node;
mod perspective_bound;
mod press_bound;
mod row_directions;
mod small_subsets;
mod traversal;

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicIsize, Ordering::Relaxed};

use super::evaluator::SubsetEvaluator;
use super::heuristics::run_forward_and_swap;
use super::object_pool::{ObjectPool, lock};
use super::outcome::UnfinishedWork;
use super::problem::Problem;
use super::request::{ResumeState, SizeRange, Subproblem};
use super::solution_pool::SolutionPool;
use traversal::Traversal;

/// With at most this many terms, the tree is finished before a heuristic could improve its cutoffs.
const MAX_TERMS_WITHOUT_WARM_START: usize = 20;
/// With more rows per term than this, swaps by PRESS cost more than the whole tree.
const MAX_ROWS_PER_TERM_FOR_WARM_START: usize = 15;

/// Searches the tree, or the open subproblems of `resume`. A forward-and-swap heuristic supplies
/// early incumbents, and runs until the tree is finished or `is_overdue` returns true.
pub(super) fn search_branch_and_bound(
    problem: &Problem,
    pool: &SolutionPool,
    resume: Option<&ResumeState>,
    is_overdue: &(dyn Fn() -> bool + Sync),
) -> UnfinishedWork {
    let idle_threads = &AtomicIsize::new(rayon::current_num_threads() as isize);
    let scheduler = Scheduler {
        problem,
        pool,
        idle_threads,
        traversals: ObjectPool::new(),
        open_subproblems: Mutex::default(),
    };
    let finished = AtomicBool::new(false);
    let search_tree = || {
        let roots = match resume {
            Some(resume) => resume.open_subproblems.clone(),
            None => build_root_subproblems(problem),
        };
        for root in roots {
            idle_threads.fetch_sub(1, Relaxed);
            rayon::scope(|scope| scheduler.run(root, scope));
        }
        finished.store(lock(&scheduler.open_subproblems).is_empty(), Relaxed);
    };
    let should_stop = || finished.load(Relaxed) || is_overdue();
    let run_swaps = || {
        idle_threads.fetch_sub(1, Relaxed);
        let finished = !should_stop() && run_forward_and_swap(problem, pool, &should_stop);
        idle_threads.fetch_add(1, Relaxed);
        finished
    };
    let term_count = problem.terms.count();
    let is_tall = problem.row_count() > MAX_ROWS_PER_TERM_FOR_WARM_START * term_count;
    let swaps_finished = if let Some(resume) = resume {
        let mut evaluator = SubsetEvaluator::new(problem);
        for terms in &resume.incumbents {
            pool.evaluate_and_insert(terms, &mut evaluator);
        }
        search_tree();
        true
    } else if term_count <= MAX_TERMS_WITHOUT_WARM_START || (problem.is_press() && is_tall) {
        search_tree();
        run_swaps()
    } else {
        rayon::join(run_swaps, search_tree).0
    };
    let open_subproblems = std::mem::take(&mut *lock(&scheduler.open_subproblems));
    let mut bounds = vec![f64::INFINITY; problem.sizes.end() + 1];
    for subproblem in &open_subproblems {
        for bound in &mut bounds[subproblem.sizes.min..=subproblem.sizes.max] {
            *bound = bound.min(subproblem.loss_bound.max(problem.min_loss));
        }
    }
    UnfinishedWork { bounds, open_subproblems, swaps_finished, heuristic_finished: None }
}

/// The whole tree; on wide data, one tree per size, smallest first. There each size costs many
/// times the one before, so a search that cannot finish still proves the small sizes.
fn build_root_subproblems(problem: &Problem) -> Vec<Subproblem> {
    let fixed = &problem.terms.forced;
    if problem.sizes.is_empty() || !problem.terms.is_feasible(fixed) {
        return Vec::new();
    }
    let free: Vec<usize> =
        (0..problem.terms.count()).filter(|term| !fixed.contains(term)).collect();
    let (mut min_size, last_size) = (*problem.sizes.start(), *problem.sizes.end());
    let is_wide = problem.space().column_count() >= problem.dimensions();
    let mut roots = Vec::new();
    while min_size <= last_size {
        let next_size = min_size.max(fixed.len() + 2);
        let max_size = if is_wide && next_size < fixed.len() + free.len() / 4 {
            next_size.min(last_size)
        } else {
            last_size
        };
        let sizes = SizeRange { min: min_size, max: max_size };
        roots.push(Subproblem { fixed: fixed.clone(), free: free.clone(), sizes, loss_bound: 0.0 });
        min_size = max_size + 1;
    }
    roots
}

/// Runs each subproblem as a rayon task, and collects those left open when the search stops.
struct Scheduler<'a> {
    problem: &'a Problem,
    pool: &'a SolutionPool<'a>,
    idle_threads: &'a AtomicIsize,
    traversals: ObjectPool<Traversal<'a>>,
    open_subproblems: Mutex<Vec<Subproblem>>,
}

impl Scheduler<'_> {
    fn run<'s>(&'s self, subproblem: Subproblem, scope: &rayon::Scope<'s>) {
        if self.pool.execution.should_stop() {
            return lock(&self.open_subproblems).push(subproblem);
        }
        let create_traversal = || Traversal::new(self.problem, self.pool, self.idle_threads);
        let deferred =
            self.traversals.with_object(create_traversal, |traversal| traversal.run(subproblem));
        self.idle_threads.fetch_add(1 - deferred.len() as isize, Relaxed);
        // This thread takes the last one spawned, the deepest; others steal the largest.
        for subproblem in deferred.into_iter().rev() {
            scope.spawn(move |scope| self.run(subproblem, scope));
        }
    }
}
