//! Properties of DataFusion's built-in aggregate functions.

use datafusion::functions_aggregate::{
    all_default_aggregate_functions, any_value::AnyValue, approx_median::ApproxMedian,
    approx_percentile_cont::ApproxPercentileCont,
    approx_percentile_cont_with_weight::ApproxPercentileContWithWeight, array_agg::ArrayAgg,
    average::Avg, correlation::Correlation, count::Count, covariance::CovariancePopulation,
    covariance::CovarianceSample, first_last::FirstValue, first_last::LastValue, min_max::Max,
    min_max::Min, nth_value::NthValueAgg, percentile_cont::PercentileCont, regr::Regr,
    stddev::Stddev, stddev::StddevPop, string_agg::StringAgg, sum::Sum,
    variance::VariancePopulation, variance::VarianceSample,
};
use datafusion::logical_expr::AggregateUDFImpl;
use datafusion::physical_expr::aggregate::AggregateFunctionExpr;

/// Returns whether `function` is the built-in `T`, and not a user's function of the same name.
pub(crate) fn is_built_in<T: AggregateUDFImpl>(function: &AggregateFunctionExpr) -> bool {
    function.fun().inner().is::<T>()
}

/// Returns whether `function` is built in. Every built-in function can merge partial states.
pub(crate) fn is_any_built_in(function: &AggregateFunctionExpr) -> bool {
    all_default_aggregate_functions().iter().any(|built_in| **built_in == *function.fun())
}

/// A built-in aggregate function whose partial state has a known layout, so that operators can
/// compute with it directly.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum AlgebraicAggregate {
    /// The state is a count, which is never NULL.
    Count,
    /// The state is a sum, which is NULL for an empty input.
    Sum,
    /// The state is a count and a sum, which are both NULL for an empty input.
    Avg,
    Min,
    Max,
}

impl AlgebraicAggregate {
    /// Returns `None` for any other function, for a call with `DISTINCT` or `ORDER BY`, and for one
    /// that has no `GroupsAccumulator`.
    pub(crate) fn from_function(function: &AggregateFunctionExpr) -> Option<Self> {
        let candidates = [
            (is_built_in::<Count>(function), Self::Count),
            (is_built_in::<Sum>(function), Self::Sum),
            (is_built_in::<Avg>(function), Self::Avg),
            (is_built_in::<Min>(function), Self::Min),
            (is_built_in::<Max>(function), Self::Max),
        ];
        let is_supported = !function.is_distinct()
            && function.order_bys().is_empty()
            && function.groups_accumulator_supported();
        candidates
            .into_iter()
            .find_map(|(is_match, kind)| (is_match && is_supported).then_some(kind))
    }
}

/// Returns whether the state of `function` is a count, a mean and a sum of squared deviations.
pub(crate) fn is_variance(function: &AggregateFunctionExpr) -> bool {
    let predicates = [
        is_built_in::<VarianceSample>,
        is_built_in::<VariancePopulation>,
        is_built_in::<Stddev>,
        is_built_in::<StddevPop>,
    ];
    !function.is_distinct() && predicates.iter().any(|predicate| predicate(function))
}

/// Whether `function` is a covariance, a correlation or a regression. Merging their states gives NaN
/// for large values on which a single pass does not.
pub(crate) fn has_co_moments(function: &AggregateFunctionExpr) -> bool {
    let predicates = [
        is_built_in::<CovarianceSample>,
        is_built_in::<CovariancePopulation>,
        is_built_in::<Correlation>,
        is_built_in::<Regr>,
    ];
    predicates.iter().any(|predicate| predicate(function))
}

/// Returns whether the result of `function` can change with the order in which rows or states arrive.
pub(crate) fn depends_on_order(function: &AggregateFunctionExpr) -> bool {
    let predicates = [
        is_built_in::<ArrayAgg>,
        is_built_in::<StringAgg>,
        is_built_in::<FirstValue>,
        is_built_in::<LastValue>,
        is_built_in::<NthValueAgg>,
        is_built_in::<AnyValue>,
        is_built_in::<ApproxMedian>,
        is_built_in::<ApproxPercentileCont>,
        is_built_in::<ApproxPercentileContWithWeight>,
    ];
    let has_order_by = !function.order_bys().is_empty() && !is_built_in::<PercentileCont>(function);
    has_order_by || predicates.iter().any(|predicate| predicate(function))
}
