//! The logical definition of a join, in terms of chunks that start with their key columns.

use datafusion::arrow::datatypes::DataType;
use datafusion::common::{JoinSide, JoinType};
use datafusion::physical_plan::joins::utils::ColumnIndex;

use super::residual::ResidualFilter;
use crate::hash_table::KeyEncoder;

/// The definition of an equi-join whose input chunks have the key columns followed by a payload.
///
/// The left side is the build side, and every [`ColumnIndex`] is an index into one side's payload.
#[derive(Debug, Clone)]
pub(crate) struct JoinSpec {
    pub(crate) key_types: Vec<DataType>,
    pub(crate) encoder: KeyEncoder,
    pub(crate) join_type: JoinType,
    /// Whether NULL keys are equal, as in `IS NOT DISTINCT FROM`.
    pub(crate) null_equals_null: bool,
    /// Whether this is an anti join with the NULL semantics of `NOT IN`.
    pub(crate) null_aware: bool,
    pub(crate) residual: Option<ResidualFilter>,
    pub(crate) payload_types: [Vec<DataType>; 2],
    /// For each side, the payload columns that an aggregate above groups by. It is empty unless
    /// sorting the build rows by them is expected to speed up that aggregate.
    pub(crate) group_by_columns: [Vec<usize>; 2],
    /// The output columns. One that belongs to neither side is the mark column of a mark join.
    pub(crate) output_columns: Vec<ColumnIndex>,
}

/// The kind of rows that a join type outputs.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum JoinOutputKind {
    /// Matching pairs, and the unmatched rows of the outer sides.
    Pairs { outer_build: bool, outer_probe: bool },
    /// Build rows only: a left semi, anti or mark join.
    BuildRows(MatchSelection),
    /// Probe rows only: a right semi, anti or mark join.
    ProbeRows(MatchSelection),
}

/// Which rows of one side are emitted without a row of the other side.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum MatchSelection {
    /// The rows that have a match (semi join).
    Matched,
    /// The rows that have no match (anti or outer join).
    Unmatched,
    /// All rows, with a column that says whether each has a match (mark join).
    Marked,
}

/// Returns 0 for the left side, 1 for the right side, and `None` for the mark column.
pub(crate) fn get_side_index(side: JoinSide) -> Option<usize> {
    [JoinSide::Left, JoinSide::Right].iter().position(|&candidate| candidate == side)
}

impl JoinSpec {
    /// Classifies the join type by the rows that it outputs.
    pub(super) fn get_output_kind(&self) -> JoinOutputKind {
        let pairs = |outer_build, outer_probe| JoinOutputKind::Pairs { outer_build, outer_probe };
        match self.join_type {
            JoinType::Inner => pairs(false, false),
            JoinType::Left => pairs(true, false),
            JoinType::Right => pairs(false, true),
            JoinType::Full => pairs(true, true),
            JoinType::LeftSemi => JoinOutputKind::BuildRows(MatchSelection::Matched),
            JoinType::LeftAnti => JoinOutputKind::BuildRows(MatchSelection::Unmatched),
            JoinType::LeftMark => JoinOutputKind::BuildRows(MatchSelection::Marked),
            JoinType::RightSemi => JoinOutputKind::ProbeRows(MatchSelection::Matched),
            JoinType::RightAnti => JoinOutputKind::ProbeRows(MatchSelection::Unmatched),
            JoinType::RightMark => JoinOutputKind::ProbeRows(MatchSelection::Marked),
        }
    }

    /// Returns which build rows are emitted after the probe phase: unmatched (outer, anti), matched
    /// (semi) or all (mark).
    pub(super) fn get_build_row_selection(&self) -> Option<MatchSelection> {
        match self.get_output_kind() {
            JoinOutputKind::Pairs { outer_build, .. } => {
                outer_build.then_some(MatchSelection::Unmatched)
            }
            JoinOutputKind::BuildRows(selection) => Some(selection),
            JoinOutputKind::ProbeRows(_) => None,
        }
    }

    /// Returns which probe rows are emitted without a build row: unmatched (outer, anti), matched
    /// (semi) or all (mark).
    pub(super) fn get_probe_row_selection(&self) -> Option<MatchSelection> {
        match self.get_output_kind() {
            JoinOutputKind::Pairs { outer_probe, .. } => {
                outer_probe.then_some(MatchSelection::Unmatched)
            }
            JoinOutputKind::ProbeRows(selection) => Some(selection),
            JoinOutputKind::BuildRows(_) => None,
        }
    }

    /// Whether a probe row without a match appears in the output.
    pub(crate) fn emits_unmatched_probe_rows(&self) -> bool {
        self.get_probe_row_selection().is_some_and(|selection| selection != MatchSelection::Matched)
    }

    /// Returns the join that has the same output with its build and probe sides exchanged.
    pub(super) fn swap_sides(&self) -> Self {
        let ([left, right], [left_groups, right_groups]) =
            (self.payload_types.clone(), self.group_by_columns.clone());
        Self {
            join_type: self.join_type.swap(),
            residual: self.residual.as_ref().map(ResidualFilter::swap_sides),
            payload_types: [right, left],
            group_by_columns: [right_groups, left_groups],
            output_columns: swap_column_sides(&self.output_columns),
            ..self.clone()
        }
    }
}

/// Returns `columns` with left and right exchanged.
pub(super) fn swap_column_sides(columns: &[ColumnIndex]) -> Vec<ColumnIndex> {
    columns
        .iter()
        .map(|column| ColumnIndex { index: column.index, side: column.side.negate() })
        .collect()
}
