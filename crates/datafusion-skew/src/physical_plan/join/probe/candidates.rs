//! The candidate pairs of a probe batch, which are enumerated a bounded number at a time so that
//! all partitions can share a hot key's cross product.

use std::ops::Range;
use std::sync::Arc;

use super::visited::VisitedBitmap;
use crate::kernels::Chunk;
use crate::memory::Reservation;

/// In each pass of an existence test, a probe row without a match is tested against this many times
/// more build rows than in the previous pass.
const CANDIDATE_LIMIT_GROWTH_FACTOR: u32 = 4;

/// One probe row, and the contiguous build rows `start..end` that may match it.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct MatchRange {
    pub(super) probe_row: u32,
    pub(super) start: u32,
    pub(super) end: u32,
}

impl MatchRange {
    pub(super) fn new(probe_row: u32, build_rows: Range<u32>) -> Self {
        Self { probe_row, start: build_rows.start, end: build_rows.end }
    }

    pub(super) fn len(&self) -> usize {
        (self.end - self.start) as usize
    }
}

/// A probe batch whose candidate pairs are being processed. The partition that holds the last
/// reference finishes it.
#[derive(Debug)]
pub(super) struct ProbeBatch {
    pub(super) payload: Chunk,
    /// The rows that have passed the residual, if the join type needs them.
    pub(super) matched: Option<VisitedBitmap>,
    /// Candidates for later passes, which are tested only if their probe row still has no match.
    deferred_ranges: Vec<MatchRange>,
    /// The maximum number of build rows taken from each range in the current pass.
    candidate_limit: u32,
    _reservation: Reservation,
}

/// The candidate pairs of a probe batch that no partition has taken yet.
#[derive(Debug)]
pub(super) struct CandidatePairs {
    batch: Arc<ProbeBatch>,
    ranges: Vec<MatchRange>,
    next_range_index: usize,
}

/// A bounded number of candidate pairs: `(build_indices[i], probe_indices[i])`.
#[derive(Debug)]
pub(super) struct JoinIndices {
    pub(super) batch: Arc<ProbeBatch>,
    pub(super) build_indices: Vec<u32>,
    pub(super) probe_indices: Vec<u32>,
}

impl ProbeBatch {
    pub(super) fn new(
        payload: Chunk,
        matched: Option<VisitedBitmap>,
        reservation: Reservation,
    ) -> Self {
        Self {
            payload,
            matched,
            deferred_ranges: Vec::new(),
            candidate_limit: 0,
            _reservation: reservation,
        }
    }

    /// Returns all pairs of `ranges` as candidates.
    pub(super) fn into_candidates(self, ranges: Vec<MatchRange>) -> CandidatePairs {
        CandidatePairs { batch: Arc::new(self), ranges, next_range_index: 0 }
    }

    /// Starts the next pass of an existence test, which needs only one match for each probe row.
    /// Raises `candidate_limit`, returns that many pairs of each of `ranges`, and defers the rest.
    pub(super) fn into_limited_candidates(mut self, mut ranges: Vec<MatchRange>) -> CandidatePairs {
        self.candidate_limit =
            self.candidate_limit.saturating_mul(CANDIDATE_LIMIT_GROWTH_FACTOR).max(1);
        for range in ranges.iter_mut().filter(|range| range.len() > self.candidate_limit as usize) {
            let end = range.start + self.candidate_limit;
            self.deferred_ranges.push(MatchRange { start: end, ..*range });
            range.end = end;
        }
        self.into_candidates(ranges)
    }

    /// Removes and returns the deferred ranges of the probe rows that still have no match, for
    /// [`Self::into_limited_candidates`].
    pub(super) fn take_deferred_ranges(&mut self) -> Vec<MatchRange> {
        let mut deferred = std::mem::take(&mut self.deferred_ranges);
        deferred.retain(|range| {
            !self.matched.as_ref().is_some_and(|visited| visited.get(range.probe_row))
        });
        deferred
    }
}

