//! Evaluation of an aggregate's group keys, and their expansion to grouping sets.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, RecordBatch};
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::{DataType, Field, Schema};
use datafusion::common::Result;
use datafusion::common::float_semantics::normalize_floats;
use datafusion::physical_expr::PhysicalExprRef;
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_plan::aggregates::{PhysicalGroupBy, evaluate_group_by};

use crate::hash_table::{FloatNormalization, KeyEncoder};
use crate::kernels::Chunk;

/// A `GROUP BY` clause. Its keys are evaluated once per batch, and then expanded to each grouping
/// set. A plain `GROUP BY` has one set.
#[derive(Debug)]
pub(super) struct GroupingSets {
    key_expressions: Vec<PhysicalExprRef>,
    /// Encodes the keys, without the grouping set id.
    pub(super) key_encoder: KeyEncoder,
    /// The clause, rebound to the evaluated key columns of `key_schema`.
    group_by: PhysicalGroupBy,
    key_schema: Schema,
}

impl GroupingSets {
    /// `types` starts with the types of the keys of `stock`. Any further types are ignored.
    pub(super) fn new(stock: &PhysicalGroupBy, types: &[DataType]) -> Result<Self> {
        let (keys, nulls) = (stock.input_exprs(), stock.null_expr().to_vec());
        let names = stock.expr().iter().map(|(_, name)| name);
        let columns = names.clone().enumerate();
        let columns =
            columns.map(|(index, name)| (Arc::new(Column::new(name, index)) as _, name.clone()));
        let fields =
            names.zip(types).map(|(name, data_type)| Field::new(name, data_type.clone(), true));
        let (sets, has_grouping_id) = (stock.groups().to_vec(), stock.has_grouping_set());
        Ok(Self {
            key_encoder: KeyEncoder::new(&types[..keys.len()], FloatNormalization::Disabled)?,
            group_by: PhysicalGroupBy::new(columns.collect(), nulls, sets, has_grouping_id),
            key_schema: Schema::new(fields.collect::<Vec<_>>()),
            key_expressions: keys,
        })
    }

    /// Whether each row belongs to more than one group.
    pub(super) fn has_multiple_sets(&self) -> bool {
        self.group_by.groups().len() > 1 && !self.key_expressions.is_empty()
    }

    /// Returns the index of a grouping set that includes every key.
    pub(super) fn find_finest_set(&self) -> Option<usize> {
        self.group_by.groups().iter().position(|nulls| !nulls.contains(&true))
    }

    /// Evaluates the keys of `batch`, with dictionaries decoded and `-0.0` normalized to `0.0`.
    pub(super) fn evaluate_keys(&self, batch: &RecordBatch) -> Result<Chunk> {
        let Chunk { columns, row_count } = Chunk::from_expressions(&self.key_expressions, batch)?;
        let normalize = |key| decode_dictionary(&normalize_floats(key));
        Ok(Chunk::new(columns.iter().map(normalize).collect::<Result<_>>()?, row_count))
    }

    /// Returns a copy of `rows`, which start with their keys, for each grouping set. Keys outside
    /// the set are NULL, and the set's id follows the keys. Empty `rows` may give no copy.
    pub(super) fn expand_rows(&self, rows: &Chunk) -> Result<Vec<Chunk>> {
        if !self.group_by.has_grouping_set() {
            return Ok(vec![rows.clone()]);
        } else if rows.row_count == 0 {
            // DataFusion cannot create an empty run-end encoded array of NULLs.
            return Ok(Vec::new());
        }
        let keys =
            rows.take_columns(self.key_expressions.len()).into_partial_batch(&self.key_schema)?;
        let append_values = |keys: Vec<ArrayRef>| {
            let keys = Chunk::new(
                keys.iter().map(decode_dictionary).collect::<Result<_>>()?,
                rows.row_count,
            );
            Ok(keys.append_columns(rows.skip_columns(self.key_expressions.len()).columns))
        };
        evaluate_group_by(&self.group_by, &keys)?.into_iter().map(append_values).collect()
    }
}

/// Casts a dictionary array to its value type, and returns any other array unchanged.
fn decode_dictionary(key: &ArrayRef) -> Result<ArrayRef> {
    match key.data_type() {
        DataType::Dictionary(_, values) => Ok(cast(key, values)?),
        _ => Ok(Arc::clone(key)),
    }
}
