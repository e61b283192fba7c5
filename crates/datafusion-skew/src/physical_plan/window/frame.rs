//! Window frame bounds: the start and end of each row's frame, as positions in its
//! [`SortedRangeList`].

use datafusion::arrow::array::{Array, AsArray, Int64Array};
use datafusion::arrow::compute::SortOptions;
use datafusion::arrow::datatypes::{DataType, Schema, TimeUnit, UInt32Type};
use datafusion::common::{Result, ScalarValue};
use datafusion::logical_expr::{WindowFrame, WindowFrameBound, WindowFrameUnits};
use datafusion::physical_expr::PhysicalSortExpr;

use super::sorted_range::SortedRangeList;
use crate::physical_plan::PlanResult;

/// A `ROWS` or `RANGE` frame clause, with its offsets resolved to integers.
#[derive(Debug, Clone, Copy)]
pub(super) struct Frame {
    pub(super) start: FrameBound,
    pub(super) end: FrameBound,
    /// The first sort key's direction and NULL ordering, for [`FrameBound::Range`].
    sort_options: SortOptions,
    /// The width of that key's type, to detect an offset that overflows it.
    key_bits: u32,
}

/// The start or end of a frame. An offset is negative for `PRECEDING`, positive for `FOLLOWING`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum FrameBound {
    /// The start or end of the window partition.
    Unbounded,
    /// The start or end of the current row's peer group: the rows with equal sort keys.
    Peers,
    /// An offset in rows.
    Rows(i64),
    /// An offset in the sort key's storage units, such as days for `Date32`.
    Range(i128),
}

impl Frame {
    pub(super) const WHOLE_PARTITION: Self = Self {
        start: FrameBound::Unbounded,
        end: FrameBound::Unbounded,
        sort_options: SortOptions { descending: false, nulls_first: false },
        key_bits: 64,
    };

    /// The frame of the current row's peers. With an empty `order_by`, all rows are peers.
    pub(super) fn peer_group(order_by: &[PhysicalSortExpr]) -> Self {
        let bound = if order_by.is_empty() { FrameBound::Unbounded } else { FrameBound::Peers };
        Self { start: bound, end: bound, ..Self::WHOLE_PARTITION }
    }

    /// Resolves `frame` against the sort keys `order_by`, or returns why it is unsupported.
    pub(super) fn new(
        frame: &WindowFrame,
        order_by: &[PhysicalSortExpr],
        schema: &Schema,
    ) -> PlanResult<Self> {
        let resolve_bound = |bound: &WindowFrameBound| -> PlanResult<FrameBound> {
            let (sign, offset) = match (bound, frame.units) {
                _ if bound.is_unbounded() => return Ok(FrameBound::Unbounded),
                (WindowFrameBound::CurrentRow, WindowFrameUnits::Rows) => {
                    return Ok(FrameBound::Rows(0));
                }
                (WindowFrameBound::CurrentRow, _) => return Ok(Self::peer_group(order_by).start),
                (WindowFrameBound::Preceding(offset), _) => (-1, offset),
                (WindowFrameBound::Following(offset), _) => (1, offset),
            };
            match (frame.units, offset, order_by) {
                (WindowFrameUnits::Rows, ScalarValue::UInt64(Some(rows)), _) => {
                    Ok(FrameBound::Rows(sign * (*rows).min(1 << 62) as i64))
                }
                (WindowFrameUnits::Range, _, [key]) => {
                    let units = convert_to_key_units(offset, &key.expr.data_type(schema)?)
                        .filter(|&units| units >= 0);
                    Ok(FrameBound::Range(
                        i128::from(sign)
                            * units.ok_or(
                                "its RANGE offset is not a fixed number of its key's units",
                            )?,
                    ))
                }
                _ => Err("its frame has a GROUPS offset".into()),
            }
        };
        let key_type = order_by.first().map(|key| key.expr.data_type(schema)).transpose()?;
        let key_bits =
            8 * key_type.and_then(|key| key.primitive_width()).unwrap_or(8).min(8) as u32;
        let sort_options = order_by.first().map(|key| key.options).unwrap_or_default();
        let (start, end) = (resolve_bound(&frame.start_bound)?, resolve_bound(&frame.end_bound)?);
        // If such a start overflows the key's type, DataFusion gives the trailing NULLs empty
        // frames.
        if matches!(start, FrameBound::Range(1..))
            && !sort_options.nulls_first
            && order_by[0].expr.nullable(schema)?
        {
            return Err(
                "its RANGE frame starts at FOLLOWING, over a nullable NULLS LAST key".into()
            );
        }
        Ok(Self { start, end, sort_options, key_bits })
    }

