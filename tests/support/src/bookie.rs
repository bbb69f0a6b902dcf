use std::sync::Arc;
use std::time::Duration;

use geminga_bookie::BookieConfig;
use geminga_bookie::store::{Fsync, Identity};
use geminga_wire::clock::Clock;
use geminga_wire::cluster::Runner;

/// For a bookie named `b` that runs on the test's own thread.
pub fn bookie_config(clock: Arc<dyn Clock>) -> BookieConfig {
    BookieConfig {
        identity: Identity { bookie_id: "b".into(), ..Identity::default() },
        address: String::new(),
        rack: String::new(),
        scrub_interval: Duration::from_secs(3600),
        memory_bytes: 256 << 20,
        scrub_rate: 1 << 30,
        fsync: Fsync::Always,
        reserve_bytes: None,
        is_unsafe: false,
        is_alone: false,
        is_dry_run: false,
        runner: Runner::Inline,
        clock,
    }
}
