//! The dynamic filter that a join's build side pushes to the scan of its probe side.
//!
//! The stock join's filter has one case for each hash partition, and this join has no such
//! partitions. It updates the same dynamic filter with conditions on the whole build side.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::{Arc, Weak};

use datafusion::arrow::array::{Array, ArrayRef, BooleanArray, RecordBatch, UInt32Array};
use datafusion::arrow::compute::{cast, concat};
use datafusion::arrow::datatypes::{DataType, Schema, SchemaRef};
use datafusion::common::{Result, ScalarValue};
use datafusion::functions_aggregate::min_max::{MaxAccumulator, MinAccumulator};
use datafusion::logical_expr::{Accumulator, ColumnarValue, Operator};
use datafusion::physical_expr::expressions::{
    DynamicFilterPhysicalExpr, binary, in_list, is_null, lit,
};
use datafusion::physical_expr::{PhysicalExpr, PhysicalExprRef, conjunction};
use itertools::izip;

use super::BuildTable;
use crate::hash_table::mask_found;
use crate::kernels::{Chunk, has_narrow_index};

/// Up to this many keys are published as an `IN` list, which a scan can check against Bloom filters
/// and row group statistics. It is the stock join's default.
const MAX_IN_LIST_KEYS: usize = 150;

/// The stock join's dynamic filter, with what is needed to update it from a [`BuildTable`].
#[derive(Debug)]
pub(super) struct JoinDynamicFilter {
    filter: PhysicalExprRef,
    probe_keys: Vec<PhysicalExprRef>,
    probe_schema: SchemaRef,
}

impl JoinDynamicFilter {
    pub(super) fn new(
        filter: PhysicalExprRef,
        probe_keys: Vec<PhysicalExprRef>,
        probe_schema: SchemaRef,
    ) -> Self {
        Self { filter, probe_keys, probe_schema }
    }

    /// Returns the filter as a [`DynamicFilterPhysicalExpr`], if it is one.
    fn as_dynamic_expr(&self) -> Option<&DynamicFilterPhysicalExpr> {
        self.filter.downcast_ref()
    }

    /// Restricts the filter to the keys of `table`. `key_summary` is the output of
    /// [`summarize_keys`] for all of its rows.
    pub(super) fn publish_build_keys(
        &self,
        table: &Arc<BuildTable>,
        key_summary: &[Chunk],
    ) -> Result<()> {
        let (schema, mut conditions) = (&self.probe_schema, Vec::new());
        let key_types = &table.join.key_types;
        // An `IN` list becomes one array of the key's type, which narrow indices may not fit.
        let is_listed = table.key_count() <= MAX_IN_LIST_KEYS
            && (table.key_count() <= i8::MAX as usize || !key_types.iter().any(has_narrow_index));
        let mut listed_column_count = 0;
        for (key, key_type, values) in
            izip!(&self.probe_keys, key_types, Chunk::concat(key_summary)?.columns)
        {
            let Some([min, max]) = compute_min_max(&values)? else { continue };
            // The values may have been widened.
            let to_literal = |value: ScalarValue| value.cast_to(key_type).map(lit);
            conditions.push(binary(Arc::clone(key), Operator::GtEq, to_literal(min)?, schema)?);
            conditions.push(binary(Arc::clone(key), Operator::LtEq, to_literal(max)?, schema)?);
            if is_listed {
                listed_column_count += 1;
                let valid_rows = (0..values.len()).filter(|&row| values.is_valid(row));
                let list =
                    valid_rows.map(|row| to_literal(ScalarValue::try_from_array(&values, row)?));
                conditions.push(in_list(
                    Arc::clone(key),
                    list.collect::<Result<_>>()?,
                    &false,
                    schema,
                )?);
            }
        }
        if table.key_count() == 0 {
            conditions.push(lit(false));
        } else if listed_column_count == 0 || self.probe_keys.len() > 1 {
            conditions.push(Arc::new(InBuildTableExpr {
                keys: self.probe_keys.clone(),
                table: Arc::downgrade(table),
            }));
        }

        let mut filter = conjunction(conditions);
        if table.join.null_equals_null || table.join.null_aware {
            for key in &self.probe_keys {
                filter = binary(is_null(Arc::clone(key))?, Operator::Or, filter, schema)?;
            }
        }
        self.as_dynamic_expr().map_or(Ok(()), |dynamic| dynamic.update(filter))
    }

