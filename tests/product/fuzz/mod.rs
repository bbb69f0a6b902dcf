//! Fuzz targets, each a function of bytes, and a quick run of each on seeded inputs. docs/testing.md says how to run
//! them for longer.

mod choices;
mod client_frames;
mod cluster_frames;
mod files;

use std::ops::Range;

pub fn seeds(quick: u64) -> Range<u64> {
    let Ok(given) = std::env::var("GEMINGA_SEEDS") else { return 0..quick };
    let (first, end) = given.split_once("..").expect("GEMINGA_SEEDS is a range, as in 0..1000");
    first.parse().unwrap()..end.parse().unwrap()
}

fn fuzz(target: fn(&[u8]), input_bytes: usize, quick: u64) {
    let fails = |seed: &u64| {
        let mut input = vec![0; input_bytes];
        fastrand::Rng::with_seed(*seed).fill(&mut input);
        std::panic::catch_unwind(|| target(&input)).is_err()
    };
    let failed: Vec<_> = seeds(quick).filter(fails).take(10).collect();
    assert!(failed.is_empty(), "these seeds failed: {failed:?}");
}

#[test]
fn client_frames() {
    fuzz(client_frames::run, 2000, 60);
}

#[test]
fn cluster_frames() {
    fuzz(cluster_frames::run, 1500, 60);
}

#[test]
fn journal_files() {
    fuzz(files::run_journal, 200, 300);
}

#[test]
fn segment_files() {
    fuzz(files::run_segment, 200, 300);
}
