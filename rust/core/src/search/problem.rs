//! A validated and presolved search request, which every search method takes.
//!
//! From here on the response has unit norm, so losses are fractions of the total sum of squares.
//! Multiplying by [`Problem::loss_scale`] restores the original units.

use std::ops::RangeInclusive;

use super::aliasing::Aliasing;
use super::loss_component::LossComponent;
use super::presolve::Presolve;
use super::request::{SearchData, SearchRequest};
use super::terms::TermStructure;
use crate::criteria::{Criterion, CriterionContext, ModelShape};
use crate::dependencies::{self, Dependency};
use crate::design::{DesignArrays, VariableSpace};
use crate::error::require;
use crate::execution::ExecutionContext;
use crate::{Error, Result};

/// Beyond this many operations, the full model is factored only if the search needs it.
const MAX_PRESOLVE_OPERATIONS: usize = 50_000_000;

pub(crate) struct Problem {
    /// One for each response, on all rows. They have a coordinate per row if `needs_leverages`.
    pub responses: Vec<LossComponent>,
    /// One for each response and split, if the criterion is the error on test rows.
    pub folds: Vec<LossComponent>,
    pub needs_leverages: bool,
    pub terms: TermStructure,
    pub aliasing: Aliasing,
    pub criterion: Criterion,
    pub criterion_context: CriterionContext,
    pub top: usize,
    pub per_size: bool,
    pub sizes: RangeInclusive<usize>,
    /// The highest rank of a subset that may enter the pool.
    pub max_rank: usize,
    /// The factor that converts a loss to the original units.
    pub loss_scale: f64,
    /// Lower losses are raised to this, so that exact fits tie.
    pub loss_floor: f64,
    /// Losses whose relative difference is below this are tied.
    pub tie_tolerance: f64,
    /// A lower bound on the loss of every subset.
    pub min_loss: f64,
    pub dependencies: Vec<Dependency>,
    /// See [`Presolve::entry_order`].
    pub entry_order: Vec<usize>,
    test_row_count: usize,
}

/// One response, standardized and presolved.
struct PreparedResponse {
    component: LossComponent,
    presolve: Presolve,
    criterion_context: CriterionContext,
    dependencies: Vec<Dependency>,
    aliasing: Aliasing,
}

impl PreparedResponse {
    fn new(
        design: &DesignArrays,
        row_count: usize,
        terms: &TermStructure,
        request: &SearchRequest,
        execution: &ExecutionContext,
    ) -> Result<Self> {
        let data = design.standardize()?;
        let (column_count, dimensions) =
            (design.columns.len(), row_count - usize::from(design.has_intercept));
        require(
            dimensions > 0,
            "the design has too few rows to leave a residual degree of freedom",
        )?;
        let is_expensive = column_count > 300
            && column_count * design.row_count() * column_count.min(row_count)
                > MAX_PRESOLVE_OPERATIONS;
        let is_truncated = is_expensive
            && request.criterion != Criterion::Cp
            && (column_count >= dimensions || !request.method.needs_full_model());
        let space = if is_truncated {
            data.build_row_space()
        } else {
            data.build_reduced_space(execution)?
        };
        let mut component = LossComponent::new(space, 1.0);
        let max_steps = is_truncated.then_some(request.max_rank);
        let presolve = Presolve::run(&component, dimensions, max_steps, execution)?;
        let dependencies = match presolve.full_model {
            Some((rank, _)) if rank < column_count => {
                dependencies::find_dependencies_in(&data, &component.space, execution)?
            }
            _ => Vec::new(),
        };
        let full_rank = presolve.full_model.map(|(rank, _)| rank);
        let aliasing = Aliasing::new(terms, &component.space, full_rank, dimensions, execution)?;
        if request.needs_leverages() && !is_truncated {
            component = LossComponent::new(data.build_row_space(), 1.0);
        }
        let criterion_context = CriterionContext { row_count, ..CriterionContext::new(&data) };
        Ok(Self { component, presolve, criterion_context, dependencies, aliasing })
    }

    fn loss_scale(&self) -> f64 {
        if self.criterion_context.tss > 0.0 { self.criterion_context.tss } else { 1.0 }
    }

    /// The error variance of the unit-norm response in the full model.
    fn estimate_variance(&self) -> Option<f64> {
        let dimensions =
            self.criterion_context.row_count - usize::from(self.criterion_context.has_intercept);
        let (rank, rss) = self.presolve.full_model.filter(|full| full.0 < dimensions)?;
        Some(rss.max(self.presolve.loss_floor) / (dimensions - rank) as f64)
    }

