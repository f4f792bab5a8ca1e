//! Depth-first enumeration of every subset: each node is its parent with one later term added.
//!
//! A *local column* is an index into the columns in the order of the tree.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::gram_schmidt::{GramSchmidtStack, Pivot};
use super::sweep::SweepStack;
use crate::criteria::ModelShape;
use crate::linalg::Vectors;
use crate::search::object_pool::ObjectPool;
use crate::search::problem::Problem;
use crate::search::screening::CandidateScreen;
use crate::search::solution_pool::SolutionPool;
use crate::search::updatable_fit::{Storage, UpdatableFit};

/// A subtree of more models becomes a separate parallel task.
const MIN_PARALLEL_SUBTREE: usize = 30_000;
/// A subtree of fewer models is cheaper to visit than to bound.
const MIN_BOUNDED_SUBTREE: usize = 200;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum EnumerationMode {
    /// Orthogonalization of all subsets.
    Complete,
    /// Orthogonalization, skipping the subtrees that a bound prunes.
    Bounded,
    /// Elimination in the normal equations. Those cannot determine a rank, so a problem with
    /// aliased columns uses orthogonalization instead.
    NormalSystems,
}

/// The terms in the order of the tree: the forced ones first, and ancestors before descendants.
struct Tree<'a> {
    problem: &'a Problem,
    pool: &'a SolutionPool<'a>,
    mode: EnumerationMode,
    terms: Vec<usize>,
    /// The first local column of each term, and the design column of each local column.
    column_offsets: Vec<usize>,
    columns: Vec<usize>,
    is_unfinished: AtomicBool,
}

enum Factorization<'a> {
    GramSchmidtStack(GramSchmidtStack<'a>),
    SweepStack(SweepStack),
}

struct TreeTraversal<'a> {
    tree: &'a Tree<'a>,
    factorization: Factorization<'a>,
    screen: CandidateScreen<'a>,
    /// The current subset, as indices into [`Tree::terms`] and as terms.
    term_indices: Vec<usize>,
    terms: Vec<usize>,
    depth: usize,
    /// A lower bound on the rank of each prefix of `terms`, from the empty one on.
    ranks: Vec<usize>,
    evaluated: u64,
    deferred: Vec<Vec<usize>>,
}

/// Submits every feasible subset that no bound prunes. Returns whether it finished.
pub(crate) fn enumerate_subsets(
    problem: &Problem,
    pool: &SolutionPool,
    mode: EnumerationMode,
) -> bool {
    let terms = order_terms(problem);
    let columns = problem.terms.list_columns(&terms);
    let column_offsets = problem.terms.compute_column_offsets(&terms);
    let is_unfinished = AtomicBool::new(false);
    let tree = Tree { problem, pool, mode, terms, column_offsets, columns, is_unfinished };
    if !problem.sizes.is_empty() && problem.terms.is_feasible(&problem.terms.forced) {
        let (traversals, root) = (ObjectPool::new(), (0..problem.terms.forced.len()).collect());
        rayon::scope(|scope| tree.run(root, &traversals, scope));
    }
    !tree.is_unfinished.load(Relaxed)
}

/// Orders the terms by forward selection, so that good models are found early and most subtrees
/// lack a strong term.
fn order_terms(problem: &Problem) -> Vec<usize> {
    let (structure, mut ordered) = (&problem.terms, problem.terms.forced.clone());
    let term_by_column: Vec<usize> =
        (0..structure.count()).flat_map(|t| structure.columns(t).map(move |_| t)).collect();
    let mut fit = UpdatableFit::new(&problem.responses[0], Storage::Products);
    let mut is_candidate = vec![true; term_by_column.len()];
    let steps = 0..problem.max_rank.min(64);
    let mut columns: Vec<usize> =
        steps.map_while(|_| fit.add_best_column(&mut is_candidate)).collect();
    columns.extend(0..term_by_column.len());
    let mut is_ordered: Vec<bool> =
        (0..structure.count()).map(|term| ordered.contains(&term)).collect();
    for column in columns {
        let mut ancestors = structure.ancestors[term_by_column[column]].clone();
        ancestors.sort_by_key(|&term| structure.ancestors[term].len());
        for term in ancestors.into_iter().chain([term_by_column[column]]) {
            ordered.extend((!std::mem::replace(&mut is_ordered[term], true)).then_some(term));
        }
    }
    ordered
}

