//! `geminga topics find`, `unacknowledged` and `replay`

mod paging;
mod replay;

use anyhow::Result;
use clap::Subcommand;
use geminga_wire::admin::{DeliveryState, FoundMessage, MessageFilter, Search, StoredId, counted};
use geminga_wire::units::{SECOND, format_duration, format_size};
use serde_json::{Value, json};

use self::paging::Conditions;
pub use self::paging::Progress;
use self::replay::ReplayCommand;
use super::decoding::WithValue;
use super::options::AdminOptions;
use super::policies::OneTopic;
use crate::cli::output::{self, remark, say};

const PAGE_MESSAGES: u64 = 1000;
/// What a line for people is made from, and how much of it is shown.
const SHOWN_BYTES: usize = 64 << 10;
const LINE_LETTERS: usize = 500;
const CELL_LETTERS: usize = 60;

#[derive(Subcommand)]
pub enum SearchCommand {
    /// Search a topic's stored messages, over all partitions, and acknowledge none
    Find {
        #[command(flatten)]
        of: OneTopic,
        #[command(flatten)]
        conditions: Conditions,
        /// Only those that this subscription has not acknowledged
        #[arg(short, long)]
        subscription: Option<String>,
        /// Stop after this many messages
        #[arg(short = 'n', long, alias = "limit", value_parser = clap::value_parser!(u64).range(1..))]
        count: Option<u64>,
    },
    /// List a subscription's oldest unacknowledged messages, and who has them
    Unacknowledged {
        #[command(flatten)]
        of: OneTopic,
        /// The subscription's name
        #[arg(short, long)]
        subscription: String,
        /// How many messages
        #[arg(short = 'n', long, alias = "limit", default_value = "20", value_parser = clap::value_parser!(u64).range(1..=1000))]
        count: u64,
    },
    /// Send dead letters back to the topics that they came from
    Replay(ReplayCommand),
}

impl SearchCommand {
    pub async fn run(self, options: &AdminOptions) -> Result<()> {
        match self {
            Self::Find { of, conditions, subscription, count } => {
                find(options, &of.topic, conditions.into_filter(subscription)?, count.unwrap_or(u64::MAX)).await
            }
            Self::Unacknowledged { of, subscription, count } => {
                unacknowledged(options, &of.topic, subscription, count).await
            }
            Self::Replay(command) => command.run(options).await,
        }
    }
}

fn search_for(options: &AdminOptions, filter: MessageFilter) -> Search {
    Search { filter, payload_bytes: (!options.json).then_some(SHOWN_BYTES), ..Search::default() }
}

async fn find(options: &AdminOptions, topic: &str, filter: MessageFilter, count_max: u64) -> Result<()> {
    let (admin, mut search, mut progress, mut count) =
        (options.admin()?, search_for(options, filter), Progress::new(), 0);
    loop {
        search.limit = Some((count_max - count).min(PAGE_MESSAGES) as usize);
        let page = progress.next_page(&admin, topic, &mut search).await?;
        count += page.messages.len() as u64;
        let print =
            |message| if options.json { output::json_line(&in_json(message)) } else { say!("{}", in_words(&message)) };
        progress.print(|| page.messages.into_iter().try_for_each(print))?;
        if search.after.is_none() || count >= count_max {
            drop(progress);
            remark(format_args!(
                "Found {}{}.",
                counted(count, "message"),
                search.after.map_or("", |_| ", and stopped")
            ));
            return Ok(());
        }
    }
}

