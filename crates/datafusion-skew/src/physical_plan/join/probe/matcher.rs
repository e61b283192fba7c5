//! The semantics of each join type: what is emitted for a probe batch, for its candidate pairs, and
//! for the build rows after the probe phase.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use datafusion::arrow::array::UInt32Array;
use datafusion::arrow::buffer::{BooleanBuffer, NullBuffer};
use datafusion::common::Result;

use super::candidates::{CandidatePairs, JoinIndices, MatchRange, ProbeBatch};
use super::lookup::KeyLookup;
use super::output::{ChunkCoalescer, RowSelection};
use super::visited::VisitedBitmap;
use crate::execution::OperatorContext;
use crate::hash_table::{NOT_FOUND, mask_found};
use crate::kernels::{Chunk, collect_bitmask, get_set_indices};
use crate::physical_plan::join::range_search::MIN_SEARCH_ROWS;
use crate::physical_plan::join::spec::JoinOutputKind;
use crate::physical_plan::join::{BUILD, BuildTable, PROBE};

/// Matches probe rows with the build table, and tracks which build rows have a match. All
/// partitions share it, and none of its methods is asynchronous.
#[derive(Debug)]
pub(super) struct JoinMatcher {
    context: OperatorContext,
    table: Arc<BuildTable>,
    pub(super) lookup: KeyLookup,
    /// The build rows that have a match, if the join type needs them and there is a residual.
    visited_rows: Option<VisitedBitmap>,
    /// Whether each key has a match, if the join type needs that and there is no residual.
    visited_keys: Option<Vec<AtomicBool>>,
    /// For `NOT IN`, whether the probe side has any row.
    has_probe_row: AtomicBool,
    /// For `NOT IN`, whether the probe side has a NULL key.
    has_null_probe_key: AtomicBool,
}

/// The state of a probe batch after one step of work on it.
pub(super) enum ProbeStepResult {
    /// All output for the batch has been emitted.
    BatchFinished,
    /// Some of its pairs are queued or being processed, and whichever partition processes the last
    /// finishes the batch.
    InProgressElsewhere,
    /// These pairs have yet to be processed.
    Candidates(CandidatePairs),
}

impl JoinMatcher {
    pub(super) fn new(context: &OperatorContext, table: Arc<BuildTable>) -> Self {
        let (tracks_build_rows, has_residual) =
            (table.join.get_build_row_selection().is_some(), table.join.residual.is_some());
        Self {
            context: context.clone(),
            lookup: KeyLookup::new(context.clone(), Arc::clone(&table)),
            visited_rows: (tracks_build_rows && has_residual)
                .then(|| VisitedBitmap::new(table.payload.row_count)),
            visited_keys: (tracks_build_rows && !has_residual)
                .then(|| (0..table.key_count()).map(|_| AtomicBool::new(false)).collect()),
            table,
            has_probe_row: AtomicBool::new(false),
            has_null_probe_key: AtomicBool::new(false),
        }
    }