impl<'a> Tree<'a> {
    fn run<'s>(
        &'a self,
        path: Vec<usize>,
        traversals: &'s ObjectPool<TreeTraversal<'a>>,
        scope: &rayon::Scope<'s>,
    ) where
        'a: 's,
    {
        if self.poll_stop() {
            return;
        }
        let deferred =
            traversals.with_object(|| TreeTraversal::new(self), |traversal| traversal.run(&path));
        for path in deferred.into_iter().rev() {
            scope.spawn(move |scope| self.run(path, traversals, scope));
        }
    }

    #[inline(always)]
    fn poll_stop(&self) -> bool {
        let should_stop = self.pool.execution.should_stop();
        if should_stop {
            self.is_unfinished.store(true, Relaxed);
        }
        should_stop
    }

    /// Whether a subset of `size` terms has more than `model_count` supersets that add terms from
    /// index `next` on.
    #[inline(always)]
    fn subtree_exceeds(&self, model_count: usize, size: usize, next: usize) -> bool {
        let free_count = self.terms.len() - next;
        if free_count <= model_count.ilog2() as usize {
            return false;
        }
        let (mut total, mut combinations) = (0, 1);
        (1..=free_count.min(self.problem.sizes.end() - size)).any(|added| {
            combinations = combinations * (free_count + 1 - added) / added;
            total += combinations;
            total > model_count
        })
    }

    /// The cross-products, with the diagonal shrunk so that every RSS from them is a lower bound,
    /// as in the factorization of the branch and bound.
    fn build_normal_equations(&self) -> Vectors {
        let (component, column_count) = (&self.problem.responses[0], self.columns.len());
        let variables: Vec<usize> = self.columns.iter().copied().chain([column_count]).collect();
        let max_order = self.problem.max_rank + 2;
        let bias =
            ((component.space.width() + max_order + 8) * max_order) as f64 * f64::EPSILON / 2.0;
        let mut matrix = Vectors::zeros(column_count + 1, column_count + 1);
        for (row, &column) in self.columns.iter().enumerate().take_while(|_| !self.poll_stop()) {
            let products = component.get_products(column);
            matrix[row].iter_mut().zip(&variables).for_each(|(cell, &j)| *cell = products[j]);
            matrix[column_count][row] = products[column_count];
        }
        matrix[column_count][column_count] = component.space.response().iter().map(|y| y * y).sum();
        (0..=column_count)
            .for_each(|local_column| matrix[local_column][local_column] *= 1.0 - bias);
        matrix
    }
}

impl<'a> TreeTraversal<'a> {
    fn new(tree: &'a Tree<'a>) -> Self {
        let factorization = match tree.mode {
            EnumerationMode::NormalSystems if !tree.problem.aliasing.is_possible => {
                Factorization::SweepStack(SweepStack::new(tree.build_normal_equations()))
            }
            _ => {
                Factorization::GramSchmidtStack(GramSchmidtStack::new(tree.problem, &tree.columns))
            }
        };
        let screen = CandidateScreen::new(tree.problem, tree.pool);
        let (term_indices, terms, deferred) = (Vec::new(), Vec::new(), Vec::new());
        Self {
            tree,
            factorization,
            screen,
            term_indices,
            terms,
            depth: 0,
            ranks: vec![0],
            evaluated: 0,
            deferred,
        }
    }

    /// Visits the node at `path` and its subtree, except for the large subtrees, whose paths it
    /// returns.
    fn run(&mut self, path: &[usize]) -> Vec<Vec<usize>> {
        while !path.starts_with(&self.term_indices) {
            self.pop_term();
        }
        if path[self.term_indices.len()..].iter().all(|&index| self.push_term(index, true)) {
            self.visit();
        }
        self.tree.pool.execution.add_evaluated(std::mem::take(&mut self.evaluated));
        std::mem::take(&mut self.deferred)
    }