impl CandidatePairs {
    /// Takes up to `max_pair_count` pairs, and returns the remaining candidates, if any. Build rows
    /// that are set in `skippable_rows` are omitted.
    pub(super) fn take_join_indices(
        mut self,
        max_pair_count: usize,
        skippable_rows: Option<&VisitedBitmap>,
    ) -> (JoinIndices, Option<Self>) {
        /// Short ranges are written at this fixed length, which avoids a hard-to-predict loop.
        const MIN_WRITE_LENGTH: usize = 4;
        let (mut build_indices, mut probe_indices) = (
            vec![0; max_pair_count + MIN_WRITE_LENGTH],
            vec![0; max_pair_count + MIN_WRITE_LENGTH],
        );
        let mut pair_count = 0;
        while pair_count < max_pair_count
            && let Some(range) = self.ranges.get_mut(self.next_range_index)
        {
            let build_rows = range.start..range.end;
            let Range { start, end } = skippable_rows
                .map_or(build_rows.clone(), |visited| visited.find_unvisited_range(build_rows));
            let count = ((end - start) as usize).min(max_pair_count - pair_count);
            let mut write_pairs = |length: usize| {
                probe_indices[pair_count..pair_count + length].fill(range.probe_row);
                (build_indices[pair_count..pair_count + length].iter_mut().zip(0..))
                    .for_each(|(row, offset)| *row = start.wrapping_add(offset));
            };
            if count <= MIN_WRITE_LENGTH {
                write_pairs(MIN_WRITE_LENGTH)
            } else {
                write_pairs(count)
            }
            pair_count += count;
            range.start = start + count as u32;
            self.next_range_index += usize::from(range.start == range.end);
        }
        build_indices.truncate(pair_count);
        probe_indices.truncate(pair_count);
        if self.next_range_index == self.ranges.len() {
            return (JoinIndices { batch: self.batch, build_indices, probe_indices }, None);
        }
        (JoinIndices { batch: Arc::clone(&self.batch), build_indices, probe_indices }, Some(self))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::execution::OperatorContext;

    fn create_batch(matched: Option<VisitedBitmap>) -> ProbeBatch {
        ProbeBatch::new(
            Chunk::default(),
            matched,
            OperatorContext::new_for_test(8).memory.new_reservation(),
        )
    }

    #[test]
    fn join_indices_match_a_nested_loop() {
        let ranges =
            vec![MatchRange::new(0, 5..6), MatchRange::new(2, 0..150), MatchRange::new(3, 60..63)];
        let visited = VisitedBitmap::new(150);
        (2..130).filter(|&row| row != 61).for_each(|row| visited.set(row));
        for (max_pair_count, skippable_rows) in
            itertools::iproduct!([1, 3, 64, 1000], [None, Some(&visited)])
        {
            let mut actual = Vec::new();
            let mut remaining = Some(create_batch(None).into_candidates(ranges.clone()));
            while let Some(candidates) = remaining {
                let indices;
                (indices, remaining) = candidates.take_join_indices(max_pair_count, skippable_rows);
                assert!(indices.build_indices.len() <= max_pair_count);
                actual.extend(indices.probe_indices.into_iter().zip(indices.build_indices));
            }
            let expected: Vec<_> = ranges
                .iter()
                .flat_map(|range| (range.start..range.end).map(move |row| (range.probe_row, row)))
                .filter(|&(_, row)| !skippable_rows.is_some_and(|visited| visited.get(row)))
                .collect();
            assert_eq!(actual, expected, "max_pair_count={max_pair_count}");
        }
    }

    #[test]
    fn later_passes_test_more_rows_for_unmatched_probe_rows_only() {
        let ranges = vec![MatchRange::new(0, 0..10), MatchRange::new(1, 10..20)];
        let (indices, _) = create_batch(Some(VisitedBitmap::new(2)))
            .into_limited_candidates(ranges)
            .take_join_indices(100, None);
        assert_eq!(indices.build_indices, [0, 10]);

        let mut batch = Arc::into_inner(indices.batch).unwrap();
        batch.matched.as_ref().unwrap().set(0);
        let deferred = batch.take_deferred_ranges();
        let (indices, _) = batch.into_limited_candidates(deferred).take_join_indices(100, None);
        assert_eq!(indices.build_indices, [11, 12, 13, 14]);
        assert_eq!(indices.probe_indices, [1; 4]);
    }
}