    /// Looks up the keys of `batch`, which was read from `partition`. Emits the rows that the keys
    /// alone determine, and returns the candidate pairs that remain.
    pub(super) fn probe_batch(
        &self,
        partition: usize,
        batch: &Chunk,
        output: &mut ChunkCoalescer,
    ) -> Result<ProbeStepResult> {
        let (table, spec) = (&self.table, &self.table.join);
        if batch.row_count == 0 {
            return Ok(ProbeStepResult::BatchFinished);
        }
        let keys = spec.encoder.encode(&batch.columns, batch.row_count)?;
        if spec.null_aware {
            self.has_probe_row.store(true, Relaxed);
            self.has_null_probe_key.fetch_or(keys.null_count() > 0, Relaxed);
        }
        let key_ids = self.lookup.find_key_ids(partition, batch, &keys);
        let payload = batch.skip_columns(spec.encoder.column_count());

        // Without a residual, the keys alone decide which rows have a match.
        if spec.residual.is_none() {
            let matched = mask_found(&key_ids);
            let representative_ids = keys.representative_rows().map(|rows| {
                rows.iter()
                    .map(|&row| key_ids[row as usize])
                    .filter(|&key_id| key_id != NOT_FOUND)
                    .collect::<Vec<_>>()
            });
            if let Some(visited_keys) = &self.visited_keys {
                let collect_matched_ids =
                    || get_set_indices(&matched).iter().map(|&row| key_ids[row as usize]).collect();
                mark_keys_visited(
                    visited_keys,
                    &representative_ids.clone().unwrap_or_else(collect_matched_ids),
                );
            }
            let emits_pairs = matches!(spec.get_output_kind(), JoinOutputKind::Pairs { .. });
            if emits_pairs && table.is_unique() {
                representative_ids.iter().for_each(|rows| table.prefetch_rows(rows));
                output.push(self.gather_unique_matches(&payload, key_ids, matched)?)?;
                return Ok(ProbeStepResult::BatchFinished);
            }
            if let Some(selection) = spec.get_probe_row_selection() {
                output.push(spec.gather_single_side_rows(PROBE, &payload, &matched, selection)?)?;
            }
            if !emits_pairs {
                return Ok(ProbeStepResult::BatchFinished);
            }
        }

        let ranges = self.find_match_ranges(&key_ids, &payload)?;
        let mut reservation = self.context.memory.new_reservation();
        reservation
            .resize(payload.estimate_size().byte_count as usize + size_of_val(ranges.as_slice()))?;
        let tracks_probe_rows = spec.residual.is_some() && spec.get_probe_row_selection().is_some();
        let batch = ProbeBatch::new(
            payload,
            tracks_probe_rows.then(|| VisitedBitmap::new(key_ids.len())),
            reservation,
        );
        Ok(ProbeStepResult::Candidates(match spec.get_output_kind() {
            JoinOutputKind::ProbeRows(_) => batch.into_limited_candidates(ranges),
            _ => batch.into_candidates(ranges),
        }))
    }

    /// Returns the output for a probe `payload` whose rows each match at most one build row, and
    /// where there is no residual.
    fn gather_unique_matches(
        &self,
        payload: &Chunk,
        mut key_ids: Vec<u32>,
        matched: BooleanBuffer,
    ) -> Result<Chunk> {
        let (spec, build) = (&self.table.join, &self.table.payload);
        let is_probe_outer = spec.get_probe_row_selection().is_some();
        match matched.count_set_bits() {
            0 if is_probe_outer => spec.gather_columns(
                &spec.output_columns,
                [RowSelection::Nulls, RowSelection::All(payload)],
                None,
                payload.row_count,
            ),
            match_count if is_probe_outer || match_count == payload.row_count => {
                key_ids
                    .iter_mut()
                    .for_each(|key_id| *key_id = if *key_id == NOT_FOUND { 0 } else { *key_id });
                let nulls = (match_count < payload.row_count).then(|| NullBuffer::new(matched));
                let key_ids = UInt32Array::new(key_ids.into(), nulls);
                spec.gather_columns(
                    &spec.output_columns,
                    [RowSelection::Indices(build, &key_ids), RowSelection::All(payload)],
                    None,
                    payload.row_count,
                )
            }
            _ => {
                let rows = get_set_indices(&matched);
                self.gather_pairs(
                    payload,
                    rows.iter().map(|&row| key_ids[row as usize]).collect(),
                    rows,
                )
            }
        }
    }

    /// Returns the output rows for the pairs `(build_indices[i], probe_indices[i])`.
    fn gather_pairs(
        &self,
        payload: &Chunk,
        build_indices: Vec<u32>,
        probe_indices: Vec<u32>,
    ) -> Result<Chunk> {
        let (build_indices, probe_indices) =
            (UInt32Array::from(build_indices), UInt32Array::from(probe_indices));
        let selections = [
            RowSelection::Indices(&self.table.payload, &build_indices),
            RowSelection::Indices(payload, &probe_indices),
        ];
        self.table.join.gather_columns(
            &self.table.join.output_columns,
            selections,
            None,
            build_indices.len(),
        )
    }

