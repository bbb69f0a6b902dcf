//! CRC32C, and arithmetic on its sums, so that bytes whose sum is known need no second pass.

/// Castagnoli's polynomial. Here and below, the highest bit is the coefficient of x⁰.
const POLYNOMIAL: u32 = 0x82f6_3b78;

/// What moves a sum past 1, 2, 4, … bytes: x⁸, x¹⁶, x³², …
const SHIFTS: [u32; usize::BITS as usize] = {
    let (mut shifts, mut index) = ([1 << 23; usize::BITS as usize], 1);
    while index < shifts.len() {
        shifts[index] = multiply(shifts[index - 1], shifts[index - 1]);
        index += 1;
    }
    shifts
};

pub fn crc32c(bytes: &[u8]) -> u32 {
    crc_fast::crc32_iscsi(bytes)
}

/// The sum of whatever has `front_sum`, followed by `bytes`.
pub fn crc32c_append(front_sum: u32, bytes: &[u8]) -> u32 {
    join(front_sum, crc32c(bytes), bytes.len())
}

pub(crate) fn crc32c_of_two(front: &[u8], back: &[u8]) -> u32 {
    let mut digest = crc_fast::Digest::new(crc_fast::CrcAlgorithm::Crc32Iscsi);
    digest.update(front);
    digest.update(back);
    digest.finalize() as u32
}

const fn multiply(mut left: u32, mut right: u32) -> u32 {
    let mut product = 0;
    while left != 0 {
        product ^= right * (left >> 31);
        right = (right >> 1) ^ (POLYNOMIAL * (right & 1));
        left <<= 1;
    }
    product
}

/// The sum of two strings of bytes, one after the other. The crate's own way to do this builds matrices each time.
pub(crate) fn join(front_sum: u32, back_sum: u32, back_bytes: usize) -> u32 {
    let shifts = SHIFTS.iter().enumerate().filter(|(bit, _)| back_bytes >> bit & 1 == 1);
    shifts.fold(front_sum, |sum, (_, shift)| multiply(sum, *shift)) ^ back_sum
}

#[cfg(test)]
mod tests {
    use super::crc32c;

    #[test]
    fn joined_sums_are_the_sum_of_the_whole() {
        assert_eq!(crc32c(b"123456789"), 0xe306_9283);
        let (mut random, mut bytes) = (fastrand::Rng::with_seed(1), vec![0; 1 << 21]);
        random.fill(&mut bytes);
        for bits in (0..=21).cycle().take(200) {
            let whole = &bytes[..random.usize(..=1 << bits)];
            let (front, back) = whole.split_at(random.usize(..=whole.len()));
            assert_eq!(super::join(crc32c(front), crc32c(back), back.len()), crc32c(whole));
            assert_eq!(super::crc32c_of_two(front, back), crc32c(whole));
        }
    }
}
