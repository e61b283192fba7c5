//! Deterministic stratified sampling.

/// Returns `sample_size` ascending row indices below `row_count`, or all indices if there are fewer
/// rows.
///
/// The rows are divided into strata of equal length and one index is drawn from each, so the sample
/// covers the whole input and does not alias with periodic data.
pub fn sample_stratified_indices(
    row_count: usize,
    sample_size: usize,
    seed: u64,
) -> impl Iterator<Item = usize> {
    let sample_size = sample_size.min(row_count);
    // Fixed-point arithmetic, because this runs for every batch and divisions would dominate it.
    let stratum_length = ((row_count as u128) << 32).div_ceil(sample_size.max(1) as u128);
    let get_stratum_start =
        move |stratum: usize| (((stratum as u128 * stratum_length) >> 32) as usize).min(row_count);
    (0..sample_size).map(move |stratum| {
        let (start, end) = (get_stratum_start(stratum), get_stratum_start(stratum + 1));
        start
            + ((u128::from(generate_random_bits(seed, stratum as u64)) * (end - start) as u128)
                >> RANDOM_BIT_COUNT) as usize
    })
}

/// The width of the result of [`generate_random_bits`].
const RANDOM_BIT_COUNT: u32 = 40;

/// Returns [`RANDOM_BIT_COUNT`] pseudo-random bits that depend only on `seed` and `index`.
pub(crate) fn generate_random_bits(seed: u64, index: u64) -> u64 {
    const MULTIPLIER: u64 = 0x9E37_79B9_7F4A_7C15;
    let mix_bits = |x: u64| (x ^ (x >> 32)).wrapping_mul(MULTIPLIER);
    mix_bits(mix_bits(mix_bits(seed).wrapping_add(index))) >> (64 - RANDOM_BIT_COUNT)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn small_input_is_sampled_completely() {
        assert_eq!(sample_stratified_indices(3, 10, 1).collect::<Vec<_>>(), [0, 1, 2]);
        assert_eq!(sample_stratified_indices(0, 10, 1).count(), 0);
    }

    #[test]
    fn periodic_data_is_sampled_without_bias() {
        let aligned_count =
            sample_stratified_indices(80_000, 10_000, 0).filter(|row| row % 8 == 0).count();
        assert!((1100..1400).contains(&aligned_count), "{aligned_count}");
    }
}
