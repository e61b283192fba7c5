//! Variances whose result does not depend on how their states were merged.
//!
//! DataFusion computes a window's or a `DISTINCT` variance in one pass, which gives 0 for any single
//! value. Its grouped accumulator gives NaN for a single NaN or infinity, and for any value over
//! 10¹⁵⁴ once that is merged into an empty state.

use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, BooleanArray, Float64Array, UInt64Array};
use datafusion::arrow::datatypes::{Float64Type, UInt64Type};
use datafusion::common::Result;
use datafusion::logical_expr::{EmitTo, GroupsAccumulator};
use itertools::Itertools;

/// The state of a variance, with the columns that DataFusion gives it.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Moments {
    count: u64,
    mean: f64,
    /// The sum of squared deviations from `mean`.
    squared_deviations: f64,
}

impl Moments {
    /// Chan's parallel form of Welford's update. An empty side leaves the other unchanged.
    #[inline]
    pub(crate) fn merge(self, other: Self) -> Self {
        if self.count == 0 || other.count == 0 {
            return if self.count == 0 { other } else { self };
        }
        let count = self.count + other.count;
        let weighted_delta = (other.mean - self.mean) * other.count as f64;
        let mean = self.mean + weighted_delta / count as f64;
        let within_sides = self.squared_deviations + other.squared_deviations;
        Self {
            count,
            mean,
            squared_deviations: within_sides + weighted_delta * (other.mean - mean),
        }
    }

    /// Returns a function from a row index to that row of the state `columns`.
    pub(crate) fn read_columns(columns: &[ArrayRef]) -> impl Fn(usize) -> Self {
        let counts = columns[0].as_primitive::<UInt64Type>().values();
        let [means, squares] =
            [1, 2].map(|index| columns[index].as_primitive::<Float64Type>().values());
        move |row| Self { count: counts[row], mean: means[row], squared_deviations: squares[row] }
    }

    /// Returns the state columns of `states`.
    pub(crate) fn build_columns(states: &[Self]) -> Vec<ArrayRef> {
        let build_floats = |field: fn(&Self) -> f64| {
            Arc::new(Float64Array::from_iter_values(states.iter().map(field))) as ArrayRef
        };
        vec![
            Arc::new(UInt64Array::from_iter_values(states.iter().map(|state| state.count))),
            build_floats(|state| state.mean),
            build_floats(|state| state.squared_deviations),
        ]
    }
}

/// Accumulates [`Moments`] by group.
pub(super) struct MomentsAccumulator {
    states: Vec<Moments>,
    /// The function's own accumulator. It only turns the final states into results.
    stock: Box<dyn GroupsAccumulator>,
}

impl MomentsAccumulator {
    pub(super) fn new(stock: Box<dyn GroupsAccumulator>) -> Self {
        Self { states: Vec::new(), stock }
    }
}

impl GroupsAccumulator for MomentsAccumulator {
    fn update_batch(
        &mut self,
        values: &[ArrayRef],
        groups: &[usize],
        filter: Option<&BooleanArray>,
        group_count: usize,
    ) -> Result<()> {
        self.states.resize(group_count, Moments::default());
        let values = values[0].as_primitive::<Float64Type>();
        for (row, (&group, &mean)) in groups.iter().zip(values.values()).enumerate() {
            if values.is_valid(row)
                && filter.is_none_or(|keep| keep.is_valid(row) && keep.value(row))
            {
                let state = Moments { count: 1, mean, squared_deviations: 0.0 };
                self.states[group] = self.states[group].merge(state);
            }
        }
        Ok(())
    }

    fn merge_batch(
        &mut self,
        columns: &[ArrayRef],
        groups: &[usize],
        group_count: usize,
    ) -> Result<()> {
        self.states.resize(group_count, Moments::default());
        let get_state = Moments::read_columns(columns);
        for (row, &group) in groups.iter().enumerate() {
            self.states[group] = self.states[group].merge(get_state(row));
        }
        Ok(())
    }

    fn state(&mut self, emit_to: EmitTo) -> Result<Vec<ArrayRef>> {
        Ok(Moments::build_columns(&emit_to.take_needed(&mut self.states)))
    }

    fn evaluate(&mut self, emit_to: EmitTo) -> Result<ArrayRef> {
        let mut states = emit_to.take_needed(&mut self.states);
        // The result does not depend on the mean, and merging a large one would make it NaN.
        states.iter_mut().for_each(|state| state.mean = 0.0);
        let groups = (0..states.len()).collect_vec();
        self.stock.merge_batch(&Moments::build_columns(&states), &groups, groups.len())?;
        self.stock.evaluate(EmitTo::All)
    }

    fn convert_to_state(
        &self,
        values: &[ArrayRef],
        filter: Option<&BooleanArray>,
    ) -> Result<Vec<ArrayRef>> {
        self.stock.convert_to_state(values, filter)
    }

    fn size(&self) -> usize {
        self.states.capacity() * size_of::<Moments>()
    }
}