    pub(super) fn is_whole_partition(&self) -> bool {
        self.start == FrameBound::Unbounded && self.end == FrameBound::Unbounded
    }

    /// Whether either bound is a [`FrameBound::Range`].
    pub(super) fn has_range_offset(&self) -> bool {
        matches!(self.start, FrameBound::Range(_)) || matches!(self.end, FrameBound::Range(_))
    }

    /// Returns `[starts, ends]`: the half-open frame of each row in one range, for the call at
    /// `call_index`. Both vectors are non-decreasing, and no frame ends before it starts.
    pub(super) fn compute_bounds(
        &self,
        ranges: &SortedRangeList,
        range_index: usize,
        call_index: usize,
    ) -> Result<[Vec<usize>; 2]> {
        let starts = self.compute_bound(self.start, false, ranges, range_index, call_index)?;
        let mut ends = self.compute_bound(self.end, true, ranges, range_index, call_index)?;
        ends.iter_mut().zip(&starts).for_each(|(end, &start)| *end = start.max(*end));
        Ok([starts, ends])
    }

    /// Whether either bound is [`FrameBound::Peers`], so that peers must be in the same range.
    pub(super) fn depends_on_peers(&self) -> bool {
        self.start == FrameBound::Peers || self.end == FrameBound::Peers
    }

    /// Returns the position of `bound` for each row in one range: inclusive for a start, exclusive
    /// if `is_end`.
    fn compute_bound(
        &self,
        bound: FrameBound,
        is_end: bool,
        ranges: &SortedRangeList,
        range_index: usize,
        call_index: usize,
    ) -> Result<Vec<usize>> {
        let range_positions = ranges.get_positions(range_index);
        let mut positions = Vec::with_capacity(range_positions.len());
        match bound {
            FrameBound::Range(offset) => {
                return self.compute_range_bound(offset, is_end, ranges, range_index, call_index);
            }
            FrameBound::Peers => {
                let peers = ranges.get_range(range_index).call_inputs[call_index]
                    .peer_offsets
                    .to_chunk()?;
                for peer_group in peers.columns[0].as_primitive::<UInt32Type>().values().windows(2)
                {
                    let position = range_positions.start + peer_group[usize::from(is_end)] as usize;
                    positions.extend(std::iter::repeat_n(
                        position,
                        (peer_group[1] - peer_group[0]) as usize,
                    ));
                }
            }
            FrameBound::Rows(offset) => {
                ranges.iter_partitions(range_index).for_each(|(rows, partition_rows)| {
                    let shift = |row: usize| {
                        (row + usize::from(is_end)).saturating_add_signed(offset as isize)
                    };
                    positions.extend(
                        rows.map(|row| shift(row).clamp(partition_rows.start, partition_rows.end)),
                    );
                })
            }
            FrameBound::Unbounded => {
                ranges.iter_partitions(range_index).for_each(|(rows, partition_rows)| {
                    positions.extend(
                        rows.map(
                            |_| if is_end { partition_rows.end } else { partition_rows.start },
                        ),
                    );
                })
            }
        }
        Ok(positions)
    }

