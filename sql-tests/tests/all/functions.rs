//! User-defined aggregate functions.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, AsArray};
use datafusion::arrow::datatypes::{DataType, Int64Type};
use datafusion::common::{Result, ScalarValue, not_impl_err};
use datafusion::logical_expr::function::AccumulatorArgs;
use datafusion::logical_expr::{Accumulator, Volatility, create_udaf};
use datafusion::prelude::SessionContext;

use crate::session::{assert_same_as_stock, create_session};

crate::trials!(
    mergeable_udaf_is_salted_using_its_state,
    unmergeable_udaf_stays_stock,
    order_sensitive_aggregate_stays_stock,
    udaf_is_not_confused_with_the_built_in_of_its_name,
);

/// The sum of squares, which ignores `DISTINCT` and so differs from every built-in.
#[derive(Debug)]
struct SumOfSquares {
    sum: i64,
    supports_merge: bool,
}

impl Accumulator for SumOfSquares {
    fn update_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        self.sum +=
            values[0].as_primitive::<Int64Type>().iter().flatten().map(|x| x * x).sum::<i64>();
        Ok(())
    }

    fn merge_batch(&mut self, states: &[ArrayRef]) -> Result<()> {
        self.sum += states[0].as_primitive::<Int64Type>().iter().flatten().sum::<i64>();
        Ok(())
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        if self.supports_merge {
            Ok(vec![self.sum.into()])
        } else {
            not_impl_err!("SumOfSquares has no intermediate state")
        }
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        Ok(self.sum.into())
    }

    fn size(&self) -> usize {
        size_of::<Self>()
    }
}

async fn create_session_with_udaf(
    name: &str,
    supports_merge: bool,
    settings: &[&str],
) -> Result<SessionContext> {
    let session = create_session(
        &[&["skew.mode = 'force'", "datafusion.execution.batch_size = 100"], settings].concat(),
    )
    .await?;
    let create = Arc::new(move |_: AccumulatorArgs| {
        Ok(Box::new(SumOfSquares { sum: 0, supports_merge }) as _)
    });
    let int64_types = || vec![DataType::Int64];
    // Otherwise an alias of the built-in registers it again when the session is cloned.
    session.deregister_udaf(name);
    session.register_udaf(create_udaf(
        name,
        int64_types(),
        DataType::Int64.into(),
        Volatility::Immutable,
        create,
        int64_types().into(),
    ));
    Ok(session)
}

async fn mergeable_udaf_is_salted_using_its_state() -> Result<()> {
    let session = create_session_with_udaf("squares", true, &[]).await?;
    let sql = "SELECT tenant, squares(amount), count(DISTINCT item_id) FROM events GROUP BY tenant";
    assert_eq!(assert_same_as_stock(&session, sql).await?.strategies, ["salted"]);
    Ok(())
}

async fn unmergeable_udaf_stays_stock() -> Result<()> {
    let session =
        create_session_with_udaf("squares", false, &["datafusion.execution.target_partitions = 1"])
            .await?;
    let observed = assert_same_as_stock(
        &session,
        "SELECT tenant, squares(amount) FROM events GROUP BY tenant",
    )
    .await?;
    assert_eq!(observed.strategies, ["stock"]);
    Ok(())
}

async fn order_sensitive_aggregate_stays_stock() -> Result<()> {
    let session = create_session(&["skew.mode = 'force'"]).await?;
    let sql = "SELECT tenant, nth_value(amount, 2 ORDER BY ts), count(DISTINCT item_id) FROM events GROUP BY tenant";
    assert_eq!(assert_same_as_stock(&session, sql).await?.strategies, ["stock"]);
    Ok(())
}

async fn udaf_is_not_confused_with_the_built_in_of_its_name() -> Result<()> {
    for name in ["sum", "median", "avg"] {
        let session = create_session_with_udaf(name, true, &[]).await?;
        let sql = format!(
            "SELECT tenant, {name}(amount), {name}(DISTINCT amount), count(*) FROM events GROUP BY 1"
        );
        assert_eq!(assert_same_as_stock(&session, &sql).await?.strategies, ["salted"]);
        let sql = format!("SELECT {name}(c.amount) FROM orders o JOIN clicks c USING (user_id)");
        let strategies = assert_same_as_stock(&session, &sql).await?.strategies;
        assert!(
            strategies.contains(&"split_broadcast".into())
                && !strategies.contains(&"pre_aggregated".into()),
            "{strategies:?}"
        );
    }
    Ok(())
}
