//! Packs booleans into a bitmask.

use datafusion::arrow::buffer::BooleanBuffer;

/// Collects `values` into a bitmask. They are first written as bytes, a loop that the compiler
/// vectorises, and each eight bytes are then packed into one by a multiplication.
pub(crate) fn collect_bitmask(values: impl ExactSizeIterator<Item = bool>) -> BooleanBuffer {
    /// Multiplying by this moves the lowest bit of each byte into the highest byte.
    const PACK_MULTIPLIER: u64 = 0x0102_0408_1020_4080;
    let bit_count = values.len();
    let mut bytes = Vec::with_capacity(bit_count.next_multiple_of(8));
    bytes.extend(values.map(u8::from));
    bytes.resize(bit_count.next_multiple_of(8), 0);
    let packed = bytes
        .as_chunks::<8>()
        .0
        .iter()
        .map(|&word| (u64::from_le_bytes(word).wrapping_mul(PACK_MULTIPLIER) >> 56) as u8);
    BooleanBuffer::new(packed.collect::<Vec<_>>().into(), 0, bit_count)
}

#[cfg(test)]
mod tests {
    #[test]
    fn bitmask_equals_its_input_at_every_length() {
        for len in 0..=77 {
            let values = (0..len).map(|row| row % 3 == 0 || row % 7 == 1);
            assert!(super::collect_bitmask(values.clone()).iter().eq(values), "length {len}");
        }
    }
}