    /// With several responses, each is weighted by its inverse error variance, so units do not
    /// matter. Where that variance is unknown, the total variance replaces it.
    fn compute_pooling_weight(&self) -> f64 {
        let CriterionContext { row_count, tss, .. } = self.criterion_context;
        let has_residual_df =
            self.presolve.full_model.is_some_and(|(rank, _)| rank + 4 <= row_count);
        let n = row_count as f64;
        let variance = self.estimate_variance().filter(|_| has_residual_df).unwrap_or(n.recip());
        if tss > 0.0 { variance.max(1e-12 / n).recip() } else { 0.0 }
    }
}

impl Problem {
    pub fn new(
        data: &SearchData,
        request: &SearchRequest,
        execution: &ExecutionContext,
    ) -> Result<Self> {
        require(request.top > 0, "top must be at least 1")?;
        let is_held_out = request.criterion == Criterion::HeldOut;
        require(
            is_held_out != data.splits.is_empty(),
            "splits must be given if and only if the criterion is \"control\"",
        )?;
        let (first, response_count) = (data.designs.first(), data.designs.len());
        let first = first.ok_or_else(|| Error::Invalid("designs must not be empty".into()))?;
        require(
            data.test_designs.is_empty() || data.test_designs.len() == response_count,
            "test_designs must be empty or have one design per response",
        )?;
        let terms = TermStructure::new(&request.terms, first.columns.len())?;
        let row_count = data.row_summary.map_or(first.row_count(), |summary| summary.0);
        let prepare = |design| PreparedResponse::new(design, row_count, &terms, request, execution);
        let mut prepared = data.designs.iter().map(prepare).collect::<Result<Vec<_>>>()?;

        let mut context = prepared[0].criterion_context.clone();
        if response_count > 1 {
            let total: f64 = prepared.iter().map(PreparedResponse::compute_pooling_weight).sum();
            require(total > 0.0, "every response is constant")?;
            for response in &mut prepared {
                response.component.weight = response.compute_pooling_weight() / total;
            }
            context.tss = total / response_count as f64;
        }
        let loss_scale = if context.tss > 0.0 { context.tss } else { 1.0 };
        let compute_pooled = |value: &dyn Fn(&PreparedResponse) -> Option<f64>| -> Option<f64> {
            prepared.iter().map(|response| Some(response.component.weight * value(response)?)).sum()
        };
        let unit_variance = compute_pooled(&PreparedResponse::estimate_variance);
        let variance = request.cp_variance.or(unit_variance.map(|variance| variance * loss_scale));
        if variance.is_none() && request.criterion == Criterion::Cp {
            return Err(Error::UndefinedVariance);
        }
        context.cp_variance = variance.unwrap_or(f64::NAN);
        context.log_weight_sum =
            data.row_summary.map_or(context.log_weight_sum, |summary| summary.1);
        context.forced_count = terms.forced.len();
        context.log_candidate_count = ((terms.count() - context.forced_count).max(1) as f64).ln();

        let mut folds = Vec::new();
        for (index, (design, response)) in data.designs.iter().zip(&prepared).enumerate() {
            let test_design = data.test_designs.get(index).unwrap_or(design);
            for split in &data.splits {
                let scale = response.loss_scale() / response.component.weight;
                folds.push(LossComponent::from_split(
                    design,
                    test_design,
                    split,
                    scale,
                    execution,
                )?);
            }
        }
        let min_training_rows =
            data.splits.iter().map(|split| split.train.len()).fold(row_count, usize::min);
        let max_fittable_rank =
            min_training_rows.saturating_sub(1 + usize::from(first.has_intercept));
        let max_rank =
            request.max_rank.min(max_fittable_rank).min(prepared[0].presolve.max_column_count);
        let aliasing = prepared[0].aliasing.clone();
        let max_size =
            (max_rank + aliasing.max_deficit).min(terms.count()).min(*request.sizes.end());
        // Columns that the presolve found dependent may still lower RSS a little in a smaller
        // model.
        let full_rss = compute_pooled(&|response| {
            let (rank, rss) = response.presolve.full_model?;
            (rank == first.columns.len() && !is_held_out).then_some(rss)
        });
        let loss_floor = compute_pooled(&|response| Some(response.presolve.loss_floor));
        let tie_tolerances = prepared.iter().map(|response| response.presolve.tie_tolerance);
        Ok(Self {
            sizes: terms.forced.len().max(*request.sizes.start())..=max_size,
            terms,
            aliasing,
            criterion: request.criterion,
            needs_leverages: request.needs_leverages(),
            criterion_context: context,
            top: request.top,
            per_size: request.per_size || request.criterion == Criterion::Rss,
            max_rank,
            loss_scale,
            loss_floor: loss_floor.unwrap_or(0.0),
            tie_tolerance: tie_tolerances.fold(0.0, f64::max),
            min_loss: full_rss.unwrap_or(0.0) * (1.0 - 1e-6),
            dependencies: std::mem::take(&mut prepared[0].dependencies),
            entry_order: std::mem::take(&mut prepared[0].presolve.entry_order),
            responses: prepared.into_iter().map(|response| response.component).collect(),
            test_row_count: data.splits.iter().map(|split| split.test.len()).sum(),
            folds,
        })
    }

