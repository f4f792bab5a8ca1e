//! A least-squares fit that supports adding and removing columns, and evaluates every such move
//! without making it. The presolve and the heuristics use it.

use std::ops::Range;

use super::loss_component::{LossComponent, Losses, PRODUCT_BATCH_SIZE};
use crate::criteria::compute_press;
use crate::linalg::{NEGLIGIBLE_NORM, Vectors, add_multiple, add_squares, dot, scale};
use crate::simd::{Simd, as_lanes, splat};
use crate::subset_qr::MIN_RELATION_SLOPE;

/// A squared norm that is updated rather than recomputed is rounding error below this.
const MIN_UPDATED_SQUARED_NORM: f64 = 1e-12;
/// The residual norm of an aliased column stays below this over any practical number of moves.
const MAX_ALIAS_NORM: f64 = 1e-9;

/// What an [`UpdatableFit`] keeps up to date.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Storage {
    /// The residuals of every variable. A move costs a pass over the data.
    Residuals,
    /// Also the leverages, so that the loss is PRESS. This requires a row space.
    Leverages,
    /// Only the response's residuals, and the columns' cross-products. A column costs a pass only
    /// when it first enters, but the evaluated losses lose twice as many digits to collinearity.
    Products,
}

/// The *members* S are the estimable columns of the model. For them it holds the residuals of the
/// variables on S, the dual vectors Z = X_S (X_S'X_S)⁻¹, and the slopes Z'X of all variables on S.
///
/// Rounding errors accumulate from move to move, so its losses guide a search but are never
/// reported.
#[derive(Clone)]
pub(crate) struct UpdatableFit<'a> {
    component: &'a LossComponent,
    storage: Storage,
    members: Vec<usize>,
    /// The columns of the model that are not members, because the members span them.
    aliases: Vec<usize>,
    /// The squared residual norm up to which a column is aliased; 0 if the model has no aliases.
    alias_threshold: f64,
    /// The stored residual vectors. That of the response is last.
    residuals: Vectors,
    duals: Vectors,
    slopes: Vectors,
    /// For each variable's residuals: the squared norm, and the inner product with the response's.
    squared_norms: Vec<f64>,
    products: Vec<f64>,
    leverages: Vec<f64>,
}

/// Working memory for evaluating moves.
#[derive(Default, Clone)]
pub(crate) struct Scratch {
    directions: Vectors,
    residuals: Vec<f64>,
    leverages: Vec<f64>,
}

impl<'a> UpdatableFit<'a> {
    /// The empty model.
    pub fn new(component: &'a LossComponent, storage: Storage) -> Self {
        let (space, response) = (&component.space, component.space.column_count());
        let residuals = component
            .stack_variables(if storage == Storage::Products { response } else { 0 }..response + 1);
        let slopes = Vectors::zeros(0, response + 1);
        let [squared_norms, products] = component.moments().clone();
        let leverages = if storage == Storage::Leverages {
            space.compute_intercept_leverages()
        } else {
            Vec::new()
        };
        let (members, duals) = (Vec::new(), Vectors::zeros(0, residuals.width()));
        let (aliases, alias_threshold) = (Vec::new(), 0.0);
        Self {
            component,
            storage,
            members,
            aliases,
            alias_threshold,
            residuals,
            duals,
            slopes,
            squared_norms,
            products,
            leverages,
        }
    }

    /// Lets a block enter on its estimable columns.
    pub fn allow_aliases(&mut self) {
        self.alias_threshold = MAX_ALIAS_NORM.max(10.0 * self.component.max_relative_error).powi(2);
    }

    pub fn rank(&self) -> usize {
        self.members.len()
    }

    pub fn has_aliases(&self) -> bool {
        !self.aliases.is_empty()
    }

    /// Adds the estimable ones of `columns` as members, and the others as aliases.
    pub fn insert_columns(&mut self, columns: impl IntoIterator<Item = usize>) {
        for column in columns {
            if !self.add_column(column) {
                self.aliases.push(column);
            }
        }
    }

