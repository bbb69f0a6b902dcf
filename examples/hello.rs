//! Publishes three messages and consumes them. Start `geminga standalone` first.
//!
//! `cargo run --example hello [URL]`

use futures_util::StreamExt;
use geminga_client::{Client, Result};

#[tokio::main]
async fn main() -> Result<()> {
    let url = std::env::args().nth(1).unwrap_or("pulsar://127.0.0.1:6650".into());
    let client = Client::connect(&url).await?;
    let mut consumer = client.consumer("greetings", "example").subscribe().await?;
    let producer = client.producer("greetings").create().await?;

    let mut receipts = Vec::new();
    for text in ["hello", "from", "Geminga"] {
        receipts.push(producer.send(text).await?);
    }
    for receipt in receipts {
        println!("stored as {}", receipt.await?);
    }

    for _ in 0..3 {
        let Some(message) = consumer.next().await.transpose()? else { break };
        println!("received {}", String::from_utf8_lossy(message.payload()));
        consumer.ack(message.id());
    }
    producer.close().await?;
    consumer.close().await
}
