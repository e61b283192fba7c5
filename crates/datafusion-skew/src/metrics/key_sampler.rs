//! A uniform sample of an operator's input keys, whether the operator is stock or adaptive.
//!
//! Only the report uses it. No other module keeps key values after a query ends, and only
//! [`KeySampler::build_sample`] converts them to text.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, RecordBatch, UInt32Array};
use datafusion::arrow::compute::{cast, take_record_batch};
use datafusion::arrow::datatypes::DataType;
use datafusion::arrow::util::display::{ArrayFormatter, FormatOptions};
use datafusion::common::hash_utils::create_hashes;
use datafusion::common::runtime::SpawnedTask;
use datafusion::common::{DataFusionError, Result};
use datafusion::physical_expr::PhysicalExprRef;
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_expr_common::physical_expr::fmt_sql;
use datafusion::physical_plan::execute_stream_partitioned;
use datafusion::physical_plan::repartition::REPARTITION_RANDOM_STATE;
use datafusion::prelude::DataFrame;
use datafusion_skew_core::{Policy, sample_stratified_indices};
use datafusion_skew_report::{KeyProfile, KeySample, KeyUse, SampledInput, SampledKey};
use futures::TryStreamExt;
use itertools::Itertools;
use parking_lot::Mutex;

use crate::SkewConfig;
use crate::hash_table::{FloatNormalization, KeyEncoder, KeyHashTable};
use crate::kernels::Chunk;

/// At most one row in this many is sampled, within the limits below.
const QUERY_SAMPLING_INTERVAL: u64 = 128;
const PROFILE_SAMPLING_INTERVAL: u64 = 32;
/// The sample may always hold this many rows, whatever the sampling interval.
const MIN_SAMPLE_CAPACITY: u64 = 1024;
/// A sample of half this size finds a key with a share of 0.08%, with 95% confidence.
const MAX_QUERY_SAMPLE_ROWS: u64 = 8192;
const MAX_PROFILE_SAMPLE_ROWS: u64 = 1 << 20;
/// The sample's byte limit is this many times its row limit, so long keys get a smaller sample.
const SAMPLE_BYTES_PER_ROW: u64 = 128;
/// Each batch adds a chunk of a few rows. This many are concatenated while they are still in cache.
const CHUNKS_PER_MERGE: usize = 64;
/// A key's text is truncated to this many characters.
const MAX_KEY_CHARS: usize = 200;

/// Samples the keys of each input of one operator.
#[derive(Debug)]
pub(crate) struct KeySampler {
    used_for: KeyUse,
    /// Whether the stock plan sends each key to one partition.
    pub(crate) routed: bool,
    pub(crate) nulls_match: bool,
    max_sample_rows: u64,
    sampling_interval: u64,
    /// The key expressions and the sample of each input.
    inputs: Vec<(Vec<PhysicalExprRef>, Mutex<Reservoir>)>,
}

/// A sample of one input: one row of every `2 ^ halving_count`.
#[derive(Debug, Default, Clone)]
struct Reservoir {
    input_row_count: u64,
    halving_count: u32,
    chunks: Vec<Chunk>,
    /// The number of leading `chunks` that are already the result of a merge.
    merged_chunk_count: usize,
    row_count: u64,
    byte_count: u64,
}

impl Reservoir {
    /// Returns how many of the next `row_count` input rows must be sampled at the current rate.
    fn count_rows_to_sample(&self, row_count: u64) -> u64 {
        ((self.input_row_count + row_count) >> self.halving_count)
            - (self.input_row_count >> self.halving_count)
    }

    /// Halves the sampling rate, and discards half of the sampled rows to match.
    fn halve_sampling_rate(&mut self, seed: u64) -> Result<()> {
        self.halving_count += 1;
        (self.merged_chunk_count, self.row_count, self.byte_count) = (0, 0, 0);
        let sample = Chunk::concat(&std::mem::take(&mut self.chunks))?;
        self.push(sample.take(sample_row_indices(sample.row_count, sample.row_count / 2, seed))?)
    }