    /// [`Self::compute_bound`] for a `RANGE` offset: a binary search for each partition's first
    /// row, and then a linear merge, because the bounds only advance.
    fn compute_range_bound(
        &self,
        offset: i128,
        is_end: bool,
        ranges: &SortedRangeList,
        range_index: usize,
        call_index: usize,
    ) -> Result<Vec<usize>> {
        let load_keys = |range_index: usize| -> Result<Int64Array> {
            Ok(ranges.get_range(range_index).call_inputs[call_index].range_keys.to_chunk()?.columns
                [0]
            .as_primitive()
            .clone())
        };
        let (current_keys, start) =
            (load_keys(range_index)?, ranges.get_positions(range_index).start);
        let get_target_key = |position: usize| {
            self.apply_range_offset(
                self.normalize_key(&current_keys, position - start),
                offset,
                is_end,
            ) + i128::from(is_end)
        };

        // Load only the ranges that can contain a bound.
        let find_range = |target_key: i128| {
            let all_but_last = &ranges.ranges()[..ranges.ranges().len() - 1];
            all_but_last.partition_point(|range| {
                self.normalize_key(&range.call_inputs[call_index].last_range_key, 0) < target_key
            })
        };
        let (first_range, last_range) = (
            find_range(get_target_key(start)),
            find_range(get_target_key(start + current_keys.len() - 1)),
        );
        let loaded_keys: Vec<_> =
            (first_range..=last_range).map(load_keys).collect::<Result<_>>()?;
        let get_key = |position| {
            let (index, row) = ranges.locate_position(position, first_range);
            self.normalize_key(&loaded_keys[index - first_range], row)
        };

        let mut positions = Vec::with_capacity(current_keys.len());
        for (rows, partition_rows) in ranges.iter_partitions(range_index) {
            let end = partition_rows.end.min(ranges.get_positions(last_range).end);
            let (mut cursor, mut high) =
                (partition_rows.start.max(ranges.get_positions(first_range).start), end);
            while cursor < high {
                let middle = cursor.midpoint(high);
                (cursor, high) = if get_key(middle) < get_target_key(rows.start) {
                    (middle + 1, high)
                } else {
                    (cursor, middle)
                };
            }
            positions.extend(rows.map(|row| {
                while cursor < end && get_key(cursor) < get_target_key(row) {
                    cursor += 1;
                }
                cursor
            }));
        }
        Ok(positions)
    }

    /// Returns the normalized key at `offset` from the normalized `key`.
    ///
    /// A NULL key stays NULL, so its bound is that of its peers. As in DataFusion, a result that
    /// overflows the key's type lies beyond the NULLs on that side, except that a frame never ends
    /// before leading NULLs.
    #[inline]
    fn apply_range_offset(&self, key: i128, offset: i128, is_end: bool) -> i128 {
        let stored = if self.sort_options.descending { -(key + offset) } else { key + offset };
        match (key.abs() == NULL_SENTINEL, stored >> (self.key_bits - 1)) {
            (true, _) => key,
            (false, 0 | -1) => key + offset,
            (false, _) if is_end && offset < 0 => -NULL_SENTINEL,
            (false, _) => 2 * NULL_SENTINEL * offset.signum(),
        }
    }

    /// Maps the sort key at `row` to an integer that ascends in sort order.
    #[inline]
    fn normalize_key(&self, keys: &Int64Array, row: usize) -> i128 {
        match (keys.is_null(row), self.sort_options) {
            (true, SortOptions { nulls_first, .. }) => {
                if nulls_first {
                    -NULL_SENTINEL
                } else {
                    NULL_SENTINEL
                }
            }
            (false, SortOptions { descending, .. }) => {
                i128::from(keys.value(row)) * if descending { -1 } else { 1 }
            }
        }
    }
}

/// The normalized key of a trailing NULL, and negated that of a leading NULL. No 64-bit key with an
/// offset reaches it.
const NULL_SENTINEL: i128 = 1 << 120;