    /// Returns the range of candidate build rows for each probe row whose key was found, narrowed
    /// by range search where that applies.
    fn find_match_ranges(&self, key_ids: &[u32], payload: &Chunk) -> Result<Vec<MatchRange>> {
        let create_range =
            |&row: &u32| MatchRange::new(row, self.table.get_row_range(key_ids[row as usize]));
        let ranges: Vec<_> =
            get_set_indices(&mask_found(key_ids)).iter().map(create_range).collect();

        let is_large = |range: &MatchRange| range.len() >= MIN_SEARCH_ROWS;
        let search = self.table.range_search.as_ref().filter(|_| ranges.iter().any(is_large));
        let Some((search, search_columns)) = search else { return Ok(ranges) };
        let Some(searcher) = search.create_searcher(search_columns, payload)? else {
            return Ok(ranges);
        };
        let mut narrowed = Vec::with_capacity(ranges.len());
        for range @ MatchRange { probe_row: row, start, end } in ranges {
            if !is_large(&range) {
                narrowed.push(range);
            } else if self
                .get_skippable_rows()
                .is_none_or(|visited| !visited.find_unvisited_range(start..end).is_empty())
            {
                let subranges = searcher.narrow_range(row as usize, start..end).into_iter();
                narrowed.extend(
                    subranges
                        .filter(|subrange| !subrange.is_empty())
                        .map(|subrange| MatchRange::new(row, subrange)),
                );
            }
        }
        Ok(narrowed)
    }

    /// Returns the build rows that need no further match: in a left semi, anti or mark join, those
    /// that already have one.
    fn get_skippable_rows(&self) -> Option<&VisitedBitmap> {
        self.visited_rows
            .as_ref()
            .filter(|_| matches!(self.table.join.get_output_kind(), JoinOutputKind::BuildRows(_)))
    }

    /// Takes up to one batch of pairs from `candidates`, and returns the remaining candidates, if
    /// any.
    pub(super) fn take_join_indices(
        &self,
        candidates: CandidatePairs,
    ) -> (JoinIndices, Option<CandidatePairs>) {
        candidates
            .take_join_indices(self.context.memory.batches_to_rows(1), self.get_skippable_rows())
    }

    /// Applies the residual to the pairs of `indices`, marks the matching rows, and emits the
    /// output. If these were the probe batch's last pairs, starts its next pass or finishes it.
    pub(super) fn process_join_indices(
        &self,
        indices: JoinIndices,
        output: &mut ChunkCoalescer,
    ) -> Result<ProbeStepResult> {
        let JoinIndices { batch, mut build_indices, mut probe_indices } = indices;
        let spec = &self.table.join;
        if let Some(residual) = spec.residual.as_ref().filter(|_| !build_indices.is_empty()) {
            let (build, probe) =
                (UInt32Array::from(build_indices), UInt32Array::from(probe_indices));
            let selections = [
                RowSelection::Indices(&self.table.payload, &build),
                RowSelection::Indices(&batch.payload, &probe),
            ];
            let passed = residual.evaluate_pairs(spec.gather_columns(
                &residual.columns,
                selections,
                None,
                build.len(),
            )?)?;
            let passed = get_set_indices(&passed);
            let select_passed =
                |rows: &[u32]| passed.iter().map(|&pair| rows[pair as usize]).collect();
            (build_indices, probe_indices) =
                (select_passed(build.values()), select_passed(probe.values()));
            for (bitmap, rows) in
                [(&self.visited_rows, &build_indices), (&batch.matched, &probe_indices)]
            {
                bitmap.iter().for_each(|bitmap| rows.iter().for_each(|&row| bitmap.set(row)));
            }
        }
        if matches!(spec.get_output_kind(), JoinOutputKind::Pairs { .. }) {
            output.push(self.gather_pairs(&batch.payload, build_indices, probe_indices)?)?;
        }

        // Only the partition that processes a batch's last pairs knows which rows have no match.
        let Some(mut batch) = Arc::into_inner(batch) else {
            return Ok(ProbeStepResult::InProgressElsewhere);
        };
        let deferred_ranges = batch.take_deferred_ranges();
        if !deferred_ranges.is_empty() {
            return Ok(ProbeStepResult::Candidates(batch.into_limited_candidates(deferred_ranges)));
        }
        if let (Some(matched), Some(selection)) = (&batch.matched, spec.get_probe_row_selection()) {
            let matched = matched.to_buffer(0..batch.payload.row_count);
            output.push(spec.gather_single_side_rows(
                PROBE,
                &batch.payload,
                &matched,
                selection,
            )?)?;
        }
        Ok(ProbeStepResult::BatchFinished)
    }

