//! Applications, which tell the oracle all that they do and hear.

pub mod consumers;
pub mod failovers;
pub mod producers;
pub mod raw;
pub mod readers;
pub mod transactions;

use std::time::Duration;

use geminga_client::Client;

use crate::chance::{one_in, pick, spread};
use crate::machine::Role;
use crate::nodes::CLIENT_PORT;
use crate::plan::TopicPlan;
use crate::trace::sleep;
use crate::world::world;

const IDLE_CHECK: Duration = Duration::from_secs(1);

fn plan_of(topic: usize) -> &'static TopicPlan {
    &world().plan.topics[topic]
}

/// Never after the storm.
fn is_now(odds: u32) -> bool {
    !world().is_calm() && one_in(odds)
}

/// Tries with one new client after another.
pub async fn open<T, F: Future<Output = geminga_client::Result<T>>>(make: impl Fn(Client) -> F) -> T {
    loop {
        let mut brokers = world().all(Role::Broker);
        fastrand::shuffle(&mut brokers);
        let given = brokers.iter().take(pick(&[1, 3])).map(|broker| format!("{}:{CLIENT_PORT}", broker.name));
        let url = format!("pulsar://{}", given.collect::<Vec<_>>().join(","));
        let client = Client::builder(&url).operation_timeout(Duration::from_secs(pick(&[2, 5, 30])));
        match async { make(client.connect().await?).await }.await {
            Ok(opened) => return opened,
            Err(error) => tracing::debug!(%error, "a client starts over"),
        }
        sleep(spread(100, 1000)).await;
    }
}
