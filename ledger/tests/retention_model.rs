//! Random histories of one topic, checked against a reference model for the rules R1 to R6.
//!
//! `GEMINGA_SEEDS=7` runs one history, and `GEMINGA_SEEDS=0..5000` many.

mod harness;
mod retention;

use std::ops::Range;

use retention::World;

const SEEDS: Range<u64> = 0..80;
const ACTIONS: usize = 150;

fn seeds() -> Range<u64> {
    let Ok(text) = std::env::var("GEMINGA_SEEDS") else { return SEEDS };
    let number = |text: &str| text.parse::<u64>().expect("GEMINGA_SEEDS is a number, or a range such as 0..5000");
    text.split_once("..").map_or_else(|| number(&text)..number(&text) + 1, |(first, end)| number(first)..number(end))
}

fn run_history(seed: u64) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    runtime.block_on(async {
        let mut world = World::new(seed).await;
        for _ in 0..ACTIONS {
            world.act().await;
        }
        world.finish().await;
    });
}

#[test]
fn any_history_deletes_exactly_what_the_model_says() {
    let fails = |seed: &u64| {
        let outcome = std::panic::catch_unwind(|| run_history(*seed));
        outcome.inspect_err(|_| eprintln!("that was GEMINGA_SEEDS={seed}")).is_err()
    };
    let failed: Vec<_> = seeds().filter(fails).take(10).collect();
    assert!(failed.is_empty(), "these seeds fail: {failed:?}");
}