    /// The variables of the first response on all rows.
    pub fn space(&self) -> &VariableSpace {
        &self.responses[0].space
    }

    /// The components whose losses add up to the loss of the criterion.
    pub fn components(&self) -> &[LossComponent] {
        if self.folds.is_empty() { &self.responses } else { &self.folds }
    }

    /// Whether the loss is the RSS or the PRESS of one response.
    pub fn is_single_fit(&self) -> bool {
        self.responses.len() == 1 && self.folds.is_empty()
    }

    pub fn is_press(&self) -> bool {
        self.criterion == Criterion::Press
    }

    pub fn row_count(&self) -> usize {
        self.criterion_context.row_count
    }

    /// The number of dimensions that the columns can span.
    pub fn dimensions(&self) -> usize {
        self.criterion_context.row_count - usize::from(self.criterion_context.has_intercept)
    }

    /// Whether some component may have to skip columns: on all rows, or on the training rows of a
    /// fold.
    pub fn may_skip_columns(&self) -> bool {
        self.aliasing.is_possible || (!self.folds.is_empty() && self.terms.has_multi_column_term())
    }

    /// The columns of a subset in the order of a refit, and how many leading ones must be
    /// estimable: with `allow_aliases` those of the single-column terms, and otherwise all.
    pub fn order_columns(&self, subset: &[usize], allow_aliases: bool) -> (Vec<usize>, usize) {
        let is_required = |term: &&usize| !allow_aliases || self.terms.width(**term) == 1;
        let get_columns = |&term: &usize| self.terms.columns(term);
        let mut columns: Vec<usize> =
            subset.iter().filter(is_required).flat_map(get_columns).collect();
        let required_count = columns.len();
        columns.extend(subset.iter().filter(|term| !is_required(term)).flat_map(get_columns));
        // With the strongest columns first, good models share most of their factorization.
        let (required, optional) = columns.split_at_mut(required_count);
        for group in [required, optional] {
            group.sort_unstable_by_key(|&column| (self.entry_order[column], column));
        }
        (columns, required_count)
    }

    /// The best-scoring shape of an admissible model of `size` terms whose rank is at least
    /// `size + rank_surplus`.
    #[inline]
    pub fn get_min_shape(&self, size: usize, rank_surplus: isize) -> ModelShape {
        let rank =
            size.saturating_add_signed(rank_surplus.max(-(self.aliasing.max_deficit as isize)));
        // F is undefined at rank 0, where its score bounds nothing.
        let min_rank = usize::from(self.criterion == Criterion::F && size > 0);
        ModelShape { term_count: size, rank: rank.max(min_rank) }
    }

    /// The score of a loss, lower being better. Infinite for a shape that cannot enter the pool.
    pub fn compute_score(&self, loss: f64, shape: ModelShape) -> f64 {
        if shape.rank > self.max_rank {
            return f64::INFINITY;
        }
        self.criterion.compute_score(loss * self.loss_scale, shape, &self.criterion_context)
    }

    /// The criterion as it is reported. For held-out rows that is the root mean squared error.
    pub fn compute_criterion(&self, loss: f64, shape: ModelShape) -> f64 {
        let value =
            self.criterion.compute_value(loss * self.loss_scale, shape, &self.criterion_context);
        if self.folds.is_empty() { value } else { (value / self.test_row_count as f64).sqrt() }
    }
}