/// Converts a `RANGE` offset to the storage units of `key_type`. Returns `None` unless that is the
/// same integer for every row: months vary in length, and so do days under daylight saving time.
fn convert_to_key_units(offset: &ScalarValue, key_type: &DataType) -> Option<i128> {
    const NANOSECONDS_PER_DAY: i128 = 86_400_000_000_000;
    let ScalarValue::IntervalMonthDayNano(Some(interval)) = offset else {
        let ScalarValue::Int64(units) = offset.cast_to(&DataType::Int64).ok()? else { return None };
        return units
            .filter(|_| key_type.is_signed_integer() && offset.data_type().is_integer())
            .map(Into::into);
    };
    let unit = match key_type {
        DataType::Date32 => NANOSECONDS_PER_DAY,
        DataType::Timestamp(unit, zone)
            if interval.days == 0 || matches!(zone.as_deref(), None | Some("UTC" | "+00:00")) =>
        {
            match unit {
                TimeUnit::Second => 1_000_000_000,
                TimeUnit::Millisecond => 1_000_000,
                TimeUnit::Microsecond => 1000,
                TimeUnit::Nanosecond => 1,
            }
        }
        _ => return None,
    };
    let nanoseconds =
        i128::from(interval.days) * NANOSECONDS_PER_DAY + i128::from(interval.nanoseconds);
    (interval.months == 0 && nanoseconds % unit == 0).then_some(nanoseconds / unit)
}

#[cfg(test)]
mod tests {
    use datafusion::common::ScalarValue::{Int64, IntervalMonthDayNano};

    use super::*;

    fn create_frame(descending: bool, nulls_first: bool, key_bits: u32) -> Frame {
        let sort_options = SortOptions { descending, nulls_first };
        Frame { sort_options, key_bits, ..Frame::WHOLE_PARTITION }
    }

    #[test]
    fn normalized_keys_ascend_in_sort_order() {
        for descending in [false, true] {
            for nulls_first in [false, true] {
                let mut sorted = vec![Some(i64::MIN), Some(-1), Some(0), Some(i64::MAX)];
                if descending {
                    sorted.reverse();
                }
                sorted.insert(if nulls_first { 0 } else { 4 }, None);
                let keys = Int64Array::from(sorted);
                let frame = create_frame(descending, nulls_first, 64);
                assert!(
                    (0..5).map(|row| frame.normalize_key(&keys, row)).is_sorted_by(|a, b| a < b)
                );
            }
        }
    }

    #[test]
    fn range_offsets_match_checked_arithmetic() {
        for descending in [false, true] {
            let frame = create_frame(descending, false, 8);
            let direction: i8 = if descending { -1 } else { 1 };
            for key in i8::MIN..=i8::MAX {
                let normalized = i128::from(key) * i128::from(direction);
                for offset in [-100_i8, -1, 0, 1, 100] {
                    let actual = frame.apply_range_offset(normalized, i128::from(offset), false);
                    match key.checked_add(offset * direction) {
                        Some(sum) => assert_eq!(actual, i128::from(sum) * i128::from(direction)),
                        None => assert!(actual * i128::from(offset.signum()) > NULL_SENTINEL),
                    }
                }
            }
            assert_eq!(frame.apply_range_offset(NULL_SENTINEL, -1, false), NULL_SENTINEL);
        }
    }

    #[test]
    fn only_constant_offsets_convert_to_key_units() {
        let days = |months, days| ScalarValue::new_interval_mdn(months, days, 0);
        let seconds = |zone: &str| DataType::Timestamp(TimeUnit::Second, Some(zone.into()));
        assert_eq!(convert_to_key_units(&Int64(Some(7)), &DataType::Int32), Some(7));
        assert_eq!(convert_to_key_units(&days(0, 2), &DataType::Date32), Some(2));
        assert_eq!(convert_to_key_units(&days(0, 2), &seconds("UTC")), Some(172_800));
        assert_eq!(convert_to_key_units(&days(0, 2), &seconds("Europe/Paris")), None);
        assert_eq!(convert_to_key_units(&days(1, 0), &DataType::Date32), None);
        assert_eq!(convert_to_key_units(&IntervalMonthDayNano(None), &DataType::Date32), None);
    }
}
