//! Turns each order into one invoice, exactly once, although a first try fails. Start `geminga standalone` first.
//!
//! `cargo run --example transform [URL]`

use anyhow::{Context, Result, ensure};
use futures_util::StreamExt;
use geminga_client::{Client, Transaction};

#[tokio::main]
async fn main() -> Result<()> {
    let client = Client::connect(&std::env::args().nth(1).unwrap_or("pulsar://127.0.0.1:6650".into())).await?;
    let mut orders = client.consumer("placed-orders", "billing").subscribe().await?;
    let mut accounts = client.consumer("invoices", "accounts").subscribe().await?;
    let (shop, invoices) =
        (client.producer("placed-orders").create().await?, client.producer("invoices").create().await?);
    for dish in ["soup", "salad", "cake"] {
        shop.send(dish).await?.await?;
    }

    let (mut attempts, mut billed) = (0, 0);
    while billed < 3 {
        let order = orders.next().await.context("the topic has ended")??;
        attempts += 1;
        let bill = async |transaction: &Transaction| {
            transaction.ack(&orders, order.id())?;
            transaction.send(&invoices, format!("invoice for {}", String::from_utf8_lossy(order.payload()))).await?;
            ensure!(attempts != 2, "the till is jammed");
            Ok(())
        };
        match client.transact(bill).await {
            Ok(()) => billed += 1,
            // Nobody sees its invoice, and the order comes again.
            Err(error) => println!("aborted: {error}"),
        }
    }

    let mut received = Vec::new();
    while received.len() < billed {
        let invoice = accounts.next().await.context("the topic has ended")??;
        received.push(String::from_utf8_lossy(invoice.payload()).into_owned());
        accounts.ack(invoice.id());
    }
    println!("{}", received.join(", "));
    orders.close().await?;
    Ok(accounts.close().await?)
}
