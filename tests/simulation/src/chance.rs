//! All of a run's randomness, which its seed decides.

use std::sync::atomic::{AtomicU64, Ordering};

static SEED: AtomicU64 = AtomicU64::new(0);

/// Call it on a new thread, which has drawn no hash keys yet.
pub fn seed(seed: u64) {
    SEED.store(seed, Ordering::Relaxed);
    fastrand::seed(seed);
}

/// Stands in for the C library's function, from which `std` takes a thread's hash keys. They decide the order of every
/// `HashMap` and `DashMap`, and tokio derives from them the choices of `select!` and `watch`.
// SAFETY: the signature is the C function's, and its caller vouches for `size` writable bytes at `buffer`.
#[allow(unsafe_code)]
#[unsafe(no_mangle)]
unsafe extern "C" fn getrandom(buffer: *mut u8, size: usize, _flags: u32) -> isize {
    let mut random = fastrand::Rng::with_seed(SEED.load(Ordering::Relaxed));
    (0..size).for_each(|at| unsafe { buffer.add(at).write(random.u8(..)) });
    size as isize
}

pub fn one_in(count: u32) -> bool {
    fastrand::u32(..count) == 0
}

pub fn pick<T: Clone>(choices: &[T]) -> T {
    choices[fastrand::usize(..choices.len())].clone()
}

/// Every order of magnitude from `low` to `high` is as likely as another.
pub fn spread(low: u64, high: u64) -> u64 {
    let floor = low << fastrand::u32(..=(high / low).ilog2());
    fastrand::u64(floor..=high.min(2 * floor))
}