    /// Signals that the filter will not be updated again.
    pub(super) fn mark_complete(&self) {
        self.as_dynamic_expr().into_iter().for_each(DynamicFilterPhysicalExpr::mark_complete);
    }
}

/// Returns the rows of `keys` at `distinct_rows` if there are at most [`MAX_IN_LIST_KEYS`].
/// Otherwise returns two rows, with the minimum and the maximum of each column that has usable
/// bounds.
pub(super) fn summarize_keys(keys: Chunk, distinct_rows: UInt32Array) -> Result<Chunk> {
    if distinct_rows.len() <= MAX_IN_LIST_KEYS {
        return keys.take(distinct_rows);
    }
    let compute_bounds = |column: &ArrayRef| match compute_min_max(column)? {
        Some([min, max]) => Ok(concat(&[&min.to_array()?, &max.to_array()?])?),
        None => Ok(column.slice(0, 2)),
    };
    Ok(Chunk::new(keys.columns.iter().map(compute_bounds).collect::<Result<_>>()?, 2))
}

/// Returns the minimum and the maximum of `column`. Returns `None` if all values are NULL, or if
/// file statistics may order its type differently from the join.
fn compute_min_max(column: &ArrayRef) -> Result<Option<[ScalarValue; 2]>> {
    let value_type = match column.data_type() {
        DataType::Dictionary(_, values) => values,
        other => other,
    };
    let is_temporal = value_type.is_temporal() && !matches!(value_type, DataType::Interval(_));
    if !(is_temporal
        || value_type.is_integer()
        || value_type.is_decimal()
        || value_type.is_string())
    {
        return Ok(None);
    }
    let values = [cast(column, value_type)?];
    let evaluate = |mut accumulator: Box<dyn Accumulator>| {
        accumulator.update_batch(&values)?;
        accumulator.evaluate()?.cast_to(column.data_type())
    };
    let min = evaluate(Box::new(MinAccumulator::try_new(value_type)?))?;
    let max = evaluate(Box::new(MaxAccumulator::try_new(value_type)?))?;
    Ok((!min.is_null()).then_some([min, max]))
}

/// A predicate that tests whether a row's key is in the build table. The reference is weak because
/// the plan outlives the execution, and must not keep the table in memory.
#[derive(Debug)]
struct InBuildTableExpr {
    keys: Vec<PhysicalExprRef>,
    table: Weak<BuildTable>,
}

impl PhysicalExpr for InBuildTableExpr {
    fn data_type(&self, _: &Schema) -> Result<DataType> {
        Ok(DataType::Boolean)
    }

    fn nullable(&self, _: &Schema) -> Result<bool> {
        Ok(false)
    }

    fn evaluate(&self, batch: &RecordBatch) -> Result<ColumnarValue> {
        let Some(table) = self.table.upgrade() else { return Ok(ScalarValue::from(true).into()) };
        let keys = Chunk::from_expressions(&self.keys, batch)?;
        let key_ids =
            table.find_key_ids(&table.join.encoder.encode(&keys.columns, keys.row_count)?);
        Ok(ColumnarValue::Array(Arc::new(BooleanArray::new(mask_found(&key_ids), None))))
    }

    fn children(&self) -> Vec<&PhysicalExprRef> {
        self.keys.iter().collect()
    }

    fn with_new_children(self: Arc<Self>, keys: Vec<PhysicalExprRef>) -> Result<PhysicalExprRef> {
        Ok(Arc::new(Self { keys, table: Weak::clone(&self.table) }))
    }

    fn fmt_sql(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self}")
    }

    /// The table cannot be encoded. The filter only saves work, so it may pass every row.
    #[cfg(feature = "proto")]
    fn try_to_proto(
        &self,
        encoder: &datafusion_physical_plan::proto::PhysicalExprEncodeCtx<'_>,
    ) -> Result<Option<datafusion_proto_models::protobuf::PhysicalExprNode>> {
        encoder.encode_child(&lit(true)).map(Some)
    }
}

impl fmt::Display for InBuildTableExpr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("in_join_table")
    }
}

impl PartialEq for InBuildTableExpr {
    fn eq(&self, other: &Self) -> bool {
        self.keys == other.keys && self.table.ptr_eq(&other.table)
    }
}

impl Eq for InBuildTableExpr {}

impl Hash for InBuildTableExpr {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.keys.hash(state);
    }
}
