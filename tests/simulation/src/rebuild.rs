//! Makes lost metadata anew from the bookies, as `geminga metadata rebuild` does, while the other faults go on.

use std::time::Duration;

use geminga_broker::rebuild::{self, Plan};
use geminga_metadata::{Backup, MemoryStorage};
use tokio::time::timeout;

use crate::chance::{one_in, spread};
use crate::faults::give_back;
use crate::machine::{Machine, true_time};
use crate::run::on_a_client;
use crate::trace::sleep;
use crate::world::world;
use crate::{accidents, nodes, operator};

const PATIENCE: u64 = 60_000;
const ATTEMPTS_MAX: usize = 20;

/// The store on which the bookies start.
pub async fn begin(mut backup: Backup, has_backup: bool) -> MemoryStorage {
    if !has_backup {
        backup = Backup { items: Vec::new(), format: 1, ..backup };
    }
    let empty = MemoryStorage::default();
    rebuild::begin(&accidents::open(&empty), backup, true, true_time()).await.unwrap();
    world().oracle().begin_rebuild();
    empty
}

/// The machine has been taken, and is given back. Some tries are killed in the middle.
pub async fn finish_on(machine: &'static Machine, has_backup: bool) {
    let mut attempt = 0;
    loop {
        ensure!(attempt < ATTEMPTS_MAX, "the same command finishes a rebuild", "{attempt} tries have not");
        let process = machine.new_process();
        world().network.boot(machine);
        let patience = if one_in(3) { spread(10, 3000) } else { PATIENCE };
        let outcome = timeout(Duration::from_millis(patience), process.spawn(run(machine))).await;
        process.kill(false);
        note!(info, "the rebuild ends with {outcome:?}");
        // While the store is down, a try says nothing about the command.
        let is_refused = format!("{outcome:?}").contains("metadata:3181: connection refused");
        attempt += usize::from(!is_refused);
        // A last write that is late finishes it too.
        sleep(world().last_late_packet().saturating_sub(crate::trace::now()) + spread(100, 4000)).await;
        if !world().oracle().is_rebuilding() {
            break;
        }
    }
    give_back(machine, false, 10, || ()).await;
    if !has_backup {
        on_a_client(operator::set_up()).await.unwrap();
    }
}

async fn run(machine: &'static Machine) -> anyhow::Result<()> {
    let context = nodes::context_on(machine).await?;
    let have_all_come = || {
        let known = rebuild::bookies(&context);
        known.len() >= world().plan.bookies && known.values().all(|answers| *answers)
    };
    while !have_all_come() {
        sleep(250).await;
    }
    let report = rebuild::finish(&context, Plan::make(&context).await?, nodes::CLUSTER, 1, drop).await?;
    note!(info, "{report:?}");
    Ok(())
}
