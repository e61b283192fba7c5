//! Which of each key's build rows the table stores, and in what order.

use datafusion::arrow::array::make_comparator;
use datafusion::arrow::compute::SortOptions;
use datafusion::common::Result;

use crate::SkewConfig;
use crate::kernels::Chunk;
use crate::physical_plan::join::range_search::RangeSearch;
use crate::physical_plan::join::residual::{JoinComparison, ResidualFilter};
use crate::physical_plan::join::spec::JoinOutputKind;
use crate::physical_plan::join::{BUILD, JoinSpec};
use crate::sort::{GroupedRowIndices, PrefixSorter};

/// A key with fewer rows is not clustered, because its runs would be too short to help the
/// aggregate.
const MIN_CLUSTERED_ROWS: usize = 64;

/// Which of each key's build rows are stored, and in what order.
#[derive(Debug, Clone)]
pub(super) enum BuildRowLayout {
    /// All rows, in input order.
    InputOrder,
    /// Only the key, because the join tests only whether a match exists.
    KeyOnly,
    /// All rows, sorted by these payload columns so that an aggregate above receives runs of equal
    /// group keys.
    Clustered(Vec<usize>),
    /// Only the rows with the minimum and the maximum operand. If any row satisfies the residual's
    /// single comparison, then one of these does.
    MinMax(ResidualFilter, JoinComparison),
    /// All rows, sorted for binary search.
    Sorted(RangeSearch),
}

/// The stored build rows of some keys, contiguous for each key and in key id order.
#[derive(Debug, Default)]
pub(super) struct KeyGroupedRows {
    pub(super) payload: Vec<Chunk>,
    /// The number of rows of each key.
    pub(super) row_counts: Vec<u32>,
    /// The columns that [`RangeSearch`] searches, in the row order of `payload`.
    pub(super) search_columns: Option<Chunk>,
}

impl BuildRowLayout {
    /// Chooses the layout that minimizes the probe work of `spec`, among those that `config`
    /// enables.
    pub(super) fn new(spec: &JoinSpec, config: &SkewConfig) -> Self {
        let comparison = spec.residual.as_ref().and_then(ResidualFilter::to_single_comparison);
        let comparison = comparison.filter(|_| config.key_summaries);
        let search = match (spec.get_output_kind(), &spec.residual, comparison) {
            (JoinOutputKind::ProbeRows(_) | JoinOutputKind::BuildRows(_), None, _)
                if config.key_summaries =>
            {
                return Self::KeyOnly;
            }
            (_, None, _) => None,
            (JoinOutputKind::ProbeRows(_), Some(residual), Some(comparison)) => {
                return Self::MinMax(residual.clone(), comparison);
            }
            // Every build row must be stored, so sort them: the matches are then at the ends of a
            // key's rows.
            (JoinOutputKind::BuildRows(_), Some(residual), Some(comparison)) => {
                RangeSearch::new(residual, vec![comparison])
            }
            (_, Some(residual), _) => {
                RangeSearch::new(residual, residual.extract_range_conditions())
                    .filter(|_| config.range_search)
            }
        };
        match (search, &spec.group_by_columns[0]) {
            (Some(search), _) => Self::Sorted(search),
            (None, columns) if columns.is_empty() => Self::InputOrder,
            (None, columns) => Self::Clustered(columns.clone()),
        }
    }

    /// Applies the layout to `chunks`, the payload of one hot key.
    pub(super) fn group_single_key(&self, chunks: Vec<Chunk>) -> Result<KeyGroupedRows> {
        let row_count: usize = chunks.iter().map(|chunk| chunk.row_count).sum();
        match self {
            Self::InputOrder => Ok(KeyGroupedRows {
                payload: chunks,
                row_counts: vec![row_count as u32],
                search_columns: None,
            }),
            Self::KeyOnly => self.group_by_key(Chunk::default(), Vec::new(), 1),
            _ => self.group_by_key(Chunk::concat(&chunks)?, vec![0; row_count], 1),
        }
    }

    /// Groups the rows of `payload` by their `key_ids`, which are below `key_count`, and applies
    /// the layout to each key.
    pub(super) fn group_by_key(
        &self,
        payload: Chunk,
        key_ids: Vec<u32>,
        key_count: usize,
    ) -> Result<KeyGroupedRows> {
        if matches!(self, Self::KeyOnly) {
            // With this layout, no payload column is read from the table.
            let payload = vec![Chunk::new(Vec::new(), key_count)];
            return Ok(KeyGroupedRows { payload, ..KeyGroupedRows::default() });
        }
        let (mut grouped_rows, mut search_columns) =
            (GroupedRowIndices::new(&key_ids, key_count), None);
        match self {
            Self::InputOrder | Self::KeyOnly => {}
            Self::Clustered(columns) => {
                let columns: Vec<_> =
                    columns.iter().map(|&column| payload.columns[column].clone()).collect();
                PrefixSorter(vec![SortOptions::default(); columns.len()]).sort_groups(
                    &columns,
                    &mut grouped_rows,
                    MIN_CLUSTERED_ROWS,
                )?;
            }
            Self::MinMax(residual, comparison) => {
                if let Some(values) = residual.evaluate_operand(&comparison.build, BUILD, &payload)
                {
                    let create_comparator = |descending| {
                        make_comparator(
                            &values,
                            &values,
                            SortOptions { descending, nulls_first: false },
                        )
                    };
                    let comparators = [create_comparator(false)?, create_comparator(true)?];
                    grouped_rows = select_rows_per_key(&grouped_rows, |rows| {
                        let extreme_rows = comparators.iter().filter_map(|compare| {
                            rows.iter().copied().min_by(|&a, &b| compare(a as usize, b as usize))
                        });
                        itertools::Itertools::dedup(extreme_rows).collect::<Vec<_>>()
                    });
                }
            }
            Self::Sorted(search) => {
                search_columns = search.sort_build_rows(&payload, &mut grouped_rows)?
            }
        }
        let row_counts = grouped_rows.group_ranges().map(|range| range.len() as u32).collect();
        let is_already_ordered = grouped_rows.row_indices.len() == payload.row_count
            && grouped_rows.row_indices.is_sorted();
        let payload =
            if is_already_ordered { payload } else { payload.take(grouped_rows.row_indices)? };
        Ok(KeyGroupedRows { payload: vec![payload], row_counts, search_columns })
    }
}

/// Returns `grouped_rows` with each key that has several rows reduced to those that `select`
/// returns.
fn select_rows_per_key<R: IntoIterator<Item = u32>>(
    grouped_rows: &GroupedRowIndices,
    select: impl Fn(&[u32]) -> R,
) -> GroupedRowIndices {
    let mut selected = GroupedRowIndices { row_indices: Vec::new(), offsets: vec![0] };
    for range in grouped_rows.group_ranges() {
        match &grouped_rows.row_indices[range] {
            rows @ ([] | [_]) => selected.row_indices.extend(rows),
            rows => selected.row_indices.extend(select(rows)),
        }
        selected.offsets.push(selected.row_indices.len() as u32);
    }
    selected
}