    /// Returns the number of calls to [`Self::emit_build_rows`] that are needed after the probe
    /// phase.
    pub(super) fn get_final_step_count(&self) -> usize {
        match self.table.join.get_build_row_selection() {
            // `x NOT IN (…, NULL)` is never true.
            _ if self.has_null_probe_key.load(Relaxed) => 0,
            Some(_) if !self.table.input_chunks.is_empty() => self.table.input_chunks.len(),
            Some(_) => self
                .table
                .get_emittable_row_count(self.should_drop_null_keys())
                .div_ceil(self.context.memory.batches_to_rows(1)),
            None => 0,
        }
    }

    /// Whether build rows with a NULL key are omitted, because `NULL NOT IN (…)` is true only for
    /// an empty list.
    fn should_drop_null_keys(&self) -> bool {
        self.has_probe_row.load(Relaxed)
    }

    /// Emits the build rows that the join type selects from batch number `step` of the build side.
    /// The probe phase must have ended.
    pub(super) fn emit_build_rows(&self, step: usize, output: &mut ChunkCoalescer) -> Result<()> {
        let (table, spec) = (&self.table, &self.table.join);
        let Some(selection) = spec.get_build_row_selection() else { return Ok(()) };
        let visited_keys = self.visited_keys.as_deref().unwrap_or_default();
        let is_key_visited =
            |key_id: u32| visited_keys.get(key_id as usize).is_some_and(|flag| flag.load(Relaxed));
        if let Some(chunk) = table.input_chunks.get(step) {
            let key_ids =
                table.find_key_ids(&spec.encoder.encode(&chunk.columns, chunk.row_count)?);
            let matched = collect_bitmask(key_ids.iter().map(|&key_id| {
                is_key_visited(key_id) || (key_id == NOT_FOUND && self.should_drop_null_keys())
            }));
            return output.push(spec.gather_single_side_rows(
                BUILD,
                &chunk.skip_columns(spec.encoder.column_count()),
                &matched,
                selection,
            )?);
        }
        let start = step * self.context.memory.batches_to_rows(1);
        let rows = start
            ..table
                .get_emittable_row_count(self.should_drop_null_keys())
                .min(start + self.context.memory.batches_to_rows(1));
        let payload = table.payload.slice(rows.start, rows.len());
        let matched = match &self.visited_rows {
            Some(visited) => visited.to_buffer(rows),
            None => table.get_row_mask_by_key(rows, is_key_visited),
        };
        output.push(spec.gather_single_side_rows(BUILD, &payload, &matched, selection)?)
    }
}

/// Sets `visited_keys` at each of `key_ids`. A flag that is already set is not written again, so
/// that partitions do not contend for a hot key's cache line.
fn mark_keys_visited(visited_keys: &[AtomicBool], key_ids: &[u32]) {
    let unset =
        collect_bitmask(key_ids.iter().map(|&key| !visited_keys[key as usize].load(Relaxed)));
    unset
        .set_indices()
        .for_each(|index| visited_keys[key_ids[index] as usize].store(true, Relaxed));
}
