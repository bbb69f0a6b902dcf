use crate::Stamp;

/// A count of entries, with their messages and bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Amount {
    pub entries: u64,
    pub messages: u64,
    pub bytes: u64,
}

impl Amount {
    /// What lies after `from`, up to and including `to`.
    pub(crate) fn between(from: &Stamp, to: &Stamp) -> Self {
        Self {
            entries: to.sequence.saturating_sub(from.sequence),
            messages: to.messages.saturating_sub(from.messages),
            bytes: to.bytes.saturating_sub(from.bytes),
        }
    }
}

/// How many markers of transactions lie between the two. A stamp that a restore has estimated does not say.
pub(crate) fn markers_between(from: &Stamp, to: &Stamp) -> u64 {
    Some(u64::from(to.markers.wrapping_sub(from.markers)))
        .filter(|count| *count <= Amount::between(from, to).entries)
        .unwrap_or(0)
}