    fn push(&mut self, keys: Chunk) -> Result<()> {
        if keys.row_count > 0 {
            self.row_count += keys.row_count as u64;
            self.byte_count += keys.estimate_size().byte_count;
            self.chunks.push(keys.compact());
        }
        if self.chunks.len() == self.merged_chunk_count + CHUNKS_PER_MERGE {
            let merged = Chunk::concat(&self.chunks[self.merged_chunk_count..])?.compact();
            self.chunks.splice(self.merged_chunk_count.., [merged]);
            self.merged_chunk_count += 1;
        }
        Ok(())
    }
}

/// Returns `sample_size` indices that are drawn uniformly from `0..row_count`.
fn sample_row_indices(row_count: usize, sample_size: usize, seed: u64) -> UInt32Array {
    UInt32Array::from_iter_values(
        sample_stratified_indices(row_count, sample_size, seed).map(|row| row as u32),
    )
}

impl KeySampler {
    /// Creates a sampler. `inputs` holds the key expressions of each input.
    pub(crate) fn new(used_for: KeyUse, inputs: Vec<Vec<PhysicalExprRef>>) -> Self {
        let inputs = inputs.into_iter().map(|keys| (keys, Mutex::default())).collect();
        Self {
            used_for,
            routed: true,
            nulls_match: false,
            max_sample_rows: MAX_QUERY_SAMPLE_ROWS,
            sampling_interval: QUERY_SAMPLING_INTERVAL,
            inputs,
        }
    }

    pub(crate) fn key_expressions(&self) -> impl Iterator<Item = &PhysicalExprRef> {
        self.inputs.iter().flat_map(|(keys, _)| keys)
    }

    /// Formats the key expressions as SQL. A join key lists both sides, unless their text is equal.
    pub(crate) fn format_columns(&self) -> Vec<String> {
        let format_key_column = |index: usize| {
            let names =
                self.inputs.iter().map(|(keys, _)| fmt_sql(keys[index].as_ref()).to_string());
            names.dedup().collect_vec()
        };
        (0..self.inputs[0].0.len()).flat_map(format_key_column).collect()
    }

    /// Adds a sample of the keys in `batch` to the reservoir of input `input_index`.
    pub(crate) fn sample_batch(&self, input_index: usize, batch: &RecordBatch) -> Result<()> {
        let ((keys, reservoir), row_count) = (&self.inputs[input_index], batch.num_rows() as u64);
        let reservoir = &mut *reservoir.lock();
        // The sides of a self-join must not draw the same rows.
        let seed = 2 * reservoir.input_row_count + input_index as u64;
        let capacity = ((reservoir.input_row_count + row_count) / self.sampling_interval)
            .clamp(MIN_SAMPLE_CAPACITY, self.max_sample_rows);
        while reservoir.row_count + reservoir.count_rows_to_sample(row_count) > capacity
            || reservoir.byte_count > self.max_sample_rows * SAMPLE_BYTES_PER_ROW
        {
            reservoir.halve_sampling_rate(seed + (u64::from(reservoir.halving_count) << 48))?;
        }
        let indices = sample_row_indices(
            batch.num_rows(),
            reservoir.count_rows_to_sample(row_count) as usize,
            seed,
        );
        reservoir.input_row_count += row_count;
        if indices.is_empty() {
            return Ok(());
        }
        let mut sampled = match keys.iter().all(|key| key.is::<Column>()) {
            true => Chunk::from_expressions(keys, batch)?.take(indices)?,
            false => Chunk::from_expressions(keys, &take_record_batch(batch, &indices)?)?,
        };
        for column in &mut sampled.columns {
            if let DataType::Dictionary(_, values) = column.data_type() {
                *column = cast(column, values)?;
            }
        }
        reservoir.push(sampled)
    }

    /// Builds a profile from the current sample. It has key values only if `reveal_keys` is set.
    pub(crate) fn build_profile(&self, policy: &Policy, reveal_keys: bool) -> KeyProfile {
        let (sample, get_key_text) = self.build_sample(reveal_keys);
        sample.profile(policy, get_key_text)
    }

