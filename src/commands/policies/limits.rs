//! The flags for rates.

use std::time::Duration;

use anyhow::Result;
use clap::Args;
use geminga_wire::admin::{Policy, Rate};
use geminga_wire::units::parse_duration;

use super::flags::PolicyFlags;
use crate::cli::values::{self, Limit};

fn message_limit(text: &str) -> Result<Limit, String> {
    let count = if text == "-1" { Some(None) } else { text.parse().ok().map(Some) };
    count.map(Limit).ok_or_else(|| format!("{text:?} is not a count; write a whole number, or -1 for unlimited"))
}

fn rate_of(messages: Option<Limit>, bytes: Option<Limit>) -> Rate {
    Rate::per_second(messages.and_then(|limit| limit.0), bytes.and_then(|limit| limit.0))
}

#[derive(Args)]
#[group(required = true, multiple = true)]
pub struct PublishRateFlags {
    /// Messages a second, for each topic or partition; -1 is unlimited
    #[arg(short, long, value_name = "COUNT", allow_hyphen_values = true, value_parser = message_limit)]
    msg_publish_rate: Option<Limit>,
    /// Bytes a second, as in 10M; -1 is unlimited
    #[arg(short, long, value_name = "SIZE", allow_hyphen_values = true, value_parser = values::size_limit)]
    byte_publish_rate: Option<Limit>,
}

impl PolicyFlags for PublishRateFlags {
    fn into_policy(self) -> Result<Policy> {
        Ok(Policy::PublishRate(rate_of(self.msg_publish_rate, self.byte_publish_rate)))
    }
}

pub const FOR_TOPIC: usize = 0;
pub const FOR_SUBSCRIPTION: usize = 1;
pub const FOR_REPLICATOR: usize = 2;

#[derive(Args)]
#[group(required = true, multiple = true, args = ["msg_dispatch_rate", "byte_dispatch_rate"])]
pub struct DispatchRateFlags<const KIND: usize> {
    /// Messages in each period; -1 is unlimited
    #[arg(long, value_name = "COUNT", allow_hyphen_values = true, value_parser = message_limit)]
    msg_dispatch_rate: Option<Limit>,
    /// Bytes in each period, as in 10M; -1 is unlimited
    #[arg(long, value_name = "SIZE", allow_hyphen_values = true, value_parser = values::size_limit)]
    byte_dispatch_rate: Option<Limit>,
    /// The period, as in 1s or 1m
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = parse_duration)]
    dispatch_rate_period: u64,
}

impl<const KIND: usize> PolicyFlags for DispatchRateFlags<KIND> {
    fn into_policy(self) -> Result<Policy> {
        let period = Duration::from_millis(self.dispatch_rate_period);
        let rate = rate_of(self.msg_dispatch_rate, self.byte_dispatch_rate).with_period(period);
        Ok(match KIND {
            FOR_SUBSCRIPTION => Policy::SubscriptionDispatchRate(rate),
            FOR_REPLICATOR => Policy::ReplicatorDispatchRate(rate),
            _ => Policy::DispatchRate(rate),
        })
    }
}