async fn unacknowledged(options: &AdminOptions, topic: &str, subscription: String, count: u64) -> Result<()> {
    let (admin, mut progress, mut oldest) = (options.admin()?, Progress::new(), Vec::<FoundMessage>::new());
    let filter = MessageFilter { subscription: Some(subscription), ..MessageFilter::default() };
    let mut search = Search { limit: Some(count as usize), per_partition: true, ..search_for(options, filter) };
    loop {
        oldest.extend(progress.next_page(&admin, topic, &mut search).await?.messages);
        oldest.sort_by_key(|message| message.stored_time);
        oldest.truncate(count as usize);
        if search.after.is_none() {
            break;
        }
    }
    let is_whole = progress.has_missed_nothing();
    drop(progress);
    if options.json {
        return output::json(&Vec::from_iter(oldest.into_iter().map(in_json)));
    } else if oldest.is_empty() {
        return say!("Every message{} is acknowledged.", if is_whole { "" } else { " that can be read" });
    }
    let rows = oldest.iter().map(|message| {
        let delivery = message.delivery.clone().unwrap_or_default();
        let consumer = delivery.consumer.zip(delivery.address).map(|(name, address)| format!("{name} at {address}"));
        [
            format!("{}{}", message.id, partition_of(message).map(|it| format!(" ({it})")).unwrap_or_default()),
            format_duration(delivery.age_ms / SECOND * SECOND),
            match delivery.state {
                DeliveryState::Waiting => "waiting".into(),
                DeliveryState::Delayed => format!("due {}", output::time(message.deliver_at.unwrap_or(0))),
                DeliveryState::Delivered => "delivered".into(),
                DeliveryState::InTransaction => "in a transaction".into(),
            },
            consumer.unwrap_or("-".into()),
            delivery.redeliveries.to_string(),
            message.key.clone().unwrap_or("-".into()),
            payload_in_words(message, CELL_LETTERS),
        ]
    });
    output::table(["ID", "AGE", "STATE", "CONSUMER", "REDELIVERIES", "KEY", "PAYLOAD"], rows)
}

/// Such a client never reports that it is done with a batch of which it was not given every message.
pub async fn remark_on_batch(options: &AdminOptions, topic: &str, subscription: String, id: StoredId) {
    let (Ok(admin), Some(_)) = (options.admin(), id.batch_index) else { return };
    let batch = Some(StoredId { batch_index: None, ..id });
    let filter = MessageFilter { subscription: Some(subscription), from_id: batch, to_id: batch, ..Default::default() };
    let (mut search, mut progress) = (Search { filter, payload_bytes: Some(0), ..Search::default() }, Progress::new());
    while let Ok(page) = progress.next_page(&admin, topic, &mut search).await {
        if page.messages.iter().any(|other| other.id != id) {
            drop(progress);
            return remark(
                "Other messages of its batch are unacknowledged. A client without batch index acknowledgements, such as \
                 Python's by default, cannot finish them now. Once it has handled them, repeat this with --whole-batch.",
            );
        } else if search.after.is_none() {
            return;
        }
    }
}

fn partition_of(message: &FoundMessage) -> Option<String> {
    message.topic.parse::<geminga_wire::TopicName>().ok()?.as_partition().map(|(_, index)| format!("partition {index}"))
}

fn payload_in_words(message: &FoundMessage, letters_max: usize) -> String {
    let hex = message.payload_hex.as_ref().map(|digits| format!("0x{digits}"));
    let text = match (&message.unreadable, message.decoded.as_ref().or(message.payload.as_ref()).or(hex.as_ref())) {
        (Some(why), _) => return format!("({why})"),
        (None, Some(text)) if !message.is_null => text,
        _ => return "(null)".into(),
    };
    match text.char_indices().nth(letters_max) {
        Some((end, _)) => format!("{}… ({})", &text[..end], format_size(message.size)),
        None => text.clone(),
    }
}

fn in_words(message: &FoundMessage) -> String {
    let head = [message.id.to_string(), output::time(message.stored_time)].into_iter().chain(partition_of(message));
    let key = message.key.iter().map(|key| format!("key={key}"));
    let due = message.deliver_at.map(|time| format!("due={}", output::time(time)));
    let properties = message.properties.iter().map(|(name, value)| format!("{name}={value}"));
    let properties = (!message.properties.is_empty()).then(|| format!("[{}]", Vec::from_iter(properties).join(", ")));
    Vec::from_iter(head.chain(key).chain(due).chain(properties).chain([payload_in_words(message, LINE_LETTERS)]))
        .join("  ")
}

/// Times are written as `consume --json` writes them.
fn in_json(mut message: FoundMessage) -> WithValue<Value> {
    let decoded = message.decoded.take();
    let mut fields = json!(message);
    for name in ["publish_time", "stored_time", "event_time", "deliver_at"] {
        if let Some(time) = fields.get(name).and_then(Value::as_u64) {
            fields[name] = output::time(time).into();
        }
    }
    WithValue::new(fields, decoded)
}
