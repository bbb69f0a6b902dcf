//! Publishes 10 MiB, previews a retention of 1 MiB, sets it, and asks what is left. Start `geminga standalone` first.
//!
//! `cargo run --example retention [URL] [ADMIN_URL]`

use std::time::Duration;

use geminga_client::admin::{Policy, PolicyChange, PolicyKind, Retention, Scope};
use geminga_client::{Admin, Client, Result};

const TOPIC: &str = "readings";

#[tokio::main]
async fn main() -> Result<()> {
    let client = Client::connect(&std::env::args().nth(1).unwrap_or("pulsar://127.0.0.1:6650".into())).await?;
    let admin = Admin::new(&std::env::args().nth(2).unwrap_or("http://127.0.0.1:8080".into()))?;

    let producer = client.producer(TOPIC).batch_bytes(0).create().await?;
    for _ in 0..160 {
        producer.send(vec![0; 64 << 10]).await?.await?;
    }

    let policy = Policy::Retention(Retention::new(None, Some(1 << 20)));
    let preview = admin.preview_policy(Scope::Topic(TOPIC), PolicyChange::Set(policy)).await?;
    println!("{} messages would go", preview.messages);
    admin.set_policy(Scope::Topic(TOPIC), policy).await?;

    tokio::time::sleep(Duration::from_secs(1)).await;
    for hold in admin.explain_topic(TOPIC).await?.held_by {
        println!("{} bytes stay: {}", hold.bytes, hold.detail);
    }
    admin.remove_policy(Scope::Topic(TOPIC), PolicyKind::Retention).await
}