    /// Removes a block. Aliases that the remaining members no longer span become members.
    pub fn remove_columns(&mut self, columns: Range<usize>) {
        for column in columns.clone() {
            if !self.aliases.contains(&column) {
                self.remove_column(column);
            }
        }
        let aliases = std::mem::take(&mut self.aliases);
        self.insert_columns(aliases.into_iter().filter(|alias| !columns.contains(alias)));
    }

    fn response_index(&self) -> usize {
        self.component.space.column_count()
    }

    pub fn rss(&self) -> f64 {
        self.squared_norms[self.response_index()]
    }

    pub fn compute_losses(&self) -> Losses {
        let residuals = &self.residuals[self.residuals.count() - 1];
        vectorized!(|simd| self.compute_losses_from(simd, residuals, &self.leverages))
    }

    #[inline(always)]
    fn compute_losses_from<S: Simd>(
        &self,
        simd: S,
        residuals: &[f64],
        leverages: &[f64],
    ) -> Losses {
        let (training, test) = residuals.split_at(self.component.space.width());
        let rss = dot(simd, training, training);
        let loss = match self.storage {
            Storage::Leverages => compute_press(training, leverages),
            _ if test.is_empty() => rss,
            _ => dot(simd, test, test),
        };
        Losses { rss, loss, rank: self.rank() }
    }

    /// The inner product of two vectors on the training coordinates.
    #[inline(always)]
    fn dot_training<S: Simd>(&self, simd: S, a: &[f64], b: &[f64]) -> f64 {
        let width = self.component.space.width();
        dot(simd, &a[..width], &b[..width])
    }

    /// The RSS that rounding alone would leave if this model were exact.
    pub fn estimate_loss_floor(&self) -> f64 {
        self.estimate_squared_error(self.response_index())
    }

    /// The largest RSS that rounding would leave if a dependent column replaced a member.
    ///
    /// With slopes b of the response and s of the column, it replaces member j with the slope
    /// bⱼ/sⱼ, which multiplies its rounding error. Members with a small sⱼ are ignored.
    pub fn estimate_substitute_loss_floor(&self) -> f64 {
        let nonmembers = (0..self.response_index()).filter(|column| !self.members.contains(column));
        let floors = nonmembers.flat_map(|column| {
            let slopes = (0..self.members.len()).map(|i| &self.slopes[i]);
            let squared_error = self.estimate_squared_error(column);
            slopes.filter(move |slopes| slopes[column].abs() > 0.02).map(move |slopes| {
                (slopes[self.response_index()] / slopes[column]).powi(2) * squared_error
            })
        });
        floors.fold(0.0, f64::max)
    }

    /// The squared norm of the rounding error in a variable's residuals.
    fn estimate_squared_error(&self, variable: usize) -> f64 {
        let relative_errors = &self.component.space.relative_error;
        let members = self.members.iter().enumerate();
        let propagated_errors = members
            .map(|(i, &member)| (relative_errors[member] * self.slopes[i][variable]).powi(2));
        relative_errors[variable].powi(2) + propagated_errors.sum::<f64>()
    }

    fn min_squared_norm(&self) -> f64 {
        let min_squared_norm = if self.storage == Storage::Products {
            MIN_UPDATED_SQUARED_NORM
        } else {
            NEGLIGIBLE_NORM * NEGLIGIBLE_NORM
        };
        min_squared_norm.max(self.alias_threshold)
    }

    /// Whether a column can enter without making the model singular.
    pub fn can_add(&self, column: usize) -> bool {
        self.squared_norms[column]
            > self.estimate_squared_error(column).max(self.min_squared_norm())
    }

