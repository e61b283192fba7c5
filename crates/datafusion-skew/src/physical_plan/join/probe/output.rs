//! Gathers a join's output columns, and coalesces small output chunks.

use std::collections::VecDeque;
use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, BooleanArray, UInt32Array, new_null_array};
use datafusion::arrow::buffer::BooleanBuffer;
use datafusion::common::{JoinSide, Result, internal_err};
use datafusion::physical_plan::joins::utils::ColumnIndex;

use crate::kernels::byte_view::take;
use crate::kernels::{Chunk, get_set_indices};
use crate::physical_plan::join::spec::MatchSelection;
use crate::physical_plan::join::{BUILD, JoinSpec, get_side_index};

/// The rows that one side contributes to an output chunk.
#[derive(Clone, Copy)]
pub(super) enum RowSelection<'a> {
    /// Every row of the payload, without copying.
    All(&'a Chunk),
    /// The payload rows at these indices. A NULL index gives a row of NULLs.
    Indices(&'a Chunk, &'a UInt32Array),
    /// NULL in every column, for the missing side of an outer join.
    Nulls,
}

impl JoinSpec {
    /// Builds `row_count` rows of `columns` from `selections`, which are for the build and the
    /// probe side. `mark` is the mark column of a mark join.
    pub(super) fn gather_columns(
        &self,
        columns: &[ColumnIndex],
        selections: [RowSelection; 2],
        mark: Option<&BooleanBuffer>,
        row_count: usize,
    ) -> Result<Chunk> {
        let gather_column = |&ColumnIndex { index, side }: &ColumnIndex| -> Result<ArrayRef> {
            Ok(match (get_side_index(side), mark) {
                (Some(side), _) => match selections[side] {
                    RowSelection::All(payload) => Arc::clone(&payload.columns[index]),
                    RowSelection::Indices(payload, indices) => {
                        take(&payload.columns[index], indices)?
                    }
                    RowSelection::Nulls => {
                        new_null_array(&self.payload_types[side][index], row_count)
                    }
                },
                (None, Some(mark)) => Arc::new(BooleanArray::new(mark.clone(), None)),
                (None, None) => {
                    return internal_err!("missing mark column for join type {}", self.join_type);
                }
            })
        };
        Ok(Chunk::new(columns.iter().map(gather_column).collect::<Result<_>>()?, row_count))
    }

    /// Builds the output for the rows of `payload`, from `side`, that `selection` selects given the
    /// `matched` mask. The other side's columns are NULL.
    pub(super) fn gather_single_side_rows(
        &self,
        side: JoinSide,
        payload: &Chunk,
        matched: &BooleanBuffer,
        selection: MatchSelection,
    ) -> Result<Chunk> {
        let indices: Option<UInt32Array> = match selection {
            MatchSelection::Matched => Some(get_set_indices(matched).into()),
            MatchSelection::Unmatched => Some(get_set_indices(&!matched).into()),
            MatchSelection::Marked => None,
        };
        let (row_selection, row_count) = match &indices {
            Some(indices) if indices.len() < payload.row_count => {
                (RowSelection::Indices(payload, indices), indices.len())
            }
            _ => (RowSelection::All(payload), payload.row_count),
        };
        let selections = if side == BUILD {
            [row_selection, RowSelection::Nulls]
        } else {
            [RowSelection::Nulls, row_selection]
        };
        self.gather_columns(&self.output_columns, selections, Some(matched), row_count)
    }
}

/// The output queue of one partition. It concatenates small chunks, because the operators above
/// have a fixed cost for each batch.
///
/// Arrow's `BatchCoalescer` requires one schema for all batches, but a chunk's column may have been
/// widened, and so may the result of a concatenation.
#[derive(Debug)]
pub(super) struct ChunkCoalescer {
    completed: VecDeque<Chunk>,
    /// Chunks with fewer than `min_row_count` rows, which are waiting to be concatenated.
    buffered: Vec<Chunk>,
    buffered_row_count: usize,
    min_row_count: usize,
}

impl ChunkCoalescer {
    pub(super) fn new(batch_size: usize) -> Self {
        let min_row_count = batch_size.div_ceil(4);
        Self {
            completed: VecDeque::new(),
            buffered: Vec::new(),
            buffered_row_count: 0,
            min_row_count,
        }
    }

    /// Adds `chunk`. A large chunk is not copied, and may precede buffered small ones.
    pub(super) fn push(&mut self, chunk: Chunk) -> Result<()> {
        if chunk.row_count >= self.min_row_count {
            self.completed.push_back(chunk);
        } else if chunk.row_count > 0 {
            self.buffered_row_count += chunk.row_count;
            self.buffered.push(chunk.compact());
            if self.buffered_row_count >= 2 * self.min_row_count {
                self.flush()?;
            }
        }
        Ok(())
    }

    /// Concatenates the buffered chunks, and makes the result available to [`Self::pop`].
    pub(super) fn flush(&mut self) -> Result<()> {
        if std::mem::take(&mut self.buffered_row_count) > 0 {
            self.completed.push_back(Chunk::concat(&std::mem::take(&mut self.buffered))?);
        }
        Ok(())
    }

    /// Removes the next completed chunk.
    pub(super) fn pop(&mut self) -> Option<Chunk> {
        self.completed.pop_front()
    }
}
