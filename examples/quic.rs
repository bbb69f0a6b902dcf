//! Publishes a message over QUIC and reads it back. Start `geminga standalone` first.
//!
//! `cargo run --example quic [URL] [CA_FILE]`

use futures_util::StreamExt;
use geminga_client::{Client, Start};

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let url = std::env::args().nth(1).unwrap_or("pulsar+quic://127.0.0.1:6650".into());
    let authority = tokio::fs::read(std::env::args().nth(2).unwrap_or("data/certs/ca.pem".into())).await?;
    let client = Client::builder(&url).tls_ca(authority).connect().await?;

    let producer = client.producer("over-quic").create().await?;
    let id = producer.send("a stream of its own").await?.await?;

    let mut reader = client.reader("over-quic").start(Start::At(id)).create().await?;
    let message = reader.next().await.ok_or("the reader ended")??;
    println!("read {} at {}", String::from_utf8_lossy(message.payload()), message.id());
    Ok(reader.close().await?)
}