    /// A lower bound on the rank deficiency of all columns, from those that the members nearly
    /// span.
    ///
    /// Measure each column in units of its rounding error. Removing residuals whose squares sum to
    /// less than 1 moves no singular value by 1, and a subset with a singular value below 1 is
    /// singular.
    pub fn count_certain_dependencies(&self) -> usize {
        let mut distances: Vec<f64> = (0..self.response_index())
            .map(|column| {
                self.squared_norms[column] / self.component.space.relative_error[column].powi(2)
            })
            .collect();
        self.members.iter().for_each(|&member| distances[member] = f64::INFINITY);
        distances.sort_by(f64::total_cmp);
        let sums = distances.iter().scan(0.0, |sum, distance| {
            *sum += distance;
            Some(*sum)
        });
        sums.take_while(|&sum| sum < 1.0).count()
    }

    /// The decrease in RSS if a column were added.
    pub fn compute_gain(&self, column: usize) -> f64 {
        self.products[column].powi(2) / self.squared_norms[column].max(self.min_squared_norm())
    }

    /// Whether the loss is RSS, so that a move of one column is evaluated without a pass over the
    /// rows.
    pub fn has_rss_loss(&self) -> bool {
        self.storage != Storage::Leverages && self.component.test_coordinates.is_none()
    }

    /// The losses after a block of columns enters (`is_entering`) or leaves. `None` if that is
    /// singular.
    ///
    /// Entering adds to the model's space the span of the block's residuals. Leaving removes from
    /// it the span of the block's duals. With q an orthonormal basis of that span, an alias x in
    /// another block then has the residuals Σ (q'x) q, and enters if those are not zero.
    pub fn compute_losses_after(
        &self,
        columns: Range<usize>,
        is_entering: bool,
        scratch: &mut Scratch,
    ) -> Option<Losses> {
        let Scratch { directions, residuals, leverages } = scratch;
        if directions.width() != self.residuals.width() {
            directions.reset(0, self.residuals.width());
        }
        self.residuals[self.residuals.count() - 1].clone_into(residuals);
        leverages.clone_from(&self.leverages);
        vectorized!(|simd| {
            let (mut removed_count, mut added_count) = (0, 0);
            let block_columns =
                columns.clone().filter(|column| is_entering || !self.aliases.contains(column));
            let released = self.aliases.iter().copied().filter(|&alias| {
                !is_entering && !columns.contains(&alias) && self.depends_on(alias, &columns)
            });
            for column in block_columns.chain(released) {
                let count = removed_count + added_count;
                let is_entering = is_entering || !columns.contains(&column);
                let (earlier, [direction]) = directions.split(count);
                match is_entering {
                    true => self.copy_residuals(simd, column, direction),
                    false => direction.copy_from_slice(&self.duals[self.find_member_index(column)]),
                }
                for k in (0..removed_count).filter(|_| is_entering) {
                    let projection = self.dot_training(
                        simd,
                        earlier.get(k),
                        self.component.space.column(column),
                    );
                    add_multiple(simd, direction, projection, earlier.get(k));
                }
                for k in if is_entering { removed_count } else { 0 }..count {
                    let projection = self.dot_training(simd, earlier.get(k), direction);
                    add_multiple(simd, direction, -projection, earlier.get(k));
                }
                let norm = self.dot_training(simd, direction, direction).sqrt();
                if is_entering
                    && self.alias_threshold > 0.0
                    && norm * norm <= self.min_squared_norm()
                {
                    continue;
                }
                if norm <= self.component.space.relative_error[column] {
                    return None;
                }
                scale(simd, direction, norm.recip());
                let (sign, source) = if is_entering {
                    (1.0, &**residuals)
                } else {
                    (-1.0, self.component.space.response())
                };
                let coefficient = self.dot_training(simd, direction, source);
                add_multiple(simd, residuals, -sign * coefficient, direction);
                add_squares(simd, leverages, sign, direction);
                *if is_entering { &mut added_count } else { &mut removed_count } += 1;
            }
            let rank = self.rank() + added_count - removed_count;
            Some(Losses { rank, ..self.compute_losses_from(simd, residuals, leverages) })
        })
    }

