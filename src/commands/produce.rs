//! `geminga produce`

use std::collections::VecDeque;
use std::time::Instant;

use anyhow::{Context, Result};
use clap::Args;
use geminga_client::{MessageId, OutgoingMessage, Producer, Receipt};
use geminga_wire::units::{GIB, parse_size};
use tokio::io::{AsyncBufReadExt, BufReader};

use super::options::ServiceOptions;
use super::output::{amount, say};

/// The producer bounds the payloads in flight; this bounds their receipts.
const MOST_RECEIPTS_PENDING: usize = 10_000;

#[derive(Args)]
pub struct Produce {
    /// persistent://tenant/namespace/topic, or a short name in public/default
    topic: String,
    /// A message to send; repeat the flag for more [default: each line of standard input]
    #[arg(short, long, value_name = "TEXT", allow_hyphen_values = true)]
    messages: Vec<String>,
    /// Send random bytes of this size instead, as in 1K
    #[arg(long, conflicts_with = "messages", allow_hyphen_values = true, value_parser = payload_size)]
    size: Option<usize>,
    /// How many times to send each message
    #[arg(short, long, value_name = "N", default_value_t = 1, allow_negative_numbers = true)]
    num_produce: u64,
    /// The key of every message
    #[arg(short, long)]
    key: Option<String>,
    #[command(flatten)]
    service: ServiceOptions,
}

fn payload_size(text: &str) -> Result<usize, String> {
    match parse_size(text).map_err(|error| error.to_string())? {
        size @ ..=GIB => Ok(size as usize),
        _ => Err(format!("{text:?} is too large for one message; write 1G or less")),
    }
}

impl Produce {
    pub async fn run(self) -> Result<()> {
        let client = self.service.connect().await?;
        let producer = client.producer(&self.topic).create().await?;
        let mut pipeline =
            Pipeline { producer, key: self.key.clone(), pending: VecDeque::new(), messages: 0, bytes: 0, last: None };
        let started = Instant::now();
        self.send_all(&mut pipeline).await?;
        pipeline.settle_down_to(0).await?;
        let seconds = started.elapsed().as_secs_f64();
        pipeline.producer.close().await?;
        let last = pipeline.last.map(|id| format!("; the last is {id}")).unwrap_or_default();
        say!("Published {} to {} in {seconds:.2} s{last}.", amount(pipeline.messages, pipeline.bytes), self.topic)
    }

    async fn send_all(&self, pipeline: &mut Pipeline) -> Result<()> {
        if let Some(size) = self.size {
            let mut random = fastrand::Rng::new();
            for _ in 0..self.num_produce {
                let mut noise = vec![0; size];
                random.fill(&mut noise);
                pipeline.send(noise).await?;
            }
        } else if self.messages.is_empty() {
            let mut lines = BufReader::with_capacity(64 << 10, tokio::io::stdin()).split(b'\n');
            while let Some(line) = lines.next_segment().await.context("cannot read standard input")? {
                for _ in 0..self.num_produce {
                    pipeline.send(line.strip_suffix(b"\r").unwrap_or(&line).to_vec()).await?;
                }
            }
        } else {
            for message in (0..self.num_produce).flat_map(|_| &self.messages) {
                pipeline.send(message.clone().into_bytes()).await?;
            }
        }
        Ok(())
    }
}

/// Sends without waiting for each receipt, and counts what the broker has confirmed.
struct Pipeline {
    producer: Producer,
    key: Option<String>,
    pending: VecDeque<(Receipt, u64)>,
    messages: u64,
    bytes: u64,
    last: Option<MessageId>,
}

impl Pipeline {
    async fn send(&mut self, payload: Vec<u8>) -> Result<()> {
        let size = payload.len() as u64;
        let mut message = OutgoingMessage::new(payload);
        if let Some(key) = &self.key {
            message = message.key(key.clone());
        }
        match self.producer.send(message).await {
            Ok(receipt) => self.pending.push_back((receipt, size)),
            Err(error) => {
                // The earlier messages may still arrive, and the count should include them.
                self.settle_down_to(0).await?;
                return Err(error).context(self.progress());
            }
        }
        self.settle_down_to(MOST_RECEIPTS_PENDING).await
    }

    async fn settle_down_to(&mut self, most_pending: usize) -> Result<()> {
        while self.pending.len() > most_pending
            && let Some((receipt, size)) = self.pending.pop_front()
        {
            self.last = Some(receipt.await.with_context(|| self.progress())?);
            self.messages += 1;
            self.bytes += size;
        }
        Ok(())
    }

    fn progress(&self) -> String {
        format!("stopped after {}", amount(self.messages, self.bytes))
    }
}