    /// Adds a term, unless no superset would be admissible. A model without children updates only
    /// the response.
    #[inline(always)]
    fn push_term(&mut self, index: usize, has_children: bool) -> bool {
        let local_columns = self.tree.column_offsets[index]..self.tree.column_offsets[index + 1];
        let end = if has_children { self.tree.columns.len() } else { local_columns.end };
        let (mut aliased_count, mut uncertain_count) = (0, 0);
        for (depth, local_column) in (self.depth..).zip(local_columns.clone()) {
            match &mut self.factorization {
                Factorization::SweepStack(stack) => {
                    stack.eliminate(depth, local_column, local_column + 1..end)
                }
                Factorization::GramSchmidtStack(stack) => {
                    match stack.eliminate(depth, local_column, end) {
                        Pivot::Estimable => {}
                        Pivot::Uncertain => uncertain_count += 1,
                        Pivot::Aliased if self.tree.problem.aliasing.is_possible => {
                            aliased_count += 1
                        }
                        Pivot::Aliased => {
                            self.evaluated += 1;
                            return false;
                        }
                    }
                }
            }
        }
        let problem = self.tree.problem;
        if aliased_count == local_columns.len()
            && index >= problem.terms.forced.len()
            && problem.terms.descendants[self.tree.terms[index]].is_empty()
        {
            self.evaluated += 1;
            return false;
        }
        let uncounted =
            if problem.aliasing.is_possible { aliased_count + uncertain_count } else { 0 };
        self.ranks.push(self.ranks[self.terms.len()] + local_columns.len() - uncounted);
        self.depth += local_columns.len();
        self.term_indices.push(index);
        self.terms.push(self.tree.terms[index]);
        true
    }

    #[inline(always)]
    fn pop_term(&mut self) {
        self.term_indices.pop();
        self.ranks.pop();
        self.depth -= self.terms.pop().map_or(0, |term| self.tree.problem.terms.width(term));
    }

    fn visit(&mut self) {
        let (tree, size) = (self.tree, self.terms.len());
        let (structure, sizes) = (&tree.problem.terms, &tree.problem.sizes);
        let shape = ModelShape { term_count: size, rank: self.ranks[size] };
        if size >= *sizes.start() {
            self.evaluated += 1;
            let bound = match &self.factorization {
                Factorization::GramSchmidtStack(stack) => stack.compute_loss_bound(self.depth),
                Factorization::SweepStack(stack) => {
                    stack.get_response_entry(self.depth).unwrap_or(0.0)
                }
            };
            if !self.screen.submit(&self.terms, shape, bound) {
                return;
            }
        }
        let next = self.term_indices.last().map_or(0, |last| last + 1);
        if size >= *sizes.end() || next == tree.terms.len() {
            return;
        }
        let is_bounded = tree.mode == EnumerationMode::Bounded;
        let bounds = match &mut self.factorization {
            Factorization::GramSchmidtStack(factorization)
                if is_bounded && tree.subtree_exceeds(MIN_BOUNDED_SUBTREE, size, next) =>
            {
                factorization.compute_subtree_bounds(self.depth, tree.column_offsets[next])
            }
            _ => Vec::new(),
        };
        let end = tree.terms.len().min(tree.terms.len() + size + 1 - sizes.start());
        for index in next..end {
            let bound = bounds.get(tree.column_offsets[index] - tree.column_offsets[next]);
            if tree.poll_stop() || bound.is_some_and(|&bound| self.can_prune(bound, shape, index)) {
                return;
            }
            let term = tree.terms[index];
            let is_present = |other: &usize| self.terms.contains(other);
            let min_added_rank =
                if tree.problem.aliasing.is_possible { 0 } else { structure.width(term) };
            if !structure.ancestors[term].iter().all(is_present)
                || structure.exclusive_terms[term].iter().any(is_present)
                || shape.rank + min_added_rank > tree.problem.max_rank
            {
                continue;
            }
            if tree.subtree_exceeds(MIN_PARALLEL_SUBTREE, size + 1, index + 1) {
                self.deferred.push([&self.term_indices[..], &[index]].concat());
            } else if self.push_term(index, size + 1 < *sizes.end()) {
                self.visit();
                self.pop_term();
            }
        }
    }

    /// Whether `bound` rules out every superset that adds terms from `index` on.
    fn can_prune(&mut self, bound: f64, shape: ModelShape, index: usize) -> bool {
        let later_terms = &self.tree.terms[index..];
        let redundant_count = self.tree.problem.aliasing.count_possibly_redundant(later_terms);
        (1..=later_terms.len()).all(|added| {
            let columns = shape.rank + added.saturating_sub(redundant_count);
            bound
                >= self
                    .screen
                    .get_limit(ModelShape { term_count: shape.term_count + added, rank: columns })
        })
    }
}