    /// Whether an alias has a slope on some member among `columns`.
    fn depends_on(&self, alias: usize, columns: &Range<usize>) -> bool {
        self.members.iter().enumerate().any(|(index, member)| {
            columns.contains(member) && self.slopes[index][alias].abs() > MIN_RELATION_SLOPE
        })
    }

    #[inline(always)]
    fn copy_residuals<S: Simd>(&self, simd: S, column: usize, out: &mut [f64]) {
        if self.storage != Storage::Products {
            return out.copy_from_slice(&self.residuals[column]);
        }
        out.copy_from_slice(self.component.space.column(column));
        // The second pass removes what the errors of the slopes left.
        for is_second_pass in [false, true] {
            for (i, &member) in self.members.iter().enumerate() {
                let slope = if is_second_pass {
                    dot(simd, &self.duals[i], out)
                } else {
                    self.slopes[i][column]
                };
                add_multiple(simd, out, -slope, self.component.space.column(member));
            }
        }
    }

    /// The allowed column that gives the lowest RSS, if that is below `limit`; as an addition, or
    /// as a replacement for the member `leaving`.
    ///
    /// Leaving adds tⱼ z to the residuals of variable j, where z is the member's unit dual vector
    /// and tⱼ = slopeⱼ / |dual|. So the swap is evaluated without updating the fit.
    pub fn find_best_addition(
        &self,
        leaving: Option<usize>,
        mut limit: f64,
        is_allowed: impl Fn(usize) -> bool,
    ) -> Option<(usize, f64)> {
        let (min_squared_norm, mut best) = (self.min_squared_norm(), None);
        vectorized!(|simd| {
            let (slopes, weight) = match leaving.map(|member| self.find_member_index(member)) {
                Some(i) => (&self.slopes[i], dot(simd, &self.duals[i], &self.duals[i]).recip()),
                None => (&self.squared_norms[..], 0.0),
            };
            let response_slope = slopes[self.response_index()];
            let rss_without = self.rss() + weight * response_slope * response_slope;
            let moments =
                as_lanes(simd, &self.squared_norms).iter().zip(as_lanes(simd, &self.products));
            for (index, (&t, (&squared_norm, &product))) in
                as_lanes(simd, slopes).iter().zip(moments).enumerate()
            {
                let product = product.add_product(splat(simd, weight * response_slope), t);
                let squared_norm = squared_norm
                    .add_product(splat(simd, weight) * t, t)
                    .max(splat(simd, min_squared_norm));
                let mut hits =
                    (product * product).mask_ge(squared_norm * splat(simd, rss_without - limit));
                while hits != 0 {
                    let column = index * size_of_val(&t) / 8 + hits.trailing_zeros() as usize;
                    hits &= hits - 1;
                    let squared_norm = self.squared_norms[column] + weight * slopes[column].powi(2);
                    let product = self.products[column] + weight * response_slope * slopes[column];
                    let rss = rss_without - product * product / squared_norm.max(min_squared_norm);
                    if rss < limit && column < self.response_index() && is_allowed(column) {
                        (limit, best) = (rss, Some((column, rss)));
                    }
                }
            }
        });
        best
    }

    /// Adds the candidate column of greatest gain that can enter, and clears its flag.
    pub fn add_best_column(&mut self, is_candidate: &mut [bool]) -> Option<usize> {
        loop {
            let (column, _) = self
                .find_best_addition(None, f64::INFINITY, |j| is_candidate[j] && self.can_add(j))?;
            is_candidate[column] = false;
            if self.add_column(column) {
                return Some(column);
            }
        }
    }

    /// Computes the cross-products of a column, together with those of the columns most likely to
    /// follow it.
    fn prefetch_products(&self, column: usize) {
        let mut batch = [column; PRODUCT_BATCH_SIZE];
        for index in 1..PRODUCT_BATCH_SIZE {
            let is_uncached = |j: usize| !batch.contains(&j) && !self.component.has_products(j);
            batch[index] = self
                .find_best_addition(None, f64::INFINITY, is_uncached)
                .map_or(column, |best| best.0);
        }
        self.component.compute_products(batch);
    }

