use bytes::Bytes;
use geminga_wire::admin::Cause;
use geminga_wire::pulsar::commands::{Delivery, GapNotice};
use geminga_wire::pulsar::{MessageMetadata, Payload, next_in_batch};

use crate::{Error, ErrorKind, Gap, Message, MessageId, OutgoingMessage, Result};

/// The unacknowledged messages of an entry, and the permits that the broker took for it.
pub(super) fn messages_of(delivery: &Delivery, payload: Bytes) -> (Result<Vec<Message>>, u32) {
    let unreadable = |reason: &dyn std::fmt::Display| {
        let id = &delivery.message_id;
        Error::new(ErrorKind::Malformed, format!("entry {}:{} cannot be read: {reason}", id.ledger_id, id.entry_id))
    };
    let (metadata, mut content) = match Payload::parse(payload)
        .and_then(|payload| Ok((payload.metadata::<MessageMetadata>()?, payload.content())))
    {
        Ok(parsed) => parsed,
        Err(error) => return (Err(unreadable(&error)), 1),
    };
    let size = metadata.num_messages_in_batch.map(|size| size.max(1) as u32);
    let permits = if delivery.ack_set.is_empty() {
        size.unwrap_or(1)
    } else {
        delivery.ack_set.iter().map(|word| word.count_ones()).sum()
    };
    let is_plain =
        metadata.compression() == 0 && metadata.encryption_keys.is_empty() && metadata.num_chunks_from_msg() <= 1;
    let Some(position) = delivery.message_id.position().filter(|_| is_plain) else {
        return (Err(unreadable(&"this SDK reads no compressed, encrypted or chunked messages")), permits);
    };
    let (publish_time, redelivery_count) = (metadata.publish_time, delivery.redelivery_count());
    let message =
        |batch, content| Message { id: MessageId { position, batch }, content, publish_time, redelivery_count };
    let Some(size) = size else {
        let MessageMetadata { partition_key: key, properties, event_time, .. } = metadata;
        return (Ok(vec![message(None, OutgoingMessage { payload: content, key, properties, event_time })]), permits);
    };
    let mut messages = Vec::with_capacity((size as usize).min(content.len() / 4));
    for index in 0..size {
        let (single, payload) = match next_in_batch(&mut content) {
            Ok(next) => next,
            Err(error) => return (Err(unreadable(&error)), permits),
        };
        let is_unacked = delivery.ack_set.is_empty()
            || delivery.ack_set.get(index as usize / 64).is_some_and(|word| word >> (index % 64) & 1 == 1);
        if is_unacked && !single.compacted_out() {
            let content = OutgoingMessage {
                payload,
                key: single.partition_key,
                properties: single.properties,
                event_time: single.event_time,
            };
            messages.push(message(Some((index, size)), content));
        }
    }
    (Ok(messages), permits)
}

pub(super) fn gap_of(notice: &GapNotice) -> Gap {
    Gap {
        cause: Cause::from_name(&notice.cause),
        first: notice.first.as_ref().and_then(|id| id.position()),
        last: notice.last.position().unwrap_or_default(),
        messages: notice.messages,
        first_available: notice.resumes_at.as_ref().and_then(|id| id.position()),
    }
}