    /// Returns the current sample, and a function that formats the key at an index in it. That
    /// function returns `None` unless `reveal_keys` is set.
    pub(crate) fn build_sample(
        &self,
        reveal_keys: bool,
    ) -> (KeySample, impl Fn(usize) -> Option<String>) {
        let (mut inputs, mut chunks) = ([SampledInput::default(); 2], Vec::new());
        for (input, (_, reservoir)) in inputs.iter_mut().zip(&self.inputs) {
            let reservoir = reservoir.lock();
            *input = SampledInput { rows: reservoir.input_row_count, sampled: reservoir.row_count };
            chunks.extend_from_slice(&reservoir.chunks);
        }
        // A key of a type that cannot be hashed has no profile, and that must not fail the query.
        let (distinct, keys) =
            count_distinct_keys(&chunks, inputs[0].sampled as usize).unwrap_or_default();
        let Self { used_for, routed, nulls_match, .. } = *self;
        let sample = KeySample {
            used_for,
            columns: self.format_columns(),
            routed,
            nulls_match,
            inputs,
            keys,
        };
        (sample, move |key| reveal_keys.then(|| format_key(&distinct.columns, key)))
    }
}

/// Returns one row for each distinct key in `chunks`, and each key's hit counts. The first
/// `left_row_count` rows are from the first input, and the rest from the second.
fn count_distinct_keys(
    chunks: &[Chunk],
    left_row_count: usize,
) -> Result<(Chunk, Vec<SampledKey>)> {
    let sample = Chunk::concat(chunks)?;
    let encoder =
        KeyEncoder::new(sample.columns.iter().map(|c| c.data_type()), FloatNormalization::Enabled)?;
    let encoded = encoder.encode(&sample.columns, sample.row_count)?;
    let (key_ids, first_rows) = KeyHashTable::with_capacity(sample.row_count).intern(&encoded);
    let (distinct, mut hashes) = (sample.take(first_rows.clone())?, vec![0; first_rows.len()]);
    create_hashes(&distinct.columns, REPARTITION_RANDOM_STATE.random_state(), &mut hashes)?;
    let make_key =
        |(row, hash)| SampledKey { hash, is_null: encoded.has_null(row as usize), hits: [0; 2] };
    let mut keys = first_rows.into_iter().zip(hashes).map(make_key).collect_vec();
    for (row, key_id) in key_ids.into_iter().enumerate() {
        keys[key_id as usize].hits[usize::from(row >= left_row_count)] += 1;
    }
    Ok((distinct, keys))
}

/// Formats the key at `row`, as `(a, b)` if composite, truncated to [`MAX_KEY_CHARS`].
fn format_key(columns: &[ArrayRef], row: usize) -> String {
    let options = FormatOptions::new().with_null("NULL");
    let format_value = |column: &ArrayRef| match ArrayFormatter::try_new(column, &options) {
        Ok(formatter) => formatter.value(row).to_string(),
        Err(_) => format!("<{}>", column.data_type()),
    };
    let text = match columns {
        [column] => format_value(column),
        _ => format!("({})", columns.iter().map(format_value).join(", ")),
    };
    match text.char_indices().nth(MAX_KEY_CHARS) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text,
    }
}

/// Returns the top keys, the NULL share and the distribution shape of `frame`, with all its columns
/// treated as one key.
///
/// It reads every row and samples 2 to 3% of them, up to a million, so that the error bounds hold
/// for any row order. Key values are included if [`SkewConfig::reveal_keys`] is set.
pub async fn profile_keys(frame: DataFrame) -> Result<KeyProfile> {
    let (context, plan) = (Arc::new(frame.task_ctx()), frame.create_physical_plan().await?);
    let config = SkewConfig::of(context.session_config().options());
    let policy = config.policy(context.session_config().target_partitions());
    let schema = plan.schema();
    let columns = schema.fields().iter().enumerate();
    let columns = columns.map(|(index, field)| Arc::new(Column::new(field.name(), index)) as _);
    let sampler = KeySampler::new(KeyUse::Repartition, vec![columns.collect()]);
    let sampler = Arc::new(KeySampler {
        max_sample_rows: MAX_PROFILE_SAMPLE_ROWS,
        sampling_interval: PROFILE_SAMPLING_INTERVAL,
        ..sampler
    });
    let tasks = execute_stream_partitioned(plan, context)?.into_iter().map(|batches| {
        let sampler = Arc::clone(&sampler);
        SpawnedTask::spawn(
            batches.try_for_each(move |batch| std::future::ready(sampler.sample_batch(0, &batch))),
        )
    });
    for task in tasks.collect_vec() {
        task.join_unwind()
            .await
            .map_err(|error| DataFusionError::ExecutionJoin(error.into()))??;
    }
    Ok(sampler.build_profile(&policy, config.reveal_keys))
}
