//! Serves JSON orders from a Shared subscription, retries those that fail, and reads the one that keeps failing from
//! its dead-letter topic. Start `geminga standalone` first.
//!
//! `cargo run --example work_queue [URL]`

use std::time::Duration;

use futures_util::StreamExt;
use geminga_client::{Client, Compression, DeadLetter, OutgoingMessage, Result, SubscriptionType};
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
struct Order {
    dish: String,
}

#[tokio::main]
async fn main() -> Result<()> {
    let client = Client::connect(&std::env::args().nth(1).unwrap_or("pulsar://127.0.0.1:6650".into())).await?;
    let mut kitchen = client
        .consumer("dishes", "kitchen")
        .subscription_type(SubscriptionType::Shared)
        .nack_backoff(Duration::from_millis(100), Duration::from_secs(10))
        .dead_letter(DeadLetter::after(2))
        .subscribe()
        .await?;
    let mut manager = client.consumer("dishes-kitchen-DLQ", "manager").subscribe().await?;

    let producer = client.producer("dishes").compression(Compression::Lz4).create().await?;
    for dish in ["soup", "unicorn", "salad"] {
        producer.send(OutgoingMessage::json(&Order { dish: dish.into() })?).await?.await?;
    }

    loop {
        // Receiving is cancel-safe, so the branch that loses drops no message.
        tokio::select! {
            Some(message) = kitchen.next() => {
                let message = message?;
                let Order { dish } = message.json()?;
                println!("attempt {} at {dish}", message.redelivery_count() + 1);
                if dish == "unicorn" { kitchen.nack(message.id()) } else { kitchen.ack(message.id()) }
            }
            Some(letter) = manager.next() => {
                let letter = letter?;
                println!("gave up on {}", letter.json::<Order>()?.dish);
                manager.ack(letter.id());
                break;
            }
            else => break,
        }
    }
    producer.close().await?;
    kitchen.close().await?;
    manager.close().await
}