    fn find_member_index(&self, member: usize) -> usize {
        self.members.iter().position(|&column| column == member).expect("a member of the model")
    }

    /// Adds a column, unless that would make the model singular.
    pub fn add_column(&mut self, column: usize) -> bool {
        if self.storage == Storage::Products && !self.component.has_products(column) {
            self.prefetch_products(column);
        }
        self.can_add(column) && vectorized!(|simd| self.add_column_with(simd, column))
    }

    #[inline(always)]
    fn add_column_with<S: Simd>(&mut self, simd: S, column: usize) -> bool {
        let (count, response) = (self.members.len(), self.response_index());
        let (mut dual, mut slopes) =
            (vec![0.0; self.duals.width()], vec![0.0; self.slopes.width()]);
        self.copy_residuals(simd, column, &mut dual);
        let squared_norm = self.dot_training(simd, &dual, &dual);
        if squared_norm <= self.min_squared_norm() {
            return false;
        }
        scale(simd, &mut dual, squared_norm.recip());
        if self.storage == Storage::Products {
            add_multiple(
                simd,
                &mut slopes,
                squared_norm.recip(),
                self.component.get_products(column),
            );
            for (i, &member) in self.members.iter().enumerate() {
                let factor = -self.slopes[i][column] / squared_norm;
                add_multiple(simd, &mut slopes, factor, self.component.get_products(member));
            }
        }
        for (slope, stored_index) in
            slopes[..=response].iter_mut().rev().zip((0..self.residuals.count()).rev())
        {
            *slope = self.dot_training(simd, &dual, &self.residuals[stored_index]);
        }
        self.duals.split::<1>(count).1[0].copy_from_slice(&dual);
        self.slopes.split::<1>(count).1[0].copy_from_slice(&slopes);
        for i in 0..count {
            let factor = -self.slopes[i][column];
            add_multiple(simd, &mut self.duals[i], factor, &dual);
            add_multiple(simd, &mut self.slopes[i], factor, &slopes);
        }
        self.members.push(column);
        self.update_residuals(simd, &dual, &slopes, -squared_norm);
        true
    }

    pub fn remove_column(&mut self, member: usize) {
        let (index, last) = (self.find_member_index(member), self.members.len() - 1);
        self.members.swap_remove(index);
        self.duals.swap(index, last);
        self.slopes.swap(index, last);
        let (dual, slopes) = (self.duals[last].to_vec(), self.slopes[last].to_vec());
        vectorized!(|simd| {
            let weight = self.dot_training(simd, &dual, &dual).recip();
            for i in 0..last {
                let factor = -weight * self.dot_training(simd, &self.duals[i], &dual);
                add_multiple(simd, &mut self.duals[i], factor, &dual);
                add_multiple(simd, &mut self.slopes[i], factor, &slopes);
            }
            self.update_residuals(simd, &dual, &slopes, weight);
        });
    }

    /// Adds `weight * slope * dual` to each variable's residuals, and recomputes the moments of the
    /// stored ones.
    #[inline(always)]
    fn update_residuals<S: Simd>(&mut self, simd: S, dual: &[f64], slopes: &[f64], weight: f64) {
        let (response, last) = (self.response_index(), self.residuals.count() - 1);
        if self.storage == Storage::Products {
            add_squares(simd, &mut self.squared_norms, weight, slopes);
            add_multiple(simd, &mut self.products, weight * slopes[response], slopes);
        }
        for (stored_index, variable) in (0..=last).rev().zip((0..=response).rev()) {
            add_multiple(simd, &mut self.residuals[stored_index], weight * slopes[variable], dual);
            let residuals = &self.residuals[stored_index];
            self.squared_norms[variable] = self.dot_training(simd, residuals, residuals);
            self.products[variable] = self.dot_training(simd, residuals, &self.residuals[last]);
        }
        add_squares(simd, &mut self.leverages, -weight, dual);
    }
}
