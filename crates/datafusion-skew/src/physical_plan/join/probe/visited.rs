//! A concurrent bitmap of the rows that have a match.

use std::ops::Range;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};

use datafusion::arrow::buffer::BooleanBuffer;

/// One bit for each row, set when the row has a match. Any partition may set a bit, and none is
/// ever cleared.
#[derive(Debug)]
pub(super) struct VisitedBitmap {
    words: Vec<AtomicU64>,
    /// For a word with all bits set, the number of following words that are known to be full too.
    /// It lets a probe row skip a hot key's visited rows in nearly constant time.
    skip_counts: Vec<AtomicU32>,
}

impl VisitedBitmap {
    /// Creates a bitmap of `row_count` unvisited rows.
    pub(super) fn new(row_count: usize) -> Self {
        // The bit after the last row is never set, so a search for an unset bit always terminates.
        let word_count = row_count / 64 + 1;
        Self {
            words: (0..word_count).map(|_| AtomicU64::new(0)).collect(),
            skip_counts: (0..word_count).map(|_| AtomicU32::new(0)).collect(),
        }
    }

    /// Whether `row` is visited.
    #[inline]
    pub(super) fn get(&self, row: u32) -> bool {
        self.words[row as usize / 64].load(Relaxed) >> (row % 64) & 1 == 1
    }

    /// Marks `row` as visited. It reads first, so that a hot key's cache line stays shared.
    #[inline]
    pub(super) fn set(&self, row: u32) {
        if !self.get(row) {
            self.words[row as usize / 64].fetch_or(1 << (row % 64), Relaxed);
        }
    }

    /// Returns the first run of unvisited rows within `rows`, truncated at a word boundary. The
    /// result is empty if all of `rows` are visited.
    pub(super) fn find_unvisited_range(&self, rows: Range<u32>) -> Range<u32> {
        let mut word_index = rows.start as usize / 64;
        let mut unvisited_bits =
            !self.words[word_index].load(Relaxed) >> (rows.start % 64) << (rows.start % 64);
        if unvisited_bits == 0 {
            (word_index, unvisited_bits) = self.find_non_full_word(word_index + 1);
        }
        let first_bit = unvisited_bits.trailing_zeros();
        let start = (word_index as u32 * 64 + first_bit).min(rows.end);
        start..start.saturating_add((unvisited_bits >> first_bit).trailing_ones()).min(rows.end)
    }

    /// Returns the index and the unset bits of the first word from `first_word` on that is not
    /// full. It updates `skip_counts` on the way, like path compression in union-find.
    fn find_non_full_word(&self, first_word: usize) -> (usize, u64) {
        let get_next_word = |word_index: usize| {
            word_index + 1 + self.skip_counts[word_index].load(Relaxed) as usize
        };
        let mut non_full_word = first_word;
        let unvisited_bits = loop {
            match !self.words[non_full_word].load(Relaxed) {
                0 => non_full_word = get_next_word(non_full_word),
                unvisited_bits => break unvisited_bits,
            }
        };
        let mut word_index = first_word;
        while word_index < non_full_word {
            let next_word = get_next_word(word_index);
            self.skip_counts[word_index]
                .fetch_max((non_full_word - word_index - 1) as u32, Relaxed);
            word_index = next_word;
        }
        (non_full_word, unvisited_bits)
    }

    /// Copies the bits of `rows`.
    pub(super) fn to_buffer(&self, rows: Range<usize>) -> BooleanBuffer {
        let words = &self.words[rows.start / 64..rows.end.div_ceil(64)];
        let words: Vec<u64> = words.iter().map(|word| word.load(Relaxed).to_le()).collect();
        BooleanBuffer::new(words.into(), rows.start % 64, rows.len())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn visited_rows_are_skipped() {
        let visited = VisitedBitmap::new(1024);
        (3..700).for_each(|row| visited.set(row));
        visited.set(702);
        assert_eq!(visited.find_unvisited_range(0..1024), 0..3);
        for _ in 0..2 {
            assert_eq!(visited.find_unvisited_range(3..1024), 700..702);
        }
        assert!(visited.find_unvisited_range(70..600).is_empty());
        (703..1024).for_each(|row| visited.set(row));
        assert!(visited.find_unvisited_range(702..1024).is_empty());
        assert_eq!(
            visited.to_buffer(699..703).iter().collect::<Vec<_>>(),
            [true, false, false, true]
        );
    }

    #[test]
    fn unvisited_ranges_match_a_linear_scan() {
        const ROW_COUNT: u32 = 640;
        let visited = VisitedBitmap::new(ROW_COUNT as usize);
        let mut reference = [false; ROW_COUNT as usize];
        // Later passes search with the skip counts that earlier passes left.
        for new_rows in [0..0, 64..256, 300..513, 250..299, 299..ROW_COUNT, 0..64] {
            for row in new_rows {
                visited.set(row);
                reference[row as usize] = true;
            }
            for start in (0..ROW_COUNT).step_by(37) {
                let end = (start + 400).min(ROW_COUNT);
                let (mut actual, mut next_row) = (Vec::new(), start);
                while next_row < end {
                    let range = visited.find_unvisited_range(next_row..end);
                    next_row = range.end;
                    actual.extend(range);
                }
                let expected: Vec<_> =
                    (start..end).filter(|&row| !reference[row as usize]).collect();
                assert_eq!(actual, expected, "rows={start}..{end}");
            }
        }
    }
}
